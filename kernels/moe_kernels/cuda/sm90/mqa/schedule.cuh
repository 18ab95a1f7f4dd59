// Gives every CTA the same number of pages, however the lengths differ, without a launch of its own.
//
// An item is one tile's queries with all the pages that any of them sees. The items' pages form one line, and a
// CTA takes one segment of it.
#pragma once
#include "sm90/mqa/params.cuh"

struct Item {
  int sequence, query;  // the first
  DEVICE Item(const MqaParams& p, int index) {
    const u32 in_sequence = (p.queries + kTileQueries - 1u) / kTileQueries;
    sequence = !PAGED ? 0 : in_sequence == 1 ? index : index / in_sequence;
    query = (index - sequence * in_sequence) * kTileQueries;
  }
};

// The pages that cover some ranges.
struct Span {
  int first = 1 << 30, end = 0;
  DEVICE void cover(Range range) {
    if (range.end > 0) first = min(first, range.start / kPageKeys), end = max(end, (range.end - 1) / kPageKeys + 1);
  }
  // An item without pages takes one place in the line, so that skipping many is shared too.
  DEVICE int places() const { return max(end - first, 1); }
};

DEVICE int places_of(const MqaParams& p, int index) {
  const Item item(p, index);
  Span span;
#pragma unroll
  for (int i = 0; i < kTileQueries; ++i) span.cover(range_of(p, item.sequence, item.query + i));
  return span.places();
}

// Fills in shared().share. Every thread takes part. The line is shorter than the output's bytes over 128, so 32 bits do.
DEVICE void find_share(const MqaParams& p, u32 warp) {
  const u32 items = p.sequences * ceil_div(p.queries, kTileQueries), each = (items + kThreads - 1) / kThreads;
  const u32 first = threadIdx.x * each, end = min(first + each, items);
  u32 own = 0;
#pragma unroll 1
  for (u32 item = first; item < end; ++item) own += places_of(p, item);
  u32 before = scan_lanes(own, ~0u) - own;
  if (lane_index() == 31) shared().warp_sums[warp] = before + own;
  if (threadIdx.x == 0) shared().share.pages = 0;
  __syncthreads();
  const u32 of_warp = lane_index() < kThreads / 32 ? shared().warp_sums[lane_index()] : 0;
  const u32 total = __reduce_add_sync(kAllLanes, of_warp), least = total / gridDim.x, extra = total - least * gridDim.x;
  before += __reduce_add_sync(kAllLanes, lane_index() < warp ? of_warp : 0);
  u32 into = least * blockIdx.x + min(blockIdx.x, extra) - before;
  if (into < own) {
    u32 item = first;
#pragma unroll 1
    for (u32 places; item + 1 < end && into >= (places = places_of(p, item)); ++item) into -= places;
    shared().share = {item, into, least + (blockIdx.x < extra)};
  }
  __syncthreads();
}
