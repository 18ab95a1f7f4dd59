// The ring of streamed.cuh, and how a math warp turns its rows there into WGMMA's operands.
#pragma once
#include "sm90/four_bit/formats.cuh"
#include "sm90/mlp/params.cuh"

// A stage has two blocks of K, so that TMA reads whole lines. A box of scales and zeros comes with the first stage that
// needs it, and serves the next ones too. So the boxes take their turns in the ring on their own.
struct PackedRing : Ring<Shared, &Shared::packed_barriers> {
  u32 box = 0;

  static DEVICE bool starts_box(int block) { return block * Operand::kScaleBytes % kScaleBox == 0; }
  DEVICE void advance(int next_block, int k_blocks) {
    Ring::advance();
    if (next_block >= k_blocks || starts_box(next_block)) box = (box + 1) % kPackedStages;
  }

  DEVICE u32 values(int row) const { return address_in(shared().packed, index) + row * Operand::kRowBytes; }
  DEVICE u32 scales(int row, int block = 0) const {
    return address_in(shared().packed, box) + Tile::width * Operand::kRowBytes + row * kScaleBox + block * Operand::kScaleBytes % kScaleBox;
  }
  DEVICE u32 zeros(int row, int block = 0) const { return scales(Tile::width) + row * kLeastBox + block * Operand::kZeroBytes % kLeastBox; }
  DEVICE u32 block_scale(int block, int half) const { return address_in(shared().block_scales, index) + block % 2 * 8 + half * 4; }
  DEVICE Mbarrier scaled() const { return mbarrier(shared().scaled, index); }
};

// The tables of a lane's two rows, which lie eight apart, in one block of K. Each lane of a quad makes those of one run.
template <class Format> struct RowTables {
  static constexpr bool kInMemory = false;
  Converter<Format, 2> converter;

  static DEVICE void set_up() {}
  DEVICE void read(u32 scales, u32 zeros, u32 block_scale) {
    converter.read_scales(scales, kScaleBox, zeros, lane_index() % 4);
    converter.rebase(block_scale);
  }
  DEVICE void prepare(int row) { converter.prepare(row); }
  DEVICE uint2 convert(int, int run, const u32 (&fours)[2]) { return converter.convert_in_quad(run, fours); }
};

// MXFP4 has so few tables that shared memory holds them all, by the steps that a group lies below its block's largest.
template <> struct RowTables<Mxfp4> {
  static constexpr bool kInMemory = true;
  static constexpr int kSteps = 256 + 6;  // a NaN's block counts from above the largest exponent
  struct Memory : Shared { alignas(16) u8 unused[2048]; uint2 tables[kSteps]; };  // behind a gap, as it was tested
  u32 exponents[2], of_zero;  // `of_zero`: the place of the table of the exponent 0

  // All math warps call this.
  static DEVICE void set_up() {
    for (u32 steps = threadIdx.x; steps < kSteps; steps += kMathWarps * 32) shared_as<Memory>().tables[steps] = mxfp4_table(min(steps, 31u));
    asm volatile("bar.sync 2, %0;" ::"n"(32 * kMathWarps) : "memory");
  }
  DEVICE void read(u32 scales, u32, u32 block_scale) {
#pragma unroll
    for (int i = 0; i < 2; ++i) exponents[i] = load_unsigned<u32>(scales + 8 * i * kScaleBox);
    of_zero = address_in(shared_as<Memory>().tables + 6, block_scale >> 23);
  }
  DEVICE void prepare(int) {}
  DEVICE uint2 convert(int row, int run, const u32 (&fours)[2]) const {
    u32 place;  // one instruction picks the run's byte, and goes back that many tables
    asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(place) : "r"(exponents[row]), "r"(u32(256 - sizeof(uint2)) << 8 * run), "r"(of_zero));
    const float2 bits = load_float2(place);
    const uint2 table = {__float_as_uint(bits.x), __float_as_uint(bits.y)};
    return {look_up_e2m1(fours[0], table).x, look_up_e2m1(fours[1], table).x};
  }
};

// A lane's first row in a half, and where its first values lie in a stage.
struct LanePlaces {
  u32 row, values;
  DEVICE explicit LanePlaces(u32 warp) : row(warp * 16 + lane_index() / 4), values(swizzled(row, 0) + lane_index() % 4 * 2) {
    values = __shfl_sync(kAllLanes, values, lane_index());  // or the compiler computes its parts anew for each load
  }
};

// A warp's 16 weight rows of one half, in one block of K.
template <class Format> struct PackedRows {
  RowTables<Format> tables;
  u32 packed[2][4][2];  // four values each: by row, run of 32, and 16 of the run
  float scales[2];      // of the rows' sums

  DEVICE void read(const PackedRing& ring, int block, int half, const LanePlaces& own) {
    const int first = half * kHalfWidth;
    const u32 block_scale = Format::kBlockScales ? load_unsigned<u32>(ring.block_scale(block, half)) : 0;
    const u32 groups = ring.scales(first, block) + own.row * kScaleBox;
    tables.read(groups, ring.zeros(first, block) + own.row * kLeastBox, block_scale);
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = Format::kBlockScales ? __uint_as_float(block_scale) : load_float(groups + 8 * i * kScaleBox);
    const u32 values = ring.values(0) + own.values;
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const u32 place = values ^ block % 2 * 64 ^ run * 16;  // a stage starts where the swizzle does
#pragma unroll
      for (int i = 0; i < 4; ++i) packed[i / 2][run][i % 2] = load_unsigned<u16>(place + (first + i / 2 * 8) * Format::kRowBytes + i % 2 * 8);
    }
  }

  DEVICE void convert(Fragments& fragments) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      tables.prepare(row);
#pragma unroll
      for (int run = 0; run < 4; ++run) {
        uint4& to = fragments.of[run];
        const uint2 values = tables.convert(row, run, packed[row][run]);
        (row ? to.y : to.x) = values.x, (row ? to.w : to.z) = values.y;
      }
    }
    fragments.end_use();
  }
};
