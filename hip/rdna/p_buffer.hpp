// A wave's scores, and the probabilities that they become, on their way to the second product.
#pragma once

#include "rdna/tiles.hpp"

namespace waveattn {

// `kNumMMmas` tiles of 16 queries by `kNumNMmas` tiles of 16 keys. Nothing is cleared at first.
template <int kDtype, int kNumMMmas, int kNumNMmas>
class PRegisterBuffer {
 public:
  static constexpr int kRegDtype = kTypeF32;
  static constexpr int kMmaDtype = kDtype;
  static constexpr int kOutputFragSize = sizeof(Accumulator) / 4;
  static constexpr int kMmaFragSize = sizeof(Fragment) / 2;

  // Where `kKeys` keys of P cross lanes, or waves.
  template <int kKeys = kMma * kNumNMmas>
  using SharedTile = QueryTile<kMma * kNumMMmas, kKeys>;

  static constexpr int get_dtype() { return kMmaDtype; }

  WAVEATTN_FN void zero() {
    WAVEATTN_UNROLL
    for (Accumulator& scores : reg_tile_) scores = 0;
  }

  // This lane's eight scores of query tile `m` and key tile `n`.
  WAVEATTN_FN Accumulator& get_reg_tile(int m, int n) { return reg_tile_[n * kNumMMmas + m]; }

  // Casts `weigh(score)` to the operand type, and returns `sum` plus what was cast. Summing the
  // cast values keeps the denominator in step with the numerator.
  template <class Weigh>
  WAVEATTN_FN float cast(int m, int n, float sum, Weigh weigh) {
    const Accumulator scores = get_reg_tile(m, n);
    Octet cast;
    WAVEATTN_UNROLL
    for (int i = 0; i < 4; ++i) {
      cast[i] = truncate_pair<kDtype>(weigh(scores[2 * i]), weigh(scores[2 * i + 1]));
      sum = add_pair<kDtype>(sum, cast[i]);
    }
    cast_tile_[n * kNumMMmas + m] = cast;
    return sum;
  }

  // The register path: the cast tile as an operand.
  WAVEATTN_FN Fragment get_mma_tile(int m, int n) const {
    return join_halves(cast_tile_[n * kNumMMmas + m]);
  }

  // The LDS path: stores the cast tiles as key tiles `first_n..` of `shared`. It has no barrier.
  template <int kKeys>
  WAVEATTN_FN void copy_to_shared(SharedTile<kKeys>& shared, int first_n = 0) const {
    WAVEATTN_UNROLL
    for (int i = 0; i < kNumMMmas * kNumNMmas; ++i) {
      shared.store(i % kNumMMmas, first_n + i / kNumMMmas, cast_tile_[i]);
    }
  }

  // The LDS path: an operand that this wave, or another, stored.
  template <int kKeys>
  WAVEATTN_FN static Fragment get_mma_tile(const SharedTile<kKeys>& shared, int m, int n) {
    return shared.fragment(m, n);
  }

 private:
  Accumulator reg_tile_[kNumNMmas * kNumMMmas];
  Octet cast_tile_[kNumNMmas * kNumMMmas];
};

}  // namespace waveattn
