// The `ring` schedule: loader waves feed compute waves through a ring of tiles. The loop has no
// barrier, so a wave waits only for the tile that it needs, never for a slower neighbour.
#pragma once

#include "hip/attention/loader.hpp"
#include "hip/attention/prefill_wave.hpp"
#include "hip/sync/counter_backend.hpp"
#include "hip/tiles/p_stage.hpp"

namespace waveattn {

template <WaveConfig kConfig, int kComputeWaves, int kLoaderWaves>
class RingPrefill {
  static constexpr int kSlots = 3;
  using Signals = AmdCounterBackend<kSlots, kLoaderWaves, kComputeWaves>;
  using Wave = PrefillWave<kConfig>;

  struct Shared {
    Stage<kConfig.tile> slots[kSlots];
    // On gfx11 this wins back the VALU instructions that signalling costs.
    PStage<typename Wave::P, kComputeWaves, !kGfx12> p;
    typename Signals::BarrierStorage signals[Signals::storage_elems()];
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

 public:
  static constexpr int kThreads = (kComputeWaves + kLoaderWaves) * kWaveSize;
  static constexpr int kRows = kComputeWaves * kConfig.rows;

  WAVEATTN_FN static void run(const AttentionArgs& args) {
    WAVEATTN_SHARED static Shared shared;
    const Work work(args, kRows, kConfig.tile.keys, kConfig.role());
    if (work.is_idle()) return;
    const Signals signals(shared.signals);
    if (thread_id() == 0) signals.init_barriers(kLoaderWaves, kComputeWaves);
    lds_barrier();  // Nobody may poll or add to a counter that is yet to be zeroed.
    if (wave_id() < kComputeWaves) {
      consume(work, shared, signals);
    } else {
      produce(work, shared, signals);
    }
  }

 private:
  WAVEATTN_FN static void produce(const Work& work, Shared& shared, Signals signals) {
    // A loader has little to do, and everyone waits for it.
    set_priority<1>();
    StageLoader<kConfig.tile, kLoaderWaves, kConfig.flavour()> loader(work,
                                                                      wave_id() - kComputeWaves);
    auto ring = RingState<kSlots>::producer();
    for (int step = work.steps.begin; step < work.steps.end; ++step, ring.step()) {
      loader.prefetch(step);
      signals.wait_empty(ring.stage, ring.phase);
      loader.store(shared.slots[ring.stage], step);
      signals.arrive_full(ring.stage);
    }
  }

  WAVEATTN_FN static void consume(const Work& work, Shared& shared, Signals signals) {
    Wave wave(work, wave_id());
    auto ring = RingState<kSlots>::consumer();
    for (int step = work.steps.begin; step < work.steps.end; ++step, ring.step()) {
      const Visit tile = work.tile_at(step);
      wave.flush_if_due(step);
      // A wave that skips the tile waits too, or its arrival could count for a slower wave's.
      signals.wait_full(ring.stage, ring.phase);
      const Stage<kConfig.tile>& slot = shared.slots[ring.stage];
      typename Wave::P p;
      if (rarely(!wave.try_steady(p, slot.keys, tile)) && wave.sees(tile)) {
        wave.compute_scores(p, slot.keys);
        wave.apply_mask(p, tile);
        wave.softmax(p);
      }
      if (wave.sees(tile)) {
        shared.p.store(p);
        wave.accumulate(p, shared.p, slot.values);
      }
      signals.arrive_empty(ring.stage);
    }
    wave.store();
  }
};

}  // namespace waveattn
