// The base of the headers that HIP, CUDA and host C++ share. It includes no toolkit's header.
#pragma once

#if defined(__HIP__) || defined(__CUDACC__)
#define WAVEATTN_FN __attribute__((device)) __attribute__((always_inline)) inline
#define WAVEATTN_UNROLL_BY_8 _Pragma("unroll 8")
#define WAVEATTN_NO_UNROLL _Pragma("unroll 1")
#else
#define WAVEATTN_FN inline
#define WAVEATTN_UNROLL_BY_8
#define WAVEATTN_NO_UNROLL
#endif

namespace waveattn {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLog2E = 1.44269504088896340736f;
constexpr float kLn2 = 0.69314718055994530942f;

// Each architecture defines these. The first three are good to an ulp or two, and may flush
// subnormals.
WAVEATTN_FN float fast_exp2(float x);
WAVEATTN_FN float fast_log2(float x);
WAVEATTN_FN float fast_reciprocal(float x);
// Ignores a NaN operand.
WAVEATTN_FN float float_max(float a, float b);
WAVEATTN_FN float float_abs(float x);
WAVEATTN_FN float widen_f16(u16 bits);
WAVEATTN_FN float widen_bf16(u16 bits);
// These round to nearest even.
WAVEATTN_FN u16 narrow_to_f16(float x);
WAVEATTN_FN u16 narrow_to_bf16(float x);
template <class T>
WAVEATTN_FN T load_global(u64 address);
template <class T>
WAVEATTN_FN void store_global(u64 address, T value);
// For an address that the whole wave shares, of memory that the kernel does not write.
WAVEATTN_FN int load_uniform(u64 address);
// The same for what the prelude wrote, which may still have been running when this kernel began.
WAVEATTN_FN int load_prepared(u64 address);

template <class T>
WAVEATTN_FN constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
WAVEATTN_FN constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
WAVEATTN_FN constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

// For operands that are not negative.
WAVEATTN_FN constexpr int divide_up(int n, int divisor) {
  return static_cast<int>((static_cast<u32>(n) + divisor - 1) / static_cast<u32>(divisor));
}

}  // namespace waveattn
