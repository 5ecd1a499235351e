// Which keys the causal flag, the windows, the chunks, the start and the length leave visible.
#pragma once

#include "common/sequence.hpp"

namespace waveattn {

// The half-open range `begin..end`, which is empty unless `begin < end`.
struct Range {
  int begin;
  int end;

  WAVEATTN_FN bool is_empty() const { return begin >= end; }
  WAVEATTN_FN int size() const { return greater(end - begin, 0); }
  WAVEATTN_FN bool contains(int index) const { return begin <= index && index < end; }
  WAVEATTN_FN bool covers(Range other) const { return begin <= other.begin && other.end <= end; }
  WAVEATTN_FN Range within(Range other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

// The band of one sequence.
struct Visibility {
  Band band;
  int shift;
  Range keys;
  int chunk;
  int chunk_offset;

  // Only general kernels know chunks.
  WAVEATTN_FN Visibility(const AttentionArgs& args, const Sequence& sequence, bool general)
      : band(args.band),
        shift(band.bottom_right ? sequence.keys.count - sequence.queries.count : 0),
        keys{sequence.start, sequence.keys.count},
        chunk(general ? args.masks.chunk : 0),
        chunk_offset(args.masks.chunk_offset) {}

  WAVEATTN_FN Range seen_by(int query) const { return seen_by_any(query, query); }

  // Tiles outside this range are skipped.
  WAVEATTN_FN Range seen_by_any(int first_query, int last_query) const {
    const Range seen =
        keys.within({first_query + shift + band.lower, last_query + shift + band.upper + 1});
    if (chunk == 0) return seen;
    return seen.within({chunk_of(first_query).begin, chunk_of(last_query).end});
  }

  WAVEATTN_FN Range chunk_of(int query) const {
    const int position = query + shift + chunk_offset;
    if (position < keys.begin) return {keys.begin, keys.begin};
    const int into_chunk = static_cast<int>(static_cast<u32>(position - keys.begin) % chunk);
    const int first = lesser(position - into_chunk, kMaxLength);
    return {first, first + lesser(chunk, kMaxLength)};
  }

  // Tiles inside this range need no mask.
  WAVEATTN_FN Range seen_by_all(int first_query, int last_query) const {
    return seen_by_any(last_query, first_query);
  }

  // Where ALiBi puts a query among the keys, without the band's excess.
  WAVEATTN_FN int position_of(int query) const { return query + shift + band.offset; }
};

// The tiles of `tile_keys` keys that hold any of `keys`.
WAVEATTN_FN Range tiles_holding(Range keys, int tile_keys) {
  if (keys.is_empty()) return {0, 0};
  return {static_cast<int>(static_cast<u32>(keys.begin) / tile_keys),
          divide_up(keys.end, tile_keys)};
}

// The tiles that hold nothing but `keys`.
WAVEATTN_FN Range tiles_inside(Range keys, int tile_keys) {
  if (keys.is_empty()) return {0, 0};
  return {divide_up(keys.begin, tile_keys),
          static_cast<int>(static_cast<u32>(keys.end) / tile_keys)};
}

// One of `splits` nearly equal parts of `tiles`.
WAVEATTN_FN Range split_of(Range tiles, int split, int splits) {
  const u32 count = tiles.end - tiles.begin;
  const int each = static_cast<int>(count / splits);
  const int longer = static_cast<int>(count) - each * splits;
  const int begin = tiles.begin + split * each + lesser(split, longer);
  return {begin, begin + each + (split < longer)};
}

}  // namespace waveattn
