// Deals the jobs of a call to its persistent blocks, or to its clusters of them.
#pragma once

#include "common/deal.hpp"
#include "common/masks.hpp"
#include "cuda/attention/shared.hpp"

namespace waveattn {

// The splits take a sequence's tiles in turn, so that together they read one stretch of memory at a
// time. On an H100 that is 2 us faster than a run of tiles each. The range ends with its last tile.
WAVEATTN_FN Range share_of(Range tiles, int split, const Divisor& splits) {
  const int first = tiles.begin + split;
  if (first >= tiles.end) return {0, 0};
  return {first, tiles.end - static_cast<int>((tiles.end - 1 - first) % splits)};
}

// What a job's number says. A stream is one pack of heads, of one sequence unless the queries are
// packed.
struct JobPlace {
  int batch;
  // Counted across the batch if that is packed.
  int query_tile;
  int first_head;
  int kv_head;
  int split;

  // Streams run in groups whose keys and values fit the L2 cache, and within a group the last
  // queries go first: under a causal mask those are the longest jobs, so the short ones fill the
  // end.
  WAVEATTN_FN static JobPlace in_order(const Call& call, u32 index) {
    const Tiling& tiling = call.tiling;
    const u32 first_stream = index / tiling.group_jobs * tiling.group_streams.value;
    const bool in_last_group = first_stream + tiling.group_streams.value > tiling.streams;
    const Divisor group_streams = in_last_group ? tiling.last_group_streams : tiling.group_streams;
    u32 stream = first_stream + index % tiling.group_jobs % group_streams;
    const Divisor& abreast = call.args.abreast;
    if (kGeneral) stream = stream % abreast * tiling.head_packs.value + stream / abreast;
    const u32 rank = index % tiling.group_jobs / group_streams;
    return {call, stream / tiling.head_packs, call.args.grid.query_tiles - 1 - rank / tiling.splits,
            stream % tiling.head_packs, rank % tiling.splits};
  }

  // The heads of a deal's job go together, since they are neighbours in memory.
  WAVEATTN_FN static JobPlace dealt(const Call& call, u32 index, u32 unit) {
    const u32 batch = unit / call.tiling.query_tiles;
    return {call, batch, unit - batch * call.args.grid.query_tiles, index % call.tiling.head_packs,
            0};
  }

 private:
  WAVEATTN_FN JobPlace(const Call& call, u32 batch, u32 query_tile, u32 head_pack, u32 split)
      : batch(batch),
        query_tile(query_tile),
        first_head(head_pack * BlockPlace(call).job_heads),
        kv_head(first_head / call.tiling.heads_per_kv_head),
        split(split) {}
};

// The stages that fill in a `Work`.
struct WorkWriter {
  const Call& call;
  Work& work;

  // Returns whether the job has rows. A block without rows stays with a job that has some, since
  // its cluster needs its loads and its releases.
  WAVEATTN_FN bool find_rows_of(const JobPlace& place) const {
    const BlockPlace block(call);
    if (!call.args.deal.table) work.job = {0, place.split, int(call.tiling.splits.value), 0};
    work.query_tile = place.query_tile;
    work.kv_head = place.kv_head;
    work.first_head = place.first_head + block.head_offset;
    const SequenceTile rows =
        find_rows(call.args.sequences, place.batch, place.query_tile, 1, block.job_tokens);
    const int job_query = rows.tile * block.job_tokens;
    work.first_query = job_query + block.token_offset;
    const Sequence sequence(call.args, rows.batch, rows.queries);
    work.sequence = sequence;
    return job_query < sequence.queries.count;
  }

  WAVEATTN_FN void find_keys() const {
    find_bands();
    const Job& job = work.job;
    Range& steps = work.route.steps;
    if (job.splits > 1) {
      steps = call.tiling.stride == 1 ? split_of(steps, job.split, job.splits)
                                      : share_of(steps, job.split, call.tiling.splits);
    }
#if WAVEATTN_GENERAL
    steer(work.route);
#endif
    if (steps.is_empty()) {
      // Rows that see nothing still need their zeros, and get them from one wholly hidden tile.
      steps = {0, 1};
      work.unmasked = work.clean = {0, 0};
      work.sequence.keys.count = 0;
    }
  }

