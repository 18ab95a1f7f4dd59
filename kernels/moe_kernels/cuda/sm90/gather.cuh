// Copies rows from wherever they lie into a stage, which TMA cannot do. The tensor cores read them after
// the stage's barrier alone, with no proxy fence, as FlashAttention's paged loads also rely on.
#pragma once
#include "sm90/operands.cuh"

// Rows of FP8 that start and end on 16 bytes.
struct Rows {
  const u8* data;
  const int* row_to_token;  // null: row r is token r
  u32 pitch;
  int depth;

  // Rows past the end repeat the last: they reach only results that are never stored.
  DEVICE int source_row(int first, int count, int row) const {
    const int own = first + min(row, count - 1);
    return count <= 0 ? 0 : row_to_token ? row_to_token[own] : own;
  }
};

// Spelled so, it takes one instruction. The compiler makes three of the plain multiplication and sum.
DEVICE const u8* row_address(const u8* first, u32 row, u32 pitch) {
  asm volatile("{.reg .b32 l, h; mov.b64 {l, h}, %0; mad.lo.cc.u32 l, %1, %2, l; madc.hi.u32 h, %1, %2, h; mov.b64 %0, {l, h};}"
               : "+l"(first) : "r"(row), "r"(pitch));
  return first;
}

// One warp's rows, up to 64. Zeros fill up their last block. A copy takes four rows, and STEP copies share a branch.
// Without WANTED it compiles to nothing.
template <int STEP, bool WANTED = true> struct Gather {
  static constexpr int kCopies = 16;
  static constexpr bool kKeepsRows = !Operand::kPacked;  // warps that expand weights leave too few registers for that
  u32 source_rows[kCopies], to[2];  // `to`: for even and for odd copies
  int rows, bytes_left, low, high;
  const u8* from;

  // `low` and `high` are the source rows of those numbered as the lane, and 32 more.
  DEVICE Gather(const u8* data, int depth, int rows, int low, int high, u32 lane)
      : rows(rows), bytes_left(depth - lane % 8 * 16), low(low), high(high), from(data + lane % 8 * 16) {
#pragma unroll
    for (int i = 0; i < 2; ++i) to[i] = swizzled(4 * i + lane / 8, lane % 8);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) if (WANTED && kKeepsRows) source_rows[i] = source_of(i, lane);
  }

  DEVICE u32 source_of(int copy, u32 lane) const { return __shfl_sync(kAllLanes, copy < 8 ? low : high, copy % 8 * 4 + lane / 8); }

  DEVICE void copy_block(u32 first_row, u32 pitch) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i % STEP == 0 && 4 * i >= rows) break;
      const u8* source = row_address(from, kKeepsRows ? source_rows[i] : source_of(i, lane_index()), pitch);
      cp_async_16_or_zeros(bytes_left > 0, first_row + to[i % 2] + i / 2 * 8 * Operand::kRowBytes, source);
    }
    from += Operand::kRowBytes, bytes_left -= Operand::kRowBytes;
  }
};
