// Rings of shared-memory slots on mbarriers.
#pragma once

#include "common/pipeline.hpp"
#include "cuda/arch/sync.hpp"

namespace waveattn {

// The pipeline interface of common/pipeline.hpp. Arrivals are counted in threads.
template <int kStages>
struct NvidiaMbarBackend : SlotSignals<Mbarrier, kStages> {
  using Base = SlotSignals<Mbarrier, kStages>;
  using Base::Base, Base::full, Base::empty;

  WAVEATTN_FN void init_barriers(int producers, int consumers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier_init(full + stage, producers);
      mbarrier_init(empty + stage, consumers);
    }
  }

  template <u32 kTicks = 0>
  WAVEATTN_FN void wait_full(int stage, u32 phase) const {
    mbarrier_try_wait_parity_shared(full + stage, phase & 1, kTicks);
  }

  template <u32 kTicks = 0>
  WAVEATTN_FN void wait_empty(int stage, u32 phase) const {
    mbarrier_try_wait_parity_shared(empty + stage, phase & 1, kTicks);
  }

  WAVEATTN_FN bool try_full(int stage, u32 phase) const {
    return mbarrier_test_parity(full + stage, phase & 1);
  }

  WAVEATTN_FN bool try_empty(int stage, u32 phase) const {
    return mbarrier_test_parity(empty + stage, phase & 1);
  }

  WAVEATTN_FN void arrive_full(int stage) const { mbarrier_arrive(full + stage); }
  WAVEATTN_FN void arrive_empty(int stage) const { mbarrier_arrive(empty + stage); }
};

static_assert(PipelineBackend<NvidiaMbarBackend<2>>);

// How a ring's slots are filled.
enum class Transfer {
  // One thread announces the bytes, and the copy engine ends the phase.
  kTma,
  // Every thread of a warp group, or of a warp, copies, with `cp.async` or ordinary stores.
  kCpAsync,
};

// A ring with one producer and `kConsumers` warp groups that each read every slot. In a cluster a
// slot is free once the consumers of all blocks have left it, since a multicast writes it in all;
// end such a kernel with `cluster_sync`, so that no block exits while others still signal it.
//
// Consumers release every slot before their loop, so both sides begin at `start()`. A producer that
// began a lap ahead, at `RingState::producer()`, would wait for the wrong phase.
template <int kStages, int kConsumers, int kClusterSize = 1>
struct RingBuffer {
  using State = RingState<kStages>;

  NvidiaMbarBackend<kStages> signals;

  WAVEATTN_FN RingBuffer(Mbarrier* full_mbar, Mbarrier* empty_mbar)
      : signals(full_mbar, empty_mbar) {}

  WAVEATTN_FN static constexpr State start() { return {0, 0}; }

  // Follow either with `mbarrier_init_fence`, and then `barrier` or `cluster_sync`.
  WAVEATTN_FN void init_barriers(int thread) const {
    if (thread == 0) signals.init_barriers(1, kConsumers * kClusterSize);
  }

  WAVEATTN_FN void init_barriers_cpasync(int thread, int producers = kGroupThreads) const {
    if (thread == 0) signals.init_barriers(producers, kConsumers * kClusterSize);
  }

  WAVEATTN_FN void arrive_empty_barriers(int thread_in_group) const {
    for (int stage = 0; stage < kStages; ++stage) consumer_signal_empty(stage, thread_in_group);
  }

  // With TMA one thread calls this, and names all the bytes that the slot will receive, from this
  // block's copies and from other blocks' multicasts.
  WAVEATTN_FN void producer_wait_for_empty(State state, int expected_bytes = 0) const {
    signals.wait_empty(state.stage, state.phase);
    if (expected_bytes > 0) mbarrier_arrive_expect_tx_shared(full_handle(state), expected_bytes);
  }

  // What a TMA copy into the slot reports to.
  WAVEATTN_FN Mbarrier* full_handle(State state) const { return signals.full_handle(state.stage); }

  template <Transfer kTransfer>
  WAVEATTN_FN void producer_signal_full(State& state) const {
    if constexpr (kTransfer == Transfer::kCpAsync) {
      async_copy_arrive(full_handle(state));
      signals.arrive_full(state.stage);
    }
    state.step();
  }

  WAVEATTN_FN void consumer_wait_for_full(State state) const {
    signals.wait_full(state.stage, state.phase);
  }

  // One thread speaks for its warp group, so the whole group must be done with the slot: a finished
  // wgmma shows that, and ordinary loads need a barrier first.
  WAVEATTN_FN void consumer_signal_empty(int stage, int thread_in_group) const {
    Mbarrier* empty = signals.empty_handle(stage);
    if constexpr (kClusterSize == 1) {
      mbarrier_arrive_if(thread_in_group == 0, empty);
    } else {
      const int rank = thread_in_group % kClusterSize;
      mbarrier_arrive_cluster(cluster_address(empty, rank), thread_in_group == rank);
    }
  }

  WAVEATTN_FN static void consumer_advance(State& state) { state.step(); }
};

// The shared memory of a `RingBuffer`'s signals.
template <int kStages, int kConsumers, int kClusterSize = 1>
struct RingSignals {
  Mbarrier full[kStages];
  Mbarrier empty[kStages];

  WAVEATTN_FN RingBuffer<kStages, kConsumers, kClusterSize> ring() { return {full, empty}; }
};

// A ring of one number, from a thread of a pair's first block to a thread of its second.
class PairRelay {
 public:
  // Follow it with `mbarrier_init_fence` and `cluster_sync`.
  WAVEATTN_FN void init() {
    mbarrier_init(&signal_, 1);
    phase_ = 0;
  }

  // Gives both threads what `make()` gives in the first block.
  template <class Make>
  WAVEATTN_FN u32 share(Make make) {
    const u32 phase = phase_++;
    if (cluster_rank() == 0) {
      const u32 number = make();
      // The second block must have read the number before.
      mbarrier_try_wait_parity_shared(&signal_, ~phase & 1);
      store_in_cluster(&number_, number, &signal_, 1);
      return number;
    }
    mbarrier_arrive_expect_tx_shared(&signal_, sizeof(number_));
    mbarrier_try_wait_parity_shared(&signal_, phase & 1);
    const u32 number = number_;
    mbarrier_arrive_cluster(cluster_address(&signal_, 0));
    return number;
  }

 private:
  // It says "empty" in the first block, and "full" in the second.
  Mbarrier signal_;
  u32 number_;
  u32 phase_;
};

}  // namespace waveattn
