//! Attention on any waveattn device, for a model whose tensors are on the host.

use candle_core::{Error, Result, Storage, Tensor, bail};
use waveattn::{Buffer, Device, KvCache, KvCacheConfig, Layout, Options, Outputs, Stream};

use crate::call::LAST_KERNEL;
use crate::convert::{self, FLOATS, expect_dtype};

/// Where each uploaded tensor starts. The fastest kernels need 16 bytes.
const ALIGNMENT: usize = 256;

/// A model's attention on a device that candle does not have, such as a Radeon.
///
/// The keys and values of every layer stay on the device. A step sends only its new tokens there,
/// and fetches their results. It records no gradients.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use waveattn_candle::CachedAttention;
/// use waveattn_candle::waveattn::{self, KvCacheConfig, Options};
///
/// let device = waveattn::Device::open("cpu".parse()?)?; // or "hip:0"
/// let config = KvCacheConfig::new(waveattn::DType::F16, [1, 4096, 2, 64]);
/// let mut attention = CachedAttention::new(&device, 12, &config)?;
/// for new_tokens in [100, 1, 1] {
///     let q = Tensor::ones((1, new_tokens, 8, 64), DType::F16, &Device::Cpu)?;
///     let kv = Tensor::ones((1, new_tokens, 2, 64), DType::F16, &Device::Cpu)?;
///     let out = attention.forward(0, &q, &kv, &kv, &Options::new().causal(true))?;
///     assert_eq!(out.dims(), q.dims());
/// }
/// assert_eq!(attention.tokens(0), Some(102));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct CachedAttention {
    stream: Stream,
    layers: Vec<KvCache>,
    // These three only grow, since allocating and freeing both wait for the device.
    uploaded: Buffer,
    out: Buffer,
    workspace: Buffer,
}

impl CachedAttention {
    /// Allocates an empty cache for each of `layers` layers.
    ///
    /// # Errors
    /// If `config` is invalid, or the device has too little memory.
    pub fn new(device: &Device, layers: usize, config: &KvCacheConfig) -> Result<Self> {
        let allocate = || -> waveattn::Result<Self> {
            let stream = device.stream()?;
            let caches = (0..layers).map(|_| KvCache::new(&stream, config));
            Ok(CachedAttention {
                layers: caches.collect::<waveattn::Result<_>>()?,
                stream,
                uploaded: device.allocate(0)?,
                out: device.allocate(0)?,
                workspace: device.allocate(0)?,
            })
        };
        allocate().map_err(Error::wrap)
    }

    /// Appends `k` and `v` to a layer's cache, and returns the attention of `q` over all of it.
    ///
    /// The tensors are `[sequences, new tokens, heads, head size]` on the host, with any strides,
    /// and of the cache's type, or any float type if that is quantised. The last query stands on the
    /// last key.
    ///
    /// # Errors
    /// If there is no such layer, a tensor does not fit, the cache is full, or the device cannot run
    /// the call. The cache is then as it was, unless the device itself has failed.
    pub fn forward(
        &mut self,
        layer: usize,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        options: &Options,
    ) -> Result<Tensor> {
        let Some(old_length) = self.tokens(layer) else {
            bail!(
                "layer is {layer}, but there are {}, numbered from 0",
                self.layers.len()
            );
        };
        let mut bytes = Vec::new();
        let mut stage = |name, tensor| Staged::append_to(&mut bytes, name, tensor);
        let staged = [stage("q", q)?, stage("k", k)?, stage("v", v)?];
        match self.step(layer, &bytes, &staged, options) {
            Ok((shape, bytes)) => Tensor::from_raw_buffer(&bytes, q.dtype(), &shape, q.device()),
            Err(error) => {
                // A device that refuses this too has failed, and the first error says how.
                let _ = shorten(&mut self.layers[layer], &self.stream, old_length);
                Err(Error::wrap(error))
            }
        }
    }

    /// How many tokens each sequence has in a layer's cache, or `None` if there is no such layer.
    pub fn tokens(&self, layer: usize) -> Option<usize> {
        self.layers.get(layer).map(|cache| cache.lengths()[0])
    }

