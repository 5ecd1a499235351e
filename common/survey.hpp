// Lists the key tiles that the masks leave a job, so that it never loads the others. The
// architecture's intrinsics and barriers are included first.
#pragma once

#include "common/scores.hpp"
#include "common/tile_list.hpp"
#include "common/unit.hpp"
#include "common/verdict.hpp"

namespace waveattn {

// Whether the entry of a unit's first row and one key shows that its tile is an edge.
WAVEATTN_FN bool has_bias(const AttentionArgs& args, const Unit& unit, int head, int key) {
  const u64 row = row_address(args.mask, unit.sequence.batch, unit.rows.begin / unit.group, head);
  const float entry = load_float(row + byte_offset(key, args.mask.element), args.mask_dtype);
  return entry != 0 && entry != -kInfinity;
}

// A workgroup makes one list. A lane judges a cell: one run of rows by `kCellKeys` keys. A wave's
// cells are a strip of whole tiles, and a round has a strip for each eight waves.
WAVEATTN_FN void survey(const AttentionArgs& args, u32 number) {
  constexpr int kRuns = Visit::kMostRuns, kLanes = 32;
  static_assert(kSurveyStripThreads == kRuns * kLanes);
  WAVEATTN_SHARED static u32 kept[kMostSurveyStrips][kRuns], masked[kMostSurveyStrips][kRuns];
  const int split = number % args.grid.splits, kv_head = number / args.grid.splits % args.heads_kv;
  const Unit unit(args, number / args.grid.splits / args.heads_kv);
  if (unit.rows.is_empty()) return;
  const Range tiles = split_of(unit.key_tiles(args), split, args.grid.splits);
  const TileList list(args.tile_lists, unit.sequence.batch, unit.query_tile, kv_head, split,
                      tiles.begin);

  const int lane = thread_id() % kLanes, wave = thread_id() / kLanes;
  const int run = wave % kRuns, strip = wave / kRuns;
  const int run_rows = greater(divide_up(args.prelude.tile_rows, kRuns), Visit::kRunRows);
  const int first_row = unit.rows.begin + run * run_rows;
  const Range queries = unit.queries_of({first_row, first_row + run_rows});
  const Range heads = {kv_head * unit.group, (kv_head + 1) * unit.group};
  const int tile_keys = args.prelude.tile_keys, tile_cells = tile_keys / kCellKeys;
  const Range band = unit.keys_of(args, queries).within({0, tiles.end * tile_keys});
  const int strip_tiles = kLanes / tile_cells, strips = args.prelude.strips;

  int count = 0;
  for (int round = tiles.begin; round < tiles.end;) {
    // A bias is as large as the scores, but shows in any entry. Every wave tries one for each tile.
    if (adds_mask(args) && !has_patterns(args)) {
      const int own = round + lane;
      const u32 biased =
          lanes_where(own < tiles.end && has_bias(args, unit, heads.begin, own * tile_keys));
      const int edges = count_bits(biased & ~(biased + 1));
      if (wave == 0 && lane < edges)
        list.set(count + lane, {own, Visit::kAllRuns, Visit::kAllRuns});
      count += edges, round += edges;
      if (edges > 0) continue;
    }
    const int key = (round + strip * strip_tiles) * tile_keys + lane * kCellKeys;
    const Range cell = {key, lesser(key + kCellKeys, unit.sequence.keys.count)};
    Verdict verdict = {false, false};
    if (!cell.within(band).is_empty()) {
      verdict = judge_cell(args, unit.sequence, queries, heads, cell);
    }
    const u32 keeping = lanes_where(verdict.keeps_any), changing = lanes_where(verdict.changes_any);
    if (lane == 0) kept[strip][run] = keeping, masked[strip][run] = changing;
    lds_barrier();  // Every verdict must be stored before any is read.
    if (wave == 0) {
      Visit tile = {round + lane, 0, 0};
      const u32 cells = ((1u << tile_cells) - 1) << (lane % strip_tiles * tile_cells);
      for (int each = 0; each < kRuns && lane < strips * strip_tiles; ++each) {
        tile.kept |= (kept[lane / strip_tiles][each] & cells ? 1u : 0) << each;
        tile.masked |= (masked[lane / strip_tiles][each] & cells ? 1u : 0) << each;
      }
      const u32 visited = lanes_where(tile.kept != 0);
      if (tile.kept) list.set(count + count_bits(visited & ((1u << lane) - 1)), tile);
      count += count_bits(visited);
    }
    lds_barrier();  // They must have been read before the next round replaces them.
    round += strips * strip_tiles;
  }
  if (thread_id() == 0) list.close(count);
}

}  // namespace waveattn
