// The activation, and the scales of its quantised result. `Gemm` and `Tile` are a kernel's own types.
#pragma once
#include "common.cuh"

// silu(g) = g/2 * (1 + tanh(g/2)) takes one special-function call, not two.
DEVICE float activate(float gate, float up) {
  const float half = __fmul_rn(0.5f, gate);
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
  return __fmul_rn(__fmaf_rn(half, tanh, half), up);
}

template <class Gemm, class Tile> DEVICE float weight_of(const Gemm& p, const Tile& tile, int row) {
  return p.row_weights.data && row < tile.rows ? *p.row_weights.at(tile.group, tile.row + row) : 1.f;
}

template <class Gemm, class Tile> DEVICE void store_scale(const Gemm& p, const Tile& tile, int row, float scale, float weight) {
  if (row < tile.rows) *p.out_scales.at(tile.group, tile.row + row, tile.column / kBlock) = __fmul_rn(scale, weight);
}
