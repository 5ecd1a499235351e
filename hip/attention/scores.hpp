// Turns a lane's eight dot products into scores: the scale, the cap, ALiBi, the masks and the band.
#pragma once

#include "common/scores.hpp"
#include "hip/arch/wmma.hpp"
#include "hip/attention/work.hpp"

namespace waveattn {

// What the rules need to know of one row.
struct RowTerms {
  int query;
  float alibi_slope;
  u64 mask_address;
};

// General kernels decide at run time whether scores are modified; the others never modify them.
// The former have few scalar registers to spare, so they read most arguments anew at each use.
template <Flavour kFlavour, int kRuns>
class ScoreRules {
  static constexpr DType kDtype = kFlavour.dtype;
  static constexpr bool kGeneral = kFlavour.general;
  // A lane has eight scores in each run of 16 keys.
  using Scores = Accumulator[kRuns];

 public:
  // The wave's rows begin at `first_index` of the workgroup's.
  WAVEATTN_FN ScoreRules(const Work& work, int first_index)
      : work_(work),
        first_index_(first_index),
        wide_entry_bytes_(kGeneral ? wide_entry_bytes(work.args) : 0),
        bias_scale_(wide_entry_bytes_ == sizeof(u16) && work.args.softcap == 0 &&
                            !work.args.alibi_slopes.address
                        ? uniform(bit_cast<int>(work.args.scale))
                        : 0),
        modifies_(kGeneral && uniform(modifies_scores(work.args))),
        scale_(modifies_ ? 1.f : work.args.scale) {}

  // A mixed kernel's dot products lack K's scale and the `factor` of the lane's row, which both
  // join the call's scale.
  WAVEATTN_FN void scale_products(float factor) {
    const AttentionArgs& args = work_.args;
    factor *= KeyScale::of(args, work_.sequence.batch, work_.place.kv_head).on_products;
    row_scale_ = args.scale * factor;
    modifies_ |= any_lane(!is_foldable(row_scale_));
    scale_ = modifies_ ? 1.f : row_scale_;
  }

  WAVEATTN_FN bool modifies() const { return modifies_; }
  // The part of the scale that is left to softmax, for exp and for exp2.
  WAVEATTN_FN float scale() const { return scale_; }
  WAVEATTN_FN float scale_log2() const { return scale() * kLog2E; }

  WAVEATTN_FN RowTerms terms_of(Row row) const {
    const AttentionArgs& args = work_.args;
    RowTerms terms = {row.query, 0, 0};
    if constexpr (kGeneral) {
      if (args.alibi_slopes.address)
        terms.alibi_slope = alibi_slope(args, work_.sequence, row.head);
      terms.mask_address =
          pinned(row_address(args.mask, work_.sequence.batch, row.query, row.head));
    }
    return terms;
  }

  // Only at an edge can the band hide any of the keys, and only if they are `masked` can a mask.
  WAVEATTN_FN void apply(Scores& scores, const RowTerms& row, int first_key, bool at_edge,
                         bool masked) const {
    // This is one pass, where the steps below would have the scores copied at each join.
    if (kGeneral && masked && !at_edge && pinned_uniform(bias_scale_) != 0) {
      const float scale = kFlavour.mixed ? row_scale_ : bit_cast<float>(bias_scale_);
      return apply_wide_mask<u16>(scores, row, first_key, [=](float score, u16 bias) {
        return multiply_add(score, scale, widen_half(bias, kDtype));
      });
    }
    if (modifies_) modify(scores, row, first_key);
    if (kGeneral && masked) apply_masks(scores, row, first_key);
    if (!at_edge) return;
    const Range seen = visibility().seen_by(pinned(row.query));
    for_each_run(scores, first_key, [&](Accumulator& run, int key) WAVEATTN_INLINE {
      const Range own = {seen.begin - key, seen.end - key};
      WAVEATTN_UNROLL
      for (int i = 0; i < 8; ++i) run[i] = own.contains(i) ? run[i] : -kInfinity;
    });
  }

 private:
  WAVEATTN_FN static int own_key(int first_key) {
    return first_key + 8 * (pinned(thread_id()) / kMma % 2);
  }

  // Gives `visit` each run, and the key of this lane's first score in it.
  template <class Visitor>
  WAVEATTN_FN static void for_each_run(Scores& scores, int first_key, Visitor visit) {
    const int key = own_key(first_key);
    WAVEATTN_UNROLL
    for (int n = 0; n < kRuns; ++n) visit(scores[n], key + kMma * n);
  }

  WAVEATTN_FN Visibility visibility() const {
    if (!kGeneral) return work_.visibility;
    return {reread_argument<AttentionArgs>(), work_.sequence, true};
  }

  WAVEATTN_FN void modify(Scores& scores, const RowTerms& row, int first_key) const {
    const AttentionArgs& args = reread_argument<AttentionArgs>();
    const float scale = kFlavour.mixed ? pinned(row_scale_) : args.scale, softcap = args.softcap;
    WAVEATTN_UNROLL
    for (Accumulator& run : scores) run *= scale;
    if (softcap != 0) cap(scores, softcap);
    if (!args.alibi_slopes.address) return;
    const int position = Visibility(args, work_.sequence, false).position_of(row.query);
    const float ahead = static_cast<float>(position - own_key(first_key));
    WAVEATTN_UNROLL
    for (int i = 0; i < 8 * kRuns; ++i) {
      scores[i / 8][i % 8] -= row.alibi_slope * float_abs(ahead - (i / 8 * kMma + i % 8));
    }
  }

