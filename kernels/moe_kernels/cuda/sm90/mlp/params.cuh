// The arguments of fused_mlp.cu, its unit of work and its shared memory.
#pragma once
#include "common/progress.cuh"
#include "sm90/gather.cuh"
#include "sm90/swapped.cuh"

using Activation = ACTIVATION;

// Whether a GEMM's tiles have gate and up as their halves. Otherwise those follow each other in one weight.
DEVICE bool is_gated(int gemm) { return Activation::kHalves == 2 && gemm == 0; }

// In the contiguous layout the row tensors have one group.
struct MlpGemm {
  TensorMap w_map[2];  // in boxes of 128 weight rows, for each half of a tile
  GroupMaps group_maps[2];  // beside w_map, if that is of 4-bit weights
  Rows x;
  i64 x_group_stride;
  View<const float> x_scales, w_scales[2];
  View<u8> out;  // as bytes
  View<float> out_scales;         // the first GEMM's only
  View<const float> row_weights;  // multiply the activation, or else the bias; may be null
  int columns, k_blocks, column_tiles;
  int up_offset;  // where the first up row lies in its block of scales
  int weights_read_once;  // those of an expert with one tile of rows leave L2 first
  ColumnTerms terms[2];  // for each half of a tile
};

struct MlpParams {
  MlpGemm gemms[2];
  const int* counts;
  Progress* progress;
  int experts, masked;
  int capacity;  // rows in a group of the row tensors
  u32 first_tiles;  // the first GEMM probably has no more
  Gate gate;
};

// Some rows of one expert times two halves of weight rows: gate and up, or 256 of one weight.
struct alignas(16) Tile {
  static constexpr int width = 2 * kHalfWidth;
  int gemm;  // -1: no more work
  int expert, group, row, rows;
  int column;     // the first of the output
  int row_tiles;  // of the expert
};

// An even number: both halves of a weight row's 256 bytes are then in flight together, which memory serves faster.
// With 4-bit weights a stage has only the rows.
constexpr int kStages = 4, kQueuedTiles = 4;
constexpr int kStageWeights = Operand::kPacked ? 0 : Tile::width;  // rows

constexpr int kPackedStages = 4;  // see four_bit/packed_rows.cuh
constexpr int kPackedStageBytes = Tile::width * (Operand::kRowBytes + kScaleBox + (Operand::kZeroBytes ? kLeastBox : 0));

struct Shared {
  u8 operands[kStages][kStageWeights + kShortRows][Operand::kRowBytes];  // a block of K: the weight rows, then the tile's rows
  u8 packed[kPackedStages][Operand::kPacked ? kPackedStageBytes : 16];
  float block_scales[kPackedStages][4];
  struct { float x[kShortRows], w[4]; } scales[kStages];
  union {  // a CTA's tiles of the first GEMM all come before those of the second
    Amaxes amaxes;
    uint4 turns[kMathWarps][32];
  };
  Tile tiles[kQueuedTiles];
  RingBarriers<kStages> stage_barriers;
  RingBarriers<kQueuedTiles> tile_barriers;
  RingBarriers<kPackedStages> packed_barriers;
  u64 scaled[kPackedStages];  // its blocks' scales are found
  uint2 tables[Operand::kTables];
};
static_assert(Operand::kPacked || sizeof(Shared) <= 168 * 1024, "native.mlp._SHARED_BYTES");
DEVICE Shared& shared() { return shared_as<Shared>(); }
using TileQueue = Queue<Shared>;

struct Pipeline : Ring<Shared, &Shared::stage_barriers> {
  DEVICE u32 w(int row) const { return address_in(shared().operands, index) + row * Operand::kRowBytes; }
  DEVICE u32 x(int row) const { return w(kStageWeights + row); }
  DEVICE MatrixDescriptor w_matrix(int row) const { return {shared().operands, index * (kStageWeights + kShortRows) + row}; }
  DEVICE MatrixDescriptor x_matrix(int row) const { return w_matrix(kStageWeights + row); }
  DEVICE MatrixDescriptor w_half(int half, u32 warp) const { return w_matrix(half * kHalfWidth + warp / 4 * 64); }  // for Swapped
  DEVICE u32 x_scale(int row) const { return address_in(shared().scales, index) + row * 4; }
  DEVICE u32 w_scale(int index) const { return x_scale(kShortRows + index); }
};
