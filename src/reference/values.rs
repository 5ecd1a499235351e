//! Reads tensors of any type as `f64`.

use half::{bf16, f16};
use ndarray::{Array1, ArrayBase, ArrayView4, Axis, Data, Ix1, Ix4, IxDyn};

use crate::tensor::BoolByte;
use crate::{DType, Result, Tensor, quantised};

/// A tensor in host memory, with leading axes added to make four.
pub(crate) enum Values<'a> {
    F16(ArrayView4<'a, f16>),
    Bf16(ArrayView4<'a, bf16>),
    F32(ArrayView4<'a, f32>),
    I32(ArrayView4<'a, i32>),
    Bool(ArrayView4<'a, BoolByte>),
    /// Only a [`row`](Self::row) of a quantised type is expanded.
    Bytes(ArrayView4<'a, u8>, DType),
}

impl<'a> Values<'a> {
    /// The tensor has at most four axes.
    pub fn new(name: &'static str, tensor: &Tensor<'a>) -> Result<Self> {
        Ok(match tensor.layout().dtype() {
            DType::F16 => Values::F16(four_axes(tensor.to_view(name)?)),
            DType::Bf16 => Values::Bf16(four_axes(tensor.to_view(name)?)),
            DType::F32 => Values::F32(four_axes(tensor.to_view(name)?)),
            DType::I32 => Values::I32(four_axes(tensor.to_view(name)?)),
            DType::Bool => Values::Bool(four_axes(tensor.to_view(name)?)),
            dtype @ (DType::U8 | DType::F8E4M3 | DType::Q8_0 | DType::Q4_0) => {
                Values::Bytes(four_axes(tensor.to_view(name)?), dtype)
            }
        })
    }

    pub fn shape(&self) -> [usize; 4] {
        match self {
            Values::F16(view) => view.dim(),
            Values::Bf16(view) => view.dim(),
            Values::F32(view) => view.dim(),
            Values::I32(view) => view.dim(),
            Values::Bool(view) => view.dim(),
            Values::Bytes(view, _) => view.dim(),
        }
        .into()
    }

    /// One element, found as [`row`](Self::row) finds them.
    pub fn get(&self, mut index: [usize; 4]) -> f64 {
        for (at, extent) in index.iter_mut().zip(self.shape()) {
            *at = if extent == 1 { 0 } else { *at };
        }
        match self {
            Values::F16(view) => view[index].into(),
            Values::Bf16(view) => view[index].into(),
            Values::F32(view) => view[index].into(),
            Values::I32(view) => view[index].into(),
            Values::Bool(view) => (view[index].0 != 0).into(),
            Values::Bytes(view, _) => view[index].into(),
        }
    }

    /// An element of a vector.
    pub fn entry(&self, n: usize) -> f64 {
        self.get([0, 0, 0, n])
    }

    /// The last axis at `index`. An axis with one entry serves every index, and true is 1.
    pub fn row(&self, index: [usize; 3]) -> Array1<f64> {
        match self {
            Values::F16(view) => broadcast_lane(*view, index).mapv(f64::from),
            Values::Bf16(view) => broadcast_lane(*view, index).mapv(f64::from),
            Values::F32(view) => broadcast_lane(*view, index).mapv(f64::from),
            Values::I32(view) => broadcast_lane(*view, index).mapv(f64::from),
            Values::Bool(view) => broadcast_lane(*view, index).mapv(|b| f64::from(b.0 != 0)),
            Values::Bytes(view, dtype) => {
                let bytes = broadcast_lane(*view, index).to_vec();
                // What is no quantised row has no numbers.
                let mut values = vec![f32::NAN; dtype.head_dim_of(bytes.len()).unwrap_or(1)];
                quantised::decode(*dtype, &bytes, &mut values).unwrap_or_default();
                values.into_iter().map(f64::from).collect()
            }
        }
    }
}

/// The last axis of an array of up to four, as [`Values::row`] finds it.
pub(super) fn lane<S: Data>(array: ArrayBase<S, IxDyn>, index: [usize; 3]) -> ArrayBase<S, Ix1> {
    broadcast_lane(four_axes(array), index)
}

fn four_axes<S: Data>(mut array: ArrayBase<S, IxDyn>) -> ArrayBase<S, Ix4> {
    while array.ndim() < 4 {
        array.insert_axis_inplace(Axis(0));
    }
    array.into_dimensionality().expect("at most four axes")
}

fn broadcast_lane<S: Data>(array: ArrayBase<S, Ix4>, index: [usize; 3]) -> ArrayBase<S, Ix1> {
    let [a, b, c] = [0, 1, 2].map(|axis| match array.len_of(Axis(axis)) {
        1 => 0,
        _ => index[axis],
    });
    array
        .index_axis_move(Axis(0), a)
        .index_axis_move(Axis(0), b)
        .index_axis_move(Axis(0), c)
}
