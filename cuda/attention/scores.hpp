// What a general kernel does to a tile of dot products: the scale, the cap, ALiBi and the masks.
#pragma once

#include "common/scores.hpp"
#include "cuda/attention/forms.hpp"
#include "cuda/attention/hiding.hpp"
#include "cuda/attention/mask_tile.hpp"

namespace waveattn {

// What a mixed kernel multiplies the dot products of a thread's two rows by.
class RowFactors {
 public:
  // A factor that all rows share, as they do an fp8 K's scale, costs nothing as softmax's own.
  WAVEATTN_FN void take(const Call& call, Shared& shared, int row_group, Softmax& softmax) {
    if (!call.has_factors()) return;
    for (int half = 0; half < 2; ++half)
      factors_[half] = shared.mixed().factors[row_group][own_row(half)];
    are_applied_ = call.args.dtype == DType::kF32 || call.tiling.modifies_scores ||
                   any_lane(!is_foldable(factors_[0]));
    softmax.set_scale(are_applied_ ? 1 : factors_[0]);
  }

  WAVEATTN_FN void apply(Scores& scores) const {
    if (!kMixed || !are_applied_) return;
    scores.for_each([&](float& product, int half, int) { product *= factors_[half]; });
  }

 private:
  float factors_[2];
  bool are_applied_ = false;
};

class ScoreRules {
 public:
  WAVEATTN_FN ScoreRules(const Call& call, Shared& shared, int consumer)
      : call_(call), args_(call.args), shared_(shared), consumer_(consumer) {
    if (kMaskBytes > 0) mask_ring().arrive_empty_barriers(lane_index());
  }

  // Takes up a tile, while its products are under way.
  WAVEATTN_FN void look(const Work& work, Note note, bool first_of_job) {
    nears_cap_ &= !first_of_job;
    note_.word = warp_uniform(note.word);
    slopes_ = {};
    mask_row_ = 0;
    if (note_.form() == kBiasedForm) mask_row_ = mask_tile().row_of(Probabilities::own_row());
    if (!args_.alibi_slopes.address) return;
    const RowPair rows(call_, work, consumer_);
    const Visibility band(args_, work.sequence, false);
    const int key = first_scored_key(note_.stop().tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      slopes_.slope[half] = alibi_slope(args_, work.sequence, rows[half].head);
      slopes_.offset[half] = band.position_of(rows[half].query) - key;
    }
  }

  WAVEATTN_FN Note note() const { return note_; }

  // Turns the tile's products into weights. Returns whether a form of its own did that.
  WAVEATTN_FN bool weigh(Softmax& softmax, Scores& scores, Probabilities& p, Output& output,
                         const Work& work) {
    if (note_.form() != kBareForm) {
      if (try_steady(softmax, scores, p)) return true;
      apply(scores, work);
    }
    softmax.update(scores, p, output);
    return false;
  }

 private:
  // Returns whether the tile has a form of its own, and the softmax took it that way.
  WAVEATTN_FN bool try_steady(Softmax& softmax, Scores& scores, Probabilities& p) {
    const ScaledForm scaled = {args_.scale * kLog2E};
    const int form = note_.form();
    if (form == kCappedForm) return try_capped(softmax, scores, p);
    if (kMaskBytes >= kTileKeys * sizeof(u16) && form == kBiasedForm) {
      wait_for_mask();
      mask_tile().load(p, mask_row_);
      if (!softmax.try_steady(scores, p, BiasedForm{{scaled}, p})) return false;
      release_mask();
      return true;
    }
    if (form == kSlopedForm) return softmax.try_steady(scores, p, SlopedForm{{scaled}, slopes_});
    return form == kScaledForm && softmax.try_steady(scores, p, ScaledForm{scaled});
  }

  // Turns the products into scores, for any tile.
  WAVEATTN_FN void apply(Scores& scores, const Work& work) {
    const Stop stop = note_.stop();
    if (call_.tiling.modifies_scores) modify(scores);
    if (stop.is_masked && args_.mask.address) apply_mask(scores, work, stop);
    if (stop.is_masked && call_.tiling.has_patterns) {
#pragma unroll 1
      for (const Pattern& pattern : args_.masks.patterns) {
        if (pattern.entries.address)
          hide_by_pattern(scores, pattern, call_, work, consumer_, stop.tile);
      }
    }
    if (note_.at_edge()) hide_outside_band(scores, call_, work, consumer_, stop.tile);
  }

  WAVEATTN_FN MaskTile mask_tile() const { return {call_, shared_, consumer_}; }
  WAVEATTN_FN RingBuffer<1, kGroupWarps> mask_ring() const {
    return shared_.mask_signals[consumer_].ring();
  }
  WAVEATTN_FN void wait_for_mask() const { mask_ring().consumer_wait_for_full({0, mask_phase_}); }

  WAVEATTN_FN void release_mask() {
    // Every lane must have read its entries.
    syncwarp();
    mask_ring().consumer_signal_empty(0, lane_index());
    ++mask_phase_;
  }

  WAVEATTN_FN bool try_capped(Softmax& softmax, Scores& scores, Probabilities& p) {
    if (nears_cap_) return false;
    CappedForm form = {{}, call_.tiling.cap};
    if (softmax.try_steady(scores, p, form)) return true;
    nears_cap_ = any_lane(!form.held());
    return false;
  }

