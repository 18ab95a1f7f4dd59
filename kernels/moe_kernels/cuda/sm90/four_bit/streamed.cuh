// For fused_mlp.cu: 4-bit weights stream through a ring of their own, and each math warp converts the rows that it
// multiplies. It does so while the tensor cores work on the block before. So no stage is held while its weights wait to
// be converted, and nearly the whole ring is in flight.
#pragma once
#include "sm90/four_bit/formats.cuh"
#include "sm90/mlp/params.cuh"

// A stage has two blocks of K, so that TMA reads whole lines.
struct PackedRing : Ring<Shared, &Shared::packed_barriers> {
  DEVICE u32 start() const { return address_in(shared().packed, index); }
  DEVICE u32 values(int row) const { return start() + row * Operand::kRowBytes; }
  DEVICE u32 scales(int row, int block = 0) const { return values(Tile::width) + row * kScaleBox + block * Operand::kScaleBytes % kScaleBox; }
  DEVICE u32 zeros(int row, int block = 0) const { return scales(Tile::width) + row * kLeastBox + block * Operand::kZeroBytes % kLeastBox; }
  DEVICE u32 block_scale(int block, int half) const { return address_in(shared().block_scales, index) + block % 2 * 8 + half * 4; }
  DEVICE Mbarrier scaled() const { return mbarrier(shared().scaled, index); }
};

// The whole warp calls this. `second_row` is the first of the second half.
DEVICE void load_packed_tile(PackedRing& ring, const MlpGemm& g, int expert, int first_row, int second_row, u64 policy) {
#pragma unroll 1
  for (int block = 0; block < g.k_blocks; block += 2, ring.advance()) {
    ring.await_empty();
    if (elect_one()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto load = [&](u32 to, const TensorMap& map, int byte, u64 policy) {
          tma_load(to, map, {byte, half ? second_row : first_row, expert}, ring.full(), policy);
        };
        const GroupMaps& groups = g.group_maps[half];
        load(ring.scales(half * kHalfWidth), groups.scales, block * Operand::kScaleBytes & -kScaleBox, cache_policy(false));
        if (Operand::kZeroBytes) load(ring.zeros(half * kHalfWidth), groups.zeros, block * Operand::kZeroBytes & -kLeastBox, cache_policy(false));
        load(ring.values(half * kHalfWidth), g.w_map[half], block * Operand::kBlockK / 2, policy);
      }
      ring.full().arrive_expect_tx(kPackedStageBytes);
    }
    __syncwarp();
  }
}

// One warp for each half finds the scales of its blocks, which the math warps all need.
template <class Format> DEVICE void find_block_scales(const MlpParams& p, int half) {
  const u32 row = half * kHalfWidth + lane_index() / 4;
  PackedRing ring;
  for (TileQueue queue; uniform(queue.await_front().gemm) >= 0; queue.pop()) {
    const int k_blocks = p.gemms[uniform(queue.front().gemm)].k_blocks;
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += 2, ring.advance()) {
      ring.await_full();
      u32 powers[2];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        powers[i] = Converter<Format, kHalfWidth / 8>{}.read_scales(ring.scales(row, first + i), kScaleBox, ring.zeros(row), lane_index() % 4, false);
#pragma unroll
      for (int i = 0; i < 2; ++i) store_unsigned(ring.block_scale(i, half), __reduce_max_sync(kAllLanes, powers[i]));
      __syncwarp();
      if (lane_index() == 0) ring.scaled().arrive();
      __syncwarp();
    }
  }
}

// A math warp's way through the ring.
template <class Format> struct StreamedWeights {
  PackedRing ring;
  Converter<Format, 2> converter;
  u32 buffer = 0;

  // What `Swapped` reads for one block of K.
  struct Operands {
    const Pipeline& rows;
    const PackedRing& ring;
    int block;
    u32 buffer;
    DEVICE u32 x_scale(int row) const { return rows.x_scale(row); }
    DEVICE MatrixDescriptor x_matrix(int row) const { return rows.x_matrix(row); }
    DEVICE u32 w_scale(int half) const { return ring.block_scale(block, half); }
    DEVICE u32 row_scale(int row) const { return ring.scales(row, block); }
    DEVICE MatrixDescriptor w_matrix(int row) const { return {shared().expanded, buffer * Tile::width + row}; }
  };

  DEVICE void expand(int block, u32 warp) {
    if (block % 2 == 0) (Format::kBlockScales ? ring.scaled() : ring.full()).wait(ring.parity);
    // Eight neighbouring lanes have two rows whose chunks share no bank, neither as they are read nor as they are written.
    const u32 lane = lane_index(), row = lane / 8 ^ lane / 4 % 2 * 5, run = lane % 4;
    uint4 packed[2][2];
    Converter<Format, 2> halves[2] = {converter, converter};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 first = half * kHalfWidth + warp * 16;
      halves[half].read_scales(ring.scales(first + row, block), kScaleBox, ring.zeros(first + row, block), run);
      if (Format::kBlockScales) halves[half].rebase(load_unsigned<u32>(ring.block_scale(block, half)));
#pragma unroll
      for (int batch = 0; batch < 2; ++batch) packed[half][batch] = load_uint4(ring.values(first + 8 * batch) + swizzled(row, block % 2 * 4 + run));
    }
    const u32 to = address_in(shared().expanded, buffer) + warp * 16 * Format::kRowBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_converted(halves[i / 2], i % 2, packed[i / 2][i % 2], to + (i / 2 * kHalfWidth + i % 2 * 8) * Format::kRowBytes, row, run);
  }

  template <class Accumulator> DEVICE void multiply(const MlpGemm& first, int k_blocks, Accumulator& acc, Pipeline& rows, u32 warp) {
    expand(0, warp);
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, rows.advance()) {
      fence_async_proxy();
      asm volatile("bar.sync %0, 128;" ::"r"(2 + warp / 4) : "memory");
      rows.await_full();
      typename Accumulator::Block product;
      product.start(acc, first, Operands{rows, ring, block, buffer}, warp);
      buffer ^= 1;
      const bool is_last = block + 1 == k_blocks;
      if (block % 2 || is_last) __syncwarp(), ring.release(), ring.advance();
      __syncwarp();
      if (!is_last) expand(block + 1, warp);
      product.finish();
      rows.release();
      acc.add(product);
    }
  }
};
