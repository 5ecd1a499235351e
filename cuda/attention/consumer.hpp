// A warp group that computes attention for 64 rows of each job.
#pragma once

#include "cuda/attention/flushed_sums.hpp"
#include "cuda/attention/result.hpp"
#include "cuda/attention/scores.hpp"

namespace waveattn {

// Ping-pong: consumers start their products in turn, so that the tensor cores work for one while
// the others do softmax. Each waits on a named barrier of its own, at which the one before arrives.
struct Turns {
  static constexpr int kThreads = lesser(kConsumers, 2) * kGroupThreads;
  static_assert(kConsumers < kMaxHardwareBarriers);

  int consumer;

  WAVEATTN_FN void open() const {
    if (consumer == kConsumers - 1) pass();
  }

  // Also a barrier among the consumer's own threads.
  WAVEATTN_FN void wait() const { named_barrier<kThreads>(1 + consumer); }

  WAVEATTN_FN void pass() const {
    if (kConsumers > 1)
      named_barrier_arrive<kThreads>(consumer == kConsumers - 1 ? 1 : 2 + consumer);
  }

  // Takes up the last pass, which would otherwise be left pending.
  WAVEATTN_FN void close() const {
    if (consumer == 0) wait();
  }
};

// A consumer's end of a ring of tiles.
template <class Tile, int kSlots, int kReaders, int kBlocks = 1>
struct TileReader {
  // A wait costs nothing behind the turn before, provided that the tile is there. In decode or a
  // short ring it seldom is, and the wait would keep a slot from the producer.
  static constexpr bool kWaitsEarly = kSlots > 2 && kReaders > 1 && !kGeneral;

  Tile* tiles;
  RingBuffer<kSlots, kReaders, kBlocks> ring;
  RingState<kSlots> state = ring.start();

  // A consumer that is not among the ring's readers must not release it.
  WAVEATTN_FN TileReader(Tile* tiles, RingSignals<kSlots, kReaders, kBlocks>& signals,
                         bool is_reader = true)
      : tiles(tiles), ring(signals.ring()) {
    if (is_reader) ring.arrive_empty_barriers(index_in_group());
  }

  WAVEATTN_FN Tile& current() const { return tiles[state.stage]; }

  WAVEATTN_FN void wait() const { ring.consumer_wait_for_full(state); }

  WAVEATTN_FN void wait_for_next() const {
    RingState<kSlots> next = state;
    next.step();
    ring.consumer_wait_for_full(next);
  }

  WAVEATTN_FN void release() {
    ring.consumer_signal_empty(state.stage, index_in_group());
    ring.consumer_advance(state);
  }
};

class Consumer {
 public:
  WAVEATTN_FN Consumer(const Call& call, Shared& shared, int index)
      : call_(call),
        shared_(shared),
        index_(index),
        jobs_{shared},
        turns_{index},
        queries_(&shared.queries[row_group_of(index)], shared.query_signals[row_group_of(index)],
                 forms_scores()),
        keys_(shared.keys, shared.key_signals, forms_scores()),
        values_(shared.values, shared.value_signals),
        rules_(call, shared, index),
        softmax_(kGeneral && call.tiling.modifies_scores ? 1 : call.args.scale) {}

  // The tiles of all a block's jobs form one stream. Each turn multiplies one tile's weights by its
  // values and forms the next tile's scores, so the tensor cores do not drain between jobs.
  WAVEATTN_FN void run() {
    if (!begin_job()) return;
    clear_output();
    turns_.open();
    keys_.wait();
    turns_.wait();
    start_scores();
    turns_.pass();
    finish_scores(true);

    int finished;
    for (;;) {
      mask_and_softmax();
      if (!values_.kWaitsEarly) values_.wait();
      step_ += call_.tiling.stride;
      const bool flush_is_due = step_ >= next_flush_, job_ends = step_ >= end_step_;
      if (job_ends) {
        finished = slot_;
        if (!begin_job()) break;
      }
      take_turn(job_ends);
      if (flush_is_due) {
        if (job_ends) {
          end_job(finished);
        } else {
          flush();
        }
      }
      finish_scores(job_ends);
      run_steady_tiles();
    }

    turns_.wait();
    start_values();
    turns_.pass();
    finish_product<0>(output_);
    end_job(finished);
    turns_.close();
  }

