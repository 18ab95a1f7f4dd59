// A caller's ids. One outside [-1, limit) counts as -1 and is written to `fault`, a word that the host can read.
#pragma once
#include "common/base.cuh"

// After its `slots` ids each token has `shared` more, from `limit` up, which are not stored.
struct Ids {
  const void* data;
  i64* fault;  // optional
  int size, limit, are_64_bit, tokens, slots, shared;

  template <class Id> DEVICE Id at(int index) const { return index < size ? static_cast<const Id*>(data)[index] : -1; }
  template <class Id> DEVICE int checked(Id id) const { return id >= 0 && id < limit ? int(id) : -1; }
  DEVICE void report(i64 id) const { if (fault && (id < -1 || id >= limit)) *fault = id; }
};
