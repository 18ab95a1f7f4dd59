// Tells the host whether some values differ from copies of them that were kept.
#include "common/base.cuh"

constexpr int kThreads = 128;

// Two tables of the same shape, with strides in bytes. They are compared as bits, so a NaN equals itself.
struct Sample {
  View<const u8> values, kept;
  int columns, itemsize;

  DEVICE u32 bits(const View<const u8>& table, int row, int column) const {
    const u8* at = table.at(0, row, column);
    return itemsize == 2 ? *reinterpret_cast<const u16*>(at) : *reinterpret_cast<const u32*>(at);
  }
};

struct FindChangesParams {
  Sample samples[2];
  volatile i64* changed;  // in host memory
};

// A CTA takes one row of both samples.
extern "C" __global__ void __launch_bounds__(kThreads) find_changes(const __grid_constant__ FindChangesParams p) {
  pdl_wait();
#pragma unroll
  for (const Sample& s : p.samples) {
    for (int column = threadIdx.x; column < s.columns; column += kThreads)
      if (s.bits(s.values, blockIdx.x, column) != s.bits(s.kept, blockIdx.x, column)) *p.changed = 1;
  }
}
