// Dispatch and combine by stores into other GPUs' memory. Only `peer_barrier` waits, and it takes one CTA.
#include "comm/buffer_layout.cuh"
#include "comm/piece_sum.cuh"
#include "comm/quantized_piece.cuh"
#include "permute/token_sum.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32;

struct SendParams {
  BufferLayout buffers;
  View<const u8> x;  // strides in bytes
  const int* addresses;
  const float* weights;
  int* reply_rows;  // for each token, the rows of this rank's replies that will make it up
  int tokens, experts_per_rank, listing_ctas, pieces;
  Type x_type;

  DEVICE int rank_of(int address) const { return address < 0 ? -1 : int(small_quotient(address, experts_per_rank)); }
  DEVICE int address(int token, int slot) const {
    return token < tokens && slot < buffers.slots ? addresses[i64(token) * buffers.slots + slot] : -1;
  }
};

// A warp tells each rank which of 32 tokens come to it, and counts them and their slots.
DEVICE void list_tokens(const SendParams& p, int word) {
  constexpr int kBatch = 8;
  __shared__ int all_rows[kWarps][kMostRanks];
  const BufferLayout& buffers = p.buffers;
  const int lane = lane_index(), token = word * 32 + lane;
  const bool broken = *buffers.missing;
  int* rows = all_rows[word % kWarps];
  rows[lane] = 0;
  __syncwarp();
  u32 destinations = 0, mask = 0;
#pragma unroll 1
  for (int first = 0; first < buffers.slots; first += kBatch) {
    int addresses[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) addresses[i] = p.address(token, first + i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (const int to = p.rank_of(addresses[i]); to >= 0) destinations |= 1u << to, atomicAdd(rows + to, 1);
  }
  __syncwarp();
#pragma unroll 1
  for (int rank = 0; rank < buffers.ranks; ++rank)
    if (const u32 tokens = __ballot_sync(kAllLanes, destinations >> rank & 1); lane == rank) mask = tokens;
  if (lane < buffers.ranks && !broken) {
    buffers.in<u32>(lane, buffers.masks)[buffers.rank * buffers.mask_words() + word] = mask;
    atomicAdd(buffers.state->sent_tokens + lane, __popc(mask)), atomicAdd(buffers.state->sent_rows + lane, rows[lane]);
  }
  const int each = buffers.replies_a_token();
#pragma unroll 1
  for (int reply = 0; reply < each && token < p.tokens; ++reply) {
    const bool comes = buffers.by_slot ? p.address(token, reply) >= 0 : destinations >> reply & 1;
    p.reply_rows[token * each + reply] = comes ? token * each + reply : -1;
  }
}

// A warp stores a piece of a token on each rank that has one of its slots.
DEVICE void send_piece(const SendParams& p, int token, int piece) {
  const BufferLayout& buffers = p.buffers;
  const int lane = lane_index(), own = p.address(token, lane);
  const bool broken = *buffers.missing;
  const float* weights = p.weights + i64(token) * buffers.slots;
  const float own_weight = lane < buffers.slots ? weights[lane] : 0.f;
  const QuantizedPiece values(p.x, p.x_type, token, piece, buffers.columns);
  u32 destinations = own < 0 ? 0 : 1u << p.rank_of(own);
  for (int slot = lane + 32; slot < buffers.slots; slot += 32)
    if (const int to = p.rank_of(p.address(token, slot)); to >= 0) destinations |= 1u << to;
  const i64 place = i64(buffers.rank) * buffers.capacity + token;
  for (destinations = __reduce_or_sync(kAllLanes, broken ? 0 : destinations); destinations; destinations &= destinations - 1) {
    const int to = __ffs(destinations) - 1;
    values.write(buffers.in<u8>(to, buffers.values) + place * (ceil_div(buffers.columns, 16) * 16),
                 buffers.in<float>(to, buffers.scales) + place * ceil_div(buffers.columns, kScaleGroup));
    for (int slot = lane; slot < buffers.slots && piece == 0; slot += 32) {
      const int index = (slot < 32 ? own : p.address(token, slot)) - to * p.experts_per_rank;
      buffers.in<short>(to, buffers.indices)[place * buffers.slots + slot] = index >= 0 && index < p.experts_per_rank ? index : -1;
      buffers.in<float>(to, buffers.weights)[place * buffers.slots + slot] = slot < 32 ? own_weight : weights[slot];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) send_rows(const __grid_constant__ SendParams p) {
  const int warp = blockIdx.x * kWarps + uniform(threadIdx.x / 32), unit = warp - p.listing_ctas * kWarps;
  if (blockIdx.x == 0) p.buffers.prefetch_state();
  const int column = unit % p.pieces * kPieceColumns + lane_index() * 32;
  if (p.tokens <= kThreads && unit >= 0 && unit / p.pieces < p.tokens && column < p.buffers.columns)  // a decode step's tokens
    prefetch(p.x.at(0, unit / p.pieces, column));
  pdl_wait();
  if (blockIdx.x == 0 && threadIdx.x == 0) atomicAdd(&p.buffers.state->epoch, 1);
  if (unit < 0 && warp * 32 < p.tokens) list_tokens(p, warp);
  if (unit >= 0 && unit / p.pieces < p.tokens) send_piece(p, unit / p.pieces, unit % p.pieces);
}

// The tokens that have arrived, numbered by rank and token. Further places and ids get -1.
struct Arrivals {
  int* places;
  int* ids;
  float* weights;
};

struct BarrierParams {
  BufferLayout buffers;
  Arrivals arrivals;  // optional, for up to kMostListed tokens
  u64 timeout_ns;
  volatile i64* missing_on_host;  // the host may also set it, to break off a wait
  volatile i64* report;  // on the host
  volatile i64* mismatch;  // on the host, and optional: gets each rank's tag if they differ
  const u32* sequence;     // optional
  i64 tag;
  int* reply_rows;
  int phase, signals, waits, flags, tokens, most_tokens, most_rows;
};

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

// Without a branch, so that its loads are in flight with the caller's.
DEVICE Header header_for(const BarrierParams& p, int to, i64 tag) {
  const volatile State& state = *p.buffers.state;
  const int rows = state.rows, flags = state.flags, sent_tokens = state.sent_tokens[to], sent_rows = state.sent_rows[to];
  return p.phase ? Header{0, 0, rows, p.flags | (flags & (kOverCapacity | kClash))} : Header{p.tokens, sent_tokens, sent_rows, p.flags, tag};
}

DEVICE void signal(const BarrierParams& p, int to, u32 epoch, const Header& header) {
  State& state = *p.buffers.state;
  Headers& all = *p.buffers.in<Headers>(to, 0);
  all.headers[p.phase][p.buffers.rank] = header;
  state.sent_tokens[to] = state.sent_rows[to] = 0;
  // The kernel before has ended, so its stores are ordered before this one for the whole system too.
  u32& word = all.epochs[p.phase][p.buffers.rank];
  if (p.buffers.is_alone()) word = epoch;
  else asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&word), "r"(epoch) : "memory");
}

DEVICE bool await(const BarrierParams& p, const u32* word, u32 epoch) {
  constexpr u64 kUsualWaitNs = 10000000;  // only a longer wait asks the host, which takes a trip over PCIe
  for (const u64 start = nanoseconds();;) {
    const u64 waited = nanoseconds() - start;  // first: the process may be suspended before the load below
    const bool late = waited > p.timeout_ns || (waited > kUsualWaitNs && *p.missing_on_host);
    u32 seen;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
    if (seen == epoch || late) return seen == epoch;
  }
}

// Tells the host of the first rank whose header has one of these flags.
DEVICE bool report(const BarrierParams& p, const Header& header, int flags) {
  const u32 ranks = __ballot_sync(kAllLanes, header.flags & flags);
  if (lane_index() == __ffs(ranks) - 1) *p.report = i64(header.flags & flags) << 40 | i64(lane_index()) << 32 | u32(header.rows);
  return ranks;
}

// The ranks whose tag is not this one's. Their tokens are for another layer or pass, so they count as missing.
DEVICE u32 out_of_step(const BarrierParams& p, const Header& header, i64 tag, bool has_header) {
  const u32 ranks = __ballot_sync(kAllLanes, has_header && header.tag != tag);
  if (ranks && p.mismatch) {
    if (has_header) p.mismatch[lane_index()] = header.tag ? header.tag : -1;
    __threadfence_system();  // the host looks here once it sees that ranks are missing
    __syncwarp();
  }
  return ranks;
}

constexpr int kMostListed = 1024;  // mirrors native.peer._MOST_LISTED
__shared__ struct { int tokens, starts[kMostRanks], brought[kMostRanks], places[kMostListed]; } listed;  // the first three as in `State`

DEVICE void count_arrivals(const BarrierParams& p, const Header& header, bool broken) {
  State& state = *p.buffers.state;
  const int rank = lane_index(), end = scan_lanes(header.tokens), tokens = __shfl_sync(kAllLanes, end, 31);
  const int rows = __reduce_add_sync(kAllLanes, header.rows), refusing = __ballot_sync(kAllLanes, header.flags & kRefused);
  int flags = __reduce_or_sync(kAllLanes, header.flags);
  if (flags & kFixed && flags & (kMore | kOversize)) flags |= kClash;
  if (tokens > p.most_tokens || rows > p.most_rows) flags |= kOverCapacity;
  const bool takes = !broken && !(flags & (kClash | kOverCapacity));
  state.starts[rank] = listed.starts[rank] = end - header.tokens;
  state.brought[rank] = listed.brought[rank] = takes ? header.brought : 0;
  if (rank == 0) state.tokens = listed.tokens = takes ? tokens : 0, state.rows = rows, state.flags = flags, state.refusing = refusing;
  if (p.flags & kFixed && !(p.flags & kRefused)) report(p, header, kRefused);
}

// A sum that lacks a reply must not pass for a result: every token gets the last row, which is made NaN.
DEVICE void poison_replies(const BarrierParams& p) {
  const int each = p.buffers.replies_a_token(), last = p.buffers.capacity * each;
#pragma unroll 1
  for (int column = lane_index(); column < p.buffers.columns; column += 32)
    reinterpret_cast<u16*>(p.buffers.reply(p.buffers.rank, last))[column] = 0x7fff;
#pragma unroll 1
  for (int token = lane_index(); token < p.tokens; token += 32) p.reply_rows[token * each] = last;
}

// Lane r signals to rank r that this rank's stores are done, and waits for the same from it.
DEVICE void meet_ranks(const BarrierParams& p) {
  const BufferLayout& buffers = p.buffers;
  const int rank = lane_index();
  const u32 epoch = buffers.state->epoch, missing_before = *buffers.missing;
  const bool takes_part = rank < buffers.ranks && !missing_before;
  const i64 tag = p.tag + (p.sequence ? *p.sequence & ((1u << kSequenceBits) - 1) : 0);
  const Header own = header_for(p, rank, tag);
  if (p.signals && takes_part) signal(p, rank, epoch, own);
  if (!p.waits) return;
  __syncwarp();
  const Headers& all = *buffers.in<Headers>(buffers.rank, 0);
  u32 missing = __ballot_sync(kAllLanes, takes_part && !buffers.is_alone() && !await(p, &all.epochs[p.phase][rank], epoch));
  let_next_start();
  const bool has_header = takes_part && !missing;
  Header header = has_header ? all.headers[p.phase][rank] : Header{};
  if (p.phase == 0) missing |= out_of_step(p, header, tag, has_header);
  if (missing && rank == 0) *buffers.missing = missing, *p.missing_on_host = missing;
  const bool broken = missing | missing_before;
  if (broken) header = Header{};
  if (p.phase == 0) count_arrivals(p, header, broken);
  else if (!(p.flags & kAbandoned) && (report(p, header, kOverCapacity | kClash | kAbandoned) || broken)) poison_replies(p);
}

// As `list_arrivals`, by one CTA of `kMostListed` threads. A warp numbers one rank's tokens.
DEVICE void list_few(const BufferLayout& buffers, const Arrivals& out, int most_tokens) {
  constexpr int kBatch = 4;
  const int lane = lane_index(), slots = buffers.slots, size = most_tokens * slots;
  if (const int from = uniform(threadIdx.x / 32); from < buffers.ranks) {
    const u32* masks = buffers.in<u32>(buffers.rank, buffers.masks) + from * buffers.mask_words();
    const int words = ceil_div(listed.brought[from], 32);
    u32 own = 0;
#pragma unroll 1
    for (int word = 0, next = listed.starts[from]; word < words; ++word) {
      if (word % 32 == 0 && word + lane < words) own = masks[word + lane];
      const u32 mask = __shfl_sync(kAllLanes, own, word);
      if (mask >> lane & 1) listed.places[next + __popc(mask & ((1u << lane) - 1))] = from * buffers.capacity + word * 32 + lane;
      next += __popc(mask);
    }
  }
  __syncthreads();
  const short* all_ids = buffers.in<short>(buffers.rank, buffers.indices);
  const float* all_weights = buffers.in<float>(buffers.rank, buffers.weights);
  const int tokens = listed.tokens;
#pragma unroll 1
  for (int first = threadIdx.x; first < size; first += kBatch * kMostListed) {
    int ids[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kMostListed, token = small_quotient(index, slots);
      ids[i] = -1, weights[i] = 0.f;
      if (token >= tokens) continue;
      const i64 at = i64(listed.places[token] - token) * slots + index;
      ids[i] = all_ids[at], weights[i] = all_weights[at];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (const int index = first + i * kMostListed; index < size) out.ids[index] = ids[i], out.weights[index] = weights[i];
  }
  if (const int token = threadIdx.x; token < most_tokens) out.places[token] = token < tokens ? listed.places[token] : -1;
}

// A sector that is not in L2 comes from memory at its first read, even if a part of it has just been written.
DEVICE void prefetch_barrier(const BarrierParams& p) {
  const BufferLayout& buffers = p.buffers;
  buffers.prefetch_state();
  if (p.sequence && threadIdx.x == 0) prefetch(p.sequence);
  if (const int rank = threadIdx.x; rank < buffers.ranks) {
    const i64 place = i64(rank) * buffers.capacity;
    prefetch(&buffers.in<Headers>(buffers.rank, 0)->epochs[p.phase][rank]);
    prefetch(&buffers.in<Headers>(buffers.rank, 0)->headers[p.phase][rank]);
    if (!p.arrivals.places) return;
    prefetch(buffers.in<u32>(buffers.rank, buffers.masks) + rank * buffers.mask_words());
    prefetch(buffers.in<short>(buffers.rank, buffers.indices) + place * buffers.slots);
  }
}

// It has one warp, unless it also lists the arrivals.
extern "C" __global__ void __launch_bounds__(kMostListed) peer_barrier(const __grid_constant__ BarrierParams p) {
  prefetch_barrier(p);
  // Later kernels must not start before a wait ends: they would hold the SMs that a collective on another stream may need first.
  if (p.buffers.is_alone()) let_next_start();
  await_previous();
  if (threadIdx.x < 32) meet_ranks(p);
  if (!p.arrivals.places) return;
  __syncthreads();
  let_next_start();
  list_few(p.buffers, p.arrivals, p.most_tokens);
}

struct ListParams {
  BufferLayout buffers;
  Arrivals out;
  int most_tokens, ctas_a_rank;
};

// A CTA takes 256 of one rank's tokens.
extern "C" __global__ void __launch_bounds__(kThreads) list_arrivals(const __grid_constant__ ListParams p) {
  __shared__ int earlier[kWarps], places[kThreads];
  const BufferLayout& buffers = p.buffers;
  const int from = blockIdx.x / p.ctas_a_rank, first_word = blockIdx.x % p.ctas_a_rank * kWarps;
  const int warp = uniform(threadIdx.x / 32), lane = lane_index();
  pdl_wait();
  const int words = ceil_div(buffers.state->brought[from], 32), start = buffers.state->starts[from];
  for (int index = buffers.state->tokens * buffers.slots + blockIdx.x * kThreads + threadIdx.x;
       index < p.most_tokens * buffers.slots; index += gridDim.x * kThreads) {
    p.out.ids[index] = -1;
    if (index % buffers.slots == 0) p.out.places[index / buffers.slots] = -1;
  }
  if (first_word >= words) return;

  const u32* masks = buffers.in<u32>(buffers.rank, buffers.masks) + from * buffers.mask_words();
  const u32 mask = lane < kWarps && first_word + lane < words ? masks[first_word + lane] : 0;
  int before = 0;
  for (int word = threadIdx.x; word < first_word; word += kThreads) before += __popc(masks[word]);
  before = __reduce_add_sync(kAllLanes, before);
  if (lane == 0) earlier[warp] = before;
  const u32 own = __shfl_sync(kAllLanes, mask, warp);
  const int count = __reduce_add_sync(kAllLanes, __popc(mask));
  const int order = __reduce_add_sync(kAllLanes, lane < warp ? __popc(mask) : 0) + __popc(own & ((1u << lane) - 1));
  if (own >> lane & 1) places[order] = from * buffers.capacity + first_word * 32 + threadIdx.x;
  __syncthreads();
  const int first = start + __reduce_add_sync(kAllLanes, lane < kWarps ? earlier[lane] : 0);
  if (threadIdx.x < count) p.out.places[first + threadIdx.x] = places[threadIdx.x];
#pragma unroll 4
  for (int index = threadIdx.x; index < count * buffers.slots; index += kThreads) {
    const i64 at = i64(places[index / buffers.slots]) * buffers.slots + index % buffers.slots;
    p.out.ids[first * buffers.slots + index] = buffers.in<short>(buffers.rank, buffers.indices)[at];
    p.out.weights[first * buffers.slots + index] = buffers.in<float>(buffers.rank, buffers.weights)[at];
  }
}

struct ReplyParams {
  BufferLayout buffers;
  View<const u8> y;  // strides in bytes
  const int* places;
  const int* slot_to_row;
  const float* slot_values;  // optional
  int most_tokens, pieces;  // of a token: each is for a warp of `reply_rows`, or a thread of `reply_sums`
};

// Stores each token's sum, or each of its rows, on the rank that it came from. The arrivals end at the first place
// of -1, so the time does not follow `most_tokens`.
extern "C" __global__ void __launch_bounds__(kThreads, 4) reply_rows(const __grid_constant__ ReplyParams p) {
  const BufferLayout& buffers = p.buffers;
  int unit = blockIdx.x * kWarps + uniform(threadIdx.x / 32), next_place, next_own;
  auto look_ahead = [&] {
    const int token = unit / p.pieces;
    next_place = token < p.most_tokens ? p.places[token] : -1;
    next_own = token < p.most_tokens && lane_index() < buffers.slots ? p.slot_to_row[token * buffers.slots + lane_index()] : -1;
  };
  pdl_wait();
  for (look_ahead(); next_place >= 0;) {
    const int first = unit / p.pieces * buffers.slots, piece = unit % p.pieces, own = next_own;
    const int from = next_place / buffers.capacity, token = next_place % buffers.capacity;
    unit += gridDim.x * kWarps;
    look_ahead();
    PieceSum sum(piece, buffers.columns);
    for_each_row(p.slot_to_row + first, buffers.slots, own, [&](int slot, int row) {
      sum.add(p.y.at(0, row));
      if (buffers.by_slot) sum.move_to(buffers.reply(from, token * buffers.slots + slot));
      if (p.slot_values && piece == 0 && lane_index() == 0)
        buffers.in<float>(from, buffers.slot_values)[token * buffers.slots + slot] = p.slot_values[first + slot];
    });
    if (!buffers.by_slot) sum.move_to(buffers.reply(from, token * buffers.ranks + buffers.rank));
  }
}

// `reply_rows` for sums alone, of so few tokens that a thread can take eight columns and read all their rows at once.
extern "C" __global__ void __launch_bounds__(kThreads, 4) reply_sums(const __grid_constant__ ReplyParams p) {
  const BufferLayout& buffers = p.buffers;
  const int index = blockIdx.x * kThreads + threadIdx.x, arrival = small_quotient(index, p.pieces), run = index - arrival * p.pieces;
  if (arrival < p.most_tokens && lane_index() == 0) prefetch(p.places + arrival), prefetch(p.slot_to_row + arrival * buffers.slots);
  pdl_wait();
  if (arrival >= p.most_tokens) return;
  const int place = p.places[arrival];
  float sum[8] = {};
  add_rows(sum, p.y, p.slot_to_row + arrival * buffers.slots, buffers.slots, run);
  if (place >= 0) store_run(buffers.reply(place / buffers.capacity, place % buffers.capacity * buffers.ranks + buffers.rank) + run * 16, 2, 8, kBf16, sum);
}
