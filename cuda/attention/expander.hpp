// The two warp groups of a mixed prefill kernel that turn tiles of codes into the tiles that
// consumers multiply. One takes K and the other V.
#pragma once

#include "cuda/attention/run.hpp"
#include "cuda/attention/side.hpp"

namespace waveattn {

// Its warps share out each tile, and never meet.
template <bool kValues>
class Expander {
 public:
  WAVEATTN_FN Expander(const Call& call, Shared& shared)
      : side_{call}, shared_(shared), codes_(side_, shared) {}

  WAVEATTN_FN void run() {
    if (side_.has_codes()) codes_.ring.arrive_empty_barriers(lane_index());
    for_each_job(shared_, [&](const Work& work) {
      if (!side_.has_codes()) return;
      const float factor =
          KeyScale::of(side_.call.args, work.sequence.batch, work.kv_head).in_loader;
      if (!kValues && any_lane(factor != 1)) {
        return expand_job<DType::kF8E4M3>(
            work, [=](const auto& run, int i) { return scaled_pair(run, i, factor); });
      }
      by_stored_type(side_.dtype(), [&]<DType kType> {
        expand_job<kType>(work, [](const auto& run, int i) { return run.pair(i); });
      });
    });
  }

 private:
  static constexpr int kColumns = Side<kValues>::kColumns;
  using Tile = SharedTile<kTileKeys, kValues ? kOutputColumns : kHeadDim>;

  WAVEATTN_FN auto ring() const {
    if constexpr (kValues) {
      return shared_.value_signals.ring();
    } else {
      return shared_.key_signals.ring();
    }
  }

  // A thread takes a block at a time, with the same of eight keys side by side, which store without
  // conflicts. Of fp8 it takes a chunk, and its neighbours the rest of the row.
  template <DType kType, class PairOf>
  WAVEATTN_FN void expand_job(const Work& work, PairOf pair_of) {
    constexpr bool kIsFp8 = kType == DType::kF8E4M3;
    constexpr int kCount = kIsFp8 ? kChunkColumns : kBlockValues, kSideBySide = kIsFp8 ? 1 : 8;
    constexpr int kPassColumns = lesser(kColumns, 2 * kPanelColumns),
                  kAbreast = kPassColumns / kCount;
    // A thread's keys lie a whole number of the swizzle's repeats apart.
    constexpr int kKeyStep = kGroupThreads / kAbreast, kRounds = divide_up(kTileKeys, kKeyStep);
    static_assert(kExpanders == 0 || kRounds * kKeyStep == kTileKeys);
    using Codes = Run<kType, kCount>;

    const u32 thread = pinned(threadIdx.x) % kGroupThreads, pitch = codes_.layout.pitch;
    const int key = thread / (kSideBySide * kAbreast) * kSideBySide + thread % kSideBySide;
    const int first = thread / kSideBySide % kAbreast * kCount;
    const typename Codes::Place place(
        shared_address(codes_.slots) + key * pitch + side_.lead(work.kv_head), first);
    Tile* tiles =
        kValues ? reinterpret_cast<Tile*>(shared_.values) : reinterpret_cast<Tile*>(shared_.keys);
    const u32 own_chunk = pinned(shared_address(&tiles->chunk(key, first / kChunkColumns)));

    const auto expand_pass = [&](u32 from, u32 to, int count) {
      // Later reads are in flight behind each write.
      constexpr int kAhead = lesser(kIsFp8 ? 4 : 1, kRounds);
      Codes runs[kRounds];
#pragma unroll
      for (int round = -kAhead; round < kRounds; ++round) {
        if (const int later = round + kAhead; later < kRounds) {
          runs[later] = {place, from + later * kKeyStep * pitch, count};
        }
#pragma unroll
        for (int i = 0; round >= 0 && i < kCount; i += kChunkColumns) {
          const auto pair = [&](int n) { return pair_of(runs[round], i + 2 * n); };
          const u32 chunk = (to ^ i * sizeof(u16)) + round * kKeyStep * sizeof(tiles->panels[0][0]);
          in_shared<Chunk>(chunk) = {pair(0), pair(1), pair(2), pair(3)};
        }
      }
    };
    const int end = warp_uniform(work.route.steps.end);
#pragma unroll 1
    for (int step = warp_uniform(work.route.steps.begin); step < end;
         step += side_.call.tiling.stride) {
      codes_.ring.consumer_wait_for_full(codes_.state);
      if constexpr (!kValues) shared_.note_of(tiles_) = shared_.mixed().note_of(codes_.state);
      ring().producer_wait_for_empty(tiles_);
#pragma unroll 1
      for (int done = 0; done < kColumns; done += kPassColumns) {
        if (kColumns > kPassColumns && first + done >= side_.width()) break;
        expand_pass(codes_.state.stage * codes_.layout.slot_bytes + row_bytes(kType, done),
                    own_chunk + tiles_.stage * sizeof(Tile) + done * kTileKeys * sizeof(u16),
                    kValues ? kCount : side_.width() - first - done);
      }
      // wgmma is not ordered after ordinary stores.
      fence_async_proxy();
      codes_.release();
      mbarrier_arrive_if(lane_index() == 0, ring().full_handle(tiles_));
      tiles_.step();
    }
  }

  const Side<kValues> side_;
  Shared& shared_;
  CodeRing codes_;
  RingState<kValues ? kValueStages : kKeyStages> tiles_ = {0, 0};
};

}  // namespace waveattn
