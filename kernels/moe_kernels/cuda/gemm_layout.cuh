// The grouped GEMM's arguments, its unit of work and its shared memory.
#pragma once
#include "slabs.cuh"

// A tile has 256, 192, 160 or 128 weight rows; mirrors tiles.WIDTHS.
constexpr int kWidths = 4, kFullWidth = 256;
DEVICE u32 width_at(u32 index) { return index ? 224 - 32 * index : kFullWidth; }
DEVICE u32 index_of_width(u32 width) { return width == kFullWidth ? 0 : (224 - width) / 32; }

// Mirrors native.gemm._PARAMS. In the contiguous layout the row tensors have one group.
struct Params {
  TensorMap x_map, x_slab_map;  // the same rows, in boxes of kTileRows and of kSlabRows
  TensorMap w_map[kWidths];     // in boxes of half of each width; for SwiGLU, gate and up in boxes of 128
  TensorMap out_map;            // valid only if out_aligned
  View<const float> x_scales, w_scales[2];
  View<u8> out;                 // as bytes
  View<float> out_scales;       // SwiGLU only
  View<const float> row_weights;  // SwiGLU only; may be null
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
  u32 column_tiles[kWidths];  // that cover the output, at each width
  float tile_costs[kWidths], short_tile_cost;  // in any one unit
};

constexpr int kTileRows = 128;  // at most
constexpr int kShortRows = 64;  // the most in a short tile

// Some rows of one expert times two halves of weight rows. A cluster is a pair of CTAs.
struct alignas(16) Tile {
  int kind;    // picks the accumulator: a short tile's rows rounded up to 16, 32 or 64, else the width; 0: no more work
  int expert, row;
  int rows;    // 0: only keeps step with the pair's other CTA
  int column;  // the first of the output
  int width;   // weight rows
  int group;   // of the row tensors
  bool shares_weights;  // the pair's CTAs each load one half, for both
  bool weights_read_once;
  bool has_spare_slab;  // no copy from now on writes a stage's last 64 weight rows
};

constexpr int kStages = 4, kQueuedTiles = 4;
constexpr int kMathWarps = 8, kScaleWarps = 2;

struct Shared {
  struct { u8 x[kTileRows * kBlock], w[kFullWidth * kBlock]; } operands[kStages];
  u8 staging[2][kMathWarps][kSlabBytes];
  struct { float x[kTileRows], w[4]; } scales[kStages];  // w: of the blocks that the epilogue names
  Tile tiles[kQueuedTiles];
  RingBarriers<kStages> stage_barriers;
  RingBarriers<kQueuedTiles> tile_barriers;
};
DEVICE Shared& shared() { return shared_as<Shared>(); }

// Carries one block of K at a time from the loading warps to the math warps.
struct Pipeline : Ring<Shared, &Shared::stage_barriers> {
  Matrix matrix{shared().operands, 0};  // carried along, since computing it would delay each block's first product
  DEVICE void advance() { Ring::advance(), matrix = matrix.below((slot ? 1 : 1 - kStages) * (kTileRows + kFullWidth)); }
  u32 pair_empty;  // the first empty barrier of the CTA that this lane tells

  // The shuffle keeps the address in a register, where the compiler would compute it anew between the sums.
  DEVICE void connect_pair() {
    pair_empty = __shfl_sync(kAllLanes, barrier(barriers().empty, 0).in_cta(lane_index() % 2), lane_index());
  }
  DEVICE void release_in_pair() const { if (lane_index() < 2) arrive_across_cluster(pair_empty + slot * sizeof(u64)); }
  DEVICE u32 x(int row = 0) const { return address_in(shared().operands, slot) + row * kBlock; }
  DEVICE u32 w(int row) const { return x(kTileRows + row); }
  DEVICE Matrix x_matrix(int row) const { return matrix.below(row); }
  DEVICE Matrix w_matrix(int row) const { return matrix.below(kTileRows + row); }
  DEVICE u32 x_scale(int row) const { return address_in(shared().scales, slot) + row * 4; }
  DEVICE u32 w_scale(int index) const { return x_scale(kTileRows + index); }
};

using TileQueue = Queue<Shared>;
