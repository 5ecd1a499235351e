// Decode on a mixed call. For so few rows, a 16-bit tile in shared memory would cost more than the
// memory that quantising saves. So each warp takes a slice of every tile, expands it straight into
// the operands of its own products, and keeps a softmax of its own until the job ends.
#pragma once

#include "cuda/attention/flushed_sums.hpp"
#include "cuda/attention/result.hpp"
#include "cuda/attention/run.hpp"
#include "cuda/attention/scores.hpp"
#include "cuda/attention/side.hpp"

namespace waveattn {

// The order of a product's depth and of its columns is ours to choose, so each lane takes elements
// that are neighbours in memory: a quarter of a key, and an eighth of a value.
class DirectConsumer {
  static constexpr int kLaneDepth = kHeadDim / 4, kLaneColumns = kHeadDimV / kMmaColumns;

 public:
  WAVEATTN_FN DirectConsumer(const Call& call, Shared& shared, int)
      : call_(call),
        shared_(shared),
        keys_(Side<false>{call}, shared),
        values_(Side<true>{call}, shared),
        rules_(call, shared, 0),
        softmax_(call.tiling.modifies_scores ? 1 : call.args.scale) {
    keys_.ring.arrive_empty_barriers(lane_);
    values_.ring.arrive_empty_barriers(lane_);
    queries().arrive_empty_barriers(lane_);
  }

  WAVEATTN_FN void run() {
    for_each_job(shared_, [&](const Work& work) {
      begin_job(work);
      const int first = warp_uniform(work.route.steps.begin),
                end = warp_uniform(work.route.steps.end);
      FlushedSums flushed;
      for (int step = first;; flushed.flush(output_, softmax_, call_)) {
        const int next_flush = lesser(step + call_.tiling.flush_span, end);
        while ((step = run_steady_tiles(step, next_flush)) < next_flush) {
          attend(work, step == first);
          step += call_.tiling.stride;
        }
        if (step >= end) break;
      }
      flushed.add_to(output_, softmax_, call_);
      end_job(work);
    });
  }

 private:
  // Flash attention on this warp's slice of one tile.
  WAVEATTN_FN void attend(const Work& work, bool first_of_job) {
    keys_.ring.consumer_wait_for_full(keys_.state);
    rules_.look(work, shared_.mixed().note_of(keys_.state), first_of_job);
    by_stored_type(call_.args.k_dtype, [&]<DType kType> { form_scores<kType>(); });
    keys_.release();

    factors_.apply(scores_);
    rules_.weigh(softmax_, scores_, p_, output_, work);

    values_.ring.consumer_wait_for_full(values_.state);
    if (rules_.note().form() == kNoForm) clear_unseen_values(work);
    by_stored_type(call_.args.v_dtype, [&]<DType kType> { add_values<kType>(); });
    values_.release();
  }

  // The same for as long as K and V have one type and tiles are bare, and so with no far jumps,
  // each of which waits for its instructions. Returns the step that it stopped at.
  WAVEATTN_FN int run_steady_tiles(int step, int end) {
    // The widest head has no registers for it.
    if (kHeadDim > 128 || call_.args.k_dtype != call_.args.v_dtype) return step;
    by_stored_type(call_.args.k_dtype, [&]<DType kType> {
#pragma unroll 1
      for (; is_quantised(kType) && step < end; step += call_.tiling.stride) {
        keys_.ring.consumer_wait_for_full(keys_.state);
        if (any_lane(shared_.mixed().note_of(keys_.state).form() != kBareForm)) return;
        form_scores<kType>();
        keys_.release();
        factors_.apply(scores_);
        softmax_.update(scores_, p_, output_);
        values_.ring.consumer_wait_for_full(values_.state);
        add_values<kType>();
        values_.release();
      }
    });
    return step;
  }

