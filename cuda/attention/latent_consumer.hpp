// The two consumers of latent attention, whose values are the first columns of its keys.
#pragma once

#include "cuda/attention/consumer.hpp"

namespace waveattn {

// The output of 64 rows fills the registers of two warp groups, so each has half of its columns.
// The leader forms the weights, and hands them to the follower. A tile is cut between the two
// rings, so its scores begin when half of it has landed.
class LatentConsumer : Consumer {
 public:
  using Consumer::Consumer;

  WAVEATTN_FN void run() {
    while (begin_job()) {
      clear_output();
      for (bool last = false; !last;) {
        last = step_ + 1 == end_step_;
        if (forms_scores()) {
          lead(last);
        } else {
          follow();
        }
        step_ += call_.tiling.stride;
        if (!last && step_ >= next_flush_) flush();
      }
      end_job(slot_);
    }
  }

 private:
  WAVEATTN_FN void lead(bool last) {
    QueryTile& queries = queries_.current();
    keys_.wait();
    start_product_transposed<kDtype>(
        scores_, queries.part<kFirstKeyColumn, kHeadDim - kFirstKeyColumn>(), keys_.current());
    values_.wait();
    start_product_transposed<kDtype, true>(scores_, queries, values_.current());
    finish_product<0>(scores_);
    if (last) queries_.release();

    mask_and_softmax();
    // All warps must have cleared their unseen values.
    named_barrier<kGroupThreads>(1);
    // The follower must have taken the last weights.
    shared_.handoff_ring().wait_empty(0, ++handoffs_);
    give_weights();
    start_product_sum<kDtype>(output_, p_, keys_.current().part<0, kValueColumns>());
    shared_.handoff_ring().arrive_full(0);
    finish_product<0>(output_);
    keys_.release();
    values_.release();
  }

  WAVEATTN_FN void follow() {
    // Only a thread that waits for a copy is sure to see it.
    values_.wait();
    // The leader must have given the weights.
    shared_.handoff_ring().wait_full(0, handoffs_++);
    take_weights();
    shared_.handoff_ring().arrive_empty(0);
    start_product_sum<kDtype>(output_, p_, values_.current());
    finish_product<0>(output_);
    values_.release();
  }

  WAVEATTN_FN void give_weights() {
    Handoff& handoff = shared_.handoff;
#pragma unroll
    for (int step = 0; step < kTileKeys / kStepDepth; ++step) {
      const auto& [a, b, c, d] = p_.steps[step];
      handoff.weights[step][index_in_group()] = {a, b, c, d};
    }
    handoff.softmax[index_in_group()] = softmax_.state();
  }

  WAVEATTN_FN void take_weights() {
    const Handoff& handoff = shared_.handoff;
#pragma unroll
    for (int step = 0; step < kTileKeys / kStepDepth; ++step) {
      const uint4 given = handoff.weights[step][index_in_group()];
      auto& [a, b, c, d] = p_.steps[step];
      a = given.x, b = given.y, c = given.z, d = given.w;
    }
    softmax_.follow(handoff.softmax[index_in_group()], output_);
  }

  u32 handoffs_ = 0;
};

}  // namespace waveattn
