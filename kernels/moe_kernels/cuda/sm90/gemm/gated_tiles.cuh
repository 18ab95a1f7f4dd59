// The main loop for tall tiles of a gated activation, which follow each other without a pause.
//
// A tile ends in the next one's first block: the activation is computed while the tensor cores work on the first part,
// and quantised while they work on the second. The bits are StoreActivated's.
#pragma once
#include "sm90/gemm/epilogues.cuh"

template <class Epilogue> struct GatedTiles { static constexpr bool kApplies = false; };

template <class Activation> struct GatedTiles<StoreActivated<Activation>> {
  static constexpr bool kApplies = Activation::kHalves == 2 && !kHasTerms && !Operand::kPacked;
  Wide<kHalfWidth, 2> acc;
  float amax[2], weight;  // `weight`: of the row whose scale this lane stores
  // Whether the warp has any of the tile's rows. Both steps are behind a branch on it, or the assembler would move their
  // arithmetic from between the start of the WGMMAs and the wait for them.
  bool live;

  static DEVICE int row_of_scale(u32 warp, u32 lane) { return warp * kSlabRows + lane / 4 + lane % 2 * 8; }

  // Leaves the activation in the second part.
  DEVICE void activate(const GemmParams& p, const Tile& tile, u32 warp) {
    live = uniform(tile.rows) > warp * kSlabRows;
    amax[0] = amax[1] = 0.f;
    if (!live) return;
#pragma unroll
    for (int i = 0; i < kHalfWidth / 2; ++i) {
      acc.sum[1][i] = activated<Activation>(p.gate, acc.sum, 0, i);
      amax[i / 2 % 2] = fmaxf(amax[i / 2 % 2], fabsf(acc.sum[1][i]));
    }
#pragma unroll
    for (float& most : amax) most = max_across_lanes<1, 4>(most);
  }

  template <class Outbox> DEVICE void quantize(const GemmParams& p, const Tile& tile, Outbox& outbox, u32 warp) {
    outbox.push(warp, [&](u8* slab) {
      if (!live) return;
      const u32 lane = fresh_lane_index();
      const BlockScale scales[2] = {BlockScale(amax[0]), BlockScale(amax[1])};
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        u8* to = slab + swizzled(lane / 4, j / 2) + j % 2 * 8 + lane % 4 * 2;
#pragma unroll
        for (int r = 0; r < 2; ++r)
          *reinterpret_cast<u16*>(to + r * 8 * 128) = scales[r].encode(acc.sum[1][4 * j + 2 * r], acc.sum[1][4 * j + 2 * r + 1]);
      }
      if (lane % 4 < 2) store_scale(p, tile, row_of_scale(warp, lane), 0, lane % 2 ? scales[1].scale : scales[0].scale, weight);
    });
  }

  // Starts a part's sums anew. `meanwhile` has the last use of the old ones.
  template <int PART, class Work> DEVICE void restart(const Pipeline& stage, u32 warp, Work meanwhile) {
    float partial[kHalfWidth / 2];
    wgmma_start(partial, stage.x_matrix(warp / 4 * 64), stage.w_matrix(PART * kHalfWidth));
    const auto scales = acc.weights[PART].times(acc.top, acc.bottom, 0);
    meanwhile();
    wgmma_wait(partial);
    if (PART == 1) stage.release();
    acc.clear(PART), scales.add(partial, acc.sum[PART]);
  }

  // `math` is a MathWarp.
  template <class Math> DEVICE void run(const GemmParams& p, Math& math) {
    const u32 warp = math.warp;
    auto finish = [&] { quantize(p, math.queue.front(), math.outbox, warp), math.queue.pop(), __syncwarp(); };
    acc.start(math.queue.front());
    math.stage.fit(false);
    math.stage.await_full(), acc.load_scales(math.stage, warp);
#pragma unroll 1
    for (int middle = p.k_blocks - 1;; middle = p.k_blocks - 2) {
#pragma unroll 1
      for (; middle > 0; --middle) math.add_tall_block(p, acc, [] { return true; });
      bool goes_on;
      math.add_tall_block(p, acc, [&] {
        weight = weight_of(p, math.queue.front(), row_of_scale(warp, fresh_lane_index()));
        TileQueue next = math.queue;
        next.advance();
        return goes_on = p.k_blocks > 1 && uniform(next.await_front().kind) == kFullWidth;
      });
      if (!goes_on) break;
      Pipeline next = math.stage;
      restart<0>(math.stage, warp, [&] { activate(p, math.queue.front(), warp); });
      restart<1>(math.stage, warp, [&] {
        finish();
        next.advance(), next.await_full(), acc.load_scales(next, warp);
      });
      math.stage = next;
    }
    activate(p, math.queue.front(), warp), finish();
  }
};
