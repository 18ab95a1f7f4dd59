// The activation's inputs that the forward pass saves for the backward pass, in FP8.
#pragma once
#include "common/activations.cuh"

// Where a column lies in a block of them. In this order a lane of a tall tile
// holds whole runs of 16 bytes, and stores them with no exchange.
DEVICE int saved_place(int column) { return column / 64 * 64 + column / 2 % 4 * 16 + column / 8 % 8 * 2 + column % 2; }

// FP8 would round a value across a Gate's limit. So one that was clamped is saved as the largest code, and the others
// are scaled to end at the code below it.
constexpr float kClampedCode = 448, kLargestUnclamped = 416;

template <class Activation> DEVICE float saved_amax(float amax) {
  return Activation::kClamps ? __fmul_rn(amax, kClampedCode / kLargestUnclamped) : amax;
}

// What goes to `pack_fp8`, which gives an infinity the largest code.
template <class Activation> DEVICE float to_save(const Gate& numbers, int half, float value, float inverse_scale) {
  const bool clamped = Activation::kClamps && (half ? fabsf(value) : value) > numbers.limit;
  return __fmul_rn(value, clamped ? __int_as_float(0x7f800000) : inverse_scale);
}

// Makes a clamped value infinite, which leaves its activation as it is.
template <class Activation> DEVICE void mark_clamped(const Gate& numbers, int half, float& value) { value = to_save<Activation>(numbers, half, value, 1.f); }

// False only if no value with this scale was clamped.
template <class Activation> DEVICE bool may_be_clamped(const Gate& numbers, float scale) {
  return Activation::kClamps && !(scale * kClampedCode <= numbers.limit);
}

template <class Activation> DEVICE bool was_clamped(float code) { return Activation::kClamps && fabsf(code) == kClampedCode; }
