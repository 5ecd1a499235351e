// A card's WMMA cuts each product to 2^-26 of the sum that it joins, so a long sum drifts. After
// each run of keys the sums' leading bits are therefore set aside, which leaves little to drift.
#pragma once

#include "rdna/row_io.hpp"

namespace waveattn {

// At 2^-26 a key, a run loses at most half of the bias bound.
WAVEATTN_FN constexpr u32 run_keys(int dtype) { return dtype == kTypeF16 ? 4096 : 32768; }

// Whether one of the workgroup's runs ends before `tile`.
template <int kDtype, int kTileKeys>
WAVEATTN_FN bool follows_run(const Work& work, int tile) {
  constexpr u32 kRunTiles = run_keys(kDtype) / kTileKeys;
  const u32 done = tile - work.tiles.begin;
  return rarely(pinned_uniform(done == 0 ? 1 : done % kRunTiles) == 0);
}

// The upper 16 bits of each of a lane's sums, which wait where its results will go. The lower bits
// stay in the sums, so nothing is rounded away.
template <bool kGeneral, int kColumns>
class EarlierRuns {
  using Sums = Accumulator[kColumns];

 public:
  WAVEATTN_FN void rescale(float decay) { weight_ *= decay; }

  WAVEATTN_FN void take_from(Sums& sums, const Work& work, Row row, int first_column) {
    const ResultRow<kGeneral> place(reread_argument<AttentionArgs>(), work, row, first_column);
    restore(sums, place, [&](int column) WAVEATTN_INLINE {
      Accumulator& own = sums[column];
      Octet leading;
      WAVEATTN_UNROLL
      for (int i = 0; i < 8; i += 2)
        leading[i / 2] = high_halves(finite_bits(own[i]), finite_bits(own[i + 1]));
      own = pinned(own - widen(leading));
      place.store(column, leading);
    });
    weight_ = 1;
  }

  WAVEATTN_FN void add_to(Sums& sums, const Work& work, Row row, int first_column) const {
    if (!rarely(pinned_uniform(lanes_where(weight_ != 0)))) return;
    restore(sums, {reread_argument<AttentionArgs>(), work, row, first_column}, [](int) {});
  }

 private:
  // `restored(column)` runs as each column is whole again.
  template <class Restored>
  WAVEATTN_FN void restore(Sums& sums, ResultRow<kGeneral> place, Restored restored) const {
    // Before the first run ends the place may hold NaN, which a weight of 0 would not hide.
    place.hide_unless(weight_ != 0);
    // Each load waits for memory, but more than two in flight would set the register count.
    WAVEATTN_UNROLL
    for (int first = 0; first < kColumns; first += 2) {
      const int count = lesser(2, kColumns - first);
      Octet saved[2];
      WAVEATTN_UNROLL
      for (int i = 0; i < count; ++i) saved[i] = place.load(first + i);
      WAVEATTN_UNROLL
      for (int i = 0; i < count; ++i) {
        sums[first + i] = pinned(sums[first + i] + weight_ * widen(saved[i]));
        restored(first + i);
      }
    }
  }

  // An infinite sum stays whole, since taking it from itself would give NaN.
  WAVEATTN_FN static u32 finite_bits(float sum) {
    return float_abs(sum) < kInfinity ? bit_cast<u32>(sum) : 0;
  }

  WAVEATTN_FN static Accumulator widen(Octet leading) {
    Accumulator widened;
    WAVEATTN_UNROLL
    for (int i = 0; i < 8; ++i) widened[i] = widen_half(leading[i / 2] >> i % 2 * 16, kTypeBf16);
    return widened;
  }

  // What the saved bits are worth in the sums' present units, and 0 while there are none.
  float weight_ = 0;
};

}  // namespace waveattn
