// Brings tiles of K and V from global memory. RDNA cannot load straight into LDS, so a tile is
// prefetched into registers, and stored to LDS later, when it has arrived.
#pragma once

#include "common/divisor.hpp"
#include "hip/attention/row_io.hpp"
#include "hip/tiles/lds_tiles.hpp"

namespace waveattn {

// Finds a sequence's keys, or values, in their pages.
struct Pages {
  u64 slots;
  i64 slot_stride;
  Divisor size;
  u32 last;
  i64 stride;

  WAVEATTN_FN Pages(const AttentionArgs& args, const Rows& rows, int batch)
      : slots(entry_address(args.sequences.block_table, batch)),
        slot_stride(args.sequences.block_table.column),
        size(args.page_size),
        last(args.sequences.pages - 1),
        stride(rows.batch) {}

  // The slot must be one that a valid key lies in. What it holds is clamped, as in `safe_page`.
  template <bool kUniform>
  WAVEATTN_FN u64 offset_of(u32 slot) const {
    const u64 entry = slots + byte_offset(slot, slot_stride);
    const u32 page = kUniform ? load_uniform(entry) : load_global<int>(entry);
    return byte_offset(lesser(page, last), stride);
  }
};

// One of K and V, shared out among `kWaves` waves. In a pass a wave takes 8 keys by 64 elements,
// which is a whole cache line of each key, and a lane one octet of two keys.
template <bool kValues, int kKeys, int kDim, int kWaves, bool kGeneral>
class TileLoader {
  static constexpr u32 kKeyWaves = lesser(kWaves, kKeys / 8);
  static constexpr u32 kDimWaves = kWaves / kKeyWaves;
  static constexpr int kKeyPasses = kKeys / 8 / kKeyWaves;
  static constexpr int kDimPasses = divide_up(kDim, 64 * kDimWaves);
  static_assert(kKeyWaves * kDimWaves == kWaves && kKeyWaves * kKeyPasses * 8 == kKeys);

 public:
  WAVEATTN_FN TileLoader(const Work& work, u32 wave)
      : work_(work),
        pages_(work.args, rows_of(work.args), work.sequence.batch),
        width_(kValues ? work.args.head_dim_v : work.args.head_dim),
        wave_(wave) {
    const Rows& rows = rows_of(work.args);
    const int batch = is_paged() ? 0 : work.sequence.batch;
    base_ = row_address(rows, batch, work.sequence.keys.first, work.place.kv_head);
    spacing_ = rows.token;
    regular_limit_ = !kGeneral || work.args.grid.regular_kv ? work.key_limit : 0;
    has_token_pages_ = is_paged() && pages_.size.value == 1 ? regular_limit_ : 0;
    paged_limit_ = is_paged() && !has_token_pages_ ? regular_limit_ : 0;
    masks_keys_ = kGeneral ? lanes_where(has_key_mask(work.args)) : 0;
  }

  // Keys past the work's limit read as zeros, so any step may be loaded, one past the last too.
  WAVEATTN_FN void prefetch(int step) {
    const int tile = work_.tile_at(step).number;
    // Hoisted above the store before it, a prefetch would need a second set of registers.
    schedule_barrier<ScheduleMask::kSalu>();
    // These loads are issued even when their range is empty. With a path around them the compiler
    // could not count the loads in flight, and would wait for all of them at every store.
    WAVEATTN_UNROLL
    for (int pass = 0; pass < kKeyPasses; ++pass) load_by_wave(tile, pass);
    if (kGeneral && rarely(pinned_uniform(regular_limit_) == 0)) {
      WAVEATTN_UNROLL
      for (int pass = 0; pass < kKeyPasses; ++pass) load_by_lane(tile, pass);
    }
  }

