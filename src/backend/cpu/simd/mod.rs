//! The vector operations that the kernels are written in, and one implementation per instruction
//! set. A value of an implementing type proves that the processor has that set.
//!
//! Intrinsics become single instructions only inside [`Simd::enable`], so all that runs there is
//! `#[inline(always)]`, closures included.

/// Defines methods whose bodies are intrinsics of the instruction set that `self` stands for.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { $body }
        }
    )*};
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the processor has the instructions, and the caller vouches
            // for the memory.
            unsafe { $body }
        }
    )*};
}

/// Defines [`Simd::enable`] for a list of target features.
macro_rules! enable {
    ($features:literal) => {
        #[inline(always)]
        fn enable<R>(self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            #[inline(never)]
            fn with_features<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: `self` proves that the processor has the features.
            unsafe { with_features(work) }
        }
    };
}

/// Runs an expression in a function of its own, compiled for the instruction set of `$simd`.
macro_rules! vectorized {
    ($simd:expr, $work:expr) => {
        $simd.enable(
            #[inline(always)]
            move || $work,
        )
    };
}
pub(super) use vectorized;

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512_bf16;
pub(super) mod math;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
pub(super) mod neon;
pub(super) mod portable;

/// The most lanes of any vector. As many `f32` values fill a cache line.
pub(super) const MAX_LANES: usize = 16;

/// Vectors of `f32`.
///
/// # Safety
/// The unsafe methods read or write [`Self::LANES`] elements at the pointer, which needs only the
/// alignment of one element.
pub(super) trait Simd: Copy + Send + Sync + 'static {
    type Vector: Copy;
    const LANES: usize;
    /// Prefill keeps this many rows by [`Self::PANEL_VECTORS`] vectors of a product in registers.
    const REGISTER_ROWS: usize;
    const PANEL_VECTORS: usize;
    /// Decode keeps this many queries by four vectors of a product in registers, or more by two.
    const REGISTER_QUERIES: usize;

    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// NaN where `b` is NaN. Where only `a` is, it may give either.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `choices[0]` where `a < b`, else `choices[1]`.
    fn if_less(self, a: Self::Vector, b: Self::Vector, choices: [Self::Vector; 2]) -> Self::Vector;
    /// Two to the power of `x <= 0`, given a polynomial for it on `[0, 1]`. It keeps NaN, and gives
    /// zero in place of subnormal numbers, on which some processors are very slow.
    fn exp2(self, x: Self::Vector, polynomial: &[f32]) -> Self::Vector;

    /// `a[0], b[0], a[1], b[1], ...` in two vectors.
    fn zip(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// The sum of each vector's lanes.
    fn sum_lanes(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    fn max_lane(self, vector: Self::Vector) -> f32;

    unsafe fn load_f32(self, from: *const f32) -> Self::Vector;
    unsafe fn load_f16(self, from: *const u16) -> Self::Vector;
    unsafe fn load_bf16(self, from: *const u16) -> Self::Vector;
    unsafe fn load_u8(self, from: *const u8) -> Self::Vector;
    unsafe fn load_i8(self, from: *const u8) -> Self::Vector;
    /// The numbers of `fp8` codes, found as in [`fp8_over_256`](super::format::fp8_over_256).
    unsafe fn load_f8(self, from: *const u8) -> Self::Vector;
    /// `((byte >> shift & 15) - 8) * scale`, for a shift of 0 or 4 and a scale with equal lanes.
    unsafe fn load_nibbles(self, from: *const u8, shift: i32, scale: Self::Vector) -> Self::Vector;
    /// Reads one `f16`, at any address.
    unsafe fn splat_f16(self, from: *const u8) -> Self::Vector;
    unsafe fn store_f32(self, to: *mut f32, vector: Self::Vector);
    /// Rounds to nearest, ties to even.
    unsafe fn store_f16(self, to: *mut u16, vector: Self::Vector);
    /// Rounds to nearest, ties to even.
    unsafe fn store_bf16(self, to: *mut u16, vector: Self::Vector);

    /// The first values of a slice.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Vector {
        // SAFETY: the slice has just been checked to hold a vector.
        unsafe { self.load_f32(from[..Self::LANES].as_ptr()) }
    }

    /// Overwrites the first values of a slice.
    #[inline(always)]
    fn store(self, to: &mut [f32], vector: Self::Vector) {
        // SAFETY: the slice has just been checked to hold a vector.
        unsafe { self.store_f32(to[..Self::LANES].as_mut_ptr(), vector) }
    }
}

/// Asks for the cache line at any address, valid or not, to be brought near.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction changes no state that a program can see, and it never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}
