// The grouped GEMM's arguments, its unit of work and its shared memory.
#pragma once
#include "common/progress.cuh"
#include "sm90/gather.cuh"
#include "sm90/gemm/feed.cuh"
#include "sm90/swapped.cuh"

// A tile has 256, 192, 160 or 128 weight rows; mirrors tiles.WIDTHS.
constexpr int kWidths = 4, kFullWidth = 2 * kHalfWidth;
DEVICE u32 width_at(u32 index) { return index ? 224 - 32 * index : kFullWidth; }
DEVICE u32 index_of_width(u32 width) { return width == kFullWidth ? 0 : (224 - width) / 32; }

// Where staging.cuh copies the tokens to.
struct Staging {
  u8* rows;      // which the maps of x describe; null: every tile gathers
  u32* arrived;  // zeros, one for each span of rows
  u32 pitch, batch, span_bits;
  u32 first_row, ahead;  // the rows that are copied: from here, to so many past the last queued tile's first
};

// What joins the two GEMMs; see relay.cuh.
struct Relay {
  Progress* progress;  // zeros; may be null
  u32 column_tiles;    // of the first GEMM
};

// In the contiguous layout the row tensors have one group.
struct GemmParams {
  TensorMap x_map, x_slab_map;  // the same rows, in boxes of kTileRows and of kSlabRows
  TensorMap w_map[kWidths];     // in boxes of half of each width; with a gate, gate and up in boxes of 128
  TensorMap out_map;            // in boxes of kSlabRows; valid only if out_aligned
  GroupMaps group_maps[2];      // beside the first two of w_map, if those are of 4-bit weights
  View<const float> x_scales, w_scales[2];
  View<u8> out;                 // as bytes
  View<float> out_scales;       // only with an activation
  View<const float> row_weights;  // multiply the activation, or else the bias; may be null
  const int* counts;  // of each run of rows; null: one run has them all
  const int* starts;  // each run's first row; null: runs follow each other, or the layout is masked
  const int* owners;  // each run's expert, given with `starts`; null: run e is expert e's
  int runs;
  int capacity;   // rows in a group of the row tensors
  int masked;
  int columns;    // of the output
  int k_blocks;
  int up_offset;  // where the first up row lies in its block of scales
  int out_aligned;
  int rows_read_once;  // the weights of an expert with up to this many rows leave L2 first
  u32 column_tiles[kWidths];  // that cover the output, at each width
  float tile_costs[kWidths], short_tile_cost;  // in any one unit
  Rows x;  // in place of the maps, if the kernel gathers
  Staging staging;
  Relay relay;
  View<u8> saved;  // SaveAndStoreActivated only
  View<float> saved_scales;
  ColumnTerms terms[2];  // of gate and up, or twice the same
  Gate gate;
  Feed feed;
};

template <bool GATE_AND_UP> DEVICE u32 full_width_tiles(const GemmParams& p) { return p.column_tiles[GATE_AND_UP ? kWidths - 1 : 0]; }

constexpr int kTileRows = 128;  // at most

// Some rows of one expert times two halves of weight rows. A cluster is a pair of CTAs.
struct alignas(16) Tile {
  int kind;    // picks the accumulator: a short tile's rows rounded up to 16, 32 or 64, else the weight rows that count; 0: no more work
  int expert, row;
  int rows;    // 0: only keeps step with the pair's other CTA
  int column;  // the first of the output
  int width;   // weight rows
  int group;   // of the row tensors
  bool shares_weights;  // the pair's CTAs each load one half, for both
  bool weights_read_once;
  bool narrow_stages;  // the same in both CTAs
  bool staged;         // its rows need no gathering
};

// The output from a tile's row `first_row` on.
DEVICE Window window_of(const GemmParams& p, const Tile& tile, int first_row, int end_byte) {
  return {p.out, bool(p.out_aligned), tile.group, tile.row + first_row, tile.rows - first_row, end_byte};
}

DEVICE Tile uniform(const Tile& t) {
  return {uniform(t.kind), uniform(t.expert), uniform(t.row), uniform(t.rows), uniform(t.column), uniform(t.width),
          uniform(t.group), bool(uniform(t.shares_weights)), bool(uniform(t.weights_read_once)), bool(uniform(t.narrow_stages)),
          bool(uniform(t.staged))};
}

// A stage holds a block of K: a tile's rows, then its weight rows. A narrow tile is through with one sooner, so it needs
// one more to cover the same wait for memory.
constexpr int kWideStages = 4, kNarrowStages = 5, kNarrowWidth = 160;
static_assert(kNarrowStages * (kTileRows + kNarrowWidth) <= kWideStages * (kTileRows + kFullWidth));
constexpr int kQueuedTiles = 4;

struct Shared {
  u8 operands[kWideStages * (kTileRows + kFullWidth)][Operand::kRowBytes];
  u8 strips[2][kMathWarps][kSlabBytes];
  struct { float x[kTileRows], w[4]; } scales[kNarrowStages];  // w: of the blocks that the epilogue names
  Tile tiles[kQueuedTiles];
  RingBarriers<kNarrowStages> stage_barriers;
  RingBarriers<kQueuedTiles> tile_barriers;
  RingBarriers<2> strip_barriers;
  u64 landed[kWideStages];  // a stage's 4-bit weights; or else staged rows, or tickets
  float unused;
  u32 ticket;
};
DEVICE Shared& shared() { return shared_as<Shared>(); }
