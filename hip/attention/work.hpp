// What a workgroup has to do.
//
// A row is one query of one query head. The heads that share a K/V head take turns along the rows,
// so they share its tiles too, and a few queries of many heads still fill a matrix instruction.
#pragma once

#include "common/deal.hpp"
#include "common/masks.hpp"
#include "common/tile_list.hpp"
#include "hip/arch/intrinsics.hpp"

namespace waveattn {

// What a kernel is compiled for.
struct Flavour {
  // The type that it multiplies in.
  DType dtype;
  // It takes any strides, pages and modified scores.
  bool general;
  // It is general, and learns the types of Q, K, V and the output at run time.
  bool mixed;
};

struct Placement {
  SequenceTile rows;
  // As `rows.tile`, but counted across a packed batch.
  int query_tile;
  int kv_head;
  int split;
  int splits;
};

WAVEATTN_FN u32 workgroup_number(const AttentionArgs& args) {
  return args.grid.first_workgroup + workgroup_id();
}

// The heads of a job go together, since they are neighbours in memory.
WAVEATTN_FN int dealt_job_number(const AttentionArgs& args) {
  return uniform(workgroup_number(args) / args.heads_kv);
}

WAVEATTN_FN Placement place_dealt(const AttentionArgs& args, int group, int tile_rows) {
  const u32 number = workgroup_number(args);
  // A spare workgroup reads the first job, since nothing was written for it.
  const bool is_spare = dealt_job_number(args) >= count_jobs(args.deal);
  const Job job = read_job(args.deal, is_spare ? 0 : dealt_job_number(args));
  const u32 unit = job.unit;
  const int query_tile = uniform(unit % args.grid.query_tiles);
  SequenceTile rows = find_rows(args.sequences, uniform(unit / args.grid.query_tiles), query_tile,
                                group, tile_rows);
  if (is_spare) rows.queries.count = 0;
  return {rows, query_tile, uniform(number % args.heads_kv), job.split, job.splits};
}

// Workgroups start in order. Heads go a group at a time, so that their keys and values stay in the
// last-level cache, and in a group the last rows, which under a causal mask take longest, go first.
WAVEATTN_FN Placement place_workgroup(const AttentionArgs& args, int group, int tile_rows,
                                      bool general) {
  const Grid& grid = args.grid;
  const bool packed = args.sequences.cu_seqlens_q.address;
  const u32 heads = args.heads_kv * (packed ? 1 : args.sequences.batch);
  const u32 per_head = grid.query_tiles * grid.splits;
  const u32 number = workgroup_number(args);

  const u32 first_head = number / (per_head * grid.heads_per_group) * grid.heads_per_group;
  const u32 heads_in_group = lesser<u32>(grid.heads_per_group, heads - first_head);
  const u32 in_group = number - first_head * per_head;
  u32 head = first_head + in_group % heads_in_group;
  if (general) head = head % args.abreast * args.heads_kv + head / args.abreast;
  const u32 in_head = in_group / heads_in_group;

  const int query_tile = uniform(grid.query_tiles - 1 - in_head / grid.splits);
  return {find_rows(args.sequences, uniform(head / args.heads_kv), query_tile, group, tile_rows),
          query_tile, uniform(head % args.heads_kv), uniform(in_head % grid.splits), grid.splits};
}

// Left as the one wide load that brings them, these would be spilled and reloaded as a whole, and
// LLVM then reserves scratch memory that it never uses.
WAVEATTN_FN Band in_separate_registers(Band band) {
  band.lower = pinned_uniform(band.lower);
  band.upper = pinned_uniform(band.upper);
  band.offset = pinned_uniform(band.offset);
  return band;
}

struct Row {
  int query;
  int head;
  // A lane past the last row repeats that row's work, and stores nothing.
  bool exists;
};

// The keys that some, and that all, of a wave's rows see.
struct WaveKeys {
  Range any;
  Range all;
};

// Of a workgroup's key tiles, those that the band leaves a wave any of, and all of.
struct WaveTiles {
  Range seen;
  Range whole;
};

struct Work {
  // What kind of kernel asks. It is a constant, so a plain one has none of the code for masks.
  enum Role { kPlain, kGeneral };

