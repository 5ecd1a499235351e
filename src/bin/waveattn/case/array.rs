//! Row-major arrays whose element type is known only at run time.

use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fastrand::Rng;
use rayon::prelude::*;
use waveattn::half::{bf16, f16};
use waveattn::ndarray::{ArrayD, ArrayViewD};
use waveattn::{DType, Element, Tensor, quantised};

/// The values in a block. Any quantised type can store a run of so many.
pub const RUN: usize = 32;

/// A random quantised array has this many runs of its own. Any others are copies.
const MOST_DISTINCT_RUNS: usize = 1 << 14;

/// The elements of a quantised array are its bytes. Only its rows have values.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    /// Words, so that the bytes are aligned for every type.
    words: Vec<u32>,
}

impl Array {
    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        Array {
            dtype,
            shape: shape.to_vec(),
            words: vec![0; bytes.div_ceil(4)],
        }
    }

    /// `value` is given each element's number, in order.
    pub fn from_fn(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f64) -> Self {
        let mut array = Array::zeros(dtype, shape);
        (0..array.len()).for_each(|n| array.set(n, value(n)));
        array
    }

    pub fn counts(values: &[usize]) -> Self {
        Array::from_fn(DType::I32, &[values.len()], |n| values[n] as f64)
    }

    /// Zeros, where the last extent of `shape` counts values, which must fit the type.
    pub fn of_values(dtype: DType, shape: &[usize]) -> Self {
        let mut shape = shape.to_vec();
        if let Some(width) = shape.last_mut() {
            *width = dtype.stored_width(*width).expect("rows are whole blocks");
        }
        Array::zeros(dtype, &shape)
    }

    /// Normally distributed values, in a shape as for [`of_values`](Self::of_values).
    pub fn random(dtype: DType, shape: &[usize], deviation: f32, rng: &mut Rng) -> Self {
        let mut array = Array::of_values(dtype, shape);
        let (bytes, seed) = (array.bytes_mut(), rng.u64(..));
        match dtype {
            DType::F16 => fill_normal(bytes, seed, |x| f16::from_f32(x * deviation)),
            DType::Bf16 => fill_normal(bytes, seed, |x| bf16::from_f32(x * deviation)),
            DType::F32 => fill_normal(bytes, seed, |x| x * deviation),
            _ => fill_quantised(dtype, bytes, deviation, rng),
        }
        array
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The values in a row.
    pub fn head_dim(&self) -> usize {
        let width = self.shape.last().copied().unwrap_or(1);
        (self.dtype.head_dim_of(width)).expect("rows are whole blocks")
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// The same bytes as another type.
    pub fn retyped(self, dtype: DType) -> Self {
        assert_eq!(dtype.size(), self.dtype.size());
        Array { dtype, ..self }
    }

    pub fn bytes(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.len() * self.dtype.size()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let bytes = self.len() * self.dtype.size();
        &mut cast_slice_mut(&mut self.words)[..bytes]
    }

    pub fn get(&self, n: usize) -> f64 {
        match self.dtype {
            DType::F16 => cast_slice::<_, f16>(&self.words)[n].into(),
            DType::Bf16 => cast_slice::<_, bf16>(&self.words)[n].into(),
            DType::F32 => f32::from_bits(self.words[n]).into(),
            DType::I32 => self.words[n].cast_signed().into(),
            _ => cast_slice::<_, u8>(&self.words)[n].into(),
        }
    }

    pub fn set(&mut self, n: usize, value: f64) {
        match self.dtype {
            DType::F16 => cast_slice_mut(&mut self.words)[n] = f16::from_f64(value),
            DType::Bf16 => cast_slice_mut(&mut self.words)[n] = bf16::from_f64(value),
            DType::F32 => self.words[n] = (value as f32).to_bits(),
            DType::I32 => self.words[n] = (value as i32).cast_unsigned(),
            DType::Bool => cast_slice_mut(&mut self.words)[n] = u8::from(value != 0.0),
            _ => cast_slice_mut(&mut self.words)[n] = value as u8,
        }
    }

    fn elements_of(&self, row: usize) -> Range<usize> {
        let width = self.shape.last().copied().unwrap_or(1);
        row * width..(row + 1) * width
    }

    /// The values of a row, without any `fp8` scale.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let elements = self.elements_of(row);
        if !self.dtype.is_quantised() {
            return elements.map(|n| self.get(n) as f32).collect();
        }
        let mut values = vec![0.0; self.head_dim()];
        quantised::decode(self.dtype, &self.bytes()[elements], &mut values).expect("a row fits");
        values
    }

    pub fn set_row(&mut self, row: usize, values: &[f32]) {
        let (dtype, elements) = (self.dtype, self.elements_of(row));
        if !dtype.is_quantised() {
            return (elements.zip(values)).for_each(|(n, &value)| self.set(n, value.into()));
        }
        quantised::encode(dtype, values, &mut self.bytes_mut()[elements]).expect("a row fits");
    }

    /// Sets one value. In a block, that may round its neighbours again.
    pub fn set_value(&mut self, [row, column]: [usize; 2], value: f64) {
        if !self.dtype.is_quantised() {
            return self.set(self.elements_of(row).start + column, value);
        }
        let mut values = self.row(row);
        values[column] = value as f32;
        self.set_row(row, &values);
    }

    /// Fills a row with an infinity or NaN. Blocks take it as their scale, and `fp8` as a NaN of its sign.
    pub fn spoil_row(&mut self, row: usize, junk: f64) {
        let (dtype, elements) = (self.dtype, self.elements_of(row));
        match dtype {
            DType::F8E4M3 => self.bytes_mut()[elements].fill(0x7f | u8::from(junk < 0.0) << 7),
            DType::Q8_0 | DType::Q4_0 => {
                for block in self.bytes_mut()[elements].chunks_mut(run_bytes(dtype)) {
                    block[..2].copy_from_slice(&f16::from_f64(junk).to_le_bytes());
                }
            }
            _ => elements.for_each(|n| self.set(n, junk)),
        }
    }

    pub fn to_f64(&self) -> ArrayD<f64> {
        let values = (0..self.len()).map(|n| self.get(n)).collect();
        ArrayD::from_shape_vec(&self.shape[..], values).expect("the sizes are equal")
    }

    pub fn view(&self) -> Tensor<'_> {
        match self.dtype {
            DType::F16 => self.shaped::<f16>(cast_slice(self.bytes())),
            DType::Bf16 => self.shaped::<bf16>(cast_slice(self.bytes())),
            DType::F32 => self.shaped::<f32>(cast_slice(self.bytes())),
            DType::I32 => self.shaped::<i32>(cast_slice(self.bytes())),
            DType::Bool => self.shaped::<bool>(bytemuck::checked::cast_slice(self.bytes())),
            dtype => (self.shaped(self.bytes()).with_dtype(dtype)).expect("the others are bytes"),
        }
    }

    fn shaped<'a, T: Element>(&self, elements: &'a [T]) -> Tensor<'a> {
        let view = ArrayViewD::from_shape(&self.shape[..], elements);
        view.expect("the sizes are equal").into()
    }
}

