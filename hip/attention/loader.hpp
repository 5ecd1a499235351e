// Brings tiles of K and V from global memory. RDNA cannot load straight into LDS, so a tile is
// prefetched into registers, and stored to LDS later, when it has arrived.
#pragma once

#include "common/divisor.hpp"
#include "hip/attention/formats.hpp"
#include "hip/attention/row_io.hpp"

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
// which in 16 bits is a whole cache line of each key, and a lane one octet of two keys. A mixed
// kernel keeps them as they are stored, and expands them on their way to LDS.
template <bool kValues, int kKeys, int kDim, int kWaves, Flavour kFlavour>
class TileLoader {
  static constexpr bool kGeneral = kFlavour.general, kMixed = kFlavour.mixed;
  static constexpr u32 kKeyWaves = lesser(kWaves, kKeys / 8);
  static constexpr u32 kDimWaves = kWaves / kKeyWaves;
  static constexpr int kKeyPasses = kKeys / 8 / kKeyWaves;
  static constexpr int kDimPasses = divide_up(kDim, 64 * kDimWaves);
  static constexpr u32 kOctets = kKeyPasses * kDimPasses * 2;
  static_assert(kKeyWaves * kDimWaves == kWaves && kKeyWaves * kKeyPasses * 8 == kKeys);

