// Dispatch and combine by stores into other GPUs' memory. Only `meet` waits, and it takes one warp.
#include "mailbox.cuh"
#include "pieces.cuh"
#include "sums.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32;

// Mirrors native.peer._SEND.
struct SendParams {
  Mailbox box;
  View<const u8> x;  // strides in bytes
  const int* addresses;
  const float* weights;
  int* reply_rows;  // for each token, the rows of this rank's replies that will make it up
  int tokens, experts_per_rank, listing_ctas, pieces;
  Type x_type;

  DEVICE int rank_of(int address) const { return address < 0 ? -1 : address / experts_per_rank; }
  DEVICE int address(int token, int slot) const { return token < tokens && slot < box.slots ? addresses[i64(token) * box.slots + slot] : -1; }
};

// A warp tells each rank which of 32 tokens come to it, and counts them and their slots.
DEVICE void list_tokens(const SendParams& p, int word) {
  const Mailbox& box = p.box;
  const int token = word * 32 + lane_index();
  u32 destinations = 0, mask = 0;
  int rows = 0;
  for (int slot = 0; slot < box.slots; ++slot) {
    const int to = p.rank_of(p.address(token, slot));
    if (to >= 0) destinations |= 1u << to;
    if (box.by_slot && token < p.tokens) p.reply_rows[token * box.slots + slot] = to < 0 ? -1 : token * box.slots + slot;
    for (int rank = 0; rank < box.ranks; ++rank) {
      const u32 tokens = __ballot_sync(kAllLanes, to == rank);
      if (lane_index() == rank) mask |= tokens, rows += __popc(tokens);
    }
  }
  for (int rank = 0; rank < box.ranks && !box.by_slot && token < p.tokens; ++rank)
    p.reply_rows[token * box.ranks + rank] = destinations >> rank & 1 ? token * box.ranks + rank : -1;
  if (const int rank = lane_index(); rank < box.ranks && !*box.missing) {
    box.in<u32>(rank, box.masks)[box.rank * box.mask_words() + word] = mask;
    atomicAdd(box.state->sent_tokens + rank, __popc(mask)), atomicAdd(box.state->sent_rows + rank, rows);
  }
}

// A warp stores a piece of a token on each rank that has one of its slots.
DEVICE void send_piece(const SendParams& p, int token, int piece) {
  const Mailbox& box = p.box;
  const int lane = lane_index(), own = p.address(token, lane);
  const bool broken = *box.missing;
  const QuantizedPiece values(p.x, p.x_type, token, piece, box.columns);
  u32 destinations = own < 0 ? 0 : 1u << p.rank_of(own);
  for (int slot = lane + 32; slot < box.slots; slot += 32)
    if (const int to = p.rank_of(p.address(token, slot)); to >= 0) destinations |= 1u << to;
  const i64 place = i64(box.rank) * box.capacity + token;
  for (destinations = __reduce_or_sync(kAllLanes, broken ? 0 : destinations); destinations; destinations &= destinations - 1) {
    const int to = __ffs(destinations) - 1;
    values.write(box.in<u8>(to, box.values) + place * (ceil_div(box.columns, 16) * 16), box.in<float>(to, box.scales) + place * ceil_div(box.columns, kBlock));
    for (int slot = lane; slot < box.slots && piece == 0; slot += 32) {
      const int index = (slot < 32 ? own : p.address(token, slot)) - to * p.experts_per_rank;
      box.in<short>(to, box.indices)[place * box.slots + slot] = index >= 0 && index < p.experts_per_rank ? index : -1;
      box.in<float>(to, box.weights)[place * box.slots + slot] = p.weights[i64(token) * box.slots + slot];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) send_rows(const __grid_constant__ SendParams p) {
  const int warp = blockIdx.x * kWarps + uniform(threadIdx.x / 32), unit = warp - p.listing_ctas * kWarps;
  await_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) ++p.box.state->epoch;
  if (unit < 0 && warp * 32 < p.tokens) list_tokens(p, warp);
  if (unit >= 0 && unit / p.pieces < p.tokens) send_piece(p, unit / p.pieces, unit % p.pieces);
}

// Mirrors native.peer._MEET.
struct MeetParams {
  Mailbox box;
  u64 patience;  // nanoseconds
  volatile i64* missing_on_host;
  volatile i64* report;  // on the host
  int* reply_rows;
  int leg, signals, waits, flags, tokens, most_tokens, most_rows;
};

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

DEVICE void signal(const MeetParams& p, int to, u32 epoch) {
  State& state = *p.box.state;
  Header& header = *p.box.in<Header>(to, 0);
  header.notes[p.leg][p.box.rank] = p.leg ? Note{0, 0, state.rows, p.flags | (state.flags & (kNoRoom | kClash))}
                                          : Note{p.tokens, state.sent_tokens[to], state.sent_rows[to], p.flags};
  state.sent_tokens[to] = state.sent_rows[to] = 0;
  // The kernel before has ended, so its stores are ordered before this one for the whole system too.
  asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&header.epochs[p.leg][p.box.rank]), "r"(epoch) : "memory");
}

