// The online softmax of a consumer thread's two rows.
#pragma once

#include "attention/shared.hpp"
#include "common/softmax.hpp"

namespace waveattn {

// Weights are `exp(score - top)`, where `top` need not be the row's maximum: any score will do as
// long as no weight overflows. So most tiles are weighed against the top that they find, with no
// maximum and no rescaling of the output, and a tile is weighed again only if its sum proves large.
class Softmax {
 public:
  // A score is `scale`, which is positive, times the value that this is given.
  WAVEATTN_FN explicit Softmax(float scale) : scale_(scale), exponent_scale_(scale * kLog2E) {
    reset();
  }

  WAVEATTN_FN void reset() {
    top_[0] = top_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0;
    top_is_usable_ = false;
  }

  // Fills `weights`, and brings `output` into their units.
  WAVEATTN_FN void absorb(Scores& scores, Weights& weights, Output& output) {
    if (top_is_usable_ && try_old_top(scores, weights)) return;
    raise_top(scores, output);
    // Subtracting before scaling keeps huge scores exact.
    const float top[2] = {finite_top(0), finite_top(1)};
    weigh(scores, weights, sum_, [&](float score, int half) {
      return fast_exp2(fmaf(score - top[half], exponent_scale_, kWeightShift));
    });
  }

  // The whole quad calls these.
  WAVEATTN_FN Denominator denominator(int half) const {
    return {top_[half] * scale_, sum_over_row(sum_[half]) * kOutputUnit};
  }

  // Weights carry a factor that keeps small ones clear of f16's subnormals. This undoes it.
  static constexpr int kWeightShift = kType == kTypeF16 ? 6 : 0;
  static constexpr float kOutputUnit = 1.f / (1 << kWeightShift);

 private:
  // A thread's sum over a tile bounds its weights, which f16 must hold.
  static constexpr float kLargestTileSum = 32768;
  // Below this, rounding `top * exponent_scale_` changes a weight by under 2^-15.
  static constexpr float kLargestFusedTop = 1024;

  WAVEATTN_FN float finite_top(int half) const { return top_[half] == -kInfinity ? 0 : top_[half]; }

  template <class WeightOf>
  WAVEATTN_FN static void weigh(Scores& scores, Weights& weights, float (&sum)[2],
                                WeightOf weight_of) {
#pragma unroll
    for (int i = 0; i < Scores::kPerRow; i += 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float first = weight_of(scores.at(half, i), half);
        const float second = weight_of(scores.at(half, i + 1), half);
        sum[half] += first + second;
        weights.pair(half, i) = pack_halves(first, second, kType);
      }
    }
  }

  WAVEATTN_FN bool try_old_top(Scores& scores, Weights& weights) {
    const float bias[2] = {fmaf(-top_[0], exponent_scale_, kWeightShift),
                           fmaf(-top_[1], exponent_scale_, kWeightShift)};
    float sum[2] = {-0.f, -0.f};
    weigh(scores, weights, sum, [&](float score, int half) {
      return fast_exp2(fmaf(score, exponent_scale_, bias[half]));
    });
    if (any_lane(float_max(sum[0], sum[1]) > kLargestTileSum)) return false;
    sum_[0] += sum[0];
    sum_[1] += sum[1];
    return true;
  }

  WAVEATTN_FN void raise_top(Scores& scores, Output& output) {
    // Two chains a row halve the latency.
    float highest[2][2] = {{top_[0], top_[0]}, {top_[1], top_[1]}};
    scores.for_each([&](float& score, int half, int step) {
      highest[half][step % 2] = float_max(highest[half][step % 2], score);
    });
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old_top = top_[half];
      top_[half] = max_over_row(float_max(highest[half][0], highest[half][1]));
      decay[half] = fast_exp2((old_top - finite_top(half)) * exponent_scale_);
      sum_[half] *= decay[half];
    }
    output.for_each([&](float& value, int half, int) { value *= decay[half]; });
    const float magnitude = float_max(float_abs(top_[0]), float_abs(top_[1])) * exponent_scale_;
    top_is_usable_ = !any_lane(magnitude >= kLargestFusedTop);
  }

  float scale_;
  float exponent_scale_;
  float top_[2];
  // Of this thread's columns only.
  float sum_[2];
  // The same across a warp.
  bool top_is_usable_;
};

}  // namespace waveattn
