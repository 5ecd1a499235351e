// How a prefill wave's P gets from the first product to the second: in registers, or through LDS.
// On gfx11 the trip through LDS replaces the exchange between half-waves, trading twelve VALU
// instructions for twelve LDS cycles on each 16 keys.
#pragma once

#include "rdna/prefill_wave.hpp"

namespace waveattn {

// It lives in LDS, where each wave has a tile of its own, so no barrier is involved.
template <class Wave, int kWaves, bool kThroughLds>
class PRoute {
  using P = typename Wave::P;

 public:
  WAVEATTN_FN void send(const Wave& wave, const P& p, int tile) {
    if constexpr (kThroughLds) {
      if (wave.sees(tile)) p.copy_to_shared(tiles_[wave_id()]);
    }
  }

  // O += P V, if the wave sees the tile.
  template <class Values>
  WAVEATTN_FN void multiply(Wave& wave, const P& p, const Values& values, int tile) const {
    if (!wave.sees(tile)) return;
    if constexpr (kThroughLds) {
      syncwarp();  // Lanes read what other lanes of this wave stored.
      wave.multiply_values(values, [&](int m, int n) WAVEATTN_INLINE {
        return P::get_mma_tile(tiles_[wave_id()], m, n);
      });
    } else {
      wave.multiply_values(values, p);
    }
  }

 private:
  typename P::template SharedTile<> tiles_[kThroughLds ? kWaves : 0];
};

}  // namespace waveattn
