// A run of neighbouring elements of one key or value, read from a ring of codes into registers.
#pragma once

#include "cuda/arch/expand.hpp"
#include "cuda/attention/shared.hpp"

namespace waveattn {

// `kCount` elements. Indexing gives one exactly, and `pair` two of them rounded to the half type.
template <DType kType, int kCount>
class Run {
  static constexpr bool kIsFp8 = kType == DType::kF8E4M3;

 public:
  // Where a run lies, worked out once for all the rows that are a multiple of 4 bytes further on.
  struct Place {
    u32 address;

    // `row` is a shared address, and `first` a multiple of `kCount`.
    WAVEATTN_FN Place(u32 row, int first) : address(row + first * size_of(kType)) {}
  };

  Run() = default;
  // All but the first `count` elements are zeros, whatever is stored there.
  WAVEATTN_FN Run(Place place, u32 offset, int count = kCount) {
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const u32 address = place.address + offset + i * size_of(kType);
      if constexpr (kIsFp8) {
        const uint2 piece = i < count ? in_shared<uint2>(address) : uint2{};
        words_[i / 4] = piece.x, words_[i / 4 + 1] = piece.y;
      } else {
        const uint4 piece = i < count ? in_shared<uint4>(address) : uint4{};
        words_[i / 2] = piece.x, words_[i / 2 + 1] = piece.y;
        words_[i / 2 + 2] = piece.z, words_[i / 2 + 3] = piece.w;
      }
    }
  }

  WAVEATTN_FN float operator[](int i) const {
    const float2 wide = widen_pair(exact_pair(i), kExactType);
    return i % 2 ? wide.y : wide.x;
  }

  WAVEATTN_FN u32 pair(int i) const {
    return kExactType == kDtype ? exact_pair(i) : pack_halves((*this)[i], (*this)[i + 1], kDtype);
  }

  // Element `i` of two runs.
  WAVEATTN_FN friend u32 pair_across(const Run& a, const Run& b, int i) {
    if (!kIsFp8) return pick_bytes(a.exact_pair(i), b.exact_pair(i), i % 2 ? 0x7632 : 0x5410);
    const u32 both = pick_bytes(a.words_[i / 4], b.words_[i / 4], i / 2 % 2 ? 0x7362 : 0x5140);
    const u32 exact = widen_fp8(half_of(both, i % 2));
    const float2 wide = widen_pair(exact, kExactType);
    return kExactType == kDtype ? exact : pack_halves(wide.x, wide.y, kDtype);
  }

 private:
  static constexpr DType kExactType = kIsFp8 ? DType::kF16 : kType;

  WAVEATTN_FN u32 exact_pair(int i) const {
    return kIsFp8 ? widen_fp8(half_of(words_[i / 4], i / 2 % 2)) : words_[i / 2];
  }

  u32 words_[kCount * size_of(kType) / 4];
};

// The same within one of ggml's blocks, which are aligned to only two bytes.
template <DType kType, int kCount>
  requires(kType == DType::kQ8_0 || kType == DType::kQ4_0)
class Run<kType, kCount> {
  static constexpr bool kHasNibbles = kType == DType::kQ4_0, kIsWhole = kCount == kBlockValues;
  static constexpr int kCodeBytes = block_bytes(kType) - kBlockScaleBytes;
  static constexpr int kWords = lesser(kCount, kCodeBytes) / 4;

 public:
  struct Place {
    u32 block;
    // Of the word that has the two bytes before the codes, and which of its bytes follow those.
    u32 address;
    u32 picks;
    u32 shift;

    WAVEATTN_FN Place(u32 row, u32 first) : block(row + first / kBlockValues * block_bytes(kType)) {
      const u32 start = block + (kIsWhole ? 0 : first % kCodeBytes);
      address = start & ~3, picks = pinned(start & 2 ? 0x7654u : 0x5432u);
      shift = first % kBlockValues / kCodeBytes * 4;
    }
  };

  Run() = default;
  WAVEATTN_FN Run(Place place, u32 offset, int count = kCount)
      : picks_(place.picks), shift_(place.shift) {
#pragma unroll
    for (int i = 0; i <= kWords; ++i) words_[i] = in_shared<u32>(place.address + offset + 4 * i);
    d_ = kIsWhole ? pick_bytes(words_[0], 0, picks_ - 0x22) : in_shared<u16>(place.block + offset);
    d_ = count > 0 ? d_ : 0;
  }

  WAVEATTN_FN float operator[](int i) const {
    if (kHasNibbles) return scale_code<8>(codes(i), i % 4, widen_f16(d_));
    return scale_code<0>(static_cast<int>(codes(i)), i % 4, widen_f16(d_));
  }

  // Two at a time are quicker, where the half type holds a code. That goes into the last bits of a
  // number, from which what stands for zero is then taken.
  WAVEATTN_FN u32 pair(int i) const {
    constexpr bool kIsF16 = by_half_type(kDtype, true, false);
    if (!kIsF16 && !kHasNibbles) return pack_halves((*this)[i], (*this)[i + 1], kDtype);
    constexpr u32 kTop = kIsF16 ? 0x64 : 0x43, kZero = kTop << 8 | (kHasNibbles ? 8 : 128);
    const u32 bytes = kHasNibbles ? codes(i) : codes(i) ^ 0x80808080;
    // Unless this looks unknown, ptxas moves the picks into a register each time.
    const u32 top = kTop | picks_ << 8;
    const u32 biased = pick_bytes(bytes, top, i % 4 ? 0x4342 : 0x4140);
    const u32 both = add_pairs(biased, (kZero | 0x8000) * 0x10001, kDtype);
    if (kIsF16) return multiply_pairs(both, pick_bytes(d_, 0, 0x1010), kDtype);
    // `d` is the sum of two bf16, and the product with the second is exact.
    const float d = widen_f16(d_), high = float_of(bits_of(d) & 0xffff0000);
    const u32 low = multiply_pairs(both, pack_halves(d - high, d - high, kDtype), kDtype);
    return multiply_add_pairs(both, pick_bytes(bits_of(d), 0, 0x3232), low, kDtype);
  }

  WAVEATTN_FN friend u32 pair_across(const Run& a, const Run& b, int i) {
    return pack_halves(a[i], b[i], kDtype);
  }

 private:
  // The four that element `i` is among, a byte each.
  WAVEATTN_FN u32 codes(int i) const {
    const u32 bytes = pick_bytes(words_[i / 4 % kWords], words_[i / 4 % kWords + 1], picks_);
    return kHasNibbles ? bytes >> (kIsWhole ? i / kCodeBytes * 4 : shift_) & 0x0f0f0f0f : bytes;
  }

  u32 words_[kWords + 1];
  u32 picks_;
  u32 shift_;
  u16 d_;
};

// As `run.pair(i)`, with a factor before the rounding.
template <class AnyRun>
WAVEATTN_FN u32 scaled_pair(const AnyRun& run, int i, float factor) {
  return pack_halves(run[i] * factor, run[i + 1] * factor, kDtype);
}

// Calls `use` with a quantised type, or the half type, as a constant.
template <class Use>
WAVEATTN_FN void by_stored_type(DType dtype, Use use) {
  if (dtype == DType::kQ4_0) return use.template operator()<DType::kQ4_0>();
  if (dtype == DType::kQ8_0) return use.template operator()<DType::kQ8_0>();
  if (!kDirect || dtype == DType::kF8E4M3) return use.template operator()<DType::kF8E4M3>();
  if constexpr (kDirect) use.template operator()<kDtype>();
}

}  // namespace waveattn