DEVICE bool await(const u32* word, u32 epoch, u64 patience) {
  for (const u64 start = nanoseconds();;) {
    const bool late = nanoseconds() - start > patience;  // first: the process may be suspended between the two
    u32 seen;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
    if (seen == epoch || late) return seen == epoch;
  }
}

// Tells the host of the first rank whose note has one of these flags.
DEVICE bool report(const MeetParams& p, const Note& note, int flags) {
  const u32 ranks = __ballot_sync(kAllLanes, note.flags & flags);
  if (lane_index() == __ffs(ranks) - 1) *p.report = i64(note.flags & flags) << 40 | i64(lane_index()) << 32 | u32(note.rows);
  return ranks;
}

DEVICE void count_arrivals(const MeetParams& p, const Note& note, bool broken) {
  State& state = *p.box.state;
  const int rank = lane_index(), end = scan_lanes(note.tokens), tokens = __shfl_sync(kAllLanes, end, 31);
  const int rows = __reduce_add_sync(kAllLanes, note.rows), refusing = __ballot_sync(kAllLanes, note.flags & kRefused);
  int flags = __reduce_or_sync(kAllLanes, note.flags);
  if (flags & kFixed && flags & (kMore | kOversize)) flags |= kClash;
  if (tokens > p.most_tokens || rows > p.most_rows) flags |= kNoRoom;
  const bool takes = !broken && !(flags & (kClash | kNoRoom));
  state.starts[rank] = end - note.tokens, state.brought[rank] = takes ? note.brought : 0;
  if (rank == 0) state.tokens = takes ? tokens : 0, state.rows = rows, state.flags = flags, state.refusing = refusing;
  if (p.flags & kFixed && !(p.flags & kRefused)) report(p, note, kRefused);
}

// A sum that lacks a reply must not pass for a result: every token gets the last row, which is made NaN.
DEVICE void spoil_replies(const MeetParams& p) {
  const int each = p.box.replies_a_token(), last = p.box.capacity * each;
  for (int column = lane_index(); column < p.box.columns; column += 32) reinterpret_cast<u16*>(p.box.reply(p.box.rank, last))[column] = 0x7fff;
  for (int token = lane_index(); token < p.tokens; token += 32) p.reply_rows[token * each] = last;
}

// Lane r signals to rank r that this rank's stores are done, and waits for the same from it.
extern "C" __global__ void __launch_bounds__(32) meet(const __grid_constant__ MeetParams p) {
  // Later kernels must not start early: they would hold the SMs that a collective on another stream may need first.
  asm volatile("griddepcontrol.wait;" ::: "memory");
  const Mailbox& box = p.box;
  const int rank = lane_index();
  const u32 epoch = box.state->epoch, missing_before = *box.missing;
  const bool takes_part = rank < box.ranks && !missing_before;
  if (p.signals && takes_part) signal(p, rank, epoch);
  if (!p.waits) return;
  __syncwarp();
  const Header& header = *box.in<Header>(box.rank, 0);
  const u32 missing = __ballot_sync(kAllLanes, takes_part && !await(&header.epochs[p.leg][rank], epoch, p.patience));
  asm volatile("griddepcontrol.launch_dependents;");
  if (missing && rank == 0) *box.missing = missing, *p.missing_on_host = missing;
  const bool broken = missing | missing_before;
  const Note note = takes_part && !broken ? header.notes[p.leg][rank] : Note{};
  if (p.leg == 0) count_arrivals(p, note, broken);
  else if (!(p.flags & kAbandoned) && (report(p, note, kNoRoom | kClash | kAbandoned) || broken)) spoil_replies(p);
}

