// The small kernels around attention.
#define WAVEATTN_LANES_READ_APART
#include "hip/arch/barriers.hpp"

constexpr int kSurveyStrips = 1;

#include "common/utilities.hpp"

using namespace waveattn;

// A workgroup merges one row, whose partial results are neighbours.
WAVEATTN_FN void merge_from_workspace(const AttentionArgs& args, const SplitWorkspace& workspace,
                                      RowIndex row, u64 first_part, int parts) {
  const auto denominator_of = [&](int part) {
    const u64 address = workspace.denominator_address(first_part + part);
    return Denominator{load_global<float>(address), load_global<float>(address + 4)};
  };
  const auto value_of = [&](int part, int element) {
    return load_global<float>(workspace.output_address(first_part + part) +
                              byte_offset(element, 4));
  };
  merge_row({args.out, args.lse}, row, args.dtype, parts, args.head_dim_v, thread_id(),
            kUtilityThreads, denominator_of, value_of);
}

WAVEATTN_KERNEL(kUtilityThreads) merge_splits(const AttentionArgs args, u32 rows, u32 workgroups) {
  for (u32 row = workgroup_id(); row < rows; row += workgroups) {
    merge_from_workspace(args, SplitWorkspace(args),
                         RowIndex(row, args.sequences.len_q, args.heads_q),
                         byte_offset(row, args.grid.splits), args.grid.splits);
  }
}

WAVEATTN_KERNEL(kUtilityThreads) merge_dealt(const AttentionArgs args, u32, u32 workgroups) {
  for_each_split_row(args, workgroup_id(), workgroups, 1,
                     [&](RowIndex row, u32 first, int splits, u32) {
                       merge_from_workspace(args, dealt_workspace(args), row, first, splits);
                     });
}
