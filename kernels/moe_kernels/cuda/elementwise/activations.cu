// What follows each GEMM of experts that have biases or an activation that no GEMM fuses.
// A warp takes 512 columns of one row, and a lane 16 of them.
#include "common/activations.cuh"
#include "common/quantize.cuh"

constexpr int kWarps = 8;
constexpr int kWarpColumns = 32 * 16;

struct ExpertRows {
  View<u8> rows;              // BF16; strides in bytes
  View<const u8> bias;        // optional: FP32, a row for each expert; strides in bytes
  View<const float> row_weights;  // optional
  const int* counts;
  int experts, capacity, masked;
  int columns;  // of the result: before an activation, each half has as many
};

struct Place {
  int group, row, column, expert = -1;  // a row past the counts has no expert

  DEVICE explicit Place(const ExpertRows& p) {
    const u32 pieces = ceil_div(p.columns, kWarpColumns);
    const u64 warp = u64(blockIdx.x) * kWarps + threadIdx.x / 32, flat = warp / pieces;
    group = flat / p.capacity, row = flat % p.capacity, column = warp % pieces * kWarpColumns + lane_index() * 16;
    pdl_wait();
    if (p.masked) {
      if (group < p.experts && row < p.counts[group]) expert = group;
      return;
    }
    u32 before = 0;
    for (int first = 0; first < p.experts && group == 0 && expert < 0; first += 32) {
      const int count = first + lane_index() < p.experts ? min(max(p.counts[first + lane_index()], 0), p.capacity) : 0;
      const u32 end = before + scan_lanes(count, p.capacity), past = __ballot_sync(kAllLanes, end > u32(row));
      if (past) expert = first + __ffs(past) - 1;
      before = __shfl_sync(kAllLanes, end, 31);
    }
  }

  DEVICE float weight(const ExpertRows& p) const { return p.row_weights.data ? *p.row_weights.at(group, row) : 1.f; }

  // The lane's values in the part of the row that starts at `offset`, plus `factor` times their biases.
  DEVICE void read(float (&v)[16], const ExpertRows& p, int offset, float factor) const {
    load_run(v, p.rows.at(group, row, offset + column), p.rows.column_stride, p.columns - column, kBf16);
    if (!p.bias.data) return;
    float bias[16];
    load_run(bias, p.bias.at(0, expert, offset + column), p.bias.column_stride, p.columns - column, kFp32);
#pragma unroll
    for (int i = 0; i < 16; ++i) v[i] = __fadd_rn(v[i], __fmul_rn(factor, bias[i]));
  }
};

struct ActivateParams {
  ExpertRows input;
  View<u8> out;
  View<float> out_scales;
  float alpha, limit, shift;  // SwiGLU's
};

template <class Activation> DEVICE Activation functor_of(const ActivateParams&) { return {}; }
template <> DEVICE ClampedSwiglu functor_of(const ActivateParams& p) { return {p.alpha, p.limit, p.shift}; }

template <class Activation> DEVICE void activate_rows(const ActivateParams& p) {
  const Place at(p.input);
  if (at.expert < 0) return;
  float v[16];
  at.read(v, p.input, 0, 1.f);
  if constexpr (Activation::kHalves == 2) {
    float up[16];
    at.read(up, p.input, p.input.columns, 1.f);
#pragma unroll
    for (int i = 0; i < 16; ++i) v[i] = functor_of<Activation>(p)(v[i], up[i]);
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) v[i] = functor_of<Activation>(p)(v[i]);
  }
  const BlockScale block(max_across_lanes<1, 8>(amax_of(v)));
  if (at.column >= p.input.columns) return;
  *reinterpret_cast<uint4*>(p.out.at(at.group, at.row) + at.column) = encode_run(block, v);
  if (at.column % kScaleGroup == 0)
    *p.out_scales.at(at.group, at.row, at.column / kScaleGroup) = __fmul_rn(block.scale, at.weight(p.input));
}

// One kernel for each of activations.ACTIVATIONS.
#define KERNEL(NAME, ACTIVATION) \
  extern "C" __global__ void __launch_bounds__(32 * kWarps) activate_##NAME(const __grid_constant__ ActivateParams p) { \
    activate_rows<ACTIVATION>(p); \
  }
KERNEL(swiglu, ClampedSwiglu)
KERNEL(geglu, Geglu)
KERNEL(geglu_tanh, GegluTanh)
KERNEL(relu2, Relu2)

extern "C" __global__ void __launch_bounds__(32 * kWarps) add_bias(const __grid_constant__ ExpertRows p) {
  const Place at(p);
  if (at.expert < 0) return;
  float v[16];
  at.read(v, p, 0, at.weight(p));
#pragma unroll
  for (int first = 0; first < 16; first += 8) {
    const float half[8] = {v[first], v[first + 1], v[first + 2], v[first + 3], v[first + 4], v[first + 5], v[first + 6], v[first + 7]};
    store_run(p.rows.at(at.group, at.row, at.column + first), p.rows.column_stride, p.columns - at.column - first, kBf16, half);
  }
}