 private:
  WAVEATTN_FN void find_bands() const {
    const BlockPlace block(call);
    const Sequence sequence = work.sequence;
    const Visibility visibility(call.args, sequence, kGeneral);
    const int first = work.first_query, job_query = first - block.token_offset;
    const auto last_before = [&](int end) { return lesser(end, sequence.queries.count) - 1; };
    const Range seen = visibility.seen_by_any(job_query, last_before(job_query + block.job_tokens));
    work.route.steps =
        job_query < sequence.queries.count ? tiles_holding(seen, kTileKeys) : Range{};
    work.unmasked = visibility.seen_by_all(first, last_before(first + block.tokens));
    // Gathering fills what lies past the length with zeros, and so does a box past the tensor's
    // end.
    const Sequences& all = call.args.sequences;
    const bool box_ends_with_tensor =
        !all.block_table.address && !(kMixed && call.tiling.value_codes.is_one_run) &&
        call.tiling.box_keys == kTileKeys && sequence.keys.first + sequence.keys.count == all.len_k;
    Range clean = visibility.seen_by_any(0, sequence.queries.count - 1);
    if (clean.end >= sequence.keys.count && (box_ends_with_tensor || !call.uses_tma())) {
      clean.end = kFar;
    }
    work.clean = clean;
  }

#if WAVEATTN_GENERAL
  // A job follows the survey's list, or else may begin at its own queries. ALiBi's scores peak
  // there, and on the way up to them every tile would raise the maximum. And under a softcap, a
  // first tile and a causal edge are both slow, so they had better be one.
  WAVEATTN_FN void steer(Route& route) const {
    const AttentionArgs& args = call.args;
    const Sequence& sequence = work.sequence;
    const Range tiles = route.steps;
    route.rotation = 0;
    route.first_masked_tile =
        args.mask.address ? 0 : first_patterned_key(args, sequence) / kTileKeys;
    if (args.tile_lists.address) {
      // An empty list still has its last entry, which serves as the hidden tile.
      route.list = {args.tile_lists, sequence.batch, work.query_tile,
                    work.kv_head,    work.job.split, tiles.begin};
      route.steps = {0, route.list.count(tiles.size())};
    } else if ((args.alibi_slopes.address || args.softcap != 0) && !tiles.is_empty()) {
      const int own = Visibility(args, sequence, false).position_of(work.first_query) / kTileKeys;
      const int ahead = clamped(own, tiles.begin, tiles.end - 1) - tiles.begin;
      route.rotation = call.tiling.stride == 1 ? ahead : ahead - ahead % call.tiling.splits;
    }
  }
#endif
};

// One thread of a block finds its jobs.
struct Scheduler {
  const Call& call;
  Shared& shared;

  // A cluster cannot agree on another job before its blocks have met, so it takes even an empty
  // one.
  WAVEATTN_FN void find_first() const {
    if (call.args.deal.table || (kGeneral && call.args.tile_lists.address)) wait_for_prior_kernel();
    find(blockIdx.x / kClusterSize, shared.work[0], kClusterSize > 1);
  }

  WAVEATTN_FN void publish_the_rest() const {
    auto state = RingState<kWorkStages>::producer();
    for (u32 parity = 0; shared.work[state.stage].exists(); parity ^= 1) {
      state.step();
      shared.work_ring().wait_empty(state.stage, state.phase);
      if (counter()) mbarrier_try_wait_parity_shared(&shared.job_wanted, parity);
      find(next_index(), shared.work[state.stage]);
      shared.work_ring().arrive_full(state.stage);
    }
  }

  // The warp that loads keys calls this. A job that is drawn late keeps the blocks balanced, but
  // finding it takes as long as a few tiles.
  WAVEATTN_FN void note_step(Range steps, int step) const {
    const int last_but_lead = steps.end - 1 - call.tiling.lead * call.tiling.stride;
    const bool is_time = counter() && step == greater(steps.begin, last_but_lead);
    mbarrier_arrive_if(is_time && lane_index() == 0, &shared.job_wanted);
  }

 private:
  WAVEATTN_FN u64 counter() const { return call.args.prelude.job_counter; }

  // Describes job `index`, or the next one that has rows.
  WAVEATTN_FN void find(u32 index, Work& work, bool takes_any = false) const {
    for (;; index = next_index()) {
      shared.job_index = index;
      const Deal& deal = call.args.deal;
      const u32 number = index / call.tiling.head_packs;
      // The counter is in the caller's workspace, so any bits may come from it.
      bool exists = index < static_cast<u32>(call.tiling.jobs);
      if (exists && deal.table) {
        work.job = read_job(deal, number);
        exists = number < static_cast<u32>(count_jobs(deal));
      }
      if (!exists) {
        work.route.steps = {0, 0};
        return;
      }
      const WorkWriter writer{call, work};
      // The numbering of a packed batch leaves some jobs without rows.
      const bool has_rows =
          writer.find_rows_of(deal.table ? JobPlace::dealt(call, index, work.job.unit)
                                         : JobPlace::in_order(call, index));
      if (has_rows || takes_any) return writer.find_keys();
    }
  }

  // Equal jobs go round in turn. Unequal ones go to whichever block asks first, which changes no
  // result, since a job's arithmetic does not depend on its block.
  WAVEATTN_FN u32 next_index() const {
    static_assert(kClusterSize <= 2, "the relay serves a pair");
    const u32 clusters = gridDim.x / kClusterSize;
    const auto draw = [&] {
      // The prelude zeroes the counter.
      wait_for_prior_kernel();
      return clusters + atomicAdd(global_pointer<u32>(counter()), 1u);
    };
    if (!counter()) return shared.job_index + clusters;
    return kClusterSize == 1 ? draw() : shared.job_relay.share(draw);
  }
};

}  // namespace waveattn
