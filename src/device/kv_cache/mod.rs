//! Keys and values that stay on a device and grow a few tokens at a time.

mod config;
mod pages;
mod sequences;
mod step;
mod storage;
mod tables;

use std::iter::repeat_n;

pub use config::KvCacheConfig;
use pages::Pool;
use storage::Storage;
use tables::{Table, Tables};

use crate::system::try_collect;
use crate::{Device, Inputs, Result, Stream, Tensor};

/// The keys and values of a batch of sequences, in one device's memory, contiguous or paged.
///
/// Its tensors keep their layouts and addresses as it grows, so one [`Plan`](crate::Plan) serves a
/// whole decode loop. A call that is refused, as when pages run out, changes nothing. Only `new` and
/// dropping it wait for the device. Use it on one stream, or order the streams with events.
///
/// A cache of one layer can simply [`append`](Self::append), as here. An engine works in
/// [steps](Self::begin_step).
///
/// ```
/// use waveattn::ndarray::Array4;
/// use waveattn::{DType, Device, KvCache, KvCacheConfig, Options, Outputs};
///
/// let device = Device::cpu();
/// let stream = device.stream()?;
/// let mut cache = KvCache::new(&stream, &KvCacheConfig::new(DType::F32, [1, 100, 2, 64]))?;
/// let q = stream.upload(&Array4::<f32>::ones([1, 1, 8, 64]))?;
/// let plan = device.plan(&cache.inputs(&q), &Options::new())?;
/// let mut out = device.array(DType::F32, &plan.out_shape())?;
/// let mut workspace = device.allocate(plan.workspace_bytes())?;
/// for step in 0..3 {
///     let token = stream.upload(&Array4::from_elem([1, 1, 2, 64], step as f32))?;
///     cache.append(&stream, &token, &token)?;
///     let outputs = Outputs::new(out.view_mut()?).workspace(&mut workspace);
///     plan.launch(&stream, &cache.inputs(&q), outputs)?;
/// }
/// assert_eq!(cache.lengths(), [3]);
/// assert!(out.download::<f32>(&stream)?[[0, 0, 0, 0]] > 1.99);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    device: Device,
    config: KvCacheConfig,
    storage: Storage,
    tables: Tables,
    pool: Option<Pool>,
    lengths: Vec<usize>,
    /// How many of each sequence's first tokens are no longer kept.
    forgotten: Vec<usize>,
}

impl KvCache {
    /// Allocates an empty cache on the stream's device, and waits for the stream.
    ///
    /// # Errors
    /// If a size is zero or too large, a type is neither a float nor quantised or does not fit its
    /// head size, or memory runs out.
    pub fn new(stream: &Stream, config: &KvCacheConfig) -> Result<KvCache> {
        config.validate()?;
        let (device, batch) = (stream.device(), config.batch);
        let slots = (config.paging).map_or(0, |[_, size]| config.capacity.div_ceil(size));
        Ok(KvCache {
            device: device.clone(),
            config: config.clone(),
            storage: Storage::new(device, config)?,
            tables: Tables::new(stream, batch, slots)?,
            pool: config.paging.map(Pool::new).transpose()?,
            lengths: try_collect(batch, repeat_n(0, batch))?,
            forgotten: try_collect(batch, repeat_n(0, batch))?,
        })
    }

    /// The tokens in each sequence, once the queued work has run.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The most tokens that one sequence can have.
    pub fn capacity(&self) -> usize {
        self.config.capacity
    }

    /// The pages that no sequence uses, if the cache is paged.
    pub fn free_pages(&self) -> Option<usize> {
        self.pool.as_ref().map(Pool::free_count)
    }

    /// The device memory that the keys and values of all layers take.
    pub fn bytes(&self) -> usize {
        self.storage.k.buffer.bytes() + self.storage.v.buffer.bytes()
    }

    /// The inputs for attention of `q` over the cache, or over its first layer. With the default query
    /// offset, the queries are those of each sequence's latest tokens.
    pub fn inputs<'a>(&'a self, q: impl Into<Tensor<'a>>) -> Inputs<Tensor<'a>> {
        self.layer_inputs(0, q.into())
    }

    /// Where each sequence's rows were in the latest [`append_packed`](Self::append_packed) or step.
    /// Pass it to [`Inputs::cu_seqlens_q`] with the queries of those tokens.
    pub fn packed_offsets(&self) -> Tensor<'_> {
        self.tables.view(Table::Offsets)
    }

    fn layer_inputs<'a>(&'a self, layer: usize, q: Tensor<'a>) -> Inputs<Tensor<'a>> {
        let (k, v) = (self.storage.k.view(layer), self.storage.v.view(layer));
        Inputs {
            block_table: self.tables.block_table(),
            ..Inputs::new(q, k, v).kv_lens(self.tables.view(Table::Lengths))
        }
    }
}
