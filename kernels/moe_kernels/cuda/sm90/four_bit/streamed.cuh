// For fused_mlp.cu: 4-bit weights stream through a ring of their own, and each math warp converts the rows that it
// multiplies in its registers. So nearly the whole ring is in flight, and no warp waits for another's conversion.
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

  // What `Swapped` reads for one block of K. The second half is converted while the tensor cores work on the first.
  struct Operands {
    const Pipeline& rows;
    const PackedRing& ring;
    int block;
    Converter<Format, 2> converters[2];
    u32 packed[2][2][4][2];  // four values each: by half, row, run of 32, and 16 of the run
    Fragments fragments[2];

    DEVICE void read(u32 warp) {
      const u32 row = lane_index() / 4, in_quad = lane_index() % 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 first = half * kHalfWidth + warp * 16;
        converters[half].read_scales(ring.scales(first + row, block), kScaleBox, ring.zeros(first + row, block), in_quad);
        if (Format::kBlockScales) converters[half].rebase(load_unsigned<u32>(ring.block_scale(block, half)));
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const u32 run = ring.values(first + i / 8 * 8) + swizzled(row, block % 2 * 4 + i / 2 % 4);
          packed[half][i / 8][i / 2 % 4][i % 2] = load_unsigned<u16>(run + i % 2 * 8 + in_quad * 2);
        }
      }
    }

    DEVICE const Fragments& w_half(int half, u32) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        converters[half].prepare(row);
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          uint4& to = fragments[half].of[run];
          const uint2 values = converters[half].convert_in_quad(run, packed[half][row][run]);
          (row ? to.y : to.x) = values.x, (row ? to.w : to.z) = values.y;
        }
      }
      return fragments[half];
    }

    DEVICE u32 x_scale(int row) const { return rows.x_scale(row); }
    DEVICE MatrixDescriptor x_matrix(int row) const { return rows.x_matrix(row); }
    DEVICE u32 w_scale(int half) const { return ring.block_scale(block, half); }
    DEVICE u32 row_scale(int row) const { return ring.scales(row, block); }
  };

  template <class Accumulator> DEVICE void multiply(const MlpGemm& first, int k_blocks, Accumulator& acc, Pipeline& rows, u32 warp) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, rows.advance()) {
      if (block % 2 == 0) (Format::kBlockScales ? ring.scaled() : ring.full()).wait(ring.parity);
      Operands operands{rows, ring, block, {converter, converter}};
      operands.read(warp);
      rows.await_full();
      typename Accumulator::Block product;
      product.start(acc, first, operands, warp);
      if (block % 2 || block + 1 == k_blocks) __syncwarp(), ring.release(), ring.advance();
      __syncwarp();
      product.finish(), operands.fragments[0].end_use(), operands.fragments[1].end_use();
      rows.release();
      acc.add(product);
    }
  }
};
