// Attention on Hopper, for prefill and decode alike: persistent blocks, each with one producer warp
// group that loads tiles into rings, and consumer warp groups that multiply them.

#include "cuda/attention/expander.hpp"
#include "cuda/attention/producer.hpp"
#if WAVEATTN_LATENT
#include "cuda/attention/latent_consumer.hpp"
#define WAVEATTN_CONSUMER LatentConsumer
#elif WAVEATTN_DIRECT
#include "cuda/attention/direct_consumer.hpp"
#define WAVEATTN_CONSUMER DirectConsumer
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
// shares in multiples of 8. The other groups then give the consumers what they do not need.
constexpr int kBlockRegisters = 512 / kBlockGroups / 8 * 8 * kBlockGroups;
constexpr int kProducerRegisters = kConsumers == 1   ? 88
                                   : kConsumers == 3 ? 32
                                   : kDirect         ? 72
                                   : kMixed          ? 48
                                                     : 40;
constexpr int kExpanderRegisters = kConsumers == 1 ? 88 : 40;
constexpr int kSpareRegisters =
    kBlockRegisters - kProducerRegisters - kExpanders * kExpanderRegisters;
constexpr int kConsumerRegisters = lesser(kSpareRegisters / kConsumers / 8 * 8, 256);
constexpr bool kMovesRegisters = kBlockGroups > 2;

template <class Signals>
WAVEATTN_FN void init_ring(Signals& signals, const Call& call) {
  if (call.uses_tma()) {
    signals.ring().init_barriers(lane_index());
  } else {
    signals.ring().init_barriers_cpasync(lane_index(), kWarpThreads);
  }
}

// An expander's warps fill the tiles of a quantised tensor, and the producer its ring of codes.
template <bool kValues, class Signals>
WAVEATTN_FN void init_side(Signals& signals, const Call& call, Shared& shared) {
  if (!Side<kValues>{call}.has_codes()) return init_ring(signals, call);
  signals.ring().init_barriers_cpasync(lane_index(), kGroupWarps);
  init_ring(shared.mixed().signals[kValues], call);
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
    init_side<false>(shared.key_signals, call, shared);
    init_side<true>(shared.value_signals, call, shared);
#if WAVEATTN_LATENT
    if (lane_index() == 0) shared.handoff_ring().init_barriers(kGroupThreads, kGroupThreads);
#endif
    if (kMaskBytes > 0) {
      for (auto& signals : shared.mask_signals) signals.ring().init_barriers(lane_index());
    }
  } else if (warp == 3) {
    if (kRowGroups == 1 && call.tiling.starts_at_first_key) {
      with_loader(call, [&](auto loader) { prefetch_first_tiles(call, loader); });
    }
    if (lane_index() == 0 && call.uses_tma()) {
      if (!kMixed || call.args.dtype != DType::kF32) prefetch_tensor_map(call.maps.q.whole);
      if (!kMixed || !call.tiling.key_codes.is_one_run) prefetch_tensor_map(call.maps.k.whole);
      if (!kMixed || !call.tiling.value_codes.is_one_run) prefetch_tensor_map(call.maps.v.whole);
      if (kGeneral && call.tiling.stages_mask) prefetch_tensor_map(call.maps.mask);
    }
  } else if (!kDirect && (!kMixed || group_index() <= kConsumers)) {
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
  } else if (kExpanders > 0 && group > kConsumers) {
    shrink_registers<kExpanderRegisters>();
    group == kConsumers + 1 ? Expander<false>(call, shared).run()
                            : Expander<true>(call, shared).run();
  } else {
    if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
    WAVEATTN_CONSUMER(call, shared, group - 1).run();
  }
  // No block may exit while another still signals it.
  if constexpr (kClusterSize > 1) cluster_sync();
}

}  // namespace waveattn
