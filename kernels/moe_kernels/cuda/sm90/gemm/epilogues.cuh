// What becomes of a finished tile. An epilogue also says which weight rows make up the tile's halves.
//
// kGateAndUp: the halves are gate rows and the matching up rows, so two weight rows make one output column.
// kQuantizesOutput: a tile has to yield a whole scale group of each row, so all tiles have the full width.
// kHasTallTiles: a tile may have more than kShortRows.
#pragma once
#include "common/saved.cuh"
#include "sm90/gemm/accumulators.cuh"

// The halves of a tile follow each other in one weight.
struct AdjacentHalves {
  static constexpr bool kGateAndUp = false;
  static DEVICE int weight_map(const Tile& tile, int) { return index_of_width(tile.width); }
  static DEVICE int weight_row(const Tile& tile, u32 half) { return tile.column + half * tile.width / 2; }
  static DEVICE const float* weight_scale(const GemmParams& p, const Tile& tile, int index) {
    return p.w_scales[0].at(tile.expert, min(tile.column / Operand::kScaleGroupN + index, (p.columns - 1) / Operand::kScaleGroupN));
  }
};

// The halves are 128 gate rows and the matching up rows.
struct GateAndUpHalves {
  static constexpr bool kGateAndUp = true;
  static DEVICE int weight_map(const Tile&, int half) { return half; }
  static DEVICE int weight_row(const Tile& tile, int) { return tile.column; }
  // Gate's scale, up's, and the one after it.
  static DEVICE const float* weight_scale(const GemmParams& p, const Tile& tile, int index) {
    const int last = (p.columns - 1 + (index > 0 ? p.up_offset : 0)) / Operand::kScaleGroupN;
    return p.w_scales[index > 0].at(tile.expert, min(tile.column / Operand::kScaleGroupN + (index == 2), last));
  }
};

template <int HALVES> struct HalvesOf : GateAndUpHalves {};
template <> struct HalvesOf<1> : AdjacentHalves {};

// Adjacent output columns in BF16.
struct StoreBf16 : AdjacentHalves {
  static constexpr bool kQuantizesOutput = false, kHasTallTiles = true;
  static constexpr int kPushedColumns = 128;  // those of two strips
  using Outbox = Strips<2>;

  static DEVICE Span span_of(const GemmParams& p, const Tile& tile) {
    const int strips = Operand::kScalesEachRow ? 0 : tile.kind == kFullWidth ? 4 : tile.kind < kShortRows ? 0 : 2;
    return {strips, 2 * tile.column, end_byte(p, tile), tile.kind == kShortRows && tile.width == kFullWidth};
  }
  static DEVICE int end_byte(const GemmParams& p, const Tile& tile) { return 2 * min(p.columns, tile.column + tile.width); }

  // The first kPushedColumns of a warp's sums.
  static DEVICE void push(Outbox& outbox, u32 warp, const float* sum) {
#pragma unroll
    for (int i = 0; i < 2; ++i) outbox.push(warp, [&](u8* slab) { stage_bf16<64>(slab, sum + 32 * i); });
  }

