// The warp that takes the grouped GEMM's results from shared memory to the output. The fence before a copy and the copy's
// start take longer than rounding the results does, and a math warp would spend that time with the tensor cores idle.
#pragma once
#include "sm90/gemm/relay.cuh"

// One lane runs this. Nothing past a tile's rows may be written, so the last box overlaps the one before.
template <class Outbox> DEVICE void send_tile(const GemmParams& p, Outbox strip, const Span& span, const Window& to) {
  auto send = [&](int i) {
    const Mbarrier empty = strip.empty();
    const u32 from = address_of(strip.slab(0));
    const int byte = span.byte_of(i);
    strip.await_full();
    fence_async_proxy();  // the barrier has put the math warps' writes before this
#pragma unroll 1
    for (int next = 0; next < to.rows; next += kSlabRows) {
      const int row = min(next, to.rows - kSlabRows);
      tma_store(p.out_map, {byte, to.row + row, to.group}, from + row * 128);
      if (span.folded) tma_store(p.out_map, {byte + 256, to.row + row, to.group}, from + (kShortRows + row) * 128);
    }
    tma_store_commit();
    strip.advance();
    return empty;
  };
#pragma unroll 1
  for (int i = 0; i < span.strips; i += 2) {  // in twos, so that the second's copies queue behind the first's
    Mbarrier empty = send(i);
    if (i + 1 < span.strips) {
      const Mbarrier second = send(i + 1);
      tma_store_wait<1>(), empty.arrive(), empty = second;
    }
    tma_store_wait<0>(), empty.arrive();
  }
}

template <class Outbox> DEVICE void copy_tile(Outbox strip, const Span& span, const Window& to) {
#pragma unroll 1
  for (int i = 0; i < span.strips; ++i, strip.advance()) {
    strip.await_full();
#pragma unroll 1
    for (int slab = 0; slab < kMathWarps; ++slab) {
      const int half = span.folded ? slab / 4 : 0, row = (slab - 4 * half) * kSlabRows;
      const Window part{to.bytes, to.aligned, to.group, to.row + row, to.rows - row, to.end_byte};
      if (part.rows > 0) copy_slab<4>(part, strip.slab(slab), span.byte_of(i) + 256 * half, 128);
    }
    strip.release();
  }
}

template <class Epilogue> DEVICE void store_results(const GemmParams& p) {
  if (p.out_aligned && elect_one()) prefetch(p.out_map);
  typename Epilogue::Outbox strip;
  for (TileQueue queue; queue.await_front().kind; queue.pop()) {
    const Tile& tile = queue.front();
    if constexpr (kHasTerms) prefetch_terms(p, tile, Epilogue::kGateAndUp, address_of(&shared().unused));
    const Span span = Epilogue::span_of(p, tile);
    const Window to = window_of(p, tile, 0, span.end_byte);
    if (!to.takes_tma()) copy_tile(strip, span, to);
    else if (elect_one()) send_tile(p, strip, span, to);
    if (leads<Epilogue>(p)) await_bulk_stores();
    for (int i = 0; i < span.strips; ++i) strip.advance();
  }
  if (kHasTerms) cp_async_wait_all();
}
