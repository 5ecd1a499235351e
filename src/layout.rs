//! How a tensor's elements lie in memory.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use crate::{DType, Error, Result};

/// One value per axis. Valid tensors have at most four, so copying a layout does not allocate.
pub(crate) type Axes<T> = SmallVec<[T; 4]>;

/// A tensor's element type, shape and strides. Strides count elements, and may be zero or negative.
///
/// ```
/// let layout = waveattn::Layout::contiguous(waveattn::DType::Bf16, &[2, 100, 8, 64])?;
/// assert_eq!(layout.strides(), [51_200, 512, 64, 1]);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    dtype: DType,
    shape: Axes<usize>,
    strides: Axes<isize>,
}

impl Layout {
    /// A row-major layout with no gaps.
    ///
    /// # Errors
    /// If the size in bytes overflows `isize`.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides: Axes<isize> = shape.iter().map(|_| 0).collect();
        let mut stride = 1_isize;
        for (slot, &extent) in strides.iter_mut().zip(shape).rev() {
            *slot = stride;
            stride = stride.saturating_mul(extent.max(1).try_into().unwrap_or(isize::MAX));
        }
        Self::strided(dtype, shape, &strides)
    }

    /// A layout with one stride per axis.
    ///
    /// # Errors
    /// If the numbers of axes differ, or the size or an offset in bytes overflows `isize`.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() {
            let rule = format!("shape {shape:?} needs {} strides", shape.len());
            return Err(Error::value("strides", format!("{strides:?}"), rule));
        }
        let layout = Self::unchecked(dtype, shape, strides);
        if !layout.is_addressable() {
            return Err(Error::value(
                "the layout",
                layout,
                "that overflows the address space",
            ));
        }
        Ok(layout)
    }

    /// For layouts that are known to describe real memory.
    pub(crate) fn unchecked(dtype: DType, shape: &[usize], strides: &[isize]) -> Self {
        Layout {
            dtype,
            shape: Axes::from_slice(shape),
            strides: Axes::from_slice(strides),
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The same bytes as another type.
    ///
    /// # Errors
    /// Unless the two are one type, or each is `u8` or quantised.
    pub fn with_dtype(self, dtype: DType) -> Result<Self> {
        let is_bytes = |dtype: DType| dtype == DType::U8 || dtype.is_quantised();
        if dtype != self.dtype && !(is_bytes(dtype) && is_bytes(self.dtype)) {
            let rule =
                format!("{dtype} was asked for, and only u8 and quantised bytes change type");
            return Err(Error::dtype("the tensor", self.dtype, rule));
        }
        Ok(Layout { dtype, ..self })
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The step of an axis in bytes. It is zero where the axis has one index, which broadcasts it
    /// and keeps a meaningless stride from looking unaligned.
    pub(crate) fn byte_stride(&self, axis: usize) -> i64 {
        if self.shape[axis] <= 1 || self.is_empty() {
            return 0;
        }
        self.strides[axis] as i64 * self.dtype.size() as i64
    }

    /// Whether both put the same elements in the same places. Unlike `==`, it ignores a stride that
    /// no index steps over: each library fills those in differently.
    pub(crate) fn is_equivalent(&self, other: &Layout) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (0..self.shape.len()).all(|axis| self.byte_stride(axis) == other.byte_stride(axis))
    }

    /// The element offsets, relative to the first element, that the tensor covers.
    pub(crate) fn span(&self) -> Range<isize> {
        if self.is_empty() {
            return 0..0;
        }
        let reaches = || {
            self.axes()
                .map(|(extent, stride)| (extent - 1) as isize * stride)
        };
        reaches().filter(|&r| r < 0).sum()..reaches().filter(|&r| r > 0).sum::<isize>() + 1
    }

    /// Whether no two indices can name one element, by the rule that each stride clears the axes
    /// with smaller ones.
    pub(crate) fn is_free_of_overlap(&self) -> bool {
        if self.is_empty() {
            return true;
        }
        let mut axes: Axes<(usize, usize)> = (self.axes().filter(|&(extent, _)| extent > 1))
            .map(|(extent, stride)| (stride.unsigned_abs(), extent))
            .collect();
        axes.sort_unstable();
        let mut reach = 0;
        axes.iter().all(|&(stride, extent)| {
            let clears = stride > reach;
            reach += stride * (extent - 1);
            clears
        })
    }

    fn axes(&self) -> impl Iterator<Item = (usize, isize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    fn is_addressable(&self) -> bool {
        let count = self
            .shape
            .iter()
            .try_fold(1_usize, |n, &extent| n.checked_mul(extent.max(1)));
        let reach = self.axes().try_fold(1_usize, |reach, (extent, stride)| {
            reach.checked_add(
                extent
                    .saturating_sub(1)
                    .checked_mul(stride.unsigned_abs())?,
            )
        });
        let limit = isize::MAX as usize / self.dtype.size();
        [count, reach]
            .iter()
            .all(|elements| elements.is_some_and(|n| n <= limit))
    }
}

impl AsRef<Layout> for Layout {
    fn as_ref(&self) -> &Layout {
        self
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?} with strides {:?}",
            self.dtype,
            self.shape(),
            self.strides()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(shape: &[usize], strides: &[isize]) -> Layout {
        Layout::strided(DType::F16, shape, strides).unwrap()
    }

    #[test]
    fn contiguous_is_row_major() {
        assert_eq!(
            Layout::contiguous(DType::F32, &[2, 3, 4])
                .unwrap()
                .strides(),
            [12, 4, 1]
        );
    }

    #[test]
    fn span_covers_negative_strides_and_nothing_when_empty() {
        assert_eq!(layout(&[3, 4], &[-10, 2]).span(), -20..7);
        assert_eq!(layout(&[3, 0], &[-10, 2]).span(), 0..0);
    }

    #[test]
    fn overlap_is_found() {
        assert!(layout(&[3, 1, 4], &[-1, 0, 3]).is_free_of_overlap());
        assert!(!layout(&[3, 4], &[3, 1]).is_free_of_overlap());
        assert!(!layout(&[3, 4], &[0, 1]).is_free_of_overlap());
    }

    #[test]
    fn overflow_is_an_error() {
        assert!(Layout::contiguous(DType::F16, &[usize::MAX, 2]).is_err());
        assert!(Layout::contiguous(DType::F16, &[0, usize::MAX, usize::MAX]).is_err());
        assert!(Layout::strided(DType::F32, &[3], &[isize::MIN / 4]).is_err());
        assert!(Layout::strided(DType::F32, &[3], &[1, 1]).is_err());
    }
}
