// What differs by element type. No switch here has a default, so with a new type the compiler lists
// each one, and then each caller of `by_half_type`.
#pragma once

#include "common/portable.hpp"
#include "generated/args.hpp"

namespace waveattn {

// Picks by a type that kernels multiply in.
template <class T>
WAVEATTN_FN constexpr T by_half_type(DType dtype, T for_f16, T for_bf16) {
  switch (dtype) {
    case DType::kF16:
      return for_f16;
    case DType::kBf16:
      return for_bf16;
    case DType::kF32:
    case DType::kI32:
    case DType::kBool:
    case DType::kU8:
    case DType::kF8E4M3:
    case DType::kQ8_0:
    case DType::kQ4_0:
      break;
  }
  __builtin_unreachable();
}

WAVEATTN_FN float widen_half(u16 bits, DType dtype) {
  return by_half_type(dtype, widen_f16(bits), widen_bf16(bits));
}

WAVEATTN_FN u16 narrow_to_half(float x, DType dtype) {
  return by_half_type(dtype, narrow_to_f16(x), narrow_to_bf16(x));
}

WAVEATTN_FN float load_float(u64 address, DType dtype) {
  if (dtype == DType::kF32) return load_global<float>(address);
  return widen_half(load_global<u16>(address), dtype);
}

WAVEATTN_FN void store_float(u64 address, float value, DType dtype) {
  if (dtype == DType::kF32) return store_global(address, value);
  store_global(address, narrow_to_half(value, dtype));
}

}  // namespace waveattn
