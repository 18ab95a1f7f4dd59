// How 4-bit weights pass through a ring, and a math warp turns its rows there into WGMMA's operands.
// `Stage` and `Smem` are a kernel's own types.
#pragma once
#include "sm90/four_bit/formats.cuh"
#include "sm90/pipeline.cuh"

// A stage has two blocks of K, so that TMA reads whole lines. A box of scales and zeros comes with the first stage that
// needs it, and serves the next ones too. So the boxes take their turns in the ring on their own.
DEVICE bool starts_box(int block) { return block * Operand::kScaleBytes % kScaleBox == 0; }

// The scales and zeros of 128 weight rows from `row` on, to the ring's row `to`. One lane calls this.
template <class Stage> DEVICE void load_box(const Stage& ring, int to, const GroupMaps& maps, int block, int row, int expert) {
  tma_load(ring.scales(to), maps.scales, {block * Operand::kScaleBytes & -kScaleBox, row, expert}, ring.full(), cache_policy(false));
  if (Operand::kZeroBytes)
    tma_load(ring.zeros(to), maps.zeros, {block * Operand::kZeroBytes & -kLeastBox, row, expert}, ring.full(), cache_policy(false));
}

// A warp finds the scales of a stage's two blocks of 128 weight rows, which the math warps all need.
template <class Format, class Stage> DEVICE void find_stage_scales(const Stage& ring, int first_block, int half) {
  const u32 row = half * kScaleGroup + lane_index() / 4;
  ring.await_full();
  u32 powers[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    powers[i] = Converter<Format, kScaleGroup / 8>{}.read_scales(ring.scales(row, first_block + i), kScaleBox, ring.zeros(row), lane_index() % 4, false);
#pragma unroll
  for (int i = 0; i < 2; ++i) store_unsigned(ring.block_scale(i, half), __reduce_max_sync(kAllLanes, powers[i]));
  __syncwarp();
  if (lane_index() == 0) ring.scaled().arrive();
  __syncwarp();
}

// The tables of a lane's two rows, which lie eight apart, in one block of K. Each lane of a quad makes those of one run.
template <class Format, class Smem> struct RowTables {
  static constexpr bool kInMemory = false;
  Converter<Format, 2> converter;

  template <int THREADS> static DEVICE void set_up() {}
  DEVICE void read(u32 scales, u32 zeros, u32 block_scale) {
    converter.read_scales(scales, kScaleBox, zeros, lane_index() % 4);
    converter.rebase(block_scale);
  }
  DEVICE void prepare(int row) { converter.prepare(row); }
  DEVICE uint2 convert(int, int run, const u32 (&fours)[2]) { return converter.convert_in_quad(run, fours); }
};

// MXFP4 has so few tables that shared memory holds them all, by the steps that a group lies below its block's largest.
template <class Smem> struct RowTables<Mxfp4, Smem> {
  static constexpr bool kInMemory = true;
  u32 exponents[2], of_zero;  // `of_zero`: the place of the table of the exponent 0

  // All math warps call this.
  template <int THREADS> static DEVICE void set_up() {
    for (u32 steps = threadIdx.x; steps < Mxfp4::kTables; steps += THREADS) shared_as<Smem>().tables[steps] = mxfp4_table(min(steps, 31u));
    asm volatile("bar.sync 2, %0;" ::"n"(THREADS) : "memory");
  }
  DEVICE void read(u32 scales, u32, u32 block_scale) {
#pragma unroll
    for (int i = 0; i < 2; ++i) exponents[i] = load_unsigned<u32>(scales + 8 * i * kScaleBox);
    of_zero = address_in(shared_as<Smem>().tables + 6, block_scale >> 23);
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
template <class Format, class Smem> struct PackedRows {
  RowTables<Format, Smem> tables;
  u32 packed[2][4][2];  // four values each: by row, run of 32, and 16 of the run
  float scales[2];      // of the rows' sums

  template <class Stage> DEVICE void read(const Stage& ring, int block, int half, const LanePlaces& own) {
    const int first = half * kScaleGroup;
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
