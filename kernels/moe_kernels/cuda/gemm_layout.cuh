// The grouped GEMM's arguments, its unit of work and its shared memory.
#pragma once
#include "hopper.cuh"

// Mirrors native.gemm._PARAMS. In the contiguous layout the row tensors have one group.
struct Params {
  TensorMap x_map, x_slab_map;  // the same rows, in boxes of kTileRows and of kSlabRows
  TensorMap w_map[2];           // the source of each half of a tile's weights
  TensorMap out_map;            // valid only if out_aligned
  View<const float> x_scales, w_scales[2];
  View<u8> out;                 // as bytes
  View<float> out_scales;       // SwiGLU only
  View<const float> row_weights;  // SwiGLU only; may be null
  const int* counts;
  int experts;
  int capacity;   // rows in a group of the row tensors
  int masked;
  int columns;    // of the output
  int k_blocks;
  int up_offset;  // where the first up row lies in its block of scales
  int out_aligned;
  int few_tiles;  // too few to occupy the SMs, so those of small experts are cut in two; not for SwiGLU
};

constexpr int kTileRows = 128;  // at most
constexpr int kSwappedRows = 64;  // the most with swapped operands
constexpr int kSlabRows = 16;   // one warp's share of a tile

// Some rows of one expert times two halves of 128 weight rows each. A cluster is a pair of CTAs.
struct alignas(16) Tile {
  int expert, row;
  int rows;    // 0: only keeps step with the pair's other CTA; negative: no more work
  int block;   // the first output column, over 128
  int halves;  // 1: the second half is neither loaded nor stored
  int group;   // of the row tensors
  int shares_weights;  // the pair's CTAs each load one half, for both
  int weights_read_once;
};

constexpr int kStages = 4, kQueuedTiles = 4;
constexpr int kMathWarps = 8, kScaleWarps = 2;
constexpr int kHalfBytes = kBlock * kBlock, kSlabBytes = kSlabRows * kBlock;

struct Shared {
  struct { u8 x[kTileRows * kBlock], w[2][kHalfBytes]; } operands[kStages];
  u8 staging[2][kMathWarps][kSlabBytes];
  struct { float x[kTileRows], w[4]; } scales[kStages];  // w: each half's scale, then the next block's for up
  Tile tiles[kQueuedTiles];
  u64 stage_full[kStages], stage_empty[kStages], tile_full[kQueuedTiles], tile_empty[kQueuedTiles];
};
static_assert(sizeof(Shared) <= 227 * 1024, "native.gemm._SHARED_BYTES, all that an SM gives one CTA");

extern __shared__ __align__(1024) u8 shared_bytes[];
DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
DEVICE u32 address_of(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
// The address of array[index], computed in 32 bits: this is on the main loop's critical path.
template <class T> DEVICE u32 address_in(const T* array, u32 index) { return address_of(array) + index * u32(sizeof(T)); }
DEVICE Barrier barrier(const u64* array, u32 index) { return {address_in(array, index)}; }

// A position in a ring of buffers. The parity tells one lap's barrier phases from the next's.
template <int SLOTS> struct Ring {
  u32 slot = 0, parity = 0;
  DEVICE void advance() { if (++slot == SLOTS) slot = 0, parity ^= 1; }
};

// Carries one block of K at a time from the loading warps to the math warps.
struct Pipeline : Ring<kStages> {
  DEVICE Barrier full() const { return barrier(shared().stage_full, slot); }
  DEVICE Barrier empty() const { return barrier(shared().stage_empty, slot); }
  DEVICE void await_full() const { full().wait(parity); }
  DEVICE void await_empty() const { empty().wait(parity ^ 1); }
  DEVICE u32 x() const { return address_in(shared().operands, slot); }
  DEVICE u32 w(int half) const { return x() + kTileRows * kBlock + half * kHalfBytes; }
  DEVICE u32 x_scale(int row) const { return address_in(shared().scales, slot) + row * 4; }
  DEVICE u32 w_scale(int index) const { return x_scale(kTileRows + index); }
  // Either CTA of a pair may write this stage in both, so both hear that it is free.
  DEVICE void release() const { if (lane_index() < 2) empty().arrive_in(lane_index()); }
};

// Carries tiles from the scheduling warp to all others, which so spend no registers on scheduling.
struct TileQueue : Ring<kQueuedTiles> {
  DEVICE void push(const Tile& tile) {
    barrier(shared().tile_empty, slot).wait(parity ^ 1);
    __syncwarp();
    if (lane_index() == 0) shared().tiles[slot] = tile, barrier(shared().tile_full, slot).arrive();
    advance();
  }
  DEVICE const Tile& front() const { return shared().tiles[slot]; }
  DEVICE int await_rows() const {
    barrier(shared().tile_full, slot).wait(parity);
    return uniform(front().rows);
  }
  DEVICE void pop() {
    __syncwarp();
    if (lane_index() == 0) barrier(shared().tile_empty, slot).arrive();
    advance();
  }
};