// Mirrors native.peer._LIST.
struct ListParams {
  Mailbox box;
  int* places;
  int* ids;
  float* weights;
  int most_tokens, ctas_a_rank;
};

// Numbers the tokens that have arrived by rank and token. A CTA takes 256 of one rank's.
extern "C" __global__ void __launch_bounds__(kThreads) list_arrivals(const __grid_constant__ ListParams p) {
  __shared__ int earlier[kWarps], places[kThreads];
  const Mailbox& box = p.box;
  const int from = blockIdx.x / p.ctas_a_rank, first_word = blockIdx.x % p.ctas_a_rank * kWarps;
  const int warp = uniform(threadIdx.x / 32), lane = lane_index();
  await_previous_kernel();
  const int words = ceil_div(box.state->brought[from], 32), start = box.state->starts[from];
  for (int index = box.state->tokens * box.slots + blockIdx.x * kThreads + threadIdx.x; index < p.most_tokens * box.slots; index += gridDim.x * kThreads) {
    p.ids[index] = -1;
    if (index % box.slots == 0) p.places[index / box.slots] = -1;
  }
  if (first_word >= words) return;

  const u32* masks = box.in<u32>(box.rank, box.masks) + from * box.mask_words();
  const u32 mask = lane < kWarps && first_word + lane < words ? masks[first_word + lane] : 0;
  int before = 0;
  for (int word = threadIdx.x; word < first_word; word += kThreads) before += __popc(masks[word]);
  before = __reduce_add_sync(kAllLanes, before);
  if (lane == 0) earlier[warp] = before;
  const u32 own = __shfl_sync(kAllLanes, mask, warp);
  const int count = __reduce_add_sync(kAllLanes, __popc(mask));
  const int order = __reduce_add_sync(kAllLanes, lane < warp ? __popc(mask) : 0) + __popc(own & ((1u << lane) - 1));
  if (own >> lane & 1) places[order] = from * box.capacity + first_word * 32 + threadIdx.x;
  __syncthreads();
  const int first = start + __reduce_add_sync(kAllLanes, lane < kWarps ? earlier[lane] : 0);
  if (threadIdx.x < count) p.places[first + threadIdx.x] = places[threadIdx.x];
#pragma unroll 4
  for (int index = threadIdx.x; index < count * box.slots; index += kThreads) {
    const i64 at = i64(places[index / box.slots]) * box.slots + index % box.slots;
    p.ids[first * box.slots + index] = box.in<short>(box.rank, box.indices)[at];
    p.weights[first * box.slots + index] = box.in<float>(box.rank, box.weights)[at];
  }
}

// Mirrors native.peer._REPLY.
struct ReplyParams {
  Mailbox box;
  View<const u8> y;  // strides in bytes
  const int* places;
  const int* positions;
  const float* slot_values;  // optional
  int most_tokens, pieces;
};

// Stores each token's sum, or each of its rows, on the rank that it came from. The arrivals end at the first place
// of -1, so the time does not follow `most_tokens`.
extern "C" __global__ void __launch_bounds__(kThreads, 4) reply_rows(const __grid_constant__ ReplyParams p) {
  const Mailbox& box = p.box;
  int unit = blockIdx.x * kWarps + uniform(threadIdx.x / 32), next_place, next_own;
  auto look_ahead = [&] {
    const int token = unit / p.pieces;
    next_place = token < p.most_tokens ? p.places[token] : -1;
    next_own = token < p.most_tokens && lane_index() < box.slots ? p.positions[token * box.slots + lane_index()] : -1;
  };
  await_previous_kernel();
  for (look_ahead(); next_place >= 0;) {
    const int first = unit / p.pieces * box.slots, piece = unit % p.pieces, own = next_own;
    const int from = next_place / box.capacity, token = next_place % box.capacity;
    unit += gridDim.x * kWarps;
    look_ahead();
    PieceSum sum(piece, box.columns);
    for_each_row(p.positions + first, box.slots, own, [&](int slot, int row) {
      sum.add(p.y.at(0, row));
      if (box.by_slot) sum.move_to(box.reply(from, token * box.slots + slot));
      if (p.slot_values && piece == 0 && lane_index() == 0) box.in<float>(from, box.slot_values)[token * box.slots + slot] = p.slot_values[first + slot];
    });
    if (!box.by_slot) sum.move_to(box.reply(from, token * box.ranks + box.rank));
  }
}
