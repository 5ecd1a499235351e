// RDNA's lanes, arithmetic and memory. Builtins and assembly stay in this folder.
#pragma once

#include "common/dtype.hpp"

#if !defined(__GFX11__) && !defined(__GFX12__)
#error "these kernels need RDNA 3, 3.5 or 4"
#endif

#define WAVEATTN_KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
// An argument that is read where it lies, and not copied.
#define WAVEATTN_IN_PLACE
#define WAVEATTN_SHARED __attribute__((shared))
// Register arrays go to scratch memory unless every index is a constant, so this is not a hint.
#define WAVEATTN_UNROLL _Pragma("clang loop unroll(full)")
#define WAVEATTN_INLINE __attribute__((always_inline))

namespace waveattn {

#ifdef __GFX12__
constexpr bool kGfx12 = true;
#else
constexpr bool kGfx12 = false;
#endif

// Whether a workgroup stays on one compute unit, and so has that unit's half of LDS to itself.
constexpr bool kCuMode = __AMDGCN_CUMODE__;

constexpr int kWaveSize = 32;
constexpr int kMaxSharedBytes = 64 * 1024;

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// Eight 16-bit elements: what a lane moves in one instruction.
using Octet = Vector<u32, 4>;
constexpr int kOctetBytes = sizeof(Octet);

template <class To, class From>
WAVEATTN_FN To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

WAVEATTN_FN bool rarely(bool condition) { return __builtin_expect(condition, false); }
WAVEATTN_FN void abort_kernel() { __builtin_trap(); }

// Tells the compiler that the lanes agree, so that the value lives in a scalar register and
// branches on it leave EXEC alone.
WAVEATTN_FN int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// The same value, fixed at this point of the program: what it comes from is computed before, and
// what comes from it after. The optimiser would otherwise move either, and lengthen a register's
// life.
template <class T>
WAVEATTN_FN T pinned(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The same for a pointer into LDS.
template <class T>
WAVEATTN_FN T* pinned_shared(T* pointer) {
  using SharedPointer = __attribute__((address_space(3))) T*;
  return (T*)pinned((SharedPointer)pointer);
}

// A load from LDS that the compiler will not pair with another.
template <class T>
WAVEATTN_FN T load_alone(const T& shared) {
  return *(const volatile __attribute__((address_space(3))) T*)&shared;
}

// `pinned` for a value that the wave shares. An `if` on it stays one plain detour; merged with its
// neighbours into a web of branches, it would have the accumulators copied at every join.
template <class T>
WAVEATTN_FN T pinned_uniform(T value) {
  asm volatile("" : "+s"(value));
  return value;
}

// The kernel's first argument, read anew from here on. What a rare path makes of it would otherwise
// be worked out before the loop, and hold registers throughout.
template <class Args>
WAVEATTN_FN const Args& reread_argument() {
  auto* segment = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(segment));
  return *(const Args*)segment;
}

WAVEATTN_FN int workgroup_id() { return __builtin_amdgcn_workgroup_id_x(); }
WAVEATTN_FN u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
WAVEATTN_FN u32 lane_id() { return thread_id() % kWaveSize; }
WAVEATTN_FN u32 wave_id() { return static_cast<u32>(uniform(thread_id())) % 1024 / kWaveSize; }

WAVEATTN_FN u32 lanes_where(bool condition) { return __builtin_amdgcn_ballot_w32(condition); }
WAVEATTN_FN int count_bits(u32 bits) { return __builtin_popcount(bits); }
WAVEATTN_FN bool any_lane(bool condition) { return lanes_where(condition) != 0; }

// The value of the lane 16 away. All lanes must be active, and pinning it keeps a compiler from
// sinking it into a branch where they are not, as LLVM did before its pull request 142962.
template <class T>
WAVEATTN_FN T from_other_half(T value) {
  const u32 bits = bit_cast<u32>(value);
  return bit_cast<T>(
      pinned(__builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, true, false)));
}

// The value of the lane whose number differs by `mask`. All lanes must be active.
WAVEATTN_FN u32 from_lane_xor(u32 value, int mask) {
  return __builtin_amdgcn_ds_bpermute((lane_id() ^ mask) * sizeof(u32), value);
}

