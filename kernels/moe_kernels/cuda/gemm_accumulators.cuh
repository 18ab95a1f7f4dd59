// The two ways in which the eight math warps hold a tile. Both add (x scale * w scale) * product block by
// block with the same roundings, so a row has the same bits whichever holds it.
#pragma once
#include "gemm_layout.cuh"

// Up to 128 rows on the instruction's M side: each warp has 16 rows and all 256 weight rows.
// sum[half][i] is row lane / 4 + 8 * (i / 2 % 2) of the warp's slab and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
struct Wide {
  float sum[2][64] = {};

  DEVICE void add_block(const Params&, const Pipeline& stage, int warp) {
    const int row = warp * kSlabRows + lane_index() / 4;
    const float top = load_float(stage.x_scale(row)), bottom = load_float(stage.x_scale(row + 8));
#pragma unroll
    for (int half = 0; half < 2; ++half) {  // in turn: the registers hold one product beside the sums
      const float w = load_float(stage.w_scale(half));
      float product[64];
      start_product(product, stage.x() + warp / 4 * 64 * kBlock, stage.w(half));
      const float scale[2] = {__fmul_rn(top, w), __fmul_rn(bottom, w)};
      finish_product(product);
      if (half == 1) stage.release();
#pragma unroll
      for (int i = 0; i < 64; ++i) sum[half][i] = __fmaf_rn(scale[i / 2 % 2], product[i], sum[half][i]);
    }
  }
};

// Operands swapped: ROWS rows on the instruction's N side, so a few rows cost a few rows' work.
// Each warp has 16 weight rows of both halves. With STRADDLES the up half crosses a block of scales.
template <int ROWS, bool STRADDLES> struct Swapped {
  static constexpr int kValues = ROWS / 2;
  float sum[2][kValues] = {};

  static DEVICE int row_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }
  static DEVICE int column_of(int i, int warp) { return warp * 16 + lane_index() / 4 + i / 2 % 2 * 8; }

  DEVICE void add_block(const Params& p, const Pipeline& stage, int warp) {
    float product[2][kValues], w[2][2];
    float2 x[ROWS / 8];
#pragma unroll
    for (int j = 0; j < ROWS / 8; ++j) x[j] = load_float2(stage.x_scale(row_of(4 * j)));
    const float2 both = load_float2(stage.w_scale(0));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      w[0][r] = both.x;
      w[1][r] = STRADDLES ? load_float(stage.w_scale(1 + (p.up_offset + column_of(2 * r, warp)) / kBlock)) : both.y;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) start_product(product[half], stage.w(half) + warp / 4 * 64 * kBlock, stage.x());
    finish_product(product[0]);
    finish_product(product[1]);
    stage.release();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float scale = __fmul_rn(i % 2 ? x[i / 4].y : x[i / 4].x, w[half][i / 2 % 2]);
        sum[half][i] = __fmaf_rn(scale, product[half][i], sum[half][i]);
      }
    }
  }
};
