// What becomes of a finished tile. An epilogue also says which weight rows make up the tile's halves.
// Nothing is written outside the tile's rows: the next expert's may follow without a gap.
#pragma once
#include "gemm_accumulators.cuh"

// Sends a warp's staged 16 rows x 128 bytes to the output, `byte` bytes into each row.
DEVICE void flush_slab(const Params& p, const Tile& tile, int warp, const u8* slab, int byte, int row_bytes) {
  const int first = tile.row + warp * kSlabRows, rows = tile.rows - warp * kSlabRows;
  show_to_copy_engine();
  __syncwarp();
  if (rows >= kSlabRows && p.out_aligned) {
    if (lane_index() == 0) store_box(p.out_map, {byte, first, tile.group}, address_of(slab));
  } else {
    const int chunk = lane_index() % 8, size = min(16, row_bytes - byte - chunk * 16);
#pragma unroll 1
    for (int row = lane_index() / 8; row < min(rows, kSlabRows) && size > 0; row += 4) {
      const u8* from = slab + swizzled(row, chunk);
      u8* to = p.out.at(tile.group, first + row) + byte + chunk * 16;
      if (p.out_aligned) {
        *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      } else {
#pragma unroll 1
        for (int i = 0; i < size; ++i) to[i] = from[i];
      }
    }
  }
  if (lane_index() == 0) commit_stores();  // an empty commit too, so that await_stores counts slabs
}

template <int PENDING> DEVICE void await_free_slab() {
  if (lane_index() == 0) await_stores<PENDING>();
  __syncwarp();
}

// 256 adjacent output columns in BF16.
struct StoreBf16 {
  static constexpr int kBlocks = 2;  // of output columns in a tile
  static DEVICE int weight_block(const Tile& tile, int half) { return tile.block + half; }

  static DEVICE void store(const Params& p, const Tile& tile, int warp, const Wide& acc) {
#pragma unroll
    for (int box = 0; box < 4; ++box) {
      const u8* slab = shared().staging[box % 2][warp];
      await_free_slab<1>();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* v = &acc.sum[box / 2][box % 2 * 32 + j * 8];
        store_matrices(address_of(slab) + swizzled(lane_index() % 16, 2 * j + lane_index() / 16),
                       pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7]));
      }
      flush_slab(p, tile, warp, slab, tile.block * kBlock * 2 + box * 128, p.columns * 2);
    }
  }

  template <int ROWS, bool S> static DEVICE void store(const Params& p, const Tile& tile, int warp, const Swapped<ROWS, S>& acc) {
    const int first = tile.block * kBlock + acc.column_of(0, warp);
    const int end = min(p.columns, (tile.block + tile.halves) * kBlock);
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
  static constexpr int kBlocks = 1;
  static DEVICE int weight_block(const Tile& tile, int) { return tile.block; }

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
    if (row < tile.rows) *p.out_scales.at(tile.group, tile.row + row, tile.block) = __fmul_rn(scale, weight);
  }

  static DEVICE void store(const Params& p, const Tile& tile, int warp, const Wide& acc) {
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
    flush_slab(p, tile, warp, slab, tile.block * kBlock, p.columns);
  }

  // A row's block is spread over all math warps. They pool their peaks in the staging half that Wide leaves alone.
  template <int ROWS, bool S> static DEVICE void store(const Params& p, const Tile& tile, int warp, const Swapped<ROWS, S>& acc) {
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
    const int first = tile.block * kBlock + acc.column_of(0, warp);
    u8* corner = p.out.at(tile.group, tile.row) + first;
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i) {
      const int row = acc.row_of(i), column = i / 2 % 2 * 8;
      const u8 value = pack_fp8(__fmul_rn(h[i], inverses[row]), 0.f);
      if (row < tile.rows && first + column < p.columns) corner[row * p.out.row_stride + column] = value;
    }
  }
};
