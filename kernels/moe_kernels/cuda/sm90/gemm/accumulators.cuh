// How the eight math warps hold a tile of many rows; swapped.cuh holds few. All add (x scale * w scale) * partial sum
// block by block with the same roundings, so a row has the same bits whichever holds it.
#pragma once
#include "sm90/block_scales.cuh"
#include "sm90/gemm/rings.cuh"

// The terms of N columns of a warp's sums, which lie in the order of block_scales.cuh. Each lane keeps two of every 64
// columns, which takes so few registers that they can be loaded long before they are needed.
template <int N> struct LaneTerms {
  static constexpr int kPairs = (N + 63) / 64;
  float2 scales[kPairs], biases[kPairs];
  float weights[2];

  // `sum` holds COLUMNS of them, from `first` on.
  template <int COLUMNS> DEVICE void add(float* sum, int first) const {
    const u32 in_quad = kHasTerms ? fresh_lane_index() % 4 : 0;
#pragma unroll
    for (int j = 0; j < COLUMNS / 8 * kHasTerms; ++j) {
      const int column = first + 8 * j;
      auto own = [&](bool wanted, const float2 (&pairs)[kPairs]) {
        auto from_lane = [&](float value) { return wanted ? __shfl_sync(kAllLanes, value, column % 64 / 2 + in_quad) : 0.f; };
        return float2{from_lane(pairs[column / 64].x), from_lane(pairs[column / 64].y)};
      };
      const float2 scale = own(Operand::kRowScales, scales), bias = own(kHasBias, biases);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float* pair = sum + 4 * j + 2 * r;
        pair[0] = with_terms(pair[0], scale.x, bias.x, weights[r]), pair[1] = with_terms(pair[1], scale.y, bias.y, weights[r]);
      }
    }
  }
};

// Else the registers cannot hold a tile's terms through its main loop.
constexpr bool kLoadsTermsEarly = !Operand::kPacked && !(kHasBias && Operand::kRowScales);

// Rows on the instruction's M side: each warp has 16 rows and PARTS runs of N weight rows, in the order of
// block_scales.cuh.
// The two warpgroups have 64 rows each or, in a SHORT tile, the same rows and half of the weight rows each.
// With an OFFSET the second part starts that far into a block of scales.
template <int N, int PARTS, bool SHORT = false, int OFFSET = 0> struct Wide {
  static constexpr int kWidth = N * PARTS * (1 + SHORT);
  static constexpr bool kTall = !SHORT, kSwapped = false;
  float sum[PARTS][N / 2] = {};
  u32 lane = fresh_lane_index();
  u32 offset;  // of the tile's first weight row in its block of scales
  float top, bottom;  // the scales of this lane's two rows
  WeightScales<N> weights[PARTS];
  float past_offset;  // the scale of the block in which the second part ends
  LaneTerms<N> terms[PARTS];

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
    if (OFFSET) past_offset = load_float(stage.w_scale(threadIdx.y + 2));
  }

  // Needs the block's scales loaded. `meanwhile` runs while the tensor cores work on the last part, and may load the next.
  template <class Work> DEVICE void add_block(const GemmParams&, const Pipeline& stage, u32 warp, Work meanwhile) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {  // in turn: the registers hold one partial sum beside the sums
      const int column = first_column(warp, part);
      float partial[N / 2];
      wgmma_start(partial, stage.x_matrix(SHORT ? 0 : warp / 4 * 64), stage.w_matrix(column));
      if constexpr (Operand::kScalesEachRow) {
        const float rows[2] = {top, bottom};
        if (part == PARTS - 1) meanwhile();
        add_with_row_scales(partial, rows, stage.row_scale(column) + lane % 4 * 16, sum[part]);
        if (part == PARTS - 1) __syncwarp(), stage.release();
        continue;
      }
      auto finish = [&](auto scales) {
        for (auto& run : scales.of) asm volatile("" : "+f"(run[0]), "+f"(run[1]));  // now, not among the sums
        if (part == PARTS - 1) meanwhile();
        wgmma_wait(partial);
        if (part == PARTS - 1) stage.release();
        scales.add(partial, sum[part]);
      };
      if constexpr (OFFSET > 0) {
        if (part == 1) {
          finish(SplitScales<N - OFFSET>(top, bottom, weights[1].of[0], past_offset));
          continue;
        }
      }
      finish(weights[part].times(top, bottom, offset + column));
    }
  }

  // With `gated` the parts are gate and up. With `weighted` the rows' weights multiply the bias.
  DEVICE void load_part_terms(const GemmParams& p, const Tile& tile, u32 warp, bool gated, bool weighted, int part) {
    if (!kHasTerms) return;
    const u32 lane = fresh_lane_index();
    const TermsAt columns = terms_of(p, tile, gated, part, first_column(warp, 0) + 2 * lane);
#pragma unroll
    for (int i = 0; i < LaneTerms<N>::kPairs; ++i) terms[part].scales[i] = columns.two_scales(64 * i), terms[part].biases[i] = columns.two_biases(64 * i);
#pragma unroll
    for (int r = 0; r < 2; ++r) terms[part].weights[r] = kHasBias && weighted ? weight_of(p, tile, first_row(warp) + lane / 4 + 8 * r) : 1.f;
  }

  // Before the main loop, which hides the wait.
  DEVICE void load_terms(const GemmParams& p, const Tile& tile, u32 warp, bool gated, bool weighted) {
#pragma unroll
    for (int part = 0; part < PARTS * kLoadsTermsEarly; ++part) load_part_terms(p, tile, warp, gated, weighted, part);
  }

  DEVICE void add_terms(const GemmParams& p, const Tile& tile, u32 warp, bool gated, bool weighted) {
#pragma unroll
    for (int part = 0; part < PARTS * !kLoadsTermsEarly; ++part) load_part_terms(p, tile, warp, gated, weighted, part);
#pragma unroll
    for (int part = 0; part < PARTS; ++part) terms[part].template add<N>(sum[part], 0);
  }
};
