// Sums eight columns of a token's BF16 rows in FP32, in the order of its slots.
#pragma once
#include "common/elements.cuh"

// `row_of(slot)` is negative for a slot without a row, and `read(row)` gives the columns. BATCH rows are in flight together.
template <int BATCH, class RowOf, class Read> DEVICE void add_rows(float (&sum)[8], int slots, RowOf row_of, Read read) {
  for (int first = 0; first < slots; first += BATCH) {
    int from[BATCH];
    uint4 bits[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) from[j] = first + j < slots ? row_of(first + j) : -1;
#pragma unroll
    for (int j = 0; j < BATCH; ++j) bits[j] = from[j] < 0 ? uint4{} : read(from[j]);
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      float v[8];
      widen_bf16(bits[j], v);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] += v[i];
    }
  }
}

// For rows that start on 16 bytes and are padded to 16 bytes, with strides in bytes. They are marked to leave L2 first, so
// that they do not push out those that the GEMM has left there.
DEVICE void add_rows(float (&sum)[8], const View<const u8>& y, const int* slot_to_row, int slots, int run) {
  add_rows<8>(sum, slots, [&](int slot) { return slot_to_row[slot]; },
              [&](int row) { return __ldcs(reinterpret_cast<const uint4*>(y.at(0, row)) + run); });
}
