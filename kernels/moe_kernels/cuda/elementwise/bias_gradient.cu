// The backward pass of adding a weighted bias to each expert's rows: the bias's gradient, and the row weights'.
// A CTA takes all rows of one expert in a block of 128 columns, so its sums have a fixed order.
#include "elementwise/wgrad_operand.cuh"

struct BiasGradientParams {
  View<const u8> gradient;  // FP8 in aligned rows
  View<const float> scales;
  View<const float> bias;        // only beside grad_row_weights
  View<float> grad_bias;         // null: not wanted
  View<float> grad_row_weights;  // [blocks, rows]; null: not wanted
  const int* row_to_token;       // null: row r is token r
  const float* row_weights;      // null: ones
  const KBlock* table;
  const int* sizes;
  int columns, accumulate;
  float factor;
};

constexpr int kWarps = kThreads / 32, kRowsAtOnce = kThreads / 8, kInFlight = 4;

struct RowRange { int first, end; };

DEVICE RowRange rows_of(const BiasGradientParams& p, int expert) {
  u32 before = 0;
  for (int other = lane_index(); other < expert; other += 32) before += p.sizes[other] / kKBlockRows;
  const int first = __reduce_add_sync(kAllLanes, before), k_blocks = p.sizes[expert] / kKBlockRows;
  if (!k_blocks) return {};
  const KBlock last = p.table[first + k_blocks - 1];
  return {p.table[first].first_row, last.first_row + last.rows};
}

// A run of 16 columns of one row. Zeros past the expert's rows.
struct Run {
  uint4 bits = {};
  float scale = 0.f, weight = 0.f;

  DEVICE void load(const BiasGradientParams& p, int row, int column) {
    const int source = p.row_to_token ? p.row_to_token[row] : row;
    bits = *reinterpret_cast<const uint4*>(p.gradient.at(0, source) + column);
    scale = *p.scales.at(0, source, column / kScaleGroup), weight = p.row_weights ? p.row_weights[row] : 1.f;
  }

  // Adds to `sums`, and returns the product with `bias`. A row's padding may hold anything, so only `count` values do.
  DEVICE float add_to(float (&sums)[16], const float (&bias)[16], int count) const {
    float v[16], product = 0.f;
    widen_fp8(bits.x, v), widen_fp8(bits.y, v + 4), widen_fp8(bits.z, v + 8), widen_fp8(bits.w, v + 12);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < count) sums[i] = fmaf(v[i], scale * weight, sums[i]), product = fmaf(v[i], bias[i], product);
    }
    return product * scale;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) bias_gradient(const __grid_constant__ BiasGradientParams p) {
  __shared__ float of_warps[kWarps][kScaleGroup];
  const int blocks = ceil_div(p.columns, kScaleGroup), block = blockIdx.x % blocks, expert = blockIdx.x / blocks;
  const int run = threadIdx.x % 8, column = block * kScaleGroup + run * 16, count = p.columns - column;
  pdl_wait();
  const RowRange rows = rows_of(p, expert);
  float bias[16], sums[16] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) bias[i] = p.grad_row_weights.data && i < count ? *p.bias.at(0, expert, column + i) : 0.f;

#pragma unroll 1
  for (int first = rows.first; first < rows.end; first += kInFlight * kRowsAtOnce) {
    auto row_of = [&](int i) { return int(first + i * kRowsAtOnce + threadIdx.x / 8); };
    Run runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) if (row_of(i) < rows.end && count > 0) runs[i].load(p, row_of(i), column);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float product = runs[i].add_to(sums, bias, count);
#pragma unroll
      for (int bit = 1; bit < 8; bit *= 2) product += __shfl_xor_sync(kAllLanes, product, bit);
      if (p.grad_row_weights.data && run == 0 && row_of(i) < rows.end) *p.grad_row_weights.at(0, block, row_of(i)) = product;
    }
  }

#pragma unroll
  for (int i = 0; i < 16; ++i) {
#pragma unroll
    for (int bit = 8; bit < 32; bit *= 2) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], bit);
    if (lane_index() < 8) of_warps[threadIdx.x / 32][run * 16 + i] = sums[i];
  }
  __syncthreads();
  const int own = block * kScaleGroup + threadIdx.x;
  if (!p.grad_bias.data || threadIdx.x >= kScaleGroup || own >= p.columns) return;
  float sum = 0.f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += of_warps[warp][threadIdx.x];
  float& out = *p.grad_bias.at(0, expert, own);
  out = fmaf(p.factor, sum, p.accumulate ? out : 0.f);
}
