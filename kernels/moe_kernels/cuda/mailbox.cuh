// The memory through which the ranks of one node exchange rows. Mirrors mailbox.py, which explains it.
#pragma once
#include "common.cuh"

constexpr int kMostRanks = 32;
enum Flag : int { kMore = 1, kRefused = 2, kOversize = 4, kFixed = 8, kNoRoom = 16, kClash = 32, kAbandoned = 64 };

struct alignas(16) Note { int brought, tokens, rows, flags; };

// The start of every rank's block. The first index is the leg, and the second the rank that wrote.
struct Header {
  Note notes[2][kMostRanks];
  u32 epochs[2][kMostRanks];
};

// Only its own rank sees it.
struct State {
  u32 epoch;
  int tokens, rows, flags, refusing;  // of all that arrived
  int starts[kMostRanks], brought[kMostRanks];
  int sent_tokens[kMostRanks], sent_rows[kMostRanks];
};

// Mirrors native.peer._MAILBOX.
struct Mailbox {
  u8* blocks[kMostRanks];
  i64 masks, indices, weights, scales, values, replies, slot_values;  // offsets in a block
  State* state;
  u32* missing;  // a bit for each rank that a wait has given up on. From then on nothing is sent.
  int rank, ranks, capacity, columns, slots, by_slot;

  template <class T> DEVICE T* in(int whose, i64 field) const { return reinterpret_cast<T*>(blocks[whose] + field); }
  DEVICE int mask_words() const { return ceil_div(capacity, 32); }
  DEVICE int replies_a_token() const { return by_slot ? slots : ranks; }
  DEVICE u8* reply(int whose, i64 row) const { return in<u8>(whose, replies) + row * (ceil_div(columns, 8) * 16); }
};
