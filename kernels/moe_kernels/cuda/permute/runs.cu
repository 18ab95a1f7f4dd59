// Describes rows whose experts start on multiples of `step` as runs, which is what grouped_gemm.cu reads, and clears
// the output's padding rows. A CTA handles one step of rows at a time. reference/runs.py says what the result means.
#include "common/base.cuh"

struct FindRunsParams {
  View<u8> out;  // as bytes
  const int* layout;
  int *counts, *starts, *owners;
  int rows, step, experts, by_ends, row_bytes, clear_empty_steps;
};

// Of the step of rows from `start`, as far as that step alone tells.
struct Step { int owner, rows; };

DEVICE Step step_by_ids(const FindRunsParams& p, int start) {
  const int owner = p.layout[start];
  int rows = 0;
  for (int i = lane_index(); i < min(p.step, p.rows - start); i += 32) rows = p.layout[start + i] == owner ? i + 1 : rows;
  return {owner, owner >= 0 && owner < p.experts ? __reduce_max_sync(kAllLanes, rows) : 0};
}

DEVICE Step step_by_ends(const FindRunsParams& p, int start) {
  int owner = p.experts;
  for (int e = lane_index(); e < p.experts; e += 32) owner = p.layout[e] > start ? min(owner, e) : owner;
  owner = __reduce_min_sync(kAllLanes, owner);
  return {owner, owner < p.experts ? min(min(p.layout[owner], p.rows) - start, p.step) : 0};
}

// Whether the step from `start` is full and the next has the same owner.
DEVICE bool continues(const FindRunsParams& p, int start, int owner) {
  if (p.rows - start <= p.step) return false;
  if (p.by_ends) return p.layout[owner] > start + p.step && (owner == 0 || p.layout[owner - 1] <= start);
  return p.layout[start] == owner && p.layout[start + p.step - 1] == owner && p.layout[start + p.step] == owner;
}

DEVICE void describe_step(const FindRunsParams& p, int index) {
  const int start = index * p.step;
  auto step_at = [&](int row) { return p.by_ends ? step_by_ends(p, row) : step_by_ids(p, row); };
  const Step own = step_at(start);
  if (threadIdx.x < 32) {
    int count = 0;
    if (own.rows > 0 && (start == 0 || !continues(p, start - p.step, own.owner))) {
      int last = start;  // the run's last step
      for (u32 stops = 0; !stops;) {
        const i64 row = last + i64(lane_index()) * p.step;
        stops = __ballot_sync(kAllLanes, row >= p.rows || !continues(p, row, own.owner));
        last += (stops ? __ffs(stops) - 1 : 32) * p.step;
      }
      count = last - start + step_at(last).rows;
    }
    if (threadIdx.x == 0) p.counts[index] = count, p.starts[index] = start, p.owners[index] = count ? own.owner : 0;
  }
  if (!own.rows && !p.clear_empty_steps) return;
  for (int row = own.rows + threadIdx.x / 32; row < min(p.step, p.rows - start); row += blockDim.x / 32) {
    u8* at = p.out.at(0, start + row);
    const int vectors = reinterpret_cast<u64>(at) % 16 ? 0 : p.row_bytes / 16;
    for (int i = lane_index(); i < vectors; i += 32) reinterpret_cast<uint4*>(at)[i] = {};
    for (int i = vectors * 8 + lane_index(); i < p.row_bytes / 2; i += 32) reinterpret_cast<u16*>(at)[i] = 0;
  }
}

extern "C" __global__ void find_runs(const __grid_constant__ FindRunsParams p) {
  pdl_wait();
  for (int index = blockIdx.x; index <= (p.rows - 1) / p.step; index += gridDim.x) describe_step(p, index);
}
