// What a general kernel does to a tile of dot products: the scale, the cap, ALiBi and the masks.
#pragma once

#include "common/scores.hpp"
#include "cuda/attention/hiding.hpp"

namespace waveattn {

// Each warp keeps its own 16 rows' terms in shared memory, and copies their entries of a dense mask
// there a tile ahead. So none of this needs a barrier, or a register between tiles.
class ScoreRules {
 public:
  WAVEATTN_FN ScoreRules(const Call& call, Shared& shared, int consumer)
      : call_(call), args_(call.args), rows_(shared.staged_rows()), consumer_(consumer) {}

  WAVEATTN_FN void begin_job(const Work& work) const {
    if (!args_.mask.address && !args_.alibi_slopes.address) return;
    const int half = lane_index() % 2;
    const Row row(call_.tiling, work, consumer_, accumulator_row(half));
    // A row that does not exist has the entries of one that does.
    const RowTerms terms = {
        row_address(args_.mask, work.sequence.batch, row.exists ? row.query : 0, row.head),
        args_.alibi_slopes.address ? alibi_slope(args_, work.sequence, row.head) : 0,
        Visibility(args_, work.sequence, false).position_of(row.query)};
    // The quad must be done with the last job's terms, and then see these.
    syncwarp();
    if (lane_index() % 4 < 2) own_row(half).terms() = terms;
    syncwarp();
  }

  // Starts to copy the entries that `apply` will need for the next tile.
  WAVEATTN_FN void prepare(const Work& work, Stop next) const {
    if (!next.is_masked || !is_staged(work, next)) return;
    // The quad must have read the last tile's entries.
    syncwarp();
    by_entry_type([&]<class Entry>(Entry) {
      constexpr int kBytes = kTileKeys * sizeof(Entry), kQuadBytes = 4 * sizeof(Chunk);
      const int own = lane_index() % 4 * sizeof(Chunk);
#pragma unroll
      for (int half = 0; half < 2 && kBytes <= kStagedBytes; ++half) {
        StagedRow& row = own_row(half);
        const u64 from = row.terms().mask_address + (next.tile * u32{kBytes} + own);
#pragma unroll
        for (int at = 0; at < kBytes; at += kQuadBytes) {
          if (at + kQuadBytes <= kBytes || at + own < kBytes) {
            cp_async_16(row.bytes + own + at, from + at);
          }
        }
      }
    });
  }

  WAVEATTN_FN void apply(Scores& scores, const Work& work, Stop stop) const {
    // What the scores have yet to be multiplied by, which the first addition takes along.
    float scale = call_.tiling.modifies_scores ? args_.scale : 1;
    if (args_.softcap != 0) cap(scores), scale = 1;
    if (args_.alibi_slopes.address) add_alibi(scores, stop, scale), scale = 1;
    if (stop.is_masked && adds_mask(args_)) {
      add_mask(scores, work, stop, scale);
    } else if (scale != 1) {
      scores.for_each([&](float& score, int, int) { score *= scale; });
    }
    if (!stop.is_masked) return;
    if (args_.mask.address && !adds_mask(args_)) {
      combine<u8>(scores, work, stop,
                  [](float score, u8 keep) { return keep ? score : -kInfinity; });
    }
#pragma unroll 1
    for (const Pattern& pattern : args_.masks.patterns) {
      if (pattern.entries.address)
        hide_by_pattern(scores, pattern, call_, work, consumer_, stop.tile);
    }
  }

 private:
  // The two rows of each eight lanes lie four apart, and so in different banks.
  WAVEATTN_FN StagedRow& own_row(int half) const {
    const int quad = lane_index() / 4, warp = consumer_ * 4 + warp_in_group();
    return rows_[warp * 16 + half * 8 + quad % 2 * 4 + quad / 2];
  }

  template <class Visitor>
  WAVEATTN_FN void by_entry_type(Visitor visit) const {
    const int bytes = size_of(args_.mask_dtype);
    bytes == sizeof(u16) ? visit(u16{}) : bytes == sizeof(u8) ? visit(u8{}) : visit(float{});
  }

  WAVEATTN_FN bool is_staged(const Work& work, Stop stop) const {
    return kStagedBytes > 0 && call_.tiling.stages_mask &&
           keys_of(stop.tile).end <= warp_uniform(work.sequence.keys.count);
  }

