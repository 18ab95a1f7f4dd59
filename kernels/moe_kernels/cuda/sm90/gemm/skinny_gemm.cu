// The dense FP8 GEMM for few rows, where reading the weights and starting up take all the time.
//
// Tiles are as narrow as it takes to occupy the SMs, and the ring as deep as keeps memory busy. The host chooses
// both (tiles.py), so no warp waits for a scheduler or another CTA. K is never split: a row has grouped_gemm.cu's bits.
// Defined by the host: OPERAND, a trait in operands.cuh.
#include "sm90/block_scales.cuh"
#include "sm90/slabs.cuh"

struct SkinnyParams {
  TensorMap x_map, w_map;  // in boxes of one tile
  View<const float> x_scales, w_scales;
  View<u8> out;  // as bytes
  int rows, columns, k_blocks, out_aligned;
  int tile_rows;  // a multiple of 8; above 64 the warpgroups split the rows
  int width;      // weight rows in a tile; at twice the kernel's N the warpgroups split them
  int row_tiles, tiles, stages;
};

constexpr int kMathWarps = 8, kScaleThreads = 64;
constexpr int kChunk = 8;  // blocks of K whose scales travel together

struct Shared {
  u8 ring[180 * 1024];  // mirrors tiles._RING_BYTES
  // A WGMMA reads 64 rows however few a stage has. What it finds past them reaches only results that are never stored.
  u8 staging[2][kMathWarps][kSlabBytes];
  struct { float x[128], w[4]; } scales[3][kChunk];
  RingBarriers<8> stage_barriers;
  RingBarriers<3> scale_barriers;
};
DEVICE Shared& shared() { return shared_as<Shared>(); }

// A narrow WGMMA takes less time than the wait for it, so a stage holds BLOCKS blocks of K, which share one wait.
// Past the end of K the last block comes again, and counts with a scale of zero.
template <int BLOCKS> struct Pipeline : Ring<Shared, &Shared::stage_barriers> {
  const SkinnyParams& p;
  MatrixDescriptor first{shared().ring, 0};  // carried along, since computing it would delay the WGMMAs
  DEVICE explicit Pipeline(const SkinnyParams& p) : p(p) {}
  DEVICE void advance() { Ring::advance(p.stages), first = {shared().ring, row_in_ring(0, 0)}; }
  // A block has the tile's rows and then its weight rows.
  DEVICE u32 row_in_ring(int block, u32 row) const { return (index * BLOCKS + block) * (p.tile_rows + p.width) + row; }
  DEVICE u32 operand(int block, u32 row) const { return address_of(shared().ring) + row_in_ring(block, row) * Operand::kRowBytes; }
  DEVICE MatrixDescriptor matrix(int block, u32 row) const { return first.below(block * (p.tile_rows + p.width) + row); }
};

struct ScaleChunks : Ring<Shared, &Shared::scale_barriers> {
  DEVICE u32 x(u32 block, u32 row) const { return address_in(shared().scales[0], index * kChunk + block) + row * 4; }
  DEVICE u32 w(u32 block, u32 index) const { return x(block, 128 + index); }
};

// Calls visit(row, column) for this CTA's tiles. Those that share weights run at the same time.
template <class Visit> DEVICE void for_tiles(const SkinnyParams& p, Visit visit) {
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const u32 column_tile = p.row_tiles <= 2 ? tile >> (p.row_tiles - 1) : tile / p.row_tiles;
    visit((tile - column_tile * p.row_tiles) * p.tile_rows, column_tile * p.width);
  }
}

// One lane for each operand: with boxes this small, issuing the copies would otherwise set the pace.
template <int BLOCKS> DEVICE void load_operand(const SkinnyParams& p, bool weights) {
  Pipeline<BLOCKS> stage(p);
  const u64 policy = cache_policy(false);
  for_tiles(p, [&](int row, int column) {
#pragma unroll 1
    for (int first = 0; first < p.k_blocks; first += BLOCKS, stage.advance()) {
      stage.await_empty();
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b) {
        const Box box{min(first + b, p.k_blocks - 1) * Operand::kRowBytes, weights ? column : row, 0};
        tma_load(stage.operand(b, weights ? p.tile_rows : 0), weights ? p.w_map : p.x_map, box, stage.full(), policy);
      }
      stage.full().arrive_expect_tx(BLOCKS * (weights ? p.width : min(p.tile_rows, p.rows)) * Operand::kRowBytes);
    }
  });
}

DEVICE void load_scales(const SkinnyParams& p, int thread) {
  ScaleChunks chunk;
  for_tiles(p, [&](int row, int column) {
    const int rows = min(p.tile_rows, p.rows - row), w_index = thread / kChunk, w_block = thread % kChunk;
    const int w_row = min(column / Operand::kScaleGroupN + w_index, (p.columns - 1) / Operand::kScaleGroupN);
#pragma unroll 1
    for (int first = 0; first < p.k_blocks; first += kChunk, chunk.advance()) {
      chunk.await_empty();
      cp_async_float_if(w_index < 3 && first + w_block < p.k_blocks,
                    chunk.w(w_block, w_index), p.w_scales.at(0, w_row, first + w_block));
#pragma unroll 1
      for (int own = thread; own < rows; own += kScaleThreads) {
        const float* x = p.x_scales.at(0, row + own, first);
#pragma unroll
        for (int b = 0; b < kChunk; ++b)
          cp_async_float_if(first + b < p.k_blocks, chunk.x(b, own), x + b * p.x_scales.column_stride);
      }
      chunk.full().arrive_after_cp_async();
    }
  });
  cp_async_wait_all();
}

