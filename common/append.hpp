// Rotates new tokens, quantises them and writes them to a cache. A wave takes one head of one
// token, with a lane for each value of a block. The bytes are those of `src/backend/cpu/append.rs`,
// so every product is rounded by itself. The architecture's intrinsics and barriers are included
// first.
#pragma once

#include "common/quantised.hpp"

namespace waveattn {

constexpr int kAppendWaves = kUtilityThreads / kBlockValues;

// Cuts toward zero and saturates, and makes 0 of a NaN.
WAVEATTN_FN int whole_part(float x, float least, float most) {
  return x == x ? static_cast<int>(clamped(x, least, most)) : 0;
}

WAVEATTN_FN u8 fp8_code(float value) {
  if (value != value) return 0x7f;
  const float size = lesser(float_abs(value), 448.f);
  // Each power of two has 8 steps, and the subnormals have those of the least.
  const int exponent = greater(static_cast<int>(bits_of(size) >> 23) - 127, -6);
  const u32 steps = bits_of(size * float_of((130 - exponent) << 23) + 0x1p23f) & 0xff;
  return (8 * (exponent + 6) + steps) | (bits_of(value) >> 31 << 7);
}

// A whole wave stores one block, whose bytes are `step` apart.
WAVEATTN_FN void store_block(u64 block, i64 step, DType dtype, float value, int lane) {
  // Magnitudes sort as their bits do, with a NaN the greatest.
  const u32 own = bits_of(float_abs(value));
  u32 most = own;
  for (int mask = 1; mask < kBlockValues; mask *= 2)
    most = greater(most, from_lane_xor(most, mask));
  const u32 tops = lanes_where(own == most), first_top = tops & (0 - tops);
  const bool is_negative = lanes_where(value < 0) & first_top;
  const float top = float_of(most);
  const float d = dtype == DType::kQ8_0 ? top / 127 : (is_negative ? top : -top) / 8;
  const float scaled = rounded_product(value, d == 0 ? 0 : 1 / d);

  const u64 code_address = block + byte_offset(kBlockScaleBytes + lane, step);
  if (dtype == DType::kQ8_0) {
    // Ties go away from zero.
    const int halves = whole_part(2 * scaled, -256, 254);
    store_global<u8>(code_address, (halves + (halves < 0 ? -1 : 1)) / 2);
  } else {
    const u32 low = whole_part(scaled + 8.5f, 0, 15), high = from_lane_xor(low, kBlockValues / 2);
    if (lane < kBlockValues / 2) store_global<u8>(code_address, low | high << 4);
  }
  const u32 scale = d == d ? narrow_to_f16(d) : 0x7e00;
  if (lane < kBlockScaleBytes) store_global<u8>(block + byte_offset(lane, step), scale >> 8 * lane);
}

// One value of a row, turned as far as `position`.
WAVEATTN_FN float rotated(const Rotary& rotary, const AppendPart& part, u64 row, int element,
                          int position) {
  const auto value = [&](int at) {
    return load_float(row + byte_offset(at, part.from.element), part.from_dtype);
  };
  if (element >= 2 * part.pairs) return value(element);
  const bool is_second = rotary.is_interleaved ? element & 1 : element >= part.pairs;
  const int gap = rotary.is_interleaved ? 1 : part.pairs, first = element - (is_second ? gap : 0);
  const int pair = rotary.is_interleaved ? first >> 1 : first;
  const float cos = load_float(entry_address(rotary.cos, position, pair), rotary.dtype);
  const float sin = load_float(entry_address(rotary.sin, position, pair), rotary.dtype);
  return rounded_product(value(element), cos) +
         rounded_product(value(is_second ? first : first + gap), is_second ? sin : -sin);
}

WAVEATTN_FN void write_row(const Rotary& rotary, const AppendPart& part, u64 from, u64 to,
                           int position, float scale) {
  const int lane = thread_id() % kBlockValues;
  const DType dtype = part.to_dtype;
  WAVEATTN_NO_UNROLL
  for (int element = lane; element < part.width; element += kBlockValues) {
    const u64 target = to + byte_offset(element, part.to.element);
    if (is_quantised(part.from_dtype)) {
      store_global(target, load_global<u8>(from + byte_offset(element, part.from.element)));
      continue;
    }
    const float value = rotated(rotary, part, from, element, position);
    if (dtype == DType::kF8E4M3) {
      store_global(target, fp8_code(value / scale));
    } else if (is_quantised(dtype)) {
      const int first_byte = element / kBlockValues * block_bytes(dtype);
      store_block(to + byte_offset(first_byte, part.to.element), part.to.element, dtype, value,
                  lane);
    } else {
      store_float(target, value, dtype);
    }
  }
}

// A sequence's rows of the new tensors, and how many of them are tokens to add after its old ones.
struct Growth {
  int batch;
  Span rows;
  int count;
  int old;

