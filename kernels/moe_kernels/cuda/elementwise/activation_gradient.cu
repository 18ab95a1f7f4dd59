// The activation's backward pass, with every cast and transposition that the three GEMMs after it need.
// A CTA takes a K block of rows and a block of columns: first along the rows, then through shared memory along the
// columns.
//
// Defined by the host: ACTIVATION, a type in activations.cuh.
#include "common/saved.cuh"
#include "elementwise/wgrad_operand.cuh"

using Activation = ACTIVATION;
constexpr int kHalves = Activation::kHalves;

// Rows hold whole blocks, and those of `saved` and `rows` gate's and then up's.
struct ActivationGradientParams {
  View<const u16> gradient;  // BF16: of the activation times the row's weight
  View<const u8> saved;
  View<const float> saved_scales;
  View<float> grad_row_weights;  // [blocks, rows]
  View<u8> rows;  // null: not wanted
  View<float> row_scales;
  WgradOperand columns, activations;
  View<float> sums;  // [K blocks, columns] of `columns`; null: not wanted
  const float* row_weights;
  const KBlock* table;
  int intermediate;
  Gate gate;
};

// A block of BF16, swizzled so that neither way through it has a conflict between banks.
struct alignas(16) Square {
  uint4 eights[kKBlockRows][2][8];

  DEVICE void put(int row, int run, const float (&v)[16]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto word = [&](int i) { return pack_bf16(v[8 * half + i], v[8 * half + i + 1]); };
      eights[row][half][run ^ row / 16] = {word(0), word(2), word(4), word(6)};
    }
  }

  DEVICE void take_share(float (&v)[4][16]) const {
    const int column = first_own_column();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint4* eight = &eights[row_group() * 16 + i][column / 8 % 2][column / 16 ^ row_group()];
      const uint2 bits = reinterpret_cast<const uint2*>(eight)[column / 4 % 2];
      v[0][i] = __uint_as_float(bits.x << 16), v[1][i] = __uint_as_float(bits.x & 0xffff0000u);
      v[2][i] = __uint_as_float(bits.y << 16), v[3][i] = __uint_as_float(bits.y & 0xffff0000u);
    }
  }
};

extern __shared__ Square squares[];  // each half's gradient, and the weighted activation

// A run of 16 columns of one row. Zeros past the K block's end.
struct Inputs {
  uint4 gradient[2] = {};
  u32 saved[kHalves][4] = {};
  float scales[kHalves] = {}, weight = 0.f;

  DEVICE void load(const ActivationGradientParams& p, int row, int block, int blocks, int run) {
#pragma unroll
    for (int i = 0; i < 2; ++i) gradient[i] = reinterpret_cast<const uint4*>(p.gradient.at(0, row) + block * kScaleGroup)[2 * run + i];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const u8* from = p.saved.at(0, row) + (half * blocks + block) * kScaleGroup + saved_place(16 * run);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) saved[half][pair] = *reinterpret_cast<const u32*>(from + saved_place(2 * pair));
      scales[half] = *p.saved_scales.at(0, row, half * blocks + block);
    }
    weight = p.row_weights[row];
  }

  // Returns this run's share of the weight's gradient.
  template <class A, bool CLAMPED> DEVICE float differentiate(const Gate& numbers, float (&out)[kHalves + 1][16]) const {
    float grad_output[16], sum = 0.f;
    widen_bf16(gradient[0], grad_output), widen_bf16(gradient[1], grad_output + 8);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      float codes[kHalves][4];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) widen_fp8(saved[half][pair], codes[half]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = j / 2 * 8 + 2 * pair + j % 2;
        const float weighted = grad_output[i] * weight;
        float activation;
        if constexpr (A::kHalves == 2) {
          const bool clamped[2] = {CLAMPED && was_clamped<A>(codes[0][j]), CLAMPED && was_clamped<A>(codes[1][j])};
          const float half_gate = clamped[0] ? 0.5f * numbers.limit : codes[0][j] * (0.5f * scales[0]);
          const float up = clamped[1] ? copysignf(numbers.limit, codes[1][j]) : codes[1][j] * scales[1];
          float halves[2];
          activation = A::differentiate(numbers, half_gate, up, weighted, halves);
#pragma unroll
          for (int half = 0; half < 2; ++half) out[half][i] = clamped[half] ? 0.f : halves[half];
        } else {
          activation = A::differentiate(codes[0][j] * scales[0], weighted, out[0][i]);
        }
        out[kHalves][i] = activation * weight;
        sum = fmaf(grad_output[i], activation, sum);
      }
    }
    return sum;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2) activation_gradient(const __grid_constant__ ActivationGradientParams p) {
  const int blocks = ceil_div(p.intermediate, kScaleGroup), block = blockIdx.x % blocks, index = blockIdx.x / blocks;
  const int run = threadIdx.x % 8;
  pdl_wait();
  const KBlock k_block = p.table[index];
  if (!k_block.rows) return;

  Inputs inputs[4];
  auto load = [&](int i) {
    const int row = threadIdx.x / 8 + 32 * i;
    if (row < k_block.rows) inputs[i].load(p, k_block.first_row + row, block, blocks, run);
  };
  load(0), load(1), load(2);  // the registers hold no more
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int own = threadIdx.x / 8 + 32 * i, row = k_block.first_row + own;
    const bool live = own < k_block.rows;
    const float largest_scale = fmaxf(inputs[i].scales[0], inputs[i].scales[kHalves - 1]);
    const bool clamped = Activation::kClamps && __any_sync(kAllLanes, may_be_clamped<Activation>(p.gate, largest_scale));
    float v[kHalves + 1][16];
    float sum = clamped ? inputs[i].differentiate<Activation, true>(p.gate, v) : inputs[i].differentiate<Activation, false>(p.gate, v);
#pragma unroll
    for (int part = 0; part <= kHalves; ++part) squares[part].put(own, run, v[part]);
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) sum += __shfl_xor_sync(kAllLanes, sum, bit);
    if (live && run == 0) *p.grad_row_weights.at(0, block, row) = sum;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const BlockScale scale(max_across_lanes<1, 8>(amax_of(v[half])));
      const uint4 bits = encode_run(scale, v[half]);
      if (!live || !p.rows.data) continue;
      reinterpret_cast<uint4*>(p.rows.at(0, row) + (half * blocks + block) * kScaleGroup)[run] = bits;
      if (run == 0) *p.row_scales.at(0, row, half * blocks + block) = scale.scale;
    }
    if (i == 0) load(3);
  }
  __syncthreads();

#pragma unroll 1
  for (int part = 0; part <= kHalves; ++part) {
    const WgradOperand& to = part < kHalves ? p.columns : p.activations;
    const bool wants_sums = part < kHalves && p.sums.data;
    if (!to.values && !wants_sums) continue;
    const int first = part % kHalves * p.intermediate + block * kScaleGroup, width = p.intermediate - block * kScaleGroup;
    float v[4][16];
    squares[part].take_share(v);
    if (wants_sums) {
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i % 4] += v[i % 4][i / 4];
      store_column_sums(sums, p.sums.at(0, index) + first, width);
    }
    if (to.values) to.store(index, first, width, v);
  }
}
