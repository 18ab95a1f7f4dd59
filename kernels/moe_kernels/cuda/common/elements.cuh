// Runs of floats whose type is a run-time value. The kernels that use this are bound by memory, so the
// branch is free, and no input type can trigger a compile.
#pragma once
#include "common/base.cuh"

enum Type : int { kBf16, kFp16, kFp32, kBytes };  // mirrors jit.arguments.TYPES

DEVICE float widen(u16 bits, Type type) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return type == kBf16 ? __uint_as_float(u32(bits) << 16) : value;
}

DEVICE u16 narrow(float value, Type type) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return type == kBf16 ? u16(pack_bf16(value, 0.f)) : half;
}

DEVICE bool aligned(const void* pointer) { return reinterpret_cast<u64>(pointer) % 16 == 0; }

DEVICE void widen_bf16(uint4 bits, float* to) {
  const u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) to[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
}

// Strides are in bytes.
DEVICE float load_element(const u8* at, Type type) {
  return type == kFp32 ? *reinterpret_cast<const float*>(at) : widen(*reinterpret_cast<const u16*>(at), type);
}

// Reads the first `count` of 16 values, and zeros for the rest.
DEVICE void load_run(float (&v)[16], const u8* at, i64 stride, int count, Type type) {
  if (type == kBf16 && stride == 2 && count >= 16 && aligned(at)) {
    const uint4 low = reinterpret_cast<const uint4*>(at)[0], high = reinterpret_cast<const uint4*>(at)[1];
    widen_bf16(low, v), widen_bf16(high, v + 8);
  } else if (type == kFp32 && stride == 4 && count >= 16 && aligned(at)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(at)[i];
      v[4 * i] = four.x, v[4 * i + 1] = four.y, v[4 * i + 2] = four.z, v[4 * i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) v[i] = i < count ? load_element(at + i * stride, type) : 0.f;
  }
}

// Writes the first `count` of 8 values.
DEVICE void store_run(u8* at, i64 stride, int count, Type type, const float (&v)[8]) {
  if (type == kBf16 && stride == 2 && count >= 8 && aligned(at)) {
    *reinterpret_cast<uint4*>(at) = {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7])};
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i >= count) break;
    if (type == kFp32) *reinterpret_cast<float*>(at + i * stride) = v[i];
    else *reinterpret_cast<u16*>(at + i * stride) = narrow(v[i], type);
  }
}
