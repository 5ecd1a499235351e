//! The keys and values of every layer.

use super::KvCacheConfig;
use crate::{Append, Buffer, DType, Device, Layout, Result, Stream, Tensor, TensorMut};

/// Each layer starts as an allocation of its own would.
const LAYER_ALIGNMENT: usize = 256;

/// A page, and a token of it. A contiguous cache has a page for each sequence.
pub(super) type Place = [usize; 2];

#[derive(Debug)]
pub(super) struct Storage {
    pub k: Layers,
    pub v: Layers,
}

#[derive(Debug)]
pub(super) struct Layers {
    pub buffer: Buffer,
    /// Of one layer.
    layout: Layout,
    count: usize,
    /// In elements.
    stride: usize,
}

impl Storage {
    pub fn new(device: &Device, config: &KvCacheConfig) -> Result<Storage> {
        Ok(Storage {
            k: Layers::new(device, config, config.dtype, config.head_dim)?,
            v: Layers::new(device, config, config.dtype_v, config.head_dim_v)?,
        })
    }

    pub fn append<'a>(&'a mut self, layer: usize, k: Tensor<'a>, v: Tensor<'a>) -> Append<'a> {
        Append::new(k, v, self.k.view_mut(layer), self.v.view_mut(layer))
    }

    /// Queues copying consecutive tokens in every layer. It is an append, whose sequences are the layers.
    pub fn copy(&mut self, stream: &Stream, from: Place, to: Place, count: usize) -> Result<()> {
        assert!(from[0] != to[0] || from[1].abs_diff(to[1]) >= count);
        let target = |layers: &Layers| {
            let run = layers.run(to, count)?;
            let first = std::ptr::with_exposed_provenance_mut(run.address() as usize);
            // SAFETY: the buffer is borrowed uniquely, and the two runs do not overlap.
            unsafe { TensorMut::from_raw(run.device(), first, run.layout().clone()) }
        };
        let (k, v) = (&self.k, &self.v);
        let (from_k, from_v) = (k.run(from, count)?, v.run(from, count)?);
        stream.append(Append::new(from_k, from_v, target(k)?, target(v)?))
    }
}

impl Layers {
    fn new(device: &Device, config: &KvCacheConfig, dtype: DType, head_dim: usize) -> Result<Self> {
        let [pages, tokens] = config.paging.unwrap_or([config.batch, config.capacity]);
        let width = dtype.stored_width(head_dim).expect("the config is valid");
        // Heads come before tokens in memory, so that decode reads long runs.
        let stored = Layout::contiguous(dtype, &[pages, config.heads, tokens, width])?;
        let strides = [0, 2, 1, 3].map(|axis| stored.strides()[axis]);
        let layout = Layout::strided(dtype, &[pages, tokens, config.heads, width], &strides)?;
        let (count, size) = (config.layers, layout.span().len());
        let stride = size.next_multiple_of(LAYER_ALIGNMENT);
        let elements = stride.saturating_mul(count - 1).saturating_add(size);
        Ok(Layers {
            buffer: device.allocate(elements.saturating_mul(dtype.size()))?,
            layout,
            count,
            stride,
        })
    }

    pub fn view(&self, layer: usize) -> Tensor<'_> {
        let view = self.buffer.view(layer * self.stride, self.layout.clone());
        view.expect("the buffer was sized for it")
    }

    fn view_mut(&mut self, layer: usize) -> TensorMut<'_> {
        let view = (self.buffer).view_mut(layer * self.stride, self.layout.clone());
        view.expect("the buffer was sized for it")
    }

    /// Consecutive tokens, as `[layers, count, heads, width]`.
    fn run(&self, [page, token]: Place, count: usize) -> Result<Tensor<'_>> {
        let (shape, strides) = (self.layout.shape(), self.layout.strides());
        let layout = Layout::strided(
            self.layout.dtype(),
            &[self.count, count, shape[2], shape[3]],
            &[self.stride as isize, strides[1], strides[2], strides[3]],
        )?;
        let first = page * strides[0] as usize + token * strides[1] as usize;
        self.buffer.view(first, layout)
    }
}
