// The two ways to fill a ring's slot with queries, keys or values.
#pragma once

#include "cuda/attention/shared.hpp"

namespace waveattn {

// Where a key or its value is stored.
struct KeyPlace {
  int batch_or_page;
  int token;

  WAVEATTN_FN bool exists() const { return batch_or_page >= 0; }

  // A key past the sequence's end is in batch -1, which lies outside every tensor.
  WAVEATTN_FN static KeyPlace of(const Call& call, const Sequence& sequence, u32 key) {
    if (key >= static_cast<u32>(sequence.keys.count)) return {-1, 0};
    const Sequences& all = call.args.sequences;
    if (!all.block_table.address) {
      return {all.cu_seqlens_k.address ? 0 : sequence.batch,
              sequence.keys.first + static_cast<int>(key)};
    }
    const Divisor& page_size = call.args.page_size;
    return {safe_page(all, read_page(all, sequence.batch, key / page_size)),
            static_cast<int>(key % page_size)};
  }
};

// Decode keeps memory so busy that a miss in the block table takes longer than a tile.
WAVEATTN_FN void prefetch_page_number(const Call& call, const Sequence& sequence, u32 key) {
  const Table& table = call.args.sequences.block_table;
  if (!table.address || key >= static_cast<u32>(sequence.keys.count)) return;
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
  const Call& call;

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

  // Each lane loads one box: the whole tile, or a part of it that lies within one page.
  WAVEATTN_FN u32 own_key(u32 tile) const {
    return own_row() < kTileKeys ? tile * kTileKeys + own_row() : kFar;
  }

  template <bool kValues, class Tile, class Ring>
  WAVEATTN_FN void load_keys(Tile& to, Ring ring, typename Ring::State& state, KeyPlace place,
                             int kv_head) const {
    const int row = own_row();
    // Only a copy can mark the slot full, so a tile without keys takes one too.
    const bool loads = place.exists() || lane_index() == 0;
    const BoxOrigin origin = {0, kv_head, place.token, place.batch_or_page};
    const Columns columns = kValues ? Columns::of_values(call) : Columns::of_keys(call);
    const int bytes =
        count_bits(lanes_where(loads)) * call.tiling.box_keys * columns.chunks * sizeof(Chunk);
    if (lane_index() == 0) ring.producer_wait_for_empty(state, bytes);
    // No lane may write the slot before lane 0 has seen it empty.
    syncwarp();
    if (loads) {
      columns.for_each_panel<Tile>(origin, [&](int panel, const TensorMap& map, BoxOrigin at) {
        if constexpr (kClusterSize == 1) {
          tma_load(to.panels[panel][row], map, at, ring.full_handle(state), policy());
        } else if (is_own(panel)) {
          tma_load_multicast(to.panels[panel][row], map, at, ring.full_handle(state),
                             (1 << kClusterSize) - 1, policy());
        }
      });
    }
    ring.template producer_signal_full<Transfer::kTma>(state);
  }

  // Starts the keys and values of one tile on their way to the L2 cache.
  WAVEATTN_FN void prefetch(const Sequence& sequence, int kv_head, int tile) const {
    const KeyPlace place = KeyPlace::of(call, sequence, own_key(tile));
    if (!place.exists()) return;
    const BoxOrigin origin = {0, kv_head, place.token, place.batch_or_page};
    prefetch_panels<KeyTile>(Columns::of_keys(call), origin);
    prefetch_panels<ValueTile>(Columns::of_values(call), origin);
  }

 private:
  WAVEATTN_FN int own_row() const { return lane_index() * call.tiling.box_keys; }

  // A cluster's blocks take the panels in turn, and each multicasts its own.
  WAVEATTN_FN static bool is_own(int panel) {
    return kClusterSize == 1 || panel % kClusterSize == cluster_rank();
  }

  WAVEATTN_FN CachePolicy policy() const { return CachePolicy(call.tiling.evicts_keys_first); }

  template <class Tile>
  WAVEATTN_FN void prefetch_panels(const Columns& columns, BoxOrigin origin) const {
    columns.for_each_panel<Tile>(origin, [&](int panel, const TensorMap& map, BoxOrigin at) {
      if (is_own(panel)) tma_prefetch(map, at, policy());
    });
  }
};

// A whole warp group loads what TMA cannot address: any strides, alignment and page size. Each warp
// has a quarter of the rows, and each of its lanes finds one of those.
struct GatherLoader {
  const Call& call;

