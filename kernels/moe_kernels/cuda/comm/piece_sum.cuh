// Sums the few rows that a token has on one rank. A warp takes a piece of a token, so that each row has four loads
// in flight for each lane however few rows there are.
#pragma once
#include "common/elements.cuh"

constexpr int kSumVectors = 4, kSumColumns = kSumVectors * 32 * 8;  // mirrors native.arrivals.PIECE_COLUMNS

struct PieceSum {
  int column, columns;
  float sum[kSumVectors][8];

  DEVICE PieceSum(int piece, int columns) : column(piece * kSumColumns + lane_index() * 8), columns(columns), sum{} {}
  DEVICE bool has(int i) const { return column + i * 256 < columns; }

  DEVICE void fill_with_nan() {
#pragma unroll
    for (int i = 0; i < kSumVectors * 8; ++i) sum[i / 8][i % 8] = __int_as_float(0x7fffffff);
  }

  // `row` is BF16, starts on 16 bytes and is padded to 16 bytes.
  DEVICE void add(const u8* row) {
    uint4 bits[kSumVectors];
#pragma unroll
    for (int i = 0; i < kSumVectors; ++i) bits[i] = has(i) ? __ldcs(reinterpret_cast<const uint4*>(row + 2 * column) + 32 * i) : uint4{};
#pragma unroll
    for (int i = 0; i < kSumVectors; ++i) {
      float v[8];
      widen_bf16(bits[i], v);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum[i][j] += v[j];
    }
  }

  // Writes the sum to a row of the same kind, and starts anew.
  DEVICE void move_to(u8* row) {
#pragma unroll
    for (int i = 0; i < kSumVectors; ++i) {
      float (&v)[8] = sum[i];
      const uint4 bits = {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
      if (has(i)) reinterpret_cast<uint4*>(row + 2 * column)[32 * i] = bits;
#pragma unroll
      for (int j = 0; j < 8; ++j) v[j] = 0.f;
    }
  }
};

// The whole warp calls `visit(slot, row)` for each slot that has a row, in order. `own` is the row of the
// slot numbered as the lane, which the caller has loaded early.
template <class Visit> DEVICE void for_each_row(const int* slot_to_row, int slots, int own, Visit visit) {
  for (int first = 0; first < slots; first += 32) {
    if (first) own = first + lane_index() < slots ? slot_to_row[first + lane_index()] : -1;
    for (u32 left = __ballot_sync(kAllLanes, own >= 0); left; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      visit(first + lane, __shfl_sync(kAllLanes, own, lane));
    }
  }
}
