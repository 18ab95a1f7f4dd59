// The activation, and the scales of its quantised result. `Gemm` and `Tile` are a kernel's own types.
#pragma once
#include "common.cuh"

DEVICE float quick_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// silu(g) = g/2 * (1 + tanh(g/2)) takes one special-function call, not two.
DEVICE float activate(float gate, float up) {
  const float half = __fmul_rn(0.5f, gate);
  return __fmul_rn(__fmaf_rn(half, quick_tanh(half), half), up);
}

// Where a column lies in a block of the gate and up values that training keeps. In this order a lane of a tall tile
// holds whole runs of 16 bytes, and stores them with no exchange.
DEVICE int kept_place(int column) { return column / 64 * 64 + column / 2 % 4 * 16 + column / 8 % 8 * 2 + column % 2; }

template <class Gemm, class Tile> DEVICE float weight_of(const Gemm& p, const Tile& tile, int row) {
  return p.row_weights.data && row < tile.rows ? *p.row_weights.at(tile.group, tile.row + row) : 1.f;
}

template <class Gemm, class Tile> DEVICE void store_scale(const Gemm& p, const Tile& tile, int row, float scale, float weight) {
  if (row < tile.rows) *p.out_scales.at(tile.group, tile.row + row, tile.column / kBlock) = __fmul_rn(scale, weight);
}