  template <bool, int, int, int, Flavour>
  friend class TileLoader;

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
    if (kMixed && has_token_pages_) regular_limit_ = 0;
    masks_keys_ = kGeneral ? lanes_where(has_key_mask(work.args)) : 0;
    if constexpr (kMixed) dtype_ = dtype_of(work.args);
    if constexpr (kMixed && !kValues) {
      const KeyScale scale = KeyScale::of(work.args, work.sequence.batch, work.place.kv_head);
      factor_bits_ = uniform(bits_of(scale.in_loader));
    }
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
      if constexpr (kMixed) return has_token_pages_ ? load_tokens(tile) : load_in_turn(tile);
      WAVEATTN_UNROLL
      for (int pass = 0; pass < kKeyPasses; ++pass) load_by_lane(tile, pass);
    }
  }

  // In place of `prefetch`, where these are the first columns of keys that have the same lanes.
  template <class Keys>
  WAVEATTN_FN void copy_from(const Keys& keys) {
    WAVEATTN_UNROLL
    for (int n = 0; n < kKeyPasses * kDimPasses; ++n) {
      loaded_[n / kDimPasses][n % kDimPasses] = keys.loaded_[n / kDimPasses][n % kDimPasses];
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
    const auto is_seen = [&](int key) WAVEATTN_INLINE {
      const bool seen = !is_first || key >= work_.first_key;
      if (!(kGeneral && masks_keys_ && seen && key < work_.key_limit)) return seen;
      return key_masks_keep(args, work_.sequence, work_.place.kv_head * work_.group, work_.group,
                            key);
    };
    // In a mixed kernel each lane judges one of the wave's keys, which takes less code.
    static_assert(!kMixed || 8 * kKeyPasses <= kWaveSize);
    const u32 judged = kMixed ? pinned(thread_id()) % (8 * kKeyPasses) : 0;
    const u32 verdicts =
        kMixed ? lanes_where(is_seen(tile.number * kKeys + wave_key(judged / 8) + judged % 8)) : 0;
    WAVEATTN_UNROLL
    for (int pass = 0; pass < kKeyPasses; ++pass) {
      WAVEATTN_UNROLL
      for (int i = 0; i < 2; ++i) {
        const u32 own = pinned(lane_key()) + i;
        const bool seen = kMixed ? verdicts >> (8 * pass + own) & 1
                                 : is_seen(tile.number * kKeys + wave_key(pass) + own);
        WAVEATTN_UNROLL
        for (OctetPair& pair : loaded_[pass]) pair.of[i] = seen ? pair.of[i] : 0;
      }
    }
  }

  template <class Tile>
  WAVEATTN_FN void store(Tile& tile) {
    if constexpr (kMixed) {
      using Expand = Expansion<kFlavour.dtype, kValues>;
      // Waited for only inside the branches, the loads would seem to be still in flight after them.
      WAVEATTN_UNROLL
      for (u32 n = 0; n < kOctets; ++n) {
        slot(n).lo = pinned(Piece(slot(n).lo));
        slot(n).hi = pinned(Piece(slot(n).hi));
      }
      // Three plain detours take fewer scalar instructions than one choice among three.
      if (const DType dtype = pinned_uniform(dtype_); has_blocks(dtype)) {
        store_each<kValues>(tile, [&](const OctetPair& pieces) WAVEATTN_INLINE {
          return Expand::of_blocks(pieces, dtype == DType::kQ4_0, lane_id());
        });
      }
      if (pinned_uniform(dtype_) == DType::kF8E4M3) {
        store_each<kValues>(tile, [&](const OctetPair& pieces) WAVEATTN_INLINE {
          OctetPair pair = Expand::of_fp8(pieces);
          if (!kValues && rarely(pinned_uniform(factor_bits_) != bits_of(1))) {
            Expand::rescale(pair, float_of(pinned_uniform(factor_bits_)));
          }
          return pair;
        });
      }
      if (is_quantised(pinned_uniform(dtype_))) return;
    }
    store_each<false>(tile, [](const OctetPair& pair) { return pair; });
  }

 private:
  template <bool kInterleaved, class Tile, class Expand>
  WAVEATTN_FN void store_each(Tile& tile, Expand expand) const {
    WAVEATTN_UNROLL
    for (int dim_pass = 0; dim_pass < kDimPasses; ++dim_pass) {
      const bool overhangs = (dim_pass + 1) * 64 * kDimWaves > kDim;
      if (overhangs && 8 * octet(dim_pass) >= kDim) continue;
      WAVEATTN_UNROLL
      for (int pass = 0; pass < kKeyPasses; ++pass) {
        const u32 key = wave_key(pass) + lane_key();
        if constexpr (kInterleaved) {
          tile.template store<true>(key, octet(dim_pass), expand(loaded_[pass][dim_pass]));
        } else {
          tile.store(key, octet(dim_pass), expand(loaded_[pass][dim_pass]));
        }
      }
    }
  }

  WAVEATTN_FN Octet& slot(u32 n) {
    return loaded_[n / 2 / kDimPasses][n / 2 % kDimPasses].of[n % 2];
  }
  WAVEATTN_FN static DType dtype_of(const AttentionArgs& args) {
    return kValues ? args.v_dtype : args.k_dtype;
  }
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
    if constexpr (kMixed) {
      const GuardedRange keys(base_ + offset, count * spacing);
      WAVEATTN_UNROLL
      for (int n = 0; n < 2 * kDimPasses; ++n) {
        // The widest heads leave no registers to keep the offsets in.
        const u32 own = kDim > 256 ? pinned(octet(n / 2)) : octet(n / 2);
        loaded_[pass][n / 2].of[n % 2] = load_stored(keys, (lane_key() + n % 2) * spacing, own);
      }
      return;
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

  // A mixed kernel's octet of the key that begins `row` bytes into `keys`.
  WAVEATTN_FN Octet load_stored(const GuardedRange& keys, u32 row, u32 octet) const {
    const Pieces at = Pieces::of(dtype_, octet);
    const auto load = [&](u32 offset) {
      const bool exists = static_cast<int>(8 * octet) < width_;
      return keys.load<Piece>(row + (exists ? offset : GuardedRange::kOutside));
    };
    Octet loaded;
    loaded.lo = load(at.first);
    loaded.hi = load(at.second);
    return loaded;
  }

  // A mixed kernel takes pages of one token apart from the others, whose offsets then never change.
  WAVEATTN_FN void load_tokens(int tile) {
    Vector<u32, 2> rows[kKeyPasses];
    WAVEATTN_UNROLL
    for (int pass = 0; pass < kKeyPasses; ++pass) {
      const int first = tile * kKeys + wave_key(pass);
      rows[pass] = find_tokens(first, clamped(has_token_pages_ - first, 0, 8));
    }
    const GuardedRange pool(base_, kMostPoolBytes);
    WAVEATTN_UNROLL
    for (int dim_pass = 0; dim_pass < kDimPasses; ++dim_pass) {
      const u32 own = pinned(octet(dim_pass));
      WAVEATTN_UNROLL
      for (int n = 0; n < 2 * kKeyPasses; ++n) {
        loaded_[n / 2][dim_pass].of[n % 2] = load_stored(pool, rows[n / 2][n % 2], own);
      }
    }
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

  // The same for every pass of a mixed kernel. The octets are shifted in, since unrolled this would
  // be half of the kernel's code.
  WAVEATTN_FN void load_in_turn(int tile) {
    const AttentionArgs& args = reread_argument<AttentionArgs>();
    const Pages pages(args, rows_of(args), work_.sequence.batch);
#pragma clang loop unroll(disable)
    for (u32 n = 0; n < kOctets; ++n) {
      WAVEATTN_UNROLL
      for (u32 i = 0; i + 1 < kOctets; ++i) slot(i) = slot(i + 1);
      slot(kOctets - 1) = 0;
      const int key = tile * kKeys + wave_key(n / 2 / kDimPasses) + pinned(lane_key()) + n % 2;
      if (key >= work_.key_limit) continue;
      const u64 offset =
          args.sequences.block_table.address
              ? pages.offset_of<false>(key / pages.size) + byte_offset(key % pages.size, spacing_)
              : byte_offset(key, spacing_);
      slot(kOctets - 1) = load_pieces(base_ + offset, rows_of(args).element, dtype_of(args),
                                      pinned(octet(n / 2 % kDimPasses)), width_,
                                      kValues ? args.grid.wide_v : args.grid.wide_k);
    }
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
  // Of a mixed kernel: the stored type, and what it multiplies fp8 keys by.
  DType dtype_;
  u32 factor_bits_;
  OctetPair loaded_[kKeyPasses][kDimPasses];
};

template <TileShape kShape, int kWaves, Flavour kFlavour>
struct StageLoader {
  TileLoader<false, kShape.keys, kShape.head_dim, kWaves, kFlavour> keys;
  TileLoader<true, kShape.keys, kShape.head_dim_v, kWaves, kFlavour> values;
  int first_step;
  // The shape of latent attention, whose V may be the first columns of K. A mixed kernel has no
  // registers for knowing that.
  static constexpr bool kIsLatent = kShape.head_dim_v == 512 && !kFlavour.mixed;
  bool has_values_in_keys;

  // `wave` numbers this one among those that load. Where a tile has work for only half of them,
  // one half takes K and the other V.
  WAVEATTN_FN StageLoader(const Work& work, u32 wave)
      : keys(work, wave),
        values(work, kIsLatent ? wave : (wave + kWaves / 2) % kWaves),
        first_step(work.steps.begin),
        has_values_in_keys(kIsLatent && is_view_of_keys(work.args)) {}

  WAVEATTN_FN static bool is_view_of_keys(const AttentionArgs& args) {
    const Rows &k = args.k, &v = args.v;
    return v.address == k.address && v.batch == k.batch && v.token == k.token && v.head == k.head &&
           v.element == k.element && args.head_dim_v <= args.head_dim;
  }

  // `keys` must hold this step's.
  WAVEATTN_FN void prefetch_values(int step) {
    has_values_in_keys ? values.copy_from(keys) : values.prefetch(step);
  }

  WAVEATTN_FN void prefetch(int step) {
    keys.prefetch(step);
    prefetch_values(step);
  }

  WAVEATTN_FN void store(Stage<kShape>& stage, int step) {
    keys.store(stage.keys);
    values.clear_unseen(step, step == first_step);
    values.store(stage.values);
  }
};

}  // namespace waveattn
