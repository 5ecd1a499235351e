// waveattn's C library. docs/c.md is its manual.
// Generated from crates/waveattn-c/src by scripts/c-header: do not edit.
//
// Zero each struct, and set its `size` to its `sizeof`. A field that is zero is absent. Structs
// grow only at the end, so a program keeps working with later releases of the library.
// Any function may be called from any thread.

#ifndef WAVEATTN_H_
#define WAVEATTN_H_

#include <stddef.h>
#include <stdint.h>

// IEEE half precision.
#define WAVEATTN_F16 1

// The upper half of a `float`.
#define WAVEATTN_BF16 2

// `float`.
#define WAVEATTN_F32 3

// `int32_t`, for lengths, offsets and page numbers.
#define WAVEATTN_I32 4

// One byte; zero is false.
#define WAVEATTN_BOOL 5

// OCP's 8-bit float, `e4m3fn`, for keys and values.
#define WAVEATTN_F8_E4M3 6

// ggml's blocks, which hold 32 elements in 34 bytes. Shapes and strides count bytes.
#define WAVEATTN_Q8_0 7

// The same in 18 bytes.
#define WAVEATTN_Q4_0 8

// How a call ended. Later releases may add failures. `waveattn_last_error` has the details.
typedef enum waveattn_status {
  WAVEATTN_OK = 0,
  // No device would accept these arguments.
  WAVEATTN_BAD_INPUT = 1,
  // The call is valid, but not on this device or with this release.
  WAVEATTN_UNSUPPORTED = 2,
  // The device, its runtime or its kernels are absent or unusable.
  WAVEATTN_UNAVAILABLE = 3,
  WAVEATTN_OUT_OF_MEMORY = 4,
  // The GPU's runtime refused a call, or earlier work has failed.
  WAVEATTN_RUNTIME = 5,
  // A bug in waveattn.
  WAVEATTN_INTERNAL = 6,
} waveattn_status;

// An open device.
typedef struct waveattn_device waveattn_device;

// A validated call with its kernel chosen, for any tensors of the planned types, shapes and strides.
typedef struct waveattn_plan waveattn_plan;

// A view of the caller's memory. No call keeps a pointer to it, or to its shape or strides.
typedef struct waveattn_tensor {
  size_t size;
  // The element at index zero, in the device's memory. Planning does not look at it.
  void *data;
  // `WAVEATTN_F16` or another of its kind.
  uint32_t dtype;
  // The number of axes.
  uint32_t rank;
  // The extent of each axis.
  const int64_t *shape;
  // The step of each axis, in elements. Null is row-major with no gaps.
  const int64_t *strides;
} waveattn_tensor;

// New keys and values, and the cache that they go to. All but the first four tensors may be null.
// Tables are `int32_t`. No tensor that is written may overlap another.
typedef struct waveattn_append_args {
  size_t size;
  // `[B, L, Hkv, D]`, or `[total, Hkv, D]` if packed: floats, or a quantised cache's own type.
  const struct waveattn_tensor *k;
  // As `k`, but its head size may differ.
  const struct waveattn_tensor *v;
  // Written. `[B, capacity, Hkv, D]` or `[pages, page_size, Hkv, D]`, of floats or quantised.
  const struct waveattn_tensor *k_cache;
  // Written. As `k_cache`, but its type and head size may differ.
  const struct waveattn_tensor *v_cache;
  // `[B]`: the tokens that each sequence already has. The default is 0.
  const struct waveattn_tensor *cache_lens;
  // `[B + 1]`: which rows of packed tokens are whose.
  const struct waveattn_tensor *cu_seqlens;
  // `[B]`: takes only so many of each sequence's new tokens.
  const struct waveattn_tensor *counts;
  // `[B, max_pages]`: the pages of each sequence.
  const struct waveattn_tensor *block_table;
  // `[B, L]` or `[total]`: each token's `page * page_size + offset`. A negative one skips it.
  const struct waveattn_tensor *slots;
  // `[B, L]` or `[total]`: the positions to turn by, if they are not `cache_lens[b] + i`.
  const struct waveattn_tensor *positions;
  // The same for the queries, if theirs differ.
  const struct waveattn_tensor *q_positions;
  // `float`s that broadcast to `[B, Hkv]`, and divide the keys before they become fp8.
  const struct waveattn_tensor *k_scale;
  // The same for the values.
  const struct waveattn_tensor *v_scale;
  // `[positions, R / 2]`: turns the first `R` elements of each key, pairing `i` with `i + R / 2`.
  const struct waveattn_tensor *rotary_cos;
  // As `rotary_cos`.
  const struct waveattn_tensor *rotary_sin;
  // Unless zero, pairs `2i` with `2i + 1` instead.
  int64_t interleaved;
  // Queries to turn as well, dense or packed as `k` is.
  const struct waveattn_tensor *q;
  // Written. It has `q`'s shape.
  const struct waveattn_tensor *q_out;
  // Written. `[B]`: each sequence's new length, which stops at its capacity.
  const struct waveattn_tensor *new_lens;
  // Read and written. `[B]`: one tensor in place of both `cache_lens` and `new_lens`.
  const struct waveattn_tensor *advance;
  // Added to. `[B]`: the tokens that had no place in the cache, and were dropped.
  const struct waveattn_tensor *overflow;
} waveattn_append_args;