 protected:
  // The kernels without the ones would spill, and decode waits on memory.
  static constexpr bool kHasSteadyLoop = kOnesColumn && kConsumers > 1;

  // The tiles with no mask, flush or end. A jump around each of those would lie between two turns,
  // where the tensor cores wait for it. All warps stay or leave together, as they must run the same
  // wgmma instructions.
  WAVEATTN_FN void run_steady_tiles() {
    const int last = next_flush_ - call_.tiling.stride;
    const int end = kGeneral ? last : lesser(unmasked_.end / kTileKeys, last);
    if (!kHasSteadyLoop || end - step_ < call_.tiling.least_steady_steps) return;
    if (!kGeneral && step_ * kTileKeys < unmasked_.begin) return;
#pragma unroll 1
    while (step_ < end && (!kGeneral || rules_.note().form() == kBareForm)) {
      factors_.apply(scores_);
      softmax_.update(scores_, p_, output_);
      if (!values_.kWaitsEarly) values_.wait();
      step_ += call_.tiling.stride;
      take_turn(false);
      finish_scores(false);
    }
  }

  // Adds one tile's values to the output, and starts the next tile's scores.
  WAVEATTN_FN void take_turn(bool job_ends) {
    turns_.wait();
    start_values();
    if (job_ends || !keys_.kWaitsEarly) keys_.wait();
    start_scores();
    turns_.pass();
    finish_product<1>(output_);
    values_.release();
  }

  WAVEATTN_FN bool forms_scores() const { return !kLatent || index_ == 0; }
  WAVEATTN_FN const Work& work() const { return shared_.work[slot_]; }

  WAVEATTN_FN bool begin_job() {
    slot_ = jobs_.next();
    step_ = warp_uniform(work().route.steps.begin);
    end_step_ = warp_uniform(work().route.steps.end);
    if (end_step_ == 0) return false;
    schedule_flush();
    if (!kGeneral)
      unmasked_ = {warp_uniform(work().unmasked.begin), warp_uniform(work().unmasked.end)};
    if (forms_scores()) queries_.wait();
    if constexpr (kGeneral) clear_spare_queries();
    if constexpr (kQueriesInRegisters) query_registers_.load(queries_.current());
    return true;
  }

  // TMA fills them with a neighbour's queries. Those could change when the warp rescales, and so
  // the last bits of its other rows, which an invariant call must not allow.
  WAVEATTN_FN void clear_spare_queries() {
    const int row = warp_in_group() * 16 + lane_index() % 16;
    const bool is_spare = !Row(call_.tiling, work(), index_, row).exists;
    if (!any_lane(is_spare)) return;
#pragma unroll 1
    for (int chunk = lane_index() / 16; is_spare && chunk < kHeadDim / kChunkColumns; chunk += 2) {
      queries_.current().chunk(row, chunk) = {};
    }
    fence_async_proxy();
    syncwarp();
  }

  WAVEATTN_FN void schedule_flush() {
    next_flush_ = lesser(step_ + call_.tiling.flush_span, end_step_);
  }

  // No instruction may name more registers than a thread has at the launch.
  WAVEATTN_FN void start_values() {
    constexpr int kWidest = kBlockGroups > 4 ? 64 : kExpanders > 0 ? 128 : 256;
    start_product_sum<kDtype, kWidest>(output_, p_, values_.current());
  }

