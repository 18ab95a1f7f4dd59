// The m-grouped FP8 GEMM with block scales, for the contiguous and the masked layout.
//
// A persistent kernel whose warps each have one job: one schedules tiles, one drives the copy engine, two
// copy scales, and eight multiply. Every size is a run-time value, and each tile picks its accumulator from
// its own row count, so one binary serves all shapes and batches.
//
// Defined by the host: EPILOGUE, a type in gemm_epilogues.cuh, and UP_STRADDLES, true where the up rows of a
// fused gate_up do not start on a block of scales. Only Swapped can scale such rows.
#include "gemm_epilogues.cuh"
#include "gemm_schedule.cuh"

using Epilogue = EPILOGUE;
constexpr bool kStraddles = UP_STRADDLES;
using Units = ExpertUnits<kStraddles ? kSwappedRows : kTileRows, Epilogue::kBlocks>;

DEVICE void load_operands(const Params& p) {
  Pipeline stage;
  await_cluster();
  for (TileQueue queue; queue.await_rows() >= 0; queue.pop()) {
    if (lane_index() != 0) continue;
    const Tile tile = queue.front();
    const bool wide = tile.rows > kSwappedRows;
    const int slabs = wide ? kTileRows / kSlabRows : ceil_div(tile.rows, kSlabRows), side = blockIdx.x % 2;
    const u64 x_policy = cache_policy(false), w_policy = cache_policy(tile.weights_read_once);
    for (int byte = 0; byte < p.k_blocks * kBlock; byte += kBlock, stage.advance()) {
      auto w_box = [&](int half) { return Box{byte, Epilogue::weight_block(tile, half) * kBlock, tile.expert}; };
      stage.await_empty();
      stage.full().arrive_expecting(tile.halves * kHalfBytes + slabs * kSlabBytes);
      if (tile.shares_weights) {
        load_box_for_pair(stage.w(side), p.w_map[side], w_box(side), stage.full());
      } else {
        load_box(stage.w(0), p.w_map[0], w_box(0), stage.full(), w_policy);
        if (tile.halves == 2) load_box(stage.w(1), p.w_map[1], w_box(1), stage.full(), w_policy);
      }
      if (wide) {
        load_box(stage.x(), p.x_map, {byte, tile.row, tile.group}, stage.full(), x_policy);
      } else {
#pragma unroll 1
        for (int s = 0; s < slabs; ++s)
          load_box(stage.x() + s * kSlabBytes, p.x_slab_map, {byte, tile.row + s * kSlabRows, tile.group}, stage.full(), x_policy);
      }
    }
  }
}

// Plain asynchronous copies take scales of any strides, so callers need no transpose. Rows past the
// tile's end keep stale scales: those reach only results that are never stored.
DEVICE void load_scales(const Params& p, int thread) {
  constexpr int kThreads = kScaleWarps * 32;
  static_assert(2 * kThreads == kTileRows, "two rows a thread");
  Pipeline stage;
  await_cluster();
  for (TileQueue queue; queue.await_rows() >= 0; queue.pop()) {
    const Tile tile = queue.front();
    const float* x = p.x_scales.at(tile.group, tile.row + thread);
    const View<const float>& w_scales = p.w_scales[thread > 0];
    const int last_block = (p.columns - 1 + (thread > 0 ? p.up_offset : 0)) / kBlock;
    const float* w = w_scales.at(tile.expert, min(Epilogue::weight_block(tile, thread > 0) + (thread == 2), last_block));
    const i64 w_step = w_scales.column_stride;
#pragma unroll 1
    for (int block = 0; block < p.k_blocks; ++block, stage.advance(), x += p.x_scales.column_stride, w += w_step) {
      stage.await_empty();
      if (thread < tile.rows) copy_float(stage.x_scale(thread), x);
      if (thread + kThreads < tile.rows) copy_float(stage.x_scale(thread + kThreads), x + kThreads * p.x_scales.row_stride);
      if (thread < 2 + kStraddles) copy_float(stage.w_scale(thread), w);
      stage.full().arrive_after_copies();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class Accumulator> DEVICE void multiply_tile(const Params& p, Pipeline& stage, const TileQueue& queue, int warp) {
  Accumulator acc;
#pragma unroll 1
  for (int block = 0; block < p.k_blocks; ++block, stage.advance()) {
    stage.await_full();
    acc.add_block(p, stage, warp);
  }
  const Tile tile = queue.front();
  Epilogue::store(p, tile, warp, acc);
}

DEVICE void multiply(const Params& p, int warp) {
  Pipeline stage;
  await_cluster();
  TileQueue queue;
  for (int rows; (rows = queue.await_rows()) >= 0; queue.pop()) {
    if (rows <= 16) multiply_tile<Swapped<16, kStraddles>>(p, stage, queue, warp);
    else if (rows <= 32) multiply_tile<Swapped<32, kStraddles>>(p, stage, queue, warp);
    else if (rows <= kSwappedRows || kStraddles) multiply_tile<Swapped<kSwappedRows, kStraddles>>(p, stage, queue, warp);
    else multiply_tile<Wide>(p, stage, queue, warp);
  }
  if (lane_index() == 0) await_stores<0>();
}

DEVICE void init_barriers() {
  static_assert(kStages == kQueuedTiles, "one lane for each slot");
  const int slot = lane_index();
  if (slot >= kStages) return;
  barrier(shared().stage_full, slot).init(1 + kScaleWarps * 32);
  barrier(shared().stage_empty, slot).init(2 * kMathWarps);
  barrier(shared().tile_full, slot).init(1);
  barrier(shared().tile_empty, slot).init(kMathWarps + 1 + kScaleWarps);
  publish_barriers();
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) grouped_gemm(const __grid_constant__ Params p) {
  constexpr int kCopyWarp = kMathWarps, kScheduleWarp = kMathWarps + 1, kFirstScaleWarp = kMathWarps + 2;
  const int warp = uniform(threadIdx.x / 32);
  if (warp == kScheduleWarp && lane_index() * 8 < p.experts) prefetch(p.counts + lane_index() * 8);
  if (threadIdx.x == kCopyWarp * 32) prefetch(p.w_map[0]), prefetch(p.w_map[1]), prefetch(p.x_slab_map), prefetch(p.x_map);
  if (warp == 0) init_barriers();
  __syncwarp();
  arrive_in_cluster();  // each warp waits as late as it can: just before its first barrier
  await_previous_kernel();

  if (warp >= kMathWarps) {
    give_up_registers<40>();
    if (warp == kScheduleWarp) schedule_tiles<Units>(p);
    else if (warp == kCopyWarp) load_operands(p);
    else load_scales(p, threadIdx.x - kFirstScaleWarp * 32);
  } else {
    take_registers<232>();
    multiply(p, warp);
  }
  __syncwarp();
  arrive_in_cluster();  // the other CTA may still signal this one's barriers
  await_cluster();
}
