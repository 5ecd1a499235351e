// What the roles of the attention kernel share: its shape, its arguments and its shared memory.
#pragma once

#include "common/divisor.hpp"
#include "common/quantised.hpp"
#include "common/softmax.hpp"
#include "common/tile_list.hpp"
#include "cuda/arch/copy.hpp"
#include "cuda/arch/mma.hpp"
#include "cuda/arch/ring.hpp"

namespace waveattn {

// The build defines these from one row of its variant table.
constexpr DType kDtype = WAVEATTN_TYPE;
constexpr int kHeadDim = WAVEATTN_HEAD_DIM;
constexpr int kHeadDimV = WAVEATTN_HEAD_DIM_V;
// Warp groups that compute, each on 64 rows.
constexpr int kConsumers = WAVEATTN_CONSUMERS;
// Whether the values are the first columns of the keys. The consumers then have the same rows, and
// share out the columns of the output.
constexpr bool kLatent = WAVEATTN_LATENT;
// Blocks that take each job together, and load its keys and values once for all.
constexpr int kClusterSize = WAVEATTN_CLUSTER_SIZE;
constexpr int kTileKeys = WAVEATTN_TILE_KEYS;
// Slots in the ring of keys, and in that of values.
constexpr int kKeyStages = WAVEATTN_KEY_STAGES;
constexpr int kValueStages = WAVEATTN_VALUE_STAGES;
constexpr bool kQueriesInRegisters = WAVEATTN_QUERIES_IN_REGISTERS;
// Whether it takes any strides and page size, and can modify scores.
constexpr bool kGeneral = WAVEATTN_GENERAL;
// The room that it has for a row of a tile of the dense mask.
constexpr int kMaskBytes = WAVEATTN_MASK_BYTES;
// Whether a chunk of ones follows each row of values, so that the product sums the weights too.
constexpr bool kOnesColumn = WAVEATTN_ONES_COLUMN;
// Whether it takes quantised keys and values, and f32 queries. Either some warp groups expand the
// codes into tiles, or the kernel is direct: its consumers' warps all have the same 16 rows, and
// each expands a slice of the keys into its own registers.
constexpr bool kMixed = WAVEATTN_MIXED;
constexpr int kExpanders = WAVEATTN_EXPANDERS;
#define WAVEATTN_DIRECT (WAVEATTN_MIXED && WAVEATTN_EXPANDERS == 0)
constexpr bool kDirect = WAVEATTN_DIRECT;
static_assert(!kMixed || (kGeneral && kMaskBytes == 0 && kKeyStages <= 2), "codes take that room");
static_assert(!kGeneral || (kClusterSize == 1 && !kLatent), "these load with TMA alone");

// A block's runs of rows, and the columns of the values that each consumer multiplies.
constexpr int kRowGroups = kLatent || kDirect ? 1 : kConsumers;
constexpr int kQueryRows = kDirect ? kWarpRows : kGroupRows;
constexpr int kValueColumns = kLatent ? kHeadDimV / kConsumers : kHeadDimV;
WAVEATTN_FN int row_group_of(int consumer) { return kLatent ? 0 : consumer; }
// The ring of keys holds their columns from this one on. In latent attention the ring of values
// holds those before, which are the second consumer's values, and the first's follow them.
constexpr int kFirstKeyColumn = kLatent ? kValueColumns : 0;
WAVEATTN_FN int first_column_of(int consumer) { return consumer == 0 ? kFirstKeyColumn : 0; }

// The keys of a tile that one consumer warp scores, and the first of them.
constexpr int kConsumerWarps = kConsumers * kGroupWarps;
constexpr int kOwnKeys = kDirect ? kTileKeys / kConsumerWarps : kTileKeys;
WAVEATTN_FN int first_own_key() {
  return kDirect ? (pinned(threadIdx.x) / kWarpThreads - kGroupWarps) * kOwnKeys : 0;
}
// A consumer thread's upper (0) or lower (1) row.
WAVEATTN_FN int own_row(int half) {
  return kDirect ? half * 8 + lane_index() / 4 : accumulator_row(half);
}

// How many warps, or warp groups, release a slot of codes, and one of queries.
constexpr int kCodeReaders = kDirect ? kConsumerWarps : kGroupWarps;
constexpr int kQueryReaders = kDirect ? kConsumerWarps : 1;

constexpr int kValueChunks = kValueColumns / kChunkColumns;
constexpr int kOutputColumns = kValueColumns + kOnesColumn * kChunkColumns;
// A thread's elements in a row of the output, without the sums that follow them.
constexpr int kRowValues = Accumulator<kValueColumns>::kPerRow;
constexpr int kBlockGroups = 1 + kConsumers + kExpanders;
constexpr int kBlockThreads = kBlockGroups * kGroupThreads;
constexpr int kWorkStages = 4;

// A tensor as TMA sees it. The axes are element, head, token and then batch or page.
//
// TMA takes several times as long over a row that leaves the tensor as over one inside it, so no
// box is wider than the head. The rows of a narrow box still lie a whole swizzled row apart.
struct PanelMaps {
  TensorMap whole;
  // For the panel in which the head ends.
  TensorMap last;
};

struct TensorMaps {
  PanelMaps q, k, v;
  TensorMap mask;
};

// TMA writes this many chunks of each row.
WAVEATTN_FN int chunks_of(int head_dim) { return divide_up(head_dim, kChunkColumns); }

// The tile of keys that a job visits at one of its steps.
struct Stop {
  int tile;
  // Whether a mask has anything to say of it.
  bool is_masked;
};

struct Call {
  const TensorMaps& maps;
  const AttentionArgs& args;
  const Tiling& tiling;

