// The steps of flash attention for one prefill wave, which keeps its rows' Q and O in registers.
// When tiles arrive, and what guards them, is the schedule's business.
#pragma once

#include "hip/attention/output.hpp"
#include "hip/attention/scores.hpp"
#include "hip/attention/softmax.hpp"
#include "hip/tiles/p_buffer.hpp"

namespace waveattn {

struct WaveConfig {
  DType dtype;
  TileShape tile;
  int rows;
  // How many waves share the same rows, each with a slice of the head.
  int head_slices;
  bool general;
  bool mixed = false;

  constexpr Flavour flavour() const { return {dtype, general, mixed}; }
  constexpr Work::Role role() const { return general ? Work::kGeneral : Work::kPlain; }
};

template <WaveConfig kConfig>
class PrefillWave {
  static constexpr DType kDtype = kConfig.dtype;
  static constexpr int kSteps = kConfig.tile.head_dim / kConfig.head_slices / kMma;
  static constexpr int kColumns = kConfig.tile.head_dim_v / kConfig.head_slices / kMma;
  using Softmax = OnlineSoftmax<kDtype>;
  using Keys = typename Stage<kConfig.tile>::Keys;
  using Values = typename Stage<kConfig.tile>::Values;

 public:
  static constexpr int kRowTiles = kConfig.rows / kMma;
  static constexpr int kKeyTiles = kConfig.tile.keys / kMma;
  using P = PRegisterBuffer<kDtype, kRowTiles, kKeyTiles>;
  static_assert(!kConfig.general || kConfig.rows == Visit::kRunRows);

  WAVEATTN_FN PrefillWave(const Work& work, u32 wave)
      : work_(work),
        rules_(work, wave / kConfig.head_slices * kConfig.rows),
        slice_(wave % kConfig.head_slices),
        first_index_(wave / kConfig.head_slices * kConfig.rows),
        tiles_(work.tiles_of(first_index_, kConfig.rows, kConfig.tile.keys)) {
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      const Row own = row(m);
      if constexpr (kConfig.general) terms_[m] = rules_.terms_of(own);
      const QueryRow<kConfig.flavour()> query(work, own);
      if constexpr (kConfig.mixed) rules_.scale_products(query.factor());
      Octet octets[kSteps];
      query.load(octets, slice_ * kSteps);
      WAVEATTN_UNROLL
      for (int step = 0; step < kSteps; ++step) q_[m][step] = join_halves(octets[step]);
    }
  }

  // A wave skips the arithmetic of a tile that none of its rows sees.
  WAVEATTN_FN bool sees(Visit tile) const {
    const int number = kConfig.general ? tile.number | (own_bit(tile.kept) - 1) : tile.number;
    return static_cast<u32>(pinned_uniform(number) - tiles_.seen.begin) < count_of(tiles_.seen);
  }

  // S = Q K' over this wave's slice of the head.
  WAVEATTN_FN void compute_scores(P& p, const Keys& keys) const {
    p.zero();
    for_each_fragment<kKeyTiles * kSteps>(
        [&](int i)
            WAVEATTN_INLINE { return keys.fragment(i / kSteps, slice_ * kSteps + i % kSteps); },
        [&](int i, Fragment k) WAVEATTN_INLINE {
          WAVEATTN_UNROLL
          for (int m = 0; m < kRowTiles; ++m) {
            Accumulator& scores = p.get_reg_tile(m, i / kSteps);
            scores = mma<kDtype>(k, q_[m][i % kSteps], scores);
          }
        });
  }

  // Scores and softmax in the steady state: every key is visible and the running maximum is taken
  // to stand, so there is no mask, no search for the maximum and no rescaling. The sums show
  // whether that was so. If it was not, nothing has changed, and the tile needs the textbook steps.
  WAVEATTN_FN bool try_steady(P& p, const Keys& keys, Visit tile) {
    const int number = tile.number | -own_bit(tile.masked);
    u32 unsafe = ~0u;
    if (static_cast<u32>(number - tiles_.whole.begin) < steady_tiles_) {
      compute_scores(p, keys);
      unsafe = exponentiate_steadily(p);
    }
    return pinned_uniform(unsafe) == 0;
  }

