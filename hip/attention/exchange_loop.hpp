// The main loop of the kernels whose waves share rows, and so must meet between the two products.
// Those meetings also guard K and V, which need only one stage.
#pragma once

#include "hip/attention/loader.hpp"

namespace waveattn {

// A wave's `compute_scores` reads K and writes what other waves need, its `softmax` reads that and
// may write P, and its `accumulate` reads P and V.
template <TileShape kShape, int kWaves, Flavour kFlavour, class Wave>
WAVEATTN_FN void run_exchange_loop(const Work& work, Stage<kShape>& stage, Wave& wave) {
  StageLoader<kShape, kWaves, kFlavour> loader(work, wave_id());
  loader.prefetch(work.steps.begin);
  loader.keys.store(stage.keys);
  loader.keys.prefetch(work.steps.begin + 1);
  lds_barrier();  // The first K, and whatever the caller stored, must be whole before it is read.

  for (int step = work.steps.begin; step < work.steps.end; ++step) {
    const Visit tile = work.tile_at(step);
    wave.flush_if_due(step);
    wave.compute_scores(tile);
    // Publishes the scores. This K, and the previous V and P, have been read and may be replaced.
    lds_barrier();
    loader.values.clear_unseen(step, step == work.steps.begin);
    loader.values.store(stage.values);
    loader.prefetch_values(step + 1);
    loader.keys.store(stage.keys);
    loader.keys.prefetch(step + 2);
    wave.softmax(tile);
    // Publishes V, P and the next K. The scores have been read and may be replaced.
    lds_barrier();
    wave.accumulate(tile);
  }
  wave.store();
}

}  // namespace waveattn
