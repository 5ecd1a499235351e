// The types that a mixed kernel's K and V may be stored in, and their expansion to the half type.
//
// Whatever the type, a lane loads two pieces of 8 bytes for each octet of a row. The type then only
// moves the offsets, and no branch stands between the loads.
//
//   Type      First piece                       Second piece
//   16 bits   Four elements                     The other four
//   fp8       Eight codes                       None
//   q8_0      Eight codes                       The block's start, which is `d`
//   q4_0      The bytes with its eight nibbles  The same
//
// In every type, pieces of zeros stand for zeros.
#pragma once

#include "common/quantised.hpp"
#include "hip/arch/packed.hpp"
#include "hip/attention/row_io.hpp"
#include "hip/tiles/lds_tiles.hpp"

namespace waveattn {

using Piece = Vector<u32, 2>;
constexpr int kOctetsPerBlock = kBlockValues / 8;

WAVEATTN_FN bool has_blocks(DType dtype) { return dtype == DType::kQ8_0 || dtype == DType::kQ4_0; }

// Where an octet's pieces begin in its row, in bytes.
struct Pieces {
  u32 first;
  u32 second;

  WAVEATTN_FN static Pieces of(DType dtype, u32 octet) {
    if (!is_quantised(dtype)) return {kOctetBytes * octet, kOctetBytes * octet + 8};
    if (dtype == DType::kF8E4M3) return {8 * octet, GuardedRange::kOutside};
    const bool has_nibbles = dtype == DType::kQ4_0;
    const u32 block = octet / kOctetsPerBlock * block_bytes(has_nibbles ? dtype : DType::kQ8_0);
    return {block + kBlockScaleBytes + 8 * (octet & (has_nibbles ? 1 : 3)), block};
  }
};

// The pieces of an octet of the row at `address`, with zeros from element `width` on.
WAVEATTN_FN Octet load_pieces(u64 address, i64 stride, DType dtype, int octet, int width,
                              bool wide) {
  const Pieces at = Pieces::of(dtype, octet);
  const u32 end = 8 * octet < width ? row_bytes(dtype, width) : 0;
  Octet loaded = 0;
  if (wide) {
    if (at.first < end) loaded.lo = load_unaligned<Piece>(address + at.first);
    if (at.second < end) loaded.hi = load_unaligned<Piece>(address + at.second);
    return loaded;
  }
  // A byte at a time, last first, shifted in.
  const u32 is_half = !is_quantised(dtype);
#pragma clang loop unroll(disable)
  for (int i = kOctetBytes - 1; i >= 0; --i) {
    const u32 byte = (i < 8 ? at.first : at.second) + i % 8;
    const u64 element = address + byte_offset(byte >> is_half, stride);
    const u32 next = byte < end ? load_global<u8>(element + (byte & is_half)) : 0;
    loaded = loaded << 8 | Octet{next, loaded[0] >> 24, loaded[1] >> 24, loaded[2] >> 24};
  }
  return loaded;
}

// Turns the pieces of two keys into their octets. With `kInterleaved`, as V's tile wants them, each
// word holds the same element of both keys.
template <DType kDtype, bool kInterleaved>
class Expansion {
 public:
  // `octet` is the lane's, in any block.
  WAVEATTN_FN static OctetPair of_blocks(const OctetPair& pieces, bool has_nibbles, u32 octet) {
    // Each code goes into the last bits of an f16, which is then `zero + code`. A high nibble stays
    // where it is, under an exponent that makes it count the same.
    const bool is_high = has_nibbles && octet % kOctetsPerBlock >= 2;
    const u32 if_set = is_high ? 0xf0f0f0f0 : has_nibbles ? 0x0f0f0f0f : 0x7f7f7f7f;
    const u32 if_clear = has_nibbles ? 0 : 0x80808080, exponent = is_high ? 0x54 : 0x64;
    const u32 zero = is_high       ? f16_pair(64 + 8)
                     : has_nibbles ? f16_pair(1024 + 8)
                                   : f16_pair(1024 + 128);
    const auto biased = [=](u32 bytes, int half) WAVEATTN_INLINE {
      const u32 codes = select_bits(bytes, if_set, if_clear);
      return pick_bytes(codes, exponent, half ? 0x04030402 : 0x04010400);
    };
    const u32 d[2] = {pieces.of[0][2], pieces.of[1][2]};

    if constexpr (kDtype == DType::kF16) {
      return by_words(pieces, [&](u32 bytes, int half, int key) WAVEATTN_INLINE {
        const u32 scales = low_halves(d[kInterleaved ? 0 : key], d[kInterleaved ? 1 : key]);
        return multiply_f16_pairs(subtract_f16_pairs(biased(bytes, half), zero), scales);
      });
    } else {
      // No product here has over 24 bits, so all are exact.
      Accumulator values[2];
      WAVEATTN_UNROLL
      for (int key = 0; key < 2; ++key) {
        const float factor = kInterleaved ? centred(d[key]) : multiply_f16(d[key], 0, kLift);
        const float offset = multiply_f16(zero, 0, -factor);
        WAVEATTN_UNROLL
        for (int i = 0; i < 8; ++i) {
          const u32 codes = biased(pieces.of[key][i / 4], i / 2 % 2);
          values[key][i] = multiply_add_f16(codes, i % 2, factor, offset);
        }
        if (!kInterleaved) values[key] = lower_to_bf16(values[key]);
      }
      return by_floats([&](int key, int i) { return values[key][i]; });
    }
  }

