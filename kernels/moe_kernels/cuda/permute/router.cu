// Chooses each token's experts from its logits, one warp a token. reference/router.py gives the rule.
#include "common/elements.cuh"

constexpr int kWarps = 4;

struct SelectParams {
  const u8* logits;
  const u8* bias;  // optional
  const u8* padding;  // optional: not 0 for a token whose ids are to be -1
  int* ids;
  u8* weights;
  i64 tokens, token_stride, expert_stride, bias_stride;  // strides in bytes
  Type logits_type, bias_type, weights_type;
  int id_words;  // 2 for int64
  int top_k, groups, top_groups, group_size;
  int lane_bits;  // a group lies in 2^lane_bits lanes
  int sigmoid, sqrt_softplus, renormalize;
  float scale;
};

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float exponential(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.44269504f));
  return value;
}

// softplus(x) = max(x, 0) + log(1 + e), with e = exp(-|x|). That logarithm is 2 atanh(s) with s = e / (2 + e), at most
// 1/3, so six terms of its series are within 2e-7. lg2.approx would lose a small e.
DEVICE float sqrt_softplus(float logit) {
  const float e = exponential(-fabsf(logit)), s = __fmul_rn(e, reciprocal(__fadd_rn(2.f, e))), square = __fmul_rn(s, s);
  float series = 2.f / 11;
#pragma unroll
  for (int power = 9; power > 0; power -= 2) series = __fmaf_rn(series, square, 2.f / power);
  float value = __fmaf_rn(series, s, fmaxf(logit, 0.f));
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Integers in the order of the floats, with NaN on top. No float has the key 0, which stands for no candidate.
DEVICE u32 key_of(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0.f));  // -0 ties with 0
  return value != value ? ~0u : bits ^ (u32(int(bits) >> 31) | 0x80000000u);
}
DEVICE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 0x80000000u : ~key); }
DEVICE u32 group_key(u32 best, u32 second) { return second ? key_of(__fadd_rn(value_of(best), value_of(second))) : best; }

// A key and its index in one number, which is greater for the lower index, and below kAboveAll.
constexpr u64 kAboveAll = ~0ull;
DEVICE u64 priority_of(u32 key, int index) { return u64(key) << 32 | u32(0x7fffffff - index); }
DEVICE int index_of(u64 priority) { return 0x7fffffff - int(u32(priority)); }

DEVICE u64 best_across_lanes(u64 priority) {
  const u32 key = priority >> 32, best = __reduce_max_sync(kAllLanes, key);
  return u64(best) << 32 | __reduce_max_sync(kAllLanes, key == best ? u32(priority) : 0u);
}

DEVICE float sum_across_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

// One token's scores. No operation may be contracted, so that a score has the same bits wherever it is computed.
struct Token {
  const SelectParams& p;
  i64 index;
  float max_logit = 0.f, inverse_sum = 1.f;  // of a softmax

  DEVICE const u8* logit_address(int id) const { return p.logits + index * p.token_stride + id * p.expert_stride; }
  DEVICE float logit(int id) const { return load_element(logit_address(id), p.logits_type); }
  DEVICE float score(float logit) const { return p.sqrt_softplus ? sqrt_softplus(logit) : probability(logit); }
  DEVICE float probability(float logit) const {
    const float power = exponential(p.sigmoid ? -logit : __fsub_rn(logit, max_logit));
    return p.sigmoid ? reciprocal(__fadd_rn(1.f, power)) : __fmul_rn(power, inverse_sum);
  }

  // `for_each` visits this lane's logits.
  template <class ForEach> DEVICE void prepare(ForEach for_each) {
    if (p.sigmoid || p.sqrt_softplus) return;
    float most = minus_infinity(), sum = 0.f;
    for_each([&](float logit) { most = fmaxf(most, logit); });
    max_logit = value_of(__reduce_max_sync(kAllLanes, key_of(most)));
    for_each([&](float logit) { sum = __fadd_rn(sum, exponential(__fsub_rn(logit, max_logit))); });
    inverse_sum = reciprocal(sum_across_lanes(sum));
  }

