// The MQA logits kernel's arguments, its unit of work and its shared memory.
// Defined by the host: OPERAND, HEADS, DEPTH (a head's size) and PAGED.
#pragma once
#include "sm90/pipeline.cuh"

// Keys that are not paged belong to one sequence.
struct MqaParams {
  TensorMap q_map;              // [sequences, queries x heads, D], in boxes of one WGMMA, or of all if they are fewer
  TensorMap key_map;            // [pages, 64, D] or [1, keys, D], in boxes of one page
  TensorMap scale_map;          // floats, [pages, 64] or [1, keys], in boxes of one page
  View<const float> weights;    // [sequences, queries, heads]
  View<const int> starts, ends;  // [sequences, queries]; `starts` may be null
  View<const int> block_table;  // [sequences, pages]
  View<u8> out;                 // as bytes, [sequences x queries, columns]
  int sequences, queries;
  int keys;      // that a sequence can have
  int columns;
  int staggered;  // `ends` is the last query's, and each before it sees one key fewer
  int relative;   // a row's first logit goes to column 0
  int fill, bf16;
};

constexpr int kPageKeys = 64;
constexpr int kGroups = 4, kMathWarps = 4 * kGroups, kThreads = 32 * kMathWarps + 128;
constexpr int kWgmmaQueries = 128 / HEADS;
// Warpgroups take a paged sequence's pages in turn. Otherwise each has queries of its own and all read every page,
// which divides the traffic from L2 by their number.
constexpr int kQuerySets = PAGED ? 1 : kGroups, kTileQueries = kQuerySets * kWgmmaQueries;
// Eight pages in flight keep memory busy. With more it serves the SMs unevenly, and the last ends later.
constexpr int kQueuedTiles = 2, kStages = 8;

// The keys that one query sees, cut to the tensors.
struct Range { int start, end; };

// Some queries of one sequence and some of their pages.
struct alignas(16) Tile {
  int pages;  // 0: no more work
  int first_page, row;
  Range ranges[kTileQueries];
};

// Where a lane's logit of a tile's first page would go, and the pages on which its query sees its key.
struct alignas(16) Target {
  u8* at;
  int first;
  u32 pages;
};

struct Shared {
  u8 q[kQueuedTiles][kQuerySets][128 * 128];
  u8 keys[kStages][kPageKeys * 128];
  float weights[kQueuedTiles][kQuerySets][128];
  float key_scales[kStages][kPageKeys];
  Target second_targets[32 * kMathWarps];
  Tile tiles[kQueuedTiles];
  RingBarriers<kStages> stage_barriers;
  RingBarriers<kQueuedTiles> tile_barriers;
  u32 warp_sums[kThreads / 32];
  struct { u32 item, page, pages; } share;
};
DEVICE Shared& shared() { return shared_as<Shared>(); }

using Pipeline = Ring<Shared, &Shared::stage_barriers>;
using TileQueue = Queue<Shared>;

DEVICE Range range_of(const MqaParams& p, int sequence, int query) {
  if (query >= p.queries) return {0, 0};
  const int start = PAGED ? 0 : min(max(*p.starts.at(0, sequence, query), 0), p.keys);
  const int end = max(*p.ends.at(0, sequence, query), 0) - (p.staggered ? p.queries - 1 - query : 0);
  const int limit = p.relative ? start + min(p.columns, p.keys - start) : min(p.columns, p.keys);
  return start < min(end, limit) ? Range{start, min(end, limit)} : Range{0, 0};
}
