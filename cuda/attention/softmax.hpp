// The online softmax of a consumer thread's two rows.
#pragma once

#include "common/softmax.hpp"
#include "cuda/attention/shared.hpp"

namespace waveattn {

// Sets each pair of weights to the `exp2` of what `form` makes of its scores, and shows each
// rounded pair to `count`. A form works in two stages: `begin(scores, half, i)`, and `end(scores,
// half, begun)`.
//
// Pairs go through the stages one behind another. The compiler would bunch like instructions
// together, which is 6% slower beside another warp group's products on an H100. The last stage is
// written first, which frees its registers in time: otherwise ptxas may add a move to each step.
template <class Form, class Count>
WAVEATTN_FN void exponentiate(Scores& scores, Probabilities& p, Form& form, Count count) {
  // A pair is two neighbours in a row, and the rows alternate.
  constexpr int kPairs = Scores::kPerRow;
  decltype(form.begin({}, 0, 0)) begun[kPairs];
  float2 pending[kPairs];
  const auto exists = [](int pair) { return 0 <= pair && pair < kPairs; };
  const auto rounded = [&](int pair) -> u32& { return p.pair(pair % 2, pair / 2 * 2); };
  const auto scores_of = [&](int pair) {
    return float2{scores.at(pair % 2, pair / 2 * 2), scores.at(pair % 2, pair / 2 * 2 + 1)};
  };
#pragma unroll
  for (int step = -1; step < kPairs + 4; ++step) {
    if (const int pair = step - 4; exists(pair)) count(pinned(rounded(pair)), pair % 2);
    if (const int pair = step - 3; exists(pair)) {
      rounded(pair) = pinned(pack_halves(pinned(pending[pair].x), pinned(pending[pair].y), kDtype));
    }
    if (const int pair = step - 1; exists(pair)) {
      pending[pair] = {pinned(fast_exp2(pending[pair].x)), pinned(fast_exp2(pending[pair].y))};
    }
    if (const int pair = step; exists(pair)) {
      pending[pair] = pinned(form.end(scores_of(pair), pair % 2, begun[pair]));
    }
    if (const int pair = step + 1; exists(pair)) {
      begun[pair] = form.begin(scores_of(pair), pair % 2, pair / 2 * 2);
    }
    if (exists(step - 1)) scheduling_fence();
  }
}

// The form `score * scale + shift`. The softmax sets the shifts, and others build on it.
struct ScaledForm {
  float scale;
  float shift[2];

  WAVEATTN_FN int begin(float2, int, int) const { return 0; }
  WAVEATTN_FN float2 end(float2 scores, int half, int) const {
    return {fmaf(scores.x, scale, shift[half]), fmaf(scores.y, scale, shift[half])};
  }
  // Whether it was right for all the scores that it has been given.
  WAVEATTN_FN bool held() const { return true; }
};

// Subtracting before scaling keeps huge scores exact.
struct CentredForm : ScaledForm {
  float max[2];

  WAVEATTN_FN float2 end(float2 scores, int half, int) const {
    return ScaledForm::end({scores.x - max[half], scores.y - max[half]}, half, 0);
  }
};

// P is `exp(score - max)`, where `max` need not be the row's true maximum: any score will do as
// long as no weight overflows. So most tiles keep the maximum that they find, with no search and no
// rescaling of the output, and a tile is exponentiated again only if a weight may be large.
//
// The denominator sums the weights as they are rounded for the product. A row's largest weight is
// seldom exact, and its rounding error would otherwise scale the whole row.
class Softmax {
 public:
  // A score is `scale`, which is positive, times the value that this is given.
  WAVEATTN_FN explicit Softmax(float scale) {
    set_scale(scale);
    reset();
  }

  WAVEATTN_FN void set_scale(float scale) { scale_ = scale, scale_log2_ = scale * kLog2E; }

  WAVEATTN_FN void reset() {
    max_[0] = max_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0;
    is_steady_ = false;
  }

  // Fills `p`, and brings `output` into their units.
  WAVEATTN_FN void update(Scores& scores, Probabilities& p, Output& output) {
    if (try_steady(scores, p, ScaledForm{scale_log2_})) return;
    update_max(scores, output);
    CentredForm form = {{scale_log2_, {kWeightShift, kWeightShift}},
                        {finite_max(0), finite_max(1)}};
    exponentiate(scores, p, form, [&](u32 pair, int half) {
      if (!kOnesColumn) sum_[half] += sum_of_pair(pair, kDtype);
    });
  }

