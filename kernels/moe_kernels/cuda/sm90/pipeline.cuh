// How the warps of a CTA hand data to each other through shared memory.
#pragma once
#include "sm90/operands.cuh"

constexpr int kSharedBytes = 227 * 1024;  // all that an SM gives one CTA; mirrors jit.launch.SHARED_BYTES

extern __shared__ __align__(1024) u8 shared_bytes[];
template <class Smem> DEVICE Smem& shared_as() {
  static_assert(sizeof(Smem) <= kSharedBytes, "more shared memory than an SM has");
  return *reinterpret_cast<Smem*>(shared_bytes);
}
// The address of array[index], computed in 32 bits: this is on the main loops' critical path.
template <class T> DEVICE u32 address_in(const T* array, u32 index) { return address_of(array) + index * u32(sizeof(T)); }
DEVICE Mbarrier mbarrier(const u64* array, u32 index) { return {address_in(array, index)}; }

// The barriers of a ring of stages.
template <int STAGES> struct RingBarriers {
  static constexpr int kStages = STAGES;
  u64 full[STAGES], empty[STAGES];

  // Called by all warps; those numbered `first_warp` and the next do it. One lane each: the hardware sets up one
  // barrier at a time, and dealt out over lanes each would cost a fence.
  DEVICE void init(u32 warp, u32 first_warp, u32 writers, u32 readers) {
    if (warp - first_warp >= 2 || !elect_one()) return;
    const u32 arrivals = warp == first_warp ? writers : readers;
#pragma unroll
    for (int index = 0; index < STAGES; ++index) mbarrier(full, (warp - first_warp) * STAGES + index).init(arrivals);
    fence_mbarrier_init();
  }
};

// Called by all warps, as `RingBarriers::init`.
template <int COUNT> DEVICE void init_barriers(const u64 (&barriers)[COUNT], u32 warp, u32 by_warp, u32 arrivals) {
  if (warp != by_warp || !elect_one()) return;
#pragma unroll
  for (int index = 0; index < COUNT; ++index) mbarrier(barriers, index).init(arrivals);
  fence_mbarrier_init();
}

// A place in the ring whose barriers are `shared.*BARRIERS`. The parity tells one lap's phases from the next's.
template <class Smem, auto BARRIERS> struct Ring {
  u32 index = 0, parity = 0;
  static DEVICE auto& barriers() { return shared_as<Smem>().*BARRIERS; }
  DEVICE Mbarrier full() const { return mbarrier(barriers().full, index); }
  DEVICE Mbarrier empty() const { return mbarrier(barriers().empty, index); }
  DEVICE void await_full() const { full().wait(parity); }
  DEVICE void await_empty() const { empty().wait(parity ^ 1); }
  DEVICE void advance(u32 stages) { if (++index == stages) index = 0, parity ^= 1; }
  DEVICE void advance() { advance(barriers().kStages); }
  DEVICE void skip(u32 count) { if ((index += count) >= barriers().kStages) index -= barriers().kStages, parity ^= 1; }
  DEVICE void release() const { if (lane_index() == 0) empty().arrive(); }
  // Either CTA of a pair may write this stage in both, so both hear that it is free.
  DEVICE void release_in_pair() const { if (lane_index() < 2) arrive_across_cluster(empty().in_cta(lane_index())); }
};

// Carries `shared.tiles` from the scheduling warp to all others, which so spend no registers on scheduling.
template <class Smem> struct Queue : Ring<Smem, &Smem::tile_barriers> {
  DEVICE auto& front() const { return shared_as<Smem>().tiles[this->index]; }
  // The whole warp calls this, and exactly one lane `has_it`.
  template <class Tile> DEVICE void push(const Tile& tile, bool has_it = lane_index() == 0) {
    this->await_empty();
    __syncwarp();
    if (has_it) front() = tile, this->full().arrive();
    this->advance();
  }
  DEVICE const auto& await_front() const {
    this->await_full();
    return front();
  }
  DEVICE void pop_alone() { this->empty().arrive(), this->advance(); }  // for a role that one lane plays
  DEVICE void pop() {
    __syncwarp();
    this->release();
    this->advance();
  }
};
