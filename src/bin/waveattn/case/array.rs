//! Row-major arrays whose element type is known only at run time.

use std::sync::LazyLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fastrand::Rng;
use rayon::prelude::*;
use waveattn::half::{bf16, f16};
use waveattn::ndarray::{ArrayD, ArrayViewD};
use waveattn::{DType, Element, Tensor};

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

    /// Normally distributed values.
    pub fn random(dtype: DType, shape: &[usize], deviation: f32, rng: &mut Rng) -> Self {
        let mut array = Array::zeros(dtype, shape);
        let (bytes, seed) = (array.bytes_mut(), rng.u64(..));
        match dtype {
            DType::F16 => fill_normal(bytes, seed, |x| f16::from_f32(x * deviation)),
            DType::Bf16 => fill_normal(bytes, seed, |x| bf16::from_f32(x * deviation)),
            _ => fill_normal(bytes, seed, |x| x * deviation),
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
            _ => cast_slice_mut(&mut self.words)[n] = u8::from(value != 0.0),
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
            _ => self.shaped::<bool>(bytemuck::checked::cast_slice(self.bytes())),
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
