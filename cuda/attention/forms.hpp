// Modified scores on their way through a steady softmax, whose exponentials leave time for a little
// more arithmetic. Each form takes the bare dot products, and gives exponents to base 2.
#pragma once

#include "cuda/attention/softmax.hpp"

namespace waveattn {

struct CappedForm : ScaledForm {
  const CapSeries& series;
  float largest = 0;

  WAVEATTN_FN float4 begin(float2 products, int, int) {
    const float2 y = {products.x * products.x, products.y * products.y};
    return {y.x, y.y, pinned(series.c2 + y.x * series.c3), pinned(series.c2 + y.y * series.c3)};
  }

  WAVEATTN_FN float2 end(float2 products, int half, float4 begun) {
    largest = pinned(max_of_three(largest, begun.x, begun.y));
    return {fmaf(products.x, series.c0 + begun.x * (series.c1 + begun.x * begun.z), shift[half]),
            fmaf(products.y, series.c0 + begun.y * (series.c1 + begun.y * begun.w), shift[half])};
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