// What a device is. Its strings last as long as the process.
typedef struct waveattn_device_info {
  size_t size;
  // The product's name.
  const char *name;
  // The instruction set that the kernels use, such as "gfx1201".
  const char *target;
  // Compute units, streaming multiprocessors or hardware threads.
  uint64_t compute_units;
  uint64_t memory_bytes;
} waveattn_device_info;

// The tensors that attention reads. All but `q`, `k` and `v` may be null.
typedef struct waveattn_inputs {
  size_t size;
  // `[B, Lq, Hq, D]`, or `[total_q, Hq, D]` if packed.
  const struct waveattn_tensor *q;
  // `[B, Lk, Hkv, D]`, `[total_k, Hkv, D]` if packed, or `[pages, page_size, Hkv, D]`.
  const struct waveattn_tensor *k;
  // As `k`, but its head size may differ.
  const struct waveattn_tensor *v;
  // `[B]`: the valid keys of each sequence.
  const struct waveattn_tensor *kv_lens;
  // `[B + 1]`: the offsets that make `q` packed.
  const struct waveattn_tensor *cu_seqlens_q;
  // `[B + 1]`: the offsets that make `k` and `v` packed.
  const struct waveattn_tensor *cu_seqlens_k;
  // `[B, max_pages]`: the pages of each sequence. It needs `kv_lens`.
  const struct waveattn_tensor *block_table;
  // Broadcasts to `[B, Hq, Lq, Lk]`, with any lengths that reach the longest sequence's if the call
  // is packed or paged. True keeps a key; a float is added to its score.
  const struct waveattn_tensor *mask;
  // `[Hq]` or `[B, Hq]`: ALiBi's slopes.
  const struct waveattn_tensor *alibi_slopes;
  // `[Hq]`: one more logit for each head, with a zero value.
  const struct waveattn_tensor *sinks;
  // `[B]`: the valid queries of each sequence.
  const struct waveattn_tensor *q_lens;
  // `[B]`: the keys before this index are hidden.
  const struct waveattn_tensor *kv_starts;
  // As a boolean `mask`, with an entry for each `mask_block` of scores.
  const struct waveattn_tensor *block_mask;
  // `[B, M, M]` booleans: query `i` sees key `Lk - Lq + t` only if `[b][i][t]`.
  const struct waveattn_tensor *tail_mask;
  // `float`s that broadcast to `[B, Hkv]`: what the codes of an fp8 `k` are multiplied by.
  const struct waveattn_tensor *k_scale;
  // The same for `v`.
  const struct waveattn_tensor *v_scale;
} waveattn_inputs;

// An option that may be left out. Write `{1, 255}` to give it.
typedef struct waveattn_optional_int {
  int64_t is_set;
  int64_t value;
} waveattn_optional_int;

// An option that may be left out. Write `{1, 0.125}` to give it.
typedef struct waveattn_optional_float {
  int64_t is_set;
  double value;
} waveattn_optional_float;