  // Also applies whatever else modifies the scores.
  WAVEATTN_FN void apply_mask(P& p, Visit tile) const {
    const bool at_edge = !tiles_.whole.contains(tile.number), masked = own_bit(tile.masked);
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      const RowTerms own = kConfig.general ? terms_[m] : rules_.terms_of(row(m));
      rules_.apply(p.get_reg_row(m), own, tile.number * kConfig.tile.keys, at_edge, masked);
    }
  }

  // The textbook step of online softmax. `accumulate` applies its correction to O.
  WAVEATTN_FN void softmax(P& p) {
    if constexpr (kConfig.general) {
      // Modified and masked scores, too, mostly leave the maximum standing.
      u32 unsafe = ~0u;
      if (!pinned_uniform(unsettled_lanes_)) unsafe = exponentiate_steadily(p);
      if (!rarely(pinned_uniform(unsafe))) return;
    }
    const float scale_log2 = rules_.scale_log2();
    bool steady = true;
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      correction_[m] = softmax_[m].update_max(row_max(p, m), scale_log2);
      lanes_to_rescale_ |= lanes_where(correction_[m] != 1);
      tile_sum_[m] = softmax_[m].exponentiate(p, m, scale_log2);
      steady &= softmax_[m].is_steady(scale_log2);
    }
    steady_tiles_ = any_lane(!steady || rules_.modifies()) ? 0 : count_of(tiles_.whole);
    if constexpr (kConfig.general) unsettled_lanes_ = lanes_where(!steady) | lanes_to_rescale_;
  }

  // O = correction O + P V, with P from the `PStage` that it was stored to.
  template <class Staged>
  WAVEATTN_FN void accumulate(const P& p, const Staged& staged, const Values& values) {
    if (rarely(pinned_uniform(lanes_to_rescale_))) {
      WAVEATTN_UNROLL
      for (int m = 0; m < kRowTiles; ++m) out_[m].rescale(correction_[m]);
    }
    lanes_to_rescale_ = 0;
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) softmax_[m].add(tile_sum_[m]);
    Fragment operands[kRowTiles];
    for_each_fragment<kKeyTiles * kColumns>(
        [&](int i) WAVEATTN_INLINE {
          return values.fragment(first_column() + i % kColumns, i / kColumns);
        },
        [&](int i, Fragment v) WAVEATTN_INLINE {
          WAVEATTN_UNROLL
          for (int m = 0; m < kRowTiles; ++m) {
            if (i % kColumns == 0) operands[m] = staged.fragment(p, m, i / kColumns);
            out_[m].add_product(i % kColumns, v, operands[m]);
          }
        });
  }

  // Comes before every tile, or every other one from the workgroup's first on.
  WAVEATTN_FN void flush_if_due(int step) {
    if (!is_flush_due<kDtype, kConfig.tile.keys>(work_, step)) return;
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) out_[m].flush(work_, row(m), first_column());
  }

  WAVEATTN_FN void store() {
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      out_[m].unflush(work_, row(m), first_column());
      const Denominator keys = softmax_[m].denominator(softmax_[m].row_sum(), rules_.scale());
      out_[m].store(work_, row(m), first_column(), keys, Softmax::kUnscale);
    }
  }

 private:
  WAVEATTN_FN static u32 count_of(Range range) { return greater(range.end - range.begin, 0); }
  WAVEATTN_FN int first_column() const { return slice_ * kColumns; }

  // Of a bit for each run of rows. A tile's number with all its bits set is in no range.
  WAVEATTN_FN int own_bit(u32 runs) const {
    return kConfig.general ? pinned_uniform(runs >> first_index_ / Visit::kRunRows & 1) : 0;
  }

  // P under the standing maximum. Returns the lanes whose sums show that it will not do.
  WAVEATTN_FN u32 exponentiate_steadily(P& p) {
    u32 unsafe = 0;
    WAVEATTN_UNROLL
    for (int m = 0; m < kRowTiles; ++m) {
      tile_sum_[m] = softmax_[m].exponentiate_fused(p, m, rules_.scale_log2());
      unsafe |= lanes_where(!(tile_sum_[m] < Softmax::kSafeTileSum));
    }
    return unsafe;
  }

  // Worked out afresh each time, since the steady path has no registers to spare for it.
  WAVEATTN_FN Row row(int m) const {
    return work_.row(first_index_ + kMma * m + pinned(thread_id()) % kMma);
  }

  const Work& work_;
  ScoreRules<kConfig.flavour(), kKeyTiles> rules_;
  int slice_;
  int first_index_;
  WaveTiles tiles_;
  // Kept only by general kernels, which may need them on every tile.
  RowTerms terms_[kRowTiles];
  // How many of the whole tiles may try the steady path. It is 0 unless every row is ready for it.
  u32 steady_tiles_ = 0;
  // Those that are not ready, or whose maximum has just moved, as under a steep ALiBi it keeps
  // doing.
  u32 unsettled_lanes_ = ~0u;
  // A lane's sum of the present tile's P, which counts once the tile is accumulated.
  float tile_sum_[kRowTiles] = {};
  u32 lanes_to_rescale_ = 0;
  float correction_[kRowTiles] = {};
  Fragment q_[kRowTiles][kSteps];
  OutputRow<kConfig.flavour(), kColumns> out_[kRowTiles];
  Softmax softmax_[kRowTiles];
};

}  // namespace waveattn
