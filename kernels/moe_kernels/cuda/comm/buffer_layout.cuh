// The memory through which the ranks of one node exchange rows. Mirrors peer_layout.py, which explains it.
#pragma once
#include "common/base.cuh"

constexpr int kMostRanks = 32, kSequenceBits = 24;
enum Flag : int { kMore = 1, kRefused = 2, kOversize = 4, kFixed = 8, kOverCapacity = 16, kClash = 32, kAbandoned = 64 };

// What one rank tells another at the barrier that ends a phase: dispatch (0) or combine (1). It is one sector.
struct alignas(16) Header { int brought, tokens, rows, flags; i64 tag, unused; };

// The start of every rank's symmetric buffer. The first index is the phase, and the second the rank that wrote.
struct Headers {
  Header headers[2][kMostRanks];
  u32 epochs[2][kMostRanks];
};

// Only its own rank sees it.
struct State {
  u32 epoch;
  int tokens, rows, flags, refusing;  // of all that arrived
  int starts[kMostRanks], brought[kMostRanks];
  int sent_tokens[kMostRanks], sent_rows[kMostRanks];
};

struct BufferLayout {
  u8* memory[kMostRanks];
  i64 masks, indices, weights, scales, values, replies, slot_values;  // offsets in a rank's memory
  State* state;
  u32* missing;  // a bit for each rank that a wait has given up on, or that is out of step. From then on nothing is sent.
  int rank, ranks, capacity, columns, slots, by_slot;

  template <class T> DEVICE T* in(int whose, i64 field) const { return reinterpret_cast<T*>(memory[whose] + field); }
  DEVICE bool is_alone() const { return ranks == 1; }  // so it never waits, and no other GPU has to see its stores
  // The weights' stream pushes all of this out of L2 between any two phases.
  DEVICE void prefetch_state() const {
    if (threadIdx.x < sizeof(State) / 32) prefetch(reinterpret_cast<const u8*>(state) + threadIdx.x * 32);
    if (threadIdx.x == 31) prefetch(missing);
  }
  DEVICE int mask_words() const { return ceil_div(capacity, 32); }
  DEVICE int replies_a_token() const { return by_slot ? slots : ranks; }
  DEVICE u8* reply(int whose, i64 row) const { return in<u8>(whose, replies) + row * (ceil_div(columns, 8) * 16); }
};
