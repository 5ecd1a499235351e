// Tensor cores truncate what they add, so a sum loses up to 2^-26 of itself with each key. A long
// job therefore sums on two levels: it flushes its accumulators now and then, and adds the flushed
// sums with ordinary rounding.
#pragma once

#include "cuda/attention/softmax.hpp"

namespace waveattn {

// What a job has flushed so far. Each thread keeps its own part in the workspace.
class FlushedSums {
 public:
  WAVEATTN_FN void add_to(Output& output, const Softmax& softmax, const Call& call) const {
    if (!exist_) return;
    const u64 own = own_address(call);
    const auto max = load_global<float2>(own);
    const float correction[2] = {softmax.correction_from(max.x, 0),
                                 softmax.correction_from(max.y, 1)};
#pragma unroll
    for (int i = 0; i < Output::kPerRow; i += 2) {
      // The loads of a whole wide row at once would spill.
      if ((kRowValues > 48 || kGeneral) && i % 16 == 14) scheduling_fence();
      const auto saved = load_global<float4>(own + offset_of(i));
      output.at(0, i) += correction[0] * saved.x;
      output.at(0, i + 1) += correction[0] * saved.y;
      output.at(1, i) += correction[1] * saved.z;
      output.at(1, i + 1) += correction[1] * saved.w;
    }
  }

  WAVEATTN_FN void flush(Output& output, const Softmax& softmax, const Call& call) {
    add_to(output, softmax, call);
    const u64 own = own_address(call);
    store_global(own, float2{softmax.max(0), softmax.max(1)});
#pragma unroll
    for (int i = 0; i < Output::kPerRow; i += 2) {
      store_global(own + offset_of(i), float4{output.at(0, i), output.at(0, i + 1), output.at(1, i),
                                              output.at(1, i + 1)});
    }
    exist_ = true;
    output.for_each([](float& value, int, int) { value = 0; });
  }

 private:
  // The threads' parts are interleaved: first the maxima, then four values at a time.
  static constexpr int kThreads = kConsumers * kGroupThreads;
  WAVEATTN_FN static constexpr int offset_of(int i) {
    return (1 + i / 2) * kThreads * sizeof(float4);
  }

  WAVEATTN_FN static u64 own_address(const Call& call) {
    static_assert(offset_of(Output::kPerRow) == WAVEATTN_FLUSH_BYTES);
    const u32 thread = pinned(threadIdx.x) - kGroupThreads;
    return call.tiling.flushed_sums +
           (blockIdx.x * offset_of(Output::kPerRow) + thread * sizeof(float4));
  }

  bool exist_ = false;
};

}  // namespace waveattn
