// The backward pass of adding a weighted bias to each expert's rows: the bias's gradient, and the row weights'.
// Each K block is summed by the CTA that transposes it, and then each expert's K blocks, so all sums have a fixed order.
#include "elementwise/bands.cuh"

struct BiasGradientParams {
  TransposeRowsParams gradient;  // its `out` may be unwanted
  View<const float> bias;
  View<float> sums;              // [K blocks, columns]; null: not wanted
  View<float> grad_row_weights;  // [bands, rows]
  const float* row_weights;
  const int* owners;
};

constexpr int kWarps = kThreads / 32;

// Adds up each row's `products` over all threads, and returns the sum in the thread whose number is the row's.
DEVICE float sum_over_columns(float (&products)[16]) {
  __shared__ float4 of_warps[kWarps][32];
  fold<16, 16>(products), fold<8, 8>(products);
  of_warps[threadIdx.x / 32][row_group() * 4 + lane_index() / 8] = {products[0], products[1], products[2], products[3]};
  __syncthreads();
  float sum = 0.f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += reinterpret_cast<const float*>(of_warps[warp])[threadIdx.x % kKBlockRows];
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) bias_gradient(const __grid_constant__ BiasGradientParams p) {
  __shared__ alignas(16) float weights[8][20];  // as the scales in bands.cuh
  const Band band(p.gradient);
  const int expert = p.owners[band.index];
  if (!band.k_block.rows) return;
  const float weight = threadIdx.x < band.k_block.rows ? p.row_weights[band.k_block.first_row + threadIdx.x] : 0.f;
  float bias[4], products[16] = {};
  auto columns_from = [&](int block) { return p.gradient.out.columns - block * kScaleGroup; };

  auto start = [&] { if (threadIdx.x < kKBlockRows) weights[threadIdx.x / 16][threadIdx.x % 16] = weight; };
  auto load_bias = [&](int block) {
    const float* from = p.bias.at(0, expert, block * kScaleGroup + first_own_column());
#pragma unroll
    for (int c = 0; c < 4; ++c) bias[c] = first_own_column() + c < columns_from(block) ? from[c * p.bias.column_stride] : 0.f;
  };
  band.for_each_block(p.gradient, start, load_bias, [&](int block, const float (&v)[4][16]) {
    if (p.sums.data) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i % 4] = fmaf(v[i % 4][i / 4], weights[row_group()][i / 4], sums[i % 4]);
      store_column_sums(sums, p.sums.at(0, band.index) + block * kScaleGroup, columns_from(block));
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (first_own_column() + c >= columns_from(block)) break;  // a row's padding may hold anything
#pragma unroll
      for (int i = 0; i < 16; ++i) products[i] = fmaf(v[c][i], bias[c], products[i]);
    }
    __syncwarp();
    if (p.gradient.out.values) band.store(p.gradient, block, v);
  });
  const KBlock k_block = p.gradient.table[band.index];  // again, since the loop has no registers to keep it
  const float product = sum_over_columns(products);
  if (threadIdx.x < k_block.rows) *p.grad_row_weights.at(0, band.number, k_block.first_row + threadIdx.x) = product;
}

struct SumKBlocksParams {
  View<const float> sums;  // [K blocks, columns]
  View<float> out;         // [experts, columns]
  const int* sizes;
  int columns, accumulate;
  float factor;
};

// A thread for each column of each expert.
extern "C" __global__ void __launch_bounds__(kThreads) sum_k_blocks(const __grid_constant__ SumKBlocksParams p) {
  const int ctas = ceil_div(p.columns, kThreads), expert = blockIdx.x / ctas, column = blockIdx.x % ctas * kThreads + threadIdx.x;
  pdl_wait();
  const int k_blocks = p.sizes[expert] / kKBlockRows;
  u32 before = 0;
#pragma unroll 4
  for (int other = lane_index(); other < expert; other += 32) before += p.sizes[other] / kKBlockRows;
  const float* from = p.sums.at(0, __reduce_add_sync(kAllLanes, before), column);
  if (column >= p.columns) return;
  float sum = 0.f;
#pragma unroll 8
  for (int i = 0; i < k_blocks; ++i) sum += from[i * p.sums.row_stride];
  float& out = *p.out.at(0, expert, column);
  out = fmaf(p.factor, sum, p.accumulate ? out : 0.f);
}
