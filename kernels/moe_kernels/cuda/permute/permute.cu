// `sort_by_expert` and `quantize_scatter` in one launch, for so few slots that every CTA can afford to look at them
// all.
#include "permute/permute.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kMostSlots = 2048;  // of all tokens; mirrors native.permutation._MOST_SLOTS
constexpr u32 kUnused = ~0u;

// A slot's key is its id and then its index, so its row is the number of smaller keys.
__shared__ alignas(16) u32 keys[kMostSlots];
__shared__ int own_rows[kThreads];  // a token has no more slots

DEVICE int keys_below(u32 key, int size) {
  int below = 0;
  for (int first = 0; first < size; first += 128) {
    const uint4 four = reinterpret_cast<const uint4*>(keys + first)[lane_index()];
    below += (four.x < key) + (four.y < key) + (four.z < key) + (four.w < key);
  }
  return __reduce_add_sync(kAllLanes, below);
}

// `meanwhile` runs while the ids are on their way.
template <class Id, class Work> DEVICE void make_keys(const Ids& ids, int size, Work meanwhile) {
  constexpr int kEach = kMostSlots / kThreads;
  const u32 slots = ids.slots + ids.shared;
  Id own[kEach];
  int shared[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i * kThreads >= size) break;
    const int index = i * kThreads + threadIdx.x, token = small_quotient(index, slots);
    shared[i] = index < size ? index - token * int(slots) - ids.slots : -1;
    own[i] = ids.at<Id>(index < size && shared[i] < 0 ? index - token * ids.shared : ids.size);
  }
  meanwhile();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (i * kThreads >= size) break;
    const int index = i * kThreads + threadIdx.x, id = shared[i] < 0 ? ids.checked(own[i]) : ids.limit + shared[i];
    keys[index] = id < 0 ? kUnused : id * kMostSlots + index;
    if (blockIdx.x == 0) ids.report(own[i]);
  }
  __syncthreads();
}

template <class Id> DEVICE void permute_rows(const PermuteParams& p) {
  const Scatter& s = p.scatter;
  const int size = s.rows * s.slots, warp = uniform(threadIdx.x / 32), part = int(blockIdx.x) - p.sorting_ctas;
  const int pieces = ceil_div(s.columns, 16 * kThreads);  // of a token, each for one CTA
  const int token = small_quotient(max(part, 0), pieces), piece = part - token * pieces, run = piece * kThreads + threadIdx.x;
  const int count = part < 0 ? 0 : s.columns - run * 16;
  float weight = 0.f;
  Run values;
  make_keys<Id>(p.ids, size, [&] {
    if (piece == 0 && threadIdx.x < s.slots) weight = s.weight(token, threadIdx.x);
    if (part >= 0) values = s.read(token, run, count);
    if (count > 0 && s.row_to_token) s.write(token, run, values);
  });

  if (part < 0) {
    const int group = blockIdx.x * kWarps + warp;
    if (blockIdx.x == 0) clear_progress(p.progress);
    if (group >= p.ids.limit + p.ids.shared) return;
    const int rows = keys_below((group + 1) * kMostSlots, size) - keys_below(group * kMostSlots, size);
    if (lane_index() == 0) p.counts[group] = rows;
    if (lane_index() == 0 && p.load && rows) atomicAdd(p.load + group, u64(rows));
    return;
  }
  for (int slot = warp; slot < s.slots; slot += kWarps) {
    const u32 key = keys[token * s.slots + slot];
    const int row = keys_below(key, size);
    if (lane_index() == 0) own_rows[slot] = key == kUnused ? -1 : row;
  }
  __syncthreads();
  if (piece == 0 && threadIdx.x < s.slots) {
    const int row = p.slot_to_row[token * s.slots + threadIdx.x] = own_rows[threadIdx.x];
    if (row >= 0) s.record(row, token, weight);
  }
  for (int slot = 0; slot < s.slots && count > 0 && !s.row_to_token; ++slot)
    if (own_rows[slot] >= 0) s.write(own_rows[slot], run, values);
}

extern "C" __global__ void __launch_bounds__(kThreads) permute(const __grid_constant__ PermuteParams p) {
  pdl_wait();
  if (p.ids.are_64_bit) permute_rows<i64>(p); else permute_rows<int>(p);
}
