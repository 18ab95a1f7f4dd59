// A tile of few rows, with the operands swapped: the rows are the instruction's N side, so they cost only their own work.
// Eight warps hold it, each 16 weight rows of both halves. `Gemm`, `Tile` and `Stage` are a kernel's own types.
#pragma once
#include "common/activations.cuh"
#include "sm90/column_terms.cuh"
#include "sm90/slabs.cuh"

constexpr int kMathWarps = 8;
constexpr int kShortRows = 64;  // the most in such a tile
constexpr int kHalfWidth = 128;  // weight rows in each half of a full tile
static_assert(kHalfWidth == Operand::kScaleGroupN, "a half has one weight scale for each K block");

template <class Gemm, class Tile> DEVICE float weight_of(const Gemm& p, const Tile& tile, int row) {
  return p.row_weights.data && row < tile.rows ? *p.row_weights.at(tile.group, tile.row + row) : 1.f;
}

// With STRADDLES the up half crosses a block of scales.
template <int ROWS, bool STRADDLES> struct Swapped {
  static constexpr int kValues = ROWS / 2;
  static constexpr bool kTall = false, kSwapped = true;
  float sum[2][kValues] = {};
  u32 lane = fresh_lane_index();
  float scales[2][2], biases[2][2];  // the terms of the lane's columns
  float weights[(ROWS + 31) / 32];   // of the row that is the lane's number, and of that 32 further

  DEVICE int row_of(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }
  DEVICE int column_of(int i, u32 warp) const { return warp * 16 + lane / 4 + i / 2 % 2 * 8; }

  template <class Stage> DEVICE void load_scales(const Stage&, u32) {}  // add_block does

  template <class Stage> DEVICE void load_row_scales(float2 (&x)[ROWS / 8], const Stage& stage) const {
#pragma unroll
    for (int j = 0; j < ROWS / 8; ++j) x[j] = load_float2(stage.x_scale(row_of(4 * j)));
  }

  // One block of K on its way through the tensor cores.
  struct Block {
    float partial[2][kValues], w[2][2];
    float2 x[ROWS / 8];

    template <class Gemm, class Stage> DEVICE void start(const Swapped& acc, const Gemm& p, Stage& stage, u32 warp) {
      acc.load_row_scales(x, stage);
      const float2 both = !Operand::kBlockScales ? float2{1.f, 1.f} : load_float2(stage.w_scale(0));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        w[0][r] = both.x;
        w[1][r] = STRADDLES ? load_float(stage.w_scale(1 + (p.up_offset + acc.column_of(2 * r, warp)) / Operand::kScaleGroupN)) : both.y;
        if constexpr (Operand::kScalesEachRow) {
#pragma unroll
          for (int half = 0; half < 2; ++half) w[half][r] = load_float(stage.row_scale(half * kHalfWidth + acc.column_of(2 * r, warp)));
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        wgmma_start(partial[half], stage.w_half(half, warp), stage.x_matrix(0));
    }
    DEVICE void finish() { wgmma_wait(partial[0]), wgmma_wait(partial[1]); }
  };

  DEVICE void add(int half, const float (&partial)[kValues], const float2 (&x)[ROWS / 8], const float (&w)[2]) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum[half][i] = __fmaf_rn(__fmul_rn(i % 2 ? x[i / 4].y : x[i / 4].x, w[i / 2 % 2]), partial[i], sum[half][i]);
  }

  DEVICE void add(const Block& block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) add(half, block.partial[half], block.x, block.w[half]);
  }

  template <class Gemm, class Stage, class Work> DEVICE void add_block(const Gemm& p, const Stage& stage, u32 warp, Work meanwhile) {
    Block block;
    block.start(*this, p, stage, warp);
    meanwhile();
    block.finish();
    stage.release();
    add(block);
  }

  // Before the main loop, which hides the wait. With `weighted` the rows' weights multiply the bias.
  template <class Gemm, class Tile> DEVICE void load_terms(const Gemm& p, const Tile& tile, u32 warp, bool gated, bool weighted) {
#pragma unroll
    for (int i = 0; i < 4 * kHasTerms; ++i) {
      const TermsAt terms = terms_of(p, tile, gated, i / 2, column_of(2 * i, warp));
      scales[i / 2][i % 2] = terms.scale_of(0), biases[i / 2][i % 2] = terms.bias_of(0);
    }
#pragma unroll
    for (int i = 0; i < (ROWS + 31) / 32 * kHasBias; ++i) weights[i] = weighted ? weight_of(p, tile, 32 * i + lane) : 1.f;
  }

  template <class... Unused> DEVICE void add_terms(const Unused&...) {
#pragma unroll
    for (int i = 0; i < kValues * kHasTerms; ++i) {
      if (i & 2) continue;
      const float weight = kHasBias ? __shfl_sync(kAllLanes, weights[i / 16], row_of(i) % 32) : 1.f;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& value = sum[j / 2][i + j % 2 * 2];
        value = with_terms(value, scales[j / 2][j % 2], biases[j / 2][j % 2], weight);
      }
    }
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
      const int column = half * kHalfWidth + i / 2 % 2 * 8;
      if (acc.row_of(i) < tile.rows && first + column < end) to[column] = pack_bf16(acc.sum[half][i], 0.f);
    }
  }
}

