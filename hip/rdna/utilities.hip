// The kernels beside attention. Each loops over its rows, so any grid covers them.
#include "common/append.hpp"
#include "common/merge.hpp"
#include "rdna/arch.hpp"

using namespace waveattn;

WAVEATTN_KERNEL(kUtilityThreads) merge_splits(const AttentionArgs args, u32 rows, u32 workgroups) {
  for (u32 row = workgroup_id(); row < rows; row += workgroups) {
    merge_splits_row(args, row, thread_id(), kUtilityThreads);
  }
}

WAVEATTN_KERNEL(kUtilityThreads) merge_partials(const MergeArgs args, u32 rows, u32 workgroups) {
  for (u32 row = workgroup_id(); row < rows; row += workgroups) {
    merge_partials_row(args, row, thread_id(), kUtilityThreads);
  }
}

WAVEATTN_KERNEL(kUtilityThreads) append_tokens(const AppendArgs args, u32 tokens, u32 workgroups) {
  for (u32 token = workgroup_id(); token < tokens; token += workgroups) {
    append_token(args, token, thread_id(), kUtilityThreads);
  }
}

WAVEATTN_KERNEL(kUtilityThreads) advance_lengths(const AppendArgs args, u32 batch, u32 workgroups) {
  for (u32 sequence = workgroup_id(); sequence < batch; sequence += workgroups) {
    if (thread_id() == 0) advance_length(args, sequence);
  }
}
