// How the grouped GEMM's warps hand tiles, operands and results to each other.
#pragma once
#include "gemm_layout.cuh"

using TileQueue = Queue<Shared>;

// Carries one block of K at a time from the loading warps to the math warps, in wide stages or narrow ones.
struct Pipeline {
  u32 slot = 0, parity = 0;
  u32 last_parity = 0;  // of the slot that only narrow stages use
  bool narrow = false;
  // The slot's place is carried along in both forms, since computing it would delay each block's first copy or product.
  u32 address = address_of(shared().operands);
  Matrix matrix{shared().operands, 0};
  u32 pair_empty;  // the first empty barrier of the CTA that this lane tells

  // Every warp calls this before a tile.
  DEVICE void fit(bool to_narrow) {
    if (!to_narrow && slot == kWideStages) slot = 0, parity ^= 1;
    narrow = to_narrow;
    point_at(slot * stage_rows());
  }
  DEVICE void advance() {
    last_parity ^= at_last(), address += stage_rows() * kBlock, matrix = matrix.below(stage_rows());
    if (++slot == kWideStages + narrow) slot = 0, parity ^= 1, point_at(0);
  }

  DEVICE Barrier full() const { return barrier(shared().stage_barriers.full, slot); }
  DEVICE void await_full() const { full().wait(slot_parity()); }
  DEVICE void await_empty() const { barrier(shared().stage_barriers.empty, slot).wait(!slot_parity()); }
  // The shuffle keeps the address in a register, where the compiler would compute it anew between the sums.
  DEVICE void connect_pair() {
    pair_empty = __shfl_sync(kAllLanes, barrier(shared().stage_barriers.empty, 0).in_cta(lane_index() % 2), lane_index());
  }
  DEVICE void release() const { if (lane_index() < 2) arrive_across_cluster(pair_empty + slot * sizeof(u64)); }

  DEVICE u32 x(int row = 0) const { return address + row * kBlock; }
  DEVICE u32 w(int row) const { return x(kTileRows + row); }
  DEVICE Matrix x_matrix(int row) const { return matrix.below(row); }
  DEVICE Matrix w_matrix(int row) const { return matrix.below(kTileRows + row); }
  DEVICE u32 x_scale(int row) const { return address_in(shared().scales, slot) + row * 4; }
  DEVICE u32 w_scale(int index) const { return x_scale(kTileRows + index); }

  DEVICE u32 stage_rows() const { return kTileRows + (narrow ? kNarrowWidth : kFullWidth); }
  DEVICE bool at_last() const { return narrow && slot == kWideStages; }
  DEVICE u32 slot_parity() const { return at_last() ? last_parity : parity; }
  DEVICE void point_at(u32 row) { address = address_in(shared().operands, row), matrix = Matrix(shared().operands, row); }
};

// Carries results from the math warps to the storing warp. A strip is one slab from each.
template <int SLOTS> struct Strips : Ring<Shared, &Shared::strip_barriers> {
  DEVICE void advance() { Ring::advance(SLOTS); }
  DEVICE u8* slab(u32 warp) const { return shared().strips[slot][warp]; }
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