  // The same for sums that still lack their terms. It adds few at a time, since the tensor cores hold most registers.
  static DEVICE void push(Outbox& outbox, u32 warp, float* sum, const LaneTerms<kPushedColumns>& terms) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto add_terms = [&](int column) { terms.add<16>(sum + 32 * i + column / 2, 64 * i + column); };
      outbox.push(warp, [&](u8* slab) { stage_bf16<64>(slab, sum + 32 * i, add_terms); });
    }
  }

  static DEVICE void store(const GemmParams& p, const Tile& tile, Outbox& outbox, u32 warp, const Wide<kHalfWidth, 2>& acc) {
    if constexpr (Operand::kScalesEachRow) {  // those scales are in the second strip
      const Window to = window_of(p, tile, acc.first_row(warp), end_byte(p, tile));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        stage_bf16<64>(outbox.slab(warp), acc.sum[i / 2] + i % 2 * 32);
        copy_slab<4>(to, outbox.slab(warp), 2 * tile.column + 128 * i, 128);
      }
    } else {
      push(outbox, warp, acc.sum[0]), push(outbox, warp, acc.sum[1]);
    }
  }

  // A third strip would have to wait for the first to leave, so the warp stores any further columns itself.
  template <int N, bool S> static DEVICE void store(const GemmParams& p, const Tile& tile, Outbox& outbox, u32 warp, Wide<N, 1, S>& acc) {
    if constexpr (N > kPushedColumns) {
      const Window to = window_of(p, tile, acc.first_row(warp), end_byte(p, tile));
      outbox.await_empty();
      stage_bf16<N - kPushedColumns>(outbox.slab(warp), acc.sum[0] + kPushedColumns / 2);
      copy_slab<4>(to, outbox.slab(warp), 2 * (tile.column + kPushedColumns), 2 * (N - kPushedColumns));
    }
    push(outbox, warp, acc.sum[0]);
  }

  template <int ROWS, bool S>
  static DEVICE void store(const GemmParams& p, const Tile& tile, Outbox&, u32 warp, const Swapped<ROWS, S>& acc) {
    store_bf16(p, tile, warp, acc);
  }
};

// A tile yields whole 1x128 blocks of the activation, and so can quantise them. The row's weight folds into the new scale.
template <class Activation> struct StoreActivated : HalvesOf<Activation::kHalves> {
  static constexpr bool kQuantizesOutput = true;
  static constexpr int kBlocks = kBlocksOf<Activation>;
  static constexpr bool kHasTallTiles = kBlocks == 1 || !Operand::kScalesEachRow;  // those scales are in the second strip
  using Outbox = Strips<kBlocks>;

  static DEVICE Span span_of(const GemmParams& p, const Tile& tile) {
    return {tile.kind == kFullWidth ? kBlocks : kBlocks == 2 && tile.kind == kHalfWidth, tile.column, p.columns, false};
  }

  template <int PARTS, int OFFSET>
  static DEVICE void store(const GemmParams& p, const Tile& tile, Outbox& outbox, u32 warp, const Wide<kHalfWidth, PARTS, false, OFFSET>& acc) {
    const int quad = lane_index() / 4, in_quad = lane_index() % 4, row = warp * kSlabRows + quad;
    const float weight[2] = {weight_of(p, tile, row), weight_of(p, tile, row + 8)};
#pragma unroll
    for (int block = 0; block < PARTS / Activation::kHalves; ++block) {
      float h[64], amax[2] = {};
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        h[i] = activated<Activation>(p.gate, acc.sum, block, i);
        amax[i / 2 % 2] = fmaxf(amax[i / 2 % 2], fabsf(h[i]));
      }
      outbox.push(warp, [&](u8* slab) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const BlockScale scale(max_across_lanes<1, 4>(amax[r]));
#pragma unroll
          for (int j = 0; j < 16; ++j) {
            u8* to = slab + swizzled(quad + 8 * r, j / 2) + j % 2 * 8 + in_quad * 2;
            *reinterpret_cast<u16*>(to) = scale.encode(h[4 * j + 2 * r], h[4 * j + 2 * r + 1]);
          }
          if (in_quad == 0) store_scale(p, tile, row + 8 * r, block, scale.scale, weight[r]);
        }
      });
    }
  }

  // The amaxes go in the second strip. Where Outbox uses it, it has to be free before, and left by all warps after.
  static DEVICE Amaxes& borrow_amaxes(Outbox outbox) {
    static_assert(sizeof(Amaxes) <= kMathWarps / 2 * kSlabBytes, "Pipeline::row_scale follows");
    if (kBlocks == 2) outbox.await_empty(), outbox.advance(), outbox.await_empty();
    return *reinterpret_cast<Amaxes*>(shared().strips[1]);
  }

  template <int ROWS, bool S>
  static DEVICE void store(const GemmParams& p, const Tile& tile, Outbox& outbox, u32 warp, const Swapped<ROWS, S>& acc) {
    store_activated<Activation>(p, p.gate, tile, warp, acc, weight_of(p, tile, threadIdx.x), borrow_amaxes(outbox));
    if (kBlocks == 2) named_barrier_sync<kMathWarps * 32>();
  }
};

