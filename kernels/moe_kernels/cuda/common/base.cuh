// What every kernel needs. No system header is included anywhere, so NVRTC compiles without a toolkit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__

constexpr u32 kAllLanes = ~0u;
constexpr int kScaleGroup = 128;  // values that share a scale in what we quantise, along each blocked axis

// A tensor of up to three axes, with strides in units of T: a View of u8 has them in bytes, whatever it holds.
template <class T> struct View {
  T* data;
  i64 group_stride, row_stride, column_stride;
  DEVICE T* at(i64 group, i64 row, i64 column = 0) const {
    return data + group * group_stride + row * row_stride + column * column_stride;
  }
};

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
// Quicker than an integer division, and exact for a dividend below 2^20.
DEVICE u32 small_quotient(u32 a, u32 b) { return (a + 0.5f) * reciprocal(b); }
DEVICE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Kernels use programmatic dependent launch (PDL), so they may start before their predecessor ends. Each calls this
// before it touches global memory. No pointer is marked __restrict__: that would let a load move above the wait.
DEVICE void pdl_wait() {
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}
// Its two halves, for a kernel that needs them apart.
DEVICE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

DEVICE u32 pack_bf16(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u16 pack_fp8(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

// The quantisation recipe, operation for operation as in reference/quantization.py.
struct BlockScale {
  float scale, inverse;
  DEVICE explicit BlockScale(float amax) : scale(__fmul_rn(fmaxf(amax, 1e-30f), 1.f / 448)), inverse(__frcp_rn(scale)) {}
  DEVICE u16 encode(float low, float high) const { return pack_fp8(__fmul_rn(low, inverse), __fmul_rn(high, inverse)); }
};

// Running sums over the first `lanes` lanes that stop growing at `limit`.
DEVICE u32 scan_lanes(u32 value, u32 limit = ~0u, int lanes = 32) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    const u32 before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = min(value + before, limit);
  }
  return value;
}

// The maximum over the lanes whose indices differ only in the bits from FIRST up to, not including, END.
template <int FIRST, int END> DEVICE float max_across_lanes(float value) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}