  // Keeps the maximum. Returns whether the weights will do, and counts them if so.
  template <class Form>
  WAVEATTN_FN bool try_steady(Scores& scores, Probabilities& p, Form&& form) {
    if (!is_steady_) return false;
    form.shift[0] = fmaf(-max_[0], scale_log2_, kWeightShift);
    form.shift[1] = fmaf(-max_[1], scale_log2_, kWeightShift);
    if constexpr (kOnesColumn) {
      u32 largest = 0;
      exponentiate(scores, p, form, [&](u32 pair, int) { largest = max_of_pairs(largest, pair); });
      // A NaN fails too, since it may hide the other row's overflow.
      return !any_lane(!(sum_of_pair(largest, kDtype) <= kLargestWeight) || !form.held());
    }
    float sum[2] = {-0.f, -0.f};
    exponentiate(scores, p, form,
                 [&](u32 pair, int half) { sum[half] += sum_of_pair(pair, kDtype); });
    if (any_lane(float_max(sum[0], sum[1]) > kLargestWeight || !form.held())) return false;
    sum_[0] += sum[0];
    sum_[1] += sum[1];
    return true;
  }

  WAVEATTN_FN float4 state() const { return {max_[0], max_[1], sum_[0], sum_[1]}; }

  // In place of `update`: takes the state of a softmax that has the same rows.
  WAVEATTN_FN void follow(float4 state, Output& output) {
    const float old_max[2] = {max_[0], max_[1]};
    max_[0] = state.x, max_[1] = state.y, sum_[0] = state.z, sum_[1] = state.w;
    if (!any_lane(max_[0] != old_max[0] || max_[1] != old_max[1])) return;
    const float correction[2] = {correction_from(old_max[0], 0), correction_from(old_max[1], 1)};
    output.for_each([&](float& value, int half, int) { value *= correction[half]; });
  }

  WAVEATTN_FN float max(int half) const { return max_[half]; }

  // Brings what was summed under an earlier maximum into the present units.
  WAVEATTN_FN float correction_from(float old_max, int half) const {
    return fast_exp2((old_max - finite_max(half)) * scale_log2_);
  }

  // The whole quad calls this.
  WAVEATTN_FN Denominator denominator(Output& output, int half) const {
    const float sum = kOnesColumn ? output.at(half, Output::kPerRow - 1) : sum_over_row(sum_[half]);
    return {max_[half] * scale_, sum * kOutputUnit};
  }

  // Weights carry a factor that keeps small ones clear of f16's subnormals. This undoes it.
  static constexpr int kWeightShift = by_half_type(kDtype, 6, 0);
  static constexpr float kOutputUnit = 1.f / (1 << kWeightShift);

 private:
  // Half of what f16 holds. It is held against whichever bound on the weights is at hand.
  static constexpr float kLargestWeight = 32768;
  // Below this, rounding `max * scale_log2_` changes a weight by under 2^-15.
  static constexpr float kLargestFusedMax = 1024;

  WAVEATTN_FN float finite_max(int half) const { return max_[half] == -kInfinity ? 0 : max_[half]; }

  WAVEATTN_FN void update_max(Scores& scores, Output& output) {
    // Two chains a row halve the latency.
    float highest[2][2] = {{max_[0], max_[0]}, {max_[1], max_[1]}};
    scores.for_each([&](float& score, int half, int step) {
      highest[half][step % 2] = float_max(highest[half][step % 2], score);
    });
    float correction[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old_max = max_[half];
      max_[half] = max_over_row(float_max(highest[half][0], highest[half][1]));
      correction[half] = correction_from(old_max, half);
      sum_[half] *= correction[half];
    }
    output.for_each([&](float& value, int half, int) { value *= correction[half]; });
    const float magnitude = float_max(float_abs(max_[0]), float_abs(max_[1])) * scale_log2_;
    is_steady_ = !any_lane(magnitude >= kLargestFusedMax);
  }

  float scale_;
  float scale_log2_;
  float max_[2];
  // Of this thread's columns only, and unused with the column of ones.
  float sum_[2];
  // The same across a warp.
  bool is_steady_;
};

}  // namespace waveattn