  WAVEATTN_FN bool uses_tma() const { return !kGeneral || tiling.box_keys > 0; }
  WAVEATTN_FN bool has_factors() const { return kMixed && tiling.has_factors; }
  WAVEATTN_FN int key_stages() const { return kGeneral ? tiling.key_stages : kKeyStages; }
  WAVEATTN_FN void skip_spare_slot(RingState<kKeyStages>& keys) const {
    if (kGeneral && kKeyStages > 2 && keys.stage == key_stages()) keys = {0, keys.phase + 1};
  }
  // Whether the tile's entries of the dense mask pass through shared memory.
  WAVEATTN_FN bool stages(Stop stop) const {
    return kMaskBytes > 0 && tiling.stages_mask && stop.is_masked;
  }
};

// This block's place among the rows of a job. A cluster's blocks have the same tokens if the host
// left each pack of heads enough for all, and otherwise the same heads.
struct BlockPlace {
  int job_heads;
  int job_tokens;
  int tokens;
  int head_offset = 0;
  int token_offset = 0;

  WAVEATTN_FN explicit BlockPlace(const Call& call)
      : job_heads(call.tiling.packed_heads), tokens(kRowGroups * call.tiling.group_tokens) {
    job_tokens = tokens;
    if (kClusterSize == 1) return;
    if (static_cast<int>(call.tiling.head_packs.value) * job_heads < call.args.heads_q) {
      head_offset = cluster_rank() * job_heads;
      job_heads *= kClusterSize;
    } else {
      token_offset = cluster_rank() * job_tokens;
      job_tokens *= kClusterSize;
    }
  }
};

WAVEATTN_FN Range keys_of(int tile) { return {tile * kTileKeys, (tile + 1) * kTileKeys}; }

// Which tile each of a job's steps visits. In a plain kernel the steps are the tiles.
struct Route {
  // The first, and one past the last. Empty only in the job that says that there are no more.
  // They are the same in all blocks of a cluster, whose rings move in step.
  Range steps;
#if WAVEATTN_GENERAL
  TileList list;
  // With no list, the first step visits the tile this much later, and the steps wrap around.
  int rotation;
  int first_masked_tile;

