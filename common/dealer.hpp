// Divides a ragged batch into jobs by its real lengths. The architecture's intrinsics and barriers
// are included first.
#pragma once

#include "common/deal.hpp"

namespace waveattn {

// What some units take of the table and of the partial results.
struct Claim {
  int jobs;
  int split_units;
  int parts;

  WAVEATTN_FN void add(const Claim& other) {
    jobs += other.jobs, split_units += other.split_units, parts += other.parts;
  }
};

struct alignas(16) Bid {
  static constexpr int kPrompt = 1 << 30;

  Claim claim;
  // Its sequence's keys, and `kPrompt` more for a prompt. The longest go first, so that short ones
  // fill the end. A sequence's units stay together, as they read the same keys.
  int rank;
};

// What a unit's bid rests on.
struct Measure {
  int rows;
  int tiles;
  // Of its sequence.
  int queries;
  int keys;

  WAVEATTN_FN static Measure of(const AttentionArgs& args, int number) {
    if (number >= args.deal.units) return {};
    const Unit unit(args, number);
    const Sequence& sequence = unit.sequence;
    return {unit.rows.size(), unit.key_tiles(args).size(), sequence.queries.count,
            sequence.keys.count - sequence.start};
  }

  WAVEATTN_FN Bid bid(const AttentionArgs& args, int share) const {
    if (rows == 0) return {};
    const int kind = queries > int{kMostDecodeQueries} ? Bid::kPrompt : 0;
    const int wanted = divide_up(greater(tiles - share / 4, 1), share);
    const int splits =
        lesser<u32>(wanted, u32(args.deal.sequence_parts) / (queries * args.heads_q));
    if (splits > 1) return {{splits, 1, splits * rows * args.heads_kv}, kind + kMaxLength};
    return {{1, 0, 0}, kind + keys};
  }
};

// The jobs of prompts, which come first in rank, take turns with those of decodes. The former keep
// the matrix units busy while the latter keep memory busy.
WAVEATTN_FN int interleaved(int number, int prompts, int decodes) {
  if (number < prompts) return number + lesser(number, decodes);
  return number - prompts + lesser(number - prompts + 1, prompts);
}

WAVEATTN_FN void write_job(const Deal& deal, int number, Job job) {
  const u32 words[] = {u32(job.unit), u32(job.split), u32(job.splits), u32(job.first_part)};
  store_global(job_address(deal, number), Octet{words[0], words[1], words[2], words[3]});
}

// One workgroup runs this.
WAVEATTN_FN void deal_jobs(const AttentionArgs& args) {
  constexpr int kThreads = kDealThreads;
  WAVEATTN_SHARED static u32 tiles[kThreads];
  WAVEATTN_SHARED static Bid bids[kThreads];
  const Deal& deal = args.deal;
  const int own = thread_id();
  // The whole chip waits for this, and mostly there is one round.
  const Measure first_measure = Measure::of(args, own);
  u32 total = first_measure.tiles;
  for (int unit = own + kThreads; unit < deal.units; unit += kThreads)
    total += Measure::of(args, unit).tiles;
  tiles[own] = total;
  lds_barrier();  // Every thread's tiles must be stored before they are added up.
  total = 0;
  WAVEATTN_UNROLL_BY_8
  for (int other = 0; other < lesser(deal.units, kThreads); ++other) total += tiles[other];
  const int share = greater(divide_up(total, deal.shares), deal.least_tiles);

  Claim all = {};
  for (int first = 0; first < deal.units; first += kThreads) {
    const int count = lesser(deal.units - first, kThreads);
    const Bid bid = (first == 0 ? first_measure : Measure::of(args, first + own)).bid(args, share);
    bids[own] = bid;
    lds_barrier();  // Every bid must be stored before any is read.
    const int first_job = all.jobs;
    Claim before = all;
    int prompts = 0;
    WAVEATTN_UNROLL_BY_8
    for (int other = 0; other < count; ++other) {
      const Bid rival = bids[other];
      // Of equals the last goes first, which under a causal mask is the longest.
      before.add(rival.rank > bid.rank - (other > own) ? rival.claim : Claim{});
      all.add(rival.claim);
      prompts += rival.rank >= Bid::kPrompt ? rival.claim.jobs : 0;
    }
    lds_barrier();  // They must have been read before the next round replaces them.
    Job job = {first + own, 0, bid.claim.jobs, before.parts};
    if (job.splits > 1) write_job(deal, deal.most_jobs + before.split_units, job);
    // The table has room for all, unless the lengths changed while they were read.
    for (; job.split < job.splits; ++job.split) {
      const int number =
          interleaved(before.jobs + job.split - first_job, prompts, all.jobs - first_job - prompts);
      write_job(deal, lesser<u32>(first_job + number, deal.most_jobs - 1), job);
    }
  }
  if (own == 0) write_job(deal, -1, {all.jobs, all.split_units});
  if (own == 0 && all.jobs == 0) write_job(deal, 0, {});
}

}  // namespace waveattn
