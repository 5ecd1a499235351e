// Matrix products of a warp group, and the layouts of their operands.
#pragma once

#include "cuda/arch/wgmma_shapes.hpp"

namespace waveattn {

// A warp group multiplies this many rows, in steps this deep.
constexpr int kGroupRows = 64;
constexpr int kStepDepth = 16;

constexpr int kPanelColumns = 64;
constexpr int kChunkColumns = 8;
constexpr int kPanelChunks = kPanelColumns / kChunkColumns;
using Chunk = Octet;

// A matrix of 16-bit elements in shared memory, cut into panels whose rows are 128 bytes. Chunk `c`
// of row `r` lies at position `c ^ r % 8`: the swizzle that TMA writes and wgmma reads.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(kRows % kStepDepth == 0 && kColumns % kChunkColumns == 0);
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns;

  Chunk panels[kPanels][kRows][kPanelChunks];

  WAVEATTN_FN Chunk& chunk(int row, int index) {
    return panels[index / kPanelChunks][row][(index ^ row) % kPanelChunks];
  }

  // Some whole panels, as a tile of their own.
  template <int kFirstColumn, int kWidth>
  WAVEATTN_FN SharedTile<kRows, kWidth>& part() {
    static_assert(kFirstColumn % kPanelColumns == 0 && kFirstColumn + kWidth <= kColumns);
    return reinterpret_cast<SharedTile<kRows, kWidth>&>(panels[kFirstColumn / kPanelColumns]);
  }

  // A warp group zeroes the first `kChunks` chunks of the chosen rows, a thread for each row.
  template <int kChunks = kColumns / kChunkColumns, class IsChosen>
  WAVEATTN_FN void clear_rows(IsChosen is_chosen) {
    static_assert(kRows <= kGroupThreads);
    // Pinned, or the addresses would be worked out early, and hold registers for a whole loop.
    const int row = pinned(threadIdx.x) % kGroupThreads;
    if (row >= kRows || !is_chosen(row)) return;
#pragma unroll 1
    for (int index = 0; index < kChunks; ++index) chunk(row, index) = {};
  }

  // A warp group fills each row from its chunk `first_chunk` on with a pair of elements.
  WAVEATTN_FN void fill_columns_from(int first_chunk, u32 pair) {
#pragma unroll 1
    for (int index = first_chunk; index < kColumns / kChunkColumns; ++index) {
      for (int row = index_in_group(); row < kRows; row += kGroupThreads) {
        chunk(row, index) = {pair, pair, pair, pair};
      }
    }
  }

  // The descriptor of the `step`th 16 columns.
  WAVEATTN_FN u64 columns(int step) const {
    constexpr int kPanelSteps = kPanelColumns / kStepDepth;
    return describe(step / kPanelSteps * sizeof(panels[0]) + step % kPanelSteps * kStepDepth * 2);
  }

  // The descriptor of the `step`th 16 rows, from a panel on.
  WAVEATTN_FN u64 rows(int step, int panel) const {
    return describe(panel * sizeof(panels[0]) + step * kStepDepth * sizeof(panels[0][0]));
  }

 private:
  // From the low end, in units of 16 bytes: the address, the distance between panels and that
  // between groups of 8 rows. Bit 62 selects the swizzle.
  WAVEATTN_FN u64 describe(u32 offset) const {
    constexpr u32 kPanelStride = sizeof(panels[0]) / 16;
    constexpr u64 kHighWord = 8 * sizeof(panels[0][0]) / 16 | 1 << 30;
    const u32 start = (shared_address(this) & 0x3ffff) / 16;
    return kHighWord << 32 | (start + (offset / 16 + (kPanelStride << 16)));
  }
};

// A warp group's 64 x `kColumns` matrix of f32 sums. A thread holds parts of two rows, 8 apart, and
// the four lanes of a quad share them: each has two adjacent columns out of every 8.
template <int kColumns>
struct Accumulator {
  static constexpr int kPerRow = kColumns / 4;

  float values[2 * kPerRow];

  // This thread's `i`th element in its upper (0) or lower (1) row.
  WAVEATTN_FN float& at(int half, int i) { return values[i / 2 * 4 + half * 2 + i % 2]; }

