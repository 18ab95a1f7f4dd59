// Turns 4-bit weights into E4M3, by looking each value up in a table of its group. reference/four_bit.py specifies it.
//
// A lane converts one run of 32 values in each of BATCHES rows, which lie eight apart. `read_scales` reads those runs'
// scales and zeros, and returns the power of two by which the lane would scale its block. `rebase` is given the largest
// of the block. `prepare` then makes a batch's table, and `convert` looks eight values up in it. Where the four lanes of
// a row each need some values of every run, `convert_in_quad` looks up two fours with the table of that run's lane.
#pragma once
#include "sm90/operands.cuh"

constexpr u32 kLargestZero = 16, kNanHalves = 0x7fff7fff;  // E4M3 would not hold the values of a larger one, so they are NaN

// A selector's fourth bit asks for the byte's sign in all of its bits.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// Eight values. The table holds the eight magnitudes.
DEVICE uint2 look_up_e2m1(u32 packed, uint2 table) {
  const u32 magnitudes = packed & 0x77777777, even = packed << 4;
  return {pick_bytes(table.x, table.y, magnitudes) ^ (pick_bytes(even, packed, 0x5140) & 0x80808080),
          pick_bytes(table.x, table.y, magnitudes >> 16) ^ (pick_bytes(even, packed, 0x7362) & 0x80808080)};
}

// The table of `look_up_signed`, from the magnitudes of the positive values and those of the negative ones.
DEVICE uint4 signed_table(uint2 positive, uint2 negative) {
  return {positive.x + 0x80808080, positive.y + 0x80808080, 0xfefefefe - negative.x, 0xfefefefe - negative.y};
}

// Four values, in two instructions fewer than a look-up of their signs takes. Each is looked up as both signs, and has a
// clear fourth bit only in the selectors of its own. The other look-up gives 255, as all of the table's bytes have a sign.
DEVICE u32 look_up_signed(u32 as_positive, u32 as_negative, uint4 table) {
  return pick_bytes(table.x, table.y, as_positive) - pick_bytes(table.z, table.w, as_negative) + 0x7f7f7f7f;
}
constexpr u32 kFourthBits = 0x88888888;

// Eight values. The table holds all sixteen.
DEVICE uint2 look_up_int4(u32 packed, uint4 table) {
  const u32 places = packed & 0x77777777, even = packed << 4;
  auto four = [&](u32 selectors, u32 upper) {
    return (pick_bytes(table.z, table.w, selectors) & upper) | (pick_bytes(table.x, table.y, selectors) & ~upper);
  };
  return {four(places, pick_bytes(even, packed, 0xd9c8)), four(places >> 16, pick_bytes(even, packed, 0xfbea))};
}

DEVICE u32 of_run(u32 value, int run) { return __shfl_sync(kAllLanes, value, run, 4); }
DEVICE uint2 of_run(uint2 v, int run) { return {of_run(v.x, run), of_run(v.y, run)}; }
DEVICE uint4 of_run(uint4 v, int run) { return {of_run(v.x, run), of_run(v.y, run), of_run(v.z, run), of_run(v.w, run)}; }

