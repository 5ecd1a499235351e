// K or V, and the ring in which a mixed kernel keeps its tiles as they are stored.
#pragma once

#include "cuda/attention/shared.hpp"

namespace waveattn {

template <bool kValues>
struct Side {
  static constexpr int kColumns = kValues ? kValueColumns : kHeadDim;

  const Call& call;

  WAVEATTN_FN const Rows& rows() const { return kValues ? call.args.v : call.args.k; }
  WAVEATTN_FN DType dtype() const {
    return !kMixed ? kDtype : kValues ? call.args.v_dtype : call.args.k_dtype;
  }
  WAVEATTN_FN int width() const { return kValues ? call.args.head_dim_v : call.args.head_dim; }
  WAVEATTN_FN int row_bytes() const {
    return is_quantised(dtype()) ? waveattn::row_bytes(dtype(), width()) : width() * sizeof(u16);
  }
  WAVEATTN_FN bool is_wide() const {
    return kValues ? call.args.grid.wide_v : call.args.grid.wide_k;
  }
  WAVEATTN_FN const CodeLayout& codes() const {
    return kValues ? call.tiling.value_codes : call.tiling.key_codes;
  }
  // Where in each row of the ring a head's codes begin.
  WAVEATTN_FN u32 lead(u32 kv_head) const {
    return (rows().address + kv_head * rows().head) & (codes().piece_bytes - 1);
  }
  WAVEATTN_FN bool has_codes() const { return kDirect || (kMixed && codes().stages > 0); }
};

// One end of a ring of codes. A slot has a row for each key: the aligned pieces of memory that hold
// its codes.
struct CodeRing {
  const CodeLayout& layout;
  u8* slots;
  RingBuffer<kMostCodeStages, kCodeReaders> ring;
  RingState<kMostCodeStages> state = ring.start();

  template <bool kValues>
  WAVEATTN_FN CodeRing(Side<kValues> side, Shared& shared)
      : layout(side.codes()),
        slots(reinterpret_cast<u8*>(&shared + 1) + layout.offset),
        ring(shared.mixed().signals[kValues].ring()) {}

  WAVEATTN_FN u8* row(int key) const {
    return slots + (state.stage * layout.slot_bytes + key * layout.pitch);
  }

  // Follows each step of the state.
  WAVEATTN_FN void skip_spare_slots() {
    if (state.stage == layout.stages) state = {0, state.phase + 1};
  }

  // A whole warp calls this.
  WAVEATTN_FN void release() {
    // Every lane must have read its codes before one speaks for all.
    syncwarp();
    ring.consumer_signal_empty(state.stage, lane_index());
    state.step();
    skip_spare_slots();
  }
};

}  // namespace waveattn