// The scalar settings of a call.
typedef struct waveattn_options {
  size_t size;
  // Unless zero, hides the keys after a query's position.
  int64_t causal;
  // Puts query `i` at position `i + offset`. The default is `Lk - Lq` of each sequence.
  struct waveattn_optional_int query_offset;
  // Hides the keys more than this many before a query's position.
  struct waveattn_optional_int window_left;
  // Hides the keys more than this many after a query's position.
  struct waveattn_optional_int window_right;
  // Multiplies each dot product. The default is `1 / sqrt(D)`.
  struct waveattn_optional_float scale;
  // Replaces each score `s` with `cap * tanh(s / cap)`.
  struct waveattn_optional_float softcap;
  // Divides the keys into this many parts. The default suits the device.
  struct waveattn_optional_int splits;
  // Forces a Radeon's prefill schedule: "minimal", "ping-pong" or "ring".
  const char *schedule;
  // Forces the kernel of this name.
  const char *kernel;
  // Hides the keys outside the chunk of this many that a query's position lies in.
  struct waveattn_optional_int chunk;
  // The queries and the keys that share an entry of `block_mask`.
  uint64_t mask_block[2];
  // Unless zero, a sequence's bits depend on nothing but its own data and options.
  int64_t batch_invariant;
} waveattn_options;

// What a plan has chosen, and what its launches need.
typedef struct waveattn_plan_info {
  size_t size;
  // The kernel's name, which lasts as long as the process. Names may change between releases.
  const char *kernel;
  // The scratch memory that a launch needs. It may be 0.
  size_t workspace_bytes;
} waveattn_plan_info;

// The memory that a launch writes. None of it may overlap, or overlap an input.
typedef struct waveattn_outputs {
  size_t size;
  // `q`'s type and shape, but as wide as `v`.
  const struct waveattn_tensor *out;
  // Null, or `float`s for the logarithm of each softmax denominator: `[B, Hq, Lq]`, or
  // `[Hq, total_q]` if `q` is packed.
  const struct waveattn_tensor *lse;
  // Scratch memory, aligned to 4 bytes. Launches that may run at once each need their own.
  void *workspace;
  // At least the plan's `workspace_bytes`.
  size_t workspace_bytes;
} waveattn_outputs;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *waveattn_version(void);

// Queues one launch on `stream` that turns, quantises and writes new tokens. The stream and the
// tensors are as for `waveattn_plan_launch`, and a graph can capture it too. It never writes outside
// the cache. On the CPU a token with no place is an error, unless `overflow` is given.
enum waveattn_status waveattn_append(const struct waveattn_device *device,
                                     void *stream,
                                     const struct waveattn_append_args *args);

// Opens "cpu", "hip:N" or "cuda:N". GPUs have their runtime's numbers, so to list them, count up
// from 0. On failure `*device` is null.
//
// `tuning` is null, or the path of a file from `waveattn tune`, whose kernels plans then take.
enum waveattn_status waveattn_device_open(const char *name,
                                          const char *tuning,
                                          struct waveattn_device **device);

// Fills `info`, whose `size` the caller has set.
enum waveattn_status waveattn_device_describe(const struct waveattn_device *device,
                                              struct waveattn_device_info *info);

// Closes a device, or does nothing with null. Its plans stay valid. Whichever of them and it goes
// last waits for the GPU and unloads the kernels, which no graph may then use.
void waveattn_device_close(struct waveattn_device *device);

// Validates a call and loads its kernel. `options` may be null. On failure `*plan` is null.
enum waveattn_status waveattn_plan_create(const struct waveattn_device *device,
                                          const struct waveattn_inputs *inputs,
                                          const struct waveattn_options *options,
                                          struct waveattn_plan **plan);

// Fills `info`, whose `size` the caller has set.
enum waveattn_status waveattn_plan_describe(const struct waveattn_plan *plan,
                                            struct waveattn_plan_info *info);

// Queues the call on `stream`, a `hipStream_t` or `CUstream` of the plan's device. Null is the
// default stream. It neither allocates on the GPU nor waits for it, so a graph can capture it. The
// tensors' memory must last until the work is done. On the CPU it ignores `stream`, and returns
// when the work is done.
//
// Unless `kernel` is null it gets the name of the kernel that runs: the plan's, or its general
// twin where an address is not a multiple of 16.
enum waveattn_status waveattn_plan_launch(const struct waveattn_plan *plan,
                                          void *stream,
                                          const struct waveattn_inputs *inputs,
                                          const struct waveattn_outputs *outputs,
                                          const char **kernel);

// Destroys a plan, or does nothing with null. Its launches need not have finished.
void waveattn_plan_destroy(struct waveattn_plan *plan);

// Why this thread's latest failing call failed. The text lasts until the thread's next failure.
const char *waveattn_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WAVEATTN_H_ */
