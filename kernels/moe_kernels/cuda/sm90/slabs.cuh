// Results leave a warp through slabs of shared memory, 16 rows x 128 bytes each.
// Nothing is written outside the slab's window: another tile or expert may follow without a gap.
#pragma once
#include "sm90/pipeline.cuh"

constexpr int kSlabRows = 16, kSlabBytes = kSlabRows * 128;

// Hidden from the compiler, which would compute every address below once and hold them all through the main loop.
DEVICE u32 fresh_lane_index() {
  u32 thread = threadIdx.x;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(thread));
  return thread % 32;
}

// A warp's part of an output.
struct Window {
  const View<u8>& bytes;
  bool aligned;  // rows start and end on 16-byte boundaries
  int group, row, rows;  // rows: from `row` to the tile's end, so possibly negative or above 16
  int end_byte;          // of each row
  DEVICE bool takes_tma() const { return aligned && rows >= kSlabRows; }
};

// Copies the first `width` bytes of a slab's rows by plain stores, so the slab is free again at once.
template <int AT_ONCE> DEVICE void copy_slab(const Window& to, const u8* slab, int byte, int width) {
  const u32 lane = fresh_lane_index();
  const int size = min(width, to.end_byte - byte);
  __syncwarp();
  if (to.aligned) {
    const int first = lane / 8, chunk = lane % 8;
    u8* at = to.bytes.at(to.group, to.row + first) + byte + chunk * 16;
#pragma unroll AT_ONCE
    for (int i = 0; i < kSlabRows; i += 4) {
      const uint4 bits = *reinterpret_cast<const uint4*>(slab + swizzled(first + i, chunk));
      if (chunk * 16 < size && first + i < to.rows) *reinterpret_cast<uint4*>(at + i * to.bytes.row_stride) = bits;
    }
  } else {
    u8* at = to.bytes.at(to.group, to.row) + byte + lane;
#pragma unroll 1
    for (int row = 0; row < kSlabRows; ++row, at += to.bytes.row_stride) {
      u8 bytes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) bytes[i] = slab[swizzled(row, 2 * i + lane / 16) + lane % 16];
#pragma unroll
      for (int i = 0; i < 4; ++i) if (32 * i + int(lane) < size && row < to.rows) at[32 * i] = bytes[i];
    }
  }
  __syncwarp();
}

// Lets one lane start TMA on slabs that the warp has written. The fence is slow, so they share one.
template <class Start> DEVICE void tma_store_slabs(Start start) {
  fence_async_proxy();
  __syncwarp();
  if (elect_one()) start(), tma_store_commit();
}

template <int PENDING> DEVICE void await_free_slab() {
  if (elect_one()) tma_store_wait<PENDING>();
  __syncwarp();
}

// Writes COLUMNS columns of sums, in the order of block_scales.cuh, to a slab as BF16. `before` is called with the first
// of each 16 columns.
template <int COLUMNS, class Before> DEVICE void stage_bf16(const u8* slab, const float* sum, Before before) {
  const u32 lane = fresh_lane_index();
#pragma unroll
  for (int j = 0; j < COLUMNS / 16; ++j) {
    before(16 * j);
    const float* v = sum + 8 * j;
    stmatrix(address_of(slab) + swizzled(lane % 16, 2 * j + lane / 16),
                   pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7]));
  }
}

template <int COLUMNS> DEVICE void stage_bf16(const u8* slab, const float* sum) { stage_bf16<COLUMNS>(slab, sum, [](int) {}); }
