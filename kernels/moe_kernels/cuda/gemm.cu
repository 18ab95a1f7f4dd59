// The m-grouped FP8 GEMM with block scales, for the contiguous and the masked layout, and the dense one for many rows.
//
// A persistent kernel whose warps each have one job: one schedules tiles, one drives the copy engine, two
// copy scales, and eight multiply. Every size is a run-time value, and each tile picks its accumulator from
// its own rows and width, so one binary serves all shapes and batches.
//
// Defined by the host: EPILOGUE, a type in gemm_epilogues.cuh, and UP_STRADDLES, true where the up rows of a
// fused gate_up do not start on a block of scales. Only Swapped can scale such rows.
#include "gemm_epilogues.cuh"
#include "gemm_loads.cuh"
#include "gemm_schedule.cuh"

using Epilogue = EPILOGUE;
constexpr bool kStraddles = UP_STRADDLES;
using Units = ExpertUnits<kStraddles ? kShortRows : kTileRows, Epilogue::kGated>;

// Multiplies tiles for as long as they are of one kind.
template <class Accumulator> DEVICE void multiply_tiles(const Params& p, Pipeline& stage, TileQueue& queue, u32 warp, int kind) {
  // A warp's slabs hold one of two parts, so the first leaves while the second's last product runs.
  constexpr bool kStoresEarly = Accumulator::kParts == 2 && !Epilogue::kGated;
  // Going back to `multiply` costs a few hundred clocks. With SwiGLU the compiler makes a slower loop of staying.
  constexpr bool kStays = Accumulator::kTall && !Epilogue::kGated;
  Accumulator acc;
#pragma unroll 1
  do {
    acc.start(queue.front());
    // A tall tile waits for the next block, and loads its scales, while the tensor cores work. A short one is bound
    // by memory, and would only free its stage later.
    if (Accumulator::kTall) stage.await_full(), acc.load_scales(stage, warp);
#pragma unroll 1
    for (int left = p.k_blocks; left > kStoresEarly; --left) {
      Pipeline next = stage;
      if (!Accumulator::kTall) stage.await_full(), acc.load_scales(stage, warp);
      acc.add_block(p, stage, warp, [&] {
        next.advance();
        if (!Accumulator::kTall) return;
        if (kStoresEarly || left > 1) next.await_full();
        acc.load_scales(next, warp);  // after the last block, unused
      });
      stage = next;
    }
    if constexpr (kStoresEarly) {
      acc.add_block(p, stage, warp, [&] { StoreBf16::store_part(p, Tile(queue.front()), warp, acc, 0); });
      stage.advance();
    }
    Epilogue::store(p, Tile(queue.front()), warp, acc);
    queue.pop();
  } while (kStays && uniform(queue.await_front().kind) == kind);
}

template <bool GATED> DEVICE void multiply(const Params& p, u32 warp) {
  Pipeline stage;
  stage.connect_pair();
  TileQueue queue;
  while (const int kind = uniform(queue.await_front().kind)) {
    if (kind == 16) multiply_tiles<Swapped<16, kStraddles>>(p, stage, queue, warp, 16);
    else if (kind == 32) multiply_tiles<Swapped<32, kStraddles>>(p, stage, queue, warp, 32);
    else if constexpr (GATED) {
      if (kind == 64 || kStraddles) multiply_tiles<Swapped<64, kStraddles>>(p, stage, queue, warp, 64);
      else multiply_tiles<Wide<128, 2>>(p, stage, queue, warp, 256);
    } else {
      if (kind == 64) multiply_tiles<Wide<128, 1, true>>(p, stage, queue, warp, 64);
      else if (kind == 128) multiply_tiles<Wide<128, 1>>(p, stage, queue, warp, 128);
      else if (kind == 160) multiply_tiles<Wide<160, 1>>(p, stage, queue, warp, 160);
      else if (kind == 192) multiply_tiles<Wide<192, 1>>(p, stage, queue, warp, 192);
      else multiply_tiles<Wide<128, 2>>(p, stage, queue, warp, 256);
    }
  }
  if (elected()) await_stores<0>();
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) grouped_gemm(const __grid_constant__ Params p) {
  constexpr int kCopyWarp = kMathWarps, kScheduleWarp = kMathWarps + 1, kFirstScaleWarp = kMathWarps + 2;
  const u32 warp = uniform(threadIdx.x / 32);
  if (warp == kScheduleWarp && p.counts && lane_index() * 8 < p.runs) prefetch(p.counts + lane_index() * 8);
  if (warp == 4 && elected()) {
#pragma unroll
    for (int i = 0; i < (Epilogue::kGated ? 2 : kWidths); ++i) prefetch(p.w_map[i]);
  }
  if (warp == 5 && elected()) prefetch(p.x_slab_map), prefetch(p.x_map);
  if (warp == 6 && p.out_aligned && elected()) prefetch(p.out_map);
  shared().stage_barriers.init(warp, 0, 1 + kScaleWarps, 2 * kMathWarps);
  shared().tile_barriers.init(warp, 2, 1, kMathWarps + 1 + kScaleWarps);
  __syncwarp();
  arrive_in_cluster();  // each warp waits as late as it can: just before its first barrier
  await_previous_kernel();

  // Weights push this code out of L2 between launches, and only straight-line code is fetched ahead. So what leads to
  // the first copy follows here, before the math warps' long branch: that starts a cold launch 3 us sooner. Each
  // `uniform` keeps the compiler from merging the branches, and so from reordering them.
  if (warp >= kMathWarps) give_up_registers<56>();
  if (warp == kScheduleWarp) schedule_tiles<Units>(p);
  else await_cluster();
  if (uniform(warp) >= kFirstScaleWarp) load_scales<Epilogue>(p, threadIdx.x - kFirstScaleWarp * 32);
  if (uniform(warp) == kCopyWarp && elected()) load_operands<Epilogue>(p);
  __syncwarp();
  if (uniform(warp) < kMathWarps) {
    take_registers<224>();
    multiply<Epilogue::kGated>(p, warp);
  }
  __syncwarp();
  arrive_in_cluster();  // the other CTA may still signal this one's barriers
  await_cluster();
}
