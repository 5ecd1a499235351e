// Barriers, mbarriers and the completion of asynchronous copies.
#pragma once

#include "cuda/arch/intrinsics.hpp"

namespace waveattn {

// Barrier ids run from 0 to this less one. `barrier` uses id 0.
constexpr int kMaxHardwareBarriers = 16;

// The whole block meets, and its earlier writes become visible.
WAVEATTN_FN void barrier() { __syncthreads(); }
WAVEATTN_FN void lds_barrier() { barrier(); }

WAVEATTN_FN void syncwarp(u32 mask = kAllLanes) { __syncwarp(mask); }

// Arrives, and waits until `kThreads` threads have.
template <int kThreads>
WAVEATTN_FN void named_barrier(int id = 0) {
  static_assert(kThreads > 0 && kThreads % kWarpThreads == 0);
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// Counts towards `kThreads` without waiting.
template <int kThreads>
WAVEATTN_FN void named_barrier_arrive(int id = 0) {
  static_assert(kThreads > 0 && kThreads % kWarpThreads == 0);
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// Every thread of every block of the cluster meets.
WAVEATTN_FN void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Orders ordinary accesses to shared memory with those of TMA and wgmma.
WAVEATTN_FN void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier in shared memory. A phase ends when all its arrivals and expected bytes have come.
struct alignas(8) Mbarrier {
  u64 opaque;
};

// Names the phase in which an arrival happened.
using PhaseToken = u64;

enum class Scope { kBlock, kCluster };

WAVEATTN_FN void mbarrier_init(Mbarrier* mbarrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarrier)),
               "r"(arrivals)
               : "memory");
}

// Comes between `mbarrier_init` and the barrier that publishes it to TMA or to other blocks.
WAVEATTN_FN void mbarrier_init_fence() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

WAVEATTN_FN PhaseToken mbarrier_arrive(Mbarrier* mbarrier) {
  PhaseToken token;
  asm volatile("mbarrier.arrive.shared::cta.b64 %0, [%1];"
               : "=l"(token)
               : "r"(shared_address(mbarrier))
               : "memory");
  return token;
}

// It has no branch. One by lane at the end of a loop makes ptxas treat the whole loop as divergent,
// and keep its state out of the uniform registers.
WAVEATTN_FN void mbarrier_arrive_if(bool condition, Mbarrier* mbarrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cta.b64 _, [%1]; }" ::"r"(
          int{condition}),
      "r"(shared_address(mbarrier))
      : "memory");
}

// The address, in the cluster's shared memory, of block `rank`'s copy of `pointer`.
WAVEATTN_FN u32 cluster_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

WAVEATTN_FN void mbarrier_arrive_cluster(u32 address, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%1]; }"
      :
      : "r"(int{condition}), "r"(address)
      : "memory");
}

// Writes block `rank`'s copy of `to`, and reports the bytes to its copy of `landed`.
WAVEATTN_FN void store_in_cluster(u32* to, u32 value, Mbarrier* landed, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   cluster_address(to, rank)),
               "r"(value), "r"(cluster_address(landed, rank))
               : "memory");
}

// Arrives, and holds the phase open until `bytes` more have landed.
WAVEATTN_FN void mbarrier_arrive_expect_tx_shared(Mbarrier* mbarrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
      "r"(bytes)
      : "memory");
}

