// The gradient of each slot's router weight, from its row's partial sums, added in a fixed order.
#include "common/base.cuh"

constexpr int kThreads = 256, kInFlight = 16;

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
  const int row = p.slot_to_row[slot];
#pragma unroll 1
  for (int first = 0; first < p.blocks && row >= 0; first += kInFlight) {
    float parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) parts[i] = first + i < p.blocks ? p.parts[i64(first + i) * p.rows + row] : 0.f;
#pragma unroll
    for (const float part : parts) sum += part;
  }
  p.out[slot] = sum;
}
