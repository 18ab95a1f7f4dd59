// Quantises tokens and scatters them to their rows, whether those are given or worked out on the way.
// FP8 outputs have rows that start on 16 bytes and are padded to 16 bytes, so every store is a whole vector.
#pragma once
#include "common/quantize.cuh"

// Sixteen values of a row, and their block's scale.
struct Run {
  uint4 values;
  float scale;
};

// Quantises in 1x128 blocks, unless x is bytes already. The whole warp calls it; `count` values are left in the row.
// `Source` has the inputs of a `Scatter`.
template <class Source> DEVICE Run read_run(const Source& s, int row, int run, int count) {
  if (s.x_type == kBytes) {
    if (count <= 0) return {};
    return {*reinterpret_cast<const uint4*>(s.x.at(0, row, run * 16)), *s.x_scales.at(0, row, run / 8)};
  }
  float v[16];
  load_run(v, s.x.at(0, row, run * 16), s.x.column_stride, count, s.x_type);
  const BlockScale block(max_across_lanes<1, 8>(amax_of(v)));
  return {encode_run(block, v), block.scale};
}

template <class Source> DEVICE float slot_weight(const Source& s, int row, int slot) {
  const bool shared = slot >= s.routed_slots;
  return s.weights[shared].data ? load_element(s.weights[shared].at(0, row, shared ? 0 : slot), s.weights_types[shared]) : 1.f;
}

// Strides of bytes are in bytes.
struct Scatter {
  View<const u8> x;
  View<const float> x_scales;  // only beside kBytes
  View<const u8> weights[2];   // optional: of the routed slots, and of all of a token's later ones
  View<u8> out;
  View<float> out_scales;
  float* row_weights;
  int* row_to_token;  // optional. With it a token is written once, to its own row, and its slots' rows only name it.
  int rows, columns, slots, routed_slots;
  Type x_type, weights_types[2];

  DEVICE Run read(int row, int run, int count) const { return read_run(*this, row, run, count); }

  DEVICE void write(int row, int run, const Run& what) const {
    *reinterpret_cast<uint4*>(out.at(0, row) + run * 16) = what.values;
    if (run % 8 == 0) *out_scales.at(0, row, run / 8) = what.scale;
  }

  DEVICE void record(int row, int token, float weight) const {
    row_weights[row] = weight;
    if (row_to_token) row_to_token[row] = token;
  }

  DEVICE float weight(int row, int slot) const { return slot_weight(*this, row, slot); }
};
