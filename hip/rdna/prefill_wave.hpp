// The arithmetic of one prefill wave, which keeps its rows' Q and output in registers. When tiles
// arrive, and what guards them, is the schedule's business.
#pragma once

#include "rdna/online_softmax.hpp"
#include "rdna/p_buffer.hpp"
#include "rdna/row_io.hpp"
#include "rdna/score_rules.hpp"

namespace waveattn {

struct WaveConfig {
  int dtype;
  TileShape tile;
  int rows;
  // How many waves share the same rows, each with a slice of the head.
  int head_slices;
  bool general;
};

template <WaveConfig kConfig>
class PrefillWave {
  static constexpr int kDtype = kConfig.dtype;
  static constexpr int kSteps = kConfig.tile.head_dim / kConfig.head_slices / kMma;
  static constexpr int kColumns = kConfig.tile.head_dim_v / kConfig.head_slices / kMma;
  using Softmax = OnlineSoftmax<kDtype>;
  using Keys = typename Stage<kConfig.tile>::Keys;
  using Values = typename Stage<kConfig.tile>::Values;

 public:
  static constexpr int kRowTiles = kConfig.rows / kMma;
  static constexpr int kKeyTiles = kConfig.tile.keys / kMma;
  using P = PRegisterBuffer<kDtype, kRowTiles, kKeyTiles>;

  WAVEATTN_FN PrefillWave(const Work& work, u32 wave)
      : work_(work),
        rules_(work),
        slice_(wave % kConfig.head_slices),
        first_index_(wave / kConfig.head_slices * kConfig.rows),
        keys_(work.keys_of(first_index_, kConfig.rows)) {
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      const Row own = row(m);
      WAVEATTN_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        q_[m][step] = join_halves(load_query<kConfig.general>(work, own, slice_ * kSteps + step));
      }
    }
  }

  // A wave skips the arithmetic of a tile that none of its rows sees.
  WAVEATTN_FN bool sees(int tile) const { return keys_.any.meets(keys_in(tile)); }

  // P = softmax(Q K'), unnormalised.
  WAVEATTN_FN void weigh(P& p, const Keys& keys, int tile) {
    if (settled_ && keys_.all.covers(keys_in(tile)) && try_weigh_steadily(p, keys)) return;
    multiply_keys(p, keys, [](int) {});
    weigh_exactly(p, tile);
  }

  // S = Q K' over this wave's slice. `finished(n)` runs as each 16 keys are done.
  template <class Finished>
  WAVEATTN_FN void multiply_keys(P& p, const Keys& keys, Finished finished) const {
    p.zero();
    for_each_fragment<kKeyTiles * kSteps>(
        [&](int i)
            WAVEATTN_INLINE { return keys.fragment(i / kSteps, slice_ * kSteps + i % kSteps); },
        [&](int i, Fragment k) WAVEATTN_INLINE {
          const int n = i / kSteps, step = i % kSteps;
          WAVEATTN_UNROLL
          for (int m = 0; m < kRowTiles; ++m) {
            p.get_reg_tile(m, n) = mma<kDtype>(k, q_[m][step], p.get_reg_tile(m, n));
          }
          if (step == kSteps - 1) finished(n);
        });
  }

  // The textbook step of online softmax, for any tile.
  WAVEATTN_FN void weigh_exactly(P& p, int tile) {
    const bool at_edge = !keys_.all.covers(keys_in(tile));
    const float slope = rules_.slope();
    bool settled = !rules_.modifies();
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      const Row own = row(m);
      float max = -kInfinity;
      WAVEATTN_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) {
        rules_.apply(p.get_reg_tile(m, n), own, keys_in(tile).begin + kMma * n, at_edge);
        max = max_of(max, p.get_reg_tile(m, n));
      }
      softmax_[m].raise_max(float_max(max, from_other_half(max)), slope, out_[m]);
      float sum = 0;
      WAVEATTN_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) sum = p.cast(m, n, sum, softmax_[m].exact_weigher(slope));
      softmax_[m].add(sum);
      settled &= softmax_[m].is_settled(slope);
    }
    settled_ = !any_lane(!settled);
  }

  // O += P V, with `operand_of(m, n)` giving P.
  template <class OperandOf>
  WAVEATTN_FN void multiply_values(const Values& values, OperandOf operand_of) {
    Fragment p[kRowTiles];
    for_each_fragment<kKeyTiles * kColumns>(
        [&](int i) WAVEATTN_INLINE {
          return values.fragment(slice_ * kColumns + i % kColumns, i / kColumns);
        },
        [&](int i, Fragment v) WAVEATTN_INLINE {
          const int n = i / kColumns, column = i % kColumns;
          WAVEATTN_UNROLL
          for (int m = 0; m < kRowTiles; ++m) {
            if (column == 0) p[m] = operand_of(m, n);
            out_[m][column] = mma<kDtype>(v, p[m], out_[m][column]);
          }
        });
  }

  WAVEATTN_FN void multiply_values(const Values& values, const P& p) {
    multiply_values(values, [&](int m, int n) WAVEATTN_INLINE { return p.get_mma_tile(m, n); });
  }

  WAVEATTN_FN void store() const {
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      const Denominator keys = softmax_[m].denominator(softmax_[m].row_sum(), rules_.unit());
      store_row<kDtype, kConfig.general>(work_, row(m), keys, Softmax::kUnscale, slice_ * kColumns,
                                         out_[m]);
    }
  }

 private:
  // Worked out afresh each time, since the steady path has no registers to spare for it.
  WAVEATTN_FN Row row(int m) const {
    return work_.row(first_index_ + kMma * m + unhoisted(thread_id()) % kMma);
  }

  WAVEATTN_FN static Range keys_in(int tile) {
    return {tile * kConfig.tile.keys, (tile + 1) * kConfig.tile.keys};
  }

  // The steady state: every key is visible and the maximum is taken to stand, so there is no mask,
  // no search for the maximum and no rescaling. The sums show whether that was so. If it was not,
  // nothing has changed and the tile is done again.
  WAVEATTN_FN bool try_weigh_steadily(P& p, const Keys& keys) {
    float sums[kRowTiles] = {};
    multiply_keys(p, keys, [&](int n) WAVEATTN_INLINE {
      WAVEATTN_UNROLL
      for (int m = 0; m < kRowTiles; ++m) {
        sums[m] = p.cast(m, n, sums[m], softmax_[m].fused_weigher(rules_.slope()));
      }
    });
    bool safe = true;
    WAVEATTN_UNROLL
    for (float sum : sums) safe &= sum < Softmax::kSafeTileSum;
    if (rarely(any_lane(!safe))) return false;
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) softmax_[m].add(sums[m]);
    return true;
  }

  const Work& work_;
  ScoreRules<kDtype, kConfig.general> rules_;
  int slice_;
  int first_index_;
  WaveKeys keys_;
  bool settled_ = false;
  Fragment q_[kRowTiles][kSteps];
  Accumulator out_[kRowTiles][kColumns] = {};
  Softmax softmax_[kRowTiles];
};

}  // namespace waveattn
