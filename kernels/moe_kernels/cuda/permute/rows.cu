// Kernels that stream rows: quantisation, permutation and combine.
#include "common/weight_blocks.cuh"
#include "permute/scatter.cuh"
#include "permute/token_sum.cuh"

constexpr int kThreads = 256;
constexpr int kBatch = 8;  // slots whose loads are in flight together

// Splits the flat thread index into a row and one of its `runs` runs; in 32 bits where that will do.
struct Place {
  int row, run;
  DEVICE explicit Place(u32 runs) {
    const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x;
    row = index >> 32 ? index / runs : u32(index) / runs;
    run = index - u64(row) * runs;
  }
};

struct QuantizeScatterParams {
  Scatter scatter;
  const int* slot_to_row;  // [rows, slots]; null: each row stays where it is
  const int* counts;     // optional: of each `capacity` rows, only so many are live
  int capacity;
};

// Reads each row once, and writes it to the row of each of its slots.
extern "C" __global__ void __launch_bounds__(kThreads) quantize_scatter(const __grid_constant__ QuantizeScatterParams p) {
  const Scatter& s = p.scatter;
  const int runs = ceil_div(s.columns, kScaleGroup) * 8;
  const Place at(runs);
  pdl_wait();
  const bool live = at.row < s.rows && (!p.counts || at.row % p.capacity < p.counts[at.row / p.capacity]);
  const int count = live ? s.columns - at.run * 16 : 0;
  const int* slot_to_row = p.slot_to_row + i64(at.row) * s.slots;
  const bool stays = !p.slot_to_row || s.row_to_token;
  const int copies = stays ? min(s.slots, 1) : s.slots;
  int to[kBatch];
  auto load_rows = [&](int first) {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) to[j] = !live || first + j >= copies ? -1 : stays ? at.row : slot_to_row[first + j];
  };
  load_rows(0);
  const Run run = s.read(at.row, at.run, count);
  for (int first = 0; first < copies && count > 0; load_rows(first += kBatch)) {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) if (to[j] >= 0) s.write(to[j], at.run, run);
  }
  if (!live || !s.row_weights) return;
  for (int slot = at.run; slot < s.slots; slot += runs) {
    const float weight = s.weight(at.row, slot);
    if (slot_to_row[slot] >= 0) s.record(slot_to_row[slot], at.row, weight);
  }
}

struct QuantizeBlocksParams {
  View<const u8> x;  // strides in bytes
  View<u8> out;
  View<float> out_scales;
  int rows, columns;
  Type x_type;
};

// One CTA quantises one 128x128 block.
extern "C" __global__ void __launch_bounds__(kThreads) quantize_blocks(const __grid_constant__ QuantizeBlocksParams p) {
  const BlockPlace at(p.rows, p.columns);
  pdl_wait();
  uint4 bits[4];
  const float scale = quantize_block(p.x, p.x_type, p.rows, p.columns, at, bits);
  store_block(p.out, p.out_scales, p.rows, p.columns, at, bits, scale);
}

struct CombineParams {
  View<const u8> y;  // BF16 rows that start on 16 bytes and are padded to 16 bytes; strides in bytes
  View<u8> out;      // strides in bytes
  const int* slot_to_row;
  int rows, columns, slots;
  Type out_type;
};

// Sums each token's rows in FP32, in the order of its slots. The bounds leave registers for a whole batch.
extern "C" __global__ void __launch_bounds__(kThreads, 4) combine_rows(const __grid_constant__ CombineParams p) {
  const Place at(ceil_div(p.columns, 8));
  pdl_wait();
  if (at.row >= p.rows) return;
  float sum[8] = {};
  add_rows(sum, p.y, p.slot_to_row + i64(at.row) * p.slots, p.slots, at.run);
  store_run(p.out.at(0, at.row, at.run * 8), p.out.column_stride, p.columns - at.run * 8, p.out_type, sum);
}
