// Weights in 128x128 blocks. A CTA of 256 threads takes one, and each thread a run of 16 values in four of its rows.
#pragma once
#include "common/quantize.cuh"

struct BlockPlace {
  int group, block_row, block_column, column;
  DEVICE BlockPlace(int rows, int columns) {
    const int across = ceil_div(columns, kScaleGroup), down = ceil_div(rows, kScaleGroup);
    block_column = blockIdx.x % across, block_row = blockIdx.x / across % down, group = blockIdx.x / across / down;
    column = block_column * kScaleGroup + threadIdx.x % 8 * 16;
  }
  DEVICE int row(int i) const { return block_row * kScaleGroup + threadIdx.x / 8 + 32 * i; }
};

// Returns the block's scale. `x` has strides in bytes, and counts as zero past its ends.
DEVICE float quantize_block(const View<const u8>& x, Type type, int rows, int columns, const BlockPlace& at, uint4 (&bits)[4]) {
  constexpr int kWarps = 8;
  __shared__ float amaxes[kWarps];
  float v[4][16], amax = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    load_run(v[i], x.at(at.group, at.row(i), at.column), x.column_stride, at.row(i) < rows ? columns - at.column : 0, type);
    amax = fmaxf(amax, amax_of(v[i]));
  }
  amax = max_across_lanes<1, 32>(amax);
  if (lane_index() == 0) amaxes[threadIdx.x / 32] = amax;
  __syncthreads();
  const BlockScale block(max_across_lanes<1, kWarps>(amaxes[lane_index() % kWarps]));
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = encode_run(block, v[i]);
  return block.scale;
}

// `out` has aligned rows, into whose padding a row's last run may reach.
DEVICE void store_block(const View<u8>& out, const View<float>& out_scales, int rows, int columns, const BlockPlace& at,
                        const uint4 (&bits)[4], float scale) {
  if (threadIdx.x == 0) *out_scales.at(at.group, at.block_row, at.block_column) = scale;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (at.row(i) < rows && at.column < columns) *reinterpret_cast<uint4*>(out.at(at.group, at.row(i)) + at.column) = bits[i];
}
