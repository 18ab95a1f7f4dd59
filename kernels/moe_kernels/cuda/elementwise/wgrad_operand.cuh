// Rows turned into a weight gradient's operand. A CTA of 256 threads takes a K block of 128 rows and 128 columns.
#pragma once
#include "common/quantize.cuh"

constexpr int kThreads = 256;
constexpr int kKBlockRows = kScaleGroup;  // a column of a K block shares one scale

// Up to 128 rows of one expert. Mirrors records.KBlocks.
struct alignas(8) KBlock { int first_row, rows; };

// A thread's share of the transposed block: 16 rows of 4 columns. Eight lanes in a row hold a whole column.
DEVICE int row_group() { return threadIdx.x % 8; }
DEVICE int first_own_column() { return threadIdx.x / 8 * 4; }

DEVICE void widen_fp8(u32 bits, float* to) {
  asm("{.reg .b16 a, b, c, d; .reg .b32 low, high; mov.b32 {a, c}, %4;"
      " cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, c; mov.b32 {a, b}, low; mov.b32 {c, d}, high;"
      " cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d;}"
      : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "r"(bits));
}

// Adds the first COUNT values to those of the lane whose number differs in BIT. The lane without that bit keeps the sums
// of the first half, and the other those of the second, each at the front.
template <int COUNT, int BIT, int N> DEVICE void fold(float (&v)[N]) {
  const bool upper = lane_index() & BIT;
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) {
    const float low = v[i], high = v[i + COUNT / 2];
    v[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, BIT);
  }
}

// Adds up the threads' sums of their four columns, for a block of `width` columns.
DEVICE void store_column_sums(float (&sums)[4], float* block, int width) {
  fold<4, 4>(sums), fold<2, 2>(sums);
  const float sum = sums[0] + __shfl_xor_sync(kAllLanes, sums[0], 1);
  const int column = first_own_column() + row_group() / 2;
  if (row_group() % 2 == 0 && column < width) block[column] = sum;
}

// A weight gradient's operand, by K blocks: the values are [K blocks, columns, 128], and the scales [K blocks, columns].
struct WgradOperand {
  u8* values;  // null: not wanted
  float* scales;
  int columns;
  float factor;  // of every scale

  // Quantises the thread's share, whose block starts at column `first` and has `width` columns.
  DEVICE void store(int index, int first, int width, const float (&v)[4][16]) const {
    const i64 place = i64(index) * columns + first + first_own_column();
    u8* to = values + place * kKBlockRows + row_group() * 16;
    float own_scale;
#pragma unroll
    for (int c = 0; c < 4; ++c, to += kKBlockRows) {
      const BlockScale block(max_across_lanes<1, 8>(amax_of(v[c])));
      const uint4 bits = encode_run(block, v[c]);
      if (first_own_column() + c < width) __stcs(reinterpret_cast<uint4*>(to), bits);
      if (c == 0 || c == row_group()) own_scale = block.scale;
    }
    if (row_group() < 4 && first_own_column() + row_group() < width) scales[place + row_group()] = __fmul_rn(own_scale, factor);
  }
};
