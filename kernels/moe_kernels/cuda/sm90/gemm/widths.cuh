// Chooses the tiles' widths from the real counts, so that the busiest pair of CTAs ends as early as it can.
#pragma once
#include "sm90/gemm/params.cuh"

// How an expert's rows fall into tiles. Row tiles go in twos that share their weights. An odd last one is paired with
// its neighbour along the columns instead.
template <int TILE_ROWS> struct RowTiles {
  u32 pairs, tall_single, short_single;
  DEVICE explicit RowTiles(u32 rows) : pairs((rows + TILE_ROWS - 1) / (2 * TILE_ROWS)) {
    const int rest = rows - 2 * TILE_ROWS * pairs;
    tall_single = rest > kShortRows;
    short_single = rest > 0 && !tall_single;
  }
};

// Some of the output's columns, as tiles of one width.
struct Columns { u32 first, tiles, width; };

// All experts' leading columns are dealt out first. Those fill whole rounds, so the rest can have narrower tiles that
// just fill the last. Short single tiles cover all columns, and come with the first that are dealt out.
struct Widths { Columns leading, rest, of_short_singles; };

// Integer divisions would take twice as long, and the first copy waits for all of this.
DEVICE float ceil_div(float value, float by) { return ceilf((value - 0.5f) * reciprocal(by)); }

template <int COUNTS> DEVICE Widths choose_widths(const GemmParams& p, const int (&counts)[COUNTS]) {
  const Columns full{0, p.column_tiles[0], kFullWidth}, half{0, p.column_tiles[kWidths - 1], kFullWidth / 2};
  // Each lane weighs one pair of widths; the upper half of the lanes, one width alone.
  const u32 a = lane_index() % kWidths, b = lane_index() / kWidths % kWidths;
  const float a_width = width_at(a), b_width = width_at(b), a_cost = p.tile_costs[a], b_cost = p.tile_costs[b];
  const float a_most = p.column_tiles[a], b_most = p.column_tiles[b], at_once = gridDim.x / 2;

  u32 own_pairs = 0, singles = 0;  // tall ones in the upper 16 bits
#pragma unroll
  for (int i = 0; i < COUNTS; ++i) {
    if (i == 1 && p.runs <= 32) break;
    const RowTiles<kTileRows> tiles(min(max(counts[i], 0), p.capacity));
    own_pairs += tiles.pairs, singles += tiles.tall_single << 16 | tiles.short_single;
  }
  const float pairs = __reduce_add_sync(kAllLanes, own_pairs);
  singles = __reduce_add_sync(kAllLanes, singles);
  const float tall = singles >> 16, small = singles & 0xffff, strips = pairs + 0.5f * tall;
  // Too few short tiles to occupy the SMs are cut in two.
  if (strips == 0) return {{}, full, small * ((half.tiles + 1) / 2) <= at_once ? half : full};

  auto units_of = [&](float tiles) { return pairs * tiles + tall * ceilf(0.5f * tiles); };
  const float short_units = small * ((full.tiles + 1) / 2);
  // The rest reads all rows again, which is free only if there are few. It also parts short tiles from those that read
  // the same weights, which only experts of many rows can afford. Floats count its tiles exactly below 2^20 columns.
  const bool may_lead = (p.runs <= 32) & (2 * strips <= at_once) & (small == 0 || pairs >= 2 * p.runs) & (p.columns < 1 << 20);
  const float leading_units = (ceil_div(units_of(a_most) + short_units, at_once) - 1) * at_once - short_units;  // in whole rounds
  const float step = a_width == 160 ? 4 : a_width == 192 || tall > 0 ? 2 : 1;  // the rest starts on a block of scales
  const float steps = floorf(fminf((leading_units + 0.25f) * reciprocal(strips), a_most - 0.5f) * reciprocal(step));
  const float a_tiles = may_lead & (lane_index() < 16) & (a < b) ? fmaxf(steps, 0) * step : 0;
  const float b_tiles = a_tiles ? ceil_div(p.columns - a_tiles * a_width, b_width) : b_most;
  const float a_rounds = ceil_div(a_tiles ? units_of(a_tiles) + short_units : 0, at_once);
  const float rounds = ceil_div(units_of(a_tiles) + units_of(b_tiles) + short_units, at_once);
  // Over many rounds every pair gets its share of the short tiles.
  const float short_rounds = rounds > 3 ? short_units * reciprocal(at_once) : 0;
  const float cost = a_rounds * a_cost + (rounds - a_rounds) * b_cost +
                     short_rounds * (p.short_tile_cost - (a_tiles ? a_cost : b_cost));
  const u32 best = 31 - __reduce_min_sync(kAllLanes, __float_as_uint(cost) / 32 * 32 + 31 - lane_index()) % 32;
  auto of_best = [&](float value) { return u32(__shfl_sync(kAllLanes, value, best)); };
  return {{0, of_best(a_tiles), of_best(a_width)}, {of_best(a_tiles * a_width), of_best(b_tiles), of_best(b_width)}, full};
}