  WAVEATTN_FN void start_scores() {
    if constexpr (kQueriesInRegisters) {
      start_product_transposed<kDtype>(scores_, query_registers_, keys_.current());
    } else if constexpr (kGeneral) {
      // Pinned, or the tile's descriptors would be kept through the loop, and spill.
      const QueryTile& queries = shared_.queries[warp_uniform(pinned(u32(index_)))];
      start_product_transposed<kDtype>(scores_, queries, keys_.current());
    } else {
      start_product_transposed<kDtype>(scores_, queries_.current(), keys_.current());
    }
  }

  WAVEATTN_FN void finish_scores(bool first_of_job) {
    if constexpr (kGeneral) rules_.look(work(), shared_.note_of(keys_.state), first_of_job);
    if (first_of_job) factors_.take(call_, shared_, index_, softmax_);
    if (values_.kWaitsEarly) values_.wait();
    if (keys_.kWaitsEarly && step_ + 1 < end_step_) keys_.wait_for_next();
    finish_product<0>(scores_);
    keys_.release();
    call_.skip_spare_slot(keys_.state);
    if (kQueriesInRegisters ? first_of_job : step_ + 1 == end_step_) queries_.release();
  }

  WAVEATTN_FN void mask_and_softmax() {
    factors_.apply(scores_);
    if constexpr (kGeneral) {
      const Note note = rules_.note();
      if (rules_.weigh(softmax_, scores_, p_, output_, work())) return;
      if (note.form() == kNoForm) clear_unseen_values(keys_of(note.stop().tile));
    } else {
      const bool at_edge = !unmasked_.covers(keys_of(step_));
      if (at_edge) hide_outside_band(scores_, call_, work(), index_, step_);
      softmax_.update(scores_, p_, output_);
      if (at_edge) clear_unseen_values(keys_of(step_));
    }
  }

  // A value that no query sees may be anything, and a weight of 0 would not hide a NaN. The first
  // consumer clears it for all: no product reads the tile before that one's next turn.
  WAVEATTN_FN void clear_unseen_values(Range keys) {
    const bool masks_keys = kGeneral && call_.tiling.has_key_mask;
    const Range clean = {warp_uniform(work().clean.begin), warp_uniform(work().clean.end)};
    if (index_ != 0 || (clean.covers(keys) && !masks_keys)) return;
    const auto is_unseen = [&](int row) { return is_unseen_key(call_, work(), keys.begin + row); };
    values_.wait();
    values_.current().clear_rows<kValueChunks>(is_unseen);
    // Slower warps may still be scoring these keys, but hide those scores whatever they are.
    if constexpr (kLatent) keys_.current().clear_rows<kValueChunks>(is_unseen);
    fence_async_proxy();
    syncwarp();
  }

  WAVEATTN_FN void flush() {
    flushed_.flush(output_, softmax_, call_);
    schedule_flush();
  }

  WAVEATTN_FN void end_job(int slot) {
    flushed_.add_to(output_, softmax_, call_);
    Denominator totals[2] = {softmax_.denominator(output_, 0), softmax_.denominator(output_, 1)};
    write_result(output_, totals, call_, shared_.work[slot], index_, first_column_of(index_));
    jobs_.release(slot);
    softmax_.reset();
    flushed_ = {};
    clear_output();
  }

  WAVEATTN_FN void clear_output() {
    output_.for_each([](float& value, int, int) { value = 0; });
  }

  const Call& call_;
  Shared& shared_;
  const int index_;
  WorkReader jobs_;
  const Turns turns_;
  TileReader<QueryTile, 1, 1> queries_;
  TileReader<KeyTile, kKeyStages, kRowGroups, kClusterSize> keys_;
  TileReader<ValueTile, kValueStages, kConsumers, kClusterSize> values_;

  ScoreRules rules_;

  int slot_;
  int step_;
  int next_flush_;
  int end_step_;
  Range unmasked_;
  RowFactors factors_;

  RegisterTile<kHeadDim> query_registers_;
  Scores scores_;
  Probabilities p_;
  Output output_;
  Softmax softmax_;
  FlushedSums flushed_;
};

}  // namespace waveattn
