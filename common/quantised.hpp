// What every GPU must agree on in a mixed call: one whose q, k and v are not all of one type.
// `src/quantised.rs` describes the formats.
//
// The loader expands K and V to the half type. A block's value is `d * code`, rounded once to
// nearest even. An fp8 code is exact there, so its scale can wait for the sums.
#pragma once

#include "common/sequence.hpp"

namespace waveattn {

constexpr int kBlockValues = 32;
// A block starts with `d`, an f16.
constexpr int kBlockScaleBytes = 2;

WAVEATTN_FN constexpr bool is_quantised(DType dtype) {
  return dtype == DType::kF8E4M3 || dtype == DType::kQ8_0 || dtype == DType::kQ4_0;
}

// The bytes that stand for `kBlockValues` values of any type.
WAVEATTN_FN constexpr int block_bytes(DType dtype) {
  if (dtype == DType::kQ8_0) return kBlockScaleBytes + kBlockValues;
  if (dtype == DType::kQ4_0) return kBlockScaleBytes + kBlockValues / 2;
  return kBlockValues * size_of(dtype);
}

WAVEATTN_FN constexpr int row_bytes(DType dtype, int head_dim) {
  return static_cast<u32>(head_dim * block_bytes(dtype)) / kBlockValues;
}

// For `k_scale` and `v_scale`. Padding has none of its own.
WAVEATTN_FN float kv_scale(const Table& scales, const Sequences& all, int batch, int kv_head) {
  if (!scales.address || batch >= all.batch) return 1;
  return load_global<float>(entry_address(scales, kv_head, batch));
}

WAVEATTN_FN u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
WAVEATTN_FN float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

// K's scale, as two factors. The accuracy rule takes Q and K both exact or both rounded. So beside
// an f32 Q, which is rounded, the loader multiplies each code by the scale's significand and rounds
// that.
struct KeyScale {
  float in_loader;
  float on_products;

  WAVEATTN_FN static KeyScale of(const AttentionArgs& args, int batch, int kv_head) {
    const float scale = kv_scale(args.k_scale, args.sequences, batch, kv_head);
    if (args.dtype != DType::kF32 || !(float_abs(scale) < kInfinity)) return {1, scale};
    return {float_of((bits_of(scale) & 0x807fffff) | bits_of(1)),
            float_of(bits_of(scale) & bits_of(kInfinity))};
  }
};

// The power of two that brings a row of an f32 Q into the half type, and its reciprocal for the dot
// products. In f16 the row's largest magnitude lands just under 2^15, and in bf16 under 2.
struct QueryScale {
  float in_loader;
  float on_products;

  WAVEATTN_FN static QueryScale of(float largest, DType half_type) {
    const int exponent = static_cast<int>(bits_of(largest) >> 23) - 127;
    const int shift = clamped(exponent - by_half_type(half_type, 14, 0), -126, 126);
    return {float_of((127 - shift) << 23), float_of((127 + shift) << 23)};
  }
};

}  // namespace waveattn
