// The kernels beside attention that every GPU has. Each takes its count of items and of workgroups,
// and loops, so any grid covers it. The architecture's intrinsics and barriers are included first,
// and it defines `kSurveyStrips`.
#pragma once

#include "common/append.hpp"
#include "common/dealer.hpp"
#include "common/merge.hpp"
#include "common/survey.hpp"

namespace waveattn {

// Attention may set itself up while its prelude runs.
WAVEATTN_FN void begin_prelude(const AttentionArgs& args) {
  allow_next_kernel();
  const u64 counter = args.prelude.job_counter;
  if (counter && workgroup_id() == 0 && thread_id() == 0) store_global(counter, 0);
}

WAVEATTN_KERNEL(kDealThreads) deal(const WAVEATTN_IN_PLACE AttentionArgs args, u32, u32) {
  begin_prelude(args);
  deal_jobs(args);
}

WAVEATTN_KERNEL(kSurveyStrips* kSurveyStripThreads)
survey_masks(const WAVEATTN_IN_PLACE AttentionArgs args, u32 lists, u32 workgroups) {
  begin_prelude(args);
  for (u32 list = workgroup_id(); list < lists; list += workgroups) survey(args, list);
}

WAVEATTN_KERNEL(kUtilityThreads)
merge_partials(const WAVEATTN_IN_PLACE MergeArgs args, u32 rows, u32 workgroups) {
  for (u32 row = workgroup_id(); row < rows; row += workgroups) {
    merge_partials_row(args, row, thread_id(), kUtilityThreads);
  }
}

// The rows past `q_lens`, which attention leaves alone and a merge of splits fills with anything.
WAVEATTN_KERNEL(kUtilityThreads)
clear_spare_rows(const WAVEATTN_IN_PLACE AttentionArgs args, u32 tokens, u32 workgroups) {
  const Sequences& all = args.sequences;
  for (u32 number = workgroup_id(); number < tokens && all.batch > 0; number += workgroups) {
    const auto [batch, token] = Token(all, number);
    const Span queries =
        Sequence(args, batch, token_span(all.cu_seqlens_q, batch, all.len_q)).queries;
    if (token - queries.first < queries.count) continue;
    for (int head = 0; head < args.heads_q; ++head) {
      const u64 out = row_address(args.out, batch, token, head);
      for (int element = thread_id(); element < args.head_dim_v; element += kUtilityThreads) {
        store_float(out + byte_offset(element, args.out.element), 0, args.dtype);
      }
      if (thread_id() == 0 && args.lse.address) {
        store_global(row_address(args.lse, batch, token, head), -kInfinity);
      }
    }
  }
}

WAVEATTN_KERNEL(kUtilityThreads)
append_tokens(const WAVEATTN_IN_PLACE AppendArgs args, u32 rows, u32 workgroups) {
  append_rows(args, rows, workgroups);
}

WAVEATTN_KERNEL(kUtilityThreads)
append_and_advance(const WAVEATTN_IN_PLACE AppendArgs args, u32 batch, u32 workgroups) {
  for (u32 sequence = workgroup_id(); sequence < batch; sequence += workgroups) {
    append_sequence(args, sequence);
  }
}

WAVEATTN_KERNEL(kUtilityThreads)
update_entries(const WAVEATTN_IN_PLACE UpdateArgs args, u32 entries, u32 workgroups) {
  for (u32 entry = workgroup_id() * kUtilityThreads + thread_id(); entry < entries;
       entry += workgroups * kUtilityThreads) {
    store_global(args.addresses[entry], args.values[entry]);
  }
}

}  // namespace waveattn
