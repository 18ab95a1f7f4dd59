// What becomes of a finished tile. An epilogue also says which weight rows make up the tile's halves.
#pragma once
#include "gemm_accumulators.cuh"

// Adjacent output columns in BF16.
struct StoreBf16 {
  static constexpr bool kGated = false;
  using Outbox = Strips<2>;
  static DEVICE int weight_map(const Tile& tile, int) { return index_of_width(tile.width); }
  static DEVICE int weight_row(const Tile& tile, u32 half) { return tile.column + half * tile.width / 2; }
  static DEVICE const float* weight_scale(const Params& p, const Tile& tile, int index) {
    return p.w_scales[0].at(tile.expert, min(tile.column / kBlock + index, (p.columns - 1) / kBlock));
  }

  static DEVICE Span span_of(const Params& p, const Tile& tile) {
    const int strips = tile.kind == kFullWidth ? 4 : tile.kind < kShortRows ? 0 : 2;
    return {strips, 2 * tile.column, end_byte(p, tile), tile.kind == kShortRows && tile.width == kFullWidth};
  }
  static DEVICE int end_byte(const Params& p, const Tile& tile) { return 2 * min(p.columns, tile.column + tile.width); }

  // The first 128 columns of a warp's sums.
  static DEVICE void push(Outbox& outbox, u32 warp, const float* sum) {
#pragma unroll
    for (int i = 0; i < 2; ++i) outbox.push(warp, [&](u8* slab) { stage_bf16<64>(slab, sum + 32 * i); });
  }

  // A third strip would have to wait for the first to leave, so the warp stores any further columns itself.
  template <int N, bool S> static DEVICE void store(const Params& p, const Tile& tile, Outbox& outbox, u32 warp, Wide<N, 1, S>& acc) {
    if constexpr (N > kBlock) {
      const Window to = window_of(p, tile, acc.first_row(warp), end_byte(p, tile));
      outbox.await_empty();
      stage_bf16<N - kBlock>(outbox.slab(warp), acc.sum[0] + kBlock / 2);
      copy_slab<4>(to, outbox.slab(warp), 2 * (tile.column + kBlock), 2 * (N - kBlock));
    }
    push(outbox, warp, acc.sum[0]);
  }

  template <int ROWS, bool S>
  static DEVICE void store(const Params& p, const Tile& tile, Outbox&, u32 warp, const Swapped<ROWS, S>& acc) {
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
};

// The halves are 128 gate rows and the matching up rows, so a tile yields one whole 1x128 block of
// silu(gate) * up for each row and can quantise it. The row's weight folds into the new scale.
struct StoreSwiglu {
  static constexpr bool kGated = true;
  using Outbox = Strips<1>;
  static DEVICE int weight_map(const Tile&, int half) { return half; }
  static DEVICE int weight_row(const Tile& tile, int) { return tile.column; }
  // Gate's scale, up's, and the one after it.
  static DEVICE const float* weight_scale(const Params& p, const Tile& tile, int index) {
    const int last = (p.columns - 1 + (index > 0 ? p.up_offset : 0)) / kBlock;
    return p.w_scales[index > 0].at(tile.expert, min(tile.column / kBlock + (index == 2), last));
  }

  static DEVICE Span span_of(const Params& p, const Tile& tile) {
    return {tile.kind == kFullWidth, tile.column, p.columns, false};
  }

  // silu(g) = g/2 * (1 + tanh(g/2)) takes one special-function call, not two.
  static DEVICE float activate(float gate, float up) {
    const float half = __fmul_rn(0.5f, gate);
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
    return __fmul_rn(__fmaf_rn(half, tanh, half), up);
  }

  static DEVICE float weight_of(const Params& p, const Tile& tile, int row) {
    return p.row_weights.data && row < tile.rows ? *p.row_weights.at(tile.group, tile.row + row) : 1.f;
  }

  static DEVICE void store_scale(const Params& p, const Tile& tile, int row, float scale, float weight) {
    if (row < tile.rows) *p.out_scales.at(tile.group, tile.row + row, tile.column / kBlock) = __fmul_rn(scale, weight);
  }

  static DEVICE void store(const Params& p, const Tile& tile, Outbox& outbox, u32 warp, const Wide<kBlock, 2>& acc) {
    const int quad = lane_index() / 4, in_quad = lane_index() % 4, row = warp * kSlabRows + quad;
    const float weight[2] = {weight_of(p, tile, row), weight_of(p, tile, row + 8)};
    float h[64], peak[2] = {};
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      h[i] = activate(acc.sum[0][i], acc.sum[1][i]);
      peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], fabsf(h[i]));
    }
    outbox.push(warp, [&](u8* slab) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const BlockScale block(max_across_lanes<1, 4>(peak[r]));
#pragma unroll
        for (int j = 0; j < 16; ++j) {
          u8* to = slab + swizzled(quad + 8 * r, j / 2) + j % 2 * 8 + in_quad * 2;
          *reinterpret_cast<u16*>(to) = block.encode(h[4 * j + 2 * r], h[4 * j + 2 * r + 1]);
        }
        if (in_quad == 0) store_scale(p, tile, row + 8 * r, block.scale, weight[r]);
      }
    });
  }

  // A row's block is spread over all math warps. They pool their peaks in the strip that Outbox leaves alone.
  template <int ROWS, bool S>
  static DEVICE void store(const Params& p, const Tile& tile, Outbox&, u32 warp, const Swapped<ROWS, S>& acc) {
    auto peaks = reinterpret_cast<float(*)[kMathWarps]>(shared().strips[1]);
    float* inverses = peaks[kTileRows];
    const int own_row = threadIdx.x;
    const float weight = weight_of(p, tile, own_row);
    float h[ROWS / 2];
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) h[i] = activate(acc.sum[0][i], acc.sum[1][i]);
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) {
      if (i & 2) continue;
      const float peak = max_across_lanes<4, 32>(fmaxf(fabsf(h[i]), fabsf(h[i + 2])));
      if (lane_index() < 4) peaks[acc.row_of(i)][warp] = peak;
    }
    sync_threads_among<kMathWarps * 32>();
    if (own_row < ROWS) {
      float peak = 0.f;
#pragma unroll
      for (int w = 0; w < kMathWarps; ++w) peak = fmaxf(peak, peaks[own_row][w]);
      const BlockScale block(peak);
      inverses[own_row] = block.inverse;
      store_scale(p, tile, own_row, block.scale, weight);
    }
    sync_threads_among<kMathWarps * 32>();
    const int first = tile.column + acc.column_of(0, warp);
    u8* corner = p.out.at(tile.group, tile.row) + first;
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) {
      const int row = acc.row_of(i), column = i / 2 % 2 * 8;
      const u8 value = pack_fp8(__fmul_rn(h[i], inverses[row]), 0.f);
      if (row < tile.rows && first + column < p.columns) corner[row * p.out.row_stride + column] = value;
    }
  }
};
