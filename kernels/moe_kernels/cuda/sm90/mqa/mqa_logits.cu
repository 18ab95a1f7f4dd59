// The indexer's logits: out[i, j] = scale[j] * sum over heads of weights[i, h] * relu(q[i, h] . key[j]).
//
// A WGMMA takes one page of 64 keys times 128 heads, of two or four queries. One warp loads, the math warps store
// each query's range, and the other three warps fill what lies outside it, so every element is stored once.
#include "sm90/mqa/schedule.cuh"

// The ids of 32 pages from `first`, one a lane. A wrong one lies outside the tensor maps, and so reads as zeros.
DEVICE int look_up(const MqaParams& p, int sequence, int first, int end) {
  return PAGED && first + lane_index() < end ? *p.block_table.at(0, sequence, first + lane_index()) : 0;
}

// A load that misses L2 queues behind every page in flight, so the CTAs fetch the table before they ask for any.
DEVICE void prefetch_table(const MqaParams& p) {
  const u32 pieces = (p.keys / kPageKeys + 15) / 16, index = lane_index() * gridDim.x + blockIdx.x;
  const u32 piece = index / p.sequences;
  if (piece < pieces) prefetch(p.block_table.at(0, index - piece * p.sequences, piece * 16));
}

DEVICE void load_pages(const MqaParams& p, Pipeline& stage, int sequence, int first, int end, int next_ids) {
  const u64 policy = cache_policy(PAGED && p.queries <= kTileQueries);
  int ids = 0;
#pragma unroll 1
  for (int page = first; page < end; ++page, stage.advance()) {
    if (PAGED && (page - first) % 32 == 0) ids = next_ids, next_ids = look_up(p, sequence, page + 32, end);
    const int id = PAGED ? __shfl_sync(kAllLanes, ids, (page - first) % 32) : 0, key = PAGED ? 0 : page * kPageKeys;
    stage.await_empty();
    if (elect_one()) {
      tma_load(address_in(shared().keys, stage.index), p.key_map, {0, key, id}, stage.full(), policy);
      tma_load(address_in(shared().key_scales, stage.index), p.scale_map, {key, id, 0}, stage.full(), policy);
      stage.full().arrive_expect_tx(sizeof(shared().keys[0]) + sizeof(shared().key_scales[0]));
    }
  }
}

DEVICE void load_queries(const MqaParams& p, const TileQueue& queue, Item item) {
  if (elect_one()) {
    queue.full().arrive_expect_tx(kQuerySets * min(p.queries, kWgmmaQueries) * HEADS * 128);
#pragma unroll 1
    for (int set = 0; set < kQuerySets; ++set) {
      const Box box{0, (item.query + set * kWgmmaQueries) * HEADS, item.sequence};
      tma_load(address_of(shared().q[queue.index][set]), p.q_map, box, queue.full(), cache_policy(false));
    }
  }
#pragma unroll 1
  for (int i = lane_index(); i < min(kTileQueries, p.queries - item.query) * HEADS; i += 32)
    cp_async_float_if(true, address_in(shared().weights, queue.index) + i * 4,
                  p.weights.at(item.sequence, item.query + i / HEADS, i % HEADS));
  queue.full().arrive_after_cp_async();
}

DEVICE void load(const MqaParams& p) {
  Pipeline stage;
  TileQueue queue;
  int index = shared().share.item, skipped = shared().share.page;
  for (u32 left = shared().share.pages; left > 0; ++index, skipped = 0) {
    const Item item(p, index);
    const Range range = range_of(p, item.sequence, item.query + lane_index() % kTileQueries);
    Span span;
    span.cover(range);
    span = {__reduce_min_sync(kAllLanes, span.first), __reduce_max_sync(kAllLanes, span.end)};
    const int first = span.first + skipped, pages = min(u32(span.places() - skipped), left);
    left -= pages;
    if (span.end == 0) continue;
    const int ids = look_up(p, item.sequence, first, first + pages);
    queue.await_empty();
    Tile& tile = queue.front();
    if (lane_index() < kTileQueries) tile.ranges[lane_index()] = range;
    if (lane_index() == 0) tile.pages = pages, tile.first_page = first, tile.row = item.sequence * p.queries + item.query;
    __syncwarp();
    load_queries(p, queue, item);
    queue.advance();
    load_pages(p, stage, item.sequence, first, first + pages, ids);
  }
  queue.await_empty();
  if (lane_index() == 0) queue.front().pages = 0, queue.full().arrive();
  queue.full().arrive_after_cp_async();
  cp_async_wait_all();
}

// Predicated, since a branch would cost the main loop more than the store does. A u16 is a BF16.
DEVICE void store_if(bool wanted, float* at, float value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(u32(wanted)), "l"(at), "f"(value));
}
DEVICE void store_if(bool wanted, u16* at, float value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2;}"
               ::"r"(u32(wanted)), "l"(at), "h"(u16(pack_bf16(value, 0.f))));
}

template <class Logit> DEVICE void fill_columns(Logit* at, int count) {
  constexpr int kInVector = 16 / sizeof(Logit);
  const float minus_infinity = __uint_as_float(0xff800000u);
  const u32 word = sizeof(Logit) == 2 ? 0xff80ff80u : 0xff800000u;
  const int head = min(int(-reinterpret_cast<u64>(at) % 16 / sizeof(Logit)), count), vectors = (count - head) / kInVector;
  const int tail = head + vectors * kInVector + lane_index();
  store_if(lane_index() < head, at + lane_index(), minus_infinity);
  store_if(tail < count, at + tail, minus_infinity);
#pragma unroll 4
  for (int i = lane_index(); i < vectors; i += 32) reinterpret_cast<uint4*>(at + head)[i] = {word, word, word, word};
}

