// Reads and writes of one lane's octet of a row in global memory, at any stride.
#pragma once

#include "common/merge.hpp"
#include "common/scores.hpp"
#include "rdna/wmma.hpp"
#include "rdna/work.hpp"

namespace waveattn {

// Elements `8 octet..` of the row at `address`, with zeros from element `width` on.
WAVEATTN_FN Octet load_octet(u64 address, i64 stride, int octet, int width, bool wide) {
  Octet loaded = 0;
  const int count = width - 8 * octet;
  if (wide) {
    if (count > 0) loaded = load_global<Octet>(address + octet * kOctetBytes);
    return loaded;
  }
  // A pair at a time, last first, shifted in: unrolled, this path would set the register count.
#pragma clang loop unroll(disable)
  for (int pair = 3; pair >= 0; --pair) {
    u32 word = 0;
    if (2 * pair < count) {
      const u64 first = address + byte_offset(8 * octet + 2 * pair, stride);
      const bool whole = 2 * pair + 1 < count;
      const u32 second = load_global<u16>(whole ? first + stride : first);
      word = load_global<u16>(first) | (whole ? second << 16 : 0);
    }
    loaded = Octet{word, loaded[0], loaded[1], loaded[2]};
  }
  return loaded;
}

template <bool kGeneral>
class QueryRow {
 public:
  WAVEATTN_FN QueryRow(const Work& work, Row row)
      : args_(work.args), address_(pinned(work.address_in(work.args.q, row))) {}

  // This lane's octet of the fragment at depth `step`.
  WAVEATTN_FN Octet load(int step) const {
    return load_octet(address_, args_.q.element, 2 * step + lane_half(), args_.head_dim,
                      !kGeneral || args_.grid.wide_q);
  }

 private:
  const AttentionArgs& args_;
  u64 address_;
};

template <int kDtype>
WAVEATTN_FN void store_octet(u64 address, i64 stride, int octet, int width, bool wide,
                             Accumulator values) {
  Vector<u16, 8> narrowed;
  WAVEATTN_UNROLL
  for (int i = 0; i < 8; ++i) narrowed[i] = narrow_to_half(values[i], kDtype);
  Octet words = bit_cast<Octet>(narrowed);
  const int count = width - 8 * octet;
  if (wide) {
    if (count > 0) store_global(address + octet * kOctetBytes, words);
    return;
  }
#pragma clang loop unroll(disable)
  for (int pair = 0; pair < 4; ++pair) {
    const u64 first = address + byte_offset(8 * octet + 2 * pair, stride);
    if (2 * pair < count) store_global<u16>(first, words[0]);
    if (2 * pair + 1 < count) store_global<u16>(first + stride, words[0] >> 16);
    words = words.yzwx;
  }
}

// Normalises a row's sums, which begin at output fragment `first_column`, and writes them with the
// lse, or with several splits to the workspace. `scale` turns `sums` into `keys`' units.
template <int kDtype, bool kGeneral, int kColumns>
WAVEATTN_FN void store_row(const Work& work, Row row, Denominator keys, float scale,
                           int first_column, const Accumulator (&sums)[kColumns]) {
  if (!row.exists) return;
  const AttentionArgs& args = work.args;
  if (kGeneral) keys.top -= shared_alibi_bias(args, row.head);
  Denominator total = keys;
  if (args.sinks.address && work.place.split == 0) {
    const float sink = load_float(entry_address(args.sinks, row.head), args.sinks_dtype);
    total = keys.plus(Denominator::of_logit(sink));
  }
  const float normaliser = total.normaliser_for(keys) * scale;
  const int first_octet = 2 * first_column + pinned(thread_id()) / kMma % 2;

  if (args.grid.splits == 1) {
    if (first_octet == 0 && args.lse.address) {
      store_global(work.address_in(args.lse, row), total.log());
    }
    const u64 address = pinned(work.address_in(args.out, row));
    WAVEATTN_UNROLL
    for (int i = 0; i < kColumns; ++i) {
      store_octet<kDtype>(address, args.out.element, first_octet + 2 * i, args.head_dim_v,
                          !kGeneral || args.grid.wide_out, sums[i] * normaliser);
    }
    return;
  }

  const SplitWorkspace workspace(args);
  const u64 number =
      SplitWorkspace::row_number(args, work.sequence.batch, work.token_of(row), row.head);
  if (first_octet == 0) {
    store_global(workspace.denominator_address(number, work.place.split),
                 Vector<float, 2>{total.top, total.weight});
  }
  const u64 address = workspace.output_address(number, work.place.split);
  WAVEATTN_UNROLL
  for (int i = 0; i < kColumns; ++i) {
    const int octet = first_octet + 2 * i;
    if (8 * octet >= args.head_dim_v) continue;
    const Accumulator values = sums[i] * normaliser;
    store_global<Vector<float, 4>>(address + octet * sizeof(values), values.lo);
    store_global<Vector<float, 4>>(address + octet * sizeof(values) + sizeof(values.lo), values.hi);
  }
}

}  // namespace waveattn
