// The activations; reference/activations.py specifies them. Each keeps a NaN, and gives 0 for zeros.
// kHalves says how many values of the first GEMM make one result: gate and up, or up alone.
#pragma once
#include "common/base.cuh"

struct Gate { float alpha, limit, shift; };  // only ClampedSwiglu reads it

DEVICE float quick_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// With h = gate / 2, each of these curves is h + h * tanh(z(h)), which takes one special-function call.
struct SiluCurve {
  static DEVICE float z(const Gate&, float h) { return h; }
  static DEVICE float slope_of_z(const Gate&, float) { return 1.f; }
};

struct ScaledSiluCurve {
  static DEVICE float z(const Gate& gate, float h) { return __fmul_rn(gate.alpha, h); }
  static DEVICE float slope_of_z(const Gate& gate, float) { return gate.alpha; }
};

struct TanhGeluCurve {
  static constexpr float kLinear = 1.59576912f, kCubic = 0.28541926f;
  static DEVICE float z(const Gate&, float h) { return __fmul_rn(h, __fmaf_rn(kCubic, __fmul_rn(h, h), kLinear)); }
  static DEVICE float slope_of_z(const Gate&, float h) { return fmaf(3 * kCubic, h * h, kLinear); }
};

// A minimax fit, within 2.6e-5 of GELU; the tanh form is within 4.7e-4. erfc would take several times as many
// instructions, while the tensor cores wait. The polynomial is held where tanh has long reached 1, as it turns later.
struct GeluCurve {
  static constexpr float kLinear = 1.59501576f, kCubic = 0.29604518f, kQuintic = -0.01124854f;
  static DEVICE float square(float h) { return fminf(__fmul_rn(h, h), 12.f); }
  static DEVICE float z(const Gate&, float h) {
    return __fmul_rn(h, __fmaf_rn(__fmaf_rn(kQuintic, square(h), kCubic), square(h), kLinear));
  }
  static DEVICE float slope_of_z(const Gate&, float h) { return fmaf(fmaf(5 * kQuintic, square(h), 3 * kCubic), square(h), kLinear); }
};

// curve(gate) * up. With CLAMPS it has a Gate's limit and shift.
template <class Curve, bool CLAMPS = false> struct Gated {
  static constexpr int kHalves = 2;
  static constexpr bool kClamps = CLAMPS;

  static DEVICE float of(const Gate& numbers, float gate, float up) {
    if constexpr (CLAMPS) {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(numbers.limit));
      asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(up) : "f"(numbers.limit));
      up = __fadd_rn(up, numbers.shift);
    }
    const float half = __fmul_rn(0.5f, gate);
    return __fmul_rn(__fmaf_rn(half, quick_tanh(Curve::z(numbers, half)), half), up);
  }

  // For values that are clamped already. Returns the activation, and writes the gradients of gate and up, given its own.
  static DEVICE float differentiate(const Gate& numbers, float half_gate, float up, float gradient, float (&halves)[2]) {
    const float tanh = quick_tanh(Curve::z(numbers, half_gate));
    const float sigmoid = fmaf(0.5f, tanh, 0.5f), curve = fmaf(half_gate, tanh, half_gate);
    if constexpr (CLAMPS) up += numbers.shift;
    halves[0] = gradient * up * fmaf(curve * Curve::slope_of_z(numbers, half_gate), 1.f - sigmoid, sigmoid);
    halves[1] = gradient * curve;
    return curve * up;
  }
};

using Swiglu = Gated<SiluCurve>;
using ClampedSwiglu = Gated<ScaledSiluCurve, true>;
using Geglu = Gated<GeluCurve>;
using GegluTanh = Gated<TanhGeluCurve>;

struct Relu2 {
  static constexpr int kHalves = 1;
  static constexpr bool kClamps = false;

  static DEVICE float relu(float up) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(up));
    return up;
  }
  static DEVICE float of(float up) { return __fmul_rn(relu(up), up); }
  static DEVICE float differentiate(float up, float gradient, float& half) {
    half = (gradient + gradient) * relu(up);
    return of(up);
  }
};

// A tile's two halves of weight rows yield this many blocks of 128 results: one of gate and up, or one each.
template <class Activation> constexpr int kBlocksOf = 2 / Activation::kHalves;

template <class Activation, int HALVES, int N>
DEVICE float activated(const Gate& numbers, const float (&sum)[HALVES][N], int block, int i) {
  if constexpr (Activation::kHalves == 2) return Activation::of(numbers, sum[0][i], sum[1][i]);
  else return Activation::of(sum[block][i]);
}
