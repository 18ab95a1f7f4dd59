// The counters by which the CTAs of fused_mlp.cu follow each other. The launch before it clears them.
#pragma once
#include "common/base.cuh"

constexpr int kMostExperts = 512;

// Mirrors formats.PROGRESS_WORDS.
struct Progress {
  u32 tickets;  // drawn so far
  u32 finished[kMostExperts];  // each expert's tiles of the first GEMM
};

DEVICE void clear_progress(int* words) {
  for (int i = threadIdx.x; i < sizeof(Progress) / 4; i += blockDim.x) words[i] = 0;
}

// Only the first lane's result is a ticket. Nothing waits for it until it is used.
DEVICE u32 draw_ticket(Progress& progress) {
  u32 ticket = 0;
  asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;}"
               : "+r"(ticket) : "l"(&progress.tickets), "r"(lane_index()) : "memory");
  return ticket;
}

// What the caller wrote before, or saw at a barrier, is visible after `await_count`.
DEVICE void count_one(u32& counter) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&counter) : "memory"); }

DEVICE void await_count(const u32& counter, u32 least) {
  u32 count;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(&counter) : "memory");
  while (count < least);
}
