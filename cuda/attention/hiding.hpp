// Hides the keys that the band and the patterns hide.
#pragma once

#include "common/masks.hpp"
#include "cuda/attention/shared.hpp"

namespace waveattn {

// Hides the keys outside each row's band. It selects, so a hidden NaN has no effect.
WAVEATTN_FN void hide_outside_band(Scores& scores, const Call& call, const Work& work, int consumer,
                                   int tile) {
  const RowPair rows(call, work, consumer);
  const Visibility visibility(call.args, work.sequence, kGeneral);
  const Range seen[2] = {visibility.seen_by(rows[0].query), visibility.seen_by(rows[1].query)};
  const int key = first_scored_key(tile);
  if ((tile + 1) * kTileKeys > work.unmasked.end) {
    const int end[2] = {greater(seen[0].end, 0) - key, greater(seen[1].end, 0) - key};
    scores.for_each([&](float& score, int half, int step) {
      if (step >= end[half]) score = -kInfinity;
    });
  }
  if (tile * kTileKeys < work.unmasked.begin) {
    const int begin[2] = {seen[0].begin - key, seen[1].begin - key};
    scores.for_each([&](float& score, int half, int step) {
      if (step < begin[half]) score = -kInfinity;
    });
  }
}

// Whether no query of the sequence sees a key, so that its value may be anything.
WAVEATTN_FN bool is_unseen_key(const Call& call, const Work& work, int key) {
  if (!work.clean.contains(key)) return true;
  return kGeneral && call.tiling.has_key_mask && key < work.sequence.keys.count &&
         !key_masks_keep(call.args, work.sequence, work.first_head, call.tiling.packed_heads, key);
}

// Rows and keys that do not exist read one that does, and are dropped or hidden later.
WAVEATTN_FN void hide_by_pattern(Scores& scores, const Pattern& pattern, const Call& call,
                                 const Work& work, int consumer, int tile) {
  const int origin = first_key_of(pattern, work.sequence), last_key = work.sequence.keys.count - 1;
  if (lesser((tile + 1) * kTileKeys - 1, last_key) < greater(origin, 0)) return;
  const int first = first_scored_key(tile) - origin, last = last_key - origin;
  u32 hidden[2] = {0, 0};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row(call.tiling, work, consumer, own_row(half));
    const u64 start = pattern_row(pattern, work.sequence, row.exists ? row.query : 0, row.head);
    // The addresses of a whole tile at once would spill.
#pragma unroll 4
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const int key = first + Scores::column_step(i);
      const bool kept = pattern_keeps(pattern, start, clamped(key, 0, last) / pattern.keys);
      hidden[half] |= u32{!kept && key >= 0} << i;
    }
  }
  scores.for_each([&](float& score, int half, int step) {
    if (hidden[half] >> (step / 8 * 2 + step % 2) & 1) score = -kInfinity;
  });
}

}  // namespace waveattn
