// Lets the second GEMM start on the SMs that the first has left, while the first's last tiles still run.
//
// The first GEMM leads: it counts each expert's finished rows. The second follows: a tile waits only for its own
// expert, and pairs of CTAs draw their units by tickets, since some start later than others. The follower's launch
// begins once all of the leader's CTAs have, so these never wait for an SM. Without `GemmParams::relay` neither happens.
#pragma once
#include "sm90/gemm/epilogues.cuh"
#include "sm90/gemm/staging.cuh"

// With 4-bit weights or biases the second GEMM's scheduling warp has too few registers for this.
constexpr bool kRelays = !Operand::kPacked && !kHasBias;
template <class Epilogue> constexpr bool kMayLead = false;
template <class Activation> constexpr bool kMayLead<StoreActivated<Activation>> = kRelays;
template <class Epilogue> constexpr bool kMayFollow = kRelays && !Epilogue::kQuantizesOutput && !GATHERS_ROWS;
template <class Epilogue> DEVICE bool leads(const GemmParams& p) { return kMayLead<Epilogue> && p.relay.progress; }
template <class Epilogue> DEVICE bool follows(const GemmParams& p) { return kMayFollow<Epilogue> && p.relay.progress; }

// The GEMMs of a training pass may be fed, as in feed.cuh. Biases leave the scheduling warp too few registers for that.
template <class Epilogue> constexpr bool kMayBeFed = kLoadsBlockScales && !kHasBias && !Epilogue::kQuantizesOutput;
template <class Activation> constexpr bool kMayBeFed<SaveAndStoreActivated<Activation>> = kLoadsBlockScales && !kHasBias;
template <class Epilogue> DEVICE bool is_fed(const GemmParams& p) { return kMayBeFed<Epilogue> && p.feed.finished; }

// In place of `pdl_wait`. A follower does not wait here, so the leader lets it start only after its own wait.
template <class Epilogue> DEVICE void await_inputs(const GemmParams& p) {
  if (leads<Epilogue>(p)) await_previous();
  let_next_start();
  if (!follows<Epilogue>(p) && !is_fed<Epilogue>(p)) await_previous();
}

// The pair's first CTA draws the ticket for its tile of this number, and tells the other.
DEVICE u32 draw_for_pair(Progress& progress, u32 number) {
  const Mbarrier sent = mbarrier(shared().landed, 0), taken = mbarrier(shared().landed, 1);
  u32 drawn = 0;
  if (lane_index() == 0) {
    if (blockIdx.x % 2 == 0) {
      drawn = atomicAdd(&progress.tickets, 1u);
      taken.wait(number % 2 ^ 1);
      store_in_other_cta(address_of(&shared().ticket), drawn, sent);
    } else {
      sent.arrive_expect_tx(sizeof(u32)), sent.wait(number % 2);
      drawn = load_unsigned<u32>(address_of(&shared().ticket));
    }
  }
  drawn = uniform(drawn);
  if (lane_index() == 0 && blockIdx.x % 2) arrive_across_cluster(taken.in_cta(0));
  __syncwarp();
  return drawn;
}

// A dealer picks a CTA's units, and queues their tiles. The scheduling warp runs it. In `push` one lane `has_it`, and
// knows the `rows` of its expert.
struct TicketDealer {
  static constexpr bool kInRounds = false;
  u32 pushed = 0, ticket = 0;

  DEVICE u32 first_unit(const GemmParams& p) { return ticket = draw_for_pair(*p.relay.progress, 0); }

  // How many units further on the next one is. A ticket is drawn as late as still keeps the loading warps busy.
  DEVICE u32 step(const GemmParams& p) {
    await_taken(pushed - 3);
    const u32 before = ticket;
    return (ticket = draw_for_pair(*p.relay.progress, pushed)) - before;
  }

  DEVICE void push(const GemmParams& p, Tile& tile, bool has_it, int rows) {
    if (has_it) await_count(p.relay.progress->finished[tile.expert], rows * p.relay.column_tiles);
    __syncwarp();
    fence_async_proxy_global();
    place_of_tile(pushed++).push(tile, has_it);
  }

  DEVICE void finish(const GemmParams&) {
    place_of_tile(pushed).push(Tile{});
    await_previous();  // this launch's end stands for the leader's too
  }
};

// For a launch that does not follow: the pairs take turns.
template <class Epilogue, bool STAGES> struct RoundDealer {
  static constexpr bool kInRounds = true;
  u32 pushed = 0;
  u32 fed_experts = 0;  // known to be complete
  Stager stager;

  DEVICE u32 first_unit(const GemmParams&) { return blockIdx.x / 2; }
  DEVICE u32 step(const GemmParams&) { return gridDim.x / 2; }

  DEVICE void push(const GemmParams& p, Tile& tile, bool has_it, int) {
    count_finished(p, pushed - queued(p));
    if (is_fed<Epilogue>(p)) {
      const u32 wanted = __reduce_max_sync(kAllLanes, has_it ? tile.expert + 1 : 0);
      if (wanted > fed_experts) fed_experts = await_experts(p.feed, wanted);
    }
    if (stages(p)) stager.push(p, pushed, tile, has_it);
    else place_of_tile(pushed).push(tile, has_it);
    ++pushed;
  }

  DEVICE void finish(const GemmParams& p) {
#pragma unroll 1
    for (u32 back = queued(p); back > 0; --back) {
      count_finished(p, pushed - back);
      if (back == queued(p)) place_of_tile(pushed).push(Tile{});  // the last tile cannot end before this
    }
    if (is_fed<Epilogue>(p)) await_previous();  // this launch's end stands for the feeder's too
  }

  static DEVICE bool stages(const GemmParams& p) { return STAGES && p.staging.rows; }
  static DEVICE u32 queued(const GemmParams& p) { return stages(p) ? Stager::kQueued : kQueuedTiles; }

  // A tile's results are in memory when all warps have taken it off the queue.
  static DEVICE void count_finished(const GemmParams& p, int number) {
    if (!leads<Epilogue>(p) || number < 0) return;
    await_taken(number);
    if (lane_index() == 0) {
      const Tile& tile = place_of_tile(number).front();
      asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(p.relay.progress->finished + tile.expert), "r"(tile.rows) : "memory");
    }
    __syncwarp();
  }
};
