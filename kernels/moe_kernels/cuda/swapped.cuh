// A tile of few rows, with the operands swapped: the rows are the instruction's N side, so they cost only their own work.
// Eight warps hold it, each 16 weight rows of both halves. `Gemm`, `Tile` and `Stage` are a kernel's own types.
#pragma once
#include "slabs.cuh"
#include "swiglu.cuh"

constexpr int kMathWarps = 8;
constexpr int kShortRows = 64;  // the most in such a tile

// With STRADDLES the up half crosses a block of scales.
template <int ROWS, bool STRADDLES> struct Swapped {
  static constexpr int kValues = ROWS / 2;
  static constexpr bool kTall = false;
  float sum[2][kValues] = {};
  u32 lane = fresh_lane_index();

  DEVICE int row_of(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }
  DEVICE int column_of(int i, u32 warp) const { return warp * 16 + lane / 4 + i / 2 % 2 * 8; }

  template <class Tile> DEVICE void start(const Tile&) {}
  template <class Stage> DEVICE void load_scales(const Stage&, u32) {}  // add_block does

  // One block of K on its way through the tensor cores.
  struct Block {
    float product[2][kValues], w[2][2];
    float2 x[ROWS / 8];

    template <class Gemm, class Stage> DEVICE void start(const Swapped& acc, const Gemm& p, const Stage& stage, u32 warp) {
#pragma unroll
      for (int j = 0; j < ROWS / 8; ++j) x[j] = load_float2(stage.x_scale(acc.row_of(4 * j)));
      const float2 both = load_float2(stage.w_scale(0));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        w[0][r] = both.x;
        w[1][r] = STRADDLES ? load_float(stage.w_scale(1 + (p.up_offset + acc.column_of(2 * r, warp)) / kBlock)) : both.y;
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        start_product(product[half], stage.w_matrix(half * kBlock + warp / 4 * 64), stage.x_matrix(0));
    }
    DEVICE void finish() { finish_product(product[0]), finish_product(product[1]); }
  };

  DEVICE void add(const Block& block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const float scale = __fmul_rn(i % 2 ? block.x[i / 4].y : block.x[i / 4].x, block.w[half][i / 2 % 2]);
        sum[half][i] = __fmaf_rn(scale, block.product[half][i], sum[half][i]);
      }
    }
  }

  template <class Gemm, class Stage, class Work> DEVICE void add_block(const Gemm& p, const Stage& stage, u32 warp, Work meanwhile) {
    Block block;
    block.start(*this, p, stage, warp);
    meanwhile();
    block.finish();
    stage.release();
    add(block);
  }
};

template <class Gemm, class Tile, int ROWS, bool S>
DEVICE void store_bf16(const Gemm& p, const Tile& tile, u32 warp, const Swapped<ROWS, S>& acc) {
  const int first = tile.column + acc.column_of(0, warp);
  const int end = min(p.columns, tile.column + tile.width);
  u8* corner = p.out.at(tile.group, tile.row) + 2 * first;
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    u16* to = reinterpret_cast<u16*>(corner + acc.row_of(i) * p.out.row_stride);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = half * kBlock + i / 2 % 2 * 8;
      if (acc.row_of(i) < tile.rows && first + column < end) to[column] = pack_bf16(acc.sum[half][i], 0.f);
    }
  }
}

// A row's block is spread over all math warps, which pool their peaks here.
struct Peaks { float of[kShortRows][kMathWarps], inverses[kShortRows]; };

// Finds each row's scale for values in the order of `acc`, and leaves its inverse in `peaks`. The thread whose number
// is the row's passes the scale to `take`.
template <int ROWS, bool S, class Take>
DEVICE void find_scales(const Swapped<ROWS, S>& acc, u32 warp, const float (&v)[ROWS / 2], Peaks& peaks, Take take) {
  const int own_row = threadIdx.x;
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    if (i & 2) continue;
    const float peak = max_across_lanes<4, 32>(fmaxf(fabsf(v[i]), fabsf(v[i + 2])));
    if (lane_index() < 4) peaks.of[acc.row_of(i)][warp] = peak;
  }
  sync_threads_among<kMathWarps * 32>();
  if (own_row < ROWS) {
    float peak = 0.f;
#pragma unroll
    for (int w = 0; w < kMathWarps; ++w) peak = fmaxf(peak, peaks.of[own_row][w]);
    const BlockScale block(peak);
    peaks.inverses[own_row] = block.inverse;
    take(own_row, block.scale);
  }
  sync_threads_among<kMathWarps * 32>();
}

// `weight` is that of the row whose number is the thread's.
template <class Gemm, class Tile, int ROWS, bool S>
DEVICE void store_swiglu(const Gemm& p, const Tile& tile, u32 warp, const Swapped<ROWS, S>& acc, float weight, Peaks& peaks) {
  float h[ROWS / 2];
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) h[i] = activate(acc.sum[0][i], acc.sum[1][i]);
  find_scales(acc, warp, h, peaks, [&](int row, float scale) { store_scale(p, tile, row, scale, weight); });
  const int first = tile.column + acc.column_of(0, warp);
  u8* corner = p.out.at(tile.group, tile.row) + first;
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    const int row = acc.row_of(i), column = i / 2 % 2 * 8;
    const u8 value = pack_fp8(__fmul_rn(h[i], peaks.inverses[row]), 0.f);
    if (row < tile.rows && first + column < p.columns) corner[row * p.out.row_stride + column] = value;
  }
}
