// Hopper's mbarriers, TMA and other copies, and WGMMA's descriptors. A u32 address is an address in shared memory.
#pragma once
#include "common/base.cuh"

DEVICE u32 address_of(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }  // in shared memory

struct alignas(64) TensorMap { u64 opaque[16]; };

struct Mbarrier {
  u32 address;
  DEVICE void init(u32 arrivals) const { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals)); }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }
  DEVICE void arrive_expect_tx(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  DEVICE u32 in_cta(u32 cta) const {
    u32 there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address), "r"(cta));
    return there;
  }
  DEVICE void arrive_after_cp_async() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  DEVICE bool has_passed(u32 parity) const {
    u32 passed;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(passed) : "r"(address), "r"(parity) : "memory");
    return passed;
  }
  DEVICE void wait(u32 parity) const {
    asm volatile("{.reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], %1, 0x989680; @!p bra W;}"
                 ::"r"(address), "r"(parity) : "memory");
  }
};

DEVICE void arrive_across_cluster(u32 address) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
}

// True in one lane, always the same. Copies started under this need no loop over the lanes, as under `lane == 0`.
DEVICE bool elect_one() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// Relaxed, since a release would wait for the thread's global stores.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// Before a thread ends. It is a fault to signal a CTA that has left, and only a release waits for signals on their way.
DEVICE void leave_cluster() { asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait;" ::: "memory"); }
template <int THREADS> DEVICE void named_barrier_sync() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }
template <int COUNT> DEVICE void dealloc_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void alloc_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The normal policy is the hardware's default, as a constant. With `createpolicy`'s evict_normal, SMs that read the
// same rows at the same time were up to 1.5 times slower.
DEVICE u64 cache_policy(bool read_once) {
  u64 first;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  return read_once ? first : u64(1) << 60;
}

struct Box { int byte, row, group; };  // the corner of a copy; in a map of floats, `byte` counts floats

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void tma_load(u32 to, const TensorMap& map, Box box, Mbarrier done, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%3, %4, %5}], [%2], %6;"
               ::"r"(to), "l"(&map), "r"(done.address), "r"(box.byte), "r"(box.row), "r"(box.group), "l"(policy) : "memory");
}

DEVICE void tma_load_multicast(u32 to, const TensorMap& map, Box box, Mbarrier done, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
               " [%0], [%1, {%3, %4, %5}], [%2], %6, %7;"
               ::"r"(to), "l"(&map), "r"(done.address), "r"(box.byte), "r"(box.row), "r"(box.group), "h"(u16(3)), "l"(policy)
               : "memory");
}

DEVICE u32 in_other_cta(u32 address) { return Mbarrier{address}.in_cta(blockIdx.x % 2 ^ 1); }

// Both write to the same place in the pair's other CTA, and count their bytes on its barrier.
DEVICE void copy_to_other_cta(u32 address, u32 bytes, Mbarrier done) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(in_other_cta(address)), "r"(address), "r"(bytes), "r"(in_other_cta(done.address)) : "memory");
}
DEVICE void store_in_other_cta(u32 address, u32 value, Mbarrier done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(in_other_cta(address)), "r"(value), "r"(in_other_cta(done.address)) : "memory");
}

DEVICE void tma_prefetch(const TensorMap& map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               ::"l"(&map), "r"(box.byte), "r"(box.row), "r"(box.group) : "memory");
}

DEVICE void tma_store(const TensorMap& map, Box box, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];"
               ::"l"(&map), "r"(from), "r"(box.byte), "r"(box.row), "r"(box.group) : "memory");
}
DEVICE void tma_reduce_add(const TensorMap& map, Box box, u32 from) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group.L2::cache_hint [%0, {%2, %3, %4}], [%1], %5;"
               ::"l"(&map), "r"(from), "r"(box.byte), "r"(box.row), "r"(box.group), "l"(cache_policy(true)) : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once TMA has read the source of all but the last PENDING commits.
template <int PENDING> DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
// Returns once all that this thread has committed is in global memory, so that a release covers it.
DEVICE void await_bulk_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); fence_async_proxy_global(); }

// Predicated, since the loops around it are too short to afford a branch.
DEVICE void cp_async_float_if(bool wanted, u32 to, const float* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}"
               ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory");
}

DEVICE void cp_async_16(u32 to, const u8* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Unless the bytes `exist`, it reads nothing and writes zeros.
DEVICE void cp_async_16_or_zeros(bool exist, u32 to, const u8* from) {
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
               ::"r"(to), "l"(from), "r"(u32(exist)) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE float load_float(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

DEVICE float2 load_float2(u32 address) {
  float2 value;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "r"(address));
  return value;
}

DEVICE void load_float4(float* to, u32 address) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "r"(address));
}

template <class T> DEVICE u32 load_unsigned(u32 address) {
  u32 value;
  if constexpr (sizeof(T) == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address));
  else if constexpr (sizeof(T) == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address));
  else asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}

DEVICE uint4 load_uint4(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address));
  return v;
}

DEVICE void store_unsigned(u32 address, u32 value) { asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory"); }

DEVICE void store_uint4(u32 address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

DEVICE void store_float2(u32 address, float low, float high) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(low), "f"(high) : "memory");
}

DEVICE void stmatrix(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

DEVICE void stmatrix_trans(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

DEVICE uint4 ldmatrix_trans(u32 address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
  return v;
}

// Where the 16-byte chunk of a 128-byte row lies in a tile with the 128-byte swizzle.
DEVICE u32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Swizzled 128-byte rows as WGMMA addresses them: in units of 16 bytes, within the CTA.
struct MatrixDescriptor {
  u32 place;
  DEVICE MatrixDescriptor(const void* rows, u32 first_row) : place((u32(__cvta_generic_to_shared(rows)) >> 4 & 0x3fff) + first_row * 8) {}
  DEVICE MatrixDescriptor below(int rows) const { MatrixDescriptor m = *this; m.place += rows * 8; return m; }
};
