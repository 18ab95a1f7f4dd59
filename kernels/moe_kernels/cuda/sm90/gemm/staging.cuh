// Copies tokens to their rows while the first GEMM runs, a little ahead of the tiles that read them.
//
// Every tile of a row gathers it anew, and more slowly than TMA reads a box. So the scheduling warps share out one copy
// of each row. Nothing waits for them: a tile whose rows have not all arrived gathers.
#pragma once
#include "sm90/gemm/rings.cuh"

// Rows pass through the second strip, behind the Amaxes. Mirrors tiles._STAGING_BYTES.
constexpr int kStagingBytes = 14 * 1024 - 256;
static_assert(sizeof(Amaxes) + kStagingBytes <= sizeof(Shared::strips[1]));

struct Stager {
  static constexpr int kQueued = 2;  // tiles. With more, rows would be copied so early that they leave L2 again.
  u32 next = 0;                      // the first row of this CTA's next batch
  u32 total = 0, parity = 0;

  // A word counts the rows that have arrived in one span of them.
  static DEVICE u32& arrived(const GemmParams& p, u32 row) { return p.staging.arrived[row >> p.staging.span_bits]; }

  DEVICE void start(const GemmParams& p) {
    next = p.staging.first_row + blockIdx.x * p.staging.batch;
#pragma unroll 1
    for (int run = lane_index(); run < p.runs; run += 32) total = min(total + min(max(p.counts[run], 0), p.capacity), p.capacity);
    total = min(__reduce_add_sync(kAllLanes, total), p.capacity);
  }

  DEVICE bool have_arrived(const GemmParams& p, u32 first, u32 last) const {
    const u32 row = lane_index() % 2 ? last : first, span = 1 << p.staging.span_bits;
    u32 count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(&arrived(p, row)) : "memory");
    fence_async_proxy_global();
    return __all_sync(kAllLanes, count == min(span, total - (row & -span)));
  }

  // A lane takes one row of each batch.
  DEVICE void copy_until(const GemmParams& p, u32 end) {
    if (next >= end) return;
    const u32 lane = lane_index(), step = gridDim.x * p.staging.batch, first = next, bytes = p.x.depth;
    const u32 place = address_of(shared().strips[1]) + sizeof(Amaxes) + lane * bytes;
    const Mbarrier landed = mbarrier(shared().landed, 0);
    auto has_row = [&](u32 from) { return lane < p.staging.batch && from + lane < total; };
    auto token_of = [&](u32 from) { return has_row(from) ? p.x.row_to_token[from + lane] : 0; };
#pragma unroll 1
    for (u32 token = token_of(next); next < end; next += step, parity ^= 1) {
      if (lane == 0) landed.arrive_expect_tx(min(p.staging.batch, total - next) * bytes);
      tma_store_wait<0>();
      __syncwarp();
      if (has_row(next)) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(place), "l"(p.x.data + u64(token) * p.x.pitch), "r"(bytes), "r"(landed.address) : "memory");
      }
      __syncwarp();
      token = token_of(next + step);
      landed.wait(parity);
      if (has_row(next)) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                     ::"l"(p.staging.rows + u64(next + lane) * p.staging.pitch), "r"(place), "r"(bytes) : "memory");
      }
      tma_store_commit();
      __syncwarp();
    }
    await_bulk_stores();
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#pragma unroll 1
    for (u32 from = first; from < end; from += step)
      if (has_row(from)) asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(&arrived(p, from + lane)) : "memory");
    __syncwarp();
  }

  DEVICE void push(const GemmParams& p, u32 number, Tile& tile, bool has_it) {
    const u32 row = __reduce_max_sync(kAllLanes, has_it ? tile.row : 0), rows = __reduce_max_sync(kAllLanes, has_it ? tile.rows : 0);
    if (number == 1) start(p);  // not before the first tile, for which all warps wait
    if (number >= kQueued) {
      await_taken(number - kQueued);
      tile.staged = rows && have_arrived(p, row, row + rows - 1);
    }
    place_of_tile(number).push(tile, has_it);
    __syncwarp();
    if (number) copy_until(p, min(row + p.staging.ahead, total));
  }
};
