// What turns a finished sum into a GEMM's result: the scale of its weight row, and its bias.
// Defined by the host: BIAS, whether there is one.
#pragma once
#include "sm90/operands.cuh"

constexpr bool kHasBias = BIAS, kHasTerms = kHasBias || Operand::kRowScales;

// Each is [experts, columns], dense along the columns, and can be read in aligned pairs.
struct ColumnTerms { View<const float> scales, bias; };

// Every accumulator rounds so. `weight` is the row's in the second GEMM, and 1 in the first.
DEVICE float with_terms(float sum, float scale, float bias, float weight) {
  if (Operand::kRowScales) sum = __fmul_rn(sum, scale);
  return kHasBias ? __fmaf_rn(bias, weight, sum) : sum;
}

// The terms of one expert, from some column on. Those past the last column are zeros, which the activations keep.
struct TermsAt {
  const float *scales, *bias;
  int columns;

  DEVICE TermsAt(const ColumnTerms& terms, int expert, int first, int end)
      : scales(terms.scales.at(0, expert) + first), bias(terms.bias.at(0, expert) + first), columns(end - first) {}

  DEVICE float2 read_pair(const float* from, int column) const {
    return column < columns ? *reinterpret_cast<const float2*>(from + column) : float2{};
  }
  DEVICE float2 two_scales(int column) const { return Operand::kRowScales ? read_pair(scales, column) : float2{}; }
  DEVICE float2 two_biases(int column) const { return kHasBias ? read_pair(bias, column) : float2{}; }
  DEVICE float scale_of(int column) const { return Operand::kRowScales && column < columns ? scales[column] : 0.f; }
  DEVICE float bias_of(int column) const { return kHasBias && column < columns ? bias[column] : 0.f; }
};

// The terms of a tile's half, from its weight row `first` on. With `gated` both halves have the same columns.
template <class Gemm, class Tile> DEVICE TermsAt terms_of(const Gemm& p, const Tile& tile, bool gated, int half, int first) {
  return {p.terms[half], tile.expert, tile.column + (gated ? 0 : half * kScaleGroup) + first, p.columns};
}

// The weights' stream pushes the terms out of L2, and not every tall tile has the registers to load them early. So one warp brings
// them into L1, a sector for each lane, by copying a value of each to `unused` in shared memory.
template <class Gemm, class Tile> DEVICE void prefetch_terms(const Gemm& p, const Tile& tile, bool gated, u32 unused) {
  const TermsAt terms = terms_of(p, tile, gated, lane_index() / 16, lane_index() % 16 * 8);
  if (Operand::kRowScales) cp_async_float_if(terms.columns > 0, unused, terms.scales);
  if (kHasBias) cp_async_float_if(terms.columns > 0, unused, terms.bias);
  const int row = lane_index() * 4;
  if (kHasBias) cp_async_float_if(p.row_weights.data && row < tile.rows, unused, p.row_weights.at(tile.group, tile.row + row));
}
