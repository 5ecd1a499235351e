// Arithmetic on the bytes and the halves of a word.
#pragma once

#include "hip/arch/intrinsics.hpp"

namespace waveattn {

// A value that the wave shares, and that the compiler will not fold into its uses.
template <class T>
WAVEATTN_FN T in_register(T value) {
  asm("" : "+s"(value));
  return value;
}

// Each byte of `picks` numbers a byte: 0 to 3 are those of `first`, and 4 to 7 those of `second`.
WAVEATTN_FN u32 pick_bytes(u32 first, u32 second, u32 picks) {
  return __builtin_amdgcn_perm(second, first, picks);
}

// In one instruction, which the compiler would take apart where it knows some of the bits.
WAVEATTN_FN u32 select_bits(u32 mask, u32 if_set, u32 if_clear) {
  asm("" : "+v"(if_set));
  if_clear = in_register(if_clear);
  return (mask & if_set) | (~mask & if_clear);
}

using F16Pair = Vector<_Float16, 2>;

WAVEATTN_FN u32 f16_pair(float both) { return bit_cast<u32>(F16Pair(static_cast<_Float16>(both))); }

WAVEATTN_FN u32 subtract_f16_pairs(u32 a, u32 b) {
  return bit_cast<u32>(bit_cast<F16Pair>(a) - bit_cast<F16Pair>(b));
}

WAVEATTN_FN u32 multiply_f16_pairs(u32 a, u32 b) {
  return bit_cast<u32>(bit_cast<F16Pair>(a) * bit_cast<F16Pair>(b));
}

// These widen one half of `pair` on the way, in one instruction.
WAVEATTN_FN float multiply_add_f16(u32 pair, int half, float factor, float addend) {
  return multiply_add(bit_cast<F16Pair>(pair)[half], factor, addend);
}
WAVEATTN_FN float multiply_f16(u32 pair, int half, float factor) {
  return multiply_add_f16(pair, half, factor, in_register(-0.f));
}

// The lower or upper two of four fp8 codes as f16, each exactly 1/256 of its value. A code's bits
// keep their order, with one more of exponent, which is set only for NaN.
WAVEATTN_FN u32 fp8_over_256(u32 codes, int half) {
  constexpr u32 kSigns = 0x80808080;
  const u32 magnitudes = codes & ~kSigns;
  const u32 widened = magnitudes | ((magnitudes + 0x01010101) & kSigns);
  const u32 upper = (codes & kSigns) | (widened >> 1 & ~kSigns);
  return pick_bytes(codes << 7 & kSigns, upper, half ? 0x07030602 : 0x05010400);
}

WAVEATTN_FN Vector<float, 2> widen_fp8_pair(u32 codes, int half) {
#ifdef __GFX12__
  return half ? __builtin_amdgcn_cvt_pk_f32_fp8(codes, true)
              : __builtin_amdgcn_cvt_pk_f32_fp8(codes, false);
#else
  const u32 small = fp8_over_256(codes, half);
  return {multiply_f16(small, 0, 256), multiply_f16(small, 1, 256)};
#endif
}

}  // namespace waveattn
