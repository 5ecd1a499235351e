//! Quantised keys and values, in the functions and in `CachedAttention`.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use fastrand::Rng;
use waveattn::accuracy::{self, Rule};
use waveattn::ndarray::ArrayD;
use waveattn::{DType, Inputs, KvCacheConfig, Options, quantised, reference};
use waveattn_candle::{CachedAttention, flash_attn};

use crate::Test;
use crate::support::{Place, expect_error, random};

pub const FUNCTION_TESTS: &[Test] = &[("the_functions_read_quantised_tensors", functions)];
pub const CACHE_TESTS: &[Test] = &[("a_cache_quantises_its_tokens", cached)];

const TYPES: [DType; 3] = [DType::F8E4M3, DType::Q8_0, DType::Q4_0];

fn tokens() -> Result<[Tensor; 3]> {
    let rng = &mut Rng::with_seed(5);
    let mut tensor = |heads| {
        random(
            rng,
            &[1, 20, heads, 64],
            candle_core::DType::F32,
            &Device::Cpu,
        )
    };
    Ok([tensor(4)?, tensor(2)?, tensor(2)?])
}

fn array(tensor: &Tensor) -> Result<ArrayD<f32>> {
    Ok(ArrayD::from_shape_vec(
        tensor.dims(),
        tensor.flatten_all()?.to_vec1()?,
    )?)
}

fn encode(dtype: DType, tensor: &Tensor) -> Result<ArrayD<u8>> {
    let mut bytes = ArrayD::zeros(&[1, 20, 2, dtype.stored_width(64).unwrap()][..]);
    quantised::encode(
        dtype,
        array(tensor)?.as_slice().unwrap(),
        bytes.as_slice_mut().unwrap(),
    )?;
    Ok(bytes)
}

fn judge(place: &Place, dtype: DType, [q, k, v]: &[Tensor; 3], out: &Tensor) -> Result<()> {
    let (q, k, v) = (array(q)?, encode(dtype, k)?, encode(dtype, v)?);
    let typed = |bytes| waveattn::Tensor::from(bytes).with_dtype(dtype);
    let inputs = Inputs::new(&q, typed(&k)?, typed(&v)?);
    let exact = reference::attention(&inputs, &Options::new().causal(true))?;
    let report = accuracy::check(&exact, &array(out)?, None, Rule::Standard)?;
    ensure!(report.passed(), "{dtype}: {report}");
    place.expect_own_kernel()
}

fn functions(place: &Place) -> Result<()> {
    let all @ [q, k, v] = &tokens()?;
    let q = &q.to_device(&place.tensors)?;
    for dtype in TYPES {
        let stored = |tensor| -> Result<Tensor> {
            let bytes = encode(dtype, tensor)?;
            let own = match dtype {
                DType::F8E4M3 => candle_core::DType::F8E4M3,
                _ => candle_core::DType::U8,
            };
            Ok(Tensor::from_raw_buffer(
                bytes.as_slice().unwrap(),
                own,
                bytes.shape(),
                &place.tensors,
            )?)
        };
        judge(
            place,
            dtype,
            all,
            &flash_attn(q, &stored(k)?, &stored(v)?, 0.125, true)?,
        )?;
    }
    let bytes = Tensor::zeros((1, 20, 2, 64), candle_core::DType::U8, &place.tensors)?;
    expect_error(
        flash_attn(q, &bytes, &bytes, 0.125, true),
        &["k is u8 and 64 wide"],
    )
}

fn cached(place: &Place) -> Result<()> {
    let all @ [q, k, v] = &tokens()?;
    for dtype in TYPES {
        let config = KvCacheConfig::new(dtype, [1, 32, 2, 64]);
        let mut attention = CachedAttention::new(&place.attention, 1, &config)?;
        judge(
            place,
            dtype,
            all,
            &attention.forward(0, q, k, v, &Options::new().causal(true))?,
        )?;
    }
    Ok(())
}