  WAVEATTN_FN Stop at(const Call& call, int step) const {
    if (call.args.tile_lists.address) {
      const Visit visit = list.at(step);
      return {visit.number, visit.masked != 0};
    }
    int tile = step + rotation;
    const int lap = steps.end - 1 + call.tiling.stride - steps.begin;
    tile -= tile >= steps.end ? lap : 0;
    return {tile, tile >= first_masked_tile};
  }
#else
  WAVEATTN_FN Stop at(const Call&, int step) const { return {step, false}; }
#endif
};

// One block's part of a job: its rows against its split's tiles of keys. A row group is
// `tiling.group_tokens` tokens, each with `tiling.packed_heads` heads that share keys and values.
struct Work {
  Sequence sequence;
  int first_query;
  int first_head;
  int kv_head;
  // In a call that is not dealt, it has only the split and the splits.
  Job job;
  // Counted across the batch if that is packed.
  int query_tile;
  Route route;
  // The keys that all its rows see.
  Range unmasked;
  // Outside this range of keys, a tile may hold values that no query of the sequence sees.
  Range clean;

  WAVEATTN_FN bool exists() const { return route.steps.end > 0; }
};

// What a general kernel's consumers are told of a tile, beside its keys. Every branch between two
// turns costs, so the producer works it out.
struct Note {
  u32 word;

  Note() = default;
  WAVEATTN_FN Note(const Call& call, const Work& work, Stop stop) {
    const bool at_edge = !work.unmasked.covers(keys_of(stop.tile));
    word = stop.tile << 5 | at_edge << 4 | stop.is_masked << 3 |
           (at_edge          ? kNoForm
            : stop.is_masked ? call.tiling.masked_form
                             : call.tiling.whole_form);
  }

  WAVEATTN_FN Stop stop() const { return {static_cast<int>(word >> 5), (word & 8) != 0}; }
  // Whether the band hides any of it.
  WAVEATTN_FN bool at_edge() const { return word & 16; }
  WAVEATTN_FN int form() const { return word & 7; }
};

// One of a consumer's rows.
struct Row {
  int query;
  int head;
  bool exists;

  WAVEATTN_FN Row(const Tiling& tiling, const Work& work, int row_group, int row) {
    const int token = row * tiling.packed_heads_reciprocal >> 16;
    query = work.first_query + row_group * tiling.group_tokens + token;
    head = work.first_head + row - token * tiling.packed_heads;
    exists = token < tiling.group_tokens && query < work.sequence.queries.count;
  }
};

// A consumer thread's two rows.
struct RowPair {
  Row rows[2];

  WAVEATTN_FN RowPair(const Call& call, const Work& work, int consumer)
      : rows{{call.tiling, work, row_group_of(consumer), own_row(0)},
             {call.tiling, work, row_group_of(consumer), own_row(1)}} {}

  WAVEATTN_FN const Row& operator[](int half) const { return rows[half]; }
};

using QueryTile = SharedTile<kQueryRows, kHeadDim>;
#if WAVEATTN_DIRECT
// It never uses these, so they are the least that there can be.
using KeyTile = SharedTile<kStepDepth, kPanelColumns>;
using ValueTile = KeyTile;
#else
using KeyTile = SharedTile<kTileKeys, kHeadDim - kFirstKeyColumn>;
using ValueTile = SharedTile<kTileKeys, kOutputColumns>;
#endif

using Scores = Accumulator<kOwnKeys>;
using Probabilities = RegisterTile<kOwnKeys>;
using Output = Accumulator<kOutputColumns>;

// The key of a consumer thread's first score.
WAVEATTN_FN int first_scored_key(int tile) {
  return tile * kTileKeys + first_own_key() + Scores::first_column();
}

using WorkRing = NvidiaMbarBackend<kWorkStages>;

// What one latent consumer hands the other for a tile. Each thread has its own column.
struct Handoff {
  uint4 weights[kTileKeys / kStepDepth][kGroupThreads];
  float4 softmax[kGroupThreads];
};

// What the warps of a direct kernel hand each other at the end of a job, for eight rows at a time.
struct alignas(1024) Exchange {
  // Each lane's, with a gap that spreads them over the banks.
  float sums[kConsumerWarps][kWarpThreads][kHeadDimV / 4 + 4];
  Denominator denominators[kConsumerWarps][8];
};

// What only a mixed kernel has.
struct MixedShared {
  // For the codes of K and of V. Each warp releases them by itself.
  RingSignals<kMostCodeStages, kCodeReaders> signals[2];
  // As in `Shared`, for the codes of K.
  Note notes[2][kMostCodeStages];
  // What each row's dot products must be multiplied by. They come and go with the queries.
  float factors[kRowGroups][kGroupRows];