// StoreActivated, which also saves the activation's inputs for the backward pass: gate and up each in whole 1x128
// blocks, in the order of saved_place.
template <class Activation> struct SaveAndStoreActivated : StoreActivated<Activation> {
  using Base = StoreActivated<Activation>;
  using Outbox = typename Base::Outbox;
  static DEVICE int block_of(const GemmParams& p, const Tile& tile, int half) {
    return half * (Base::kGateAndUp ? full_width_tiles<true>(p) : 1) + tile.column / kScaleGroup;
  }
  static DEVICE int rows_of(const GemmParams& p, const Tile& tile, int half) {
    return Base::kGateAndUp || has_block(p, tile, half) ? tile.rows : 0;
  }

  template <int PARTS, int OFFSET>
  static DEVICE void store(const GemmParams& p, const Tile& tile, Outbox& outbox, u32 warp, Wide<kHalfWidth, PARTS, false, OFFSET>& acc) {
    const u32 lane = fresh_lane_index();
#pragma unroll
    for (int part = 0; part < 2 * PARTS; ++part) {
      const int r = part / PARTS, half = part % PARTS, row = warp * kSlabRows + lane / 4 + 8 * r, block = block_of(p, tile, half);
      const bool live = row < rows_of(p, tile, half);
      float* v = acc.sum[half] + 2 * r;
      float amax = 0.f;
#pragma unroll
      for (int j = 0; j < 16; ++j) amax = fmaxf(amax, fmaxf(fabsf(v[4 * j]), fabsf(v[4 * j + 1])));
      const BlockScale scale(saved_amax<Activation>(max_across_lanes<1, 4>(amax)));
      if (Activation::kClamps && __any_sync(kAllLanes, amax > p.gate.limit)) {
#pragma unroll
        for (int j = 0; j < 32; ++j) mark_clamped<Activation>(p.gate, half, v[j / 2 * 4 + j % 2]);
      }
      auto word = [&](int j) { return scale.encode(v[4 * j], v[4 * j + 1]) | u32(scale.encode(v[4 * j + 4], v[4 * j + 5])) << 16; };
      u8* to = p.saved.at(tile.group, tile.row + row) + block * kScaleGroup + lane % 4 * 16;
#pragma unroll
      for (int j = 0; j < 16; j += 8) {
        const uint4 bits = {word(j), word(j + 2), word(j + 4), word(j + 6)};
        if (live) __stcs(reinterpret_cast<uint4*>(to + 8 * j), bits);
      }
      if (live && lane % 4 == 0) *p.saved_scales.at(tile.group, tile.row + row, block) = scale.scale;
    }
    Base::store(p, tile, outbox, warp, acc);
  }

  template <int ROWS, bool S>
  static DEVICE void store(const GemmParams& p, const Tile& tile, Outbox& outbox, u32 warp, const Swapped<ROWS, S>& acc) {
    Amaxes& amaxes = Base::borrow_amaxes(outbox);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int block = block_of(p, tile, half), rows = rows_of(p, tile, half);
      find_scales(acc, warp, acc.sum[half], amaxes, [&](int row, float amax) {
        const BlockScale scale(saved_amax<Activation>(amax));
        if (row < rows) *p.saved_scales.at(tile.group, tile.row + row, block) = scale.scale;
        return scale;
      });
      u8* corner = p.saved.at(tile.group, tile.row) + block * kScaleGroup;
#pragma unroll
      for (int i = 0; i < ROWS / 2; ++i) {
        const int row = acc.row_of(i);
        const u8 value = pack_fp8(to_save<Activation>(p.gate, half, acc.sum[half][i], amaxes.inverses[row]), 0.f);
        if (row < rows) corner[row * p.saved.row_stride + saved_place(acc.column_of(i, warp))] = value;
      }
    }
    Base::store(p, tile, outbox, warp, acc);
  }
};
