//! Element types.

use std::fmt;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $name:ident: $text:literal, $size:literal;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i32)]
        pub enum DType {
            $($(#[$doc])* $name,)*
        }

        impl DType {
            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self {
                    $(DType::$name => $size,)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(DType::$name => $text,)*
                })
            }
        }

        also_in_cpp! { dtypes $($name)* }
    };
}

// A name, its text and its size. Programs may rely on the order, so a new row goes last.
dtypes! {
    /// IEEE half precision.
    F16: "f16", 2;
    /// Brain float: the upper half of an `f32`.
    Bf16: "bf16", 2;
    /// IEEE single precision.
    F32: "f32", 4;
    /// Lengths, offsets and page numbers.
    I32: "i32", 4;
    /// One byte; zero is false.
    Bool: "bool", 1;
    /// Bytes, which [`Tensor::with_dtype`](crate::Tensor::with_dtype) gives one of the types below.
    U8: "u8", 1;
    /// OCP's 8-bit float, `e4m3fn`, for keys and values.
    F8E4M3: "fp8", 1;
    /// The bytes of ggml's 8-bit [blocks](crate::quantised), for keys and values.
    Q8_0: "q8_0", 1;
    /// The bytes of ggml's 4-bit [blocks](crate::quantised), for keys and values.
    Q4_0: "q4_0", 1;
}

/// The values in one of ggml's blocks.
pub const BLOCK_VALUES: usize = 32;

#[allow(dead_code, reason = "the build script needs none of these")]
impl DType {
    /// Whether it is `fp8`, `q8_0` or `q4_0`.
    pub const fn is_quantised(self) -> bool {
        matches!(self, DType::F8E4M3 | DType::Q8_0 | DType::Q4_0)
    }

    /// The extent of a last axis that holds `head_dim` values: for `q8_0` and `q4_0` a count of bytes,
    /// and none unless the values are whole blocks.
    pub fn stored_width(self, head_dim: usize) -> Option<usize> {
        let [values, elements] = self.unit();
        (head_dim / values)
            .checked_mul(elements)
            .filter(|_| head_dim.is_multiple_of(values))
    }

    /// The inverse of [`stored_width`](Self::stored_width).
    pub fn head_dim_of(self, stored_width: usize) -> Option<usize> {
        let [values, elements] = self.unit();
        (stored_width / elements)
            .checked_mul(values)
            .filter(|_| stored_width.is_multiple_of(elements))
    }

    /// The fewest values that can be stored, and the elements that they take.
    const fn unit(self) -> [usize; 2] {
        match self {
            DType::Q8_0 => [BLOCK_VALUES, 34],
            DType::Q4_0 => [BLOCK_VALUES, 18],
            _ => [1, 1],
        }
    }
}
