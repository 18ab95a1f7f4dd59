// `sort_by_expert` for many ids, in two launches. Each CTA takes one chunk of the ids, and does not read them all.
#include "common/ids.cuh"
#include "common/progress.cuh"

constexpr int kThreads = 256, kWarps = kThreads / 32, kEach = 8;  // a chunk mirrors formats.SORTED_CHUNK
constexpr int kMostGroups = 1024;  // mirrors native.routing._MOST_GROUPS

struct SortManyParams {
  Ids ids;
  int* chunk_counts;  // [CTAs, groups]
  int* slot_to_row;
  int* counts;
  u64* load;      // optional
  int* progress;  // optional
};

__shared__ int by_warp[kWarps][kMostGroups];

// Gives each id its number among the warp's equal ones, and leaves the warps' counts in `by_warp`.
struct Chunk {
  int first, ids[kEach], numbers[kEach];

  DEVICE explicit Chunk(const Ids& all) {
    const int warp = uniform(threadIdx.x / 32), lane = lane_index();
    first = (blockIdx.x * kWarps + warp) * 32 * kEach + lane;
    for (int group = lane; group < all.limit; group += 32) by_warp[warp][group] = 0;
    pdl_wait();
    i64 given[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) given[i] = all.are_64_bit ? all.at<i64>(first + 32 * i) : all.at<int>(first + 32 * i);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      all.report(given[i]);
      ids[i] = all.checked(given[i]);
      __syncwarp();
      const u32 equal = __match_any_sync(kAllLanes, ids[i]);
      numbers[i] = ids[i] < 0 ? 0 : by_warp[warp][ids[i]] + __popc(equal & ((1u << lane) - 1));
      __syncwarp();
      if (ids[i] >= 0 && equal >> lane == 1) by_warp[warp][ids[i]] = numbers[i] + 1;
    }
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) count_chunks(const __grid_constant__ SortManyParams p) {
  const Chunk chunk(p.ids);
  for (int group = threadIdx.x; group < p.ids.limit; group += kThreads) {
    int count = 0;
    for (int warp = 0; warp < kWarps; ++warp) count += by_warp[warp][group];
    p.chunk_counts[blockIdx.x * p.ids.limit + group] = count;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) number_chunks(const __grid_constant__ SortManyParams p) {
  __shared__ int totals[kMostGroups], starts[kMostGroups];
  const int groups = p.ids.limit, width = min(groups, kThreads), teams = kThreads / width, team = threadIdx.x / width;
  for (int group = threadIdx.x; group < groups; group += kThreads) totals[group] = starts[group] = 0;
  const Chunk chunk(p.ids);
  for (int group = threadIdx.x % width; group < groups && team < teams; group += width) {
    int total = 0, before = 0;
#pragma unroll 8
    for (int other = team; other < gridDim.x; other += teams) {
      const int count = p.chunk_counts[other * groups + group];
      total += count, before += other < blockIdx.x ? count : 0;
    }
    atomicAdd(totals + group, total), atomicAdd(starts + group, before);
  }
  __syncthreads();
  for (int group = threadIdx.x, below = 0; threadIdx.x < 32 && group - threadIdx.x < groups; group += 32) {
    const int total = group < groups ? totals[group] : 0, end = below + scan_lanes(total);
    if (group < groups) starts[group] += end - total;
    below = __shfl_sync(kAllLanes, end, 31);
  }
  __syncthreads();
  for (int group = threadIdx.x; group < groups; group += kThreads) {
    for (int warp = 0, next = starts[group]; warp < kWarps; ++warp) {
      const int count = by_warp[warp][group];
      by_warp[warp][group] = next, next += count;
    }
    if (blockIdx.x == 0) p.counts[group] = totals[group];
    if (blockIdx.x == 0 && p.load) atomicAdd(p.load + group, u64(totals[group]));
  }
  if (blockIdx.x == 0 && p.progress) clear_progress(p.progress);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (const int index = chunk.first + 32 * i; index < p.ids.size)
      p.slot_to_row[index] = chunk.ids[i] < 0 ? -1 : by_warp[threadIdx.x / 32][chunk.ids[i]] + chunk.numbers[i];
}
