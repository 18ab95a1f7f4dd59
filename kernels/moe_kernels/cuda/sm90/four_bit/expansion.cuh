// Four warps turn each stage's 4-bit weights into the E4M3 that the math warps multiply, which so know of no other format.
//
// That happens in place, so a stage is no larger than for FP8. Each warp owns the room of 64 weight rows. TMA lands their
// packed values in its upper half, and their scales and zeros below. The warp reads the scales, and then converts from
// the first row on: what it writes never reaches packed values that it has yet to read.
#pragma once
#include "sm90/four_bit/formats.cuh"
#include "sm90/pipeline.cuh"

constexpr int kExpandingWarps = Operand::kPacked ? 4 : 0;
constexpr int kOwnRows = 8 * kBatches, kPackedRowBytes = Operand::kBlockK / 2;
constexpr int kScalesAt = 0, kZerosAt = kOwnRows * 16, kPackedAt = kOwnRows * kPackedRowBytes;  // in a warp's room
constexpr u32 kLandingBytes = kExpandingWarps * kOwnRows * (kPackedRowBytes + 16 + (Operand::kZeroBytes ? 16 : 0));

// Both are in boxes of kOwnRows x 16 bytes, the narrowest that TMA takes. So a box comes again for several blocks of K.
struct GroupMaps { TensorMap scales, zeros; };

// Starts the copies of one half's block of K. `load` is `tma_load` or its multicast.
template <class Load, class Stage>
DEVICE void load_packed(Load load, const Stage& stage, int half, const TensorMap& packed, const GroupMaps& groups, int block, int row,
                        int expert, u64 policy) {
#pragma unroll
  for (int first = 0; first < kScaleGroup; first += kOwnRows) {
    const u32 room = stage.w(half * kScaleGroup + first);
    load(room + kPackedAt, packed, Box{block * kPackedRowBytes, row + first, expert}, stage.landed(), policy);
    load(room + kScalesAt, groups.scales, Box{block * Operand::kScaleBytes & -16, row + first, expert}, stage.landed(), cache_policy(false));
    if (Operand::kZeroBytes)
      load(room + kZerosAt, groups.zeros, Box{block * Operand::kZeroBytes & -16, row + first, expert}, stage.landed(), cache_policy(false));
  }
}

// Warps 0 and 2 have a stage's first half, and 1 and 3 its second.
template <class Format> struct Expander {
  u32 warp;
  Converter<Format> converter;

  DEVICE u32 first_row() const { return warp % 2 * kScaleGroup + warp / 2 * kOwnRows; }

  // The scale of the half's 128x128 block, which its first warp leaves where the math warps expect one. If the other
  // reads that slot after it, it finds the same maximum.
  template <class Stage> DEVICE u32 agree_on_scale(const Stage& stage, u32 of_lane) const {
    const u32 own = __reduce_max_sync(kAllLanes, of_lane);
    store_unsigned(stage.w_scale(warp), own);
    asm volatile("bar.sync %0, 64;" ::"r"(2 + warp % 2) : "memory");
    const u32 scale = max(own, load_unsigned<u32>(stage.w_scale(warp ^ 2)));
    store_unsigned(stage.w_scale(warp), scale);
    return scale;
  }

  template <class Stage> DEVICE void expand(const Stage& stage, int block) {
    const u32 lane = lane_index(), row = lane / 4, run = lane % 4, room = stage.w(first_row());
    const u32 scales = room + kScalesAt + block * Format::kScaleBytes % 16, zeros = room + kZerosAt + block * Format::kZeroBytes % 16;
    stage.await_landed();
    if constexpr (Format::kScalesEachRow) {
#pragma unroll
      for (int own = lane; own < lane + kOwnRows; own += 32) store_unsigned(stage.row_scale(first_row() + own), load_unsigned<u32>(scales + own * 16));
      converter.read_zeros(zeros + row * 16);
      __syncwarp();
    } else {
      converter.rebase(agree_on_scale(stage, converter.read_scales(scales + row * 16, zeros + row * 16, run)));
    }

    auto packed_of = [&](int batch) { return load_uint4(room + kPackedAt + batch * 8 * kPackedRowBytes + lane * 16); };
    uint4 next = packed_of(0);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const u32 packed[4] = {next.x, next.y, next.z, next.w};
      if (batch + 1 < kBatches) next = packed_of(batch + 1);
      if (batch + 1 == kBatches) __syncwarp();  // the last batch is written over itself
      converter.prepare(batch);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const uint2 low = converter.convert(packed[2 * chunk], 2 * chunk), high = converter.convert(packed[2 * chunk + 1], 2 * chunk + 1);
        store_uint4(room + swizzled(row, 2 * run + chunk) + batch * 8 * Format::kRowBytes, {low.x, low.y, high.x, high.y});
      }
    }
    fence_async_proxy();
    __syncwarp();
    if (lane == 0) stage.full().arrive();
    __syncwarp();
  }

  template <class Stage> DEVICE void expand_tile(Stage& stage, int k_blocks) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stage.advance()) expand(stage, block);
  }
};
