//! Random tensors, and the judging of results against waveattn's `f64` reference.

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use fastrand::Rng;
use waveattn::accuracy::{self, Rule};
use waveattn::half::{bf16, f16};
use waveattn::ndarray::ArrayD;
use waveattn::{DeviceId, Inputs, Options, Tensor as View, reference};
use waveattn_candle::last_kernel;

/// Where attention runs, and where candle keeps the tensors for it.
pub struct Place {
    pub attention: waveattn::Device,
    pub tensors: Device,
}

impl Place {
    pub fn new(device: &waveattn::Device) -> Result<Place> {
        let tensors = match device.id() {
            DeviceId::Cuda(ordinal) if cfg!(feature = "cuda") => {
                Device::new_cuda(ordinal as usize)?
            }
            _ => Device::Cpu,
        };
        Ok(Place {
            attention: device.clone(),
            tensors,
        })
    }

    pub fn dtypes(&self) -> &'static [DType] {
        match self.attention.id() {
            DeviceId::Cpu => &[DType::F32, DType::F16, DType::BF16],
            _ => &[DType::F16, DType::BF16],
        }
    }

    /// Fails unless this thread's latest attention ran one of this device's kernels.
    pub fn expect_own_kernel(&self) -> Result<()> {
        let prefixes: &[&str] = match self.attention.id() {
            DeviceId::Cpu => &["cpu-"],
            DeviceId::Hip(_) => &["minimal-", "decode-"],
            _ => &["prefill-", "decode-", "general-", "masked-", "mixed-"],
        };
        let kernel = last_kernel().unwrap_or("no kernel");
        ensure!(
            prefixes.iter().any(|prefix| kernel.starts_with(prefix)),
            "{kernel} ran"
        );
        Ok(())
    }
}

/// Uniform values whose variance is 1.
pub fn random(rng: &mut Rng, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let count = shape.iter().product();
    let values = std::iter::repeat_with(|| (rng.f32() - 0.5) * 12_f32.sqrt()).take(count);
    let on_host = Tensor::from_vec(values.collect(), shape, &Device::Cpu)?;
    Ok(on_host.to_dtype(dtype)?.to_device(device)?)
}

/// A copy of a tensor that shares no code with the crate's own views.
enum Copied {
    F16(ArrayD<f16>),
    Bf16(ArrayD<bf16>),
    F32(ArrayD<f32>),
}

impl Copied {
    fn new(tensor: &Tensor) -> Result<Copied> {
        let (shape, flat) = (
            tensor.dims(),
            tensor.to_device(&Device::Cpu)?.flatten_all()?,
        );
        Ok(match tensor.dtype() {
            DType::F16 => Copied::F16(ArrayD::from_shape_vec(shape, flat.to_vec1()?)?),
            DType::BF16 => Copied::Bf16(ArrayD::from_shape_vec(shape, flat.to_vec1()?)?),
            _ => Copied::F32(ArrayD::from_shape_vec(shape, flat.to_vec1()?)?),
        })
    }

    fn view(&self) -> View<'_> {
        match self {
            Copied::F16(array) => array.into(),
            Copied::Bf16(array) => array.into(),
            Copied::F32(array) => array.into(),
        }
    }
}

/// The call that a result should equal, but for `q`, `k` and `v`.
#[derive(Clone, Default)]
pub struct Meaning<'a> {
    pub options: Options,
    pub alibi_slopes: Option<&'a [f32]>,
    pub offsets: Option<[&'a [i32]; 2]>,
}

impl Meaning<'_> {
    pub fn of(options: Options) -> Self {
        Meaning {
            options,
            ..Meaning::default()
        }
    }

    pub fn judge(&self, [q, k, v]: [&Tensor; 3], out: &Tensor) -> Result<()> {
        ensure!(
            out.dtype() == q.dtype() && out.device().same_device(q.device()),
            "{out:?} is not like {q:?}"
        );
        let [q, k, v, out] = [
            Copied::new(q)?,
            Copied::new(k)?,
            Copied::new(v)?,
            Copied::new(out)?,
        ];
        let mut inputs = Inputs::new(q.view(), k.view(), v.view());
        if let Some(slopes) = self.alibi_slopes {
            inputs = inputs.alibi_slopes(slopes);
        }
        if let Some([queries, keys]) = self.offsets {
            inputs = inputs.cu_seqlens_q(queries).cu_seqlens_k(keys);
        }
        let exact = reference::attention(&inputs, &self.options)?;
        let report = accuracy::check(&exact, out.view(), None, Rule::Standard)?;
        ensure!(report.passed(), "{:?}: {report}", self.options);
        Ok(())
    }
}

/// Fails unless the call failed with a message that has all these words.
pub fn expect_error<T>(outcome: candle_core::Result<T>, words: &[&str]) -> Result<()> {
    let Err(error) = outcome else {
        bail!("the call that should name {words:?} succeeded")
    };
    let message = error.to_string();
    ensure!(
        words.iter().all(|word| message.contains(word)),
        "{message:?} lacks one of {words:?}"
    );
    Ok(())
}
