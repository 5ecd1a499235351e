// A tile of one sequence's rows, as a prelude sees it. A row is one query of one query head, and
// the heads that share a K/V head take turns along the rows.
#pragma once

#include "common/band.hpp"

namespace waveattn {

// The rows of a tile of queries, which is counted across the batch if that is packed.
WAVEATTN_FN SequenceTile find_rows(const Sequences& all, int batch, int query_tile, int group,
                                   int tile_rows) {
  if (all.cu_seqlens_q.address) return find_packed_tile(all, query_tile, group, tile_rows);
  return {batch, {0, all.len_q}, query_tile};
}

struct Unit {
  // Query heads per K/V head.
  int group;
  int query_tile;
  SequenceTile place;
  Sequence sequence;
  Range rows;

  WAVEATTN_FN Unit(const AttentionArgs& args, u32 number)
      : group(static_cast<u32>(args.heads_q) / args.heads_kv),
        query_tile(number % args.grid.query_tiles),
        place(find_rows(args.sequences, number / args.grid.query_tiles, query_tile, group,
                        args.prelude.tile_rows)),
        sequence(args, place.batch, place.queries),
        rows{place.tile * args.prelude.tile_rows,
             lesser((place.tile + 1) * args.prelude.tile_rows, sequence.queries.count * group)} {}

  // The queries of those of `some` rows that are the unit's.
  WAVEATTN_FN Range queries_of(Range some) const {
    some = some.within(rows);
    if (some.is_empty()) return {0, 0};
    return {some.begin / group, (some.end - 1) / group + 1};
  }

  WAVEATTN_FN Range keys_of(const AttentionArgs& args, Range queries) const {
    if (queries.is_empty()) return {0, 0};
    return Visibility(args, sequence, true).seen_by_any(queries.begin, queries.end - 1);
  }

  WAVEATTN_FN Range key_tiles(const AttentionArgs& args) const {
    return tiles_holding(keys_of(args, queries_of(rows)), args.prelude.tile_keys);
  }
};

}  // namespace waveattn
