// Looks at the masks over some scores, to tell whether their tile is skipped, whole or an edge.
#pragma once

#include "common/masks.hpp"

namespace waveattn {

// The keys that one lane judges, which as booleans are one load.
constexpr int kCellKeys = 16;

struct Verdict {
  // If not, the tile is skipped.
  bool keeps_any;
  // If not, the tile is whole: every key is kept, and nothing but zero is added.
  bool changes_any;

  WAVEATTN_FN bool is_edge() const { return keeps_any && changes_any; }
};

// Judges a dense mask's entries by their bits, a word of them at a time.
class EntryJudge {
 public:
  WAVEATTN_FN explicit EntryJudge(DType dtype)
      : size_(size_of(dtype)),
        repeat_(size_ == 1   ? 0x01010101
                : size_ == 2 ? 0x00010001
                             : 1),
        signs_(repeat_ << (8 * size_ - 1)),
        hiding_(size_ == 1   ? 0
                : size_ == 2 ? repeat_ * narrow_to_half(-kInfinity, dtype)
                             : 0xff800000) {}

  WAVEATTN_FN Verdict verdict() const { return {keeps_ != 0, changes_ != 0}; }

  // Reads `columns` entries of `rows` rows, unless an edge shows sooner. The time is latency, so
  // several rows are under way at once.
  WAVEATTN_FN void read(const Rows& mask, u64 first, int rows, int columns) {
    constexpr int kBatch = 8;
    const bool is_wide =
        mask.element == size_ && columns == kCellKeys && (first | mask.token) % sizeof(Octet) == 0;
    const int pieces = is_wide ? size_ : mask.element ? columns : 1;
    WAVEATTN_NO_UNROLL
    for (int n = 0; n < pieces * divide_up(rows, kBatch) && !verdict().is_edge(); ++n) {
      const u64 piece = first + byte_offset(n % pieces, is_wide ? sizeof(Octet) : mask.element);
      const auto for_each_row = [&](auto visit) {
        WAVEATTN_UNROLL_BY_8
        for (int row = 0; row < kBatch; ++row) {
          visit(piece + byte_offset(lesser(n / pieces * kBatch + row, rows - 1), mask.token));
        }
      };
      if (is_wide) {
        for_each_row([&](u64 at) { take(load_global<Octet>(at)); });
      } else if (size_ == 1) {
        for_each_row([&](u64 at) { take(repeat_ * load_global<u8>(at)); });
      } else if (size_ == 2) {
        for_each_row([&](u64 at) { take(repeat_ * load_global<u16>(at)); });
      } else {
        for_each_row([&](u64 at) { take(load_global<u32>(at)); });
      }
    }
  }

 private:
  WAVEATTN_FN void take(Octet words) { take(words.x), take(words.y), take(words.z), take(words.w); }

  WAVEATTN_FN void take(u32 word) {
    keeps_ |= word ^ hiding_;
    // A boolean of zero borrows from its top bit. A float's sign does not matter.
    changes_ |= size_ == 1 ? (word - repeat_) & ~word & signs_ : word & ~signs_;
  }

  int size_;
  // Multiplies an entry into a word of them.
  u32 repeat_;
  u32 signs_;
  u32 hiding_;
  u32 keeps_ = 0;
  u32 changes_ = 0;
};

// Those of `all` that a mask with this stride tells apart.
WAVEATTN_FN Range distinct(Range all, i64 stride) {
  return {all.begin, stride ? all.end : all.begin + 1};
}

WAVEATTN_FN Verdict judge_dense(const AttentionArgs& args, const Sequence& sequence, Range queries,
                                Range heads, Range keys) {
  const Rows& mask = args.mask;
  queries = distinct(queries, mask.token), heads = distinct(heads, mask.head);
  EntryJudge judge(args.mask_dtype);
  for (int head = heads.begin; head < heads.end; ++head) {
    const u64 row = row_address(mask, sequence.batch, queries.begin, head);
    judge.read(mask, row + byte_offset(keys.begin, mask.element), queries.size(), keys.size());
  }
  return judge.verdict();
}

WAVEATTN_FN Verdict judge_pattern(const Pattern& pattern, const Sequence& sequence, Range queries,
                                  Range heads, Range keys) {
  heads = distinct(heads, pattern.entries.head);
  queries.begin -= queries.begin % pattern.queries;
  Verdict verdict = {false, false};
  for (int head = heads.begin; head < heads.end; ++head) {
    for (int query = queries.begin; query < queries.end && !verdict.is_edge();
         query += pattern.queries.value) {
      int hidden = 0;
      for_each_entry(pattern, sequence, query, head, keys,
                     [&](Range run, bool is_kept) { hidden += is_kept ? 0 : run.end - run.begin; });
      verdict.keeps_any |= hidden < keys.end - keys.begin;
      verdict.changes_any |= hidden > 0;
    }
  }
  return verdict;
}

// Each mask is judged alone, so a tile that only several together hide is an edge. All three ranges
// have something in them.
WAVEATTN_FN Verdict judge_cell(const AttentionArgs& args, const Sequence& sequence, Range queries,
                               Range heads, Range keys) {
  Verdict all = {true, false};
  const auto join = [&](Verdict own) {
    all = {all.keeps_any && own.keeps_any, all.changes_any || own.changes_any};
  };
  WAVEATTN_NO_UNROLL
  for (const Pattern& pattern : args.masks.patterns) {
    if (pattern.entries.address) join(judge_pattern(pattern, sequence, queries, heads, keys));
  }
  if (args.mask.address && all.keeps_any) {
    join(judge_dense(args, sequence, queries, heads, keys));
  }
  return all;
}

}  // namespace waveattn
