// The warps that fill the grouped GEMM's stages. They share their schedulers with math warps, where 40 more
// instructions in a block of K cost 1.5%, so the loops are kept bare.
#pragma once
#include "sm90/four_bit/in_place.cuh"

// Memory would idle until the first tile is known. With few experts that tile is easy to guess, so the CTAs share out
// the first two blocks of the leading weights and rows, and fetch them into L2. One lane runs this.
template <class Epilogue> DEVICE void prefetch_operands(const GemmParams& p) {
  constexpr int kMostExperts = 32, kMostRowTiles = 16;
  if (Operand::kPacked || p.runs > kMostExperts || p.owners) return;
  auto fetch = [](const TensorMap& map, int row, int group) {
    tma_prefetch(map, {0, row, group}), tma_prefetch(map, {Operand::kRowBytes, row, group});
  };
  const u32 pair = blockIdx.x / 2, half = blockIdx.x % 2, column_tiles = full_width_tiles<Epilogue::kGateAndUp>(p);
  const u32 expert = small_quotient(pair, column_tiles);
  Tile guess;
  guess.width = kFullWidth, guess.column = (pair - expert * column_tiles) * (Epilogue::kGateAndUp ? kHalfWidth : kFullWidth);
  if (expert < p.runs) fetch(p.w_map[Epilogue::weight_map(guess, half)], Epilogue::weight_row(guess, half), expert);

  if (p.x.row_to_token) return;
  const u32 tile = gridDim.x - 1 - blockIdx.x, row_tiles = (p.capacity + kTileRows - 1u) / kTileRows;
  const u32 group = small_quotient(tile, row_tiles);
  if (tile < kMostRowTiles && group < (p.masked ? p.runs : 1)) fetch(p.x_map, (tile - group * row_tiles) * kTileRows, group);
}

// Narrow tiles wait for their weights, so the time from a free stage to its copy counts. The whole warp runs the loop,
// which lets the compiler keep it in the uniform registers that TMA reads.
template <class Epilogue, bool GATHERS, bool STAGES> DEVICE void load_operands(const GemmParams& p) {
  Pipeline stage;
  for (TileQueue queue; uniform(queue.await_front().kind); queue.pop()) {
    const Tile tile = uniform(queue.front());
    const bool narrow = !Epilogue::kQuantizesOutput && tile.narrow_stages;
    // Stages of the two sizes lie across each other, so all have to be free. But a narrow one reaches only into the wide
    // ones up to its own number, which a lap from the first awaits in turn.
    if (narrow != stage.narrow && (stage.narrow || stage.index)) {
      Pipeline other = stage;
#pragma unroll 1
      do other.await_empty(), other.advance();
      while (other.index != stage.index);
    }
    stage.fit(narrow);
    const bool tall = tile.rows > kShortRows, gathers = GATHERS && !(STAGES && tile.staged);
    const u32 weight_bytes = !Operand::kPacked ? tile.width * Operand::kRowBytes : tile.shares_weights ? kPairedBytes : 0;
    const u32 bytes = weight_bytes + (gathers ? 0 : tall ? kTileRows : (tile.rows + kSlabRows - 1) & -kSlabRows) * Operand::kRowBytes;
    const u64 x_policy = cache_policy(false), w_policy = cache_policy(tile.weights_read_once);
    // This warp gathers a tile's lower rows, and the one that copies scales its upper ones.
    const int lower_rows = gathers ? tile.rows - kShortRows : 0;
    auto source = [&](int row) { return GATHERS ? p.x.source_row(tile.row + kShortRows, lower_rows, row + lane_index()) : 0; };
    Gather<8, GATHERS> lower(p.x.data, p.x.depth, lower_rows, source(0), source(32), fresh_lane_index());
#pragma unroll 1
    for (int byte = 0; byte < p.k_blocks * Operand::kRowBytes; byte += Operand::kRowBytes, stage.advance()) {
      auto load_half = [&](auto load, u32 half) {
        const Box box{byte, Epilogue::weight_row(tile, half), tile.expert};
        const int map = Epilogue::weight_map(tile, half);
        if constexpr (Operand::kPacked) load_packed(stage, half, p.w_map[map], p.group_maps[map], byte / Operand::kRowBytes, box.row, box.group);
        else load(stage.w(half * tile.width / 2), p.w_map[map], box, stage.full(), w_policy);
      };
      stage.await_empty();
      if (elect_one()) {
        if (tile.shares_weights) load_half(tma_load_multicast, blockIdx.x % 2);
        else load_half(tma_load, 0), load_half(tma_load, 1);
        if (Operand::kPacked) stage.landed().arrive_expect_tx(tile.shares_weights ? kLandingBytes : 2 * kLandingBytes);
        if (tall && !gathers) {
          tma_load(stage.x(), p.x_map, {byte, tile.row, tile.group}, stage.full(), x_policy);
        } else if (!gathers) {
#pragma unroll 1
          for (int row = 0; row < tile.rows; row += kSlabRows)
            tma_load(stage.x(row), p.x_slab_map, {byte, tile.row + row, tile.group}, stage.full(), x_policy);
        }
        stage.full().arrive_expect_tx(bytes);
      }
      __syncwarp();
      if (GATHERS) lower.copy_block(stage.x(kShortRows), p.x.pitch), stage.full().arrive_after_cp_async();
    }
  }
}

// Copies of single floats take scales of any strides, so callers need no transpose.
template <class Epilogue, bool GATHERS, bool STAGES> DEVICE void load_scales(const GemmParams& p) {
  constexpr int kRows = kTileRows / 32;  // of each lane
  const int w_index = min(lane_index(), 2);
  Pipeline stage;
  for (TileQueue queue; uniform(queue.await_front().kind); queue.pop()) {
    const Tile tile = queue.front();
    stage.fit(!Epilogue::kQuantizesOutput && uniform(tile.narrow_stages));
    const float* x[kRows];
    int source_rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = 32 * i + lane_index();
      source_rows[i] = GATHERS ? p.x.source_row(tile.row, tile.rows, row) : tile.row + min(row, max(tile.rows - 1, 0));
      x[i] = p.x_scales.at(tile.group, source_rows[i]);
    }
    const int gathered = GATHERS ? uniform(STAGES && tile.staged ? 0 : tile.rows) : 0;
    Gather<8, GATHERS> upper(p.x.data, p.x.depth, gathered, source_rows[0], source_rows[1], fresh_lane_index());
    const float* w = Epilogue::weight_scale(p, tile, w_index);
    const i64 x_step = p.x_scales.column_stride, w_step = p.w_scales[w_index > 0].column_stride;
#pragma unroll 1
    for (int left = p.k_blocks; left > 0; --left, stage.advance()) {
      stage.await_empty();
      if (GATHERS) upper.copy_block(stage.x(), p.x.pitch);
#pragma unroll
      for (int i = 0; i < kRows; ++i) cp_async_float_if(true, stage.x_scale(32 * i + lane_index()), x[i]), x[i] += x_step;
      if (kLoadsBlockScales) cp_async_float_if(lane_index() < 3, stage.w_scale(w_index), w), w += w_step;
      stage.full().arrive_after_cp_async();
    }
  }
}
