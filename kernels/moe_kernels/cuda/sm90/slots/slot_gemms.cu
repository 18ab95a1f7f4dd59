// A whole layer in two launches, for so few tokens that each slot can read its expert's weights on its own.
//
// Nothing is sorted, and a CTA's work is as little as 64 weight rows, so all SMs have some however narrow the experts are.
// K is not split, and each CTA quantises its own copy of its row, so a token has grouped_gemm.cu's bits. The second launch
// starts beside the first, and fills its stages while it waits.
//
// Defined by the host: as for fused_mlp.cu.
#include "permute/token_sum.cuh"
#include "sm90/slots/strips.cuh"

// `make(run, count)` gives the row's runs of 16 values. Whole warps call it.
template <class Make> DEVICE void stage_row(const SlotGemm& g, Make make) {
  const int runs = k_blocks_of(g) * 8;
#pragma unroll 1
  for (int run = threadIdx.x; run - lane_index() < runs; run += kMathThreads) {
    const Run made = make(run, g.depth - run * 16);
    if (run < runs) store_uint4(address_of(row_in_shared(g)) + swizzled(run / 8, run % 8), made.values);
    if (run < runs && run % 8 == 0) shared().x_scales[run / 8] = made.scale;
  }
  fence_async_proxy();
  named_barrier_sync<kMathThreads>();
}

// `sums` are those of the first half.
DEVICE Run activate(const SlotParams& p, const float* sums, int count, float weight) {
  float halves[Activation::kHalves][16] = {}, values[16];
#pragma unroll
  for (int i = 0; i < Activation::kHalves * 4; ++i) {
    const float4 four = count > 0 ? __ldcg(reinterpret_cast<const float4*>(sums + i / 4 * p.gemm.depth) + i % 4) : float4{};
    float* to = halves[i / 4] + i % 4 * 4;
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i] = activated<Activation>(p.gate, halves, 0, i);
  const BlockScale block(max_across_lanes<1, 8>(amax_of(values)));
  return {encode_run(block, values), __fmul_rn(block.scale, weight)};
}

// Whether all of the token's other slots have stored this part.
DEVICE bool arrives_last(const SlotParams& p, const Work& work) {
  named_barrier_sync<kMathThreads>();
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(shared().arrived) : "l"(p.arrived + work.token * p.gemm.parts + work.part) : "memory");
  __syncwarp();
  named_barrier_sync<kMathThreads>();
  return shared().arrived + 1 == __popc(work.live);
}

// As `combine_rows`.
DEVICE void combine_part(const SlotParams& p, const Work& work) {
  const int columns = p.gemm.columns, slots = p.tokens.slots;
  for (int column = work.column + threadIdx.x * 8; column < work.end; column += kMathThreads * 8) {
    const u16* rows = p.rows + i64(work.token) * slots * columns + column;
    float sum[8] = {};
    add_rows<10>(sum, slots, [&](int slot) { return work.live >> slot & 1 ? slot : -1; },
                 [&](int row) { return __ldcg(reinterpret_cast<const uint4*>(rows + row * columns)); });
    store_run(p.out.at(0, work.token, column), p.out.column_stride, 8, p.out_type, sum);
  }
}

constexpr int kLoadingWarp = kMathThreads / 32, kThreads = kMathThreads + 32 * (1 + kFindsScales);

DEVICE void set_up(const SlotGemm& g, const Work& work) {
  const u32 warp = uniform(threadIdx.x / 32);
  if (warp == kLoadingWarp && elect_one()) {
    prefetch(g.w_map[work.half]);
    if (Operand::kPacked) prefetch(g.group_maps[work.half].scales);
  }
  shared().stage_barriers.init(warp, 0, kLoadsBlockScales ? 1 + 32 : 1, kMathThreads / 32);  // TMA, and each lane that copies
  if (kFindsScales) init_barriers(shared().scaled, warp, 2, 1);
  __syncwarp();
}

// Returns true in the math warps. The others have then done their work.
DEVICE bool take_roles(const SlotGemm& g, const Work& work) {
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp == kLoadingWarp) load_strips(g, work);
  if constexpr (kFindsScales) {
    if (warp > kLoadingWarp) find_strips_scales<Operand>(g, work);
  }
  if (warp < kLoadingWarp) RowTables<Operand, Shared>::set_up<kMathThreads>();
  return warp < kLoadingWarp;
}

extern "C" __global__ void __launch_bounds__(kThreads, Operand::kPacked ? 3 : 5) first_by_slot(const __grid_constant__ SlotParams p) {
  const SlotGemm& g = p.gemm;
  Work work(p);
  set_up(g, work);
  p.expert_map.prefetch_table();
  await_previous();  // and only then may the second launch start, which reads the ids and the weights at once
  for (int column = threadIdx.x * 64; column < g.depth; column += kThreads * 64) prefetch(p.tokens.x.at(0, work.token, column));
  work.find_expert<true>(p);
  for (int i = threadIdx.x; i < p.counters && blockIdx.x == 0; i += kThreads) p.arrived[i] = 0;
  if (work.expert < 0 || !take_roles(g, work)) return;
  if (p.load && work.half + work.part + threadIdx.x == 0) atomicAdd(p.load + work.expert, 1ull);
  __syncwarp();
  stage_row(g, [&](int run, int count) { return read_run(p.tokens, work.token, run, count); });
  float* sums = p.sums + (i64(work.slot) * Activation::kHalves + work.half) * g.columns;
  multiply_strips(g, work, 1.f, [&](int column, float sum) { sums[column] = sum; });
}

extern "C" __global__ void __launch_bounds__(kThreads, Operand::kPacked ? 3 : 5) second_by_slot(const __grid_constant__ SlotParams p) {
  const SlotGemm& g = p.gemm;
  Work work(p);
  set_up(g, work);
  let_next_start();
  work.find_expert<false>(p);
  if (work.expert >= 0) {
    if (!take_roles(g, work)) return;
    const float weight = slot_weight(p.tokens, work.token, work.own);
    const float* sums = p.sums + i64(work.slot) * Activation::kHalves * g.depth;
    await_previous();
    stage_row(g, [&](int run, int count) { return activate(p, sums + run * 16, count, weight); });
    multiply_strips(g, work, weight, [&](int column, float sum) { p.rows[i64(work.slot) * g.columns + column] = pack_bf16(sum, 0.f); });
    if (!arrives_last(p, work)) return;
  } else {  // a token without experts gets its zeros from its first slot
    if (work.live || work.own || threadIdx.x >= kMathThreads) return;
    await_previous();
  }
  combine_part(p, work);
}
