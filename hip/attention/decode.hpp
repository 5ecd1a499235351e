// Decode: 16 rows against many keys, which is bound by memory. All waves load. For Q K' they split
// the keys, for P V the output's columns, and so P crosses between waves through LDS.
#pragma once

#include "hip/attention/exchange_loop.hpp"
#include "hip/attention/output.hpp"
#include "hip/attention/scores.hpp"
#include "hip/attention/softmax.hpp"
#include "hip/tiles/p_buffer.hpp"

namespace waveattn {

template <DType kDtype, TileShape kShape, int kWaves, bool kMixed>
class Decode {
  static constexpr Flavour kFlavour = {kDtype, /*general=*/true, kMixed};
  // The waves that take 16 keys each. A large head leaves room in LDS for fewer keys than waves.
  static constexpr int kKeyWaves = kShape.keys / kMma;
  static constexpr int kSteps = kShape.head_dim / kMma;
  static constexpr int kColumns = kShape.head_dim_v / kMma / kWaves;
  static_assert(kKeyWaves <= kWaves && kColumns * kWaves * kMma == kShape.head_dim_v);

  using P = PRegisterBuffer<kDtype, 1, 1>;
  using Softmax = OnlineSoftmax<kDtype>;

  struct Shared {
    Stage<kShape> stage;
    QueryTile<kMma, kShape.head_dim> q;
    typename P::template SharedTile<kShape.keys> p;
    // Each key wave's maximum of each row, and at the end its sum.
    float per_row[kKeyWaves][kMma];
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

 public:
  static constexpr int kThreads = kWaves * kWaveSize;
  static constexpr int kRows = kMma;

  WAVEATTN_FN static void run(const AttentionArgs& args) {
    WAVEATTN_SHARED static Shared shared;
    const Work work(args, kRows, kShape.keys, Work::kGeneral);
    if (work.is_idle()) return;
    Decode wave(work, shared);
    run_exchange_loop<kShape, kWaves, kFlavour>(work, shared.stage, wave);
  }

  WAVEATTN_FN void flush_if_due(int step) {
    if (is_flush_due<kDtype, kShape.keys>(work_, step)) out_.flush(work_, row_, first_column());
  }

  WAVEATTN_FN void compute_scores(Visit tile) {
    p_.zero();
    if (!has_keys()) return;
    Accumulator& scores = p_.get_reg_tile(0, 0);
    Fragment q;
    for_each_fragment<2 * kSteps>(
        [&](int i) WAVEATTN_INLINE {
          return i % 2 ? shared_.stage.keys.fragment(wave_id(), i / 2)
                       : shared_.q.fragment(0, i / 2);
        },
        [&](int i, Fragment loaded) WAVEATTN_INLINE {
          if (i % 2) scores = mma<kDtype>(loaded, q, scores);
          q = loaded;
        });
    const int first_key = tile.number * kShape.keys + kMma * wave_id();
    const bool at_edge = !seen_by_all_.covers({first_key, first_key + kMma});
    rules_.apply(p_.get_reg_row(0), terms_, first_key, at_edge, tile.masked & 1);
    share(row_max(p_, 0));
  }

  // Every wave sees the same maxima, so all rescale their columns alike.
  WAVEATTN_FN void softmax(Visit) {
    float max = -kInfinity;
    WAVEATTN_UNROLL
    for (const auto& maxima : shared_.per_row) max = float_max(max, maxima[lane_column()]);
    const float correction = softmax_.update_max(max, rules_.scale_log2());
    if (pinned_uniform(lanes_where(correction != 1))) out_.rescale(correction);
    if (!has_keys()) return;
    softmax_.add(softmax_.exponentiate(p_, 0, rules_.scale_log2()));
    p_.copy_to_shared(shared_.p, wave_id());
  }

  WAVEATTN_FN void accumulate(Visit) {
    Fragment p;
    for_each_fragment<kKeyWaves * kColumns>(
        [&](int i) WAVEATTN_INLINE {
          return shared_.stage.values.fragment(first_column() + i % kColumns, i / kColumns);
        },
        [&](int i, Fragment v) WAVEATTN_INLINE {
          if (i % kColumns == 0) p = P::get_mma_tile(shared_.p, 0, i / kColumns);
          out_.add_product(i % kColumns, v, p);
        });
  }

  WAVEATTN_FN void store() {
    if (has_keys()) share(softmax_.row_sum());
    lds_barrier();  // Every wave's sum must be stored before any is read.
    float sum = 0;
    WAVEATTN_UNROLL
    for (const auto& sums : shared_.per_row) sum += sums[lane_column()];
    out_.unflush(work_, row_, first_column());
    out_.store(work_, row_, first_column(), softmax_.denominator(sum, rules_.scale()),
               Softmax::kUnscale);
  }

 private:
  WAVEATTN_FN Decode(const Work& work, Shared& shared)
      : work_(work),
        shared_(shared),
        rules_(work, 0),
        row_(work.row(lane_column())),
        terms_(rules_.terms_of(row_)),
        seen_by_all_(work.keys_of(0, kRows).all) {
    const QueryRow<kFlavour> query(work, row_);
    if constexpr (kMixed) rules_.scale_products(query.factor());
    for (int step = wave_id(); step < kSteps; step += kWaves) {
      Octet octet[1];
      query.load(octet, step);
      shared.q.store(0, step, octet[0]);
    }
  }

  WAVEATTN_FN static bool has_keys() { return kKeyWaves == kWaves || wave_id() < kKeyWaves; }

  WAVEATTN_FN static int first_column() { return wave_id() * kColumns; }

  WAVEATTN_FN void share(float of_row) {
    if (lane_half() == 0) shared_.per_row[wave_id()][lane_column()] = of_row;
  }

  const Work& work_;
  Shared& shared_;
  ScoreRules<kFlavour, 1> rules_;
  Row row_;
  RowTerms terms_;
  Range seen_by_all_;
  P p_;
  Softmax softmax_;
  OutputRow<kFlavour, kColumns> out_;
};

}  // namespace waveattn
