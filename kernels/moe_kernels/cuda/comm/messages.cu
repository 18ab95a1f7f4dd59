// The bookkeeping of the transports that send messages by all-to-all. reference/messages.py says what each kernel does.
#include "comm/tags.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32;
// These mirror peer_layout.py.
constexpr int kNodeBits = 12;
constexpr i64 kBrokenReport = 128ll << 40, kLeastFatalStatus = 16ll << 40 << kNodeBits;

// The addresses within messages, as int16 or int32. Strides are in bytes.
struct MessageAddresses {
  View<u8> at;
  int messages, slots, bytes;

  DEVICE int load(int message, int slot) const {
    const u8* place = at.at(0, message, slot);
    return bytes == 2 ? *reinterpret_cast<const short*>(place) : *reinterpret_cast<const int*>(place);
  }
  DEVICE void clear(int message, int slot) const {
    u8* place = at.at(0, message, slot);
    if (bytes == 2) *reinterpret_cast<short*>(place) = -1; else *reinterpret_cast<int*>(place) = -1;
  }
};

// A header from or for each rank. Its first word is the tag, and its third may be a status.
struct RankHeaders {
  View<i64> at;
  int ranks;

  DEVICE i64& tag(int rank) const { return *at.at(0, rank, 0); }
  DEVICE i64& status(int rank) const { return *at.at(0, rank, 2); }
  DEVICE bool tags_differ() const { return any_tag_differs(at.data, at.row_stride, ranks); }
};

struct PadParams {
  MessageAddresses outbox;
  const int* addresses;
  const int* table;
  int* positions;
  int* slot_positions;  // optional
  i64* tags;            // optional
  i64 tag_stride, tag;
  int tokens, capacity;
};

// A CTA numbers the tokens that go to one destination.
extern "C" __global__ void __launch_bounds__(kThreads) pad_messages(const __grid_constant__ PadParams p) {
  __shared__ int warp_counts[kWarps];
  const int destination = blockIdx.x, warp = threadIdx.x / 32, lane = lane_index(), slots = p.outbox.slots;
  int next = destination * p.capacity;
  pdl_wait();
  for (int first = 0; first < p.tokens; first += kThreads) {
    const int token = first + threadIdx.x, own_slots = token < p.tokens ? slots : 0;
    const auto owner = [&](int slot) {
      const int address = p.addresses[token * slots + slot];
      return address < 0 ? -1 : p.table[address];
    };
    bool goes = false;
#pragma unroll 8
    for (int slot = 0; slot < own_slots; ++slot) goes |= owner(slot) == destination;
    const u32 going = __ballot_sync(kAllLanes, goes);
    if (lane == 0) warp_counts[warp] = __popc(going);
    __syncthreads();
    const int count = lane < kWarps ? warp_counts[lane] : 0;
    const int position = next + __reduce_add_sync(kAllLanes, lane < warp ? count : 0) + __popc(going & ((1u << lane) - 1));
    next += __reduce_add_sync(kAllLanes, count);
    __syncthreads();
    if (token < p.tokens) p.positions[token * gridDim.x + destination] = goes ? position : -1;
    for (int slot = 0; slot < own_slots && p.slot_positions; ++slot) {
      const int to = owner(slot);
      if (max(to, 0) == destination) p.slot_positions[token * slots + slot] = to < 0 ? -1 : position * slots + slot;
    }
  }
  for (int index = next * slots + threadIdx.x; index < (destination + 1) * p.capacity * slots; index += kThreads)
    p.outbox.clear(index / slots, index % slots);
  if (p.tags && threadIdx.x == 0) p.tags[destination * p.tag_stride] = p.tag;
}

struct ReadParams {
  MessageAddresses inbox;
  const int* table;
  int* out;
  i64* fault;  // optional, on the host
  int limit;
};

DEVICE int read_address(const ReadParams& p, int message, int slot) {
  const int address = p.inbox.load(message, slot);
  if (p.fault && (address < -1 || address >= p.limit)) *p.fault = address;
  return p.out[message * p.inbox.slots + slot] = address >= 0 && address < p.limit ? p.table[address] : -1;
}

extern "C" __global__ void __launch_bounds__(kThreads) read_addresses(const __grid_constant__ ReadParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait();
  if (index < p.inbox.messages * p.inbox.slots) read_address(p, index / p.inbox.slots, index % p.inbox.slots);
}

struct RelayParams {
  ReadParams read;
  RankHeaders headers;  // of no rank, if the host has compared the tags
  View<const float> weights;
  View<float> scales;
  float* out_weights;
  int* sent;
  i64* report;
  i64 first_report;
  int neighbours, experts_per_rank, blocks;
};

// A warp takes one message.
extern "C" __global__ void __launch_bounds__(kThreads) route_relayed(const __grid_constant__ RelayParams p) {
  const int message = blockIdx.x * kWarps + uniform(threadIdx.x / 32), lane = lane_index();
  const int count = p.read.inbox.messages, slots = p.read.inbox.slots;
  pdl_wait();
  if (message == 0 && lane == 0) *p.report = p.first_report;
  if (message >= count) return;
  u32 ranks = 0;
  for (int slot = lane; slot < slots; slot += 32) {
    p.out_weights[message * slots + slot] = *p.weights.at(0, message, slot);
    if (const int address = read_address(p.read, message, slot); address >= 0) ranks |= 1u << address / p.experts_per_rank;
  }
  ranks = __reduce_or_sync(kAllLanes, ranks);
  if (lane < p.neighbours) p.sent[lane * count + message] = ranks >> lane & 1 ? message : -1;
  if (p.headers.tags_differ())
    for (int block = lane; block < p.blocks; block += 32) *p.scales.at(0, message, block) = __int_as_float(0x7fc00000);
}

struct HeaderParams {
  RankHeaders out;
  const i64* report;  // optional, with `missing`
  const int* missing;
  i64 tag;
  int node;
};

extern "C" __global__ void __launch_bounds__(kThreads) write_headers(const __grid_constant__ HeaderParams p) {
  pdl_wait();
  for (int rank = threadIdx.x; rank < p.out.ranks; rank += kThreads) {
    p.out.tag(rank) = p.tag;
    if (p.report) p.out.status(rank) = (*p.missing ? kBrokenReport : *p.report) << kNodeBits | p.node;
  }
}

struct JudgeParams {
  RankHeaders headers;
  View<u16> replies;
  View<int> reply_rows;
  i64* fault;  // optional, on the host
  int tokens, columns, last;
};

extern "C" __global__ void __launch_bounds__(kThreads) judge_replies(const __grid_constant__ JudgeParams p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait();
  i64 worst = 0;
  for (int rank = lane_index(); rank < p.headers.ranks; rank += 32) worst = max(worst, p.headers.status(rank));
  for (int bit = 1; bit < 32; bit *= 2) worst = max(worst, __shfl_xor_sync(kAllLanes, worst, bit));
  if (p.fault && index == 0 && worst >> kNodeBits) *p.fault = worst;
  if (!p.headers.tags_differ() && worst < kLeastFatalStatus) return;
  if (index < p.tokens) *p.reply_rows.at(0, index) = p.last;
  for (int column = index; column < p.columns; column += gridDim.x * kThreads) *p.replies.at(0, p.last, column) = 0x7fc0;
}
