// The warps that fill the stages of mlp.cu.
#pragma once
#include "mlp_schedule.cuh"

// Neighbouring SMs share their way to L2, and those nearest the counter would get the first tickets. So where the first
// GEMM has too few tiles for all, only some SMs draw at once, which lie evenly over the chip. The others wait until one of
// those draws again, as the second GEMM's weights would only slow the first's down. The wait is bounded: it is a guess.
DEVICE void await_turn(const Params& p) {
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
DEVICE void load_weights(const Params& p) {
  await_turn(p);
  u32 ticket = draw_ticket(*p.progress);
  const Schedule schedule(p);
  Pipeline stage;
  for (TileQueue queue;; ticket = draw_ticket(*p.progress)) {
    Tile tile;
    const Tile& queued = queue.front();
    const bool has_it = schedule.find(uniform(ticket), tile);
    queue.push(tile, has_it);
    __syncwarp();
    const int gemm = uniform(queued.gemm), expert = uniform(queued.expert), column = uniform(queued.column);
    if (gemm < 0) break;
    const Gemm& g = p.gemms[gemm];
    const u64 policy = cache_policy(uniform(queued.row_tiles) == 1);
    const int half = lane_index() % 2;
    const float* scale = g.w_scales[half].at(expert, min(column / kBlock + half * gemm, (g.columns - 1) / kBlock));
#pragma unroll 1
    for (int block = 0; block < g.k_blocks; ++block, stage.advance(), scale += g.w_scales[half].column_stride) {
      stage.await_empty();
      if (elected()) {
        load_box(stage.w(0), g.w_map[0], {block * kBlock, column, expert}, stage.full(), policy);
        load_box(stage.w(kBlock), g.w_map[1], {block * kBlock, column + gemm * kBlock, expert}, stage.full(), policy);
        stage.full().arrive_expecting(Tile::width * kBlock);
      }
      __syncwarp();
      copy_float_if(lane_index() < 2, stage.w_scale(half), scale);
      stage.full().arrive_after_copies();
    }
  }
  await_float_copies();
}

DEVICE void load_rows(const Params& p) {
  Pipeline stage;
  for (TileQueue queue; uniform(queue.await_front().gemm) >= 0; queue.pop()) {
    const Tile& tile = queue.front();
    const int rows = uniform(tile.rows), lane = lane_index();
    const Gemm& g = p.gemms[uniform(tile.gemm)];
    const int low = g.x.source_of(tile.row, rows, lane), high = g.x.source_of(tile.row, rows, lane + 32);
    const float* scales[2] = {g.x_scales.at(tile.group, low), g.x_scales.at(tile.group, high)};
    Gather<2> gather(g.x.data + tile.group * g.x_group_stride, rows, low, high, lane);
    const u32 pitch = g.x.pitch;
    const i64 step = g.x_scales.column_stride;
    if (tile.gemm) await_count(p.progress->finished[tile.expert], tile.row_tiles * p.gemms[0].column_tiles);
#pragma unroll 1
    for (int left = g.k_blocks; left > 0; --left, stage.advance()) {
      stage.await_empty();
      gather.copy_block(stage.x(0), pitch);
#pragma unroll
      for (int i = 0; i < 2; ++i) copy_float_if(lane + 32 * i < rows, stage.x_scale(lane + 32 * i), scales[i]), scales[i] += step;
      stage.full().arrive_after_copies();
    }
  }
  await_float_copies();
}