  // Zeroes the prefetched values that no row sees, since a weight of 0 would not hide a NaN in
  // them. Those past the key limit are zeros already, so that leaves the first tile's and a key
  // mask's.
  WAVEATTN_FN void clear_unseen(int step, bool is_first) {
    if (!is_first && !(kGeneral && rarely(pinned_uniform(masks_keys_)))) return;
    const Visit tile = work_.tile_at(step);
    if (!is_first && !tile.masked) return;
    const AttentionArgs& args = reread_argument<AttentionArgs>();
    WAVEATTN_UNROLL
    for (int pass = 0; pass < kKeyPasses; ++pass) {
      WAVEATTN_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int key = tile.number * kKeys + wave_key(pass) + pinned(lane_key()) + i;
        bool seen = !is_first || key >= work_.first_key;
        if (kGeneral && masks_keys_ && seen && key < work_.key_limit) {
          seen = key_masks_keep(args, work_.sequence, work_.place.kv_head * work_.group,
                                work_.group, key);
        }
        WAVEATTN_UNROLL
        for (OctetPair& pair : loaded_[pass]) pair.of[i] = seen ? pair.of[i] : 0;
      }
    }
  }

  template <class Tile>
  WAVEATTN_FN void store(Tile& tile) const {
    WAVEATTN_UNROLL
    for (int dim_pass = 0; dim_pass < kDimPasses; ++dim_pass) {
      const bool overhangs = (dim_pass + 1) * 64 * kDimWaves > kDim;
      if (overhangs && 8 * octet(dim_pass) >= kDim) continue;
      WAVEATTN_UNROLL
      for (int pass = 0; pass < kKeyPasses; ++pass) {
        tile.store(wave_key(pass) + lane_key(), octet(dim_pass), loaded_[pass][dim_pass]);
      }
    }
  }

 private:
  WAVEATTN_FN static const Rows& rows_of(const AttentionArgs& args) {
    return kValues ? args.v : args.k;
  }
  WAVEATTN_FN bool is_paged() const { return kGeneral && work_.args.sequences.block_table.address; }
  WAVEATTN_FN u32 wave_key(int pass) const { return 8 * (wave_ % kKeyWaves + pass * kKeyWaves); }
  WAVEATTN_FN static u32 lane_key() { return lane_id() / 8 * 2; }
  WAVEATTN_FN u32 octet(int dim_pass) const {
    return 8 * (wave_ / kKeyWaves % kDimWaves + dim_pass * kDimWaves) + lane_id() % 8;
  }

  // The wave's eight keys are evenly spaced, so a scalar descriptor does all the addressing.
  WAVEATTN_FN void load_by_wave(int tile, int pass) {
    const int first = tile * kKeys + wave_key(pass);
    const int count = lesser<u32>(greater(regular_limit_, first) - first, 8);
    const int spacing = static_cast<int>(spacing_);
    u64 offset = byte_offset(first, spacing_);
    if (kGeneral && first < paged_limit_) {
      offset =
          pages_.offset_of<true>(first / pages_.size) + byte_offset(first % pages_.size, spacing_);
    }
    u32 offsets[kDimPasses][2];
    const auto place = [&](auto row_of) WAVEATTN_INLINE {
      WAVEATTN_UNROLL
      for (int n = 0; n < 2 * kDimPasses; ++n)
        offsets[n / 2][n % 2] = row_of(n % 2) + in_row(n / 2);
    };
    int bytes = count * spacing;
    if (kGeneral && rarely(pinned_uniform(has_token_pages_))) {
      const Vector<u32, 2> rows = find_tokens(first, count);
      place([&](int i) { return rows[i]; });
      offset = 0, bytes = kMostPoolBytes;
    } else {
      place([&](int i) { return (lane_key() + i) * spacing; });
    }
    const GuardedRange keys(base_ + offset, bytes);
    WAVEATTN_UNROLL
    for (int n = 0; n < 2 * kDimPasses; ++n) {
      loaded_[pass][n / 2].of[n % 2] = keys.load(offsets[n / 2][n % 2]);
    }
  }

