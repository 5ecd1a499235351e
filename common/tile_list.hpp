// The key tiles that a workgroup visits, where a survey of the masks has listed them.
//
// A list is its count, that many tiles, and one more that lies past every key.
#pragma once

#include "common/band.hpp"

namespace waveattn {

// A tile of keys, and what the masks do to it for each run of a workgroup's rows.
struct Visit {
  // Or more, if the runs would not cover the rows.
  static constexpr int kRunRows = 16;
  static constexpr int kMostRuns = 8;
  static constexpr u32 kAllRuns = (1 << kMostRuns) - 1;

  int number;
  // A bit for each run. One that is kept and not masked has nothing but the band to apply.
  u32 kept;
  u32 masked;

  WAVEATTN_FN u32 packed() const { return number | kept << 16 | masked << 24; }
  WAVEATTN_FN static Visit unpacked(u32 word) {
    return {static_cast<int>(word & kMostListedTiles), word >> 16, word >> 24};
  }
};

struct TileList {
  // 0 if there is none.
  u64 address;

  // The splits of a tile of rows have their lists in one row, each near its own first tile.
  WAVEATTN_FN TileList(const Rows& lists, int batch, int row_tile, int kv_head, int split,
                       int first_tile)
      : address(row_address(lists, batch, row_tile, kv_head) +
                sizeof(u32) * (first_tile + 2 * split)) {}

  TileList() = default;

  // The list is in the caller's workspace, so any bits may come from it.
  WAVEATTN_FN int count(int most) const { return clamped(load_prepared(address), 0, most); }
  WAVEATTN_FN Visit at(int step) const { return Visit::unpacked(load_prepared(entry(step))); }

  WAVEATTN_FN void set(int step, Visit tile) const { store_global(entry(step), tile.packed()); }
  WAVEATTN_FN void close(int count) const {
    store_global(address, count);
    set(count, {kMostListedTiles, 0, 0});
  }

 private:
  WAVEATTN_FN u64 entry(int step) const { return address + static_cast<u32>(4 * (step + 1)); }
};

}  // namespace waveattn
