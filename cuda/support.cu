// The small kernels around attention: merging partial results, and appending to a cache.

#include "hopper/intrinsics.hpp"

#include "common/append.hpp"
#include "common/merge.hpp"

namespace waveattn {

// The attention kernel is launched as a dependent of this, so the two start almost together.
extern "C" __global__ void clear_job_counter(u64 counter) {
  allow_next_kernel();
  store_global(counter, 0);
}

// One block a row, launched as a dependent of the attention kernel. All of decode waits on it, so
// it goes to memory as few times in a row as it can: a warp reads the denominators side by side,
// and each thread a batch of its column's values at once.
extern "C" __global__ void merge_splits(const __grid_constant__ AttentionArgs args) {
  constexpr int kBatch = 16;
  const SplitWorkspace workspace(args);
  const RowIndex row(blockIdx.x, args.sequences.len_q, args.heads_q);
  const int splits = args.grid.splits, last_column = args.head_dim_v - 1;
  const int column = lesser<int>(threadIdx.x, last_column);
  const u64 out = row.in(args.out, column), lse = row.in(args.lse);
  wait_for_prior_kernel();

  Denominator total = Denominator::empty();
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < splits; first += kBatch) {
    const auto split = [&](int i) { return lesser(first + i, splits - 1); };
    const int own_place = lane_index() % kBatch;
    const auto stored =
        load_global<float2>(workspace.denominator_address(blockIdx.x, split(own_place)));
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      values[i] = load_global<float>(workspace.output_address(blockIdx.x, split(i)) +
                                     column * sizeof(float));
    }
    const Denominator own = {stored.x, first + own_place < splits ? stored.y : 0};
    float top = float_max(total.top, own.top);
#pragma unroll
    for (int mask = 1; mask < kBatch; mask *= 2) top = float_max(top, from_lane_xor(top, mask));
    const float own_weight = own.weight_under(top), decay = total.decay_to(top);
    total = {top, total.weight * decay};
    sum *= decay;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = from_lane(own_weight, i);
      total.weight += weight;
      sum += weight * values[i];
    }
  }
  if (threadIdx.x <= last_column)
    store_global(out, narrow_to_half(sum * total.normaliser_for(total), args.dtype));
  if (threadIdx.x == 0 && args.lse.address) store_global(lse, total.log());
}

// One block a row.
extern "C" __global__ void merge_partials(const __grid_constant__ MergeArgs args) {
  merge_partials_row(args, blockIdx.x, threadIdx.x, blockDim.x);
}

// One block a token.
extern "C" __global__ void append_tokens(const __grid_constant__ AppendArgs args) {
  append_token(args, blockIdx.x, threadIdx.x, blockDim.x);
}

// One thread a sequence.
extern "C" __global__ void advance_lengths(const __grid_constant__ AppendArgs args) {
  const int batch = blockIdx.x * blockDim.x + threadIdx.x;
  if (batch < args.sequences.batch) advance_length(args, batch);
}

}  // namespace waveattn
