// Where a `Deal` keeps its jobs and their partial results. Both are in the caller's workspace, from
// which any bits may come, so all that is read from there is clamped.
#pragma once

#include "common/merge.hpp"
#include "common/unit.hpp"

namespace waveattn {

WAVEATTN_FN u64 job_address(const Deal& deal, int number) {
  return deal.table + byte_offset(1 + number, sizeof(Job));
}

WAVEATTN_FN int count_jobs(const Deal& deal) {
  return clamped(load_prepared(deal.table), 0, deal.most_jobs);
}

WAVEATTN_FN int count_split_units(const Deal& deal) {
  return clamped(load_prepared(deal.table + sizeof(int)), 0, deal.units);
}

// A whole wave must ask for the same one.
WAVEATTN_FN Job read_job(const Deal& deal, int number) {
  const auto field = [&](int n, int least, int most) {
    return clamped(load_prepared(job_address(deal, number) + n * sizeof(int)), least, most);
  };
  const int splits = field(2, 1, deal.parts);
  return {field(0, 0, deal.units - 1), field(1, 0, splits - 1), splits, field(3, 0, deal.parts)};
}

// The partial result of a row, counted from its unit's first. Those of its splits are neighbours.
WAVEATTN_FN u32 dealt_part(const AttentionArgs& args, const Job& job, u32 row, int kv_head) {
  const u32 first = job.first_part + (row * args.heads_kv + kv_head) * job.splits;
  return lesser<u32>(first, args.deal.parts - job.splits) + job.split;
}

WAVEATTN_FN SplitWorkspace dealt_workspace(const AttentionArgs& args) {
  return {args, static_cast<u64>(args.deal.parts)};
}

// Shares out the rows of the split units, each cut into `pieces`, among teams of the workers. It
// calls `merge(row, its first part, splits, piece)`.
template <class Merge>
WAVEATTN_FN void for_each_split_row(const AttentionArgs& args, u32 worker, u32 workers, u32 pieces,
                                    Merge merge) {
  const u32 count = count_split_units(args.deal), teams = clamped(count, 1u, workers);
  for (u32 number = worker % teams; number < count; number += teams) {
    Job job = read_job(args.deal, args.deal.most_jobs + number);
    job.split = 0;
    const Unit unit(args, job.unit);
    const u32 items = unit.rows.size() * args.heads_kv * pieces;
    const u32 team_size = (workers - 1 - worker % teams) / teams + 1;
    for (u32 item = worker / teams; item < items; item += team_size) {
      const u32 kv_head = item / pieces % args.heads_kv, own = item / pieces / args.heads_kv;
      const u32 row = unit.rows.begin + own;
      const RowIndex index(unit.sequence, row / unit.group,
                           kv_head * unit.group + row % unit.group);
      merge(index, dealt_part(args, job, own, kv_head), job.splits, item % pieces);
    }
  }
}

}  // namespace waveattn
