// Turns the group sizes, read on the device, into this CTA's tiles. One warp runs it.
//
// Work is dealt out in units of two tiles, one for each CTA of a pair, so that both always take the same
// number of steps. Empty experts have no units. Every other warp waits for the first tile, so the path to it
// is kept short.
#pragma once
#include "sm90/gemm/relay.cuh"
#include "sm90/gemm/widths.cuh"

// One expert's units in some columns.
template <int TILE_ROWS, class Epilogue> struct ExpertUnits {
  static constexpr bool kGateAndUp = Epilogue::kGateAndUp;
  // Before the stages change their size, only one of the two warps that gather would wait for all to be free.
  static constexpr bool kChoosesWidths = !Epilogue::kQuantizesOutput && !Operand::kPacked && !GATHERS_ROWS;
  static constexpr bool kEndsInHalf = Epilogue::kQuantizesOutput && !kGateAndUp;  // an activation without a gate
  static constexpr u32 kBand = 8;  // row pairs walked together, so that tiles in flight share operands in L2
  int rows;
  RowTiles<TILE_ROWS> row_tiles;
  Columns paired, single;

  DEVICE ExpertUnits(int rows, Columns usual, Columns of_short_singles)
      : rows(rows), row_tiles(rows), paired(usual), single(row_tiles.short_single ? of_short_singles : usual) {}

  DEVICE u32 paired_units() const { return row_tiles.pairs * paired.tiles; }
  DEVICE int size() const { return paired_units() + (row_tiles.tall_single | row_tiles.short_single) * ((single.tiles + 1) / 2); }

  // Fills in all of a tile but its expert, its group and how L2 keeps it; the row counts from the expert's first.
  DEVICE Tile tile(u32 unit, u32 side, int end_column) const {
    Tile t;
    t.staged = false;
    u32 row_tile, column;
    bool idle = false;
    const Columns columns = unit < paired_units() ? paired : single;
    if (unit < paired_units()) {
      const u32 first = row_tiles.pairs <= kBand ? 0 : unit / (kBand * paired.tiles) * kBand, rest = unit - first * paired.tiles;
      const u32 height = min(kBand, row_tiles.pairs - first);
      column = rest / height;
      row_tile = 2 * (first + rest - column * height) + side;
      t.shares_weights = true;
    } else {
      const u32 left = 2 * (unit - paired_units());
      row_tile = 2 * row_tiles.pairs;
      column = min(left + side, single.tiles - 1);
      idle = left + side > column;
      t.shares_weights = left + 1 == single.tiles;
    }
    t.width = columns.width;
    t.column = columns.first + column * (kGateAndUp ? kHalfWidth : t.width);
    t.row = row_tile * TILE_ROWS;
    t.rows = idle ? 0 : min(TILE_ROWS, rows - t.row);
    const bool is_short = t.rows <= kShortRows && t.width % kHalfWidth == 0;
    t.narrow_stages = t.width <= kNarrowWidth && (unit < paired_units() || row_tiles.tall_single);
    t.kind = !is_short ? (kEndsInHalf && t.column + kHalfWidth >= end_column ? kHalfWidth : t.width) : t.rows <= 16 ? 16 : t.rows <= 32 ? 32 : 64;
    return t;
  }
};

template <class Units, class Dealer> DEVICE void schedule_tiles(const GemmParams& p) {
  constexpr int kAhead = Dealer::kInRounds ? 4 : 1;  // loads of 32 counts in flight: with 4, one latency covers most models
  auto load_count = [&](int first) {
    return first + lane_index() >= p.runs ? 0 : p.counts ? __ldcg(p.counts + first + lane_index()) : p.capacity;
  };
  int ahead[kAhead];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) ahead[i] = load_count(32 * i);

  const Columns full{0, full_width_tiles<Units::kGateAndUp>(p), kFullWidth};
  Widths widths{{}, full, full};
  if (Units::kChoosesWidths && Dealer::kInRounds && p.runs <= 32 * kAhead) widths = choose_widths(p, ahead);
  Dealer dealer;
  cluster_wait();
  u32 unit = dealer.first_unit(p);  // the next one, counted from the first of those now being dealt
  u32 rows_before = 0;
  for (int first = 0; first < p.runs; first += 32) {
    const int lanes = min(p.runs - first, 32);
    // Counts are cut to the tensors, so that wrong ones never reach other memory.
    int rows = min(max(ahead[0], 0), p.capacity), start = 0;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = i + 1 < kAhead ? ahead[i + 1] : load_count(first + 32 * kAhead);
    if (!p.masked && !p.starts) {
      const u32 end = min(rows_before + scan_lanes(rows, p.capacity, lanes), u32(p.capacity));
      const u32 previous_end = __shfl_up_sync(kAllLanes, end, 1);
      start = lane_index() ? previous_end : rows_before;
      rows = lane_index() < lanes ? end - start : 0;
      rows_before = __shfl_sync(kAllLanes, end, lanes - 1);
    }
    const int run = first + lane_index();
    int expert = run;
    if (p.starts && run < p.runs) start = p.starts[run], expert = p.owners[run];
    Columns usual = widths.leading.tiles ? widths.leading : widths.rest, of_short_singles = widths.of_short_singles;
#pragma unroll 1
    for (int passes = 1 + (widths.leading.tiles > 0); passes > 0; --passes, usual = widths.rest, of_short_singles.tiles = 0) {
      // Each lane works out the tile as if it were its own expert's. That is quicker than finding the lane first.
      const Units units(rows, usual, of_short_singles);
      const u32 size = units.size(), end = scan_lanes(size, ~0u, lanes), total = __shfl_sync(kAllLanes, end, lanes - 1);
      for (; unit < total; unit += dealer.step(p)) {
        const u32 own = unit - (end - size);
        Tile tile = units.tile(own < size ? own : 0, blockIdx.x % 2, p.columns);
        tile.expert = expert, tile.group = p.masked ? run : 0, tile.row += start;
        tile.weights_read_once = rows <= p.rows_read_once;
        dealer.push(p, tile, own < size, rows);
      }
      unit -= total;
    }
  }
  dealer.finish(p);
}