  // The bytes of an entry, if the only mask is a dense one whose rows load eight entries at a time.
  WAVEATTN_FN static int wide_entry_bytes(const AttentionArgs& args) {
    const Rows& mask = args.mask;
    const int bytes = size_of(args.mask_dtype);
    const u32 offsets = mask.address | mask.batch | mask.head | mask.token;
    const bool wide = mask.element == bytes && offsets % (bytes == 1 ? 8 : kOctetBytes) == 0;
    return mask.address && wide && !has_patterns(args) ? bytes : 0;
  }

  WAVEATTN_FN static float combine(float score, u8 keep) { return keep ? score : -kInfinity; }
  WAVEATTN_FN static float combine(float score, u16 bias) {
    return score + widen_half(bias, kDtype);
  }
  WAVEATTN_FN static float combine(float score, float bias) { return score + bias; }

  // Gives `visit` a value of the type of the mask's entries.
  template <class Visitor>
  WAVEATTN_FN static void by_entry_type(int bytes, Visitor visit) {
    bytes == sizeof(u16) ? visit(u16{}) : bytes == sizeof(u8) ? visit(u8{}) : visit(float{});
  }

  WAVEATTN_FN void apply_masks(Scores& scores, const RowTerms& row, int first_key) const {
    const int bytes = first_key + kMma * kRuns <= work_.sequence.keys.count ? wide_entry_bytes_ : 0;
    if (!rarely(bytes == 0)) {
      return by_entry_type(bytes, [&]<class Entry>(Entry) WAVEATTN_INLINE {
        apply_wide_mask<Entry>(scores, row, first_key,
                               [](float score, Entry entry) { return combine(score, entry); });
      });
    }
    const AttentionArgs& args = reread_argument<AttentionArgs>();
    if (args.mask.address) {
      by_entry_type(size_of(args.mask_dtype), [&]<class Entry>(Entry) WAVEATTN_INLINE {
        apply_strided_mask<Entry>(scores, row, first_key, args.mask.element);
      });
    }
    if (!has_patterns(args)) return;
    const Row own = work_.row(first_index_ + pinned(thread_id()) % kMma);
    for_each_run(scores, first_key, [&](Accumulator& run, int key) WAVEATTN_INLINE {
      const u32 hidden = hidden_by_patterns(args, work_.sequence, own.query, own.head, key, 8);
      WAVEATTN_UNROLL
      for (int i = 0; i < 8; ++i) run[i] = hidden >> i & 1 ? -kInfinity : run[i];
    });
  }

  // Scores are mostly far below the cap, and then no lane needs the exponential form.
  WAVEATTN_FN static void cap(Scores& scores, float softcap) {
    const float inverse = fast_reciprocal(softcap);
    const auto replace_each = [&](auto with) WAVEATTN_INLINE {
      WAVEATTN_UNROLL
      for (int i = 0; i < 8 * kRuns; ++i) scores[i / 8][i % 8] = with(scores[i / 8][i % 8]);
    };
    float largest = 0;
    WAVEATTN_UNROLL
    for (int i = 0; i < 8 * kRuns; ++i)
      largest = float_max(largest, float_abs(scores[i / 8][i % 8]));
    if (rarely(any_lane(largest * inverse >= kSoftCapSeriesLimit))) {
      replace_each([&](float score) { return pinned(soft_cap(pinned(score), softcap, inverse)); });
    } else {
      replace_each([&](float score) { return soft_cap_by_series(score, inverse); });
    }
  }

  template <class Entry, class With>
  WAVEATTN_FN static void apply_wide_mask(Scores& scores, const RowTerms& row, int first_key,
                                          With with) {
    // Pinned, or each run and each type of entry would keep an address of its own through the loop.
    const u64 address =
        pinned(row.mask_address + static_cast<u32>(own_key(first_key) * sizeof(Entry)));
    Vector<Entry, 8> entries[kRuns];
    WAVEATTN_UNROLL
    for (int n = 0; n < kRuns; ++n) {
      entries[n] = load_global<Vector<Entry, 8>>(address + n * kMma * sizeof(Entry));
    }
    WAVEATTN_UNROLL
    for (int i = 0; i < 8 * kRuns; ++i) {
      scores[i / 8][i % 8] = with(scores[i / 8][i % 8], entries[i / 8][i % 8]);
    }
  }

  // Keys past the sequence's end get the last key's entry; the band then hides them.
  template <class Entry>
  WAVEATTN_FN void apply_strided_mask(Scores& scores, const RowTerms& row, int first_key,
                                      i64 stride) const {
    const int last_key = work_.sequence.keys.count - 1;
    for_each_run(scores, first_key, [&](Accumulator& run, int key) WAVEATTN_INLINE {
      u64 address = row.mask_address + byte_offset(lesser(key, last_key), stride);
      WAVEATTN_UNROLL
      for (int i = 0; i < 8; ++i) {
        run[i] = combine(run[i], load_global<Entry>(address));
        address += key + i < last_key ? stride : 0;
      }
    });
  }

  const Work& work_;
  int first_index_;
  int wide_entry_bytes_;
  // The scale's bits, if that and a wide bias of 16 bits are all that a masked tile needs.
  // Otherwise 0.
  int bias_scale_;
  bool modifies_;
  float scale_;
  float row_scale_;
};

}  // namespace waveattn
