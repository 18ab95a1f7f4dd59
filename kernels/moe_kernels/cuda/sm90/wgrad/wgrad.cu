// The weight-gradient GEMM, dense and k-grouped: a @ b.T with 1x128 scales on both sides.
//
// The warps have the roles that they have in grouped_gemm.cu. Every column has a scale of its own here, and reading
// those competes with the tensor cores for shared memory, so a warpgroup has 128 rows and uses each read for two
// WGMMAs.
// Defined by the host: OPERAND, a trait in operands.cuh.
#include "sm90/wgrad/schedule.cuh"

DEVICE void load_operands(const WgradParams& p) {
  Pipeline stage;
  cluster_wait();
  int acquired_group = -1;
  if (!elect_one()) return;
  for (TileQueue queue; queue.await_front().k_blocks >= 0; queue.pop_alone()) {
    const Tile tile = queue.front();
    if (tile.maps != p.maps && tile.group != acquired_group) acquire_map(tile.maps[0]), acquire_map(tile.maps[1]);
    acquired_group = tile.group;
    const int half = blockIdx.x % 2 * kTileRows / 2;
    const u64 policy = cache_policy(false);
#pragma unroll 1
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance()) {
      stage.await_empty();
      const int byte = p.by_blocks ? 0 : block * Operand::kRowBytes, matrix = p.by_blocks ? tile.first_block + block : 0;
      tma_load_multicast(stage.a(half), tile.maps[0], {byte, tile.row + half, matrix}, stage.full(), policy);
      tma_load(stage.b(), tile.maps[1], {byte, tile.column, matrix}, stage.full(), policy);
      stage.full().arrive_expect_tx((kTileRows + p.width) * Operand::kRowBytes);
    }
  }
}

// Rows and columns past the output's end keep stale scales: those reach only results that are never stored.
DEVICE void load_scales(const WgradParams& p, int thread) {
  Pipeline stage;
  cluster_wait();
  for (TileQueue queue; uniform(queue.await_front().k_blocks) >= 0; queue.pop()) {
    const Tile& tile = queue.front();
    const float* a = p.scales[0].at(0, tile.row + thread, tile.first_block);
    const float* b = p.scales[1].at(0, tile.column + thread, tile.first_block);
    const int rows = p.rows[0] - tile.row - thread, columns = p.rows[1] - tile.column - thread;
#pragma unroll 1
    for (int left = tile.k_blocks; left > 0; --left, stage.advance(), a += p.scales[0].column_stride, b += p.scales[1].column_stride) {
      stage.await_empty();
#pragma unroll
      for (int i = 0; i < kTileRows; i += kScaleThreads)
        cp_async_float_if(i < rows, stage.a_scale(a_place(thread) + a_place(i)), a + i * p.scales[0].row_stride);
#pragma unroll
      for (int i = 0; i < kTileColumns; i += kScaleThreads)
        cp_async_float_if(i < columns, stage.b_scale(b_place(thread) + b_place(i)), b + i * p.scales[1].row_stride);
      stage.full().arrive_after_cp_async();
    }
  }
  cp_async_wait_all();
}

// sum[half][i] is row first_row + lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <int N> struct Accumulator {
  // Runs of 16 columns' scales. Loaded all at once they hold up either the next WGMMA or the sums, by up to a tenth
  // of the time. So the early ones load during the block before, and the others behind the first WGMMA.
  static constexpr int kRuns = (N + 15) / 16, kEarlyRuns = 4;
  float sum[2][N / 2] = {}, b[4 * kRuns];

  static DEVICE int first_row(u32 warp, int half) { return warp / 4 * 128 + half * 64 + warp % 4 * 16; }

  DEVICE void load_column_scales(const Pipeline& stage, int first_run, int end_run) {
#pragma unroll
    for (int run = first_run; run < end_run; ++run) load_float4(b + 4 * run, stage.b_scale(16 * run + lane_index() % 4 * 4));
  }

  // `meanwhile` runs while the tensor cores work on the second half, and waits for `next` if that is to be used.
  template <class Work> DEVICE void add_block(const Pipeline& stage, const Pipeline& next, u32 warp, Work meanwhile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float partial[N / 2];
      wgmma_start(partial, stage.matrix.below(warp / 4 * 128 + half * 64), stage.matrix.below(kTileRows));
      const float2 rows = load_float2(stage.a_scale(warp * 32 + lane_index() / 4 * 4 + 2 * half));
      if (half == 0) load_column_scales(stage, kEarlyRuns, kRuns);
      else meanwhile();
      wgmma_wait(partial);
      if (half == 1) stage.release_in_pair();
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        sum[half][i] = __fmaf_rn(__fmul_rn(partial[i], i & 2 ? rows.y : rows.x), b[i / 4 * 2 + i % 2], sum[half][i]);
        if (half == 1 && i % 8 == 7 && i / 8 < kEarlyRuns) load_column_scales(next, i / 8, i / 8 + 1);
      }
    }
  }
};

