// The warp group that fetches jobs and fills the rings.
#pragma once

#include "cuda/attention/loaders.hpp"
#include "cuda/attention/scheduler.hpp"

namespace waveattn {

enum Duty { kLoadKeys = 1, kLoadValues = 2, kLoadQueries = 4, kLoadAll = 7 };

// With TMA each duty has a warp of its own, so that one full ring holds up no other.
constexpr int kTmaWarps = 3;

template <int kDuties, class Loader>
WAVEATTN_FN void load_jobs(const Call& call, Shared& shared) {
  constexpr u32 kTilesAhead = 3;
  const Loader loader{call};
  const int stride = call.tiling.stride;
  WorkReader reader{shared};
  auto query_state = shared.query_signals[0].ring().start();
  auto key_state = shared.key_signals.ring().start();
  auto value_state = shared.value_signals.ring().start();
  for (;;) {
    const int slot = reader.next();
    const Work& work = shared.work[slot];
    if (!work.exists()) return;

    if constexpr (kDuties & kLoadQueries) {
#pragma unroll 1
      for (int group = 0; group < kRowGroups; ++group) {
        auto state = query_state;
        loader.load_queries(shared.queries[group], shared.query_signals[group].ring(), state, work,
                            group);
      }
      query_state.step();
    }
#pragma unroll 1
    for (int step = work.route.steps.begin; step < work.route.steps.end; step += stride) {
      if constexpr (kDuties == kLoadQueries) break;
      const int tile = work.route.at(call, step).tile;
      const KeyPlace place = KeyPlace::of(call, work.sequence, loader.own_key(tile));
      // With one state for both rings, the gathering group has registers enough.
      static_assert(!kGeneral || kKeyStages == kValueStages);
      if constexpr (kDuties == kLoadAll) value_state = {key_state.stage, key_state.phase};
      if constexpr (kDuties & kLoadKeys) {
        loader.template load_keys<false>(shared.keys[key_state.stage], shared.key_signals.ring(),
                                         key_state, place, work.kv_head);
        if (kGeneral || kRowGroups == 1) {
          prefetch_page_number(call, work.sequence, loader.own_key(tile + kTilesAhead * stride));
        }
      }
      if constexpr (kDuties & kLoadValues) {
        loader.template load_keys<true>(shared.values[value_state.stage],
                                        shared.value_signals.ring(), value_state, place,
                                        work.kv_head);
      }
    }
    reader.release(slot);
    // Taking a job only when the last one's keys are under way keeps the blocks balanced.
    if (kDuties & kLoadKeys && index_in_group() == 0) {
      Scheduler{call, shared}.publish_next(reader.state);
    }
    syncwarp();
  }
}

// Memory would idle for over a microsecond while a block sets up, which decode never makes good. A
// deal takes longer still, and its jobs are guessed to be those of an even batch.
WAVEATTN_FN void prefetch_first_tiles(const Call& call) {
  const u32 index = blockIdx.x / kClusterSize, number = index / call.tiling.head_packs;
  const Divisor& splits = call.tiling.splits;
  const Sequences& all = call.args.sequences;
  if (!call.args.deal.table) {
    if (index >= call.tiling.jobs) return;
    const JobPlace place = JobPlace::in_order(call, index);
    TmaLoader{call}.prefetch({all, place.batch, {}}, place.kv_head, place.split);
  } else if (const int unit = call.args.deal.units - 1 - number / splits; unit >= 0) {
    const JobPlace place = JobPlace::dealt(call, index, unit);
    const Sequence sequence(all, place.batch, {});
    const Range tiles = tiles_holding({0, sequence.keys.count}, kTileKeys);
    const int first = split_of(tiles, number % splits, splits.value).begin;
#pragma unroll 1
    for (int tile = first; tile < first + 2; ++tile) {
      TmaLoader{call}.prefetch(sequence, place.kv_head, tile);
    }
  }
}

WAVEATTN_FN void produce(const Call& call, Shared& shared) {
  if (!call.uses_tma()) {
    load_jobs<kLoadAll, GatherLoader>(call, shared);
    cp_async_wait_all();
    return;
  }
  const int warp = warp_index();
  if (warp == 0) {
    load_jobs<kLoadKeys, TmaLoader>(call, shared);
  } else if (warp == 1) {
    load_jobs<kLoadValues, TmaLoader>(call, shared);
  } else if (warp == 2) {
    load_jobs<kLoadQueries, TmaLoader>(call, shared);
  }
}

}  // namespace waveattn