impl<T: Element + Pod> From<&ArrayD<T>> for Array {
    fn from(source: &ArrayD<T>) -> Self {
        let mut array = Array::zeros(T::DTYPE, source.shape());
        let elements: &mut [T] = cast_slice_mut(array.bytes_mut());
        (elements.iter_mut().zip(source)).for_each(|(slot, &value)| *slot = value);
        array
    }
}

pub fn run_bytes(dtype: DType) -> usize {
    dtype.stored_width(RUN).expect("a run is a block")
}

fn fill_quantised(dtype: DType, bytes: &mut [u8], deviation: f32, rng: &mut Rng) {
    let size = run_bytes(dtype);
    let runs = bytes.len().div_ceil(size).min(MOST_DISTINCT_RUNS);
    let values = Array::random(DType::F32, &[runs, RUN], deviation, rng);
    let mut pool = vec![0; runs * size];
    quantised::encode(dtype, cast_slice(values.bytes()), &mut pool).expect("they are whole runs");
    for (n, run) in bytes.chunks_mut(size).enumerate() {
        let source = if n < runs { n } else { rng.usize(..runs) };
        run.copy_from_slice(&pool[source * size..][..run.len()]);
    }
}

/// Draws from a table, which is quick enough for the gigabytes of a benchmark.
fn fill_normal<T: Pod + Send>(bytes: &mut [u8], seed: u64, round: impl Fn(f32) -> T + Sync) {
    static NORMAL: LazyLock<Vec<f32>> = LazyLock::new(|| {
        let mut rng = Rng::with_seed(0);
        let mut box_muller = || {
            let radius = (-2.0 * (1.0 - rng.f32()).ln()).sqrt();
            radius * (std::f32::consts::TAU * rng.f32()).cos()
        };
        (0..=u16::MAX).map(|_| box_muller()).collect()
    });
    let chunks = cast_slice_mut::<_, T>(bytes).par_chunks_mut(1 << 16);
    chunks.enumerate().for_each(|(number, chunk)| {
        let mut rng = Rng::with_seed(seed.wrapping_add(number as u64)).fork();
        let table = &NORMAL[..];
        chunk.fill_with(|| round(table[usize::from(rng.u64(..) as u16)]));
    });
}
