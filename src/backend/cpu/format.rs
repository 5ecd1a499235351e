//! How each type of row becomes vectors of `f32`. Quantised rows are expanded here, and nowhere else.

use half::f16;

use super::simd::Simd;
use crate::kernels::dtype::BLOCK_VALUES;
use crate::{DType, Element};

/// A block starts with its scale, an `f16`.
const SCALE_BYTES: usize = size_of::<f16>();

/// A [`DType`] as a constant.
pub(super) trait Format {
    const DTYPE: DType;
}

impl<T: Element> Format for T {
    const DTYPE: DType = T::DTYPE;
}

macro_rules! quantised_formats {
    ($($name:ident),*) => {$(
        pub(super) struct $name;
        impl Format for $name {
            const DTYPE: DType = DType::$name;
        }
    )*};
}
quantised_formats!(F8E4M3, Q8_0, Q4_0);

/// Evaluates an expression with `$name` as the [`Format`] of `$dtype`, which K and V can have.
macro_rules! with_format {
    ($dtype:expr, $name:ident => $work:expr) => {
        with_format!($dtype, $name => $work;
            F16 half::f16, Bf16 half::bf16, F32 f32,
            F8E4M3 super::format::F8E4M3, Q8_0 super::format::Q8_0, Q4_0 super::format::Q4_0)
    };
    ($dtype:expr, $name:ident => $work:expr; $($variant:ident $format:ty),*) => {
        match $dtype {
            $(DType::$variant => {
                type $name = $format;
                $work
            })*
            DType::I32 | DType::Bool | DType::U8 => unreachable!("only numbers are multiplied"),
        }
    };
}
pub(super) use with_format;

#[inline(always)]
const fn block_bytes(dtype: DType) -> Option<usize> {
    match dtype {
        DType::Q8_0 => Some(SCALE_BYTES + BLOCK_VALUES),
        DType::Q4_0 => Some(SCALE_BYTES + BLOCK_VALUES / 2),
        _ => None,
    }
}

/// The elements that hold `values`. Blocks are not cut.
#[inline(always)]
pub(super) fn elements(dtype: DType, values: usize) -> usize {
    block_bytes(dtype).map_or(values, |bytes| values / BLOCK_VALUES * bytes)
}

/// The values and the bytes of a block, or else of a vector. A loop that takes one at each turn reads
/// a block's scale once, and finds its codes at constant offsets.
#[inline(always)]
pub(super) const fn span<S: Simd, T: Format>() -> (usize, usize) {
    match block_bytes(T::DTYPE) {
        Some(bytes) => (BLOCK_VALUES, bytes),
        None => (S::LANES, S::LANES * T::DTYPE.size()),
    }
}

/// A vector of the values from `start` on. `scale` multiplies `fp8` codes only.
///
/// # Safety
/// `first` points to a contiguous row of type `T` that includes those. If it has blocks, `start` is
/// a multiple of the lanes.
#[inline(always)]
pub(super) unsafe fn load<S: Simd, T: Format>(
    simd: S,
    first: *const u8,
    start: usize,
    scale: f32,
) -> S::Vector {
    const HALF: usize = BLOCK_VALUES / 2;
    let (block, within) = (
        first.wrapping_add(elements(T::DTYPE, start)),
        start % BLOCK_VALUES,
    );
    // SAFETY: the caller vouches for the values, and no vector crosses the half of a block.
    unsafe {
        match T::DTYPE {
            DType::F16 => simd.load_f16(first.cast::<u16>().add(start)),
            DType::Bf16 => simd.load_bf16(first.cast::<u16>().add(start)),
            DType::F32 => simd.load_f32(first.cast::<f32>().add(start)),
            DType::Bool => simd.load_u8(first.add(start)),
            DType::F8E4M3 => simd.mul(simd.load_f8(first.add(start)), simd.splat(scale)),
            DType::Q8_0 => {
                let codes = simd.load_i8(block.add(SCALE_BYTES + within));
                simd.mul(codes, simd.splat_f16(block))
            }
            DType::Q4_0 => {
                let (codes, is_high) = (block.add(SCALE_BYTES + within % HALF), within >= HALF);
                simd.load_nibbles(codes, 4 * i32::from(is_high), simd.splat_f16(block))
            }
            DType::I32 | DType::U8 => unreachable!("they are not read as rows"),
        }
    }
}

/// One value of a row whose elements are `step` bytes apart, without any `fp8` scale.
///
/// # Safety
/// `first` points to a row of this type that includes the value.
#[inline(always)]
pub(super) unsafe fn get(dtype: DType, first: *const u8, step: isize, index: usize) -> f32 {
    let element = first.wrapping_offset(index as isize * step);
    // SAFETY: the caller vouches for the row.
    unsafe {
        match dtype {
            DType::F16 => element.cast::<f16>().read().to_f32(),
            DType::Bf16 => f32::from_bits(u32::from(element.cast::<u16>().read()) << 16),
            DType::F32 => element.cast::<f32>().read(),
            DType::Bool => element.read().into(),
            DType::F8E4M3 | DType::Q8_0 | DType::Q4_0 => get_quantised(dtype, first, step, index),
            DType::I32 | DType::U8 => unreachable!("they are not read as rows"),
        }
    }
}

/// # Safety
/// As for [`get`].
unsafe fn get_quantised(dtype: DType, first: *const u8, step: isize, index: usize) -> f32 {
    let (block, within) = (elements(dtype, index), index % BLOCK_VALUES);
    // SAFETY: only the value's own code and its block's scale are read.
    let byte = |n: usize| unsafe { first.offset((block + n) as isize * step).read() };
    let code = match dtype {
        DType::Q8_0 => byte(SCALE_BYTES + within).cast_signed(),
        DType::Q4_0 => {
            (byte(SCALE_BYTES + within % 16) >> (within / 16 * 4) & 15).cast_signed() - 8
        }
        _ => return fp8_over_256(byte(0)).to_f32() * 256.0,
    };
    f16::from_le_bytes([byte(0), byte(1)]).to_f32() * f32::from(code)
}

/// An `fp8` code's bits, moved to the top of an `f16`, are its number over 256. NaN must also have
/// the exponent's top bit, which adding one to its magnitude carries into. Vectors do the same.
#[inline(always)]
pub(super) fn fp8_over_256(code: u8) -> f16 {
    // The sign fills that bit too, and cancels.
    let bits = i16::from(code.cast_signed()) << 7;
    f16::from_bits((bits ^ ((bits + 0x80) & 0x4000)).cast_unsigned())
}
