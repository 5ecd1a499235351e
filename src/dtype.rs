//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// Brain float: the upper half of an `f32`.
    Bf16,
    /// IEEE single precision.
    F32,
    /// Lengths, offsets and page numbers.
    I32,
    /// One byte; zero is false.
    Bool,
}

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            DType::Bool => 1,
            DType::F16 | DType::Bf16 => 2,
            DType::F32 | DType::I32 => 4,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            DType::F16 => "f16",
            DType::Bf16 => "bf16",
            DType::F32 => "f32",
            DType::I32 => "i32",
            DType::Bool => "bool",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold: `f16`, `bf16`, `f32`, `i32` or `bool`.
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
elements!(f16 => F16, bf16 => Bf16, f32 => F32, i32 => I32, bool => Bool);

impl Float for f16 {}
impl Float for bf16 {}
impl Float for f32 {}