  WAVEATTN_FN Note& note_of(RingState<kMostCodeStages> keys) {
    return notes[keys.phase % 2][keys.stage];
  }
};

struct Shared {
  QueryTile queries[kRowGroups];
  ValueTile values[kValueStages];
#if WAVEATTN_LATENT
  Handoff handoff;
#elif WAVEATTN_DIRECT
  Exchange exchange;
#endif
  alignas(MixedShared) u8 mixed_bytes[kMixed ? 1024 : 1];
  Work work[kWorkStages];
  RingSignals<1, kQueryReaders> query_signals[kRowGroups];
  RingSignals<kKeyStages, kRowGroups, kClusterSize> key_signals;
  RingSignals<kValueStages, kConsumers, kClusterSize> value_signals;
  // Each warp releases these by itself.
  RingSignals<1, kGroupWarps> mask_signals[kConsumers];
#if WAVEATTN_LATENT
  Mbarrier handoff_signals[2];
#endif
  Mbarrier job_wanted;
  Mbarrier work_signals[2 * kWorkStages];
  PairRelay job_relay;
  // The scheduler's own.
  u32 job_index;
  // For two laps of the keys, so that one can be written before its slot is empty.
  Note notes[2][kKeyStages];
  // A general kernel may be launched without the last. Its room then goes to the tiles of the mask,
  // or to the L1 cache, through which all that is gathered must pass.
  KeyTile keys[kKeyStages];

  WAVEATTN_FN Note& note_of(RingState<kKeyStages> keys) {
    return notes[keys.phase % 2][keys.stage];
  }
  WAVEATTN_FN MixedShared& mixed() {
    static_assert(!kMixed || sizeof(MixedShared) <= sizeof(mixed_bytes));
    return *reinterpret_cast<MixedShared*>(mixed_bytes);
  }
#if WAVEATTN_LATENT
  WAVEATTN_FN NvidiaMbarBackend<1> handoff_ring() { return NvidiaMbarBackend<1>(handoff_signals); }
#endif
  WAVEATTN_FN WorkRing work_ring() { return WorkRing(work_signals); }
};
static_assert(sizeof(Shared) == WAVEATTN_SHARED_BYTES);

// Takes a block's jobs in order. Every thread but the scheduler's warp releases each job.
struct WorkReader {
  Shared& shared;
  RingState<kWorkStages> state = RingState<kWorkStages>::consumer();

  // Returns the job's slot.
  WAVEATTN_FN int next() {
    const int slot = state.stage;
    shared.work_ring().wait_full(slot, state.phase);
    state.step();
    return slot;
  }

  WAVEATTN_FN void release(int slot) const { shared.work_ring().arrive_empty(slot); }
};

template <class Visitor>
WAVEATTN_FN void for_each_job(Shared& shared, Visitor visit) {
  for (WorkReader reader{shared};;) {
    const int slot = reader.next();
    if (!shared.work[slot].exists()) return;
    visit(shared.work[slot]);
    reader.release(slot);
    syncwarp();
  }
}

template <class Visitor>
WAVEATTN_FN void for_each_step(const Call& call, Shared& shared, Visitor visit) {
  for_each_job(shared, [&](const Work& work) {
    const Route& route = work.route;
#pragma unroll 1
    for (int step = route.steps.begin; step < route.steps.end; step += call.tiling.stride) {
      visit(work, step, route.at(call, step));
    }
  });
}

}  // namespace waveattn
