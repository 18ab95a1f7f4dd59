// Quantises BF16 weights, expert by expert, for a GEMM that runs meanwhile; see feed.cuh.
//
// All SMs share the first experts. Then most CTAs leave their SMs to the GEMM, and the others do the rest. So one SM's
// rate counts: teams of eight warps each take a 128x128 block at a time, from stages that TMA keeps full. The bits are
// those of quantize_blocks and transpose_blocks.
#include "common/elements.cuh"
#include "sm90/gemm/feed.cuh"

struct FeederParams {
  TensorMap map;  // of the weights [E, N, K] as bytes, in boxes of 128 rows. N and K are whole blocks.
  View<u8> out;
  View<float> out_scales;
  Feed feed;
  const int* counts;  // the GEMM's
  int experts, rows;  // `rows`: that the host expects
  int staying;        // the CTAs that keep their SMs
  int left;           // the experts that are left to those, if the counts reach `rows`
  u32 down, across;   // an expert's blocks
};

constexpr int kTeams = 2, kTeamWarps = 8, kStages = 3, kThreads = 32 * (kTeams * kTeamWarps + 1);
constexpr int kBoxBytes = kScaleGroup * 128;  // half of a block's columns

struct alignas(16) Place { int expert, row, column; };  // in blocks

struct Shared {
  u8 boxes[kTeams][kStages][2][kBoxBytes];
  Place places[kTeams][kStages];
  u32 amaxes[kTeams][kStages][kTeamWarps];
  u64 full[kTeams][kStages];
  u32 finished[kTeams];  // as Feed::finished
  u32 common;            // the blocks that all CTAs share
};
extern __shared__ __align__(1024) Shared shared[];

// A thread's share of a block is four runs of 16 values. In the output, run i lies in row 16 * warp + 8 * (i / 2) +
// lane / 4, from column 64 * (i % 2) + 16 * (lane % 4) on. It has each as two eights.
template <bool TRANSPOSES> struct Share {
  uint4 eights[4][2];

  DEVICE Share(u32 boxes, int warp) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int run = i / 2, half = i % 2;
      uint4& to = eights[run][half];
      if constexpr (TRANSPOSES) {
        // An eight's pairs are rotated by lane % 4, so that a matrix's rows lie in different banks.
        const int in_quad = lane % 8 / 2, row = 64 * (run % 2) + 16 * in_quad + 8 * half + (lane / 8 + in_quad) % 4 * 2 + lane % 2;
        to = ldmatrix_trans(boxes + warp / 4 * kBoxBytes + swizzled(row, warp % 4 * 2 + run / 2));
      } else {
        to = load_uint4(boxes + run % 2 * kBoxBytes + swizzled(16 * warp + run / 2 * 8 + lane / 4, lane % 4 * 2 + half));
      }
    }
  }

  // As the bits of a float. Like fmaxf, it passes over a NaN.
  DEVICE u32 amax() const {
    u32 most[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const uint4& eight = eights[i / 8][i / 4 % 2];
      const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(most[i % 2]) : "r"(pairs[i % 4]));
    }
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(most[0]) : "r"(most[1]));
    return max(most[0] << 16 & 0x7fff0000u, most[0] & 0x7fff0000u);
  }

  DEVICE uint4 encode(const BlockScale& block, int run) const {
    const u32 rotation = __funnelshift_l(0x76543210, 0x76543210, lane_index() % 4 * 8);
    u32 words[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float v[8];
      widen_bf16(eights[run][half], v);
      auto word = [&](int i) { return block.encode(v[i], v[i + 1]) | u32(block.encode(v[i + 2], v[i + 3])) << 16; };
      const u32 low = word(0), high = word(4);
      words[half][0] = TRANSPOSES ? __byte_perm(low, high, rotation) : low;
      words[half][1] = TRANSPOSES ? __byte_perm(low, high, rotation >> 16) : high;
    }
    return {words[0][0], words[0][1], words[1][0], words[1][1]};
  }
};

// One lane runs this. Past the last block the stage gets only a place, whose expert is `p.experts`.
DEVICE void fetch(const FeederParams& p, int team, u32 number) {
  const u32 stage = number % kStages, own = blockIdx.x * kTeams + team, all = gridDim.x * kTeams, common = shared->common;
  u32 block = number * all + own;
  if (block >= common) {
    const u32 earlier = (common + all - 1 - own) / all;
    block = blockIdx.x < p.staying ? common + (number - earlier) * p.staying * kTeams + own : p.experts * p.down * p.across;
  }
  const u32 row = block / p.across;
  const Place at{min(int(row / p.down), p.experts), int(row % p.down), int(block % p.across)};
  const Mbarrier full{address_of(&shared->full[team][stage])};
  shared->places[team][stage] = at;
  if (at.expert == p.experts) return full.arrive();
  full.arrive_expect_tx(2 * kBoxBytes);
#pragma unroll
  for (int box = 0; box < 2; ++box) {
    const Box corner{(2 * at.column + box) * 128, at.row * kScaleGroup, at.expert};
    tma_load(address_of(shared->boxes[team][stage][box]), p.map, corner, full, cache_policy(true));
  }
}