  template <DType kType>
  WAVEATTN_FN void form_scores() {
    constexpr int kCount = lesser(kLaneDepth, kBlockValues);
    using Codes = Run<kType, kCount>;
    const u32 slot = keys_.state.stage * keys_.layout.slot_bytes;
    scores_ = {};
#pragma unroll
    for (int first = 0; first < kLaneDepth; first += kCount) {
      const int column = lane_ % 4 * kLaneDepth + first;
      const typename Codes::Place place(key_row_, column);
      uint4 queries[kCount / 4];
#pragma unroll
      for (int i = 0; i < kCount; i += 4) queries[i / 4] = own_queries((first + i) / 4);
#pragma unroll
      for (int n = 0; n < kOwnKeys / kMmaColumns; ++n) {
        const Codes run(place, slot + kMmaColumns * n * keys_.layout.pitch,
                        call_.args.head_dim - column);
        const auto pair = [&](int i) {
          return kType == DType::kF8E4M3 ? scaled_pair(run, i, key_factor_) : run.pair(i);
        };
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          const auto& [a, b, c, d] = queries[i / 4];
          add_product<kDtype>(scores_, n, {a, b, c, d}, pair(i), pair(i + 2));
        }
      }
    }
  }

  template <DType kType>
  WAVEATTN_FN void add_values() {
    constexpr int kCount = lesser(kLaneColumns, 16);
    using Codes = Run<kType, kCount>;
    const u32 slot = values_.state.stage * values_.layout.slot_bytes;
#pragma unroll
    for (int first = 0; first < kLaneColumns; first += kCount) {
      const typename Codes::Place place(value_row_, lane_ / 4 * kLaneColumns + first);
#pragma unroll
      for (int step = 0; step < kOwnKeys / kStepDepth; ++step) {
        Codes runs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          runs[i] = {place,
                     slot + (kStepDepth * step + Scores::column_step(i)) * values_.layout.pitch};
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          add_product<kDtype>(output_, first + i, p_.steps[step], pair_across(runs[0], runs[1], i),
                              pair_across(runs[2], runs[3], i));
        }
      }
    }
  }

  // A value that no query sees may be anything, and a weight of 0 would not hide a NaN.
  WAVEATTN_FN void clear_unseen_values(const Work& work) {
    const int key = first_key_ + lane_;
    if (lane_ < kOwnKeys &&
        is_unseen_key(call_, work, rules_.note().stop().tile * kTileKeys + key)) {
#pragma unroll 1
      for (int at = 0; at < values_.layout.pitch; at += sizeof(u32)) {
        *reinterpret_cast<u32*>(values_.row(key) + at) = 0;
      }
    }
    // The next copy into the slot is not ordered after ordinary stores.
    fence_async_proxy();
    syncwarp();
  }

  // This lane's part of a step of Q. Until the job ends, they have the warp's room in the exchange.
  WAVEATTN_FN uint4& own_queries(int step) const {
    return reinterpret_cast<uint4*>(
        shared_.exchange.sums[first_key_ / kOwnKeys])[step * kWarpThreads + lane_];
  }

  WAVEATTN_FN RingBuffer<1, kQueryReaders> queries() const {
    return shared_.query_signals[0].ring();
  }

  WAVEATTN_FN void begin_job(const Work& work) {
    const auto row_of = [&](auto side, const CodeRing& codes, int key) {
      return shared_address(codes.slots) + (first_key_ + key) * codes.layout.pitch +
             side.lead(work.kv_head);
    };
    key_row_ = row_of(Side<false>{call_}, keys_, lane_ / 4);
    value_row_ = row_of(Side<true>{call_}, values_, lane_ % 4 * 2);
    key_factor_ = KeyScale::of(call_.args, work.sequence.batch, work.kv_head).in_loader;
    // The result needs it, and would wait for memory.
    if (const Table& scales = call_.args.v_scale;
        scales.address && !work.sequence.is_padding(call_.args.sequences)) {
      prefetch_global(entry_address(scales, work.kv_head, work.sequence.batch));
    }
    output_ = {};
    softmax_.reset();
    const RowPair rows(call_, work, 0);
    queries().consumer_wait_for_full({0, jobs_done_++});
#pragma unroll 2
    for (int step = 0; step < kHeadDim / kStepDepth; step += 2) {
      const int column = lane_ % 4 * kLaneDepth + 4 * step;
      const auto chunk_of = [&](int half) {
        const bool exists = rows[half].exists && column < call_.args.head_dim;
        return exists ? shared_.queries[0].chunk(own_row(half), column / kChunkColumns) : Chunk{};
      };
      const Chunk upper = chunk_of(0), lower = chunk_of(1);
      own_queries(step) = {upper.x, lower.x, upper.y, lower.y};
      own_queries(step + 1) = {upper.z, lower.z, upper.w, lower.w};
    }
    factors_.take(call_, shared_, 0, softmax_);
    // Every lane must have read its queries before one speaks for all.
    syncwarp();
    queries().consumer_signal_empty(0, lane_);
  }

  // The warps add up their results in a fixed order, and share out the columns for that.
  WAVEATTN_FN void end_job(const Work& work) {
    constexpr int kShare = greater(kHeadDimV / kConsumerWarps, 16);
    const int warp = first_key_ / kOwnKeys, column = warp * kShare;
    // Every lane must be done with its queries.
    syncwarp();
    Exchange& exchange = shared_.exchange;
    Accumulator<kShare> share = {};
    Denominator totals[2] = {Denominator::empty(), Denominator::empty()};
    for_both_rows([&](int half) {
      if (8 * half >= call_.tiling.group_tokens * call_.tiling.packed_heads) return;
      exchange.denominators[warp][lane_ / 4] = softmax_.denominator(output_, half);
#pragma unroll
      for (int own = 0; own < 2 * kLaneColumns; own += 4) {
        const auto at = [&](int i) {
          return output_.at(half, i % kLaneColumns * 2 + i / kLaneColumns);
        };
        reinterpret_cast<float4&>(exchange.sums[warp][lane_][own]) = {at(own), at(own + 1),
                                                                      at(own + 2), at(own + 3)};
      }
      // Every warp's must be stored before any is read.
      named_barrier<kConsumers * kGroupThreads>(1);
      for (const auto& parts : exchange.denominators) {
        totals[half].max = float_max(totals[half].max, parts[lane_ / 4].max);
      }
#pragma unroll 4
      for (int other = 0; other < kConsumerWarps; ++other) {
        const Denominator part = exchange.denominators[other][lane_ / 4];
        const float correction = part.correction(totals[half].max);
        totals[half].sum += correction * part.sum;
#pragma unroll
        for (int i = 0; i < share.kPerRow; ++i) {
          const u32 at = column % kHeadDimV + lane_ % 4 * 2 + share.column_step(i),
                    each = 2 * kLaneColumns;
          share.at(half, i) +=
              correction * exchange.sums[other][lane_ / 4 * 4 + at / each][at % each];
        }
      }
      // They must have been read before other sums, or queries, replace them.
      named_barrier<kConsumers * kGroupThreads>(1);
    });
    if (column < kHeadDimV) write_result(share, totals, call_, work, 0, column);
  }

  const Call& call_;
  Shared& shared_;
  const int lane_ = lane_index();
  const int first_key_ = warp_uniform(first_own_key());
  CodeRing keys_;
  CodeRing values_;
  ScoreRules rules_;
  u32 jobs_done_ = 0;
  // The shared addresses of the codes of this lane's first key and value, in the first slots.
  u32 key_row_;
  u32 value_row_;
  // For the codes of an fp8 K.
  float key_factor_;
  RowFactors factors_;

  Scores scores_;
  Probabilities p_;
  // Element `i` is in column `(Output::first_column() + i % 2) * kLaneColumns + i / 2`.
  Output output_;
  Softmax softmax_;
};

}  // namespace waveattn
