// For grouped_gemm.cu: four more warps turn each stage's 4-bit weights into the E4M3 that the math warps multiply.
//
// That happens in place, so a stage is no larger than for FP8. TMA lands the packed values of each 32 weight rows in the
// upper half of the room that they will fill. A half's scales and zeros land in the lower halves of its first two rooms.
// The warps read those, and then convert from the first row on: no write reaches packed values that are yet to be read.
//
// Converting a whole stage takes longer than multiplying it. So CTAs that share their weights convert one half each, and
// copy it to the other.
#pragma once
#include "sm90/four_bit/formats.cuh"
#include "sm90/gemm/rings.cuh"

constexpr int kExpandingWarps = Operand::kPacked ? 4 : 0;
constexpr int kRoomRows = 32, kRoomBytes = kRoomRows * Operand::kRowBytes, kPackedRowBytes = Operand::kBlockK / 2;
constexpr int kScalesAt = 0, kZerosAt = kRoomBytes, kPackedAt = kRoomBytes / 2;
constexpr u32 kLandingBytes = kHalfWidth * (kPackedRowBytes + kLeastBox + (Operand::kZeroBytes ? kLeastBox : 0));  // of a half

// What the other CTA adds to a stage, if the pair shares its weights: a half, and its block's scale or its rows'.
constexpr u32 kPairedBytes = kHalfWidth * Operand::kRowBytes + 4 * (Operand::kScalesEachRow ? kHalfWidth : 1);

// Starts the copies of one half's block of K.
DEVICE void load_packed(const Pipeline& stage, int half, const TensorMap& packed, const GroupMaps& groups, int block, int row, int expert) {
  const u32 to = stage.w(half * kHalfWidth);
  auto load = [&](u32 at, const TensorMap& map, int byte, int first) {
    tma_load(to + at, map, {byte, row + first, expert}, stage.landed(), cache_policy(false));
  };
  load(kScalesAt, groups.scales, block * Operand::kScaleBytes & -kLeastBox, 0);
  if (Operand::kZeroBytes) load(kZerosAt, groups.zeros, block * Operand::kZeroBytes & -kLeastBox, 0);
#pragma unroll
  for (int first = 0; first < kHalfWidth; first += kRoomRows) load(first * Operand::kRowBytes + kPackedAt, packed, block * kPackedRowBytes, first);
}

// With PAIRED the four warps have this CTA's half. Otherwise the first two have the first half.
template <class Format, bool PAIRED> struct InPlaceExpander {
  static constexpr int kWarps = PAIRED ? 4 : 2, kRows = kHalfWidth / kWarps;  // of a half, and of a warp
  u32 warp;
  Converter<Format, kRows / 8> converter;

  DEVICE u32 half() const { return PAIRED ? blockIdx.x % 2 : warp / 2; }
  DEVICE void sync_half() const { asm volatile("bar.sync %0, %1;" ::"r"(PAIRED ? 2 : 3 + warp / 2), "n"(32 * kWarps) : "memory"); }

  DEVICE void put_scale(const Pipeline& stage, u32 address, u32 bits) const {
    store_unsigned(address, bits);
    if (PAIRED) store_in_other_cta(address, bits, stage.full());
  }

  // Returns when all of the half's warps have read their scales, which may then be overwritten.
  DEVICE void read_scales(const Pipeline& stage, int block) {
    const u32 lane = lane_index(), first = warp % kWarps * kRows, boxes = stage.w(half() * kHalfWidth) + first * kLeastBox;
    const u32 scales = boxes + kScalesAt + block * Format::kScaleBytes % kLeastBox, zeros = boxes + kZerosAt + block * Format::kZeroBytes % kLeastBox;
    const u32 power = converter.read_scales(scales + lane / 4 * kLeastBox, kLeastBox, zeros + lane / 4 * kLeastBox, lane % 4);
    if constexpr (Format::kScalesEachRow) {
#pragma unroll
      for (int row = 0; row < kRows; row += 32)
        put_scale(stage, stage.row_scale(half() * kHalfWidth + first + row + lane), load_unsigned<u32>(scales + (row + lane) * kLeastBox));
      sync_half();
    } else {
      store_unsigned(stage.powers() + 4 * warp, __reduce_max_sync(kAllLanes, power));
      sync_half();
      const uint4 all = load_uint4(stage.powers());
      const u32 low = max(all.x, all.y), high = max(all.z, all.w), scale = PAIRED ? max(low, high) : half() ? high : low;
      if (warp % kWarps == 0 && lane == 0) put_scale(stage, stage.w_scale(half()), scale);
      __syncwarp();
      converter.rebase(scale);
    }
  }

  DEVICE void expand(const Pipeline& stage, int block) {
    const u32 lane = lane_index(), rooms = stage.w(half() * kHalfWidth + warp % kWarps * kRows);
    auto packed_of = [&](int batch) {
      return load_uint4(rooms + batch / 4 * kRoomBytes + kPackedAt + batch % 4 * 8 * kPackedRowBytes + lane * 16);
    };
    stage.await_landed();
    constexpr bool kReadsAhead = PAIRED || Format::kScaleBytes == 4;  // else the scales take its registers
    uint4 next = packed_of(0);
    read_scales(stage, block);
#pragma unroll
    for (int batch = 0; batch < kRows / 8; ++batch) {
      if (!kReadsAhead && batch) next = packed_of(batch);
      const u32 packed[4] = {next.x, next.y, next.z, next.w};
      if (kReadsAhead && batch + 1 < kRows / 8) next = packed_of(batch + 1);
      if (batch % 4 == 3) __syncwarp();  // a room's last batch is written over itself
      converter.prepare(batch);
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const uint2 low = converter.convert(packed[2 * chunk], 2 * chunk), high = converter.convert(packed[2 * chunk + 1], 2 * chunk + 1);
        store_uint4(rooms + batch * 8 * Format::kRowBytes + swizzled(lane / 4, lane % 4 * 2 + chunk), {low.x, low.y, high.x, high.y});
      }
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
      if (PAIRED) copy_to_other_cta(rooms, kRoomBytes, stage.full());
      stage.full().arrive();
    }
    __syncwarp();
  }

  DEVICE void expand_tile(Pipeline& stage, int k_blocks) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stage.advance()) expand(stage, block);
  }
};

template <class Format> DEVICE void expand_weights(const GemmParams& p, u32 warp) {
  Pipeline stage;
  for (TileQueue queue; uniform(queue.await_front().kind); queue.pop()) {
    if (uniform(queue.front().shares_weights)) InPlaceExpander<Format, true>{warp}.expand_tile(stage, p.k_blocks);
    else InPlaceExpander<Format, false>{warp}.expand_tile(stage, p.k_blocks);
  }
}
