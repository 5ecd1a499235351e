// Finds a key in a dense, packed or paged tensor.
#pragma once

#include "cuda/attention/side.hpp"

namespace waveattn {

// Where a key or its value is stored.
struct KeyPlace {
  int batch_or_page;
  int token;

  WAVEATTN_FN bool exists() const { return batch_or_page >= 0; }

  // A key past the sequence's end is in batch -1, which lies outside every tensor.
  // `slot` is what the block table holds for the key, if there is one.
  WAVEATTN_FN static KeyPlace of(const Call& call, const Sequence& sequence, u32 key, int slot) {
    const Sequences& all = call.args.sequences;
    const bool is_paged = all.block_table.address;
    const int batch = all.cu_seqlens_k.address ? 0 : sequence.batch;
    const int outer = is_paged ? safe_page(all, slot) : batch;
    const int token = is_paged ? key % call.args.page_size : sequence.keys.first + key;
    return key < static_cast<u32>(sequence.keys.count) ? KeyPlace{outer, token} : KeyPlace{-1, 0};
  }

  WAVEATTN_FN static KeyPlace of(const Call& call, const Sequence& sequence, u32 key) {
    const Sequences& all = call.args.sequences;
    const bool has_slot = all.block_table.address && key < static_cast<u32>(sequence.keys.count);
    return of(call, sequence, key,
              has_slot ? read_page(all, sequence.batch, key / call.args.page_size) : 0);
  }
};

}  // namespace waveattn
