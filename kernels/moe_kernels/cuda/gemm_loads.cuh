// The warps that fill the grouped GEMM's stages. They share their schedulers with math warps, where 40 more
// instructions in a block of K cost 1.5%, so the loops are kept bare.
#pragma once
#include "gemm_layout.cuh"

// One lane runs this.
template <class Epilogue> DEVICE void load_operands(const Params& p) {
  Pipeline stage;
  for (TileQueue queue; queue.await_front().kind; queue.pop_alone()) {
    const Tile tile = queue.front();
    const bool tall = tile.rows > kShortRows;
    const u32 bytes = (tile.width + (tall ? kTileRows : (tile.rows + kSlabRows - 1) & -kSlabRows)) * kBlock;
    const u64 x_policy = cache_policy(false), w_policy = cache_policy(tile.weights_read_once);
#pragma unroll 1
    for (int byte = 0; byte < p.k_blocks * kBlock; byte += kBlock, stage.advance()) {
      auto load_half = [&](auto load, u32 half) {
        const Box box{byte, Epilogue::weight_row(tile, half), tile.expert};
        load(stage.w(half * tile.width / 2), p.w_map[Epilogue::weight_map(tile, half)], box, stage.full(), w_policy);
      };
      stage.await_empty();
      if (tile.shares_weights) load_half(load_box_for_pair, blockIdx.x % 2);
      else load_half(load_box, 0), load_half(load_box, 1);
      if (tall) {
        load_box(stage.x(), p.x_map, {byte, tile.row, tile.group}, stage.full(), x_policy);
      } else {
#pragma unroll 1
        for (int row = 0; row < tile.rows; row += kSlabRows)
          load_box(stage.x(row), p.x_slab_map, {byte, tile.row + row, tile.group}, stage.full(), x_policy);
      }
      stage.full().arrive_expecting(bytes);
    }
  }
}

// Plain loads take scales of any strides, so callers need no transpose. They run two blocks ahead, into registers.
// Rows past the tile's end repeat its last: they reach only results that are never stored.
template <class Epilogue> DEVICE void load_scales(const Params& p, int thread) {
  constexpr int kThreads = kScaleWarps * 32;
  static_assert(2 * kThreads == kTileRows, "two rows a thread");
  const int w_index = min(thread, 2);
  Pipeline stage;
  for (TileQueue queue; uniform(queue.await_front().kind); queue.pop()) {
    const Tile tile = queue.front();
    const int last = max(tile.rows - 1, 0);
    const float* top = p.x_scales.at(tile.group, tile.row + min(thread, last));
    const float* bottom = p.x_scales.at(tile.group, tile.row + min(thread + kThreads, last));
    const float* w = Epilogue::weight_scale(p, tile, w_index);
    const i64 x_step = p.x_scales.column_stride, w_step = p.w_scales[w_index > 0].column_stride;
    float held[2][3];
    auto load = [&](float (&to)[3]) {
      to[0] = load_global(top), to[1] = load_global(bottom), to[2] = load_global(w);
      top += x_step, bottom += x_step, w += w_step;
    };
    auto pass_on = [&](const float (&from)[3]) {
      stage.await_empty();
      store_float(stage.x_scale(thread), from[0]), store_float(stage.x_scale(thread + kThreads), from[1]);
      store_float(stage.w_scale(w_index), from[2]);
      __syncwarp();
      if (elected()) stage.full().arrive();
      stage.advance();
    };
    int left = p.k_blocks;
    load(held[0]);
    if (left > 1) load(held[1]);
#pragma unroll 1
    for (; left > 3; left -= 2) pass_on(held[0]), load(held[0]), pass_on(held[1]), load(held[1]);
    pass_on(held[0]);
    if (left > 2) load(held[0]);
    if (left > 1) pass_on(held[1]);
    if (left > 2) pass_on(held[0]);
  }
}
