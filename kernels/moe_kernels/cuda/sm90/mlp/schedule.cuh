// Turns a ticket into a tile of fused_mlp.cu.
#pragma once
#include "sm90/mlp/params.cuh"

// Tickets cover the first GEMM and then the second, each expert by expert. Row tiles that read the same weights
// follow each other, and so share them in L2. One warp runs this, and each lane looks after some consecutive experts.
struct Schedule {
  static constexpr int kMost = kMostExperts / 32;
  const MlpParams& p;
  int each, counts[kMost];
  u32 first_row, first_tile, row_tiles;

  template <class Visit> DEVICE void for_own_experts(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if ((i & i - 1) == 0 && i >= each) break;
      visit(i);
    }
  }
  static DEVICE u32 tiles_of(u32 rows) { return (rows + kShortRows - 1) / kShortRows; }

  DEVICE explicit Schedule(const MlpParams& p) : p(p), each((p.experts + 31) / 32) {
    for_own_experts([&](int i) {
      const int expert = lane_index() * each + i;
      counts[i] = i < each && expert < p.experts ? p.counts[expert] : 0;
    });
    u32 own_rows = 0, own_tiles = 0;
    for_own_experts([&](int i) {
      counts[i] = min(max(counts[i], 0), p.capacity);
      own_rows += counts[i], own_tiles += tiles_of(counts[i]);
    });
    u32 rows = own_rows, tiles = own_tiles;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 more_rows = __shfl_up_sync(kAllLanes, rows, distance), more_tiles = __shfl_up_sync(kAllLanes, tiles, distance);
      if (lane_index() >= distance) rows += more_rows, tiles += more_tiles;
    }
    first_row = rows - own_rows, first_tile = tiles - own_tiles, row_tiles = __shfl_sync(kAllLanes, tiles, 31);
  }

  // Exactly one lane gets the tile, and returns true.
  DEVICE bool find(u32 ticket, Tile& tile) const {
    const u32 first_tickets = row_tiles * p.gemms[0].column_tiles;
    tile.gemm = ticket >= first_tickets;
    const u32 column_tiles = p.gemms[tile.gemm].column_tiles, unit = ticket - tile.gemm * first_tickets;
    if (unit >= row_tiles * column_tiles) return tile.gemm = -1, lane_index() == 0;

    u32 own = unit - first_tile * column_tiles, start = first_row;
    int index = 0, rows = 0;
    for_own_experts([&](int i) {
      const u32 size = tiles_of(counts[i]) * column_tiles;
      if (rows) return;
      if (own < size) index = i, rows = counts[i];
      else own -= size, start += counts[i];
    });
    tile.row_tiles = tiles_of(rows);
    const u32 column = tile.row_tiles > 1 ? own / tile.row_tiles : own, row = (own - column * tile.row_tiles) * kShortRows;
    tile.expert = lane_index() * each + index;
    tile.group = p.masked ? tile.expert : 0;
    tile.column = column * kHalfWidth << !is_gated(tile.gemm);
    tile.row = row + (p.masked ? 0 : start);
    // Rows are cut to the tensors, so that wrong counts never reach other memory.
    tile.rows = min(min(rows - int(row), kShortRows), max(p.capacity - tile.row, 0));
    return rows > 0;
  }
};
