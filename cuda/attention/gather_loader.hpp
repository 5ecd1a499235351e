// Fills a ring's slot with what TMA cannot address: any strides, alignment and page size.
#pragma once

#include "cuda/attention/key_place.hpp"

namespace waveattn {

// One warp loads. Each lane finds one row in every 32, and eight lanes then copy each row.
struct GatherLoader {
  static constexpr bool kLoadsMasks = false;
  static constexpr int kKeyRuns = divide_up(kTileKeys, kWarpThreads);

  const Call& call;
  // A load would queue behind a tile's copies, so the block table is read before those, for the
  // tile that is likely to follow.
  int slots[kKeyRuns];
  int tile_of_slots;

  WAVEATTN_FN void begin_job() { tile_of_slots = -1; }

  template <class Ring>
  WAVEATTN_FN void load_queries(QueryTile& to, Ring ring, typename Ring::State& state,
                                const Work& work, int row_group) const {
    const AttentionArgs& args = call.args;
    u64 addresses[divide_up(kQueryRows, kWarpThreads)];
#pragma unroll
    for (int run = 0; run * kWarpThreads < kQueryRows; ++run) {
      const Row row(call.tiling, work, row_group, run * kWarpThreads + lane_index());
      const int token = work.sequence.queries.first + row.query;
      addresses[run] = row.exists ? row_address(args.q, work.sequence.batch, token, row.head) : 0;
    }
    gather<kHeadDim>(to, ring, state, addresses, args.q, args.head_dim, args.grid.wide_q);
  }

  template <bool kValues, class Tile, class Ring>
  WAVEATTN_FN void load_keys(Tile& to, Ring ring, typename Ring::State& state, const Work& work,
                             int tile) {
    const Side<kValues> side{call};
    u64 addresses[kKeyRuns];
    find_keys(addresses, side.rows(), work, tile);
    gather<side.kColumns>(to, ring, state, addresses, side.rows(), side.width(), side.is_wide());
  }

  // A piece may begin before its row, but cannot leave the allocation, which is aligned. Absent
  // keys, and what follows a row, become zeros.
  template <bool kValues>
  WAVEATTN_FN void load_codes(CodeRing& to, const Work& work, int tile) {
    const Side<kValues> side{call};
    u64 addresses[kKeyRuns];
    find_keys(addresses, side.rows(), work, tile);
    const int lead = side.lead(work.kv_head), end = lead + side.row_bytes();
    const int pitch = to.layout.pitch, piece_bytes = to.layout.piece_bytes;
    to.ring.producer_wait_for_empty(to.state);
    static_assert(kTileKeys % kWarpThreads == 0 || !kMixed);
#pragma unroll 1
    for (int run = 0; run < kTileKeys; run += kWarpThreads) {
      const u64 own = addresses[0];
      const auto copy_pieces = [&]<int kBytes> {
        constexpr int kRowLanes = 4, kRows = kWarpThreads / kRowLanes;
#pragma unroll 1
        for (int row = lane_index() / kRowLanes; row < kWarpThreads; row += kRows) {
          const u64 address = from_lane(own, row);
#pragma unroll 1
          for (int at = lane_index() % kRowLanes * kBytes; at < pitch; at += kRowLanes * kBytes) {
            cp_async<kBytes>(to.row(run + row) + at, address - lead + at,
                             address ? clamped(end - at, 0, kBytes) : 0);
          }
        }
      };
      if (piece_bytes == sizeof(Chunk)) {
        copy_pieces.template operator()<sizeof(Chunk)>();
      } else if (piece_bytes == sizeof(u32)) {
        copy_pieces.template operator()<sizeof(u32)>();
      } else {
#pragma unroll 1
        for (int at = 0; at < pitch; ++at) {
          const int shift = !is_quantised(side.dtype());
          const u64 address = own + byte_offset(at >> shift, side.rows().element) + (at & shift);
          to.row(run + lane_index())[at] = own && at < end ? load_global<u8>(address) : 0;
        }
      }
#pragma unroll
      for (int later = 1; later < kKeyRuns; ++later) addresses[later - 1] = addresses[later];
    }
    to.ring.producer_signal_full<Transfer::kCpAsync>(to.state);
  }

