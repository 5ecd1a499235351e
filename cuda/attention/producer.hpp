// The warp group that fetches jobs and fills the rings. Each duty has a warp of its own, so that
// one full ring holds up no other.
#pragma once

#include "cuda/attention/gather_loader.hpp"
#include "cuda/attention/mask_tile.hpp"
#include "cuda/attention/scheduler.hpp"
#include "cuda/attention/tma_loader.hpp"
#include "cuda/attention/wide_queries.hpp"

namespace waveattn {

enum Duty { kLoadKeys, kLoadValues, kLoadQueries, kSchedule };

WAVEATTN_FN void leave_note(Note& place, Note note) {
  if (lane_index() == 0) place = note;
  // Whichever lane marks the slot full must come after that.
  syncwarp();
}

template <class Loader>
WAVEATTN_FN void load_keys(const Call& call, Shared& shared, Loader loader) {
  auto state = shared.key_signals.ring().start();
  for_each_step(call, shared, [&](const Work& work, int step, Stop stop) {
    if constexpr (kGeneral) leave_note(shared.note_of(state), {call, work, stop});
    if (step == work.route.steps.begin) loader.begin_job();
    loader.template load_keys<false>(shared.keys[state.stage], shared.key_signals.ring(), state,
                                     work, stop.tile);
    call.skip_spare_slot(state);
    Scheduler{call, shared}.note_step(work.route.steps, step);
  });
}

// A mask's slot comes free just before that of the values, so it holds them up little.
template <class Loader>
WAVEATTN_FN void load_values(const Call& call, Shared& shared, Loader loader) {
  auto state = shared.value_signals.ring().start();
  MaskLoader masks{call, shared};
  for_each_step(call, shared, [&](const Work& work, int step, Stop stop) {
    if (step == work.route.steps.begin) loader.begin_job();
    if (Loader::kLoadsMasks && call.stages(stop)) masks.load(work, stop.tile);
    loader.template load_keys<true>(shared.values[state.stage], shared.value_signals.ring(), state,
                                    work, stop.tile);
  });
}

// In place of either of the above, in a mixed kernel.
template <bool kValues, class Loader>
WAVEATTN_FN void load_codes(const Call& call, Shared& shared, Loader loader) {
  CodeRing codes(Side<kValues>{call}, shared);
  for_each_step(call, shared, [&](const Work& work, int step, Stop stop) {
    if constexpr (!kValues) leave_note(shared.mixed().note_of(codes.state), {call, work, stop});
    if (step == work.route.steps.begin) loader.begin_job();
    loader.template load_codes<kValues>(codes, work, stop.tile);
    codes.skip_spare_slots();
    if (!kValues) Scheduler{call, shared}.note_step(work.route.steps, step);
  });
}

template <class Loader>
WAVEATTN_FN void load_queries(const Call& call, Shared& shared, Loader loader) {
  auto next = shared.query_signals[0].ring().start();
  for_each_job(shared, [&](const Work& work) {
#pragma unroll 1
    for (int group = 0; group < kRowGroups; ++group) {
      auto state = next;
      const auto ring = shared.query_signals[group].ring();
      if (call.has_factors()) {
        float* factors = shared.mixed().factors[group];
        const float factor = call.tiling.factor_scale *
                             KeyScale::of(call.args, work.sequence.batch, work.kv_head).on_products;
        ring.producer_wait_for_empty(state);
        factors[lane_index()] = factors[kWarpThreads + lane_index()] = factor;
        // Another lane may change these, or mark the slot full.
        syncwarp();
        if (call.args.dtype == DType::kF32) {
          narrow_queries(shared.queries[group], factors, call, work, group);
          // Every lane must have stored its part before the slot is marked full.
          syncwarp();
          mbarrier_arrive_if(!call.uses_tma() || lane_index() == 0, ring.full_handle(state));
          continue;
        }
      }
      loader.load_queries(shared.queries[group], ring, state, work, group);
    }
    next.step();
  });
}

// Memory would idle for over a microsecond while a block sets up, which decode never makes good. A
// deal takes longer still, and its jobs are guessed to be those of an even batch.
template <class Loader>
WAVEATTN_FN void prefetch_first_tiles(const Call& call, Loader loader) {
  const u32 index = blockIdx.x / kClusterSize, number = index / call.tiling.head_packs;
  const Divisor& splits = call.tiling.splits;
  const Sequences& all = call.args.sequences;
  if (!call.args.deal.table) {
    if (index >= call.tiling.jobs) return;
    const JobPlace place = JobPlace::in_order(call, index);
    loader.prefetch({all, place.batch, {}}, place.kv_head, place.split);
  } else if (const int unit = call.args.deal.units - 1 - number / splits; unit >= 0) {
    const JobPlace place = JobPlace::dealt(call, index, unit);
    const Sequence sequence(all, place.batch, {});
    const Range tiles = tiles_holding({0, sequence.keys.count}, kTileKeys);
    const int first = split_of(tiles, number % splits, splits.value).begin;
#pragma unroll 1
    for (int tile = first; tile < first + 2; ++tile) {
      loader.prefetch(sequence, place.kv_head, tile);
    }
  }
}

template <class Use>
WAVEATTN_FN void with_loader(const Call& call, Use use) {
  if (call.uses_tma()) return use(TmaLoader{call});
  if constexpr (kGeneral) use(GatherLoader{call});
}

WAVEATTN_FN void produce(const Call& call, Shared& shared) {
  const int duty = warp_index();
  if (duty == kSchedule) {
    if (lane_index() == 0) Scheduler{call, shared}.publish_the_rest();
    return syncwarp();
  }
  with_loader(call, [&](auto loader) {
    if (duty == kLoadKeys) {
      Side<false>{call}.has_codes() ? load_codes<false>(call, shared, loader)
                                    : load_keys(call, shared, loader);
    }
    if (duty == kLoadValues) {
      Side<true>{call}.has_codes() ? load_codes<true>(call, shared, loader)
                                   : load_values(call, shared, loader);
    }
    if (duty == kLoadQueries) load_queries(call, shared, loader);
  });
  if (kGeneral) cp_async_wait_all();
}

}  // namespace waveattn
