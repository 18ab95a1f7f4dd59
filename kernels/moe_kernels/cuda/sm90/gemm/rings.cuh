// How the grouped GEMM's warps hand tiles, operands and results to each other.
#pragma once
#include "sm90/gemm/params.cuh"

using TileQueue = Queue<Shared>;

// The place of a CTA's tile with this number. The scheduling warp has too few registers to keep places.
DEVICE TileQueue place_of_tile(u32 number) { return {{number % kQueuedTiles, number / kQueuedTiles % 2}}; }
// Waits until all warps have taken that tile off the queue. The numbers before 0 count as taken.
DEVICE void await_taken(u32 number) { place_of_tile(number + kQueuedTiles).await_empty(); }

// Carries one block of K at a time from the loading warps to the math warps, in wide stages or narrow ones.
struct Pipeline {
  u32 index = 0, parity = 0;
  u32 last_parity = 0;  // of the fifth stage, which only narrow tiles use
  bool narrow = false;
  // The stage's place is carried along in both forms, since computing it would delay each block's first copy or WGMMA.
  u32 address = address_of(shared().operands);
  MatrixDescriptor matrix{shared().operands, 0};
  u32 pair_empty;  // the first empty barrier of the CTA that this lane tells

  // Every warp calls this before a tile.
  DEVICE void fit(bool to_narrow) {
    if (!to_narrow && index == kWideStages) index = 0, parity ^= 1;
    narrow = to_narrow;
    point_at(index * stage_rows());
  }
  DEVICE void advance() {
    last_parity ^= at_last(), address += stage_rows() * Operand::kRowBytes, matrix = matrix.below(stage_rows());
    if (++index == kWideStages + narrow) index = 0, parity ^= 1, point_at(0);
  }

  DEVICE Mbarrier full() const { return mbarrier(shared().stage_barriers.full, index); }
  DEVICE void await_full() const { full().wait(stage_parity()); }
  DEVICE void await_empty() const { mbarrier(shared().stage_barriers.empty, index).wait(!stage_parity()); }
  DEVICE Mbarrier landed() const { return mbarrier(shared().landed, index); }
  DEVICE void await_landed() const { landed().wait(parity); }
  // The shuffle keeps the address in a register, where the compiler would compute it anew between the sums.
  DEVICE void connect_pair() {
    pair_empty = __shfl_sync(kAllLanes, mbarrier(shared().stage_barriers.empty, 0).in_cta(lane_index() % 2), lane_index());
  }
  DEVICE void release() const { if (lane_index() < 2) arrive_across_cluster(pair_empty + index * sizeof(u64)); }

  DEVICE u32 x(int row = 0) const { return address + row * Operand::kRowBytes; }
  DEVICE u32 w(int row) const { return x(kTileRows + row); }
  DEVICE MatrixDescriptor x_matrix(int row) const { return matrix.below(row); }
  DEVICE MatrixDescriptor w_matrix(int row) const { return matrix.below(kTileRows + row); }
  DEVICE MatrixDescriptor w_half(int half, u32 warp) const { return w_matrix(half * kHalfWidth + warp / 4 * 64); }  // for Swapped
  DEVICE u32 x_scale(int row) const { return address_in(shared().scales, index) + row * 4; }
  DEVICE u32 w_scale(int index) const { return x_scale(kTileRows + index); }
  // Weights that have these leave the second strip unused. A lane of a tall tile finds its four of 16 rows side by side.
  DEVICE u32 row_scale(u32 row) const {
    return address_of(shared().strips[1][kMathWarps / 2]) + (index * kFullWidth + row / 16 * 16 + row / 2 % 4 * 4 + row / 8 % 2 * 2 + row % 2) * 4;
  }
  DEVICE u32 powers() const { return address_in(shared().scales, kWideStages) + index * 16; }  // 4-bit tiles are never narrow

  DEVICE u32 stage_rows() const { return kTileRows + (narrow ? kNarrowWidth : kFullWidth); }
  DEVICE bool at_last() const { return narrow && index == kWideStages; }
  DEVICE u32 stage_parity() const { return at_last() ? last_parity : parity; }
  DEVICE void point_at(u32 row) { address = address_in(shared().operands, row), matrix = MatrixDescriptor(shared().operands, row); }
};

// Carries results from the math warps to the storing warp. A strip is one slab from each.
template <int STAGES> struct Strips : Ring<Shared, &Shared::strip_barriers> {
  DEVICE void advance() { Ring::advance(STAGES); }
  DEVICE u8* slab(u32 warp) const { return shared().strips[index][warp]; }
  template <class Fill> DEVICE void push(u32 warp, Fill fill) {
    await_empty();
    fill(slab(warp));
    __syncwarp();
    if (lane_index() == 0) full().arrive();
    __syncwarp();  // or the compiler gives up uniform registers in the main loops, and spills
    advance();
  }
};

// Where a tile's strips go in the output's rows.
struct Span {
  int strips, first_byte, end_byte;
  bool folded;  // a strip's lower half has the same rows as its upper one, 256 bytes further on
  DEVICE int byte_of(int strip) const { return first_byte + 128 * strip; }
};