  // Scores are mostly far below the cap, and then no lane needs the exponential form.
  WAVEATTN_FN void cap(Scores& scores) const {
    const float cap = args_.softcap, inverse = fast_reciprocal(cap);
    float largest[2] = {0, 0};
    scores.for_each([&](float& score, int half, int) {
      score *= args_.scale;
      largest[half] = float_max(largest[half], float_abs(score));
    });
    if (any_lane(float_max(largest[0], largest[1]) * inverse >= kSoftCapSeriesLimit)) {
      scores.for_each([&](float& score, int, int) { score = soft_cap(score, cap, inverse); });
    } else {
      scores.for_each([&](float& score, int, int) { score = soft_cap_by_series(score, inverse); });
    }
  }

  WAVEATTN_FN void add_alibi(Scores& scores, Stop stop, float scale) const {
    const RowTerms rows[2] = {own_row(0).terms(), own_row(1).terms()};
    const int key = keys_of(stop.tile).begin + Scores::first_column();
    scores.for_each([&](float& score, int half, int step) {
      const float distance = Visibility::distance(rows[half].position, key, step);
      score = fmaf(score, scale, -rows[half].alibi_slope * distance);
    });
  }

  WAVEATTN_FN void add_mask(Scores& scores, const Work& work, Stop stop, float scale) const {
    if (args_.mask_dtype == DType::kF32) {
      combine<float>(scores, work, stop,
                     [&](float score, float bias) { return fmaf(score, scale, bias); });
    } else {
      combine<u16>(scores, work, stop, [&](float score, u16 bias) {
        return fmaf(score, scale, widen_half(bias, kDtype));
      });
    }
  }

  // Replaces each score with `with(score, its entry in the mask)`. A key that does not exist has
  // the entry of one that does, and the band hides it.
  template <class Entry, class With>
  WAVEATTN_FN void combine(Scores& scores, const Work& work, Stop stop, With with) const {
    if (kTileKeys * sizeof(Entry) <= kStagedBytes && is_staged(work, stop)) {
      cp_async_wait_all();
      // Each lane has copied entries for the others of its quad.
      syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u8* row = own_row(half).bytes + Scores::first_column() * sizeof(Entry);
#pragma unroll
        for (int i = 0; i < Scores::kPerRow; i += 2) {
          const auto [low, high] = load_pair<Entry>(row + Scores::column_step(i) * sizeof(Entry));
          scores.at(half, i) = with(scores.at(half, i), low);
          scores.at(half, i + 1) = with(scores.at(half, i + 1), high);
        }
      }
      return;
    }
    const int key = keys_of(stop.tile).begin + Scores::first_column(),
              count = work.sequence.keys.count;
    const u64 start[2] = {own_row(0).terms().mask_address, own_row(1).terms().mask_address};
    const i64 stride = args_.mask.element;
    if (stride == sizeof(Entry) && keys_of(stop.tile).end <= count) {
      const u64 offset = byte_offset(key, sizeof(Entry));
      combine_in_batches<kLoadsAtOnce>(scores, with, [&](int half, int step) {
        return load_global<Entry>(start[half] + offset + step * sizeof(Entry));
      });
    } else if (count > 0) {
      combine_in_batches<kLoadsAtOnce / 2>(scores, with, [&](int half, int step) {
        const int own = lesser<int>(pinned(u32(key)) + step, count - 1);
        return load_global<Entry>(start[half] + byte_offset(own, stride));
      });
    }
  }

  // The entries of a whole tile at once would spill.
  static constexpr int kLoadsAtOnce = 16;

  template <int kBatch, class With, class EntryOf>
  WAVEATTN_FN static void combine_in_batches(Scores& scores, With with, EntryOf entry_of) {
#pragma unroll
    for (int first = 0; first < 2 * Scores::kPerRow; first += kBatch) {
      const int count = lesser(kBatch, 2 * Scores::kPerRow - first);
      decltype(entry_of(0, 0)) entries[kBatch];
#pragma unroll
      for (int n = 0; n < count; ++n) {
        entries[n] = entry_of(n % 2, Scores::column_step((first + n) / 2));
      }
#pragma unroll
      for (int n = 0; n < count; ++n) {
        float& score = scores.at(n % 2, (first + n) / 2);
        score = pinned(with(score, entries[n]));
      }
      scheduling_fence();
    }
  }

  template <class Entry>
  WAVEATTN_FN static auto load_pair(const u8* address) {
    struct alignas(2 * sizeof(Entry)) Pair {
      Entry low, high;
    };
    return *reinterpret_cast<const Pair*>(address);
  }

  const Call& call_;
  const AttentionArgs& args_;
  StagedRow* rows_;
  int consumer_;
};

}  // namespace waveattn
