// O: a row's running sum of P V, and its way to memory.
//
// A card's WMMA cuts each product to 2^-26 of the sum that it joins, so a long sum drifts. The sum
// therefore has two levels: now and then its upper 16 bits are flushed to where the result will go.
// The lower bits stay in the accumulators, so nothing is rounded away.
#pragma once

#include "hip/attention/row_io.hpp"

namespace waveattn {

template <DType kDtype, int kTileKeys>
WAVEATTN_FN bool is_flush_due(const Work& work, int step) {
  // At 2^-26 a key, these many lose at most half of the bias bound.
  constexpr u32 kFlushTiles = by_half_type(kDtype, 4096, 32768) / kTileKeys;
  const u32 done = step - work.steps.begin;
  return rarely(pinned_uniform(done == 0 ? 1 : done % kFlushTiles) == 0);
}

// A lane's part of `kColumns` fragments of one row, from fragment `first_column` on.
template <Flavour kFlavour, int kColumns>
class OutputRow {
  static constexpr DType kDtype = kFlavour.dtype;
  static constexpr bool kGeneral = kFlavour.general;

 public:
  WAVEATTN_FN void add_product(int column, Fragment v, Fragment p) {
    sums_[column] = mma<kDtype>(v, p, sums_[column]);
  }

  WAVEATTN_FN void rescale(float correction) {
    WAVEATTN_UNROLL
    for (Accumulator& column : sums_) column *= correction;
    flushed_scale_ *= correction;
  }

  WAVEATTN_FN void flush(const Work& work, Row row, int first_column) {
    const ResultRow<kFlavour> place(reread_argument<AttentionArgs>(), work, row, first_column);
    add_flushed</*kFlushAgain=*/true>(place);
    flushed_scale_ = 1;
  }

  // Makes the sums whole again, for `store`.
  WAVEATTN_FN void unflush(const Work& work, Row row, int first_column) {
    if (!rarely(pinned_uniform(lanes_where(flushed_scale_ != 0)))) return;
    add_flushed<false>({reread_argument<AttentionArgs>(), work, row, first_column});
  }

  // Normalises the row and writes it with its lse, or with several splits to the workspace. `scale`
  // brings the sums to the units of `keys`.
  WAVEATTN_FN void store(const Work& work, Row row, int first_column, Denominator keys,
                         float scale) const {
    if (!row.exists) return;
    const AttentionArgs& args = reread_argument<AttentionArgs>();
    if (kGeneral) keys.max -= shared_alibi_bias(args, work.sequence, row.head);
    Denominator total = keys;
    if (args.sinks.address && work.place.split == 0 && !work.sequence.is_padding(args.sequences)) {
      total = keys.plus(sink_of(args, row.head));
    }
    float normaliser = total.normaliser_for(keys) * scale;
    // Where no key is seen, V's scale may be NaN.
    if (kFlavour.mixed && keys.sum != 0) {
      normaliser *= kv_scale(args.v_scale, args.sequences, work.sequence.batch, work.place.kv_head);
    }
    const bool holds_first = first_column == 0 && pinned(thread_id()) / kMma % 2 == 0;
    const ResultRow<kFlavour> result(args, work, row, first_column);

    if (!result.has_splits(args, work)) {
      if (holds_first && args.lse.address)
        store_global(work.address_in(args.lse, row), total.log());
      if (!kFlavour.mixed || args.dtype != DType::kF32) {
        WAVEATTN_UNROLL
        for (int i = 0; i < kColumns; ++i) result.store(i, narrow<kDtype>(sums_[i] * normaliser));
        return;
      }
    } else if (holds_first) {
      store_global(result.denominator_address(args, work, row),
                   Vector<float, 2>{total.max, total.sum});
    }
    WAVEATTN_UNROLL
    for (int i = 0; i < kColumns; ++i) result.store_floats(i, sums_[i] * normaliser);
  }

 private:
  template <bool kFlushAgain>
  WAVEATTN_FN void add_flushed(const ResultRow<kFlavour>& place) {
    // Before the first flush the place may hold NaN, which a scale of 0 would not hide.
    ResultRow<kFlavour> flushed = place;
    flushed.hide_unless(flushed_scale_ != 0);
    // Each load waits for memory, but more than two in flight would set the register count.
    WAVEATTN_UNROLL
    for (int first = 0; first < kColumns; first += 2) {
      const int count = lesser(2, kColumns - first);
      Octet saved[2];
      WAVEATTN_UNROLL
      for (int i = 0; i < count; ++i) saved[i] = flushed.load(first + i);
      WAVEATTN_UNROLL
      for (int i = 0; i < count; ++i) {
        Accumulator& sums = sums_[first + i];
        sums = pinned(sums + flushed_scale_ * widen(saved[i]));
        if (kFlushAgain) place.store(first + i, take_upper_bits(sums));
      }
    }
  }

  WAVEATTN_FN static Octet take_upper_bits(Accumulator& sums) {
    // An infinite sum stays whole, since taking it from itself would give NaN.
    const auto bits = [](float sum) { return float_abs(sum) < kInfinity ? bit_cast<u32>(sum) : 0; };
    Octet upper;
    WAVEATTN_UNROLL
    for (int i = 0; i < 8; i += 2) upper[i / 2] = high_halves(bits(sums[i]), bits(sums[i + 1]));
    sums = pinned(sums - widen(upper));
    return upper;
  }

  WAVEATTN_FN static Accumulator widen(Octet upper) {
    Accumulator widened;
    WAVEATTN_UNROLL
    for (int i = 0; i < 8; ++i) widened[i] = widen_bf16(upper[i / 2] >> i % 2 * 16);
    return widened;
  }

  Accumulator sums_[kColumns] = {};
  // What the flushed bits are worth in the sums' present units, and 0 while there are none.
  float flushed_scale_ = 0;
};

}  // namespace waveattn
