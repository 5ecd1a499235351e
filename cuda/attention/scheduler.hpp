// Deals the jobs of a call to its persistent blocks.
#pragma once

#include "attention/shared.hpp"

namespace waveattn {

// Job `index`. A stream is one pack of heads, of one sequence unless the queries are packed.
// Streams run in groups whose keys and values fit the L2 cache, and within a group the last
// queries go first: under a causal mask those are the longest jobs, so the short ones fill the end.
WAVEATTN_FN Work describe_work(const Call& call, u32 index) {
  const AttentionArgs& args = call.args;
  const Tiling& tiling = call.tiling;
  const u32 splits = args.grid.splits;
  const u32 full_group = args.grid.heads_per_group;
  const u32 group_jobs = full_group * args.grid.query_tiles * splits;
  const u32 first_stream = index / group_jobs * full_group;
  const u32 group_streams = lesser(full_group, tiling.streams - first_stream);
  const u32 stream = first_stream + index % group_jobs % group_streams;
  const u32 rank = index % group_jobs / group_streams;
  const int split = rank % splits;

  const u32 packs = tiling.head_packs;
  const int tile_tokens = kConsumers * tiling.group_tokens;
  SequenceTile place = {static_cast<int>(stream / packs),
                        args.grid.query_tiles - 1 - static_cast<int>(rank / splits)};
  if (args.sequences.cu_seqlens_q.address) {
    place = find_packed_tile(args.sequences, place.tile, 1, tile_tokens);
  }
  const int first_query = place.tile * tile_tokens;
  const u32 first_head = stream % packs * tiling.packed_heads;
  Sequence sequence(args.sequences, place.batch);

  const Visibility visibility(args.band, sequence);
  const int last_query = lesser(first_query + tile_tokens, sequence.queries.count) - 1;
  const Range seen = visibility.seen_by_any(first_query, last_query);
  Range tiles = split_of(tiles_holding(seen, kTileKeys), split, splits);
  Range unmasked = visibility.seen_by_all(first_query, last_query);
  if (tiles.begin == tiles.end) {
    // Rows that see nothing still need their zeros, and get them from one wholly hidden tile.
    tiles = {0, 1};
    unmasked = {0, 0};
    sequence.keys.count = 0;
  }
  const int kv_head = first_head / tiling.heads_per_kv_head;
  // Gathering fills what lies past the length with zeros, and so does a box past the tensor's end.
  const bool box_ends_with_tensor =
      !args.sequences.block_table.address && tiling.box_keys == kTileKeys &&
      sequence.keys.first + sequence.keys.count == args.sequences.len_k;
  const int first_foreign_row = box_ends_with_tensor || !call.uses_tma()
                                    ? kTileKeys
                                    : sequence.keys.count - (tiles.end - 1) * kTileKeys;
  return {sequence, first_query,      static_cast<int>(first_head), kv_head, split, tiles,
          unmasked, first_foreign_row};
}

// Thread 0 of a block runs this.
struct Scheduler {
  u32 index = blockIdx.x;

  // Describes job `index`, or the next one that has rows.
  WAVEATTN_FN void find(const Call& call, Work& work) {
    for (;; advance(call.tiling)) {
      // The counter is in the caller's workspace, so any bits may come from it.
      if (index >= static_cast<u32>(call.tiling.jobs)) {
        work.tiles = {0, 0};
        return;
      }
      work = describe_work(call, index);
      // The numbering of a packed batch leaves some tiles without rows.
      if (work.first_query < work.sequence.queries.count) return;
    }
  }

  // `state` is that of this thread's own reader, which saves registers. A writer is a lap ahead.
  WAVEATTN_FN void publish_next(const Call& call, Shared& shared, RingState<kWorkStages> state) {
    shared.work_ring().wait_empty(state.stage, state.phase + 1);
    advance(call.tiling);
    find(call, shared.work[state.stage]);
    shared.work_ring().arrive_full(state.stage);
  }

 private:
  // Equal jobs go round in turn. Unequal ones go to whichever block asks first, which changes no
  // result, since a job's arithmetic does not depend on its block.
  WAVEATTN_FN void advance(const Tiling& tiling) {
    if (tiling.job_counter) {
      // The prior kernel zeroes the counter.
      wait_for_prior_kernel();
      index = gridDim.x + atomicAdd(global_pointer<u32>(tiling.job_counter), 1u);
    } else {
      index += gridDim.x;
    }
  }
};

}  // namespace waveattn
