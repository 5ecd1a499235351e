// When a loop's K and V go from memory to registers, and from there to LDS. Each of a tile's two
// products has one load section before it. `find_hazards` knows which stage each of them writes.
#pragma once

#include "hip/attention/loader.hpp"

namespace waveattn {

// With two stages, a tile waits in registers for a whole tile, and in LDS for another.
template <TileShape kShape, int kWaves, Flavour kFlavour, int kStages>
class Staging : StageLoader<kShape, kWaves, kFlavour> {
  using Loader = StageLoader<kShape, kWaves, kFlavour>;
  using Loader::keys, Loader::values;
  // With one stage, K and V take turns: each is replaced while the other is multiplied. They also
  // take turns in the registers, which leaves a wave room for more rows.
  static constexpr bool kTakeTurns = kStages == 1;

 public:
  WAVEATTN_FN explicit Staging(const Work& work) : Loader(work, wave_id()) {
    Loader::prefetch(work.steps.begin);
  }

  // Stores what the first product of the first tile reads.
  WAVEATTN_FN void start(Stage<kShape>& stage, int step) {
    if constexpr (kTakeTurns) {
      keys.store(stage.keys);
      values.clear_unseen(step, /*is_first=*/true);
    } else {
      Loader::store(stage, step);
      Loader::prefetch(step + 1);
    }
  }

  // `next` is the stage of the step after `step`.
  WAVEATTN_FN void load_before_qk(Stage<kShape>& next, int step) {
    if constexpr (kTakeTurns) {
      store_values(next, step);
      keys.prefetch(step + 1);
    } else {
      keys.store(next.keys);
      keys.prefetch(step + 2);
    }
  }

  WAVEATTN_FN void load_before_pv(Stage<kShape>& next, int step) {
    if constexpr (kTakeTurns) {
      keys.store(next.keys);
      values.prefetch(step + 1);
    } else {
      store_values(next, step + 1);
      values.prefetch(step + 2);
    }
  }

 private:
  WAVEATTN_FN void store_values(Stage<kShape>& stage, int step) {
    values.clear_unseen(step, /*is_first=*/false);
    values.store(stage.values);
  }
};

}  // namespace waveattn