  WAVEATTN_FN u32 in_row(int dim_pass) const {
    const bool exists = static_cast<int>(8 * octet(dim_pass)) < width_;
    return exists ? octet(dim_pass) * kOctetBytes : GuardedRange::kOutside;
  }

  // Where a lane's two keys lie in a pool with pages of one token. The pool is small enough for one
  // descriptor, and for products of 24 bits, which run at the full rate.
  WAVEATTN_FN Vector<u32, 2> find_tokens(int first, int count) const {
    const GuardedRange slots(pages_.slots + byte_offset(first, sizeof(int)), count * sizeof(int));
    const int own = pinned(lane_key());
    Vector<u32, 2> rows;
    WAVEATTN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const u32 page = lesser(slots.load<u32>(own * sizeof(int) + i * sizeof(int)), pages_.last);
      const u32 row = (page & 0xffffff) * (static_cast<u32>(pages_.stride) & 0xffffff);
      rows[i] = own < count - i ? row : kMostPoolBytes;
    }
    return rows;
  }

  // Any strides, any alignment and any page size. It follows `load_by_wave`, which gave zeros.
  WAVEATTN_FN void load_by_lane(int tile, int pass) {
    const int first = tile * kKeys + wave_key(pass);
    if (first >= work_.key_limit) return;
    const AttentionArgs& args = reread_argument<AttentionArgs>();
    const int own = first + pinned(lane_key());
    u64 addresses[2];
    const auto locate = [&](auto offset_of) WAVEATTN_INLINE {
      WAVEATTN_UNROLL
      for (int i = 0; i < 2; ++i)
        addresses[i] = base_ + offset_of(lesser(own + i, work_.key_limit - 1));
    };
    if (!args.sequences.block_table.address) {
      locate([&](u32 key) { return byte_offset(key, spacing_); });
    } else {
      locate([&](u32 key) {
        return pages_.offset_of<false>(key / pages_.size) +
               byte_offset(key % pages_.size, spacing_);
      });
    }
    const auto load = [&](bool wide) WAVEATTN_INLINE {
      WAVEATTN_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int width = own + i < work_.key_limit ? width_ : 0;
        WAVEATTN_UNROLL
        for (int dim_pass = 0; dim_pass < kDimPasses; ++dim_pass) {
          loaded_[pass][dim_pass].of[i] =
              load_octet(addresses[i], rows_of(args).element, pinned(octet(dim_pass)), width, wide);
        }
      }
    };
    (kValues ? args.grid.wide_v : args.grid.wide_k) ? load(true) : load(false);
  }

  const Work& work_;
  Pages pages_;
  int width_;
  u32 wave_;
  u64 base_;
  i64 spacing_;
  // The work's key limit if `load_by_wave` applies, and if it also needs pages. Otherwise 0.
  int regular_limit_;
  int paged_limit_;
  int has_token_pages_;
  // Nonzero if the call has a key mask.
  u32 masks_keys_;
  OctetPair loaded_[kKeyPasses][kDimPasses];
};

template <TileShape kShape, int kWaves, bool kGeneral>
struct StageLoader {
  TileLoader<false, kShape.keys, kShape.head_dim, kWaves, kGeneral> keys;
  TileLoader<true, kShape.keys, kShape.head_dim_v, kWaves, kGeneral> values;
  int first_step;

  // `wave` numbers this one among those that load. Where a tile has work for only half of them,
  // one half takes K and the other V.
  WAVEATTN_FN StageLoader(const Work& work, u32 wave)
      : keys(work, wave),
        values(work, (wave + kWaves / 2) % kWaves),
        first_step(work.steps.begin) {}

  WAVEATTN_FN void prefetch(int step) {
    keys.prefetch(step);
    values.prefetch(step);
  }

  WAVEATTN_FN void store(Stage<kShape>& stage, int step) {
    keys.store(stage.keys);
    values.clear_unseen(step, step == first_step);
    values.store(stage.values);
  }
};

}  // namespace waveattn