  WAVEATTN_FN static OctetPair of_fp8(const OctetPair& pieces) {
    if constexpr (kDtype == DType::kF16 && !kGfx12) {
      return by_words(pieces, [](u32 codes, int half, int) WAVEATTN_INLINE {
        return multiply_f16_pairs(fp8_over_256(codes, half), f16_pair(256));
      });
    } else {
      return by_floats([&](int key, int i) WAVEATTN_INLINE {
        return widen_fp8_pair(pieces.of[key][i / 4], i / 2 % 2)[i % 2];
      });
    }
  }

  // Multiplies expanded fp8 codes by a factor of 1 to 2, and rounds to nearest even.
  WAVEATTN_FN static void rescale(OctetPair& pair, float factor) {
    WAVEATTN_UNROLL
    for (Octet& octet : pair.of) {
      Accumulator values;
      WAVEATTN_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = widen_half(octet[i / 2] >> i % 2 * 16, kDtype);
      if constexpr (kDtype == DType::kF16) {
        octet = narrow<kDtype>(values * factor);
      } else {
        values = lower_to_bf16(values * (factor * kLift));
        WAVEATTN_UNROLL
        for (int i = 0; i < 4; ++i)
          octet[i] = truncate_pair<kDtype>(values[2 * i], values[2 * i + 1]);
      }
    }
  }

 private:
  static constexpr float kLift = 1 << 16;

  // An error in a value does not grow as one in a key does. So values are truncated, as P is, after
  // a factor that centres the error and leaves an exact one as it is. This has 16 bits.
  WAVEATTN_FN static float centred(u32 d) {
    return float_of(bits_of(multiply_f16(d, 0, 1 + 0.35f / 128)) & ~0xff);
  }

  // `lifted / kLift`, rounded to the nearest even bf16, for which there is no instruction. Beside
  // `lifted` the product has room for only its first 8 bits.
  WAVEATTN_FN static Accumulator lower_to_bf16(Accumulator lifted) {
    // Pinned, the values lie in neighbouring registers, and so their instructions issue in pairs.
    lifted = pinned(lifted);
    return pinned(pinned(lifted * in_register(1 + 1 / kLift)) - lifted);
  }

  template <class WordOf>
  WAVEATTN_FN static OctetPair by_pairs(WordOf word_of) {
    OctetPair pair;
    WAVEATTN_UNROLL
    for (int n = 0; n < 8; ++n) pair.of[n / 4][n % 4] = word_of(n);
    return pair;
  }

  // It truncates `value_of(key, element)`.
  template <class ValueOf>
  WAVEATTN_FN static OctetPair by_floats(ValueOf value_of) {
    return by_pairs([&](int n) WAVEATTN_INLINE {
      if (kInterleaved) return truncate_pair<kDtype>(value_of(0, n), value_of(1, n));
      return truncate_pair<kDtype>(value_of(n / 4, n % 4 * 2), value_of(n / 4, n % 4 * 2 + 1));
    });
  }

  // `pair_of(bytes, half, key)` expands the lower or upper two of four bytes. Interleaved, the keys
  // take turns in them.
  template <class PairOf>
  WAVEATTN_FN static OctetPair by_words(const OctetPair& pieces, PairOf pair_of) {
    return by_pairs([&](int n) WAVEATTN_INLINE {
      if (!kInterleaved) return pair_of(pieces.of[n / 4][n / 2 % 2], n % 2, n / 4);
      const u32 picks = n / 2 % 2 ? 0x07030602 : 0x05010400;
      return pair_of(pick_bytes(pieces.of[0][n / 4], pieces.of[1][n / 4], picks), n % 2, 0);
    });
  }
};

}  // namespace waveattn