// Rows are cut into pieces, so that a few long ones still occupy every SM.
DEVICE void fill(const MqaParams& p, u32 warp, int warps) {
  constexpr int kPiece = 8192;
  const u32 pieces = (u32(p.columns) + kPiece - 1) / kPiece, rows = p.sequences * p.queries;
  for (u32 index = blockIdx.x + warp * gridDim.x; index < rows * pieces; index += gridDim.x * warps) {
    const int row = index % rows, first = index / rows * kPiece, end = first + min(kPiece, p.columns - first);
    Range range = range_of(p, row / p.queries, row % p.queries);
    if (p.relative) range = {0, range.end - range.start};
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const int from = side ? max(first, range.end) : first, to = side ? end : min(end, range.start);
      if (from >= to) continue;
      if (p.bf16) fill_columns(reinterpret_cast<u16*>(p.out.at(0, row, from)), to - from);
      else fill_columns(reinterpret_cast<float*>(p.out.at(0, row, from)), to - from);
    }
  }
}

// The sum over a quad's lanes of values[lane % 4], in three exchanges.
DEVICE float sum_and_deal(const float* values) {
  auto exchange = [](float low, float high, int bit) {
    const bool odd = lane_index() & bit;
    return (odd ? high : low) + __shfl_xor_sync(kAllLanes, odd ? low : high, bit);
  };
  return exchange(exchange(values[0], values[1], 1), exchange(values[2], values[3], 1), 2);
}

// Twice relu(x), exactly. Unlike a maximum it keeps a NaN.
DEVICE float doubled_relu(float x) { return __fadd_rn(x, fabsf(x)); }

template <class Logit> DEVICE void multiply(const MqaParams& p, u32 warp) {
  constexpr int kStores = kWgmmaQueries / 2, kStep = PAGED ? kGroups : 1;
  const int group = warp / 4, set = PAGED ? 0 : group;
  const int own_key = warp % 4 * 16 + lane_index() / 4 + lane_index() % 2 * 8;  // whose logit this lane stores
  Pipeline stage;
  stage.index = PAGED ? group : 0;
  int page = stage.index;  // the next of this warpgroup, counted from the tile's first
  TileQueue queue;
  for (int pages; (pages = uniform(queue.await_front().pages)); queue.pop(), page -= pages) {
    const Tile& tile = queue.front();
    const MatrixDescriptor queries(shared().q, (queue.index * kQuerySets + set) * 128);
    float weights[32];
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float2 pair = load_float2(address_of(shared().weights[queue.index][set]) + (8 * j + lane_index() % 4 * 2) * 4);
      weights[2 * j] = 0.5f * pair.x, weights[2 * j + 1] = 0.5f * pair.y;
    }
    // The registers hold one target. With 32 heads a lane has a second, which waits in shared memory.
    auto target_of = [&](int store) {
      const int query = set * kWgmmaQueries + 2 * store + lane_index() / 2 % 2, key = tile.first_page * kPageKeys + own_key;
      const Range range = tile.ranges[query];
      const int first = (range.start - key + kPageKeys - 1) >> 6, end = (range.end - key + kPageKeys - 1) >> 6;
      const i64 column = key - (p.relative ? range.start : 0);
      return Target{p.out.at(0, tile.row + query) + column * i64(sizeof(Logit)), first, u32(end - first)};
    };
    Target target = target_of(0);
    asm("" : "+l"(target.at));  // or it is computed anew for each page
    if (kStores == 2) shared().second_targets[threadIdx.x] = target_of(1);
#pragma unroll 1
    for (; page < pages; page += kStep) {
      float partial[64], sums[2 * kWgmmaQueries];
      stage.await_full();
      const float scale = load_float(address_in(shared().key_scales, stage.index) + own_key * 4);
      wgmma_start<DEPTH>(partial, {shared().keys, stage.index * kPageKeys}, queries);
      const Pipeline used = stage;
      stage.skip(kStep);
      wgmma_wait(partial);
      used.release();
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        float& sum = sums[i / (HEADS / 2) * 2 + i / 2 % 2];
        const float weight = weights[i / 4 * 2 + i % 2];
        const float score = doubled_relu(partial[i]);
        sum = i % (HEADS / 2) == (i & 2) ? __fmul_rn(score, weight) : __fmaf_rn(score, weight, sum);
      }
#pragma unroll
      for (int s = 0; s < kStores; ++s) {
        const float logit = sum_and_deal(sums + 4 * s) * scale;
        const Target to = s ? shared().second_targets[threadIdx.x] : target;
        store_if(u32(page - to.first) < to.pages, reinterpret_cast<Logit*>(to.at) + u64(u32(page)) * kPageKeys, logit);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) mqa_logits(const __grid_constant__ MqaParams p) {
  const u32 warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == kMathWarps * 32) prefetch(p.q_map), prefetch(p.key_map), prefetch(p.scale_map);
  if (PAGED && warp == kMathWarps + 3) prefetch_table(p);
  shared().stage_barriers.init(warp, kMathWarps - 2, 1, 4 * kQuerySets);
  shared().tile_barriers.init(warp, kMathWarps + 1, 1 + 32, kMathWarps);
  pdl_wait();
  find_share(p, warp);
  if (warp >= kMathWarps) {
    dealloc_registers<32>();
    if (warp == kMathWarps) load(p);
    else if (p.fill) fill(p, warp - kMathWarps - 1, 3);
  } else {
    alloc_registers<112>();
    if (p.bf16) multiply<u16>(p, warp);
    else multiply<float>(p, warp);
  }
}
