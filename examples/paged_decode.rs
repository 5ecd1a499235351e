//! A decode loop as an inference engine runs it: the engine owns the memory, the pages and the
//! stream, and lends them by raw pointer to a plan that it makes once.
//!
//! Usage: `paged_decode [cpu|hip:N|cuda:N]`

use waveattn::accuracy::{self, Rule};
use waveattn::half::f16;
use waveattn::ndarray::{Array4, s};
use waveattn::{
    Buffer, DType, Device, Inputs, Layout, Options, Outputs, Result, Stream, Tensor, TensorMut,
    reference,
};

const PROMPTS: [i32; 2] = [45, 14];
const STEPS: usize = 5;
const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;
const PAGE_SIZE: usize = 16;
/// Each sequence's pages, in any order. Slots past its length are never read.
const TABLE: [[i32; 4]; 2] = [[5, 0, 3, 2], [4, 1, -1, -1]];
const PAGES: usize = 6;

/// Stands for memory from the engine's own allocator, of which waveattn sees only the address.
struct Memory(Buffer, Layout);

impl Memory {
    fn new(device: &Device, dtype: DType, shape: &[usize]) -> Result<Memory> {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        Ok(Memory(
            device.allocate(bytes)?,
            Layout::contiguous(dtype, shape)?,
        ))
    }

    fn write<T: bytemuck::Pod>(
        &mut self,
        stream: &Stream,
        first: usize,
        values: &[T],
    ) -> Result<()> {
        self.0
            .write(stream, first * size_of::<T>(), bytemuck::cast_slice(values))
    }

    fn lend(&self, device: &Device) -> Result<Tensor<'_>> {
        // SAFETY: the layout covers the allocation, and the stream orders later writes to it.
        unsafe { Tensor::from_raw(device.id(), self.0.as_raw(), self.1.clone()) }
    }

    fn lend_mut(&mut self, device: &Device) -> Result<TensorMut<'_>> {
        // SAFETY: as in `lend`, and the borrow is exclusive.
        unsafe { TensorMut::from_raw(device.id(), self.0.as_raw(), self.1.clone()) }
    }
}

fn main() -> Result<()> {
    let device = Device::open(std::env::args().nth(1).unwrap_or("cpu".into()).parse()?)?;
    let engine_stream = device.stream()?;
    // SAFETY: it is a stream of this device, and is dropped later.
    let stream = unsafe { Stream::from_raw(&device, engine_stream.as_raw()) };

    let batch = PROMPTS.len();
    let (q_shape, pool_shape) = (
        [batch, 1, HEADS, HEAD_DIM],
        [PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM],
    );
    let floats = |shape| Memory::new(&device, DType::F16, shape);
    let (mut q, mut out) = (floats(&q_shape)?, floats(&q_shape)?);
    let (mut k, mut v) = (floats(&pool_shape)?, floats(&pool_shape)?);
    let mut lengths = Memory::new(&device, DType::I32, &[batch])?;
    let mut table = Memory::new(&device, DType::I32, &[batch, TABLE[0].len()])?;
    table.write(&stream, 0, TABLE.as_flattened())?;

    // A plan needs only layouts, so this one serves every step.
    let layouts = Inputs::from_layouts(q.1.clone(), k.1.clone(), v.1.clone());
    let layouts = layouts
        .kv_lens(lengths.1.clone())
        .block_table(table.1.clone());
    let plan = device.plan(&layouts, &Options::new())?;
    let mut workspace = device.allocate(plan.workspace_bytes())?;

    // These stand for the model's projections.
    let mut rng = fastrand::Rng::with_seed(1);
    let mut project =
        |shape| Array4::from_shape_simple_fn(shape, || f16::from_f32(4.0 * rng.f32() - 2.0));
    let text_shape = [batch, TABLE[0].len() * PAGE_SIZE, KV_HEADS, HEAD_DIM];
    let (keys, values) = (project(text_shape), project(text_shape));

    let mut stored = [0; 2];
    for step in 0..STEPS {
        let needed = PROMPTS.map(|prompt| prompt + step as i32);
        for sequence in 0..batch {
            for token in stored[sequence] as usize..needed[sequence] as usize {
                let slot =
                    TABLE[sequence][token / PAGE_SIZE] as usize * PAGE_SIZE + token % PAGE_SIZE;
                for (pool, text) in [(&mut k, &keys), (&mut v, &values)] {
                    let row = text.slice(s![sequence, token, .., ..]);
                    pool.write(&stream, slot * row.len(), row.as_slice().unwrap())?;
                }
            }
        }
        stored = needed;
        lengths.write(&stream, 0, &stored)?;
        let queries = project(q_shape);
        q.write(&stream, 0, queries.as_slice().unwrap())?;

        let inputs = Inputs::new(q.lend(&device)?, k.lend(&device)?, v.lend(&device)?)
            .kv_lens(lengths.lend(&device)?)
            .block_table(table.lend(&device)?);
        let outputs = Outputs::new(out.lend_mut(&device)?).workspace(&mut workspace);
        let kernel = plan.launch(&stream, &inputs, outputs)?;

        let mut result = Array4::from_elem(q_shape, f16::NAN);
        out.0.read(
            &stream,
            0,
            bytemuck::cast_slice_mut(result.as_slice_mut().unwrap()),
        )?;
        let unpaged = Inputs::new(&queries, &keys, &values).kv_lens(&stored[..]);
        let exact = reference::attention(&unpaged, &Options::new())?;
        let report = accuracy::check(&exact, &result, None, Rule::Standard)?;
        println!("lengths {stored:?}, {kernel} on {}: {report}", device.id());
        assert!(report.passed());
    }
    Ok(())
}