// Pairs of FP16.
DEVICE u32 pack_halves(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 subtract_halves(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 both_halves(u32 pair, int which) { return pick_bytes(pair, 0, which ? 0x3232 : 0x1010); }
DEVICE u32 halves_to_fp8(u32 first, u32 second) {
  u32 bits;
  asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1; cvt.rn.satfinite.e4m3x2.f16x2 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(bits) : "r"(first), "r"(second));
  return bits;
}

// E2M1's magnitudes times a factor that is in both halves.
DEVICE uint2 e2m1_table(u32 factor) {
  auto times = [&](u32 pair) { return multiply_halves(pair, factor); };
  return {halves_to_fp8(times(0x38000000), times(0x3e003c00)), halves_to_fp8(times(0x42004000), times(0x46004400))};
}

// That of a group whose exponent is up to 31 steps below its block's largest.
DEVICE uint2 mxfp4_table(u32 steps) {
  const float factor = __uint_as_float(127 + 6 - steps << 23);
  return e2m1_table(pack_halves(factor, factor));
}

// (0 to 15, less the zero) times a factor. The zero is 1024 more than it stands for, and both are in both halves.
DEVICE uint4 int4_table(u32 zero, u32 factor) {
  auto pair = [&](u32 first) { return multiply_halves(subtract_halves(0x64016400 + first * 0x10001, zero), factor); };
  auto word = [&](u32 first) { return halves_to_fp8(pair(first), pair(first + 2)); };
  return {word(0), word(4), word(8), word(12)};
}
DEVICE u32 zero_in_halves(u32 zero) { return 0x64006400 + zero * 0x10001; }

// The bits of the power of two BELOW steps under a float's exponent field. A NaN's or an infinity's gives infinity.
template <u32 BELOW> DEVICE u32 power_below(u32 field) { return (field == 255 ? 255 : max(field, BELOW + 1) - BELOW) << 23; }
DEVICE float inverse_of_power(u32 bits) { return __uint_as_float((254u << 23) - bits); }

// One byte of each batch. Many are kept four to a register.
template <int BATCHES> struct BatchBytes {
  static constexpr int kEach = BATCHES > 4 ? 4 : 1;
  u32 words[BATCHES / kEach];

  DEVICE u32 load(u32 address, u32 pitch) {  // returns the largest
    u32 most = 0;
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      const u32 byte = load_unsigned<u8>(address + batch * 8 * pitch);
      words[batch / kEach] = batch % kEach ? words[batch / kEach] + (byte << batch % kEach * 8) : byte, most = max(most, byte);
    }
    return most;
  }
  DEVICE u32 operator[](int batch) const { return kEach == 1 ? words[batch] : pick_bytes(words[batch / kEach], 0, 0x4440 + batch % kEach); }
};

template <class Format, int BATCHES> struct Converter {};

// Exact for every group whose exponent is within 14 of its block's largest.
template <int BATCHES> struct Converter<Mxfp4, BATCHES> {
  uint2 own_table, table;  // a lane keeps that of the groups as many steps below the largest as its number
  BatchBytes<BATCHES> exponents;
  u32 top;

  DEVICE Converter() : own_table(mxfp4_table(lane_index())) {}
  DEVICE u32 read_scales(u32 scales, u32 pitch, u32, u32 run, bool = true) { return power_below<6>(exponents.load(scales + run, pitch)); }
  DEVICE void rebase(u32 block_scale) { top = (block_scale >> 23) + 6; }
  DEVICE void prepare(int batch) {
    const u32 steps = min(top - exponents[batch], 31u);
    table = {__shfl_sync(kAllLanes, own_table.x, steps), __shfl_sync(kAllLanes, own_table.y, steps)};
  }
  DEVICE uint2 convert(u32 packed, int) const { return look_up_e2m1(packed, table); }
};

// A value times its group's scale is rounded to E4M3. The row's scale is left to the epilogue.
template <int BATCHES> struct Converter<Nvfp4, BATCHES> {
  u32 codes[BATCHES / 2], inverse, factors;
  uint2 table;

  DEVICE u32 read_scales(u32 scales, u32 pitch, u32, u32 run, bool = true) {
    u32 field = 0;
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      const u32 pair = load_unsigned<u16>(scales + 2 * run + batch * 8 * pitch);
      codes[batch / 2] = batch % 2 ? codes[batch / 2] + (pair << 16) : pair;
      field = max(field, max(pair & 0x7800, pair << 8 & 0x7800));
    }
    return (field >> 11) + 127 - 12 << 23;  // leaves every scale below 64
  }
  DEVICE void rebase(u32 block_scale) { inverse = pack_halves(inverse_of_power(block_scale), inverse_of_power(block_scale)); }
  DEVICE void prepare(int batch) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(factors) : "h"(u16(codes[batch / 2] >> batch % 2 * 16)));
    factors = multiply_halves(factors, inverse);
  }
  DEVICE uint2 convert(u32 packed, int word) {
    if (word % 2 == 0) table = e2m1_table(both_halves(factors, word / 2));
    return look_up_e2m1(packed, table);
  }
  DEVICE uint2 convert_in_quad(int run, const u32 (&fours)[2]) const {
    auto four = [&](int i) { return look_up_e2m1(fours[i], of_run(e2m1_table(both_halves(factors, i)), run)).x; };
    return {four(0), four(1)};
  }
};