  // `next` gives every lane the best expert that it has not given before.
  template <class Next> DEVICE void write(Next next) const {
    const i64 before = index * p.top_k;
    auto id_at = [&](int slot) { return p.ids + (before + slot) * p.id_words; };
    float weight = 0.f, sum = 0.f;
#pragma unroll 1
    for (int first = 0; first < p.top_k; first += 32) {
      const int count = min(p.top_k - first, 32), slot = first + lane_index();
      int mine = 0;
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int id = next();
        if (i == lane_index()) mine = id;
      }
      if (slot < p.top_k) {
        weight = score(logit(mine)), sum = __fadd_rn(sum, weight);
        id_at(slot)[p.id_words - 1] = 0, *id_at(slot) = mine;
      }
    }
    const float inverse = p.renormalize ? reciprocal(sum_across_lanes(sum) + 1e-20f) : 1.f;
#pragma unroll 1
    for (int slot = lane_index(); slot < p.top_k; slot += 32) {
      const float value = (p.top_k > 32 ? score(logit(*id_at(slot))) : weight) * inverse * p.scale;
      if (p.weights_type == kFp32) reinterpret_cast<float*>(p.weights)[before + slot] = value;
      else reinterpret_cast<u16*>(p.weights)[before + slot] = narrow(value, p.weights_type);
    }
  }
};

// Nothing here uses what it loads, so all of a lane's loads are in flight together.
template <int N> DEVICE void load_bits(u32 (&bits)[N], const u8* at, i64 stride, int count, Type type) {
  asm("" : "+l"(at), "+l"(stride));  // or each address is multiplied out anew
  if (type == kFp32) {
#pragma unroll
    for (int i = 0; i < N; ++i, at += stride) bits[i] = i < count ? *reinterpret_cast<const u32*>(at) : 0;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i, at += stride) bits[i] = i < count ? *reinterpret_cast<const u16*>(at) : 0;
  }
}

template <int N> DEVICE void widen_all(const u32 (&bits)[N], float (&values)[N], Type type) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = __uint_as_float(bits[i] << (type == kBf16 ? 16 : 0));
  if (type != kFp16) return;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = widen(bits[i], kFp16);
}

template <int N> DEVICE bool group_is_chosen(const SelectParams& p, const u32 (&keys)[N]) {
  u32 best = 0, second = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) second = max(second, min(best, keys[i])), best = max(best, keys[i]);
#pragma unroll 1
  for (int bit = 1; bit < 1 << p.lane_bits; bit *= 2) {
    const u32 other = __shfl_xor_sync(kAllLanes, best, bit), other_second = __shfl_xor_sync(kAllLanes, second, bit);
    second = max(max(second, other_second), min(best, other)), best = max(best, other);
  }
  const u32 key = group_key(best, p.bias ? second : 0);
  const u64 priority = priority_of(key, lane_index() >> p.lane_bits);
  int better = 0;
#pragma unroll 4
  for (int group = 0; group < p.groups; ++group)
    better += priority_of(__shfl_sync(kAllLanes, key, group << p.lane_bits), group) > priority;
  return better < p.top_groups;
}

