// What becomes of a finished tile. An epilogue also says which weight rows make up the tile's halves.
#pragma once
#include "gemm_accumulators.cuh"

DEVICE Window window_of(const Params& p, const Tile& tile, int first_row, int end_byte) {
  return {p.out, bool(p.out_aligned), tile.group, tile.row + first_row, tile.rows - first_row, end_byte};
}

// Adjacent output columns in BF16.
struct StoreBf16 {
  static constexpr bool kGated = false;
  static DEVICE int weight_map(const Tile& tile, int) { return index_of_width(tile.width); }
  static DEVICE int weight_row(const Tile& tile, u32 half) { return tile.column + half * tile.width / 2; }
  static DEVICE const float* weight_scale(const Params& p, const Tile& tile, int index) {
    return p.w_scales[0].at(tile.expert, min(tile.column / kBlock + index, (p.columns - 1) / kBlock));
  }

  // A warp has two slabs. A tile of 160 or 192 takes a third among the weight rows that narrow tiles leave unused; all
  // warps are done with wider tiles once this one has passed through every stage.
  template <int N, int P, bool S>
  static DEVICE void store_part(const Params& p, const Tile& tile, u32 warp, Wide<N, P, S>& acc, int part) {
    const Window to = window_of(p, tile, acc.first_row(warp), 2 * min(p.columns, tile.column + tile.width));
    const int byte = 2 * (tile.column + acc.first_column(warp, part));
    const u8 *first = shared().staging[0][warp], *second = shared().staging[1][warp];
    const u8* spare = shared().operands[warp / 4].w + (192 + warp % 4 * kSlabRows) * kBlock;
    const bool by_engine = to.takes_boxes() && (!S || byte < to.end_byte);
    const bool uses_spare = N > 128 && by_engine && tile.has_spare_slab && p.k_blocks >= kStages;
    await_free_slab<0>();
    if constexpr (N > 128) {  // the last 64 columns; at 160 they overlap those before
      stage_bf16<64>(uses_spare ? spare : first, acc.sum[part] + (N - 64) / 2);
      if (!uses_spare) copy_slab<4>(to, first, byte + 2 * (N - 64), 128);
    }
    stage_bf16<64>(first, acc.sum[part]);
    stage_bf16<64>(second, acc.sum[part] + 32);
    acc.clear(part);
    if (__builtin_expect(by_engine, true)) {
      send_boxes([&] {
        store_box(p.out_map, {byte, to.row, to.group}, address_of(first));
        store_box(p.out_map, {byte + 128, to.row, to.group}, address_of(second));
        if (uses_spare) store_box(p.out_map, {byte + 2 * (N - 64), to.row, to.group}, address_of(spare));
      });
    } else if (to.rows > 0) {
#pragma unroll 1
      for (int i = 0; i < 2; ++i) copy_slab<1>(to, shared().staging[i][warp], byte + i * 128, 128);
    }
  }

  // Only the last part: multiply_tiles has stored any before it.
  template <int N, int P, bool S> static DEVICE void store(const Params& p, const Tile& tile, u32 warp, Wide<N, P, S>& acc) {
    store_part(p, tile, warp, acc, P - 1);
  }

  template <int ROWS, bool S> static DEVICE void store(const Params& p, const Tile& tile, u32 warp, const Swapped<ROWS, S>& acc) {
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
  static DEVICE int weight_map(const Tile&, int half) { return half; }
  static DEVICE int weight_row(const Tile& tile, int) { return tile.column; }
  // Gate's scale, up's, and the one after it.
  static DEVICE const float* weight_scale(const Params& p, const Tile& tile, int index) {
    const int last = (p.columns - 1 + (index > 0 ? p.up_offset : 0)) / kBlock;
    return p.w_scales[index > 0].at(tile.expert, min(tile.column / kBlock + (index == 2), last));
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

  static DEVICE void store(const Params& p, const Tile& tile, u32 warp, const Wide<kBlock, 2>& acc) {
    const int quad = lane_index() / 4, in_quad = lane_index() % 4, row = warp * kSlabRows + quad;
    const float weight[2] = {weight_of(p, tile, row), weight_of(p, tile, row + 8)};
    float h[64], peak[2] = {};
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      h[i] = activate(acc.sum[0][i], acc.sum[1][i]);
      peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], fabsf(h[i]));
    }
    u8* slab = shared().staging[0][warp];
    await_free_slab<0>();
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
    const Window to = window_of(p, tile, acc.first_row(warp), p.columns);
    if (to.takes_boxes()) send_boxes([&] { store_box(p.out_map, {tile.column, to.row, to.group}, address_of(slab)); });
    else if (to.rows > 0) copy_slab<1>(to, slab, tile.column, 128);
  }

  // A row's block is spread over all math warps. They pool their peaks in the staging half that Wide leaves alone.
  template <int ROWS, bool S> static DEVICE void store(const Params& p, const Tile& tile, u32 warp, const Swapped<ROWS, S>& acc) {
    auto peaks = reinterpret_cast<float(*)[kMathWarps]>(shared().staging[1]);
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
