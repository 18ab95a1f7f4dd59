// `sort_by_expert` and `quantize_scatter` in one launch, for many slots whose rows only name their tokens. The
// quantisation then needs nothing of the sort, so the first CTAs sort while the others quantise.
#include "permute/permute.cuh"

// All mirror native/permutation.py.
constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kEach = 2, kChunk = kThreads * kEach;  // the ids that a thread and a CTA number
constexpr int kMostGroups = 512;

// Each row has a counter for each group: of the ids before this CTA's chunk, of the others, and of each warp's own.
__shared__ int counters[(2 + kWarps) * kMostGroups];

// Every sorting CTA counts all the ids, so none waits for another.
template <class Id> DEVICE void count_all(const Ids& ids, int* before, int* others) {
  constexpr int kBatch = 64 / sizeof(Id);
  static_assert(kBatch % kEach == 0);
  for (int first = 0; first < ids.size; first += kBatch * kThreads) {
    Id batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = ids.at<Id>(first + i * kThreads + threadIdx.x);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int* counts = first + i / kEach * kChunk < blockIdx.x * kChunk ? before : others;
      if (ids.checked(batch[i]) >= 0) atomicAdd(counts + int(batch[i]), 1);
    }
  }
}

template <class Id> DEVICE void sort_chunk(const PermuteParams& p) {
  const Scatter& s = p.scatter;
  const int groups = p.ids.limit, warp = uniform(threadIdx.x / 32), lane = lane_index();
  const int first = blockIdx.x * kChunk + warp * 32 * kEach + lane;
  int *before = counters, *others = before + groups, *by_warp = others + groups, *own = by_warp + warp * groups;
  __shared__ int routed_rows;
  for (int i = threadIdx.x; i < (2 + kWarps) * groups; i += kThreads) counters[i] = 0;
  __syncthreads();
  pdl_wait();
  if (blockIdx.x == 0) clear_progress(p.progress);
  Id given[kEach];
  float weights[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) given[i] = p.ids.at<Id>(first + 32 * i);
  count_all<Id>(p.ids, before, others);

  int ids[kEach], numbers[kEach], tokens[kEach];  // `numbers`: among the warp's equal ids
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int index = min(first + 32 * i, p.ids.size - 1);
    tokens[i] = u32(index) / p.ids.slots;
    weights[i] = s.weight(tokens[i], index - tokens[i] * p.ids.slots);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    p.ids.report(given[i]);
    ids[i] = p.ids.checked(given[i]);
    __syncwarp();
    const u32 equal = __match_any_sync(kAllLanes, ids[i]);
    numbers[i] = ids[i] < 0 ? 0 : own[ids[i]] + __popc(equal & ((1u << lane) - 1));
    __syncwarp();
    if (ids[i] >= 0 && equal >> lane == 1) own[ids[i]] = numbers[i] + 1;
  }
  __syncthreads();

  // Each warp finds the first rows of 32 groups at a time, and turns all warps' counts of them into their first rows.
  for (int group = threadIdx.x; group - lane < groups; group += kThreads) {
    int below = 0;
    for (int lower = lane; lower < group - lane; lower += 32) below += before[lower] + others[lower];
    const int count = group < groups ? before[group] + others[group] : 0;
    const int end = __reduce_add_sync(kAllLanes, below) + scan_lanes(count);
    if (group < groups) {
      int next = end - count + before[group];
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const int of_warp = by_warp[w * groups + group];
        by_warp[w * groups + group] = next, next += of_warp;
      }
      if (group == groups - 1) routed_rows = end;
      if (blockIdx.x == 0) p.counts[group] = count;
      if (blockIdx.x == 0 && p.load) atomicAdd(p.load + group, u64(count));
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + 32 * i >= p.ids.size) break;
    const int row = p.slot_to_row[first + 32 * i + tokens[i] * p.ids.shared] = ids[i] < 0 ? -1 : own[ids[i]] + numbers[i];
    if (row >= 0) s.record(row, tokens[i], weights[i]);
  }
  for (int shared = 0; shared < p.ids.shared; ++shared) {
    for (int token = blockIdx.x * kThreads + threadIdx.x; token < s.rows; token += p.sorting_ctas * kThreads) {
      const int slot = p.ids.slots + shared, row = p.slot_to_row[token * s.slots + slot] = routed_rows + shared * s.rows + token;
      s.record(row, token, s.weight(token, slot));
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) p.counts[groups + shared] = s.rows;
    if (blockIdx.x == 0 && threadIdx.x == 0 && p.load) atomicAdd(p.load + groups + shared, u64(s.rows));
  }
}

DEVICE void quantize_run(const Scatter& s, u32 thread) {
  const u32 runs = ceil_div(s.columns, kScaleGroup) * 8, token = thread / runs, run = thread % runs;
  const int count = token < s.rows ? s.columns - int(run) * 16 : 0;
  pdl_wait();
  const Run values = s.read(token, run, count);
  if (count > 0) s.write(token, run, values);
}

extern "C" __global__ void __launch_bounds__(kThreads, 3) permute_many(const __grid_constant__ PermuteParams p) {
  if (blockIdx.x >= p.sorting_ctas) quantize_run(p.scatter, (blockIdx.x - p.sorting_ctas) * kThreads + threadIdx.x);
  else if (p.ids.are_64_bit) sort_chunk<i64>(p);
  else sort_chunk<int>(p);
}
