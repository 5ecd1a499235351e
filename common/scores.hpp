// What happens to a dot product before softmax.
#pragma once

#include "common/sequence.hpp"

namespace waveattn {

WAVEATTN_FN bool adds_mask(const AttentionArgs& args) {
  return args.mask.address && args.mask_dtype != DType::kBool;
}

// Softmax can fold a scale into its exponent if that is positive and of ordinary size.
WAVEATTN_FN bool is_foldable(float scale) {
  return scale >= kLeastFoldedScale && scale <= 1 / kLeastFoldedScale;
}

// Whether scores must be formed one by one. Otherwise softmax takes the raw dot products.
WAVEATTN_FN bool modifies_scores(const AttentionArgs& args) {
  return !is_foldable(args.scale) || args.softcap != 0 || args.alibi_slopes.address ||
         adds_mask(args);
}

// The call has slopes. Padding has none of its own.
WAVEATTN_FN float alibi_slope(const AttentionArgs& args, const Sequence& sequence, int head) {
  if (sequence.is_padding(args.sequences)) return 0;
  return load_float(entry_address(args.alibi_slopes, head, sequence.batch), args.alibi_dtype);
}

// The part of ALiBi's bias that all of a head's keys share. It is taken off a row's maximum at
// the end, since beside it f32 might not tell the scores apart.
WAVEATTN_FN float shared_alibi_bias(const AttentionArgs& args, const Sequence& sequence, int head) {
  if (args.band.excess == 0) return 0;
  return args.band.excess * alibi_slope(args, sequence, head);
}

WAVEATTN_FN float soft_cap_by_series(float score, float inverse_cap) {
  const float x2 = (score * inverse_cap) * (score * inverse_cap);
  return score * (1 + x2 * (kTanhTerm1 + x2 * (kTanhTerm2 + x2 * kTanhTerm3)));
}

// `cap * tanh(score / cap)`, to a few ulps of the result however large the cap is.
WAVEATTN_FN float soft_cap(float score, float cap, float inverse_cap) {
  const float x = float_abs(score * inverse_cap);
  const float near_zero = soft_cap_by_series(score, inverse_cap);
  const float decay = fast_exp2(x * (-2 * kLog2E));
  const float magnitude = cap * ((1 - decay) * fast_reciprocal(1 + decay));
  const float far_out = score < 0 ? -magnitude : magnitude;
  return x < kSoftCapSeriesLimit ? near_zero : far_out;
}

}  // namespace waveattn
