// Tiles in LDS. Each is a table of 16-byte cells, one octet of an operand's row, with the rows of
// an octet side by side. A fragment's lanes then read consecutive cells, which never conflict, and
// the few unused cells make the stores conflict-free too.
#pragma once

#include "hip/arch/wmma.hpp"

namespace waveattn {

// Right operands: a row per query. Q in the decode kernel, and P.
template <int kRows, int kDepth>
struct QueryTile {
  Octet cells[kDepth / 8][kRows];

  // Stores this lane's part of the fragment of row tile `m` at depth `step`.
  WAVEATTN_FN void store(int m, int step, Octet own) {
    cells[2 * step + lane_half()][kMma * m + lane_column()] = own;
  }

  WAVEATTN_FN Fragment fragment(int m, int step) const {
    return make_fragment(
        [&](u32 half) { return cells[2 * step + half][kMma * m + lane_column()]; });
  }
};

// The same octet of two neighbouring keys, or values: what a lane brings from global memory.
// `key` is even. Eight lanes in a row take neighbouring octets, and the next eight the next pair.
struct OctetPair {
  Octet of[2];
};

template <int kKeys, int kDim>
struct KeyTile {
  static_assert(kKeys % kMma == 0 && kDim % kMma == 0);

  // The spare cell spreads a key's octets over the banks.
  Octet cells[kDim / 8][kKeys + 1];

  WAVEATTN_FN void store(u32 key, u32 octet, const OctetPair& pair) {
    Octet* first = &cells[octet][key / kMma * kMma + operand_row(key / 8 % 2, key % 8)];
    first[0] = pair.of[0];
    first[operand_row(0, 1)] = pair.of[1];
  }

  // Keys `16 n..`, head elements `16 step..`.
  WAVEATTN_FN Fragment fragment(int n, int step) const {
    return make_fragment(
        [&](u32 half) { return cells[2 * step + half][kMma * n + lane_column()]; });
  }
};

// V transposed: a row per head element, and a cell holds eight keys.
//
// In CU mode the limit is the unit's path to LDS, which two loads of 8 bytes hold for 4 cycles and
// one of 16 for 6. There gfx11 halves the cells. On gfx12 such loads would conflict.
template <int kKeys, int kDim>
struct ValueTile {
  static_assert(kKeys % kMma == 0 && kDim % kMma == 0);
  static constexpr bool kHalved = kCuMode && !kGfx12;
  static constexpr int kWords = kHalved ? 2 : 4;
  static constexpr int kKeysPerCell = 2 * kWords;

  // Two spare cells for each 16 rows put eight neighbouring octets in eight groups of banks.
  // Halved, those fill half of the banks, and the next keys' cells start in the other half.
  static constexpr int kCellsPerFragment = kMma + 2;
  static constexpr int kRowCells = kDim / kMma * kCellsPerFragment;
  Vector<u32, kWords> cells[kKeys / kKeysPerCell]
                           [kHalved ? (kRowCells + 7) / 16 * 16 + 8 : kRowCells];

  WAVEATTN_FN static constexpr u32 cell_of_row(u32 row) { return kGfx12 ? row + row / 8 : row; }

  // With `kInterleaved`, each word of `pair` already holds the same element of both keys.
  template <bool kInterleaved = false>
  WAVEATTN_FN void store(u32 key, u32 octet, const OctetPair& pair) {
    const u32 first_cell = octet / 2 * kCellsPerFragment + cell_of_row(operand_row(octet % 2, 0));
    using Word = u32 __attribute__((may_alias));
    Word* first =
        reinterpret_cast<Word*>(&cells[key / kKeysPerCell][first_cell]) + key % kKeysPerCell / 2;
    WAVEATTN_UNROLL
    for (int i = 0; i < 8; ++i) {
      first[kWords * operand_row(0, i)] = kInterleaved ? pair.of[i / 4][i % 4]
                                          : i % 2
                                              ? high_halves(pair.of[0][i / 2], pair.of[1][i / 2])
                                              : low_halves(pair.of[0][i / 2], pair.of[1][i / 2]);
    }
  }

  // Head elements `16 column..`, keys `16 n..`.
  WAVEATTN_FN Fragment fragment(int column, int n) const {
    const u32 cell = column * kCellsPerFragment + cell_of_row(lane_column());
    return make_fragment([&](u32 half) -> Octet {
      const u32 octet = 2 * n + half;
      if constexpr (kHalved) {
        const auto first = load_alone(cells[2 * octet][cell]);
        const auto second = load_alone(cells[2 * octet + 1][cell]);
        return {first[0], first[1], second[0], second[1]};
      } else {
        return cells[octet][cell];
      }
    });
  }
};

// The shape of one tile of keys and their values.
struct TileShape {
  int keys;
  int head_dim;
  int head_dim_v;
};

template <TileShape kShape>
struct Stage {
  using Keys = KeyTile<kShape.keys, kShape.head_dim>;
  using Values = ValueTile<kShape.keys, kShape.head_dim_v>;
  Keys keys;
  Values values;
};

}  // namespace waveattn
