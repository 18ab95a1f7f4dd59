// The gradient of each slot's router weight, from its row's partial sums, added in a fixed order.
#include "common/base.cuh"

constexpr int kThreads = 256;

struct SumSlotsParams {
  const float* parts;  // [blocks, rows], from activation_gradient.cu and bias_gradient.cu
  const int* slot_to_row;
  float* out;
  int slots, blocks, rows;
};

extern "C" __global__ void __launch_bounds__(kThreads) sum_slots(const __grid_constant__ SumSlotsParams p) {
  const u32 slot = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait();
  if (slot >= p.slots) return;
  float sum = 0.f;
  if (const int row = p.slot_to_row[slot]; row >= 0)
    for (int block = 0; block < p.blocks; ++block) sum += p.parts[i64(block) * p.rows + row];
  p.out[slot] = sum;
}
