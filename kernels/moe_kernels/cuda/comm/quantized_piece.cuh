// A warp quantises 1024 values of a token once, and stores them wherever the token goes.
#pragma once
#include "common/quantize.cuh"

constexpr int kPieceColumns = 1024;  // mirrors native.arrivals.PIECE_COLUMNS

struct QuantizedPiece {
  int piece, columns;
  uint4 values[2];
  float scale = 0.f;  // the piece's eight go to neighbouring lanes, so that they travel as one sector

  DEVICE int column(int i) const { return piece * kPieceColumns + 512 * i + lane_index() * 16; }

  // `x` has strides in bytes.
  DEVICE QuantizedPiece(const View<const u8>& x, Type type, int token, int piece, int columns) : piece(piece), columns(columns) {
    float v[2][16];
#pragma unroll
    for (int i = 0; i < 2; ++i) load_run(v[i], x.at(0, token, column(i)), x.column_stride, columns - column(i), type);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const BlockScale block(max_across_lanes<1, 8>(amax_of(v[i])));
      values[i] = encode_run(block, v[i]);
      if (const float other = __shfl_sync(kAllLanes, block.scale, lane_index() % 4 * 8); lane_index() / 4 == i) scale = other;
    }
  }

  // `row` starts on 16 bytes and is padded to 16 bytes.
  DEVICE void write(u8* row, float* scales) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) if (column(i) < columns) *reinterpret_cast<uint4*>(row + column(i)) = values[i];
    if (const int block = piece * 8 + lane_index(); lane_index() < 8 && block * kScaleGroup < columns) scales[block] = scale;
  }
};
