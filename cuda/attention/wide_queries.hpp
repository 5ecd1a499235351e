// Fills a ring's slot with f32 queries, each row scaled into the half type and rounded.
#pragma once

#include "cuda/attention/shared.hpp"

namespace waveattn {

// One warp loads, with eight lanes to a row. It multiplies each row's factor by what undoes its
// scale.
WAVEATTN_FN void narrow_queries(QueryTile& to, float* factors, const Call& call, const Work& work,
                                int row_group) {
  constexpr int kRowLanes = 8;
  const AttentionArgs& args = call.args;
  const int first_column = 2 * (lane_index() % kRowLanes);
#pragma unroll 1
  for (int index = lane_index() / kRowLanes; index < kQueryRows;
       index += kWarpThreads / kRowLanes) {
    const Row row(call.tiling, work, row_group, index);
    const int token = work.sequence.queries.first + row.query;
    const u64 address = row_address(args.q, work.sequence.batch, token, row.head);
    const int width = row.exists ? args.head_dim : 0;
    const auto at = [&](int column) {
      return column < width ? load_global<float>(address + byte_offset(column, args.q.element)) : 0;
    };
    float largest = 0;
#pragma unroll 4
    for (int column = first_column; column < width; column += 2 * kRowLanes) {
      largest = float_max(largest, float_max(float_abs(at(column)), float_abs(at(column + 1))));
    }
    largest = max_over_row(float_max(largest, from_lane_xor(largest, 4)));
    const QueryScale scale = QueryScale::of(largest, kDtype);
    if (first_column == 0) factors[index] *= scale.on_products;
#pragma unroll 2
    for (int column = first_column; column < kHeadDim; column += 2 * kRowLanes) {
      reinterpret_cast<u32*>(&to.chunk(index, column / kChunkColumns))[column % kChunkColumns / 2] =
          pack_halves(at(column) * scale.in_loader, at(column + 1) * scale.in_loader, kDtype);
    }
  }
  // wgmma is not ordered after ordinary stores.
  fence_async_proxy();
}

}  // namespace waveattn