// A value times its group's scale is rounded to E4M3.
template <int GROUP, bool ZEROS, int BATCHES> struct Converter<Int4<GROUP, ZEROS>, BATCHES> {
  float scales[BATCHES];
  u32 factors[BATCHES / 2];
  BatchBytes<BATCHES> zeros;
  uint4 table, shared;

  DEVICE u32 read_scales(u32 scales_at, u32 pitch, u32 zeros_at, u32 run, bool with_zeros = true) {
    u32 most = 0;
    if (ZEROS && with_zeros) zeros.load(zeros_at + run * 32 / GROUP, kLeastBox);
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      scales[batch] = load_float(scales_at + run * 32 / GROUP * 4 + batch * 8 * pitch);
      most = max(most, __float_as_uint(scales[batch]) << 1);
    }
    return power_below<3>(most >> 24);  // leaves every scale below 16
  }
  DEVICE void rebase(u32 block_scale) {
    const float inverse = inverse_of_power(block_scale);
#pragma unroll
    for (int i = 0; i < BATCHES / 2; ++i) factors[i] = pack_halves(scales[2 * i] * inverse, scales[2 * i + 1] * inverse);
  }
  DEVICE void prepare(int batch) {
    const u32 zero = ZEROS ? zeros[batch] : 8;
    table = int4_table(zero_in_halves(zero), zero > kLargestZero ? kNanHalves : both_halves(factors[batch / 2], batch % 2));
  }
  DEVICE uint2 convert(u32 packed, int) const { return look_up_int4(packed, table); }
  DEVICE uint2 convert_in_quad(int run, const u32 (&fours)[2]) {
    if (run * 32 % GROUP == 0) shared = of_run(table, run);
    return {look_up_int4(fours[0], shared).x, look_up_int4(fours[1], shared).x};
  }
};

// Exact: E4M3 holds every difference of a value and its zero, and the math warps apply the scales.
template <bool ZEROS, int BATCHES> struct Converter<Int4<128, ZEROS>, BATCHES> {
  uint4 own_table, table;  // a lane keeps that of the zero that is its number
  BatchBytes<BATCHES> zeros;

  DEVICE Converter() {
    const u32 zero = ZEROS ? lane_index() : 8;
    table = own_table = int4_table(zero_in_halves(zero), zero > kLargestZero ? kNanHalves : pack_halves(1.f, 1.f));
  }
  DEVICE u32 read_scales(u32, u32, u32 zeros_at, u32, bool = true) { return ZEROS ? zeros.load(zeros_at, kLeastBox) : 0; }
  DEVICE void rebase(u32) {}
  DEVICE void prepare(int batch) {
    auto of_zero = [&](u32 word) { return __shfl_sync(kAllLanes, word, min(zeros[batch], 31u)); };
    if (ZEROS) table = {of_zero(own_table.x), of_zero(own_table.y), of_zero(own_table.z), of_zero(own_table.w)};
  }
  DEVICE uint2 convert(u32 packed, int) const { return look_up_int4(packed, table); }
  DEVICE uint2 convert_in_quad(int, const u32 (&fours)[2]) const { return {convert(fours[0], 0).x, convert(fours[1], 0).x}; }
};

// Without zeros, a value's fourth bit is its sign.
template <int BATCHES> struct Converter<Int4<128, false>, BATCHES> {
  static DEVICE u32 look_up(u32 packed, u32 flipped) {
    return look_up_signed(flipped, packed, signed_table({0x44403800, 0x4e4c4a48}, {0x4a4c4e50, 0x38404448}));  // 0 to 7, and 8 to 1
  }
  DEVICE u32 read_scales(u32, u32, u32, u32, bool = true) { return 0; }
  DEVICE void rebase(u32) {}
  DEVICE void prepare(int) {}
  DEVICE uint2 convert(u32 packed, int) const { return {look_up(packed, packed ^ kFourthBits), look_up(packed >> 16, (packed ^ kFourthBits) >> 16)}; }
  DEVICE uint2 convert_in_quad(int, const u32 (&fours)[2]) const { return {convert(fours[0], 0).x, convert(fours[1], 0).x}; }
};
