// Lets a GEMM run while feeder.cu quantises its weights on the other SMs.
//
// The feeder is launched first, and lets the GEMM start only after its own wait for earlier launches. It waits for
// nothing else, so the two cannot block each other. A tile waits until each of the feeder's CTAs is past its expert.
#pragma once
#include "sm90/ptx.cuh"

constexpr int kMostFeeders = 160;  // mirrors formats.FEED_WORDS

struct Feed {
  u32* finished;  // for each of the feeder's CTAs, the experts of which it has stored all its blocks; may be null
  u32 ctas;
};

// Returns how many experts are complete, once that is at least `wanted`. The whole warp calls it.
DEVICE u32 await_experts(const Feed& feed, u32 wanted) {
  u32 complete;
  do {
    complete = ~0u;
#pragma unroll
    for (int first = 0; first < kMostFeeders; first += 32) {
      u32 finished;
      asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(finished) : "l"(feed.finished + min(first + lane_index(), feed.ctas - 1)) : "memory");
      complete = min(complete, finished);
    }
    complete = __reduce_min_sync(kAllLanes, complete);
    if (complete < wanted) __nanosleep(200);
  } while (complete < wanted);
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
  fence_async_proxy_global();
  __syncwarp();
  return complete;
}
