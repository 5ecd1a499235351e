// Prefill for heads whose Q and output do not fit one wave's registers. Several waves share the
// same rows, each with a slice of the head, and add up their partial scores through LDS.
#pragma once

#include "hip/attention/exchange_loop.hpp"
#include "hip/attention/prefill_wave.hpp"
#include "hip/tiles/p_stage.hpp"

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
    PStage<typename Wave::P, kWaves, /*kThroughLds=*/false> p;
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

 public:
  static constexpr int kThreads = kWaves * kWaveSize;
  static constexpr int kRows = kWaves / kSlices * kConfig.rows;

  WAVEATTN_FN static void run(const AttentionArgs& args) {
    WAVEATTN_SHARED static Shared shared;
    const Work work(args, kRows, kConfig.tile.keys, kConfig.role());
    if (work.is_idle()) return;
    SlicedPrefill wave(work, shared);
    run_exchange_loop<kConfig.tile, kWaves, kConfig.flavour()>(work, shared.stage, wave);
  }

  WAVEATTN_FN void flush_if_due(int step) { wave_.flush_if_due(step); }

  WAVEATTN_FN void compute_scores(Visit tile) {
    if (!wave_.sees(tile)) return;
    wave_.compute_scores(p_, shared_.stage.keys);
    WAVEATTN_UNROLL
    for (int n = 0; n < Wave::kKeyTiles; ++n) {
      shared_.partial[wave_id()][n][0][lane_id()] = p_.get_reg_tile(0, n).lo;
      shared_.partial[wave_id()][n][1][lane_id()] = p_.get_reg_tile(0, n).hi;
    }
  }

  // Every slice adds in the same order, so all get the same bits and the same maximum.
  WAVEATTN_FN void softmax(Visit tile) {
    p_ = {};
    if (!wave_.sees(tile)) return;
    WAVEATTN_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const auto& partial = shared_.partial[wave_id() / kSlices * kSlices + slice];
      WAVEATTN_UNROLL
      for (int n = 0; n < Wave::kKeyTiles; ++n) {
        p_.get_reg_tile(0, n).lo += partial[n][0][lane_id()];
        p_.get_reg_tile(0, n).hi += partial[n][1][lane_id()];
      }
    }
    wave_.apply_mask(p_, tile);
    wave_.softmax(p_);
  }

  WAVEATTN_FN void accumulate(Visit tile) {
    if (wave_.sees(tile)) wave_.accumulate(p_, shared_.p, shared_.stage.values);
  }

  WAVEATTN_FN void store() { wave_.store(); }

 private:
  WAVEATTN_FN SlicedPrefill(const Work& work, Shared& shared)
      : shared_(shared), wave_(work, wave_id()) {}

  Shared& shared_;
  Wave wave_;
  typename Wave::P p_ = {};
};

}  // namespace waveattn
