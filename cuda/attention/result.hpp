// Writes a finished job's rows: the output itself, or one split's part of it.
#pragma once

#include "common/deal.hpp"
#include "common/scores.hpp"
#include "cuda/attention/softmax.hpp"

namespace waveattn {

// `width` is 0 for a row that does not exist, as the whole warp must come here.
template <class Sums>
WAVEATTN_FN void store_aligned_row(Sums& output, int half, u64 address, int width) {
  // Neighbouring lanes trade pairs, so that each stores 4 columns and a quad a whole sector.
  const bool odd = lane_index() % 2;
  const int column = odd * 8 + lane_index() / 2 % 2 * 4;
  const u64 own = pinned(address + column * sizeof(u16));
  const auto pair = [&](int i) {
    return pack_halves(output.at(half, i), output.at(half, i + 1), kDtype);
  };
#pragma unroll
  for (int i = 0; i < lesser(Sums::kPerRow, kRowValues); i += 4) {
    const u32 left = pair(i), right = pair(i + 2);
    const u32 received = from_lane_xor(odd ? left : right, 1);
    const uint2 four = {odd ? received : left, odd ? right : received};
    const int step = Output::column_step(i);
    if (step < width - column) store_global(own + step * sizeof(u16), four);
  }
}

template <DType kType, class Sums>
WAVEATTN_FN void store_strided_row(Sums& output, int half, u64 address, i64 stride, int width) {
  // Pinned, or the columns of both rows would be worked out at once, and spill.
  u64 own = pinned(address + byte_offset(Output::first_column(), stride));
  const int left = pinned(u32(width - Output::first_column()));
#pragma unroll
  for (int i = 0; i < lesser(Sums::kPerRow, kRowValues); ++i) {
    const int step = Output::column_step(i);
    if (step < left) store_float(own, output.at(half, i), kType);
    own = pinned(own + (Output::column_step(i + 1) - step) * stride);
  }
}

// Also writes the row's padding in the workspace, which the merge reads and drops.
template <class Sums>
WAVEATTN_FN void store_split_row(Sums& output, int half, u64 address, int width) {
  static_assert(kSplitRowMultiple == Output::column_step(2));
  // Pinned, or each store would add up an address of its own.
  const u64 own = pinned(address + Output::first_column() * sizeof(float));
#pragma unroll
  for (int i = 0; i < lesser(Sums::kPerRow, kRowValues); i += 2) {
    const float2 pair = {output.at(half, i), output.at(half, i + 1)};
    const int step = Output::column_step(i);
    if (step < width) store_global(own + step * sizeof(float), pair);
  }
}

// Calls `visit` for the upper row and then the lower. Without a branch in it, the two interleave.
template <class Visit>
WAVEATTN_FN void for_both_rows(Visit visit) {
  visit(0);
  visit(1);
}

// `output` begins at `column`.
template <class Sums>
WAVEATTN_FN void write_result(Sums& output, Denominator (&totals)[2], const Call& call,
                              const Work& work, int consumer, int column) {
  const AttentionArgs& args = call.args;
  const RowPair rows(call, work, consumer);
  const int batch = work.sequence.batch, first_token = work.sequence.queries.first;
  const int split = work.job.split;
  const auto width = [&](int half) { return rows[half].exists ? args.head_dim_v - column : 0; };
  const auto leads = [&](int half) {
    return rows[half].exists && column + Output::first_column() == 0;
  };
  const auto address = [&](const Rows& tensor, int half) {
    return row_address(tensor, batch, first_token + rows[half].query, rows[half].head);
  };

  float factors[2];
  for_both_rows([&](int half) {
    if (kGeneral) totals[half].max -= shared_alibi_bias(args, work.sequence, rows[half].head);
    const float inverse = fast_reciprocal(totals[half].sum) * Softmax::kOutputUnit;
    factors[half] = totals[half].sum == 0 ? 0 : inverse;
  });
  if (args.sinks.address && split == 0 && !work.sequence.is_padding(args.sequences)) {
    for_both_rows([&](int half) {
      const Denominator own = totals[half];
      totals[half] = own.plus(sink_of(args, rows[half].head));
      factors[half] = totals[half].normaliser_for(own) * Softmax::kOutputUnit;
    });
  }
  if constexpr (kMixed) {
    const float scale = kv_scale(args.v_scale, args.sequences, batch, work.kv_head);
    // A row that saw nothing is 0 whatever the scale is.
    for_both_rows([&](int half) { factors[half] *= factors[half] == 0 ? 0 : scale; });
  }
  output.for_each([&](float& value, int half, int) { value *= factors[half]; });

  if (work.job.splits > 1) {
    const SplitWorkspace workspace = args.deal.table ? dealt_workspace(args) : SplitWorkspace(args);
    const auto part_of = [&](const Row& row) -> u64 {
      if (!args.deal.table) {
        const u64 number = workspace.row_number(args, batch, first_token + row.query, row.head);
        return number * args.grid.splits + split;
      }
      const int query = row.query - work.first_query + BlockPlace(call).token_offset;
      const int group = call.tiling.heads_per_kv_head.value;
      return dealt_part(args, work.job, (query - work.kv_head) * group + row.head, work.kv_head);
    };
    for_both_rows([&](int half) {
      const u64 part = part_of(rows[half]);
      const u64 own = workspace.output_address(part) + column * sizeof(float);
      const float2 denominator = {totals[half].max, totals[half].sum};
      if (leads(half)) store_global(workspace.denominator_address(part), denominator);
      store_split_row(output, half, own, width(half));
    });
    return;
  }
  if (!kGeneral || args.grid.wide_out) {
    for_both_rows([&](int half) {
      store_aligned_row(output, half, address(args.out, half) + column * sizeof(u16), width(half));
    });
  } else {
    const bool has_floats = kMixed && args.dtype == DType::kF32;
    for_both_rows([&](int half) {
      const u64 row = address(args.out, half) + byte_offset(column, args.out.element);
      has_floats ? store_strided_row<DType::kF32>(output, half, row, args.out.element, width(half))
                 : store_strided_row<kDtype>(output, half, row, args.out.element, width(half));
    });
  }
  if (args.lse.address) {
    for_both_rows([&](int half) {
      if (leads(half)) store_global(address(args.lse, half), totals[half].log());
    });
  }
}

}  // namespace waveattn
