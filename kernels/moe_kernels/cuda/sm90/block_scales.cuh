// Scales one block of K of 64 rows times N weight rows, with 1x128 scales on the rows and 128x128 on the weights.
//
// A lane's value i is row lane / 4 + 8 * (i / 2 % 2) of its warp's 16, and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
// The first weight row is a multiple of N past the start of a block of scales, so the N rows lie in one block or two.
#pragma once
#include "sm90/pipeline.cuh"

template <int N> constexpr int kRunOf = N & -N;  // columns that always share a scale

// Every accumulator adds (x scale * w scale) * partial sum with these roundings, so a row's bits never depend on its
// tile.
template <int N> struct PartialScales {
  float of[N / kRunOf<N>][2];  // for each run of columns, the lane's two rows

  DEVICE void add(const float (&partial)[N / 2], float (&sum)[N / 2]) const {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) sum[i] = __fmaf_rn(of[2 * i / kRunOf<N>][i / 2 % 2], partial[i], sum[i]);
  }
};

// As PartialScales, for 128 weight rows of which those from SPLIT on lie in a second block of scales.
template <int SPLIT> struct SplitScales {
  static_assert(SPLIT % 8 == 0, "a lane's values change their scale together");
  float of[2][2];

  DEVICE SplitScales(float top, float bottom, float first, float second)
      : of{{__fmul_rn(top, first), __fmul_rn(bottom, first)}, {__fmul_rn(top, second), __fmul_rn(bottom, second)}} {}

  DEVICE void add(const float (&partial)[64], float (&sum)[64]) const {
#pragma unroll
    for (int i = 0; i < 64; ++i) sum[i] = __fmaf_rn(of[i / 4 * 8 >= SPLIT][i / 2 % 2], partial[i], sum[i]);
  }
};

// `offset` is the first weight row's distance from the start of the tile's first block of scales.
template <int N> struct WeightScales {
  static constexpr int kGroup = Operand::kScaleGroupN, kRun = kRunOf<N>, kBlocks = kRun == N ? 1 : 2;
  float of[kBlocks];

  DEVICE void load(u32 of_tile, u32 offset) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) of[b] = !Operand::kBlockScales ? 1.f : load_float(of_tile + (offset / kGroup + b) * 4);
  }

  DEVICE PartialScales<N> times(float top, float bottom, u32 offset) const {
    PartialScales<N> scales;
#pragma unroll
    for (int run = 0; run < N / kRun; ++run) {
      const bool first = run == 0 || (run * kRun < kGroup && offset % kGroup + run * kRun < kGroup);
      const float weight = first ? of[0] : of[kBlocks - 1];
      scales.of[run][0] = __fmul_rn(top, weight), scales.of[run][1] = __fmul_rn(bottom, weight);
    }
    return scales;
  }
};

// Waits for a block's partial sums and adds them, where each of 128 weight rows has a scale of its own. The lane's four
// of each 16 lie at `weight_scales`, 64 bytes apart.
template <int COUNT> DEVICE void add_with_row_scales(float (&partial)[COUNT], const float (&rows)[2], u32 weight_scales, float (&sum)[COUNT]) {
  float scales[2][4];
  load_float4(scales[0], weight_scales);
  wgmma_wait(partial);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const int next = i / 8 + 1;
    if (i % 8 == 0 && next < COUNT / 8) load_float4(scales[next % 2], weight_scales + 64 * next);
    sum[i] = __fmaf_rn(__fmul_rn(rows[i / 2 % 2], scales[i / 8 % 2][i / 4 % 2 * 2 + i % 2]), partial[i], sum[i]);
  }
}
