// The activations, as functors; reference/activations.py specifies them. Each keeps a NaN, and gives 0 for zeros.
// kHalves says how many values of the first GEMM make one result: gate and up, or up alone.
#pragma once
#include "common/base.cuh"

DEVICE float quick_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// silu(gate) * up, for a GEMM's epilogue. silu(g) = g/2 * (1 + tanh(g/2)) takes one special-function call, not two.
struct Swiglu {
  static constexpr int kHalves = 2;
  DEVICE float operator()(float gate, float up) const {
    const float half = __fmul_rn(0.5f, gate);
    return __fmul_rn(__fmaf_rn(half, quick_tanh(half), half), up);
  }
};

// SwiGLU with the numbers of a `Gate`.
struct ClampedSwiglu {
  static constexpr int kHalves = 2;
  float alpha, limit, shift;
  DEVICE float operator()(float gate, float up) const {
    // Comparisons keep a NaN, which fminf would turn into the limit.
    const float g = gate > limit ? limit : gate, u = fabsf(up) > limit ? copysignf(limit, up) : up;
    return g * reciprocal(1.f + __expf(-alpha * g)) * (u + shift);
  }
};

// gelu(gate) * up. For a negative gate 1 + erf would cancel, and erfc does not.
struct Geglu {
  static constexpr int kHalves = 2;
  DEVICE float operator()(float gate, float up) const { return 0.5f * gate * erfcf(-0.70710678f * gate) * up; }
};

// With GELU's tanh approximation, as (1 + tanh(z)) / 2 = sigmoid(2z), which does not cancel either.
struct GegluTanh {
  static constexpr int kHalves = 2;
  DEVICE float operator()(float gate, float up) const {
    const float twice_z = 1.59576912f * gate * (1.f + 0.044715f * gate * gate);
    return gate * reciprocal(1.f + __expf(-twice_z)) * up;
  }
};

struct Relu2 {
  static constexpr int kHalves = 1;
  DEVICE float operator()(float up) const { return up < 0.f ? 0.f : up * up; }
};
