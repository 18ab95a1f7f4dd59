// The weight-gradient GEMM's arguments, its unit of work and its shared memory.
#pragma once
#include "sm90/slabs.cuh"

// Index 0 is the operand with M rows, and 1 the one with N.
struct WgradParams {
  TensorMap maps[2];     // in boxes of 128 and of `width` rows; with `sizes` and not `by_blocks`, only patterns
  TensorMap out_map;     // in boxes of one strip: of floats, or for BF16 of bytes in boxes of one slab
  TensorMap ahead_map;   // of floats, in boxes of 16 rows of a tile
  View<const float> scales[2];
  const u8* values[2];
  const int* sizes;      // of each group along K; null: one group has it all
  i64 depth;             // bytes of K that the values hold
  int rows[2];
  int groups;
  int k_blocks;          // that the scales hold
  int flat;              // each group is a matrix of its own, after the one before it
  int by_blocks;         // each K block is a matrix of its own, with zeros past its group's end
  int adds;              // to the output, in place of overwriting it
  int width;             // of a tile: the kernel's N
  TensorMap* group_maps;  // scratch, [CTAs][kQueuedTiles][2]
};

constexpr int kTileRows = 256, kTileColumns = 128;  // at most

// The CTAs of a pair have the same rows, and each loads half of them for both.
struct alignas(16) Tile {
  int k_blocks;  // negative: no more work
  int first_block;  // of the scales
  int group, row, column;
  const TensorMap* maps;
};

constexpr int kStages = 4, kQueuedTiles = 4;
constexpr int kMathWarps = 8, kScaleThreads = 64;
// FP32 results leave through strips of 128-byte rows; four stages leave space for three of 8 rows a warp.
constexpr int kStripRows = 8, kStrips = 3;

struct Shared {
  struct { u8 a[kTileRows * Operand::kRowBytes], b[kTileColumns * Operand::kRowBytes]; } operands[kStages];
  u8 staging[kMathWarps][kStrips][kStripRows * 128];
  alignas(128) TensorMap drafts[2];
  struct { float a[kTileRows], b[kTileColumns]; } scales[kStages];  // in the order of a_place and b_place
  Tile tiles[kQueuedTiles];
  RingBarriers<kStages> stage_barriers;
  RingBarriers<kQueuedTiles> tile_barriers;
};
DEVICE Shared& shared() { return shared_as<Shared>(); }

struct Pipeline : Ring<Shared, &Shared::stage_barriers> {
  MatrixDescriptor matrix{shared().operands, 0};  // carried along, since computing it would delay each block's first WGMMA
  DEVICE void advance() { Ring::advance(), matrix = matrix.below((index ? 1 : 1 - kStages) * (kTileRows + kTileColumns)); }
  DEVICE u32 a(int row) const { return address_in(shared().operands, index) + row * Operand::kRowBytes; }
  DEVICE u32 b() const { return a(kTileRows); }
  DEVICE u32 a_scale(int place) const { return address_in(shared().scales, index) + place * 4; }
  DEVICE u32 b_scale(int place) const { return a_scale(kTileRows + place); }
};

// Scales are stored so that each math thread reads its own in runs of four.
DEVICE int a_place(int row) { return row / 128 * 128 + row % 64 / 16 * 32 + row % 8 * 4 + row / 64 % 2 * 2 + row / 8 % 2; }
DEVICE int b_place(int column) { return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2; }

using TileQueue = Queue<Shared>;
