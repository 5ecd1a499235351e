// The arithmetic of one prefill wave, which keeps its rows' Q and output in registers. When tiles
// arrive, and what guards them, is the schedule's business.
#pragma once

#include "rdna/online_softmax.hpp"
#include "rdna/p_buffer.hpp"
#include "rdna/runs.hpp"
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
  static constexpr int kNoTile = -1;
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
        tiles_(work.tiles_of(first_index_, kConfig.rows, kConfig.tile.keys)) {
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      const Row own = row(m);
      if constexpr (kConfig.general) terms_[m] = rules_.terms_of(own);
      const QueryRow<kConfig.general> query(work, own);
      Octet octets[kSteps];
      WAVEATTN_UNROLL
      for (int step = 0; step < kSteps; ++step) octets[step] = query.load(slice_ * kSteps + step);
      WAVEATTN_UNROLL
      for (int step = 0; step < kSteps; ++step) q_[m][step] = join_halves(octets[step]);
    }
  }

  // A wave skips the arithmetic of a tile that none of its rows sees.
  WAVEATTN_FN bool sees(int tile) const { return tiles_.seen.contains(pinned_uniform(tile)); }

  // Comes before every tile, or every other one from the workgroup's first on.
  WAVEATTN_FN void end_run_before(int tile) {
    if (!follows_run<kDtype, kConfig.tile.keys>(work_, tile)) return;
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m)
      earlier_[m].take_from(out_[m], work_, row(m), first_column());
  }

  // P = softmax(Q K'), unnormalised, if the wave sees the tile.
  WAVEATTN_FN void weigh(P& p, const Keys& keys, int tile) {
    int weighed = kNoTile;
    if (Range{tiles_.whole.begin, steady_end_}.contains(tile)) {
      weighed = try_weigh_steadily(p, keys) ? tile : kNoTile;
    }
    const bool pending = pinned_uniform(weighed) != tile;
    if (rarely(sees(tile) && pending)) {
      multiply_keys(p, keys, [](int) {});
      weigh_exactly(p, tile);
    }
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
    const bool at_edge = !tiles_.whole.contains(tile);
    const float slope = rules_.slope();
    bool settled = !rules_.modifies();
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      const RowTerms own = kConfig.general ? terms_[m] : rules_.terms_of(row(m));
      float max = -kInfinity;
      WAVEATTN_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) {
        rules_.apply(p.get_reg_tile(m, n), own, tile * kConfig.tile.keys + kMma * n, at_edge);
        max = max_of(max, p.get_reg_tile(m, n));
      }
      decay_[m] = softmax_[m].raise_max(float_max(max, from_other_half(max)), slope);
      lanes_to_rescale_ |= lanes_where(decay_[m] != 1);
      float sum = 0;
      WAVEATTN_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) sum = p.cast(m, n, sum, softmax_[m].exact_weigher(slope));
      softmax_[m].add(sum);
      settled &= softmax_[m].is_settled(slope);
    }
    steady_end_ = any_lane(!settled) ? 0 : tiles_.whole.end;
  }

  // O += P V, with `operand_of(m, n)` giving P.
  template <class OperandOf>
  WAVEATTN_FN void multiply_values(const Values& values, OperandOf operand_of) {
    if (rarely(pinned_uniform(lanes_to_rescale_))) {
      WAVEATTN_UNROLL
      for (int m = 0; m < kRowTiles; ++m) {
        rescale(out_[m], decay_[m]);
        earlier_[m].rescale(decay_[m]);
      }
    }
    lanes_to_rescale_ = 0;
    Fragment p[kRowTiles];
    for_each_fragment<kKeyTiles * kColumns>(
        [&](int i) WAVEATTN_INLINE {
          return values.fragment(first_column() + i % kColumns, i / kColumns);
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

  WAVEATTN_FN void store() {
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      earlier_[m].add_to(out_[m], work_, row(m), first_column());
      const Denominator keys = softmax_[m].denominator(softmax_[m].row_sum(), rules_.unit());
      store_row<kDtype, kConfig.general>(work_, row(m), keys, Softmax::kUnscale, first_column(),
                                         out_[m]);
    }
  }

 private:
  WAVEATTN_FN int first_column() const { return slice_ * kColumns; }

  // Worked out afresh each time, since the steady path has no registers to spare for it.
  WAVEATTN_FN Row row(int m) const {
    return work_.row(first_index_ + kMma * m + pinned(thread_id()) % kMma);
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
    safe = !any_lane(!safe);
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) softmax_[m].add(safe ? sums[m] : 0);
    return safe;
  }

  const Work& work_;
  ScoreRules<kDtype, kConfig.general> rules_;
  int slice_;
  int first_index_;
  WaveTiles tiles_;
  // Kept only by general kernels, which may need them on every tile.
  RowTerms terms_[kRowTiles];
  // Whole tiles before this one may try the steady path. It is 0 until every row has settled.
  int steady_end_ = 0;
  u32 lanes_to_rescale_ = 0;
  float decay_[kRowTiles] = {};
  Fragment q_[kRowTiles][kSteps];
  Accumulator out_[kRowTiles][kColumns] = {};
  EarlierRuns<kConfig.general, kColumns> earlier_[kRowTiles];
  Softmax softmax_[kRowTiles];
};

}  // namespace waveattn
