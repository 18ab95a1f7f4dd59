// The transposed operands of a backward pass: Hopper's tensor cores take FP8 only with K along the rows.
#include "common/weight_blocks.cuh"
#include "elementwise/bands.cuh"

struct FindKBlocksParams {
  const int* counts;
  KBlock* table;
  int *sizes, *owners;
  int experts, capacity, masked, k_blocks;
};

// A warp for each K block. Counts are cut to the tensors as in sm90/gemm/schedule.cuh.
extern "C" __global__ void __launch_bounds__(kThreads) find_k_blocks(const __grid_constant__ FindKBlocksParams p) {
  const int own = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  pdl_wait();
  if (own >= p.k_blocks) return;
  u32 rows_before = 0, before = 0;
  for (int expert = lane_index(); expert - lane_index() < p.experts; expert += 32) {
    int rows = expert < p.experts ? min(max(p.counts[expert], 0), p.capacity) : 0, start = u32(expert) * p.capacity;
    if (!p.masked) {
      const u32 end = min(rows_before + scan_lanes(rows, p.capacity), u32(p.capacity));
      const u32 previous_end = __shfl_up_sync(kAllLanes, end, 1);
      start = lane_index() ? previous_end : rows_before;
      rows = end - start, rows_before = __shfl_sync(kAllLanes, end, 31);
    }
    const int k_blocks = ceil_div(rows, kKBlockRows), end = before + scan_lanes(k_blocks), first = end - k_blocks;
    const int skipped = (own - first) * kKBlockRows;
    if (first <= own && own < end) p.table[own] = {start + skipped, min(kKBlockRows, rows - skipped)}, p.owners[own] = expert;
    if (own == 0 && expert < p.experts) p.sizes[expert] = k_blocks * kKBlockRows;
    before = __shfl_sync(kAllLanes, end, 31);
  }
  if (own >= before && lane_index() == 0) p.table[own] = {}, p.owners[own] = 0;
}

// Gathers rows with 1x128 scales, and quantises them again with 128x1.
extern "C" __global__ void __launch_bounds__(kThreads, 2) transpose_rows(const __grid_constant__ TransposeRowsParams p) {
  const Band band(p);
  if (band.k_block.rows) band.for_each_block(p, [] {}, [](int) {}, [&](int block, const float (&v)[4][16]) { band.store(p, block, v); });
}

struct TransposeBlocksParams {
  View<const u8> x;  // strides in bytes; FP8 has aligned rows
  View<const float> x_scales;  // only beside FP8
  View<u8> out;  // in whole blocks
  View<float> out_scales;
  View<u8> plain;  // optional: gets the FP8 weights as they are before the transposition
  View<float> plain_scales;
  int rows, columns;
  Type x_type;
};

// One CTA transposes one 128x128 block of weights, which it first quantises unless they are FP8. Zeros fill it up.
extern "C" __global__ void __launch_bounds__(kThreads) transpose_blocks(const __grid_constant__ TransposeBlocksParams p) {
  __shared__ Square square;
  const BlockPlace at(p.rows, p.columns);
  pdl_wait();
  uint4 bits[4];
  float scale;
  if (p.x_type == kBytes) {
    scale = *p.x_scales.at(at.group, at.block_row, at.block_column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool inside = at.row(i) < p.rows && at.column < p.columns;
      bits[i] = inside ? __ldcs(reinterpret_cast<const uint4*>(p.x.at(at.group, at.row(i)) + at.column)) : uint4{};
    }
  } else {
    scale = quantize_block(p.x, p.x_type, p.rows, p.columns, at, bits);
  }
  if (p.plain.data) store_block(p.plain, p.plain_scales, p.rows, p.columns, at, bits, scale);
  if (threadIdx.x == 0) *p.out_scales.at(at.group, at.block_column, at.block_row) = scale;
#pragma unroll
  for (int i = 0; i < 4; ++i) *reinterpret_cast<uint4*>(square.run(at.row(i) % kScaleGroup, threadIdx.x % 8)) = bits[i];
  __syncthreads();

  u32 words[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] = square.own_word(i);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    auto pair = [&](int i) { return __byte_perm(words[i], words[i + 1], 0x40 + 0x11 * c); };
    auto word = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
    const int column = at.block_column * kScaleGroup + first_own_column() + c;
    *reinterpret_cast<uint4*>(p.out.at(at.group, column) + at.block_row * kScaleGroup + row_group() * 16) =
        column < p.columns ? uint4{word(0), word(4), word(8), word(12)} : uint4{};
  }
}
