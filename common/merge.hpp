// Merges attention over separate keys: a call's own splits, or the caller's partial results.
#pragma once

#include "common/softmax.hpp"
#include "common/tensor.hpp"

namespace waveattn {

// The workspace of a call with several splits: a denominator for each split and row, then a
// normalised f32 output row for each.
struct SplitWorkspace {
  u64 denominators;
  u64 outputs;
  u64 row_bytes;

  WAVEATTN_FN explicit SplitWorkspace(const AttentionArgs& args)
      : SplitWorkspace(args, row_count(args) * args.grid.splits) {}

  WAVEATTN_FN SplitWorkspace(const AttentionArgs& args, u64 parts)
      : denominators(args.grid.workspace),
        row_bytes(divide_up(args.head_dim_v, kSplitRowMultiple) * kSplitRowMultiple * 4) {
    // An even count keeps the output rows aligned to 16 bytes.
    outputs = denominators + (parts + 1) / 2 * 2 * sizeof(Denominator);
  }

  WAVEATTN_FN static u64 row_count(const AttentionArgs& args) {
    return row_number(args, args.sequences.batch, 0, 0) +
           (args.sequences.cu_seqlens_q.address ? row_number(args, 0, args.sequences.len_q, 0) : 0);
  }

  // `token` counts along the token axis of q, so across sequences when it is packed.
  WAVEATTN_FN static u64 row_number(const AttentionArgs& args, int batch, int token, int head) {
    const i64 tokens_each = args.sequences.cu_seqlens_q.address ? 0 : args.sequences.len_q;
    return (byte_offset(batch, tokens_each) + token) * args.heads_q + head;
  }

  WAVEATTN_FN u64 denominator_address(u64 part) const {
    return denominators + part * sizeof(Denominator);
  }
  WAVEATTN_FN u64 output_address(u64 part) const { return outputs + part * row_bytes; }
};

// Names one row of an output.
struct RowIndex {
  int batch;
  int token;
  int head;

  WAVEATTN_FN RowIndex(u32 row, u32 tokens, u32 heads)
      : batch(static_cast<int>(row / heads / tokens)),
        token(static_cast<int>(row / heads % tokens)),
        head(static_cast<int>(row % heads)) {}

  WAVEATTN_FN RowIndex(const Sequence& sequence, int query, int head)
      : batch(sequence.batch), token(sequence.queries.first + query), head(head) {}

  WAVEATTN_FN u64 in(const Rows& rows, int element = 0) const {
    return row_address(rows, batch, token, head) + byte_offset(element, rows.element);
  }
};

// Writes elements `first`, `first + step`, ... of a merged row, and with element 0 its lse.
// One thread makes an element, adding the parts in order, so the bits never vary.
template <class DenominatorOf, class ValueOf>
WAVEATTN_FN void merge_row(const Partial& merged, RowIndex row, DType dtype, int parts, int width,
                           int first, int step, DenominatorOf denominator_of, ValueOf value_of) {
  // There are few rows and many parts, so the time is latency. Unrolled, the loads overlap.
  Denominator total = Denominator::empty();
  WAVEATTN_UNROLL_BY_8
  for (int part = 0; part < parts; ++part)
    total.max = float_max(total.max, denominator_of(part).max);

  for (int element = first; element < width; element += step) {
    float output = total.sum = 0;
    WAVEATTN_UNROLL_BY_8
    for (int part = 0; part < parts; ++part) {
      const Denominator own = denominator_of(part);
      const float value = value_of(part, element);
      const float weight = own.sum_under(total.max);
      total.sum += weight;
      // An empty part's output may hold anything.
      output += weight * (own.sum == 0 ? 0.f : value);
    }
    output *= total.normaliser_for(total);
    store_float(row.in(merged.out, element), output, dtype);
  }
  if (first == 0 && merged.lse.address) store_global(row.in(merged.lse), total.log());
}

WAVEATTN_FN void merge_partials_row(const MergeArgs& args, u32 row, int first, int step) {
  const RowIndex index(row, args.tokens, args.heads);
  const auto denominator_of = [&](int part) {
    return Denominator::of_logit(load_global<float>(index.in(args.parts[part].lse)));
  };
  const auto value_of = [&](int part, int element) {
    return load_float(index.in(args.parts[part].out, element), args.dtype);
  };
  merge_row(args.merged, index, args.dtype, args.part_count, args.head_dim, first, step,
            denominator_of, value_of);
}

}  // namespace waveattn
