//! Rows of the caller's tensors, and their conversion to and from `f32`.

use std::ops::Range;

use half::{bf16, f16};

use super::format::{self, Format, load, span, with_format};
use super::pointer;
use super::simd::Simd;
use crate::DType;
use crate::kernels::args::Rows;

/// The address of a row. Strides may be negative.
pub(super) fn row_address(rows: &Rows, [batch, token, head]: [usize; 3]) -> u64 {
    let offset = batch as i64 * rows.batch + token as i64 * rows.token + head as i64 * rows.head;
    rows.address.wrapping_add_signed(offset)
}

/// Numbers or booleans that can be read, in evenly spaced elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    first: *mut u8,
    /// In bytes.
    step: isize,
    /// In values, which for blocks is not in elements.
    len: usize,
    dtype: DType,
    /// Multiplies `fp8` codes.
    scale: f32,
}

impl Row {
    /// # Safety
    /// The elements are aligned and readable, and no other thread writes them, while the row is
    /// in use.
    #[inline(always)]
    pub unsafe fn new(address: u64, step: i64, len: usize, dtype: DType) -> Row {
        Row {
            first: pointer(address),
            step: step as isize,
            len,
            dtype,
            scale: 1.0,
        }
    }

    #[inline(always)]
    pub fn scaled(self, scale: f32) -> Row {
        Row { scale, ..self }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        format::elements(self.dtype, self.len) * self.dtype.size()
    }

    /// A row of blocks is cut between two of them.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Row {
        assert!(range.start <= range.end && range.end <= self.len);
        Row {
            first: self.element(format::elements(self.dtype, range.start)),
            len: range.len(),
            ..self
        }
    }

    /// The first element, if there are no gaps.
    #[inline(always)]
    pub fn contiguous(self) -> Option<*mut u8> {
        (self.step == self.dtype.size() as isize).then_some(self.first)
    }

    #[inline(always)]
    fn element(self, index: usize) -> *mut u8 {
        self.first.wrapping_offset(index as isize * self.step)
    }

    /// A boolean is zero if it is false.
    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        assert!(index < self.len);
        // SAFETY: the value is in the row, which has this type.
        let value = unsafe { format::get(self.dtype, self.first, self.step, index) };
        match self.dtype {
            DType::F8E4M3 => value * self.scale,
            _ => value,
        }
    }

    /// Fills `to` with the elements times `factor`, as [`get`](Self::get) gives them, then zeros.
    #[inline(always)]
    pub fn read<S: Simd>(self, simd: S, factor: f32, to: &mut [f32]) {
        let (to, padding) = to.split_at_mut(self.len);
        if !padding.is_empty() {
            padding.fill(0.0);
        }
        if self.contiguous().is_none() || self.len < S::LANES {
            return self.gather(factor, to);
        }
        match self.dtype {
            DType::Bool => self.read_vectors::<S, bool>(simd, factor, to),
            dtype => with_format!(dtype, T => self.read_vectors::<S, T>(simd, factor, to)),
        }
    }

    #[inline(always)]
    fn read_vectors<S: Simd, T: Format>(self, simd: S, factor: f32, to: &mut [f32]) {
        assert!(self.dtype == T::DTYPE && self.contiguous().is_some() && to.len() == self.len);
        let (span, _) = span::<S, T>();
        for first in starts(self.len, span) {
            let block = self
                .first
                .wrapping_add(format::elements(T::DTYPE, first) * T::DTYPE.size());
            for start in (0..span / S::LANES).map(|vector| vector * S::LANES) {
                // SAFETY: the row and `to` are contiguous, and both hold the span at `first`.
                unsafe {
                    let vector = load::<S, T>(simd, block, start, self.scale);
                    simd.store_f32(
                        to.as_mut_ptr().add(first + start),
                        simd.mul(vector, simd.splat(factor)),
                    );
                }
            }
        }
    }

    #[inline(never)]
    fn gather(self, factor: f32, to: &mut [f32]) {
        for (index, to) in to.iter_mut().enumerate() {
            *to = self.get(index) * factor;
        }
    }

    /// Rounds the first values of `from`, times `factor`, into a row of floats.
    ///
    /// # Safety
    /// The row may be written, and no other thread uses it.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(self, simd: S, factor: f32, from: &[f32]) {
        let from = &from[..self.len];
        if self.contiguous().is_none() || self.len < S::LANES {
            for (index, value) in from.iter().enumerate() {
                // SAFETY: the caller lets us write the row.
                unsafe { self.set(index, value * factor) };
            }
            return;
        }
        for start in starts(self.len, S::LANES) {
            let vector = simd.mul(simd.load(&from[start..]), simd.splat(factor));
            // SAFETY: the row is contiguous, holds the vector at `start`, and may be written.
            unsafe {
                match self.dtype {
                    DType::F16 => simd.store_f16(self.first.cast::<u16>().add(start), vector),
                    DType::Bf16 => simd.store_bf16(self.first.cast::<u16>().add(start), vector),
                    DType::F32 => simd.store_f32(self.first.cast::<f32>().add(start), vector),
                    _ => unreachable!("only floats are written"),
                }
            }
        }
    }

    /// # Safety
    /// As for [`write`](Self::write).
    pub unsafe fn set(self, index: usize, value: f32) {
        assert!(index < self.len);
        let element = self.element(index);
        // SAFETY: the element is in the row, has this type, and may be written.
        unsafe {
            match self.dtype {
                DType::F16 => element.cast::<f16>().write(f16::from_f32(value)),
                DType::Bf16 => element.cast::<bf16>().write(bf16::from_f32(value)),
                DType::F32 => element.cast::<f32>().write(value),
                _ => unreachable!("only floats are written"),
            }
        }
    }

    /// Copies a row of the same type and length, bit for bit.
    ///
    /// # Safety
    /// As for [`write`](Self::write), and the rows do not overlap.
    pub unsafe fn copy_from(self, from: Row) {
        assert!(self.len == from.len && self.dtype == from.dtype);
        let contiguous = self.contiguous().and(from.contiguous()).is_some();
        let run = if contiguous { self.len } else { 1 };
        for index in (0..self.len).step_by(run) {
            let bytes = run * self.dtype.size();
            // SAFETY: both rows hold `run` contiguous elements at `index`.
            unsafe { (self.element(index)).copy_from_nonoverlapping(from.element(index), bytes) };
        }
    }
}

/// Covers `len` values with spans, of which the last may overlap the one before.
#[inline(always)]
fn starts(len: usize, span: usize) -> impl Iterator<Item = usize> {
    assert!(len >= span);
    (0..len.div_ceil(span)).map(move |number| (number * span).min(len - span))
}
