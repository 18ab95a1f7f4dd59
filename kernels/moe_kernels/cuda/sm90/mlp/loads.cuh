// The warps that fill the stages of fused_mlp.cu.
#pragma once
#include "sm90/four_bit/streamed.cuh"
#include "sm90/mlp/schedule.cuh"

// Neighbouring SMs share their way to L2, and those nearest the counter would get the first tickets. So where the first
// GEMM has too few tiles for all, only some SMs draw at once, which lie evenly over the chip. The others wait until one of
// those draws again, as the second GEMM's weights would only slow the first's down. The wait is bounded: it is a guess.
DEVICE void await_turn(const MlpParams& p) {
  constexpr int kMostLooks = 64;
  u32 sm;
  asm("mov.u32 %0, %%smid;" : "=r"(sm));
  if (sm % 2 * (gridDim.x / 2) + sm / 2 < p.first_tiles) return;
  const volatile u32& drawn = p.progress->tickets;
#pragma unroll 1
  for (int look = 0; look < kMostLooks && drawn <= p.first_tiles; ++look) {}
}

// This warp also finds the tiles. It draws a ticket only when it needs one, so that no CTA holds work that another
// could have begun.
DEVICE void load_weights(const MlpParams& p) {
  await_turn(p);
  u32 ticket = draw_ticket(*p.progress);
  const Schedule schedule(p);
  Pipeline stage;
  PackedRing packed;
  for (TileQueue queue;; ticket = draw_ticket(*p.progress)) {
    Tile tile;
    const Tile& queued = queue.front();
    const bool has_it = schedule.find(uniform(ticket), tile);
    queue.push(tile, has_it);
    __syncwarp();
    const int gemm = uniform(queued.gemm), expert = uniform(queued.expert), column = uniform(queued.column);
    if (gemm < 0) break;
    const MlpGemm& g = p.gemms[gemm];
    const u64 policy = cache_policy(g.weights_read_once && uniform(queued.row_tiles) == 1);
    if (Operand::kPacked) {
      load_packed_tile(packed, g, expert, column, column + !is_gated(gemm) * kHalfWidth, policy);
      continue;
    }
    // A lane copies the scale of the first half, of the second, or of the block in which straddling up rows end.
    constexpr int kGroup = Operand::kScaleGroupN, kScales = kLoadsBlockScales ? 2 + UP_STRADDLES : 0;
    const int index = UP_STRADDLES ? min(lane_index(), 2) : lane_index() % 2, half = index > 0, adjacent = !is_gated(gemm);
    const int last = (g.columns - 1 + (UP_STRADDLES ? half * g.up_offset : 0)) / kGroup;
    const float* scale = g.w_scales[half].at(expert, min(column / kGroup + (adjacent ? half : index / 2), last));
#pragma unroll 1
    for (int block = 0; block < g.k_blocks; ++block, stage.advance(), scale += g.w_scales[half].column_stride) {
      stage.await_empty();
      if (elect_one()) {
        tma_load(stage.w(0), g.w_map[0], {block * Operand::kRowBytes, column, expert}, stage.full(), policy);
        tma_load(stage.w(kHalfWidth), g.w_map[1], {block * Operand::kRowBytes, column + adjacent * kHalfWidth, expert}, stage.full(), policy);
        stage.full().arrive_expect_tx(Tile::width * Operand::kRowBytes);
      }
      __syncwarp();
      cp_async_float_if(lane_index() < kScales, stage.w_scale(index), scale);
      stage.full().arrive_after_cp_async();
    }
  }
  cp_async_wait_all();
}

DEVICE void load_rows(const MlpParams& p) {
  Pipeline stage;
  for (TileQueue queue; uniform(queue.await_front().gemm) >= 0; queue.pop()) {
    const Tile& tile = queue.front();
    const int rows = uniform(tile.rows), lane = lane_index();
    const MlpGemm& g = p.gemms[uniform(tile.gemm)];
    const int low = g.x.source_row(tile.row, rows, lane), high = g.x.source_row(tile.row, rows, lane + 32);
    const float* scales[2] = {g.x_scales.at(tile.group, low), g.x_scales.at(tile.group, high)};
    Gather<2> gather(g.x.data + tile.group * g.x_group_stride, g.x.depth, rows, low, high, lane);
    const u32 pitch = g.x.pitch;
    const i64 step = g.x_scales.column_stride;
    if (tile.gemm) await_count(p.progress->finished[tile.expert], tile.row_tiles * p.gemms[0].column_tiles);
#pragma unroll 1
    for (int left = g.k_blocks; left > 0; --left, stage.advance()) {
      stage.await_empty();
      gather.copy_block(stage.x(0), pitch);
#pragma unroll
      for (int i = 0; i < 2; ++i) cp_async_float_if(lane + 32 * i < rows, stage.x_scale(lane + 32 * i), scales[i]), scales[i] += step;
      stage.full().arrive_after_cp_async();
    }
  }
  cp_async_wait_all();
}