// The low, or the high, 16 bits of `first` and then of `second`.
WAVEATTN_FN u32 low_halves(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x05040100);
}
WAVEATTN_FN u32 high_halves(u32 first, u32 second) {
  return __builtin_amdgcn_perm(second, first, 0x07060302);
}

WAVEATTN_FN float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
WAVEATTN_FN float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
WAVEATTN_FN float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
WAVEATTN_FN float float_max(float a, float b) { return __builtin_fmaxf(a, b); }
WAVEATTN_FN float float_abs(float x) { return __builtin_fabsf(x); }
// It is never fused with an addition.
WAVEATTN_FN float rounded_product(float a, float b) { return pinned(a * b); }
WAVEATTN_FN float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

WAVEATTN_FN float widen_f16(u16 bits) { return bit_cast<_Float16>(bits); }
WAVEATTN_FN float widen_bf16(u16 bits) { return bit_cast<float>(static_cast<u32>(bits) << 16); }
WAVEATTN_FN u16 narrow_to_f16(float x) { return bit_cast<u16>(static_cast<_Float16>(x)); }
WAVEATTN_FN u16 narrow_to_bf16(float x) { return bit_cast<u16>(static_cast<__bf16>(x)); }

// Addresses are integers, and without its address space a pointer made from one would be flat.
template <class T>
WAVEATTN_FN T load_global(u64 address) {
  const T value = *reinterpret_cast<const __attribute__((address_space(1))) T*>(address);
  if constexpr (sizeof(T) < sizeof(u32)) {
    // Makes the load take a whole register. On gfx11 a load into half of one can undo a write to
    // the other half, and LLVM waits for that only since its pull request 157795.
    return static_cast<T>(low_halves(value, value));
  }
  return value;
}

// HIP's drivers let global and buffer loads begin at any byte, and LLVM counts on that too.
template <class T>
WAVEATTN_FN T load_unaligned(u64 address) {
  using Unaligned __attribute__((aligned(1))) = T;
  return *reinterpret_cast<const __attribute__((address_space(1))) Unaligned*>(address);
}

template <class T>
WAVEATTN_FN void store_global(u64 address, T value) {
  *reinterpret_cast<__attribute__((address_space(1))) T*>(address) = value;
}

WAVEATTN_FN void add_to_global(u64 address, int value) {
  __hip_atomic_fetch_add(reinterpret_cast<__attribute__((address_space(1))) int*>(address), value,
                         __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

WAVEATTN_FN int load_uniform(u64 address) {
  const int value = *reinterpret_cast<const __attribute__((address_space(4))) int*>(address);
  // A file defines this if its kernels give each lane a sequence of its own.
#ifdef WAVEATTN_LANES_READ_APART
  return value;
#else
  return uniform(value);
#endif
}

// A kernel starts only when the one before it has ended.
WAVEATTN_FN int load_prepared(u64 address) { return load_uniform(address); }
WAVEATTN_FN void allow_next_kernel() {}

// A range of global memory that the hardware guards: a load outside it gives zeros and touches
// nothing. Its base and size are scalars, so moving it costs no vector instruction.
class GuardedRange {
 public:
  // An offset that no range reaches.
  static constexpr u32 kOutside = 0x80000000;

  WAVEATTN_FN GuardedRange(u64 base, int bytes)
      : descriptor_(__builtin_amdgcn_make_buffer_rsrc(reinterpret_cast<void*>(base), 0, bytes,
                                                      kCheckByteOffset | kValidFormat)) {}

  template <class T = Octet>
  WAVEATTN_FN T load(u32 offset) const {
    if constexpr (sizeof(T) == sizeof(u32)) {
      return __builtin_amdgcn_raw_buffer_load_b32(descriptor_, offset, 0, 0);
    } else if constexpr (sizeof(T) == sizeof(u64)) {
      return __builtin_amdgcn_raw_buffer_load_b64(descriptor_, offset, 0, 0);
    } else {
      return __builtin_amdgcn_raw_buffer_load_b128(descriptor_, offset, 0, 0);
    }
  }

 private:
  // Word 3 of the descriptor. A format of zero would mark the buffer as unbound.
  static constexpr int kCheckByteOffset = 3 << 28;
  static constexpr int kValidFormat = 0x01004000;

  __amdgpu_buffer_rsrc_t descriptor_;
};

}  // namespace waveattn