  WAVEATTN_FN void modify(Scores& scores) const {
    if (args_.softcap != 0) {
      cap(scores);
    } else {
      scores.for_each([&](float& score, int, int) { score *= args_.scale; });
    }
    if (!args_.alibi_slopes.address) return;
    scores.for_each([&](float& score, int half, int step) {
      score -= slopes_.slope[half] * slopes_.distance(half, step);
    });
  }

  // Scores are mostly far below the cap, and then no lane needs the exponential form.
  WAVEATTN_FN void cap(Scores& scores) const {
    const Cap& series = call_.tiling.cap;
    if (kCapsRoughly && call_.tiling.whole_form == kCappedForm) {
      return scores.for_each([&](float& product, int, int) {
        product = args_.softcap * fast_tanh(product * series.inner);
      });
    }
    float largest[4] = {};
    scores.for_each([&](float& product, int half, int step) {
      float& own = largest[2 * half + step % 2];
      own = float_max(own, float_abs(product));
    });
    const float top =
        float_max(float_max(largest[0], largest[1]), float_max(largest[2], largest[3]));
    const float c0 = series.c0 * kLn2, c1 = series.c1 * kLn2, c2 = series.c2 * kLn2,
                c3 = series.c3 * kLn2;
    const auto by_series = [&](float product) {
      const float y = product * product;
      return product * fmaf(y, fmaf(y, fmaf(y, c3, c2), c1), c0);
    };
    if (!any_lane(top * top >= series.limit)) {
      return scores.for_each([&](float& product, int, int) { product = by_series(product); });
    }
    // Hidden keys may be stale, and have a say in which way is taken. So both give the same bits.
    const float inverse = fast_reciprocal(args_.softcap);
    scores.for_each([&](float& product, int half, int step) {
      const float own = pinned(product),
                  far_out = soft_cap(own * args_.scale, args_.softcap, inverse);
      product = pinned(own * own < series.limit ? by_series(own) : far_out);
      // More at once would spill.
      if (half == 1 && step % 2 == 1) scheduling_fence();
    });
  }

  WAVEATTN_FN void apply_mask(Scores& scores, const Work& work, Stop stop) {
    const auto add = [](float score, float bias) { return score + bias; };
    if (args_.mask_dtype == DType::kBool) {
      combine<u8>(scores, work, stop,
                  [](float score, u32 keep) { return keep ? score : -kInfinity; });
    } else if (args_.mask_dtype == DType::kF32) {
      combine<float>(scores, work, stop, add);
    } else {
      combine<u16>(scores, work, stop, add);
    }
  }

  WAVEATTN_FN static u32 value_of(u8 entry) { return entry; }
  WAVEATTN_FN static float value_of(u16 entry) { return widen_half(entry, kDtype); }
  WAVEATTN_FN static float value_of(float entry) { return entry; }

  // Replaces each score with `with(score, its entry in the mask)`. Rows and keys that do not exist
  // get some entry, and are dropped or hidden later.
  template <class Entry, class With>
  WAVEATTN_FN void combine(Scores& scores, const Work& work, Stop stop, With with) {
    if (kTileKeys * sizeof(Entry) <= kMaskBytes && call_.stages(stop)) {
      wait_for_mask();
      mask_tile().combine<Entry>(scores, with);
      return release_mask();
    }
    const RowPair rows(call_, work, consumer_);
    const auto start_of = [&](const Row& row) {
      return row_address(args_.mask, work.sequence.batch, row.exists ? row.query : 0, row.head);
    };
    const int key = first_scored_key(stop.tile), count = work.sequence.keys.count;
    const u64 start[2] = {start_of(rows[0]), start_of(rows[1])};
    const i64 stride = args_.mask.element;
    if (stride == sizeof(Entry) && keys_of(stop.tile).end <= count) {
      const u64 offset = byte_offset(key, sizeof(Entry));
      combine_in_batches<kLoadsAtOnce>(scores, with, [&](int half, int step) {
        return load_global<Entry>(start[half] + offset + step * sizeof(Entry));
      });
    } else if (count > 0) {
      combine_in_batches<kLoadsAtOnce / 2>(scores, with, [&](int half, int step) {
        const int own = lesser<int>(pinned(u32(key)) + step, count - 1);
        return load_global<Entry>(start[half] + byte_offset(own, stride));
      });
    }
  }

  // The entries of a whole tile at once would spill.
  static constexpr int kLoadsAtOnce = 16;

  template <int kBatch, class With, class EntryOf>
  WAVEATTN_FN static void combine_in_batches(Scores& scores, With with, EntryOf entry_of) {
#pragma unroll
    for (int first = 0; first < 2 * Scores::kPerRow; first += kBatch) {
      const int count = lesser(kBatch, 2 * Scores::kPerRow - first);
      decltype(entry_of(0, 0)) entries[kBatch];
#pragma unroll
      for (int n = 0; n < count; ++n) {
        entries[n] = entry_of(n % 2, Scores::column_step((first + n) / 2));
      }
#pragma unroll
      for (int n = 0; n < count; ++n) {
        float& score = scores.at(n % 2, (first + n) / 2);
        score = pinned(with(score, value_of(entries[n])));
      }
      scheduling_fence();
    }
  }

  const Call& call_;
  const AttentionArgs& args_;
  Shared& shared_;
  int consumer_;
  u32 mask_phase_ = 0;
  // Whether the job has had scores too high for the capped form, and so is likely to have more.
  bool nears_cap_ = false;
  // Of the present tile.
  Note note_;
  Slopes slopes_;
  int mask_row_;
};

}  // namespace waveattn
