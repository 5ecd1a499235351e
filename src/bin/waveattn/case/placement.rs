//! Where a tensor's elements lie in a buffer.

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use waveattn::{DType, Layout};

use super::Array;

/// Strides and sizes count elements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub strides: Vec<isize>,
    /// The gap between an aligned address and the lowest element.
    pub lead: usize,
}

/// A family of placements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strides {
    Contiguous,
    /// Rows are whole and keep their alignment, but are permuted, padded and at times reversed.
    Aligned,
    /// Contiguous, with the two axes before the last one swapped.
    HeadsFirst,
    /// Contiguous, from an unaligned address.
    Shifted,
    /// Any axis may be innermost, stepped, padded or reversed.
    Arbitrary,
}

impl Placement {
    pub fn contiguous(shape: &[usize]) -> Self {
        Self::nested(shape, (0..shape.len()).rev(), |stride| stride)
    }

    /// Lays out `axes` from the innermost, with each stride as `widen` makes it.
    pub fn nested(
        shape: &[usize],
        axes: impl IntoIterator<Item = usize>,
        mut widen: impl FnMut(usize) -> usize,
    ) -> Self {
        let (mut strides, mut extent) = (vec![0; shape.len()], 1);
        for axis in axes {
            let stride = widen(extent);
            strides[axis] = stride as isize;
            extent = stride * shape[axis].max(1);
        }
        Placement { strides, lead: 0 }
    }

    pub fn random(dtype: DType, shape: &[usize], family: Strides, rng: &mut Rng) -> Self {
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        let outer = 1.min(axes.len());
        let (mut placement, reversible) = match family {
            Strides::Contiguous => return Self::contiguous(shape),
            Strides::HeadsFirst => {
                if axes.len() > 2 {
                    axes.swap(1, 2);
                }
                return Self::nested(shape, axes, |stride| stride);
            }
            Strides::Shifted => return Self::contiguous(shape).shifted(rng.usize(1..8)),
            Strides::Aligned => {
                rng.shuffle(&mut axes[outer..]);
                let unit = if dtype.is_quantised() { 16 } else { 8 };
                let pad = |stride| stride + if stride < 8 { 0 } else { unit * rng.usize(..3) };
                (Self::nested(shape, axes.clone(), pad), &axes[outer..])
            }
            Strides::Arbitrary => {
                let fixed = if rng.bool() { outer } else { 0 };
                rng.shuffle(&mut axes[fixed..]);
                let pad = |stride| stride + [0, 0, 0, 1, 1, 2][rng.usize(..6)];
                let placement = Self::nested(shape, axes.clone(), pad);
                (placement.shifted(rng.usize(..8)), &axes[..])
            }
        };
        for &axis in reversible.iter().filter(|_| rng.u8(..5) == 0) {
            placement.strides[axis] *= -1;
        }
        placement
    }

    pub fn shifted(self, lead: usize) -> Self {
        Placement { lead, ..self }
    }

    pub fn layout(&self, dtype: DType, shape: &[usize]) -> waveattn::Result<Layout> {
        Layout::strided(dtype, shape, &self.strides)
    }

    /// Where the element at index zero is.
    pub fn first(&self, shape: &[usize]) -> usize {
        self.lead + self.reach(shape, isize::is_negative)
    }

    /// How many elements a buffer needs.
    pub fn extent(&self, shape: &[usize]) -> usize {
        self.lead + self.reach(shape, |_| true) + usize::from(!shape.contains(&0))
    }

    fn reach(&self, shape: &[usize], counts: impl Fn(isize) -> bool) -> usize {
        if shape.contains(&0) {
            return 0;
        }
        (shape.iter().zip(&self.strides))
            .filter(|(_, stride)| counts(**stride))
            .map(|(extent, stride)| (extent - 1) * stride.unsigned_abs())
            .sum()
    }

    /// Gives `visit` each run of adjacent elements: its bytes' range in row-major order, and its
    /// byte offset in the buffer.
    pub fn for_each_run(
        &self,
        dtype: DType,
        shape: &[usize],
        mut visit: impl FnMut(std::ops::Range<usize>, usize),
    ) {
        let (count, size) = (shape.iter().product::<usize>(), dtype.size());
        if count == 0 {
            return;
        }
        let (mut outer, mut run) = (shape.len(), 1);
        while outer > 0 && (shape[outer - 1] == 1 || self.strides[outer - 1] == run as isize) {
            outer -= 1;
            run *= shape[outer];
        }
        let first = self.first(shape) as isize;
        for number in 0..count / run {
            let (mut rest, mut at) = (number, first);
            for axis in (0..outer).rev() {
                at += (rest % shape[axis]) as isize * self.strides[axis];
                rest /= shape[axis];
            }
            let start = number * run * size;
            visit(start..start + run * size, at as usize * size);
        }
    }

    pub fn scatter(&self, array: &Array, buffer: &mut [u8]) {
        let bytes = array.bytes();
        self.for_each_run(array.dtype(), array.shape(), |run, at| {
            buffer[at..][..run.len()].copy_from_slice(&bytes[run]);
        });
    }

    pub fn gather(&self, dtype: DType, shape: &[usize], buffer: &[u8]) -> Array {
        let mut array = Array::zeros(dtype, shape);
        let bytes = array.bytes_mut();
        self.for_each_run(dtype, shape, |run, at| {
            let length = run.len();
            bytes[run].copy_from_slice(&buffer[at..][..length]);
        });
        array
    }
}
