// Gathers FP8 rows with 1x128 scales, and hands them to a CTA's threads by columns.
#pragma once
#include "elementwise/wgrad_operand.cuh"
#include "sm90/ptx.cuh"

// A block of bytes, swizzled so that rows go in and a thread's share comes out with no conflict between banks.
struct alignas(16) Square {
  u8 bytes[kScaleGroup][kScaleGroup];
  DEVICE u8* run(int row, int index) { return bytes[row] + (index ^ row / 16) * 16; }
  // The thread's four columns in one of its rows.
  DEVICE u32 own_word(int i) {
    return *reinterpret_cast<u32*>(run(row_group() * 16 + i, first_own_column() / 16) + first_own_column() % 16);
  }
};

struct TransposeRowsParams {
  View<const u8> x;  // FP8 in aligned rows
  View<const float> x_scales;
  const int* row_to_token;  // null: row r is token r
  const KBlock* table;
  WgradOperand out;
  int k_blocks;
  int band;  // blocks of columns that a CTA takes in turn. All K blocks take a band before the next, so L2 holds it.
};

// A CTA's work: the blocks of columns from `first` to `end`, in one K block.
struct Band {
  int index, number, first, end;  // `index` is the K block's, and `number` the band's
  KBlock k_block;

  DEVICE explicit Band(const TransposeRowsParams& p)
      : index(blockIdx.x % p.k_blocks), number(blockIdx.x / p.k_blocks), first(number * p.band),
        end(min(first + p.band, ceil_div(p.out.columns, kScaleGroup))) {
    pdl_wait();
    k_block = p.table[index];
  }

  DEVICE void store(const TransposeRowsParams& p, int block, const float (&v)[4][16]) const {
    p.out.store(index, block * kScaleGroup, p.out.columns - block * kScaleGroup, v);
  }

  // `use` gets the thread's share of each block, with zeros past the K block's rows. `start` runs once and `before` for
  // each block, while it is on its way. A barrier follows both.
  template <class Start, class Before, class Use> DEVICE void for_each_block(const TransposeRowsParams& p, Start start, Before before, Use use) const {
    __shared__ Square squares[2];
    __shared__ alignas(16) float scales[2][8][20];  // by row group; the padding distributes them over the banks
    const int run = threadIdx.x % 8;
    // A thread copies a run of four rows, and the first 128 also a row's scale.
    auto row_of = [&](int i) { return int(i < 4 ? threadIdx.x / 8 + 32 * i : threadIdx.x); };
    int source_rows[5];
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      const int row = k_block.first_row + row_of(i);
      source_rows[i] = row_of(i) >= k_block.rows ? -1 : p.row_to_token ? p.row_to_token[row] : row;
    }
    auto fetch = [&](int block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u8* to = squares[block % 2].run(row_of(i), run);
        const int column = block * kScaleGroup + run * 16;
        if (source_rows[i] < 0 || column >= p.out.columns) *reinterpret_cast<uint4*>(to) = {};
        else cp_async_16(__cvta_generic_to_shared(to), p.x.at(0, source_rows[i]) + column);
      }
      float* to = &scales[block % 2][threadIdx.x / 16 % 8][threadIdx.x % 16];
      if (source_rows[4] >= 0) cp_async_float_if(true, __cvta_generic_to_shared(to), p.x_scales.at(0, source_rows[4], block));
      else if (threadIdx.x < kKBlockRows) *to = 0.f;
    };

    fetch(first);
    start();
#pragma unroll 1
    for (int block = first; block < end; ++block) {
      before(block);
      cp_async_wait_all();
      __syncthreads();
      if (block + 1 < end) fetch(block + 1);
      float v[4][16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float four[4];
        widen_fp8(squares[block % 2].own_word(i), four);
#pragma unroll
        for (int c = 0; c < 4; ++c) v[c][i] = __fmul_rn(four[c], scales[block % 2][row_group()][i]);
      }
      use(block, v);
    }
  }
};
