// Quantises the run of 16 values that a thread holds.
#pragma once
#include "common/elements.cuh"

DEVICE float amax_of(const float (&v)[16]) {
  float amax = 0.f;
#pragma unroll
  for (int i = 0; i < 16; ++i) amax = fmaxf(amax, fabsf(v[i]));
  return amax;
}

DEVICE uint4 encode_run(const BlockScale& block, const float (&v)[16]) {
  auto word = [&](int i) { return block.encode(v[i], v[i + 1]) | u32(block.encode(v[i + 2], v[i + 3])) << 16; };
  return {word(0), word(4), word(8), word(12)};
}
