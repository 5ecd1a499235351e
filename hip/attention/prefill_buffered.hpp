// Prefill with every wave both loading and multiplying. The `minimal` schedule, with one stage or
// two, and `ping-pong` are this one loop under three barrier strategies.
#pragma once

#include "hip/attention/prefill_wave.hpp"
#include "hip/attention/staging.hpp"
#include "hip/sync/block_sync.hpp"
#include "hip/tiles/p_stage.hpp"

namespace waveattn {

struct BufferedSchedule {
  BarrierStrategy strategy;
  // The second half of the waves runs one barrier behind the first.
  bool staggered;
  bool p_through_lds;
};

constexpr BufferedSchedule kMinimal = {
    .strategy = BarrierStrategy::minimal_no_set_prio(0, false, /*barrier_before_pre_ops=*/true),
    .staggered = false,
    .p_through_lds = false,
};

constexpr BufferedSchedule kTurns = {
    .strategy = BarrierStrategy::taking_turns(),
    .staggered = false,
    .p_through_lds = false,
};

constexpr BufferedSchedule kPingPong = {
    .strategy = BarrierStrategy::standard(),
    .staggered = true,
    .p_through_lds = true,
};

// The loop under any strategy, safe or not. Kernels use `BufferedPrefill`.
template <WaveConfig kConfig, int kWaves, BufferedSchedule kSchedule>
class UnprovenBufferedPrefill {
  using Wave = PrefillWave<kConfig>;
  static constexpr int kStages = kSchedule.strategy.stages;
  using Loader = Staging<kConfig.tile, kWaves, kConfig.flavour(), kStages>;

  struct Shared {
    Stage<kConfig.tile> stages[kStages];
    PStage<typename Wave::P, kWaves, kSchedule.p_through_lds> p;
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  // Flash attention on one tile of keys. Meanwhile later K and V go from memory to registers, and
  // from there to the part of LDS that is not being read.
  template <int kUnrolled>
  WAVEATTN_FN static void attend(const Work& work, Shared& shared, Loader& loader, Wave& wave,
                                 int step, int stage) {
    using Qk = BlockSync<kSchedule.strategy, kBlocksPerTile * kUnrolled>;
    using Pv = BlockSync<kSchedule.strategy, kBlocksPerTile * kUnrolled + 1>;
    const Stage<kConfig.tile>& current = shared.stages[stage];
    Stage<kConfig.tile>& next = shared.stages[kStages - 1 - stage];
    const Visit tile = work.tile_at(step);
    typename Wave::P p;

    Qk::before_load();
    loader.load_before_qk(next, step);
    Qk::before_product();
    // Most tiles need no mask and no new maximum, and take a shorter form of these three steps.
    if (rarely(!wave.try_steady(p, current.keys, tile)) && wave.sees(tile)) {
      wave.compute_scores(p, current.keys);  // S = Q K'
      wave.apply_mask(p, tile);
      wave.softmax(p);  // max = max(max, S), P = exp(S - max)
    }
    if (kSchedule.p_through_lds && wave.sees(tile)) shared.p.store(p);
    Qk::after_product();

    Pv::before_load();
    loader.load_before_pv(next, step);
    Pv::before_product();
    if (wave.sees(tile)) wave.accumulate(p, shared.p, current.values);  // O = correction O + P V
    Pv::after_product();
  }

 public:
  static constexpr int kThreads = kWaves * kWaveSize;
  static constexpr int kRows = kWaves * kConfig.rows;

  WAVEATTN_FN static void run(const AttentionArgs& args) {
    WAVEATTN_SHARED static Shared shared;
    const Work work(args, kRows, kConfig.tile.keys, kConfig.role());
    if (work.is_idle()) return;
    const Range steps = work.steps;
    const bool trails = wave_id() >= kWaves / 2;

    Loader loader(work);
    Wave wave(work, wave_id());
    loader.start(shared.stages[0], steps.begin);

    // Meets the leaders' first barrier of the loop, and keeps them from reading stage 0 too soon.
    if (kSchedule.staggered && trails) lds_barrier();
    // Unrolled, the stages' addresses are constants. General kernels would grow too large.
    constexpr int kUnroll = kConfig.general ? 1 : kStages;
    for (int step = steps.begin; step < steps.end; step += kUnroll) {
      wave.flush_if_due(step);
      attend<0>(work, shared, loader, wave, step,
                kUnroll == 1 ? (step - steps.begin) & (kStages - 1) : 0);
      // No wave sees a tile past the last, so an odd count needs no exit here.
      if constexpr (kUnroll == 2) attend<1>(work, shared, loader, wave, step + 1, 1);
    }
    // Meets the trailers' last barrier, so that every wave has taken as many.
    if (kSchedule.staggered && !trails) lds_barrier();
    wave.store();
  }
};

template <WaveConfig kConfig, int kWaves, BufferedSchedule kSchedule>
struct BufferedPrefill : UnprovenBufferedPrefill<kConfig, kWaves, kSchedule>,
                         ProvenSafe<kSchedule.strategy, kSchedule.staggered> {};

}  // namespace waveattn