  // Element `i` is in column `first_column() + column_step(i)`.
  WAVEATTN_FN static int first_column() { return lane_index() % 4 * 2; }
  WAVEATTN_FN static constexpr int column_step(int i) { return i / 2 * 8 + i % 2; }

  // Calls `visit(value, half, column_step)` on each element.
  template <class Visit>
  WAVEATTN_FN void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerRow; ++i) {
      visit(at(0, i), 0, column_step(i));
      visit(at(1, i), 1, column_step(i));
    }
  }

  // Keeps the compiler from moving accesses across a fence or a wait.
  WAVEATTN_FN void pin() {
#pragma unroll
    for (int i = 0; i < 2 * kPerRow; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

WAVEATTN_FN int accumulator_row(int half) {
  return index_in_group() / kWarpThreads * 16 + half * 8 + lane_index() / 4;
}

WAVEATTN_FN float max_over_row(float value) {
  value = float_max(value, from_lane_xor(value, 1));
  return float_max(value, from_lane_xor(value, 2));
}

WAVEATTN_FN float sum_over_row(float value) {
  value += from_lane_xor(value, 1);
  return value + from_lane_xor(value, 2);
}

// A warp group's 64 x `kColumns` left operand in registers, spread as an `Accumulator` is.
template <int kColumns>
struct RegisterTile {
  u32 steps[kColumns / kStepDepth][4];

  // Holds the accumulator's elements `i` and `i + 1`, for an even `i`.
  WAVEATTN_FN u32& pair(int half, int i) { return steps[i / 4][i % 4 + half]; }

  WAVEATTN_FN void load(SharedTile<kGroupRows, kColumns>& tile) { load(tile, own_row()); }

  // The row whose address a lane gives to `load`.
  WAVEATTN_FN static int own_row() {
    return index_in_group() / kWarpThreads * 16 + lane_index() % 16;
  }

  // With the tile's `row` in the place of that one.
  WAVEATTN_FN void load(SharedTile<kGroupRows, kColumns>& tile, int row) {
#pragma unroll
    for (int step = 0; step < kColumns / kStepDepth; ++step) {
      u32(&to)[4] = steps[step];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(shared_address(&tile.chunk(row, 2 * step + lane_index() / 16)))
                   : "memory");
    }
  }

  WAVEATTN_FN auto& columns(int step) const { return steps[step]; }
};

// Orders earlier register accesses before the products that follow.
WAVEATTN_FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WAVEATTN_FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for the product into `sums`, after which `kLater` more were started.
template <int kLater, int kColumns>
WAVEATTN_FN void finish_product(Accumulator<kColumns>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  sums.pin();
}

// Starts `sums = a * transpose(b)`, or `+=` with `kAdds`. `a` is a `RegisterTile` or a
// `SharedTile`.
template <DType kDtype, bool kAdds = false, class Left, int kColumns, int kDepth>
WAVEATTN_FN void start_product_transposed(Accumulator<kColumns>& sums, const Left& a,
                                          const SharedTile<kColumns, kDepth>& b) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    Wgmma<kColumns>::template run<kDtype, 0>(sums.values, a.columns(step), b.columns(step),
                                             kAdds || step > 0);
  }
  wgmma_commit();
}

// Starts `sums += a * b`. Its instructions take `kWidest` columns each, and the last any that are
// left.
template <DType kDtype, int kWidest = 256, int kColumns, int kDepth>
WAVEATTN_FN void start_product_sum(Accumulator<kColumns>& sums, const RegisterTile<kDepth>& a,
                                   const SharedTile<kDepth, kColumns>& b) {
  constexpr int kLast = greater(kColumns / kWidest - 1, 0) * kWidest;
  sums.pin();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    const auto start = [&]<int kWidth>(int first) {
      auto& own = reinterpret_cast<float (&)[kWidth / 2]>(sums.values[first / 2]);
      Wgmma<kWidth>::template run<kDtype, 1>(own, a.columns(step),
                                             b.rows(step, first / kPanelColumns), true);
    };
    if constexpr (kLast > 0) {
#pragma unroll
      for (int first = 0; first < kLast; first += kWidest)
        start.template operator()<kWidest>(first);
    }
    start.template operator()<kColumns - kLast>(kLast);
  }
  wgmma_commit();
}

}  // namespace waveattn
