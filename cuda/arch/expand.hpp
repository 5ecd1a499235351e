// Arithmetic on quantised codes, and shared memory by its addresses.
#pragma once

#include "cuda/arch/intrinsics.hpp"

namespace waveattn {

// Each nibble of `picks` numbers a byte: 0 to 3 are those of `low`, and 4 to 7 those of `high`.
WAVEATTN_FN u32 pick_bytes(u32 low, u32 high, u32 picks) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(picks));
  return picked;
}

// `d * (code - kOffset)` for one byte of a word, exactly. `Word` tells if the bytes are signed. It
// is two instructions that leave the conversions' pipe alone: a dot product adds the code to the
// bits of a float whose last place is 1.
template <int kOffset, class Word>
WAVEATTN_FN float scale_code(Word codes, int byte, float d) {
  constexpr float kOrigin = 3 << 22;
  const Word bits = __dp4a(codes, Word{1} << 8 * byte, Word(__float_as_int(kOrigin) - kOffset));
  return fmaf(__int_as_float(bits), d, -kOrigin * d);
}

// Half by half, rounded once to nearest even.
WAVEATTN_FN u32 multiply_add_pairs(u32 a, u32 b, u32 c, DType dtype) {
  u32 f16s, bf16s;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(f16s) : "r"(a), "r"(b), "r"(c));
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bf16s) : "r"(a), "r"(b), "r"(c));
  return by_half_type(dtype, f16s, bf16s);
}

WAVEATTN_FN u32 multiply_pairs(u32 a, u32 b, DType dtype) {
  return multiply_add_pairs(a, b, 0x80008000, dtype);
}

WAVEATTN_FN u32 add_pairs(u32 a, u32 b, DType dtype) {
  return multiply_add_pairs(a, by_half_type(dtype, 0x3c003c00, 0x3f803f80), b, dtype);
}

// Two e4m3 codes as a pair of f16, exactly.
WAVEATTN_FN u32 widen_fp8(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// The pair in bytes `2 * half` and `2 * half + 1`.
WAVEATTN_FN u16 half_of(u32 word, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[half];
}

template <class T>
WAVEATTN_FN T& in_shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace waveattn