  WAVEATTN_FN Growth(const AppendArgs& args, int batch, int old)
      : batch(batch),
        rows(token_span(args.sequences.cu_seqlens_q, batch, args.sequences.len_q)),
        count(entry_or_most(args.counts, batch, lesser(rows.count, args.parts[0].tokens))),
        old(old) {}
};

// A wild length counts as full, and so overwrites nothing.
WAVEATTN_FN int old_length(const Sequences& all, int batch) {
  if (!all.kv_lens.address) return 0;
  return lesser<u32>(load_global<int>(entry_address(all.kv_lens, batch)), all.len_k);
}

// One thread writes the sequence's new length, and returns the old.
WAVEATTN_FN int write_length(const AppendArgs& args, int batch) {
  const Growth growth(args, batch, old_length(args.sequences, batch));
  store_global(entry_address(args.new_lens, batch),
               lesser(growth.old + growth.count, args.sequences.len_k));
  return growth.old;
}

// A token's rows are the heads of K, of V and of Q.
WAVEATTN_FN int rows_per_token(const AppendArgs& args) {
  return 2 * args.parts[0].heads + args.parts[2].heads;
}

// A whole wave writes one row of the sequence's token `index`, if it has that token.
WAVEATTN_FN void append_row(const AppendArgs& args, const Growth& growth, int index, int row) {
  const Sequences& all = args.sequences;
  const int kv_heads = args.parts[0].heads, which = (row >= kv_heads) + (row >= 2 * kv_heads);
  const AppendPart& part = args.parts[which];
  const bool is_query = which == 2;
  if (index < 0 || index >= (is_query ? lesser(growth.rows.count, part.tokens) : growth.count))
    return;
  const int batch = growth.batch, token = growth.rows.first + index, head = row - which * kv_heads;
  const auto entry_or = [&](const Table& table, int otherwise) {
    return table.address ? load_global<int>(entry_address(table, batch, token)) : otherwise;
  };
  const u32 position = entry_or(part.positions, growth.old + index);
  const u32 last_position = args.rotary.positions - 1;

  int page = batch, place = token;
  if (!is_query) {
    const int slot = entry_or(args.slots, growth.old + index);
    if (slot < 0) return;
    const int run = static_cast<u32>(slot) / all.page_size;
    const bool has_room = args.slots.address || slot < all.len_k;
    if (args.slots.address) page = run;
    if (all.block_table.address && has_room) page = read_page(all, batch, run);
    place = slot - run * all.page_size;
    if (!has_room || page < 0 || page >= all.pages || position > last_position) {
      if (args.overflow.address && row == 0 && thread_id() % kBlockValues == 0)
        add_to_global(entry_address(args.overflow, batch), 1);
      return;
    }
  }
  write_row(args.rotary, part, row_address(part.from, batch, token, head),
            row_address(part.to, page, place, head), lesser(position, last_position),
            kv_scale(part.scale, all, batch, head));
}

// The waves of the grid share out all the rows. No length that one reads is written meanwhile.
WAVEATTN_FN void append_rows(const AppendArgs& args, u32 rows, u32 workgroups) {
  const Sequences& all = args.sequences;
  const u32 thread = workgroup_id() * kUtilityThreads + thread_id();
  for (u64 batch = thread; args.new_lens.address && batch < static_cast<u32>(all.batch);
       batch += workgroups * kUtilityThreads) {
    write_length(args, batch);
  }
  const u32 per_token = rows_per_token(args);
  for (u32 row = thread / kBlockValues; row < rows; row += workgroups * kAppendWaves) {
    const auto [batch, token] = Token(all, row / per_token);
    const Growth growth(args, batch, old_length(all, batch));
    append_row(args, growth, token - growth.rows.first, row % per_token);
  }
}

// Lengths that advance in place. One thread alone touches each, so a sequence has one workgroup.
WAVEATTN_FN void append_sequence(const AppendArgs& args, int batch) {
  WAVEATTN_SHARED static int old;
  if (thread_id() == 0) old = write_length(args, batch);
  lds_barrier();  // The old length must be stored before it is read.
  const Growth growth(args, batch, old);
  lds_barrier();  // It must have been read before the next sequence's replaces it.
  const u32 per_token = rows_per_token(args), rows = growth.rows.count * per_token;
  for (u32 row = thread_id() / kBlockValues; row < rows; row += kAppendWaves) {
    append_row(args, growth, row / per_token, row % per_token);
  }
}

}  // namespace waveattn