  template <class Ring>
  WAVEATTN_FN void load_queries(QueryTile& to, Ring ring, typename Ring::State& state,
                                const Work& work, int row_group) const {
    const AttentionArgs& args = call.args;
    const Row row(call.tiling, work, row_group, first_row<kGroupRows>() + lane_index());
    const int token = work.sequence.queries.first + row.query;
    const u64 address = row.exists ? row_address(args.q, work.sequence.batch, token, row.head) : 0;
    gather<kHeadDim>(to, ring, state, address, args.q, args.head_dim, args.grid.wide_q);
  }

  WAVEATTN_FN u32 own_key(u32 tile) const {
    const u32 key = tile * kTileKeys + first_row<kTileKeys>() + lane_index();
    return lane_index() < kTileKeys / kWarps ? key : kFar;
  }

  template <bool kValues, class Tile, class Ring>
  WAVEATTN_FN void load_keys(Tile& to, Ring ring, typename Ring::State& state, KeyPlace place,
                             int kv_head) const {
    const AttentionArgs& args = call.args;
    const Rows& rows = kValues ? args.v : args.k;
    const u64 address =
        place.exists() ? row_address(rows, place.batch_or_page, place.token, kv_head) : 0;
    gather<kValues ? kValueColumns : kHeadDim>(to, ring, state, address, rows,
                                               kValues ? args.head_dim_v : args.head_dim,
                                               kValues ? args.grid.wide_v : args.grid.wide_k);
  }

 private:
  static constexpr int kWarps = kGroupThreads / kWarpThreads;

  template <int kRows>
  WAVEATTN_FN static int first_row() {
    return warp_in_group() * (kRows / kWarps);
  }

  // Eight lanes copy each row. One whose address is 0, and the columns from `width` to `kWidth`,
  // become zeros.
  template <int kWidth, int kRows, int kColumns, class Ring>
  WAVEATTN_FN static void gather(SharedTile<kRows, kColumns>& to, Ring ring,
                                 typename Ring::State& state, u64 own_address, const Rows& rows,
                                 int width, bool is_wide) {
    constexpr int kRowsAtOnce = kWarpThreads / kPanelChunks;
    static_assert(kRows % (kWarps * kRowsAtOnce) == 0 && kRows <= kGroupThreads);
    static_assert(!kGeneral || kWidth % kPanelColumns == 0);
    // Calls `copy(chunk, its row's address, its first column, the elements from there on)`.
    const auto for_each_chunk = [&]<int kUnroll>(auto copy) {
      const int first = lane_index() % kPanelChunks;
#pragma unroll 1
      for (int lane = lane_index() / kPanelChunks; lane < kRows / kWarps; lane += kRowsAtOnce) {
        const u64 address = from_lane(own_address, lane);
        Chunk* chunk = &to.chunk(first_row<kRows>() + lane, first);
#pragma unroll kUnroll
        for (int panel = 0; panel < kWidth / kPanelColumns; ++panel) {
          const int column = panel * kPanelColumns + first * kChunkColumns;
          copy(chunk[panel * kRows * kPanelChunks], address, column, address ? width - column : 0);
        }
      }
    };
    ring.producer_wait_for_empty(state);
    if (is_wide) {
      for_each_chunk.template operator()<4>([&](Chunk& chunk, u64 address, int column, int count) {
        // Even a copy of nothing needs a valid address.
        cp_async_16(&chunk, count > 0 ? address + column * sizeof(u16) : rows.address,
                    clamped(count, 0, kChunkColumns) * sizeof(u16));
      });
    } else {
      for_each_chunk.template operator()<1>([&](Chunk& chunk, u64 address, int column, int count) {
        copy_elements(chunk, address + byte_offset(pinned(u32(column)), rows.element), rows.element,
                      count);
      });
    }
    ring.template producer_signal_full<Transfer::kCpAsync>(state);
  }

  WAVEATTN_FN static void copy_elements(Chunk& to, u64 from, i64 stride, int count) {
    const auto next = [&]() -> u32 {
      const u32 element = count-- > 0 ? load_global<u16>(from) : 0;
      from = pinned(from + stride);
      return element;
    };
    const auto pair = [&] {
      const u32 low = next();
      return low | next() << 16;
    };
    // The addresses of all eight at once would spill.
#pragma unroll 1
    for (int half = 0; half < 2; ++half) reinterpret_cast<uint2*>(&to)[half] = {pair(), pair()};
  }
};

}  // namespace waveattn
