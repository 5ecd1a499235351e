// The small kernels around attention: preludes, merging partial results, and appending to a cache.

#include "cuda/arch/sync.hpp"

constexpr int kSurveyStrips = waveattn::kMostSurveyStrips;

#include "common/utilities.hpp"

namespace waveattn {

extern "C" __global__ void clear_job_counter(const __grid_constant__ AttentionArgs args, u32, u32) {
  begin_prelude(args);
}

// Some columns of some splits' outputs, each weighted by its denominator.
struct WeightedSum {
  Denominator total = Denominator::empty();
  float values[kMergedColumns] = {};

  WAVEATTN_FN void add(float2 denominator, float4 output) {
    const Denominator own = {denominator.x, denominator.y};
    raise_max(float_max(total.max, own.max));
    const float weight = own.sum_under(total.max);
    total.sum += weight;
    values[0] += weight * output.x;
    values[1] += weight * output.y;
    values[2] += weight * output.z;
    values[3] += weight * output.w;
  }

  // Adds `count` parts, `step` apart, with `kBatch` loads under way at once.
  template <int kBatch>
  WAVEATTN_FN void add_parts(u64 denominator, u64 output, u64 row_bytes, int count, u32 step) {
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      const auto exists = [&](int i) { return i == 0 || i < count; };
      float2 denominators[kBatch];
      float4 outputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (exists(i)) denominators[i] = load_global<float2>(denominator);
        if (exists(i)) outputs[i] = load_global<float4>(output);
        denominator += step * sizeof(Denominator);
        output += step * row_bytes;
      }
#pragma unroll
      for (int i = 0; i < kBatch && exists(i); ++i) add(denominators[i], outputs[i]);
    }
  }

  // Writes the first `width` columns, and the lse unless its address is 0.
  WAVEATTN_FN void store(const AttentionArgs& args, u64 out, int width, u64 lse) const {
    const float normaliser = total.sum == 0 ? 0 : fast_reciprocal(total.sum);
#pragma unroll
    for (int i = 0; i < int{kMergedColumns}; ++i) {
      if (i < width) store_float(out + i * args.out.element, values[i] * normaliser, args.dtype);
    }
    if (lse) store_global(lse, total.log());
  }

  // Leaves each of `lanes` neighbours with the sum of them all.
  WAVEATTN_FN void join_lanes(u32 lanes) {
    float max = total.max;
#pragma unroll 1
    for (u32 mask = 1; mask < lanes; mask *= 2) max = float_max(max, from_lane_xor(max, mask));
    raise_max(max);
#pragma unroll 1
    for (u32 mask = 1; mask < lanes; mask *= 2) {
      total.sum += from_lane_xor(total.sum, mask);
      for (float& value : values) value += from_lane_xor(value, mask);
    }
  }

 private:
  WAVEATTN_FN void raise_max(float max) {
    const float correction = total.correction(max);
    total = {max, total.sum * correction};
    for (float& value : values) value *= correction;
  }
};

// Launched as a dependent of the attention kernel. `lanes` neighbours, a power of two, share out
// the splits of four columns, as far as the grid has threads. All of decode waits on what follows
// `wait_for_prior_kernel`, so that is short, and with few splits it goes to memory once.
extern "C" __global__ void merge_splits(const __grid_constant__ AttentionArgs args, u32 rows,
                                        u32 blocks) {
  const u32 row_parts = divide_up(args.head_dim_v, kMergedColumns);
  u32 lanes = 1u << (32 - __clz(lesser<u32>(args.grid.splits, kMostMergeLanes) - 1));
  while (u64{rows} * row_parts * lanes > u64{blocks} * kUtilityThreads) lanes /= 2;
  const SplitWorkspace workspace(args);
  const u64 thread = static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 row_threads = row_parts * lanes;
  // Threads past the last row repeat it, since whole warps exchange.
  const u32 row = lesser<u64>(thread / row_threads, rows - 1);
  const int column = thread % row_threads / lanes * kMergedColumns;
  const int first_split = threadIdx.x % lanes;
  const int width = thread / row_threads < rows && first_split == 0 ? args.head_dim_v - column : 0;
  const RowIndex index(row, args.sequences.len_q, args.heads_q);
  const u64 out = index.in(args.out, column);
  const u64 lse = args.lse.address && column == 0 && width > 0 ? index.in(args.lse) : 0;
  const u64 part = byte_offset(row, args.grid.splits) + first_split;
  const u64 denominator = workspace.denominator_address(part);
  const u64 values = workspace.output_address(part) + column * sizeof(float);
  const int count = pinned(u32{args.grid.splits - 1 - first_split + lanes} / lanes);
  // These also keep the compiler from moving all the above past the wait.
  if (count > 0) prefetch_global(denominator), prefetch_global(values);
  if (width > 0) prefetch_global(out);
  if (lse) prefetch_global(lse);
  wait_for_prior_kernel();

  WeightedSum sum;
  sum.add_parts<4>(denominator, values, workspace.row_bytes, count, lanes);
  sum.join_lanes(lanes);
  sum.store(args, out, width, lse);
}

// Also a dependent of the attention kernel, which lets it start only once the deal is made. A warp
// merges up to 128 columns of a row.
WAVEATTN_KERNEL(kUtilityThreads)
merge_dealt(const __grid_constant__ AttentionArgs args, u32, u32 blocks) {
  constexpr int kWarps = kUtilityThreads / kWarpThreads, kColumns = kWarpThreads * kMergedColumns;
  const SplitWorkspace workspace = dealt_workspace(args);
  const auto merge = [&](RowIndex row, u32 part, int splits, int piece) {
    const int column = piece * kColumns + lane_index() * kMergedColumns;
    const int width = args.head_dim_v - column;
    const u64 out = pinned(row.in(args.out, column));
    const u64 lse = pinned(args.lse.address && column == 0 ? row.in(args.lse) : 0);
    wait_for_prior_kernel();
    if (width <= 0) return;
    WeightedSum sum;
    sum.add_parts<12>(workspace.denominator_address(part),
                      workspace.output_address(part) + column * sizeof(float), workspace.row_bytes,
                      splits, 1);
    sum.store(args, out, width, lse);
  };
  for_each_split_row(args, blockIdx.x * kWarps + warp_index(), blocks * kWarps,
                     divide_up(args.head_dim_v, kColumns), merge);
  // The stream waits for this kernel alone.
  wait_for_prior_kernel();
}

}  // namespace waveattn
