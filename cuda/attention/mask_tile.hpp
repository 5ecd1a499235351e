// A tile of the dense mask on its way through shared memory, where each consumer has one slot.
#pragma once

#include "cuda/attention/shared.hpp"

namespace waveattn {

// Its panels are swizzled as a `SharedTile`'s are. It has no rows for the tokens or the heads that
// the mask treats alike.
struct MaskTile {
  static constexpr int kRowBytes = kPanelChunks * sizeof(Chunk);
  static constexpr int kPanelBytes = kGroupRows * kRowBytes;

  const Call& call;
  u8* bytes;

  WAVEATTN_FN MaskTile(const Call& call, Shared& shared, int consumer)
      : call(call),
        bytes(reinterpret_cast<u8*>(shared.keys + call.key_stages()) +
              consumer * kGroupRows * kMaskBytes) {}

  WAVEATTN_FN int heads() const { return call.args.mask.head ? call.tiling.packed_heads : 1; }
  WAVEATTN_FN int tokens() const { return call.args.mask.token ? call.tiling.group_tokens : 1; }

  // Where a consumer's row has its entries. A spare one has the last token's.
  WAVEATTN_FN int row_of(int own) const {
    const int token = own * call.tiling.packed_heads_reciprocal >> 16;
    const int head = own - token * call.tiling.packed_heads;
    return lesser(token, tokens() - 1) * heads() + lesser(head, heads() - 1);
  }

  // For entries of 16 bits. `row` is `row_of(to.own_row())`.
  WAVEATTN_FN void load(Probabilities& to, int row) const {
    to.load(*reinterpret_cast<SharedTile<kGroupRows, kOwnKeys>*>(bytes), row);
  }

  // Replaces each score with `with(score, its entry)`.
  template <class Entry, class With>
  WAVEATTN_FN void combine(Scores& scores, With with) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(accumulator_row(half));
      const u32 first =
          row * kRowBytes + (row % 8 * sizeof(Chunk) ^ Scores::first_column() * sizeof(Entry));
#pragma unroll
      for (int i = 0; i < Scores::kPerRow; i += 2) {
        const u32 along = Scores::column_step(i) * sizeof(Entry);
        const u8* at = bytes + (first ^ along % kRowBytes) + along / kRowBytes * kPanelBytes;
        const auto [low, high] = read_pair(reinterpret_cast<const Entry*>(at));
        scores.at(half, i) = with(scores.at(half, i), low);
        scores.at(half, i + 1) = with(scores.at(half, i + 1), high);
      }
    }
  }

 private:
  // Each is one load, and an instruction or none for each entry.
  WAVEATTN_FN static float2 read_pair(const float* at) {
    return *reinterpret_cast<const float2*>(at);
  }
  WAVEATTN_FN static float2 read_pair(const u16* at) {
    return widen_pair(*reinterpret_cast<const u32*>(at), kDtype);
  }
  WAVEATTN_FN static uint2 read_pair(const u8* at) {
    const u32 pair = pinned(u32{*reinterpret_cast<const u16*>(at)});
    return {pair & 0xff, pair & 0xff00};
  }
};

// A warp fills the consumers' slots. Entries outside the mask arrive as zeros.
struct MaskLoader {
  const Call& call;
  Shared& shared;
  u32 phase = 0;

  WAVEATTN_FN void load(const Work& work, int tile) {
    const Rows& mask = call.args.mask;
    const int size = static_cast<int>(mask.element), row_bytes = kTileKeys * size;
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers && lane_index() == 0; ++consumer) {
      const MaskTile to(call, shared, consumer);
      const auto ring = shared.mask_signals[consumer].ring();
      const auto for_each_panel = [&](auto copy) {
        const int query = work.first_query + consumer * call.tiling.group_tokens;
        BoxOrigin at = {tile * kTileKeys, mask.head ? work.first_head : 0, mask.token ? query : 0,
                        mask.batch ? work.sequence.batch : 0};
#pragma unroll 1
        for (int done = 0; done < row_bytes; done += to.kRowBytes) {
          copy(to.bytes + done * kGroupRows, at);
          at.x += to.kRowBytes >> size / 2;
        }
      };
      // The slot comes free only a tile before it is needed again.
      for_each_panel([&](u8*, BoxOrigin at) { tma_prefetch(call.maps.mask, at); });
      ring.producer_wait_for_empty({0, phase}, to.tokens() * to.heads() * row_bytes);
      for_each_panel([&](u8* panel, BoxOrigin at) {
        tma_load(panel, call.maps.mask, at, ring.full_handle({0, phase}));
      });
    }
    syncwarp();
    ++phase;
  }
};

}  // namespace waveattn
