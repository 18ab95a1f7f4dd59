// For fused_mlp.cu: 4-bit weights stream through a ring of their own, and each math warp converts the rows that it
// multiplies in its registers. So nearly the whole ring is in flight, and no warp waits for another's conversion.
#pragma once
#include "sm90/four_bit/packed_rows.cuh"
#include "sm90/mlp/params.cuh"

struct PackedRing : Ring<Shared, &Shared::packed_barriers> {
  u32 box = 0;

  DEVICE void advance(int next_block, int k_blocks) {
    Ring::advance();
    if (next_block >= k_blocks || starts_box(next_block)) box = (box + 1) % kPackedStages;
  }

  DEVICE u32 values(int row) const { return address_in(shared().packed, index) + row * Operand::kRowBytes; }
  DEVICE u32 scales(int row, int block = 0) const {
    return address_in(shared().packed, box) + Tile::width * Operand::kRowBytes + row * kScaleBox + block * Operand::kScaleBytes % kScaleBox;
  }
  DEVICE u32 zeros(int row, int block = 0) const { return scales(Tile::width) + row * kLeastBox + block * Operand::kZeroBytes % kLeastBox; }
  DEVICE u32 block_scale(int block, int half) const { return address_in(shared().block_scales, index) + block % 2 * 8 + half * 4; }
  DEVICE Mbarrier scaled() const { return mbarrier(shared().scaled, index); }
};

// The whole warp calls this. `second_row` is the first of the second half.
DEVICE void load_packed_tile(PackedRing& ring, const MlpGemm& g, int expert, int first_row, int second_row, u64 policy) {
#pragma unroll 1
  for (int block = 0; block < g.k_blocks; block += 2, ring.advance(block, g.k_blocks)) {
    ring.await_empty();
    if (elect_one()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = half ? second_row : first_row;
        if (starts_box(block)) load_box(ring, half * kHalfWidth, g.group_maps[half], block, row, expert);
        tma_load(ring.values(half * kHalfWidth), g.w_map[half], {block * Operand::kBlockK / 2, row, expert}, ring.full(), policy);
      }
      ring.full().arrive_expect_tx(starts_box(block) ? kPackedStageBytes : Tile::width * Operand::kRowBytes);
    }
    __syncwarp();
  }
}

// One warp for each half runs this.
template <class Format> DEVICE void find_block_scales(const MlpParams& p, int half) {
  PackedRing ring;
  for (TileQueue queue; uniform(queue.await_front().gemm) >= 0; queue.pop()) {
    const int k_blocks = p.gemms[uniform(queue.front().gemm)].k_blocks;
#pragma unroll 1
    for (int first = 0; first < k_blocks; first += 2, ring.advance(first, k_blocks)) find_stage_scales<Format>(ring, first, half);
  }
}

// A math warp's way through the ring.
template <class Format> struct StreamedWeights {
  // Waiting for each half's product on its own gains with MXFP4's tables, and loses with INT4's.
  static constexpr bool kAlternates = RowTables<Format, Shared>::kInMemory;
  PackedRing ring;

  DEVICE StreamedWeights() { RowTables<Format, Shared>::template set_up<32 * kMathWarps>(); }

  DEVICE void await_stage() const { (Format::kBlockScales ? ring.scaled() : ring.full()).wait(ring.parity); }
  DEVICE void leave_block(int block, int k_blocks) {
    if (block % 2 || block + 1 == k_blocks) __syncwarp(), ring.release(), ring.advance(block + 1, k_blocks), __syncwarp();
  }

  template <class Accumulator> DEVICE void multiply(const MlpGemm&, int k_blocks, Accumulator& acc, Pipeline& rows, u32 warp) {
    if constexpr (kAlternates) multiply_in_turns(k_blocks, acc, rows, LanePlaces(warp));
    else multiply_together(k_blocks, acc, rows, LanePlaces(warp));
  }

  // Converts each half while the tensor cores work on the one before.
  template <class Accumulator> DEVICE void multiply_in_turns(int k_blocks, Accumulator& acc, Pipeline& rows, const LanePlaces& own) {
    PackedRows<Format, Shared> halves[2] = {};
    Fragments fragments[2];
    float2 x[Accumulator::kValues / 4];
    auto add_half = [&](int half, auto meanwhile) {
      const float scales[2] = {halves[half].scales[0], halves[half].scales[1]};
      float partial[Accumulator::kValues];
      wgmma_start(partial, fragments[half], rows.x_matrix(0));
      meanwhile();
      wgmma_wait(partial), fragments[half].end_use();
      if (half) rows.release();
      acc.add(half, partial, x, scales);
    };
    auto begin_block = [&](int block) {
      halves[0].read(ring, block, 0, own), halves[1].read(ring, block, 1, own);
      halves[0].convert(fragments[0]);
      leave_block(block, k_blocks);
    };
    await_stage(), begin_block(0);
#pragma unroll 1
    for (int next = 1; next <= k_blocks; ++next, rows.advance()) {
      rows.await_full();
      acc.load_row_scales(x, rows);
      add_half(0, [&] {
        halves[1].convert(fragments[1]);
        if (next % 2 == 0 && next < k_blocks) await_stage();
      });
      add_half(1, [&] { if (next < k_blocks) begin_block(next); });
    }
  }

  // Waits once for both halves of a block.
  template <class Accumulator> DEVICE void multiply_together(int k_blocks, Accumulator& acc, Pipeline& rows, const LanePlaces& own) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, rows.advance()) {
      PackedRows<Format, Shared> halves[2];
      Fragments fragments[2];
      float partial[2][Accumulator::kValues];
      float2 x[Accumulator::kValues / 4];
      if (block % 2 == 0) await_stage();
      halves[0].read(ring, block, 0, own), halves[1].read(ring, block, 1, own);
      rows.await_full();
      acc.load_row_scales(x, rows);
#pragma unroll
      for (int half = 0; half < 2; ++half) halves[half].convert(fragments[half]), wgmma_start(partial[half], fragments[half], rows.x_matrix(0));
      leave_block(block, k_blocks);
#pragma unroll
      for (int half = 0; half < 2; ++half) wgmma_wait(partial[half]), fragments[half].end_use();
      rows.release();
#pragma unroll
      for (int half = 0; half < 2; ++half) acc.add(half, partial[half], x, halves[half].scales);
    }
  }
};
