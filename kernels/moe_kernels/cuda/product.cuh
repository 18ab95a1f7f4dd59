// One block of K of 64 rows times N weight rows, with 1x128 scales on the rows and 128x128 on the weights.
#pragma once
#include "pipeline.cuh"

// values[i] is row lane / 4 + 8 * (i / 2 % 2) of the warp's 16 and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
// The first weight row is a multiple of N, so the N rows lie in one block of scales or in two.
template <int N> struct Product {
  static constexpr int kRun = N & -N;  // columns that always share a scale
  static constexpr int kBlocks = kRun == N ? 1 : 2;
  float values[N / 2], w[kBlocks];

  // `offset` is the first weight row's distance from the start of the block whose scale is at `w_scales`.
  DEVICE void load_scales(u32 w_scales, u32 offset) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) w[b] = load_float(w_scales + (offset / kBlock + b) * 4);
  }

  // Every accumulator adds (x scale * w scale) * product with these roundings, so a row's bits never depend on its tile.
  struct Scales { float of[N / kRun][2]; };
  DEVICE Scales scales(float top, float bottom, u32 offset) const {
    Scales s;
#pragma unroll
    for (int run = 0; run < N / kRun; ++run) {
      const bool first = run == 0 || (run * kRun < kBlock && offset % kBlock + run * kRun < kBlock);
      const float weight = first ? w[0] : w[kBlocks - 1];
      s.of[run][0] = __fmul_rn(top, weight), s.of[run][1] = __fmul_rn(bottom, weight);
    }
    return s;
  }

  DEVICE void add_to(float (&sum)[N / 2], const Scales& s) const {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) sum[i] = __fmaf_rn(s.of[2 * i / kRun][i / 2 % 2], values[i], sum[i]);
  }
};
