// The end of a softmax, and the joining of softmaxes over separate keys.
#pragma once

#include "common/portable.hpp"

namespace waveattn {

// A softmax denominator, `weight * exp(top)`. The two stay apart because a logarithm of their
// product would lose the weight beside a huge score, and equal scores must weigh equally.
struct Denominator {
  float top;
  float weight;

  WAVEATTN_FN static Denominator empty() { return {-kInfinity, 0}; }
  WAVEATTN_FN static Denominator of_logit(float logit) {
    return {logit, logit == -kInfinity ? 0.f : 1.f};
  }

  // The weight in units of `exp(higher_top)`.
  WAVEATTN_FN float weight_under(float higher_top) const { return weight * decay_to(higher_top); }

  // `exp(top - higher_top)`, with two minus infinities counting as equal.
  WAVEATTN_FN float decay_to(float higher_top) const {
    return top == higher_top ? 1.f : fast_exp2((top - higher_top) * kLog2E);
  }

  WAVEATTN_FN Denominator plus(Denominator other) const {
    const float higher_top = float_max(top, other.top);
    return {higher_top, weight_under(higher_top) + other.weight_under(higher_top)};
  }

  // What turns a sum of values weighted in `part`'s units into its share of the output. It is 0
  // when nothing was visible.
  WAVEATTN_FN float normaliser_for(Denominator part) const {
    return weight == 0 ? 0.f : part.decay_to(top) * fast_reciprocal(weight);
  }

  WAVEATTN_FN float log() const { return top + fast_log2(weight) * kLn2; }
};

}  // namespace waveattn
