// Kernels on expert ids: the sort by expert and the look-up in a table; and a counter of calls.
#include "common/ids.cuh"
#include "common/progress.cuh"

// What `place_rows` records of rows whose tokens stay where they are.
struct RowRecords {
  View<const float> weights;
  const int* places;  // optional
  float* row_weights;
  int* row_to_token;
};

struct SortParams {
  Ids ids;
  RowRecords records;  // only for `sort_and_record`
  int* slot_to_row;
  int* counts;
  u64* load;     // optional running total of the counts
  int* progress;  // optional: cleared for fused_mlp.cu
};

// A stable counting sort in one launch, with no state to clear: CTA g reads all the ids twice, first to count
// those below and equal to g, then to number its own. Each warp takes one span of the ids.
template <class Id, bool RECORDS> DEVICE void sort_group(const SortParams& p) {
  constexpr int kBatch = 8, kStep = 32 * kBatch;
  __shared__ int warp_below[32], warp_equal[32];
  __shared__ u16 indices[32][RECORDS ? kStep : 1];  // of each warp's rows, if its span is one step
  const int group = blockIdx.x, warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32, lane = lane_index();
  const int span = ceil_div(p.ids.size, warps * kStep) * kStep;
  const int begin = warp * span, end = min(begin + span, p.ids.size);
  auto for_each_id = [&](auto visit) {
    for (int first = begin; first < end; first += kStep) {
      Id ids[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) ids[j] = p.ids.at<Id>(first + 32 * j + lane);
#pragma unroll
      for (int j = 0; j < kBatch; ++j) visit(first + 32 * j + lane, ids[j]);
    }
  };

  auto row_of = [&](int index) -> int& { return p.slot_to_row[p.ids.shared ? index + index / p.ids.slots * p.ids.shared : index]; };

  const int shared = group - p.ids.limit, bound = min(group, p.ids.limit);
  int below = 0, equal = 0;
  for_each_id([&](int, Id id) { below += id >= 0 && id < bound, equal += id == group; });
  below = __reduce_add_sync(kAllLanes, below), equal = __reduce_add_sync(kAllLanes, equal);
  if (lane == 0) warp_below[warp] = below, warp_equal[warp] = equal;
  __syncthreads();
  below = lane < warps ? warp_below[lane] : 0, equal = lane < warps ? warp_equal[lane] : 0;
  const int count = shared < 0 ? __reduce_add_sync(kAllLanes, equal) : p.ids.tokens;
  int next = __reduce_add_sync(kAllLanes, below);
  if (threadIdx.x == 0) {
    p.counts[group] = count;
    if (p.load) atomicAdd(p.load + group, u64(count));
  }

  if (shared < 0) {
    next += __reduce_add_sync(kAllLanes, lane < warp ? equal : 0);
    const int first_row = next;
    for_each_id([&](int index, Id id) {
      const u32 ours = __ballot_sync(kAllLanes, id == group);
      const int row = next + __popc(ours & ((1u << lane) - 1));
      if (id == group) row_of(index) = row;
      if (id == group && RECORDS) indices[warp][row - first_row] = index;
      next += __popc(ours);
    });
    __syncwarp();
    for (int row = first_row + lane; row < next && RECORDS; row += 32) {
      const RowRecords& r = p.records;
      const int index = indices[warp][row - first_row], token = small_quotient(index, p.ids.slots);
      const int place = r.places ? r.places[token] : token;
      r.row_weights[row] = *r.weights.at(0, token, index - token * p.ids.slots), r.row_to_token[row] = place;
    }
  } else {
    for (int token = threadIdx.x; token < count; token += blockDim.x)
      p.slot_to_row[token * (p.ids.slots + p.ids.shared) + p.ids.slots + shared] = next + shared * count + token;
  }
  // The slots that belong to no group are shared out among all CTAs.
  for (int index = group * blockDim.x + threadIdx.x; index < p.ids.size; index += gridDim.x * blockDim.x) {
    const Id id = p.ids.at<Id>(index);
    if (p.ids.checked(id) < 0) row_of(index) = -1, p.ids.report(id);
  }
}

template <bool RECORDS> DEVICE void sort(const SortParams& p) {
  pdl_wait();
  if (p.progress && blockIdx.x == 0) clear_progress(p.progress);
  if (p.ids.are_64_bit) sort_group<i64, RECORDS>(p); else sort_group<int, RECORDS>(p);
}

extern "C" __global__ void __launch_bounds__(1024) sort_by_expert(const __grid_constant__ SortParams p) { sort<false>(p); }
extern "C" __global__ void __launch_bounds__(1024) sort_and_record(const __grid_constant__ SortParams p) { sort<true>(p); }

struct LookUpParams {
  Ids ids;
  const int* table;
  int* out;
};

extern "C" __global__ void __launch_bounds__(256) look_up(const __grid_constant__ LookUpParams p) {
  const int index = blockIdx.x * 256 + threadIdx.x;
  pdl_wait();
  if (index >= p.ids.size) return;
  const i64 id = p.ids.are_64_bit ? p.ids.at<i64>(index) : p.ids.at<int>(index);
  p.ids.report(id);
  p.out[index] = p.ids.checked(id) < 0 ? -1 : p.table[id];
}

struct TickParams {
  u64* counter;
  volatile u64* host_copy;
};

// Lets the host follow a stream's progress, under graph replay too, without waiting for it.
extern "C" __global__ void tick(const __grid_constant__ TickParams p) {
  pdl_wait();
  *p.host_copy = atomicAdd(p.counter, 1ull) + 1;
}
