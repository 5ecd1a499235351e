// Fills a ring's slot with queries, keys or values by TMA.
#pragma once

#include "cuda/attention/key_place.hpp"

namespace waveattn {

// Decode keeps memory so busy that a miss in the block table takes longer than a tile.
WAVEATTN_FN void prefetch_later_page_number(const Call& call, const Sequence& sequence, u32 key) {
  constexpr u32 kTilesAhead = 3;
  key += kTilesAhead * call.tiling.stride * kTileKeys;
  const Table& table = call.args.sequences.block_table;
  if (key >= static_cast<u32>(sequence.keys.count)) return;
  prefetch_global(entry_address(table, sequence.batch, key / call.args.page_size));
}

// The columns of a tensor that one ring holds.
struct Columns {
  const PanelMaps& maps;
  int first;
  int chunks;

  WAVEATTN_FN static Columns of_queries(const Call& call) {
    return {call.maps.q, 0, chunks_of(call.args.head_dim)};
  }

  WAVEATTN_FN static Columns of_keys(const Call& call) {
    return {call.maps.k, kFirstKeyColumn, chunks_of(call.args.head_dim - kFirstKeyColumn)};
  }

  WAVEATTN_FN static Columns of_values(const Call& call) {
    if (kLatent) return {call.maps.k, 0, kValueChunks};
    return {call.maps.v, 0, chunks_of(call.args.head_dim_v)};
  }

  // Calls `copy(panel, map, origin)`, given the origin of column 0.
  template <class Tile, class Copy>
  WAVEATTN_FN void for_each_panel(BoxOrigin origin, Copy copy) const {
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int left = chunks - panel * kPanelChunks;
      origin.x = first + panel * kPanelColumns;
      if (left > 0) copy(panel, left < kPanelChunks ? maps.last : maps.whole, origin);
    }
  }
};

// One warp loads with TMA. A tile's rows past its sequence's end hold anything: consumers mask
// those keys, clear those values and drop those queries.
struct TmaLoader {
  static constexpr bool kLoadsMasks = true;

  const Call& call;

  WAVEATTN_FN void begin_job() const {}

  template <class Ring>
  WAVEATTN_FN void load_queries(QueryTile& to, Ring ring, typename Ring::State& state,
                                const Work& work, int row_group) const {
    if (lane_index() == 0) {
      const int query = work.first_query + row_group * call.tiling.group_tokens;
      const int batch = call.args.sequences.cu_seqlens_q.address ? 0 : work.sequence.batch;
      const BoxOrigin origin = {0, work.first_head, work.sequence.queries.first + query, batch};
      const Columns columns = Columns::of_queries(call);
      // The slot may come free only just before it is needed again.
      columns.for_each_panel<QueryTile>(
          origin, [](int, const TensorMap& map, BoxOrigin at) { tma_prefetch(map, at); });
      const int rows = call.tiling.group_tokens * call.tiling.packed_heads;
      ring.producer_wait_for_empty(state, rows * columns.chunks * sizeof(Chunk));
      columns.for_each_panel<QueryTile>(origin, [&](int panel, const TensorMap& map, BoxOrigin at) {
        tma_load(to.panels[panel], map, at, ring.full_handle(state));
      });
    }
    syncwarp();
    ring.template producer_signal_full<Transfer::kTma>(state);
  }

  template <bool kValues, class Tile, class Ring>
  WAVEATTN_FN void load_keys(Tile& to, Ring ring, typename Ring::State& state, const Work& work,
                             int tile) const {
    const Columns columns = kValues ? Columns::of_values(call) : Columns::of_keys(call);
    const int box_bytes = call.tiling.box_keys * columns.chunks * sizeof(Chunk);
    const auto copy_box = [&](int row, KeyPlace place) {
      const BoxOrigin origin = {0, work.kv_head, place.token, place.batch_or_page};
      columns.for_each_panel<Tile>(origin, [&](int panel, const TensorMap& map, BoxOrigin at) {
        if constexpr (kClusterSize == 1) {
          tma_load(to.panels[panel][row], map, at, ring.full_handle(state), policy());
        } else if (is_own(panel)) {
          tma_load_multicast(to.panels[panel][row], map, at, ring.full_handle(state),
                             (1 << kClusterSize) - 1, policy());
        }
      });
    };
    fill<kValues>(ring, state, work, tile, box_bytes, copy_box);
  }

