// Arithmetic, memory access and thread identity on NVIDIA GPUs, and what common/ asks of a target.
#pragma once

#include "common/dtype.hpp"

#define WAVEATTN_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define WAVEATTN_IN_PLACE __grid_constant__
#define WAVEATTN_SHARED __shared__

namespace waveattn {

constexpr int kWarpThreads = 32;
constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = kGroupThreads / kWarpThreads;
constexpr u32 kAllLanes = 0xffffffff;

// Eight 16-bit elements: what a lane moves in one instruction.
using Octet = uint4;

WAVEATTN_FN u32 workgroup_id() { return blockIdx.x; }
WAVEATTN_FN u32 thread_id() { return threadIdx.x; }

WAVEATTN_FN float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WAVEATTN_FN float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WAVEATTN_FN float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Good to about 16 bits: `src/backend/cuda/forms.rs` says where that will do.
WAVEATTN_FN float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

WAVEATTN_FN float float_max(float a, float b) { return fmaxf(a, b); }
WAVEATTN_FN float float_abs(float x) { return fabsf(x); }
// It is never fused with an addition.
WAVEATTN_FN float rounded_product(float a, float b) { return __fmul_rn(a, b); }

WAVEATTN_FN float widen_f16(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

WAVEATTN_FN float widen_bf16(u16 bits) { return __uint_as_float(static_cast<u32>(bits) << 16); }

// Rounds both to nearest even, and puts `low` in the low half.
WAVEATTN_FN u32 pack_halves(float low, float high, DType dtype) {
  u32 f16s, bf16s;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(f16s) : "f"(high), "f"(low));
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bf16s) : "f"(high), "f"(low));
  return by_half_type(dtype, f16s, bf16s);
}

WAVEATTN_FN u16 narrow_to_f16(float x) { return pack_halves(x, 0, DType::kF16); }
WAVEATTN_FN u16 narrow_to_bf16(float x) { return pack_halves(x, 0, DType::kBf16); }

WAVEATTN_FN float2 widen_pair(u32 pair, DType dtype) {
  // For bf16, a shift would become a multiplication, and crowd the pipe that softmax needs.
  return by_half_type(
      dtype, float2{widen_f16(pair), widen_f16(pair >> 16)},
      float2{__uint_as_float(__byte_perm(pair, 0, 0x1044)), __uint_as_float(pair & 0xffff0000)});
}

WAVEATTN_FN float sum_of_pair(u32 pair, DType dtype) {
  const float2 wide = widen_pair(pair, dtype);
  return wide.x + wide.y;
}

// Half by half, for either type, of numbers that are not negative. A NaN is the greatest.
WAVEATTN_FN u32 max_of_pairs(u32 a, u32 b) { return __vmaxu2(a, b); }

// Of numbers that are not negative, in one instruction. A NaN is the greatest.
WAVEATTN_FN float max_of_three(float a, float b, float c) {
  return __uint_as_float(__vimax3_u32(__float_as_uint(a), __float_as_uint(b), __float_as_uint(c)));
}

// `__cvta_global_to_generic` would say the same, but nvcc 13.0 never finishes compiling it.
template <class T>
WAVEATTN_FN T* global_pointer(u64 address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <class T>
WAVEATTN_FN T load_global(u64 address) {
  return *global_pointer<const T>(address);
}

template <class T>
WAVEATTN_FN void store_global(u64 address, T value) {
  *global_pointer<T>(address) = value;
}

WAVEATTN_FN void add_to_global(u64 address, int value) {
  atomicAdd(global_pointer<int>(address), value);
}

// Brings a line into the L2 cache, which sees later writes too.
WAVEATTN_FN void prefetch_global(u64 address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address) : "memory");
}

WAVEATTN_FN int load_uniform(u64 address) { return __ldg(global_pointer<const int>(address)); }

// A read-only load could be moved ahead of `wait_for_prior_kernel`.
WAVEATTN_FN int load_prepared(u64 address) { return load_global<int>(address); }

WAVEATTN_FN u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Lane 0's value. It also tells the compiler that the value may live in a uniform register.
WAVEATTN_FN int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
WAVEATTN_FN bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }
WAVEATTN_FN u32 lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }
// True in one lane of a whole warp. ptxas then knows that no other takes the branch.
WAVEATTN_FN bool elect_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

WAVEATTN_FN int count_bits(u32 bits) { return __popc(bits); }

template <class T>
WAVEATTN_FN T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
WAVEATTN_FN T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

// These two are read afresh each time, or what rare paths derive from them would fill registers for
// a whole loop.
WAVEATTN_FN int lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpThreads);
  return lane;
}

WAVEATTN_FN int warp_in_group() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % kGroupThreads / kWarpThreads;
}

// Keeps instructions on their side of it. It is an event for profilers and does nothing else, but
// ptxas moves no arithmetic across it. Only speed rests on that.
WAVEATTN_FN void scheduling_fence() { asm volatile("pmevent 0;" ::: "memory"); }

// Ties a value to this point, so that it reaches ptxas on the same side of every fence.
WAVEATTN_FN float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

WAVEATTN_FN float2 pinned(float2 pair) { return {pinned(pair.x), pinned(pair.y)}; }

WAVEATTN_FN u32 pinned(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

WAVEATTN_FN u64 pinned(u64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

WAVEATTN_FN int index_in_group() { return threadIdx.x % kGroupThreads; }
WAVEATTN_FN int warp_index() { return warp_uniform(threadIdx.x / kWarpThreads); }
WAVEATTN_FN int group_index() { return warp_uniform(threadIdx.x / kGroupThreads); }

WAVEATTN_FN int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A whole warp group hands registers back to its block, or waits to take more from it.
template <int kRegisters>
WAVEATTN_FN void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
WAVEATTN_FN void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Lets the stream's next kernel start early, if it was launched as a dependent. That kernel must
// `wait_for_prior_kernel` before it touches memory.
WAVEATTN_FN void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
WAVEATTN_FN void wait_for_prior_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace waveattn
