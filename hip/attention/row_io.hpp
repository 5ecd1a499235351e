// Reads and writes of one lane's octet of a row in global memory, at any stride.
#pragma once

#include "common/merge.hpp"
#include "common/quantised.hpp"
#include "common/scores.hpp"
#include "hip/arch/wmma.hpp"
#include "hip/attention/work.hpp"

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

// The same for a row of f32.
WAVEATTN_FN Accumulator load_floats(u64 address, i64 stride, int octet, int width, bool wide) {
  Accumulator loaded = 0;
  if (wide) {
    if (8 * octet < width) loaded = load_unaligned<Accumulator>(address + octet * sizeof(loaded));
    return loaded;
  }
#pragma clang loop unroll(disable)
  for (int i = 7; i >= 0; --i) {
    const int element = 8 * octet + i;
    loaded = loaded.s00123456;
    loaded[0] = element < width ? load_global<float>(address + byte_offset(element, stride)) : 0;
  }
  return loaded;
}

template <DType kDtype>
WAVEATTN_FN Octet narrow(Accumulator values) {
  Vector<u16, 8> narrowed;
  WAVEATTN_UNROLL
  for (int i = 0; i < 8; ++i) narrowed[i] = narrow_to_half(values[i], kDtype);
  return bit_cast<Octet>(narrowed);
}

template <Flavour kFlavour>
class QueryRow {
 public:
  WAVEATTN_FN QueryRow(const Work& work, Row row)
      : args_(work.args), address_(pinned(work.address_in(work.args.q, row))) {
    if (!has_floats()) return;
    float largest = 0;
#pragma clang loop unroll(disable)
    for (int step = 0; kMma * step < args_.head_dim; ++step) {
      const Accumulator values = floats(step);
      WAVEATTN_UNROLL
      for (int i = 0; i < 8; ++i) largest = float_max(largest, float_abs(values[i]));
    }
    largest = float_max(largest, from_other_half(largest));
    // A row of zeros would get an extreme power, and so cost its wave the steady path.
    if (largest != 0) scale_ = QueryScale::of(largest, kFlavour.dtype);
  }

  // What the dot products of the loaded row must be multiplied by.
  WAVEATTN_FN float factor() const { return scale_.on_products; }

  // This lane's octets of the fragments from depth `first_step` on.
  template <int kSteps>
  WAVEATTN_FN void load(Octet (&octets)[kSteps], int first_step) const {
    if (!has_floats()) {
      WAVEATTN_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        octets[step] = load_octet(address_, args_.q.element, 2 * (first_step + step) + lane_half(),
                                  args_.head_dim, !kFlavour.general || args_.grid.wide_q);
      }
      return;
    }
    // They are shifted in, which keeps the code short.
    WAVEATTN_UNROLL
    for (Octet& octet : octets) octet = 0;
#pragma clang loop unroll(disable)
    for (int step = first_step; step < first_step + kSteps; ++step) {
      WAVEATTN_UNROLL
      for (int i = 0; i + 1 < kSteps; ++i) octets[i] = octets[i + 1];
      octets[kSteps - 1] = narrow<kFlavour.dtype>(floats(step) * scale_.in_loader);
    }
  }

 private:
  WAVEATTN_FN bool has_floats() const { return kFlavour.mixed && args_.dtype == DType::kF32; }

  WAVEATTN_FN Accumulator floats(int step) const {
    return load_floats(address_, args_.q.element, 2 * step + lane_half(), args_.head_dim,
                       args_.grid.wide_q);
  }

  const AttentionArgs& args_;
  u64 address_;
  QueryScale scale_ = {1, 1};
};

// Where a lane's results go: an octet of each output fragment from `first_column` on, in a row of
// `out`, or with several splits in an f32 row of the workspace. No other lane touches them.
template <Flavour kFlavour>
class ResultRow {
  static constexpr bool kGeneral = kFlavour.general;

 public:
  WAVEATTN_FN ResultRow(const AttentionArgs& args, const Work& work, Row row, int first_column) {
    const bool is_split = has_splits(args, work);
    const int first_element = kMma * first_column + pinned(thread_id()) / kMma % 2 * 8;
    const u64 start = is_split ? workspace(args).output_address(part_of(args, work, row))
                               : work.address_in(args.out, row);
    stride_ = is_split ? sizeof(float) : args.out.element;
    wide_ = !kGeneral || is_split || args.grid.wide_out;
    address_ = pinned(start + byte_offset(first_element, stride_));
    width_ = pinned(row.exists ? args.head_dim_v - first_element : 0);
  }

  WAVEATTN_FN static bool has_splits(const AttentionArgs& args, const Work& work) {
    return (kGeneral ? work.place.splits : args.grid.splits) > 1;
  }

  WAVEATTN_FN static u64 denominator_address(const AttentionArgs& args, const Work& work, Row row) {
    return workspace(args).denominator_address(part_of(args, work, row));
  }

  // A hidden row loads as zeros.
  WAVEATTN_FN void hide_unless(bool shown) { width_ = shown ? width_ : 0; }

  WAVEATTN_FN Octet load(int column) const {
    return load_octet(address_of(column), stride_, 0, width_ - kMma * column, wide_);
  }

  WAVEATTN_FN void store(int column, Octet words) const {
    const int count = width_ - kMma * column;
    u64 address = address_of(column);
    if (wide_) {
      if (count > 0) store_global(address, words);
      return;
    }
#pragma clang loop unroll(disable)
    for (int pair = 0; pair < 4; ++pair, address += 2 * stride_) {
      if (2 * pair < count) store_global<u16>(address, words[0]);
      if (2 * pair + 1 < count) store_global<u16>(address + stride_, words[0] >> 16);
      words = words.yzwx;
    }
  }

  // The workspace is wide, since its rows are padded to whole octets.
  WAVEATTN_FN void store_floats(int column, Accumulator values) const {
    if (kFlavour.mixed && !wide_) {
#pragma clang loop unroll(disable)
      for (int i = kMma * column; i < kMma * column + 8; ++i, values = values.s12345670) {
        if (i < width_) store_global<float>(address_ + byte_offset(i, stride_), values[0]);
      }
      return;
    }
    if (width_ <= kMma * column) return;
    const u64 address = address_ + kMma * column * sizeof(float);
    store_global<Vector<float, 4>>(address, values.lo);
    store_global<Vector<float, 4>>(address + sizeof(values.lo), values.hi);
  }

 private:
  WAVEATTN_FN static SplitWorkspace workspace(const AttentionArgs& args) {
    return kGeneral && args.deal.table ? dealt_workspace(args) : SplitWorkspace(args);
  }

  WAVEATTN_FN static u64 part_of(const AttentionArgs& args, const Work& work, Row row) {
    if (kGeneral && args.deal.table) {
      const int in_sequence = (row.query - work.place.kv_head) * work.group + row.head;
      return dealt_part(args, read_job(args.deal, dealt_job_number(args)),
                        in_sequence - work.first_row, work.place.kv_head);
    }
    const int token = work.token_of(row);
    return SplitWorkspace::row_number(args, work.sequence.batch, token, row.head) *
               args.grid.splits +
           work.place.split;
  }

  WAVEATTN_FN u64 address_of(int column) const {
    return address_ + byte_offset(kMma * column, stride_);
  }

  u64 address_;
  i64 stride_;
  int width_;
  bool wide_;
};

}  // namespace waveattn