template <int N, int BLOCKS> DEVICE void multiply(const SkinnyParams& p, u32 warp) {
  const bool splits_rows = p.tile_rows > 64;
  const int own_row = (splits_rows ? warp : warp % 4) * kSlabRows, own_column = splits_rows ? 0 : warp / 4 * N;
  Pipeline<BLOCKS> stage(p);
  ScaleChunks chunk;
  for_tiles(p, [&](int row, int column) {
    const u32 offset = u32(column) % Operand::kScaleGroupN + own_column;
    float sum[N / 2] = {};
    bool ready = false;
#pragma unroll 1
    for (u32 first = 0; first < p.k_blocks; first += BLOCKS) {
      WeightScales<N> weights[BLOCKS];
      float partials[BLOCKS][N / 2], top[BLOCKS], bottom[BLOCKS];
      if (!ready) stage.await_full();
      const Pipeline<BLOCKS> used = stage;
      auto start = [&](int b) {
        wgmma_start(partials[b], used.matrix(b, own_row & 64), used.matrix(b, p.tile_rows + own_column));
      };
      start(0);  // the scales load behind it
      const u32 in_chunk = first % kChunk;
      if (in_chunk == 0) chunk.await_full();
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b) {
        const u32 x_scale = chunk.x(in_chunk + b, own_row + lane_index() / 4);
        top[b] = load_float(x_scale), bottom[b] = load_float(x_scale + 8 * 4);
        weights[b].load(chunk.w(in_chunk + b, 0), offset);
      }
      stage.advance();
      ready = stage.full().has_passed(stage.parity);  // if so, the next WGMMAs start without a wait
#pragma unroll
      for (int b = 1; b < BLOCKS; ++b) start(b);
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b) wgmma_wait(partials[b]);
      used.release();
      const bool ends_chunk = in_chunk + BLOCKS == kChunk || first + BLOCKS >= p.k_blocks;
      if (ends_chunk) chunk.release(), chunk.advance();
#pragma unroll
      for (int b = 0; b < BLOCKS; ++b) {
        auto scales = weights[b].times(top[b], bottom[b], offset);
        if (b > 0 && first + b >= p.k_blocks) scales = {};
        scales.add(partials[b], sum);
      }
    }
    const int rows = min(p.tile_rows, p.rows - row) - own_row;
    const Window to{p.out, bool(p.out_aligned), 0, row + own_row, rows, 2 * p.columns};
    if (rows > 0) {
      const u8* slab = shared().staging[0][warp];
      constexpr int kFirst = N < 64 ? N : 64;
      stage_bf16<kFirst>(slab, sum);
      if constexpr (N > kFirst) stage_bf16<N - kFirst>(shared().staging[1][warp], sum + 32);
      copy_slab<4>(to, slab, 2 * (column + own_column), 2 * kFirst);
      if constexpr (N > kFirst)
        copy_slab<4>(to, shared().staging[1][warp], 2 * (column + own_column + kFirst), 2 * (N - kFirst));
    }
    __syncwarp();
  });
}

template <int N, int BLOCKS> DEVICE void skinny_gemm(const SkinnyParams& p) {
  constexpr int kWeightWarp = kMathWarps, kRowWarp = kMathWarps + 1, kFirstScaleWarp = kMathWarps + 2;
  const u32 warp = uniform(threadIdx.x / 32), math_warps = p.tile_rows > 64 || p.width > N ? kMathWarps : kMathWarps / 2;
  if (threadIdx.x == kWeightWarp * 32) prefetch(p.w_map);
  if (threadIdx.x == kRowWarp * 32) prefetch(p.x_map);
  shared().stage_barriers.init(warp, 2, 2, math_warps);
  shared().scale_barriers.init(warp, 4, kScaleThreads, math_warps);
  __syncthreads();
  pdl_wait();
  if (warp < math_warps) multiply<N, BLOCKS>(p, warp);
  else if (warp >= kFirstScaleWarp) load_scales(p, threadIdx.x - kFirstScaleWarp * 32);
  else if (warp >= kWeightWarp && elect_one()) load_operand<BLOCKS>(p, warp == kWeightWarp);
}

// One kernel for each of tiles.SKINNY_KERNELS.
#define KERNEL(N, BLOCKS) \
  extern "C" __global__ void __launch_bounds__(384, 1) skinny_##N##x##BLOCKS(const __grid_constant__ SkinnyParams p) { \
    skinny_gemm<N, BLOCKS>(p); \
  }
KERNEL(16, 4) KERNEL(32, 4) KERNEL(32, 2) KERNEL(48, 2) KERNEL(64, 2) KERNEL(64, 1) KERNEL(96, 1) KERNEL(128, 1)
