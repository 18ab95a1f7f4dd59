// The m-grouped FP8 GEMM with block scales, for the contiguous and the masked layout, and the dense one for many rows.
//
// A persistent kernel whose warps each have one job: one schedules tiles, one copies operands, one copies scales,
// eight multiply and one stores. Four more expand 4-bit weights.
// Every size is a run-time value, and each tile picks its accumulator from its own
// rows and width, so one binary serves all shapes and batches.
//
// Defined by the host: OPERAND, a trait in operands.cuh; BIAS; EPILOGUE, a type in epilogues.cuh; and UP_OFFSET, how far
// into a block of scales the up rows of a fused gate_up start. If that is -1 the offset is `GemmParams::up_offset`, and
// only Swapped can scale such rows. With GATHERS_ROWS the rows are found among the tokens, by `GemmParams::x`.
#include "sm90/gemm/loads.cuh"
#include "sm90/gemm/mainloop.cuh"
#include "sm90/gemm/schedule.cuh"
#include "sm90/gemm/stores.cuh"

using Epilogue = EPILOGUE;
constexpr bool kGathers = GATHERS_ROWS, kStages = kGathers && kMayLead<Epilogue> && Epilogue::kGateAndUp;
using Units = ExpertUnits<(UP_OFFSET < 0 || !Epilogue::kHasTallTiles ? kShortRows : kTileRows), Epilogue>;
constexpr int kFirstExpandingWarp = kMathWarps + 4, kThreads = 32 * (kFirstExpandingWarp + kExpandingWarps);

// The registers of each warpgroup's threads. BF16 tiles get their terms while the tensor cores work, which takes some
// that only gathering warps would miss.
constexpr int kMathRegisters = Operand::kPacked ? 216 : kHasTerms && !Epilogue::kQuantizesOutput ? 232 : 224;
constexpr int kOtherRegisters = Operand::kPacked ? 40 : 504 - 2 * kMathRegisters;

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ GemmParams p) {
  constexpr int kTmaWarp = kMathWarps, kScheduleWarp = kMathWarps + 1, kScaleWarp = kMathWarps + 2, kStoreWarp = kMathWarps + 3;
  const u32 warp = uniform(threadIdx.x / 32);
  if (warp == kScheduleWarp && p.counts && lane_index() * 8 < p.runs) prefetch(p.counts + lane_index() * 8);
  if (warp < kMathWarps) {
    if (warp == 6 && elect_one()) {
#pragma unroll
      for (int i = 0; i < (Epilogue::kGateAndUp ? 2 : kWidths); ++i) prefetch(p.w_map[i]);
    }
    if (warp == 7 && elect_one()) prefetch(p.x_slab_map), prefetch(p.x_map);
    shared().stage_barriers.init(warp, 0, 1 + 32 * (1 + kGathers) + kExpandingWarps, 2 * kMathWarps);  // 1: TMA
    shared().tile_barriers.init(warp, 2, 1, kMathWarps + 3 + kExpandingWarps);
    shared().strip_barriers.init(warp, 4, kMathWarps, 1);
    if (Operand::kPacked || kStages || follows<Epilogue>(p)) init_barriers(shared().landed, warp, 6, 1);
  }
  __syncwarp();
  cluster_arrive();  // each warp waits as late as it can: just before its first barrier
  if (warp == 7 && elect_one()) prefetch_operands<Epilogue>(p);  // L2 stays coherent, so this need not wait
  __syncwarp();
  await_inputs<Epilogue>(p);

  // Weights push this code out of L2 between launches, and only straight-line code is fetched ahead. So what leads to
  // the first copy follows here, before the math warps' long branch: that starts a cold launch 3 us sooner. Each
  // `uniform` keeps the compiler from merging the branches, and so from reordering them.
  if constexpr (Operand::kPacked) {
    if (warp >= kFirstExpandingWarp) {
      dealloc_registers<kOtherRegisters>();
      cluster_wait();
      expand_weights<Operand>(p, warp - kFirstExpandingWarp);
      return leave_cluster();
    }
  }
  if (warp >= kMathWarps) dealloc_registers<kOtherRegisters>();
  if (warp != kScheduleWarp) cluster_wait();
  else if (!follows<Epilogue>(p)) schedule_tiles<Units, RoundDealer<Epilogue, kStages>>(p);
  else schedule_tiles<Units, TicketDealer>(p);
  if (uniform(warp) == kScaleWarp) load_scales<Epilogue, kGathers, kStages>(p);
  if (uniform(warp) == kTmaWarp) load_operands<Epilogue, kGathers, kStages>(p);
  if (uniform(warp) < kMathWarps) {
    alloc_registers<kMathRegisters>();
    MathWarp<Epilogue, UP_OFFSET>{warp}.run(p);
  } else if (warp == kStoreWarp) {
    store_results<Epilogue>(p);
  }
  __syncwarp();
  leave_cluster();
}
