//! Tensors of any type and placement, with the bytes that they should hold.

use fastrand::Rng;
use waveattn::half::{bf16, f16};
use waveattn::{Buffer, DType, Layout, Result, Stream, Tensor, TensorMut, quantised};

const POISON: u8 = 0xfe;

pub fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let values_as = |bytes: fn(f32) -> [u8; 2]| values.iter().flat_map(|&x| bytes(x)).collect();
    match dtype {
        DType::F16 => values_as(|x| f16::from_f32(x).to_le_bytes()),
        DType::Bf16 => values_as(|x| bf16::from_f32(x).to_le_bytes()),
        DType::F32 => bytemuck::cast_slice(values).to_vec(),
        _ => {
            let mut bytes = vec![0; dtype.stored_width(values.len()).unwrap()];
            quantised::encode(dtype, values, &mut bytes).unwrap();
            bytes
        }
    }
}

/// Values that a float type holds exactly.
pub fn random(rng: &mut Rng, dtype: DType, count: usize) -> Vec<f32> {
    let values = std::iter::repeat_with(|| 4.0 * rng.f32() - 2.0).take(count);
    Vec::from_iter(values.map(|x| match dtype {
        DType::F16 => f16::from_f32(x).to_f32(),
        DType::Bf16 => bf16::from_f32(x).to_f32(),
        _ => x,
    }))
}

pub fn assert_names<T>(result: Result<T>, words: &str) {
    let error = result.err().expect("an error");
    assert!(error.to_string().contains(words), "{error}");
}

/// A tensor on a device, and its whole buffer on the host. That is poison wherever nothing was put.
pub struct Mirrored {
    buffer: Buffer,
    offset: usize,
    layout: Layout,
    expected: Vec<u8>,
}

impl Mirrored {
    pub fn new(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        Self::over(stream, layout, 0, shape.iter().product())
    }

    /// Its axes are nested in any order, with gaps, and some run backwards.
    pub fn scattered(
        stream: &Stream,
        rng: &mut Rng,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let mut order = Vec::from_iter(0..shape.len());
        rng.shuffle(&mut order);
        let (mut strides, mut offset, mut size) = (vec![0; shape.len()], 1, 1);
        for axis in order {
            strides[axis] = size as isize;
            if rng.u8(..4) == 0 {
                strides[axis] *= -1;
                offset += size * shape[axis].saturating_sub(1);
            }
            size = size * shape[axis].max(1) + rng.usize(..2);
        }
        Self::over(
            stream,
            Layout::strided(dtype, shape, &strides)?,
            offset,
            size + 2,
        )
    }

    fn over(stream: &Stream, layout: Layout, offset: usize, elements: usize) -> Result<Self> {
        let expected = vec![POISON; elements * layout.dtype().size()];
        let mut buffer = stream.device().allocate(expected.len())?;
        buffer.fill(stream, POISON)?;
        Ok(Mirrored {
            buffer,
            offset,
            layout,
            expected,
        })
    }

    /// Expects these elements from number `first` on, in row-major order.
    pub fn expect(&mut self, first: usize, bytes: &[u8]) {
        let size = self.layout.dtype().size();
        for (mut number, element) in (first..).zip(bytes.chunks(size)) {
            let mut at = self.offset as isize;
            for (extent, stride) in self.layout.shape().iter().zip(self.layout.strides()).rev() {
                at += (number % extent) as isize * stride;
                number /= extent;
            }
            self.expected[at as usize * size..][..size].copy_from_slice(element);
        }
    }

    pub fn write(&mut self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        self.expect(0, bytes);
        self.buffer.write(stream, 0, &self.expected)
    }

    pub fn holding(mut self, stream: &Stream, bytes: &[u8]) -> Result<Self> {
        self.write(stream, bytes).map(|()| self)
    }

    pub fn read(&self, stream: &Stream) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.buffer.bytes()];
        self.buffer.read(stream, 0, &mut bytes).map(|()| bytes)
    }

    pub fn poison(&mut self, stream: &Stream) -> Result<()> {
        self.buffer.fill(stream, 0xff)
    }

    pub fn check(&self, stream: &Stream, what: &str) -> Result<()> {
        let found = self.read(stream)?;
        if let Some(at) = (0..found.len()).find(|&at| found[at] != self.expected[at]) {
            let (layout, expected) = (&self.layout, self.expected[at]);
            panic!(
                "{what}: byte {at} of {layout} is {:#x}, not {expected:#x}",
                found[at]
            );
        }
        Ok(())
    }

    pub fn view(&self) -> Tensor<'_> {
        self.buffer.view(self.offset, self.layout.clone()).unwrap()
    }

    pub fn view_mut(&mut self) -> TensorMut<'_> {
        (self.buffer.view_mut(self.offset, self.layout.clone())).unwrap()
    }
}
