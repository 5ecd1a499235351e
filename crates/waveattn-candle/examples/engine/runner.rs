//! Runs the model on one step's tokens, of any sequences. The cache, the rotation and attention are on
//! a waveattn device, and the rest of the model is candle's, on the host.

use anyhow::Result;
use candle_core::Tensor;
use waveattn_candle::waveattn::{
    self, Buffer, DType, Device, DeviceArray, Graph, KvCache, KvCacheConfig, Layout, Options,
    Outputs, Plan, Stream,
};

use crate::llama::Llama;

/// All memory is sized from these, once.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub sequences: usize,
    /// The most tokens of a sequence.
    pub length: usize,
    /// The most tokens of a step.
    pub step_tokens: usize,
    pub pages: usize,
    pub page_size: usize,
}

pub struct Runner<'a> {
    pub model: &'a Llama,
    pub bounds: Bounds,
    pub stream: Stream,
    pub cache: KvCache,
    /// Each layer's launches, which serve every step. The CPU has no graphs.
    pub graphs: Vec<Graph>,
    pub plan: Plan,
    scratch: Scratch,
}

/// What the layers use in turn. A graph has these addresses.
struct Scratch {
    q: Rows,
    k: Rows,
    v: Rows,
    turned: Rows,
    out: Rows,
    rotary: [DeviceArray; 2],
    workspace: Buffer,
}

/// Room for a step's tokens, packed.
struct Rows(Buffer, Layout);

impl Rows {
    fn view(&self) -> waveattn::Result<waveattn::Tensor<'_>> {
        self.0.view(0, self.1.clone())
    }

    fn view_mut(&mut self) -> waveattn::Result<waveattn::TensorMut<'_>> {
        self.0.view_mut(0, self.1.clone())
    }
}

impl<'a> Runner<'a> {
    pub fn new(
        model: &'a Llama,
        device: &Device,
        types: [DType; 2],
        bounds: Bounds,
    ) -> Result<Self> {
        let (config, stream) = (&model.config, device.stream()?);
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        let shape = [
            bounds.sequences,
            bounds.length,
            kv_heads,
            config.head_size(),
        ];
        let form = KvCacheConfig::new(types[0], shape)
            .dtype_v(types[1])
            .paged(bounds.pages, bounds.page_size)
            .layers(config.num_hidden_layers);
        let cache = KvCache::new(&stream, &form)?;

        let rows = |heads| -> Result<Rows> {
            let shape = [bounds.step_tokens, heads, config.head_size()];
            let layout = Layout::contiguous(DType::F32, &shape)?;
            let bytes = shape.iter().product::<usize>() * size_of::<f32>();
            Ok(Rows(device.allocate(bytes)?, layout))
        };
        let upload = |table: Tensor| -> Result<DeviceArray> {
            let values = table.flatten_all()?.to_vec1::<f32>()?;
            let array = waveattn::ndarray::Array2::from_shape_vec(table.dims2()?, values)?;
            Ok(stream.upload(&array)?)
        };
        let ([cos, sin], turned) = (model.rotation(0..bounds.length)?, rows(heads)?);
        let causal = Options::new().causal(true);
        let plan = device.plan(&cache.step_inputs(0, turned.view()?)?, &causal)?;
        let scratch = Scratch {
            q: rows(heads)?,
            k: rows(kv_heads)?,
            v: rows(kv_heads)?,
            turned,
            out: rows(heads)?,
            rotary: [upload(cos)?, upload(sin)?],
            workspace: device.allocate(plan.workspace_bytes())?,
        };
        let mut runner = Runner {
            model,
            bounds,
            stream,
            cache,
            graphs: Vec::new(),
            plan,
            scratch,
        };
        if device.id() != waveattn::DeviceId::Cpu {
            let Runner {
                stream,
                cache,
                graphs,
                plan,
                scratch,
                ..
            } = &mut runner;
            for layer in 0..config.num_hidden_layers {
                graphs.push(stream.capture(|| scratch.queue(stream, cache, plan, layer))?);
            }
        }
        Ok(runner)
    }

    /// Feeds the next `counts[b]` of `tokens` to each sequence `b`. Returns the logits after the
    /// `wanted` ones.
    pub fn step(
        &mut self,
        tokens: &[u32],
        counts: &[usize],
        wanted: &[u32],
    ) -> Result<Vec<Vec<f32>>> {
        let Runner {
            model,
            stream,
            cache,
            graphs,
            plan,
            scratch,
            ..
        } = self;
        cache.begin_step(stream, counts)?;
        model.logits(tokens, wanted, |layer, q, k, v| {
            for (rows, new) in [
                (&mut scratch.q, q),
                (&mut scratch.k, k),
                (&mut scratch.v, v),
            ] {
                let values = new.flatten_all()?.to_vec1::<f32>()?;
                rows.0.write(stream, 0, bytemuck::cast_slice(&values))?;
            }
            match graphs.get(layer) {
                // SAFETY: the runner owns all that the graph uses, and the read below waits for it.
                Some(graph) => unsafe { graph.replay(stream) }?,
                None => scratch.queue(stream, cache, plan, layer)?,
            }
            let mut out = vec![0_f32; q.elem_count()];
            (scratch.out.0).read(stream, 0, bytemuck::cast_slice_mut(&mut out))?;
            Ok(Tensor::from_vec(out, q.shape(), q.device())?)
        })
    }
}

impl Scratch {
    /// A layer's append, which also turns the queries, and its attention.
    fn queue(
        &mut self,
        stream: &Stream,
        cache: &mut KvCache,
        plan: &Plan,
        layer: usize,
    ) -> waveattn::Result<()> {
        let append = (cache.step_append(layer, self.k.view()?, self.v.view()?)?)
            .rotary(&self.rotary[0], &self.rotary[1])
            .queries(self.q.view()?, self.turned.view_mut()?);
        stream.append(append)?;
        let outputs = Outputs::new(self.out.view_mut()?).workspace(&mut self.workspace);
        plan.launch(
            stream,
            &cache.step_inputs(layer, self.turned.view()?)?,
            outputs,
        )?;
        Ok(())
    }
}
