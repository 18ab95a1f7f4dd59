// How the strips of slot_gemms.cu pass through the stages.
#pragma once
#include "sm90/slots/params.cuh"

DEVICE int k_blocks_of(const SlotGemm& g) { return u32(g.depth + Operand::kBlockK - 1) / Operand::kBlockK; }
DEVICE int offset_of(const SlotGemm& g, const Work& work) { return UP_STRADDLES ? work.half * g.up_offset : 0; }

// The next launch starts when so many stages are left to load, so that its weights follow these without a gap.
constexpr int kLeadStages = 3;

// The whole warp calls this.
DEVICE void load_strips(const SlotGemm& g, const Work& work) {
  const int k_blocks = k_blocks_of(g), offset = offset_of(g, work), lane = lane_index();
  const u64 policy = cache_policy(g.weights_read_once);
  const TensorMap& map = g.w_map[work.half];
  const View<const float>& w_scales = g.w_scales[work.half];
  Stage stage;
#pragma unroll 1
  for (int column = work.column; column < work.end; column += kStrip) {
    const float* scales = w_scales.at(work.expert, min(column + offset + lane % 2 * (kStrip - 1), g.columns - 1 + offset) / kScaleGroup);
#pragma unroll 1
    for (int block = 0; block < k_blocks; block += 2, stage.advance(g, block)) {
      if (column + kStrip >= work.end && block + 2 * kLeadStages >= k_blocks) let_next_start();
      stage.await_empty();
      if (elect_one()) {
        if constexpr (Operand::kPacked) {
          if (starts_box(block)) load_box(stage, 0, g.group_maps[work.half], block, column & -kScaleGroup, work.expert);
          tma_load(stage.values(0), map, {block * Operand::kBlockK / 2, column, work.expert}, stage.full(), policy);
        } else {
#pragma unroll
          for (int i = 0; i < 2; ++i) tma_load(stage.values(i * kStrip), map, {(block + i) * Operand::kRowBytes, column, work.expert}, stage.full(), policy);
        }
        stage.full().arrive_expect_tx(Operand::kPacked && !starts_box(block) ? kStripBytes : kStageBytes);
      }
      __syncwarp();
      if constexpr (kLoadsBlockScales) {
        const int own = block + lane / 2;
        cp_async_float_if(lane < 4 && own < k_blocks, stage.block_scale(own, lane % 2), scales + own * w_scales.column_stride);
        stage.full().arrive_after_cp_async();
      }
    }
  }
  let_next_start();
  cp_async_wait_all();
}

// A warp of its own does this for 4-bit weights.
template <class Format> DEVICE void find_strips_scales(const SlotGemm& g, const Work& work) {
  Stage stage;
#pragma unroll 1
  for (int column = work.column; column < work.end; column += kStrip) {
#pragma unroll 1
    for (int block = 0; block < k_blocks_of(g); block += 2, stage.advance(g, block)) find_stage_scales<Format>(stage, block, 0);
  }
}

// The products of a stage's two blocks with a matrix of eight of the row's blocks. A lane has two weight rows, eight apart.
struct Products {
  float partial[2][4], scales[2][2];  // by block

  template <class Format> DEVICE void multiply(const Stage& stage, int block, MatrixDescriptor x, const LanePlaces& own, int in_block) {
    (kFindsScales ? stage.scaled() : stage.full()).wait(stage.parity);
    if constexpr (Format::kPacked) {
      PackedRows<Format, Shared> rows[2];
      Fragments fragments[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) rows[i].read(stage, block + i, 0, own), scales[i][0] = rows[i].scales[0], scales[i][1] = rows[i].scales[1];
#pragma unroll
      for (int i = 0; i < 2; ++i) rows[i].convert(fragments[i]), wgmma_start(partial[i], fragments[i], x);
#pragma unroll
      for (int i = 0; i < 2; ++i) wgmma_wait(partial[i]), fragments[i].end_use();
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) wgmma_start(partial[i], stage.matrix(i), x);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int next = UP_STRADDLES && in_block + i % 2 * 8 >= kScaleGroup;
        scales[i / 2][i % 2] = Format::kBlockScales ? load_float(stage.block_scale(i / 2, next)) : 1.f;
      }
      wgmma_wait(partial[0]), wgmma_wait(partial[1]);
    }
    __syncwarp();
    stage.release();
  }
};

// The math warps call `store(column, result)`, in one lane for each column. `weight` multiplies the bias.
template <class Store> DEVICE void multiply_strips(const SlotGemm& g, const Work& work, float weight, Store store) {
  const int k_blocks = k_blocks_of(g), which = lane_index() % 2;
  const LanePlaces own(uniform(threadIdx.x / 32));
  Stage stage;
#pragma unroll 1
  for (int first = work.column; first < work.end; first += kStrip) {
    const int column = first + own.row + 8 * which, in_block = (first + offset_of(g, work)) % kScaleGroup + own.row;
    const TermsAt terms(g.terms[work.half], work.expert, column, g.columns);
    const float row_scale = terms.scale_of(0), bias = terms.bias_of(0);
    float sums[2] = {};
    stage.first_row = first % kScaleGroup;
#pragma unroll 1
    for (int block = 0; block < k_blocks; block += 2, stage.advance(g, block)) {
      const float2 x_scales = load_float2(address_in(shared().x_scales, block));
      Products products;
      products.multiply<Operand>(stage, block, {row_in_shared(g), u32(block & -8)}, own, in_block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {  // of the matrix's rows, only the block's own counts
        const float partial = __shfl_sync(kAllLanes, products.partial[i / 2][i % 2 * 2 + i / 2], block / 2, 4);
        const float sum = __fmaf_rn(__fmul_rn(i / 2 ? x_scales.y : x_scales.x, products.scales[i / 2][i % 2]), partial, sums[i % 2]);
        if (block + i / 2 < k_blocks) sums[i % 2] = sum;
      }
    }
    if (lane_index() % 4 < 2 && column < g.columns) store(column, with_terms(which ? sums[1] : sums[0], row_scale, bias, weight));
    __syncwarp();
  }
}
