// Both of the experts' GEMMs in one launch, for few rows an expert, where reading the weights takes all the time.
//
// Memory would idle while one kernel drains and the next starts. Here weights stream without a break, and only the second
// GEMM's rows wait, for their own expert's tiles of the first. CTAs draw tickets for their tiles, which evens out their
// speeds. A tile waits only for lower tickets, so the CTAs need not all run at once. A row has grouped_gemm.cu's bits.
//
// Defined by the host: OPERAND, a trait in operands.cuh; BIAS; ACTIVATION, a type in activations.cuh; and UP_STRADDLES,
// true where the up rows of a fused gate_up do not start on a block of scales.
#include "sm90/mlp/loads.cuh"

template <int ROWS> using Accumulator = Swapped<ROWS, UP_STRADDLES>;

// Eight rows at a time are turned in shared memory, so that each store fills its sectors.
template <int ROWS> DEVICE void store_sectors(const MlpGemm& g, const Tile& tile, u32 warp, const Accumulator<ROWS>& acc) {
  auto place = [&](u32 run, u32 row) { return shared().turns[warp] + run * 8 + (row + 2 * run) % 8; };  // a run has 8 columns
  const int run = acc.lane % 4, row = acc.lane / 4, column = tile.column + run / 2 * kHalfWidth + warp * 16 + run % 2 * 8;
  u8* to = g.out.at(tile.group, tile.row + row) + 2 * column;
#pragma unroll
  for (int first = 0; first < ROWS; first += 8, to += 8 * g.out.row_stride) {
    auto pair = [&](int half, int i) { return pack_bf16(acc.sum[half][first / 2 + i], acc.sum[half][first / 2 + i + 1]); };
    __syncwarp();
    stmatrix_trans(address_of(place(acc.lane / 8, acc.lane % 8)), pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2));
    __syncwarp();
    if (first + row < tile.rows && column < g.columns) *reinterpret_cast<uint4*>(to) = *place(run, row);
  }
}

// Adds BLOCKS blocks of K, which share one wait for the tensor cores.
template <int BLOCKS, int ROWS> DEVICE void add_blocks(const MlpGemm& g, Accumulator<ROWS>& acc, Pipeline& stage, u32 warp) {
  typename Accumulator<ROWS>::Block blocks[BLOCKS];
  Pipeline used = stage;
#pragma unroll
  for (auto& block : blocks) {
    stage.await_full();
    block.start(acc, g, stage, warp), stage.advance();
  }
#pragma unroll
  for (auto& block : blocks) {
    block.finish();
    used.release(), used.advance();
  }
#pragma unroll
  for (auto& block : blocks) acc.add(block);
}

// Weights that the stages hold as they are multiplied.
struct StagedWeights {
  template <int ROWS> DEVICE void multiply(const MlpGemm& first, int k_blocks, Accumulator<ROWS>& acc, Pipeline& stage, u32 warp) {
    int left = k_blocks;
    if constexpr (ROWS < kShortRows) {  // else the registers hold only one block's partial sums
#pragma unroll 1
      for (; left > 1; left -= 2) add_blocks<2>(first, acc, stage, warp);
    }
#pragma unroll 1
    for (; left > 0; --left) add_blocks<1>(first, acc, stage, warp);
  }
};

template <class Format, bool = Format::kPacked> struct Weights : StagedWeights {};
template <class Format> struct Weights<Format, true> : StreamedWeights<Format> {};

template <int ROWS, class W> DEVICE void multiply_tile(const MlpParams& p, const Tile& tile, W& weights, Pipeline& stage, u32 warp) {
  const int gemm = uniform(tile.gemm);
  const float weight = gemm ? 0.f : weight_of(p.gemms[0], tile, threadIdx.x);
  Accumulator<ROWS> acc;
  acc.load_terms(p.gemms[gemm], tile, warp, is_gated(gemm), gemm);
  weights.multiply(p.gemms[0], p.gemms[gemm].k_blocks, acc, stage, warp);
  acc.add_terms();
  if (gemm) return store_sectors(p.gemms[1], tile, warp, acc);
  store_activated<Activation>(p.gemms[0], p.gate, tile, warp, acc, weight, shared().amaxes);
  named_barrier_sync<kMathWarps * 32>();
  if (threadIdx.x == 0) count_one(p.progress->finished[tile.expert]);
  __syncwarp();
}

DEVICE void multiply(const MlpParams& p, u32 warp) {
  Weights<Operand> weights;
  Pipeline stage;
  for (TileQueue queue; uniform(queue.await_front().gemm) >= 0; queue.pop()) {
    const Tile tile = queue.front();
    const int rows = uniform(tile.rows);
    if (rows <= 16) multiply_tile<16>(p, tile, weights, stage, warp);
    else if (rows <= 32) multiply_tile<32>(p, tile, weights, stage, warp);
    else multiply_tile<64>(p, tile, weights, stage, warp);
  }
}

constexpr int kScaleWarps = Operand::kPacked && Operand::kBlockScales ? 2 : 0;

extern "C" __global__ void __launch_bounds__(Operand::kPacked ? 384 : 320, 1) mlp(const __grid_constant__ MlpParams p) {
  constexpr int kWeightWarp = kMathWarps, kRowWarp = kMathWarps + 1;
  const u32 warp = uniform(threadIdx.x / 32);
  if (warp / 4 == 1 && elect_one()) prefetch(p.gemms[warp / 2 % 2].w_map[warp % 2]);
  if (warp == kWeightWarp) prefetch(p.counts), prefetch(p.progress);
  shared().stage_barriers.init(warp, 0, Operand::kPacked ? 32 : 1 + 2 * 32, kMathWarps);  // TMA, and each lane that copies
  shared().tile_barriers.init(warp, 2, 1, kMathWarps + 1 + kScaleWarps);
  if constexpr (Operand::kPacked) {
    if (warp < 4 && elect_one()) prefetch(p.gemms[warp / 2].group_maps[warp % 2].scales);
    shared().packed_barriers.init(warp, 4, 1, kMathWarps);
    init_barriers(shared().scaled, warp, 6, 2);
  }
  __syncthreads();
  pdl_wait();
  if (Operand::kPacked && warp >= kMathWarps) dealloc_registers<72>();
  // In the order in which a cold launch needs their code; see grouped_gemm.cu.
  if (warp == kWeightWarp) load_weights(p);
  if (uniform(warp) == kRowWarp) load_rows(p);
  if constexpr (kScaleWarps > 0) {
    if (uniform(warp) > kRowWarp) find_block_scales<Operand>(p, warp % 2);
  }
  if (uniform(warp) < kMathWarps) {
    if (Operand::kPacked) alloc_registers<216>();
    multiply(p, warp);
  }
}

struct ClearParams { int* progress; };

extern "C" __global__ void clear(const __grid_constant__ ClearParams p) {
  pdl_wait();
  clear_progress(p.progress);
}
