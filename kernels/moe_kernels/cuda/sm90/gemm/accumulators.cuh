// How the eight math warps hold a tile of many rows; swapped.cuh holds few. All add (x scale * w scale) * partial sum
// block by block with the same roundings, so a row has the same bits whichever holds it.
#pragma once
#include "sm90/block_scales.cuh"
#include "sm90/gemm/rings.cuh"

// Rows on the instruction's M side: each warp has 16 rows and PARTS runs of N weight rows, in the order of
// block_scales.cuh.
// The two warpgroups have 64 rows each or, in a SHORT tile, the same rows and half of the weight rows each.
template <int N, int PARTS, bool SHORT = false> struct Wide {
  static constexpr int kWidth = N * PARTS * (1 + SHORT);
  static constexpr bool kTall = !SHORT;
  float sum[PARTS][N / 2] = {};
  u32 lane = fresh_lane_index();
  u32 offset;  // of the tile's first weight row in its block of scales
  float top, bottom;  // the scales of this lane's two rows
  WeightScales<N> weights[PARTS];

  static DEVICE int first_row(u32 warp) { return (SHORT ? warp % 4 : warp) * kSlabRows; }
  static DEVICE int first_column(u32 warp, int part) { return (SHORT ? warp / 4 : part) * N; }

  DEVICE void start(const Tile& tile) { offset = N == Operand::kScaleGroupN ? 0 : uniform(u32(tile.column) % Operand::kScaleGroupN); }

  DEVICE void clear(int part) {
#pragma unroll
    for (float& value : sum[part]) value = 0;
  }

  DEVICE void load_scales(const Pipeline& stage, u32 warp) {
    const int row = first_row(warp) + lane / 4;
    top = load_float(stage.x_scale(row)), bottom = load_float(stage.x_scale(row + 8));
    // threadIdx.y is 0. Without it the compiler moves the scales to uniform registers, and so waits for them among the sums.
#pragma unroll
    for (int part = 0; part < PARTS; ++part) weights[part].load(stage.w_scale(threadIdx.y), offset + first_column(warp, part));
  }

  // Needs the block's scales loaded. `meanwhile` runs while the tensor cores work on the last part, and may load the next.
  template <class Work> DEVICE void add_block(const GemmParams&, const Pipeline& stage, u32 warp, Work meanwhile) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {  // in turn: the registers hold one partial sum beside the sums
      const int column = first_column(warp, part);
      float partial[N / 2];
      wgmma_start(partial, stage.x_matrix(SHORT ? 0 : warp / 4 * 64), stage.w_matrix(column));
      auto scales = weights[part].times(top, bottom, offset + column);
      for (auto& run : scales.of) asm volatile("" : "+f"(run[0]), "+f"(run[1]));  // now, not among the sums
      if (part == PARTS - 1) meanwhile();
      wgmma_wait(partial);
      if (part == PARTS - 1) stage.release();
      scales.add(partial, sum[part]);
    }
  }
};