  // Starts the keys and values of one tile on their way to the L2 cache.
  WAVEATTN_FN void prefetch(const Sequence& sequence, int kv_head, int tile) {
    const AttentionArgs& args = call.args;
    if (!args.grid.wide_k || !args.grid.wide_v) return;
    read_slots(sequence, tile);
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
      const KeyPlace place = KeyPlace::of(call, sequence, own_key(tile, run), slots[run]);
      const auto prefetch_row = [&](auto side) {
        constexpr int kLineBytes = 128;
        const u64 row = row_address(side.rows(), place.batch_or_page, place.token, kv_head);
#pragma unroll 1
        for (int at = 0; at < side.row_bytes(); at += kLineBytes) {
          prefetch_global(row + at);
        }
      };
      if (place.exists()) prefetch_row(Side<false>{call}), prefetch_row(Side<true>{call});
    }
  }

 private:
  // A key that does not exist has the address 0.
  WAVEATTN_FN void find_keys(u64 (&addresses)[kKeyRuns], const Rows& rows, const Work& work,
                             int tile) {
    const Sequence sequence = work.sequence;
    if (tile != tile_of_slots) read_slots(sequence, tile);
    const u64 head = row_address(rows, 0, 0, work.kv_head);
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
      const KeyPlace place = KeyPlace::of(call, sequence, own_key(tile, run), slots[run]);
      const u64 row = pinned(head + byte_offset(place.batch_or_page, rows.batch) +
                             byte_offset(place.token, rows.token));
      addresses[run] = place.exists() ? row : 0;
    }
    read_slots(sequence, tile + call.tiling.stride);
  }

  WAVEATTN_FN static u32 own_key(u32 tile, int run) {
    return tile * kTileKeys + run * kWarpThreads + lane_index();
  }

  // A key past the end reads the last one's slot, so that no lane branches.
  WAVEATTN_FN void read_slots(const Sequence& sequence, int tile) {
    tile_of_slots = tile;
    const Sequences& all = call.args.sequences;
    if (!all.block_table.address || sequence.keys.count == 0) return;
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
      const u32 key = lesser<u32>(own_key(tile, run), sequence.keys.count - 1);
      slots[run] = read_page(all, sequence.batch, key / call.args.page_size);
    }
  }

  static constexpr int kRowsAtOnce = kWarpThreads / kPanelChunks;

  // Rows whose address is 0, and the columns from `width` to `kWidth`, become zeros.
  template <int kWidth, int kRows, int kColumns, class Ring, int kRuns>
  WAVEATTN_FN static void gather(SharedTile<kRows, kColumns>& to, Ring ring,
                                 typename Ring::State& state, u64 (&addresses)[kRuns],
                                 const Rows& rows, int width, bool is_wide) {
    constexpr int kPanels = kWidth / kPanelColumns;
    ring.producer_wait_for_empty(state);

    // Calls `copy(chunk, its row's address, its first column)`.
    const auto for_each_chunk = [&]<int kRowsUnrolled, int kPanelsUnrolled>(auto copy) {
      const int first = lane_index() % kPanelChunks;
#pragma unroll 1
      for (int run = 0; run < kRows; run += kWarpThreads) {
#pragma unroll kRowsUnrolled
        for (int step = 0; step < lesser(kWarpThreads, kRows - run); step += kRowsAtOnce) {
          const int lane = step + lane_index() / kPanelChunks;
          const u64 address = from_lane(addresses[0], lane);
          Chunk* chunk = &to.chunk(run + lane, first);
#pragma unroll kPanelsUnrolled
          for (int panel = 0; panel < kPanels; ++panel) {
            copy(chunk[panel * kRows * kPanelChunks], address,
                 panel * kPanelColumns + first * kChunkColumns);
          }
        }
#pragma unroll
        for (int later = 1; later < kRuns; ++later) addresses[later - 1] = addresses[later];
      }
    };
    if (is_wide && width == kWidth) {
      for_each_chunk.template operator()<4, kPanels>([&](Chunk& chunk, u64 address, int column) {
        cp_async_16(&chunk, address + column * sizeof(u16), address ? sizeof(Chunk) : 0);
      });
    } else {
      for_each_chunk.template operator()<1, 1>([&](Chunk& chunk, u64 address, int column) {
        const int count = address ? clamped(width - column, 0, kChunkColumns) : 0;
        address += byte_offset(column, rows.element);
        if (is_wide) return cp_async_16(&chunk, address, count * sizeof(u16));
        copy_elements(chunk, address, rows.element, count);
      });
      // wgmma is not ordered after ordinary stores. It is after `cp.async`, once that has reported
      // to the slot's barrier, on which FlashAttention-3 and FlashInfer rely too.
      if (!is_wide) fence_async_proxy();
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