// TMA cuts each box to the output, and adds each element exactly once. A width that ends inside a box is
// only for adding: the rest of that box is -0, which changes no number.
template <int N> DEVICE void store_fp32(const WgradParams& p, const Tile& tile, u32 warp, const Accumulator<N>& acc) {
  constexpr int kPasses = kSlabRows / kStripRows, kRuns = (N + 31) / 32;
  const u32 lane = fresh_lane_index(), quad = lane / 4;
  // Stores take pairs of registers. Through a multiplication that the compiler cannot remove, the sums themselves stay
  // free to lie in the register banks that suit the main loop, which is 1-2% faster for it.
  const float one = min(p.groups, 1);
  await_free_slab<0>();
#pragma unroll
  for (int box = 0; box < 2 * kRuns * kPasses; ++box) {
    const int half = box / (kRuns * kPasses), pass = box / kRuns % kPasses, run = box % kRuns;
    const u32 strip = address_of(shared().staging[warp][box % kStrips]);
    if (box >= kStrips) await_free_slab<kStrips - 1>();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = run * 16 + j * 4 + pass * 2;
      const u32 to = strip + swizzled(quad, 2 * j + lane / 2 % 2) + lane % 2 * 8;
      store_float2(to, i < N / 2 ? acc.sum[half][i] * one : -0.f, i < N / 2 ? acc.sum[half][i + 1] * one : -0.f);
    }
    tma_store_slabs([&] {
      const Box corner{tile.column + run * 32, tile.row + acc.first_row(warp, half) + pass * 8, tile.group};
      if (p.adds) tma_reduce_add(p.out_map, corner, strip);
      else tma_store(p.out_map, corner, strip);
    });
  }
}

DEVICE void store_bf16(const WgradParams& p, const Tile& tile, u32 warp, const Accumulator<kTileColumns>& acc) {
  const u8* slab = shared().staging[warp][0];
#pragma unroll
  for (int box = 0; box < 4; ++box) {
    await_free_slab<0>();
    stage_bf16<64>(slab, acc.sum[box / 2] + box % 2 * 32);
    const Box corner{tile.column * 2 + box % 2 * 128, tile.row + acc.first_row(warp, box / 2), tile.group};
    tma_store_slabs([&] { tma_store(p.out_map, corner, address_of(slab)); });
  }
}

template <int N, bool BF16> DEVICE void multiply(const WgradParams& p, u32 warp) {
  Pipeline stage;
  cluster_wait();
  TileQueue queue;
  for (int left; (left = uniform(queue.await_front().k_blocks)) >= 0; queue.pop()) {
    Accumulator<N> acc;
    // An add that misses L2 is slow, so each warp fetches its part of the output before the end. With a long K the
    // warps take turns, or the burst would hold up the operands; with a short one L2 has no space to fetch early.
    const int fetch_at = BF16 || !p.adds ? 0 : min(left, left >= 24 ? 2 + 2 * warp : 1);
    if (left > 0) stage.await_full();
    acc.load_column_scales(stage, 0, acc.kEarlyRuns);
#pragma unroll 1
    for (; left > 0; --left) {
      Pipeline next = stage;
      acc.add_block(stage, next, warp, [&] {
        next.advance();
        if (left == fetch_at && elect_one()) {
          const Tile& tile = queue.front();
          for (int half = 0; half < 2; ++half)
            tma_prefetch(p.ahead_map, {tile.column, tile.row + acc.first_row(warp, half), tile.group});
        }
        if (left > 1) next.await_full();
      });
      stage = next;
    }
    const Tile tile = queue.front();
    if constexpr (BF16) store_bf16(p, tile, warp, acc);
    else store_fp32(p, tile, warp, acc);
  }
  if (elect_one()) tma_store_wait<0>();
}

template <int N, bool BF16> DEVICE void weight_gradient(const WgradParams& p) {
  constexpr int kTmaWarp = kMathWarps, kScheduleWarp = kMathWarps + 1, kFirstScaleWarp = kMathWarps + 2;
  const u32 warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == kTmaWarp * 32) prefetch(p.maps[0]), prefetch(p.maps[1]);
  shared().stage_barriers.init(warp, 0, 1 + kScaleThreads, 2 * kMathWarps);
  shared().tile_barriers.init(warp, 2, 1, kMathWarps + 1 + kScaleThreads / 32);
  __syncwarp();
  cluster_arrive();  // each warp waits as late as it can: just before its first barrier
  pdl_wait();

  if (warp >= kMathWarps) {
    dealloc_registers<24>();
    if (warp == kScheduleWarp) schedule_tiles(p);
    else if (warp == kTmaWarp) load_operands(p);
    else load_scales(p, threadIdx.x - kFirstScaleWarp * 32);
  } else {
    alloc_registers<240>();
    multiply<N, BF16>(p, warp);
  }
  __syncwarp();
  leave_cluster();
}

// One kernel for each of tiles.GRADIENT_WIDTHS, and one for BF16.
#define KERNEL(NAME, N, BF16) \
  extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1) NAME(const __grid_constant__ WgradParams p) { \
    weight_gradient<N, BF16>(p); \
  }
KERNEL(fp32_128, 128, false) KERNEL(fp32_120, 120, false) KERNEL(fp32_112, 112, false) KERNEL(bf16_128, 128, true)