    /// Keeps at most the first `length` tokens in every layer. With 0 it is ready for a new prompt.
    ///
    /// # Errors
    /// If the device has failed.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        (self.layers.iter_mut())
            .try_for_each(|cache| shorten(cache, &self.stream, length))
            .map_err(Error::wrap)
    }

    /// Returns the shape and the bytes of the result.
    fn step(
        &mut self,
        layer: usize,
        bytes: &[u8],
        [q, k, v]: &[Staged; 3],
        options: &Options,
    ) -> waveattn::Result<(Vec<usize>, Vec<u8>)> {
        let (stream, cache) = (&self.stream, &mut self.layers[layer]);
        let device = stream.device();
        reserve(&mut self.uploaded, device, bytes.len())?;
        self.uploaded.write(stream, 0, bytes)?;
        let view = |staged: &Staged| self.uploaded.view(staged.offset, staged.layout.clone());
        cache.append(stream, view(k)?, view(v)?)?;

        let inputs = cache.inputs(view(q)?);
        let plan = device.plan(&inputs, options)?;
        let (dtype, shape) = (q.layout.dtype(), plan.out_shape());
        let layout = Layout::contiguous(dtype, &shape)?;
        let size = shape.iter().product::<usize>() * dtype.size();
        reserve(&mut self.out, device, size)?;
        reserve(&mut self.workspace, device, plan.workspace_bytes())?;
        let outputs = Outputs::new(self.out.view_mut(0, layout)?).workspace(&mut self.workspace);
        let kernel = plan.launch(stream, &inputs, outputs)?;

        let mut result = vec![0; size];
        self.out.read(stream, 0, &mut result)?;
        LAST_KERNEL.set(Some(kernel));
        Ok((shape, result))
    }
}

/// A tensor's place, in elements, among the bytes that go to the device in one copy.
struct Staged {
    offset: usize,
    layout: Layout,
}

impl Staged {
    fn append_to(bytes: &mut Vec<u8>, name: &str, tensor: &Tensor) -> Result<Staged> {
        if !tensor.device().is_cpu() {
            let location = tensor.device().location();
            bail!("{name} is on {location:?}, but CachedAttention takes host tensors");
        }
        expect_dtype(name, tensor.dtype(), FLOATS)?;
        let dtype = convert::dtype(name, tensor.dtype())?;
        let layout = Layout::contiguous(dtype, tensor.dims()).map_err(Error::wrap)?;
        let (start, size) = (
            bytes.len().next_multiple_of(ALIGNMENT),
            tensor.elem_count() * dtype.size(),
        );
        if bytes.try_reserve(ALIGNMENT + size).is_err() {
            bail!(
                "the host has no memory for a copy of {name}, of shape {:?}",
                tensor.dims()
            );
        }
        bytes.resize(start, 0);
        if size > 0 {
            let gathered = tensor.contiguous()?;
            let (storage, place) = gathered.storage_and_layout();
            let first = place.start_offset() * dtype.size();
            match float_bytes(&storage).get(first..first + size) {
                Some(elements) => bytes.extend_from_slice(elements),
                None => bail!("{name} has {place:?}, which overruns its storage"),
            }
        }
        Ok(Staged {
            offset: start / dtype.size(),
            layout,
        })
    }
}

fn float_bytes(storage: &Storage) -> &[u8] {
    use candle_core::CpuStorage::{BF16, F16, F32};
    match storage {
        Storage::Cpu(F16(elements)) => bytemuck::cast_slice(elements),
        Storage::Cpu(BF16(elements)) => bytemuck::cast_slice(elements),
        Storage::Cpu(F32(elements)) => bytemuck::cast_slice(elements),
        _ => &[],
    }
}

fn reserve(buffer: &mut Buffer, device: &Device, bytes: usize) -> waveattn::Result<()> {
    if buffer.bytes() < bytes {
        *buffer = device.allocate(bytes)?;
    }
    Ok(())
}

fn shorten(cache: &mut KvCache, stream: &Stream, length: usize) -> waveattn::Result<()> {
    for sequence in 0..cache.lengths().len() {
        if cache.lengths()[sequence] > length {
            cache.truncate(stream, sequence, length)?;
        }
    }
    Ok(())
}
