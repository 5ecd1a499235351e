// The matrix product of a single warp, whose operands are all in registers.
#pragma once

#include "cuda/arch/wgmma.hpp"

namespace waveattn {

constexpr int kWarpRows = 16;
constexpr int kMmaColumns = 8;

// Adds 16 x 16 by 16 x 8 to the `n`th 8 columns of `sums`. `a` is a step of a `RegisterTile`. Lane
// `l` has column `l / 4` of the right operand, at the depths that it has of `a`: `b_low` for the
// pair in `a[0]` and `a[1]`, and `b_high` for the other.
template <DType kDtype, int kColumns>
WAVEATTN_FN void add_product(Accumulator<kColumns>& sums, int n, const u32 (&a)[4], u32 b_low,
                             u32 b_high) {
  float* d = sums.values + 4 * n;
#define WAVEATTN_MMA(TYPE)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (kDtype == DType::kBf16) {
    WAVEATTN_MMA("bf16");
  } else {
    static_assert(kDtype == DType::kF16);
    WAVEATTN_MMA("f16");
  }
#undef WAVEATTN_MMA
}

}  // namespace waveattn