// The same without ordering memory. In the cluster's space it arrives in block `rank`, and the
// hardware gives no token.
template <Scope kScope = Scope::kBlock, Scope kSpace = Scope::kBlock>
WAVEATTN_FN auto mbarrier_arrive_expect_tx_relaxed(Mbarrier* mbarrier, int bytes,
                                                   int rank = cluster_rank()) {
  static_assert(kSpace == Scope::kBlock || kScope == Scope::kCluster,
                "the cluster's space needs the cluster's scope");
  if constexpr (kSpace == Scope::kCluster) {
    asm volatile("mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     cluster_address(mbarrier, rank)),
                 "r"(bytes)
                 : "memory");
  } else {
    PhaseToken token;
    if constexpr (kScope == Scope::kCluster) {
      asm volatile("mbarrier.arrive.expect_tx.relaxed.cluster.shared::cta.b64 %0, [%1], %2;"
                   : "=l"(token)
                   : "r"(shared_address(mbarrier)), "r"(bytes)
                   : "memory");
    } else {
      asm volatile("mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 %0, [%1], %2;"
                   : "=l"(token)
                   : "r"(shared_address(mbarrier)), "r"(bytes)
                   : "memory");
    }
    return token;
  }
}

// Whether the token's phase has ended. It never blocks.
WAVEATTN_FN bool mbarrier_test_wait(Mbarrier* mbarrier, PhaseToken token) {
  u32 ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(shared_address(mbarrier)), "l"(token)
      : "memory");
  return ended;
}

// Whether the phase with this parity has ended. It never blocks.
WAVEATTN_FN bool mbarrier_test_parity(Mbarrier* mbarrier, u32 parity) {
  u32 ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(shared_address(mbarrier)), "r"(parity)
      : "memory");
  return ended;
}

// Sleeps until the phase ends or time runs out: `nanoseconds`, or with 0 the hardware's own limit.
WAVEATTN_FN bool mbarrier_suspend(Mbarrier* mbarrier, u32 parity, u32 nanoseconds) {
  u32 ended;
  if (nanoseconds == 0) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(shared_address(mbarrier)), "r"(parity)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, %3;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(shared_address(mbarrier)), "r"(parity), "r"(nanoseconds)
        : "memory");
  }
  return ended;
}

// Retries until `done()`. Test kernels define a limit in cycles, so that a deadlock traps.
template <class Done>
WAVEATTN_FN void spin_until(Done done) {
#ifdef WAVEATTN_SPIN_LIMIT
  for (const i64 start = clock64(); !done();) {
    if (clock64() - start > WAVEATTN_SPIN_LIMIT) __trap();
  }
#else
  while (!done()) {
  }
#endif
}

// Waits for the phase with this parity to end. `nanoseconds` bounds one suspension, not the wait.
WAVEATTN_FN void mbarrier_try_wait_parity_shared(Mbarrier* mbarrier, u32 parity,
                                                 u32 nanoseconds = 0) {
  spin_until([&] { return mbarrier_suspend(mbarrier, parity, nanoseconds); });
}

// Holds the phase open until this thread's earlier `cp.async` copies have landed. With
// `kNoIncrement` that counts as one of the phase's arrivals.
template <bool kNoIncrement = false>
WAVEATTN_FN void async_copy_arrive(Mbarrier* mbarrier) {
  const u32 address = shared_address(mbarrier);
  if constexpr (kNoIncrement) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  } else {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
}

WAVEATTN_FN void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes this thread's open bulk copies into a group.
WAVEATTN_FN void cp_async_bulk_commit_group() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Leaves at most `kPending` groups unfinished. With `kRead` a group counts as finished once its
// sources may be reused.
template <int kPending, bool kRead = true>
WAVEATTN_FN void cp_async_bulk_wait_group() {
  if constexpr (kRead) {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
  } else {
    asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
  }
}

#if __CUDA_ARCH__ >= 1000
// Blackwell pairs blocks for its matrix instructions, and this bit of an address picks one of the
// pair. These two are compiled for sm_100a but have never been run.
constexpr u32 kPeerBlockBit = 1 << 24;

WAVEATTN_FN void umma_arrive_leader_cta(Mbarrier* mbarrier) {
  mbarrier_arrive_cluster(shared_address(mbarrier) & ~kPeerBlockBit);
}

WAVEATTN_FN void umma_arrive_peer_cta(Mbarrier* mbarrier) {
  mbarrier_arrive_cluster(shared_address(mbarrier) | kPeerBlockBit);
}
#endif

}  // namespace waveattn
