// The arguments of slot_gemms.cu, a CTA's work and its shared memory.
#pragma once
#include "common/activations.cuh"
#include "common/ids.cuh"
#include "permute/scatter.cuh"
#include "sm90/column_terms.cuh"
#include "sm90/four_bit/packed_rows.cuh"

using Activation = ACTIVATION;

// All mirror slot_plans.py.
constexpr int kStrip = 64;  // weight rows that a warpgroup multiplies at once
constexpr int kMostStages = 6, kMostBlocks = 128;
constexpr int kHeadBytes = 4096;  // room for `Shared`

constexpr int kMathThreads = 128, kStripBytes = kStrip * Operand::kRowBytes;
constexpr bool kFindsScales = Operand::kPacked && Operand::kBlockScales;
// A stage has two blocks of K. With 4-bit weights it has room for the scales and zeros of all the rows of their block.
constexpr int kBoxBytes = kScaleGroup * (kScaleBox + (Operand::kZeroBytes ? kLeastBox : 0));
constexpr int kStageBytes = Operand::kPacked ? kStripBytes + kBoxBytes : 2 * kStripBytes;

// One of the two GEMMs. The first has a half for gate, if there is one, and a half for up.
struct SlotGemm {
  int columns, depth;  // of a half
  int parts, strips;   // a half's strips are cut into parts of so many, each for one CTA
  int stages;
  int up_offset;  // where the first up row lies in its block of scales
  int weights_read_once;
  View<const float> w_scales[2];
  ColumnTerms terms[2];
  TensorMap w_map[2];       // in boxes of a strip
  GroupMaps group_maps[2];  // beside w_map, if that is of 4-bit weights
};

// Turns a caller's ids into those of this rank's experts.
struct ExpertMap {
  const int* table;  // null: they are that already
  int size;

  DEVICE i64 local(i64 id, i64* fault) const {
    if (!table) return id;
    if (fault && (id < -1 || id >= size)) *fault = id;
    return id >= 0 && id < size ? __ldcg(table + id) : -1;
  }
  DEVICE void prefetch_table() const { if (threadIdx.x * 8 < size) prefetch(table + threadIdx.x * 8); }
};

// As in `Scatter`.
struct Tokens {
  View<const u8> x;
  View<const float> x_scales;
  View<const u8> weights[2];
  int slots, routed_slots;
  Type x_type, weights_types[2];
};

struct SlotParams {
  Ids ids;
  ExpertMap expert_map;
  float* sums;   // [slots, halves, I]: the first GEMM's results
  u16* rows;     // [slots, H]: the second's, in BF16
  u32* arrived;  // [tokens, parts of the second GEMM]: how many slots have stored that part
  u64* load;     // optional running total of each expert's slots
  int counters;  // in `arrived`
  Type out_type;
  Gate gate;
  View<u8> out;  // strides in bytes
  Tokens tokens;
  SlotGemm gemm;
};

// The second launch reads its inputs before it waits. They are complete, but L1 may hold older ones until this acquires.
template <bool HAS_WAITED, class Id> DEVICE Id load_id(const Id* from) {
  if (HAS_WAITED) return __ldcg(from);
  Id id;
  if constexpr (sizeof(Id) == 8) asm volatile("ld.acquire.gpu.global.s64 %0, [%1];" : "=l"(id) : "l"(from) : "memory");
  else asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(id) : "l"(from) : "memory");
  return id;
}

// Some strips of one expert's weights, times one slot's row.
struct Work {
  int slot, token, own;  // `slot` counts over all tokens, and `own` within this one
  int half, part, column, end;
  int expert;  // or -1
  u32 live;    // a bit for each of the token's slots that has an expert

  // The whole warp calls this.
  template <bool HAS_WAITED> DEVICE void find_expert(const SlotParams& p) {
    Ids ids = p.ids;
    if (!HAS_WAITED || own + half + part) ids.fault = nullptr;  // one CTA reports for each token, or the host could hear twice
    const int lane = lane_index(), at = token * ids.slots + lane;
    int found = lane < ids.slots + ids.shared ? ids.limit + lane - ids.slots : -1;
    if (lane < ids.slots) {
      const i64 given = ids.are_64_bit ? load_id<HAS_WAITED>(static_cast<const i64*>(ids.data) + at) : load_id<HAS_WAITED>(static_cast<const int*>(ids.data) + at);
      const i64 id = p.expert_map.local(given, ids.fault);
      ids.report(id), found = ids.checked(id);
    }
    live = __ballot_sync(kAllLanes, found >= 0), expert = __shfl_sync(kAllLanes, found, own);
  }

  // CTAs that may read the same weights, for different slots, run at about the same time and so share them in L2.
  DEVICE explicit Work(const SlotParams& p) {
    const SlotGemm& g = p.gemm;
    const u32 slots = p.ids.tokens * p.tokens.slots;
    part = small_quotient(blockIdx.x, slots), slot = blockIdx.x - part * slots;
    token = small_quotient(slot, p.tokens.slots), own = slot - token * p.tokens.slots;
    half = part >= g.parts, part -= half * g.parts;
    column = part * g.strips * kStrip, end = min(column + g.strips * kStrip, g.columns);
  }
};

// The stages follow it, and then the slot's row. Row r of a matrix there is block r of eight blocks of K.
struct Shared {
  RingBarriers<kMostStages> stage_barriers;
  u64 scaled[kMostStages];           // with 4-bit weights: the stage's blocks' scales are found
  float w_scales[kMostStages][2][2];  // by block of K, then for the block of scales in which the strip starts and the next
  float x_scales[kMostBlocks];
  u32 arrived;
  uint2 tables[Operand::kTables];
};
static_assert(sizeof(Shared) <= kHeadBytes);
DEVICE Shared& shared() { return shared_as<Shared>(); }
DEVICE u8* row_in_shared(const SlotGemm& g) { return shared_bytes + kHeadBytes + g.stages * kStageBytes; }

// A box of 4-bit weights' scales serves several stages, as in four_bit/streamed.cuh.
struct Stage : Ring<Shared, &Shared::stage_barriers> {
  u32 box = 0;
  u32 first_row = 0;  // in the box

  DEVICE void advance(const SlotGemm& g, int next_block) {
    Ring::advance(g.stages);
    if (Operand::kPacked && (next_block * Operand::kBlockK >= g.depth || starts_box(next_block)) && ++box == g.stages) box = 0;
  }

  static DEVICE u32 start_of(u32 index) { return address_of(shared_bytes) + kHeadBytes + index * kStageBytes; }
  DEVICE u32 values(int row) const { return start_of(index) + row * Operand::kRowBytes; }
  DEVICE MatrixDescriptor matrix(int block) const { return {shared_bytes + kHeadBytes, index * 2 * kStrip + block * kStrip}; }
  DEVICE u32 scales(int row, int block = 0) const {
    return start_of(box) + kStripBytes + (first_row + row) * kScaleBox + block * Operand::kScaleBytes % kScaleBox;
  }
  DEVICE u32 zeros(int row, int block = 0) const {
    return start_of(box) + kStripBytes + kScaleGroup * kScaleBox + (first_row + row) * kLeastBox + block * Operand::kZeroBytes % kLeastBox;
  }
  DEVICE u32 block_scale(int block, int next) const { return address_in(shared().w_scales, index) + block % 2 * 8 + next * 4; }
  DEVICE Mbarrier scaled() const { return mbarrier(shared().scaled, index); }
};
