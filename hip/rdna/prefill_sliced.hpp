// Prefill for heads whose Q and output do not fit one wave's registers. Several waves share the
// same rows, each with a slice of the head, and add up their partial scores through LDS.
#pragma once

#include "rdna/exchange_loop.hpp"
#include "rdna/prefill_wave.hpp"

namespace waveattn {

template <WaveConfig kConfig, int kWaves>
class SlicedPrefill {
  using Wave = PrefillWave<kConfig>;
  static constexpr int kSlices = kConfig.head_slices;
  static_assert(Wave::kRowTiles == 1 && kWaves % kSlices == 0);

  struct Shared {
    Stage<kConfig.tile> stage;
    // Halves of accumulators, so that neighbouring lanes use neighbouring banks.
    Vector<float, 4> partial[kWaves][Wave::kKeyTiles][2][kWaveSize];
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

 public:
  static constexpr int kThreads = kWaves * kWaveSize;
  static constexpr int kRows = kWaves / kSlices * kConfig.rows;

  WAVEATTN_FN static void run(const AttentionArgs& args) {
    WAVEATTN_SHARED static Shared shared;
    const Work work(args, kRows, kConfig.tile.keys);
    if (work.is_idle()) return;
    Wave wave(work, wave_id());
    typename Wave::P p = {};

    run_exchange_loop<kConfig.tile, kWaves, kConfig.general>(
        work, shared.stage,
        [&](int tile) WAVEATTN_INLINE {
          wave.end_run_before(tile);
          if (!wave.sees(tile)) return;
          wave.multiply_keys(p, shared.stage.keys, [&](int n) WAVEATTN_INLINE {
            shared.partial[wave_id()][n][0][lane_id()] = p.get_reg_tile(0, n).lo;
            shared.partial[wave_id()][n][1][lane_id()] = p.get_reg_tile(0, n).hi;
          });
        },
        [&](int tile) WAVEATTN_INLINE {
          p = {};
          if (!wave.sees(tile)) return;
          add_slices(shared, p);
          wave.weigh_exactly(p, tile);
        },
        [&](int tile) WAVEATTN_INLINE {
          if (wave.sees(tile)) wave.multiply_values(shared.stage.values, p);
        });
    wave.store();
  }

 private:
  // Every slice adds in the same order, so all get the same bits and the same maximum.
  WAVEATTN_FN static void add_slices(const Shared& shared, typename Wave::P& p) {
    WAVEATTN_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto& partial = shared.partial[wave_id() / kSlices * kSlices + slice];
      WAVEATTN_UNROLL
      for (int n = 0; n < Wave::kKeyTiles; ++n) {
        p.get_reg_tile(0, n).lo += partial[n][0][lane_id()];
        p.get_reg_tile(0, n).hi += partial[n][1][lane_id()];
      }
    }
  }
};

}  // namespace waveattn
