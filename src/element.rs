//! The Rust types that tensors hold.

use half::{bf16, f16};

use crate::DType;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold: `f16`, `bf16`, `f32`, `i32`, `bool` or `u8`.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching run-time type.
    const DTYPE: DType;
}

/// A type that attention is computed on: `f16`, `bf16` or `f32`.
pub trait Float: Element + Into<f32> {}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f16 => F16, bf16 => Bf16, f32 => F32, i32 => I32, bool => Bool, u8 => U8);

impl Float for f16 {}
impl Float for bf16 {}
impl Float for f32 {}