template <bool TRANSPOSES> DEVICE void quantize(const FeederParams& p, int team, int warp) {
  auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(32 * kTeamWarps) : "memory"); };
  // After the team has met, all its blocks before this expert's are stored.
  auto reach = [&](int expert) {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(address_of(shared->finished + team)), "r"(expert) : "memory");
  };
  if (warp < kStages && elect_one()) fetch(p, team, warp);
#pragma unroll 1
  for (u32 number = 0;; ++number) {
    const u32 stage = number % kStages;
    Mbarrier{address_of(&shared->full[team][stage])}.wait(number / kStages % 2);
    const Place at = shared->places[team][stage];
    if (at.expert == p.experts) break;
    const Share<TRANSPOSES> share(address_of(shared->boxes[team][stage]), warp);
    const u32 amax = __reduce_max_sync(kAllLanes, share.amax());
    if (lane_index() == 0) shared->amaxes[team][stage][warp] = amax;
    meet();
    if (warp == 0 && elect_one()) fetch(p, team, number + kStages);
    if (warp == 1 && elect_one()) reach(at.expert);
    __syncwarp();
    const BlockScale block(__uint_as_float(__reduce_max_sync(kAllLanes, shared->amaxes[team][stage][lane_index() % kTeamWarps])));
    const int row = TRANSPOSES ? at.column : at.row, column = TRANSPOSES ? at.row : at.column;
    u8* to = p.out.at(at.expert, row * kScaleGroup + 16 * warp + lane_index() / 4) + column * kScaleGroup + lane_index() % 4 * 16;
#pragma unroll
    for (int run = 0; run < 4; ++run) *reinterpret_cast<uint4*>(to + run / 2 * 8 * p.out.row_stride + run % 2 * 64) = share.encode(block, run);
    if (warp == 2 && lane_index() == 0) *p.out_scales.at(at.expert, row, column) = block.scale;
  }
  meet();
  if (warp == 1 && elect_one()) reach(p.experts);
}

// A release to the other SMs waits for the stores before it, so it has a warp of its own.
DEVICE void publish(const FeederParams& p) {
  for (int published = 0; published < p.experts;) {
    __nanosleep(200);
    int finished = p.experts;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      int reached;
      asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(reached) : "r"(address_of(shared->finished + team)) : "memory");
      finished = min(finished, reached);
    }
    if (finished == published) continue;
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(p.feed.finished + blockIdx.x), "r"(published = finished) : "memory");
  }
}

// With fewer live rows the GEMM ends sooner, so less is left to the CTAs that stay. One warp runs this.
DEVICE void share_out(const FeederParams& p) {
  u32 live = 0;
#pragma unroll 4
  for (int expert = lane_index(); expert < p.experts; expert += 32) live += max(__ldcg(p.counts + expert), 0);
  live = min(__reduce_add_sync(kAllLanes, live), p.rows);
  const int left = min(__float2int_rn(__fdividef(live, p.rows) * p.left), p.left);
  if (lane_index() == 0) shared->common = (p.experts - left) * p.down * p.across;
}

template <bool TRANSPOSES> DEVICE void feed(const FeederParams& p) {
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < kTeams) {
#pragma unroll
    for (u64& full : shared->full[threadIdx.x]) Mbarrier{address_of(&full)}.init(1);
    shared->finished[threadIdx.x] = 0;
    fence_mbarrier_init(), prefetch(p.map);
  }
  await_previous();
  if (threadIdx.x == 0) p.feed.finished[blockIdx.x] = 0, __threadfence();
  if (warp == 1) share_out(p);
  __syncthreads();
  let_next_start();
  if (warp < kTeams * kTeamWarps) quantize<TRANSPOSES>(p, warp / kTeamWarps, warp % kTeamWarps);
  else if (elect_one()) publish(p);
}

// In pairs, so that the SMs that are left can form the GEMM's.
#define KERNEL(NAME, TRANSPOSES) \
  extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(kThreads, 1) NAME(const __grid_constant__ FeederParams p) { \
    feed<TRANSPOSES>(p); \
  }
KERNEL(feed_plain, false) KERNEL(feed_transposed, true)