// A group's experts are dealt out in turn to its lanes, each of which holds up to N.
template <int N> DEVICE void select_in_registers(Token token) {
  const SelectParams& p = token.p;
  const int lanes = 1 << p.lane_bits, group = lane_index() >> p.lane_bits, place = lane_index() & (lanes - 1);
  const int first = group * p.group_size + place;
  const int count = group < p.groups ? (p.group_size - place + lanes - 1) >> p.lane_bits : 0;

  u32 logit_bits[N], bias_bits[N] = {}, keys[N];
  float values[N], bias[N];
  load_bits(logit_bits, token.logit_address(first), lanes * p.expert_stride, count, p.logits_type);
  if (p.bias) load_bits(bias_bits, p.bias + first * p.bias_stride, lanes * p.bias_stride, count, p.bias_type);
  widen_all(logit_bits, values, p.logits_type);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = i < count ? values[i] : minus_infinity();
  token.prepare([&](auto visit) {
#pragma unroll
    for (int i = 0; i < N; ++i) visit(values[i]);
  });
  if (p.bias) {
    widen_all(bias_bits, bias, p.bias_type);
    if (p.sqrt_softplus) {  // outside the loops, so that a lane's scores are computed side by side
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = __fadd_rn(sqrt_softplus(values[i]), bias[i]);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = __fadd_rn(token.probability(values[i]), bias[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) keys[i] = i < count ? key_of(values[i]) : 0;

  const bool takes_part = p.groups == 1 || group_is_chosen(p, keys);
  token.write([&] {
    u32 best = 0;
    int at = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) best = max(best, keys[i]);
#pragma unroll
    for (int i = N - 1; i >= 0; --i) at = keys[i] == best ? i : at;
    const int mine = first + at * lanes, id = index_of(best_across_lanes(priority_of(takes_part ? best : 0, mine)));
    const int taken = id == mine ? at : -1;
#pragma unroll
    for (int i = 0; i < N; ++i) keys[i] = i == taken ? 0 : keys[i];
    return id;
  });
}

// For any sizes. It keeps no scores: each choice is a pass over the logits for the best priority below the last.
DEVICE void select_in_passes(Token token) {
  const SelectParams& p = token.p;
  token.prepare([&](auto visit) {
#pragma unroll 1
    for (int id = lane_index(); id < p.groups * p.group_size; id += 32) visit(token.logit(id));
  });
  auto best_below = [&](int group, u64 limit) {
    u64 best = 0;
#pragma unroll 1
    for (int id = group * p.group_size + lane_index(); id < (group + 1) * p.group_size; id += 32) {
      float value = token.logit(id);
      if (p.bias) value = __fadd_rn(token.score(value), load_element(p.bias + id * p.bias_stride, p.bias_type));
      if (const u64 priority = priority_of(key_of(value), id); priority < limit) best = max(best, priority);
    }
    return best_across_lanes(best);
  };
  auto group_priority = [&](int group) {
    const u64 best = best_below(group, kAboveAll), second = p.bias ? best_below(group, best) : 0;
    return priority_of(group_key(best >> 32, second >> 32), group);
  };

  u64 last_group = kAboveAll, last = kAboveAll;
#pragma unroll 1
  for (int i = 0; p.groups > 1 && i < p.top_groups; ++i) {
    u64 best = 0;
#pragma unroll 1
    for (int group = 0; group < p.groups; ++group)
      if (const u64 priority = group_priority(group); priority < last_group) best = max(best, priority);
    last_group = best;
  }
  token.write([&] {
    u64 best = 0;
#pragma unroll 1
    for (int group = 0; group < p.groups; ++group)
      if (p.groups == 1 || group_priority(group) >= last_group) best = max(best, best_below(group, last));
    return index_of(last = best);
  });
}

// Each lane overwrites the slots that it has written.
DEVICE void clear_ids(const SelectParams& p, i64 token) {
  for (int slot = lane_index(); slot < p.top_k; slot += 32) {
    int* id = p.ids + (token * p.top_k + slot) * p.id_words;
    id[0] = id[p.id_words - 1] = -1;
  }
}

#define KERNEL(name, select)                                                                        \
  extern "C" __global__ void __launch_bounds__(32 * kWarps) name(const __grid_constant__ SelectParams p) { \
    pdl_wait();                                                                        \
    const i64 index = i64(blockIdx.x) * kWarps + uniform(threadIdx.x / 32);                         \
    if (index >= p.tokens) return;                                                                  \
    const u8 is_padding = p.padding ? p.padding[index] : 0; /* loaded beside the logits */          \
    select(Token{p, index});                                                                        \
    if (is_padding) clear_ids(p, index);                                                            \
  }

KERNEL(select_4, select_in_registers<4>)
KERNEL(select_8, select_in_registers<8>)
KERNEL(select_16, select_in_registers<16>)
KERNEL(select_any, select_in_passes)