// A tile of an activation without a gate has a second block of columns, unless the output ends before it.
template <class Gemm, class Tile> DEVICE bool has_block(const Gemm& p, const Tile& tile, int block) {
  return block == 0 || tile.column + kScaleGroup < p.columns;
}

template <class Gemm, class Tile>
DEVICE void store_scale(const Gemm& p, const Tile& tile, int row, int block, float scale, float weight) {
  if (row < tile.rows && has_block(p, tile, block))
    *p.out_scales.at(tile.group, tile.row + row, tile.column / kScaleGroup + block) = __fmul_rn(scale, weight);
}

// A row's block is shared among all math warps, which pool their amaxes here.
struct Amaxes { float of[kShortRows][kMathWarps], inverses[kShortRows]; };

// Finds each row's scale for values in the order of `acc`, and leaves its inverse in `amaxes`. The thread whose number
// is the row's makes the scale of the row's amax, and returns it from `make`.
template <int ROWS, bool S, class Make>
DEVICE void find_scales(const Swapped<ROWS, S>& acc, u32 warp, const float (&v)[ROWS / 2], Amaxes& amaxes, Make make) {
  const int own_row = threadIdx.x;
#pragma unroll
  for (int i = 0; i < ROWS / 2; ++i) {
    if (i & 2) continue;
    const float amax = max_across_lanes<4, 32>(fmaxf(fabsf(v[i]), fabsf(v[i + 2])));
    if (lane_index() < 4) amaxes.of[acc.row_of(i)][warp] = amax;
  }
  named_barrier_sync<kMathWarps * 32>();
  if (own_row < ROWS) {
    float amax = 0.f;
#pragma unroll
    for (int w = 0; w < kMathWarps; ++w) amax = fmaxf(amax, amaxes.of[own_row][w]);
    amaxes.inverses[own_row] = make(own_row, amax).inverse;
  }
  named_barrier_sync<kMathWarps * 32>();
}

// `weight` is that of the row whose number is the thread's.
template <class Activation, class Gemm, class Tile, int ROWS, bool S>
DEVICE void store_activated(const Gemm& p, const Gate& numbers, const Tile& tile, u32 warp, const Swapped<ROWS, S>& acc, float weight,
                            Amaxes& amaxes) {
  static_assert(kHalfWidth == kScaleGroup, "a half yields one scale group of each row");
#pragma unroll
  for (int block = 0; block < kBlocksOf<Activation>; ++block) {
    float h[ROWS / 2];
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) h[i] = activated<Activation>(numbers, acc.sum, block, i);
    find_scales(acc, warp, h, amaxes, [&](int row, float amax) {
      const BlockScale scale(amax);
      return store_scale(p, tile, row, block, scale.scale, weight), scale;
    });
    const int first = tile.column + block * kScaleGroup + acc.column_of(0, warp);
    u8* corner = p.out.at(tile.group, tile.row) + first;
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) {
      if (i & 2) continue;
      const int row = acc.row_of(i);
      const u16 values = pack_fp8(__fmul_rn(h[i], amaxes.inverses[row]), __fmul_rn(h[i + 2], amaxes.inverses[row]));
      u8* to = corner + row * p.out.row_stride;
      if (row < tile.rows && first < p.columns) to[0] = values;
      if (row < tile.rows && first + 8 < p.columns) to[8] = values >> 8;
    }
  }
}
