// The grouped GEMM's main loops.
#pragma once
#include "sm90/gemm/gated_tiles.cuh"

// UP is grouped_gemm.cu's UP_OFFSET.
template <class Epilogue, int UP> struct MathWarp {
  static constexpr bool kStraddles = UP != 0;
  u32 warp;
  Pipeline stage;
  TileQueue queue;
  typename Epilogue::Outbox outbox;

  DEVICE void run(const GemmParams& p) {
    stage.connect_pair();
    while (const int kind = uniform(queue.await_front().kind)) {
      if (kind == 16) multiply_tile<Swapped<16, kStraddles>>(p);
      else if (kind == 32) multiply_tile<Swapped<32, kStraddles>>(p);
      else if constexpr (!Epilogue::kHasTallTiles) multiply_tile<Swapped<64, kStraddles>>(p);
      else if constexpr (Epilogue::kQuantizesOutput || Operand::kScalesEachRow) {
        if (kind == 64 || UP < 0) multiply_tile<Swapped<64, kStraddles>>(p);
        else if (Epilogue::kQuantizesOutput && !Epilogue::kGateAndUp && kind == kHalfWidth) multiply_half_tile(p);
        else if constexpr (GatedTiles<Epilogue>::kApplies && UP == 0) GatedTiles<Epilogue>{}.run(p, *this);
        else multiply_tile<Wide<128, 2, false, (UP > 0 ? UP : 0)>>(p);
      } else {
        if (kind == 64) multiply_tile<Wide<128, 1, true>>(p);
        else if constexpr (Operand::kPacked) multiply_tile<Wide<128, 2>>(p);  // the expanding warps use the pause
        else if (kind == 128) multiply_tile<Wide<128, 1>>(p);
        else if (kind == 160) multiply_tile<Wide<160, 1>>(p);
        else if (kind == 192) multiply_tile<Wide<192, 1>>(p);
        else multiply_full_tiles(p);
      }
    }
  }

  // A tall tile waits for the next block, and loads its scales, while the tensor cores work. `meanwhile` runs then
  // too, and says whether there is a next block.
  template <class Accumulator, class Work> DEVICE void add_tall_block(const GemmParams& p, Accumulator& acc, Work meanwhile) {
    Pipeline next = stage;
    acc.add_block(p, stage, warp, [&] {
      next.advance();
      if (meanwhile()) next.await_full();
      acc.load_scales(next, warp);  // after the last block, unused
    });
    stage = next;
  }

  // A short one is bound by memory, and would only free its stage later.
  template <class Accumulator> DEVICE void add_short_block(const GemmParams& p, Accumulator& acc) {
    Pipeline next = stage;
    stage.await_full(), acc.load_scales(stage, warp);
    acc.add_block(p, stage, warp, [&] { next.advance(); });
    stage = next;
  }

  template <class Accumulator> DEVICE void multiply_tile(const GemmParams& p) {
    Accumulator acc;
    constexpr bool kGated = Epilogue::kGateAndUp, kWeighted = !Epilogue::kQuantizesOutput;
    acc.load_terms(p, queue.front(), warp, kGated, kWeighted);
    if constexpr (!Accumulator::kSwapped) acc.start(queue.front());
    if constexpr (Accumulator::kTall) {
      stage.fit(!Epilogue::kQuantizesOutput && Accumulator::kWidth <= kNarrowWidth);
      stage.await_full(), acc.load_scales(stage, warp);
    } else {
      stage.fit(!Epilogue::kQuantizesOutput && uniform(queue.front().narrow_stages));
    }
#pragma unroll 1
    for (int left = p.k_blocks; left > 0; --left) {
      if constexpr (Accumulator::kTall) add_tall_block(p, acc, [&] { return left > 1; });
      else add_short_block(p, acc);
    }
    acc.add_terms(p, queue.front(), warp, kGated, kWeighted);
    Epilogue::store(p, Tile(queue.front()), outbox, warp, acc);
    queue.pop();
  }

  // Without a gate, the last tile's second half may lie past the weight's end.
  DEVICE void multiply_half_tile(const GemmParams& p) {
    if constexpr (Epilogue::kQuantizesOutput && !Epilogue::kGateAndUp) multiply_tile<Wide<128, 1>>(p);
  }

  // Multiplies tall BF16 tiles of the full width for as long as they come, with no pause between them. One part's sums
  // leave while the tensor cores work on the second part: the first's in a tile's last block, and the second's in the
  // next tile's first.
  DEVICE void multiply_full_tiles(const GemmParams& p) {
    Wide<kHalfWidth, 2> acc;
    TileQueue held = queue;  // with terms, a tile stays in the queue until its sums have left
    auto take = [&] { kHasTerms ? queue.advance() : queue.pop(); };
    auto load_terms = [&](int part) { acc.load_part_terms(p, held.front(), warp, false, true, part); };
    auto push = [&](int part) {
      if (!kLoadsTermsEarly) load_terms(part);
      Epilogue::push(outbox, warp, acc.sum[part], acc.terms[part]);
      if (kLoadsTermsEarly && part == 0) load_terms(1);
      if (kHasTerms && part == 1) held.pop(), __syncwarp();
    };
    acc.start(queue.front()), take();
    stage.fit(false);
    stage.await_full(), acc.load_scales(stage, warp);
#pragma unroll 1
    for (int middle = p.k_blocks - 1;; middle = p.k_blocks - 2) {
      if (kLoadsTermsEarly) load_terms(0);
#pragma unroll 1
      for (; middle > 0; --middle) add_tall_block(p, acc, [] { return true; });
      bool goes_on;
      add_tall_block(p, acc, [&] {
        push(0);
        goes_on = p.k_blocks > 1 && uniform(queue.await_front().kind) == kFullWidth;
        if (goes_on) take();
        return goes_on;
      });
      if (!goes_on) break;
      acc.clear(0);
      add_tall_block(p, acc, [&] { return push(1), acc.clear(1), true; });
    }
    push(1);
  }
};
