//! The size and form of a cache.

use crate::kernels::args::MAX_LENGTH;
use crate::kernels::dtype::BLOCK_VALUES;
use crate::{DType, Error, Result};

/// The size and form of a [`KvCache`](crate::KvCache).
///
/// ```
/// // 16 sequences of up to 8,192 tokens, which share 2,048 pages of 16 tokens.
/// let config = waveattn::KvCacheConfig::new(waveattn::DType::Bf16, [16, 8192, 8, 128]).paged(2048, 16);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct KvCacheConfig {
    pub(super) dtype: DType,
    pub(super) dtype_v: DType,
    pub(super) layers: usize,
    pub(super) batch: usize,
    pub(super) capacity: usize,
    pub(super) heads: usize,
    pub(super) head_dim: usize,
    pub(super) head_dim_v: usize,
    /// The number of pages, and their size.
    pub(super) paging: Option<[usize; 2]>,
}

impl KvCacheConfig {
    /// A contiguous cache. `shape` is that of its keys when full: `[sequences, tokens of each, K/V
    /// heads, head size]`. The type is a float or [quantised](crate::quantised), and the head size
    /// counts values, not bytes.
    pub fn new(dtype: DType, shape: [usize; 4]) -> Self {
        let [batch, capacity, heads, head_dim] = shape;
        KvCacheConfig {
            dtype,
            dtype_v: dtype,
            layers: 1,
            batch,
            capacity,
            heads,
            head_dim,
            head_dim_v: head_dim,
            paging: None,
        }
    }

    /// Gives the values a head size that differs from the keys'.
    pub fn head_dim_v(self, head_dim_v: usize) -> Self {
        KvCacheConfig { head_dim_v, ..self }
    }

    /// Gives the values a type that differs from the keys'.
    pub fn dtype_v(self, dtype_v: DType) -> Self {
        KvCacheConfig { dtype_v, ..self }
    }

    /// Keeps so many layers, which share the lengths and the page table. A page has its tokens in each.
    pub fn layers(self, layers: usize) -> Self {
        KvCacheConfig { layers, ..self }
    }

    /// Keeps the tokens in a pool of `pages` pages of `page_size` tokens, which sequences take as
    /// they grow. The pool may be smaller than all the sequences at their longest.
    pub fn paged(self, pages: usize, page_size: usize) -> Self {
        KvCacheConfig {
            paging: Some([pages, page_size]),
            ..self
        }
    }

    /// The type and the head size of the keys, and of the values.
    pub(super) fn rows(&self) -> [(DType, usize); 2] {
        [(self.dtype, self.head_dim), (self.dtype_v, self.head_dim_v)]
    }

    pub(super) fn validate(&self) -> Result<()> {
        for (dtype, head_dim) in self.rows() {
            let rule = match dtype {
                DType::F16 | DType::Bf16 | DType::F32 => continue,
                _ if !dtype.is_quantised() => "must be f16, bf16, f32, fp8, q8_0 or q4_0".into(),
                _ if dtype.stored_width(head_dim).is_some() => continue,
                _ => format!("its head size {head_dim} is not whole blocks of {BLOCK_VALUES}"),
            };
            return Err(Error::dtype("the cache", dtype, rule));
        }
        let [pages, page_size] = self.paging.unwrap_or([1, 1]);
        let whole_pages = self.capacity.checked_next_multiple_of(page_size);
        let sizes = [
            ("number of layers", self.layers),
            ("number of sequences", self.batch),
            ("capacity", self.capacity),
            ("number of heads", self.heads),
            ("head size", self.head_dim),
            ("head size for values", self.head_dim_v),
            ("number of pages", pages),
            ("page size", page_size),
            ("capacity in whole pages", whole_pages.unwrap_or(usize::MAX)),
        ];
        match sizes
            .iter()
            .find(|(_, size)| !(1..=MAX_LENGTH as usize).contains(size))
        {
            Some((name, size)) => {
                let rule = format!("must be from 1 to {MAX_LENGTH}");
                Err(Error::value(format!("the cache's {name}"), size, rule))
            }
            None => Ok(()),
        }
    }
}
