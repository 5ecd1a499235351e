// The functions that portable.hpp leaves to each architecture, for the host. The common headers
// are only compiled with these, so the 16-bit conversions need not be real.
#pragma once

#include "common/portable.hpp"

#define WAVEATTN_KERNEL(threads) void
#define WAVEATTN_IN_PLACE
#define WAVEATTN_SHARED

namespace waveattn {

struct Octet {
  u32 x, y, z, w;
};

constexpr int kSurveyStrips = 1;

WAVEATTN_FN void allow_next_kernel() {}
WAVEATTN_FN void lds_barrier() {}
WAVEATTN_FN u32 lanes_where(bool condition) { return condition; }
WAVEATTN_FN int count_bits(u32 bits) { return __builtin_popcount(bits); }
WAVEATTN_FN u32 from_lane_xor(u32 value, int) { return value; }
WAVEATTN_FN float rounded_product(float a, float b) { return a * b; }
WAVEATTN_FN u32 workgroup_id() { return 0; }
WAVEATTN_FN u32 thread_id() { return 0; }
WAVEATTN_FN float fast_exp2(float x) { return __builtin_exp2f(x); }
WAVEATTN_FN float fast_log2(float x) { return __builtin_log2f(x); }
WAVEATTN_FN float fast_reciprocal(float x) { return 1 / x; }
WAVEATTN_FN float float_max(float a, float b) { return __builtin_fmaxf(a, b); }
WAVEATTN_FN float float_abs(float x) { return __builtin_fabsf(x); }
WAVEATTN_FN float widen_f16(u16) { __builtin_trap(); }
WAVEATTN_FN float widen_bf16(u16) { __builtin_trap(); }
WAVEATTN_FN u16 narrow_to_f16(float) { __builtin_trap(); }
WAVEATTN_FN u16 narrow_to_bf16(float) { __builtin_trap(); }

template <class T>
WAVEATTN_FN T load_global(u64 address) {
  return *reinterpret_cast<const T*>(address);
}

template <class T>
WAVEATTN_FN void store_global(u64 address, T value) {
  *reinterpret_cast<T*>(address) = value;
}

WAVEATTN_FN void add_to_global(u64 address, int value) {
  *reinterpret_cast<int*>(address) += value;
}
WAVEATTN_FN int load_uniform(u64 address) { return load_global<int>(address); }
WAVEATTN_FN int load_prepared(u64 address) { return load_uniform(address); }

}  // namespace waveattn