  template <bool kValues>
  WAVEATTN_FN void load_codes(CodeRing& to, const Work& work, int tile) const {
    // Unlike a box, a run must end with its tensor.
    const Sequences& all = call.args.sequences;
    const bool may_end = to.layout.is_one_run && !all.block_table.address;
    const int keys =
        clamped(may_end ? all.len_k - tile * kTileKeys : kFar, 1, call.tiling.box_keys);
    const int bytes = divide_up(keys * to.layout.pitch, sizeof(Chunk)) * sizeof(Chunk);
    fill<kValues>(to.ring, to.state, work, tile, bytes, [&](int row, KeyPlace place) {
      Mbarrier* landed = to.ring.full_handle(to.state);
      if (to.layout.is_one_run) {
        const u64 from = row_address(Side<kValues>{call}.rows(), greater(place.batch_or_page, 0),
                                     place.token, work.kv_head);
        return bulk_load(to.row(row), from, bytes, landed, policy());
      }
      tma_load(to.row(row), code_map<kValues>(), code_origin<kValues>(place, work.kv_head), landed,
               policy());
    });
  }

  // Starts the keys and values of one tile on their way to the L2 cache.
  WAVEATTN_FN void prefetch(const Sequence& sequence, int kv_head, int tile) const {
    const KeyPlace place = KeyPlace::of(call, sequence, own_key(tile));
    if (!place.exists()) return;
    prefetch_side<false, KeyTile>(Columns::of_keys(call), place, kv_head);
    prefetch_side<true, ValueTile>(Columns::of_values(call), place, kv_head);
  }

 private:
  // Calls `copy_box(its first row, that key's place)` for each box of a tile, once the slot is
  // empty.
  template <bool kValues, class Ring, class CopyBox>
  WAVEATTN_FN void fill(Ring ring, typename Ring::State& state, const Work& work, int tile,
                        int box_bytes, CopyBox copy_box) const {
    // Only a copy can mark the slot full, so a tile without keys takes one too.
    if (!call.args.sequences.block_table.address) {
      // This warp shares its scheduler with consumers, which every instruction here holds up.
      if (elect_lane()) {
        ring.producer_wait_for_empty(state, box_bytes);
        copy_box(0, KeyPlace::of(call, work.sequence, tile * kTileKeys, 0));
      }
    } else {
      // Each lane loads a part of the tile that lies within one page.
      const KeyPlace place = KeyPlace::of(call, work.sequence, own_key(tile));
      const bool loads = place.exists() || lane_index() == 0;
      const int bytes = count_bits(lanes_where(loads)) * box_bytes;
      if (lane_index() == 0) ring.producer_wait_for_empty(state, bytes);
      // No lane may write the slot before lane 0 has seen it empty.
      syncwarp();
      if (loads) copy_box(own_row(), place);
      if (!kValues && (kGeneral || kRowGroups == 1))
        prefetch_later_page_number(call, work.sequence, own_key(tile));
    }
    syncwarp();
    ring.template producer_signal_full<Transfer::kTma>(state);
  }

  template <bool kValues>
  WAVEATTN_FN const TensorMap& code_map() const {
    return kValues ? call.maps.v.whole : call.maps.k.whole;
  }

  // Such a map counts pairs of bytes, and a box must begin on a boundary of 16.
  template <bool kValues>
  WAVEATTN_FN BoxOrigin code_origin(KeyPlace place, int kv_head) const {
    const u32 head_bytes = Side<kValues>{call}.codes().head_bytes;
    const int x = kv_head * head_bytes / sizeof(Chunk) * kChunkColumns;
    return {x, head_bytes ? 0 : kv_head, place.token, place.batch_or_page};
  }

  WAVEATTN_FN int own_row() const { return lane_index() * call.tiling.box_keys; }
  WAVEATTN_FN u32 own_key(u32 tile) const {
    return own_row() < kTileKeys ? tile * kTileKeys + own_row() : kFar;
  }

  // A cluster's blocks take the panels in turn, and each multicasts its own.
  WAVEATTN_FN static bool is_own(int panel) {
    return kClusterSize == 1 || panel % kClusterSize == cluster_rank();
  }

  WAVEATTN_FN CachePolicy policy() const { return CachePolicy(call.tiling.evicts_keys_first); }

  template <bool kValues, class Tile>
  WAVEATTN_FN void prefetch_side(const Columns& columns, KeyPlace place, int kv_head) const {
    if (const Side<kValues> side{call}; side.has_codes()) {
      if (side.codes().is_one_run) return;
      return tma_prefetch(code_map<kValues>(), code_origin<kValues>(place, kv_head), policy());
    }
    const BoxOrigin origin = {0, kv_head, place.token, place.batch_or_page};
    columns.for_each_panel<Tile>(origin, [&](int panel, const TensorMap& map, BoxOrigin at) {
      if (is_own(panel)) tma_prefetch(map, at, policy());
    });
  }
};

}  // namespace waveattn