  const AttentionArgs& args;
  // Query heads per K/V head.
  int group;
  Placement place;
  Sequence sequence;
  Visibility visibility;
  int first_row;
  int sequence_rows;
  // The key tiles in the band. The values before `first_key`, and from `key_limit` on, read as
  // zeros.
  Range tiles;
  int first_key;
  int key_limit;
  // A step is a visit to one tile. With no list the steps are the tiles, and the masks apply from
  // `first_masked_tile` on.
  TileList list{};
  Range steps;
  int first_masked_tile = kFar;

  // A general kernel runs short of scalar registers. If LLVM knows that it can load an argument
  // again, it may do so after reserving scratch memory for it, and so it is not told.
  WAVEATTN_FN Work(const AttentionArgs& given, int tile_rows, int tile_keys, Role role)
      : args(role == kGeneral ? reread_argument<AttentionArgs>() : given),
        group(uniform(static_cast<u32>(args.heads_q) / args.heads_kv)),
        place(role == kGeneral && args.deal.table
                  ? place_dealt(args, group, tile_rows)
                  : place_workgroup(args, group, tile_rows, role == kGeneral)),
        sequence(args, place.rows.batch, place.rows.queries),
        visibility(args, sequence, role != kPlain),
        first_row(place.rows.tile * tile_rows),
        sequence_rows(sequence.queries.count * group) {
    visibility.band = in_separate_registers(visibility.band);
    const Range keys = keys_of(0, tile_rows).any;
    tiles = split_of(tiles_holding(keys, tile_keys), place.split, place.splits);
    steps = tiles = {uniform(tiles.begin), uniform(tiles.end)};
    first_key = keys.begin;
    key_limit = lesser(keys.end, tiles.end * tile_keys);
    if (role == kPlain || is_idle()) return;
    const int first_masked_key = args.mask.address ? 0 : first_patterned_key(args, sequence);
    first_masked_tile = uniform(greater(first_masked_key, 0) / tile_keys);
    if (!args.tile_lists.address) return;
    list = {args.tile_lists, sequence.batch, place.query_tile,
            place.kv_head,   place.split,    tiles.begin};
    steps = {0, list.count(tiles.end - tiles.begin)};
  }

  // A step past the last has a tile with no keys.
  WAVEATTN_FN Visit tile_at(int step) const {
    if (rarely(list.address)) return list.at(lesser(step, steps.end));
    const bool is_masked = first_masked_tile != kFar && step >= first_masked_tile;
    return {step, Visit::kAllRuns, is_masked ? Visit::kAllRuns : 0};
  }

  // True of the spare tiles of a packed batch, those past `q_lens`, and the spare jobs of a deal.
  WAVEATTN_FN bool is_idle() const { return first_row >= sequence_rows; }

  // `index` counts from the workgroup's first row.
  WAVEATTN_FN Row row(int index) const {
    const u32 row = lesser(first_row + index, sequence_rows - 1);
    return {static_cast<int>(row / group), place.kv_head * group + static_cast<int>(row % group),
            first_row + index < sequence_rows};
  }

  WAVEATTN_FN WaveKeys keys_of(int first_index, int rows) const {
    if (first_row + first_index >= sequence_rows) return {{0, 0}, {0, 0}};
    const int first = uniform(row(first_index).query);
    const int last = uniform(row(first_index + rows - 1).query);
    return {visibility.seen_by_any(first, last), visibility.seen_by_all(first, last)};
  }

  WAVEATTN_FN WaveTiles tiles_of(int first_index, int rows, int tile_keys) const {
    const WaveKeys keys = keys_of(first_index, rows);
    return {tiles_holding(keys.any, tile_keys).within(tiles),
            tiles_inside(keys.all, tile_keys).within(tiles)};
  }

  WAVEATTN_FN int token_of(Row row) const { return sequence.queries.first + row.query; }

  // For q, out and lse.
  WAVEATTN_FN u64 address_in(const Rows& rows, Row row) const {
    return row_address(rows, sequence.batch, token_of(row), row.head);
  }
};

}  // namespace waveattn
