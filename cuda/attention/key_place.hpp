// Finds a key in a dense, packed or paged tensor.
#pragma once

#include "cuda/attention/shared.hpp"

namespace waveattn {

// Where a key or its value is stored.
struct KeyPlace {
  int batch_or_page;
  int token;

  WAVEATTN_FN bool exists() const { return batch_or_page >= 0; }

  // A key past the sequence's end is in batch -1, which lies outside every tensor.
  // `slot` is what the block table holds for the key, if there is one.
  WAVEATTN_FN static KeyPlace of(const Call& call, const Sequence& sequence, u32 key, int slot) {
    if (key >= static_cast<u32>(sequence.keys.count)) return {-1, 0};
    const Sequences& all = call.args.sequences;
    if (!all.block_table.address) {
      return {all.cu_seqlens_k.address ? 0 : sequence.batch,
              sequence.keys.first + static_cast<int>(key)};
    }
    return {safe_page(all, slot), static_cast<int>(key % call.args.page_size)};
  }

  WAVEATTN_FN static KeyPlace of(const Call& call, const Sequence& sequence, u32 key) {
    return of(call, sequence, key, read_slot(call, sequence, key));
  }

  WAVEATTN_FN static int read_slot(const Call& call, const Sequence& sequence, u32 key) {
    const Sequences& all = call.args.sequences;
    if (!all.block_table.address || key >= static_cast<u32>(sequence.keys.count)) return 0;
    return read_page(all, sequence.batch, key / call.args.page_size);
  }
};

}  // namespace waveattn
