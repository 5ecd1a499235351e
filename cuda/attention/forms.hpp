// Modified scores on their way through a steady softmax, whose exponentials leave time for a little
// more arithmetic. Each form takes the bare dot products, and gives exponents to base 2.
#pragma once

#include "cuda/attention/softmax.hpp"

namespace waveattn {

// In bf16, 16 bits of the tanh are enough for a capped form: the hardware's, or a shorter series.
constexpr bool kCapsRoughly = by_half_type(kDtype, false, true);

// The softcap by its series, for scores well below the cap. The hardware's tanh would share a pipe
// with the exponentials.
struct CappedForm : ScaledForm {
  const Cap& series;
  float largest = 0;

  WAVEATTN_FN float4 begin(float2 products, int, int) {
    // An instruction takes only one constant. This looks like none, or it would be moved for each.
    const float last = fmaf(shift[0], 0, kCapsRoughly ? series.c2 : series.c3);
    const float next = kCapsRoughly ? series.c1 : series.c2;
    const float2 y = {products.x * products.x, products.y * products.y};
    return {y.x, y.y, pinned(fmaf(y.x, last, next)), pinned(fmaf(y.y, last, next))};
  }

  WAVEATTN_FN float2 end(float2 products, int half, float4 begun) {
    largest = pinned(max_of_three(largest, begun.x, begun.y));
    const auto finish = [&](float product, float y, float sum) {
      if (!kCapsRoughly) sum = fmaf(y, sum, series.c1);
      return fmaf(product, fmaf(y, sum, series.c0), shift[half]);
    };
    return {finish(products.x, begun.x, begun.z), finish(products.y, begun.y, begun.w)};
  }

  WAVEATTN_FN bool held() const { return largest < series.limit; }
};

// A form whose `begin` gives what to add to the scaled products.
struct AddingForm : ScaledForm {
  WAVEATTN_FN float2 end(float2 products, int, float2 begun) const {
    return {fmaf(products.x, scale, begun.x), fmaf(products.y, scale, begun.y)};
  }
};

// ALiBi for a thread's two rows in one tile.
struct Slopes {
  float slope[2];
  // From the thread's first key to the row's position.
  float offset[2];

  WAVEATTN_FN float distance(int half, int step) const { return float_abs(offset[half] - step); }
};

struct SlopedForm : AddingForm {
  Slopes rows;

  WAVEATTN_FN float2 begin(float2, int half, int i) const {
    const auto bias = [&](int step) {
      return fmaf(-kLog2E * rows.slope[half], rows.distance(half, step), shift[half]);
    };
    return pinned(float2{bias(Scores::column_step(i)), bias(Scores::column_step(i + 1))});
  }
};

struct BiasedForm : AddingForm {
  // These are the weights' own registers: each pair is read before it is replaced.
  Probabilities& entries;

  WAVEATTN_FN float2 begin(float2, int half, int i) const {
    const float2 bias = widen_pair(entries.pair(half, i), kDtype);
    return pinned(float2{fmaf(bias.x, kLog2E, shift[half]), fmaf(bias.y, kLog2E, shift[half])});
  }
};

}  // namespace waveattn
