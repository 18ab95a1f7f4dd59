// Turns the group sizes, read on the device, into this CTA's tiles. One warp runs it.
//
// Work is dealt out in units of two tiles, one for each CTA of a pair, so that both always take the same
// number of steps. Empty experts have no units. Every other warp waits for the first tile, so the path that
// small experts take has no division.
#pragma once
#include "gemm_layout.cuh"

// One expert's units. Row tiles go in twos that share their weights. An odd row tile, or a short last one
// that would leave its CTA waiting for the other, is paired with its neighbour along the columns instead.
template <int TILE_ROWS, int TILE_BLOCKS> struct ExpertUnits {
  static constexpr int kBand = 8;  // row pairs walked together, so that tiles in flight share operands in L2
  int rows, halves, tile_blocks, column_tiles, row_pairs, singles;

  DEVICE ExpertUnits(const Params& p, int rows) : rows(rows) {
    halves = p.few_tiles && rows <= kSwappedRows ? 1 : 2;
    tile_blocks = min(TILE_BLOCKS, halves);
    column_tiles = tile_blocks == 2 ? ceil_div(p.columns, 2 * kBlock) : ceil_div(p.columns, kBlock);
    row_pairs = (rows + TILE_ROWS / 2 - 1) / (2 * TILE_ROWS);
    singles = ceil_div(rows, TILE_ROWS) - 2 * row_pairs;
  }

  DEVICE int size() const { return row_pairs * column_tiles + singles * ceil_div(column_tiles, 2); }

  // Fills in all of a tile but its expert and group; the row counts from the expert's first.
  DEVICE Tile tile(int unit, int side) const {
    Tile t;
    int row_tile, column;
    bool idle = false;
    if (unit < row_pairs * column_tiles) {
      const int first = unit / (kBand * column_tiles) * kBand, rest = unit - first * column_tiles;
      const int height = min(kBand, row_pairs - first);
      row_tile = 2 * (first + rest % height) + side;
      column = rest / height;
      t.shares_weights = true;
    } else {
      const int rest = unit - row_pairs * column_tiles, left = singles == 2 ? rest & ~1 : 2 * rest;
      row_tile = 2 * row_pairs + (singles == 2 ? rest & 1 : 0);
      column = min(left + side, column_tiles - 1);
      idle = left + side > column;
      t.shares_weights = left + 1 == column_tiles && halves == 2;
    }
    t.block = column * tile_blocks;
    t.halves = halves;
    t.row = row_tile * TILE_ROWS;
    t.rows = idle ? 0 : min(TILE_ROWS, rows - t.row);
    t.weights_read_once = rows <= TILE_ROWS;
    return t;
  }
};

// Running sums over the lanes that stop growing at `limit`.
DEVICE u32 scan_lanes(u32 value, u32 limit) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = min(value + before, limit);
  }
  return value;
}

template <class Units> DEVICE void schedule_tiles(const Params& p) {
  constexpr int kAhead = 4;  // loads of 32 counts in flight: one latency covers most models
  auto load_count = [&](int first) { return first + lane_index() < p.experts ? p.counts[first + lane_index()] : 0; };
  int ahead[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) ahead[i] = load_count(32 * i);

  TileQueue queue;
  await_cluster();
  int unit = blockIdx.x / 2;  // the next one, counted from the first unit of these 32 experts
  u32 rows_before = 0;
  for (int first = 0; first < p.experts; first += 32) {
    // Counts are cut to the tensors, so that wrong ones never reach other memory.
    int rows = min(max(ahead[0], 0), p.capacity), start = 0;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = i + 1 < kAhead ? ahead[i + 1] : load_count(first + 32 * kAhead);
    if (!p.masked) {
      const u32 end = min(rows_before + scan_lanes(rows, p.capacity), u32(p.capacity));
      const u32 previous_end = __shfl_up_sync(kAllLanes, end, 1);
      start = lane_index() ? previous_end : rows_before;
      rows = end - start;
      rows_before = __shfl_sync(kAllLanes, end, 31);
    }
    const int units = Units(p, rows).size(), units_end = scan_lanes(units, ~0u);
    const int total = __shfl_sync(kAllLanes, units_end, 31);
    for (; unit < total; unit += gridDim.x / 2) {
      const int owner = __popc(__ballot_sync(kAllLanes, units_end <= unit));
      const Units expert(p, __shfl_sync(kAllLanes, rows, owner));
      Tile tile = expert.tile(unit - __shfl_sync(kAllLanes, units_end - units, owner), blockIdx.x % 2);
      tile.expert = first + owner;
      tile.group = p.masked ? tile.expert : 0;
      tile.row += __shfl_sync(kAllLanes, start, owner);
      queue.push(tile);
    }
    unit -= total;
  }
  queue.push(Tile{0, 0, -1});
}
