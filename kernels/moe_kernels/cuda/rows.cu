// Kernels that stream rows: quantisation, permutation and combine.
// FP8 outputs have rows that start on 16 bytes and are padded to 16 bytes, so every store is a whole vector.
#include "elements.cuh"

constexpr int kThreads = 256;
constexpr int kBatch = 8;  // slots whose loads are in flight together

DEVICE float peak_of(const float (&v)[16]) {
  float peak = 0.f;
#pragma unroll
  for (int i = 0; i < 16; ++i) peak = fmaxf(peak, fabsf(v[i]));
  return peak;
}

DEVICE uint4 encode_run(const BlockScale& block, const float (&v)[16]) {
  auto word = [&](int i) { return block.encode(v[i], v[i + 1]) | u32(block.encode(v[i + 2], v[i + 3])) << 16; };
  return {word(0), word(4), word(8), word(12)};
}

// Splits the flat thread index into a row and one of its `runs` runs; in 32 bits where that will do.
struct Place {
  int row, run;
  DEVICE explicit Place(u32 runs) {
    const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x;
    row = index >> 32 ? index / runs : u32(index) / runs;
    run = index - u64(row) * runs;
  }
};

struct SpreadParams {
  View<const u8> x;  // strides in bytes
  View<const float> x_scales;  // only beside kBytes, and optional
  View<const u8> weights;      // [rows, slots], strides in bytes; optional
  View<u8> out;
  View<float> out_scales;
  float* out_weights;
  const int* positions;  // [rows, slots]; null: each row stays where it is
  const int* counts;     // optional: of each `capacity` rows, only so many are live
  int rows, columns, slots, capacity;
  Type x_type, weights_type;
};

// Reads each row once, quantises it in 1x128 blocks unless it is bytes already, and writes it to each of its positions.
extern "C" __global__ void __launch_bounds__(kThreads) spread_rows(const __grid_constant__ SpreadParams p) {
  const int runs = ceil_div(p.columns, kBlock) * 8;
  const Place at(runs);
  const int column = at.run * 16;
  await_previous_kernel();
  const bool live = at.row < p.rows && (!p.counts || at.row % p.capacity < p.counts[at.row / p.capacity]);
  const int count = live ? p.columns - column : 0;
  const int* positions = p.positions + i64(at.row) * p.slots;
  int to[kBatch];
  auto load_positions = [&](int first) {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) to[j] = !live || first + j >= p.slots ? -1 : p.positions ? positions[first + j] : at.row;
  };
  load_positions(0);

  uint4 values = {};
  float scale = 0.f;
  if (p.x_type == kBytes) {
    if (count > 0) values = *reinterpret_cast<const uint4*>(p.x.at(0, at.row, column));
    if (count > 0 && p.x_scales.data) scale = *p.x_scales.at(0, at.row, at.run / 8);
  } else {
    float v[16];
    load_run(v, p.x.at(0, at.row, column), p.x.column_stride, count, p.x_type);
    const BlockScale block(max_across_lanes<1, 8>(peak_of(v)));
    values = encode_run(block, v), scale = block.scale;
  }

  for (int first = 0; first < p.slots && count > 0; load_positions(first += kBatch)) {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (to[j] < 0) continue;
      *reinterpret_cast<uint4*>(p.out.at(0, to[j]) + column) = values;
      if (at.run % 8 == 0 && p.out_scales.data) *p.out_scales.at(0, to[j], at.run / 8) = scale;
    }
  }
  if (!live || !p.weights.data) return;
  for (int slot = at.run; slot < p.slots; slot += runs) {
    const float weight = load_element(p.weights.at(0, at.row, slot), p.weights_type);
    if (positions[slot] >= 0) p.out_weights[positions[slot]] = weight;
  }
}

struct BlockParams {
  View<const u8> x;  // strides in bytes
  View<u8> out;
  View<float> out_scales;
  int rows, columns;
  Type x_type;
};

// One CTA quantises one 128x128 block.
extern "C" __global__ void __launch_bounds__(kThreads) quantize_blocks(const __grid_constant__ BlockParams p) {
  __shared__ float peaks[kThreads / 32];
  const int across = ceil_div(p.columns, kBlock), down = ceil_div(p.rows, kBlock);
  const int block_column = blockIdx.x % across, block_row = blockIdx.x / across % down, group = blockIdx.x / across / down;
  const int column = block_column * kBlock + threadIdx.x % 8 * 16, first = block_row * kBlock + threadIdx.x / 8;
  await_previous_kernel();
  float v[4][16], peak = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first + 32 * i;
    load_run(v[i], p.x.at(group, row, column), p.x.column_stride, row < p.rows ? p.columns - column : 0, p.x_type);
    peak = fmaxf(peak, peak_of(v[i]));
  }
  peak = max_across_lanes<1, 32>(peak);
  if (lane_index() == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  const BlockScale block(max_across_lanes<1, kThreads / 32>(peaks[lane_index() % (kThreads / 32)]));
  if (threadIdx.x == 0) *p.out_scales.at(group, block_row, block_column) = block.scale;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first + 32 * i;
    if (row < p.rows && column < p.columns) *reinterpret_cast<uint4*>(p.out.at(group, row) + column) = encode_run(block, v[i]);
  }
}

struct CombineParams {
  View<const u8> y;  // BF16 rows that start on 16 bytes and are padded to 16 bytes; strides in bytes
  View<u8> out;      // strides in bytes
  const int* positions;
  int rows, columns, slots;
  Type out_type;
};

// Sums each token's rows in FP32, in the order of its slots. The bounds leave registers for a whole batch.
extern "C" __global__ void __launch_bounds__(kThreads, 4) combine_rows(const __grid_constant__ CombineParams p) {
  const Place at(ceil_div(p.columns, 8));
  await_previous_kernel();
  if (at.row >= p.rows) return;
  const int* positions = p.positions + i64(at.row) * p.slots;
  float sum[8] = {};
  for (int first = 0; first < p.slots; first += kBatch) {
    int from[kBatch];
    uint4 bits[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) from[j] = first + j < p.slots ? positions[first + j] : -1;
#pragma unroll
    for (int j = 0; j < kBatch; ++j) bits[j] = from[j] < 0 ? uint4{} : reinterpret_cast<const uint4*>(p.y.at(0, from[j]))[at.run];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      float v[8];
      widen_bf16(bits[j], v);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] += v[i];
    }
  }
  store_run(p.out.at(0, at.row, at.run * 8), p.out.column_stride, p.columns - at.run * 8, p.out_type, sum);
}
