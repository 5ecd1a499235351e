// Asynchronous copies between global and shared memory.
#pragma once

#include "cuda/arch/sync.hpp"

namespace waveattn {

// The driver's `CUtensorMap`: a tensor's extents and strides, and the box that one copy moves.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The first element of a box, innermost axis first. What lies outside the tensor arrives as zeros.
struct BoxOrigin {
  int x, y, z, w;
};

WAVEATTN_FN void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// How long the L2 cache keeps what a copy reads. An H200 streams 9% slower under `evict_normal`
// than under `evict_unchanged`.
struct CachePolicy {
  u64 bits;

  WAVEATTN_FN explicit CachePolicy(bool evict_first = false) {
    if (evict_first) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    } else {
      asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(bits));
    }
  }
};

WAVEATTN_FN void tma_load(void* to, const TensorMap& map, BoxOrigin at, Mbarrier* landed,
                          CachePolicy policy = CachePolicy()) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(landed)),
      "l"(policy.bits)
      : "memory");
}

// Writes `to` and reports to `landed` in each block of the cluster whose bit is set in `blocks`.
WAVEATTN_FN void tma_load_multicast(void* to, const TensorMap& map, BoxOrigin at, Mbarrier* landed,
                                    u16 blocks, CachePolicy policy = CachePolicy()) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(landed)),
      "h"(blocks), "l"(policy.bits)
      : "memory");
}

// Brings a box into the L2 cache.
WAVEATTN_FN void tma_prefetch(const TensorMap& map, BoxOrigin at,
                              CachePolicy policy = CachePolicy()) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy.bits)
      : "memory");
}

// In the copies below, addresses and sizes are multiples of 16 bytes.
WAVEATTN_FN void bulk_load(void* to, u64 from, int bytes, Mbarrier* landed,
                           CachePolicy policy = CachePolicy()) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(landed)), "l"(policy.bits)
      : "memory");
}

// Joins this thread's open bulk group.
WAVEATTN_FN void bulk_store(u64 to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

// Reads the first `bytes` only, and writes zeros for the rest.
WAVEATTN_FN void cp_async_16(void* to, u64 from, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

// The same for 16 bytes or 4, to which the addresses are aligned.
template <int kBytes>
WAVEATTN_FN void cp_async(void* to, u64 from, int bytes) {
  if constexpr (kBytes == 16) return cp_async_16(to, from, bytes);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

}  // namespace waveattn
