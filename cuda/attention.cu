// Attention on Hopper, for prefill and decode alike: persistent blocks, each with one producer warp
// group that loads tiles into rings, and consumer warp groups that multiply them.

#include "cuda/attention/producer.hpp"
#if WAVEATTN_LATENT
#include "cuda/attention/latent_consumer.hpp"
#define WAVEATTN_CONSUMER LatentConsumer
#else
#include "cuda/attention/consumer.hpp"
#define WAVEATTN_CONSUMER Consumer
#endif

// Even a cluster of one would change how blocks are launched.
#if WAVEATTN_CLUSTER_SIZE > 1
#define WAVEATTN_CLUSTER __cluster_dims__(WAVEATTN_CLUSTER_SIZE)
#else
#define WAVEATTN_CLUSTER
#endif

namespace waveattn {

// A multiprocessor has 512 registers for each thread of a warp group, and a block starts with equal
// shares in multiples of 8. The producer then gives the consumers what it does not need.
constexpr int kBlockRegisters = 512 / (1 + kConsumers) / 8 * 8 * (1 + kConsumers);
constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
constexpr int kConsumerRegisters = (kBlockRegisters - kProducerRegisters) / kConsumers / 8 * 8;
constexpr bool kMovesRegisters = kConsumers > 1;

template <class Signals>
WAVEATTN_FN void init_ring(Signals& signals, const Call& call) {
  if (call.uses_tma()) {
    signals.ring().init_barriers(lane_index());
  } else {
    signals.ring().init_barriers_cpasync(lane_index(), kWarpThreads);
  }
}

// Writes the ones beside the values, and zeroes the padding of queries and keys. Stale columns
// would join the dot products. Stale rows of queries could change when their warp rescales, and so
// the last bits of its other rows.
WAVEATTN_FN void fill_padding(const Call& call, Shared& shared, int consumer) {
  const int chunks = chunks_of(call.args.head_dim);
  const int rows = call.tiling.group_tokens * call.tiling.packed_heads;
  if (!kLatent || consumer == 0) {
    shared.queries[consumer].clear_rows([&](int row) { return row >= rows; });
    shared.queries[consumer].fill_columns_from(chunks, 0);
  }
#pragma unroll 1
  for (int stage = consumer; stage < call.key_stages(); stage += kConsumers) {
    shared.keys[stage].fill_columns_from(chunks - kFirstKeyColumn / kChunkColumns, 0);
  }
#pragma unroll 1
  for (int stage = consumer; kOnesColumn && stage < kValueStages; stage += kConsumers) {
    shared.values[stage].fill_columns_from(kValueChunks, pack_halves(1, 1, kDtype));
  }
  fence_async_proxy();
}

// Every step waits on cold memory and all of a short call waits on them, so each has its own warp.
WAVEATTN_FN void set_up(const Call& call, Shared& shared) {
  const int warp = warp_index();
  if (warp == 0) {
    if (lane_index() == 0) Scheduler{call, shared}.find_first();
  } else if (warp == 1) {
    if (lane_index() == 0) {
      shared.work_ring().init_barriers(1, kBlockThreads - kWarpThreads);
      mbarrier_init(&shared.job_wanted, 1);
      // This is for the job that warp 0 is finding, which no one reads before the barrier.
      shared.work_ring().arrive_full(0);
      if (kClusterSize > 1) shared.job_relay.init();
    }
    for (auto& signals : shared.query_signals) init_ring(signals, call);
  } else if (warp == 2) {
    init_ring(shared.key_signals, call);
    init_ring(shared.value_signals, call);
    if (kMaskBytes > 0) {
      for (auto& signals : shared.mask_signals) signals.ring().init_barriers(lane_index());
    }
  } else if (warp == 3) {
    if (kRowGroups == 1 && call.tiling.starts_at_first_key) {
      with_loader(call, [&](auto loader) { prefetch_first_tiles(call, loader); });
    }
    if (lane_index() == 0 && call.uses_tma()) {
      prefetch_tensor_map(call.maps.q.whole);
      prefetch_tensor_map(call.maps.k.whole);
      prefetch_tensor_map(call.maps.v.whole);
      if (kGeneral && call.tiling.stages_mask) prefetch_tensor_map(call.maps.mask);
    }
  } else {
    fill_padding(call, shared, group_index() - 1);
  }
  mbarrier_init_fence();
  // No thread may use a signal, a tile or the first job before it is initialised, in any block.
  if constexpr (kClusterSize == 1) {
    barrier();
  } else {
    cluster_sync();
  }
}

extern "C" __global__ void WAVEATTN_CLUSTER __launch_bounds__(kBlockThreads, 1)
    WAVEATTN_SYMBOL(const __grid_constant__ TensorMaps maps,
                    const __grid_constant__ AttentionArgs args,
                    const __grid_constant__ Tiling tiling) {
  extern __shared__ __align__(alignof(Shared)) u8 shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Call call{maps, args, tiling};
  set_up(call, shared);
  allow_next_kernel();

  if (const int group = group_index(); group == 0) {
    if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
    produce(call, shared);
  } else {
    if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
    WAVEATTN_CONSUMER(call, shared, group - 1).run();
  }
  // No block may exit while another still signals it.
  if constexpr (kClusterSize > 1) cluster_sync();
}

}  // namespace waveattn
