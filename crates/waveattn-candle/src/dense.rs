//! Attention on batches whose sequences have equal lengths.

use candle_core::{Result, Tensor};

use crate::call::{Call, Extra};

/// Attention on `[batch, length, heads, head size]` tensors.
///
/// The [crate's page](crate) has the arguments and errors of all the functions.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// // One step of decoding on a heads-first cache. The views copy nothing.
/// let cache = Tensor::ones((1, 2, 4096, 64), DType::F16, &Device::Cpu)?;
/// let kv = cache.narrow(2, 0, 100)?.transpose(1, 2)?;
/// let q = Tensor::ones((1, 1, 8, 64), DType::F16, &Device::Cpu)?;
/// let out = waveattn_candle::flash_attn(&q, &kv, &kv, 0.125, true)?;
/// assert_eq!(out.dims(), [1, 1, 8, 64]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] within a window around each query.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use waveattn_candle::flash_attn_windowed;
/// let zeros = Tensor::zeros((1, 4, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[0_f32, 2., 4., 6.], &Device::Cpu)?.reshape((1, 4, 1, 1))?;
/// // Each query averages its own value and the one before it.
/// let out = flash_attn_windowed(&zeros, &zeros, &v, 1.0, Some(1), Some(0))?;
/// assert_eq!(out.flatten_all()?.to_vec1::<f32>()?, [0., 1., 3., 5.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Call::new(softmax_scale, window_size_left, window_size_right, 0.0).run(q, k, v)
}

/// [`flash_attn`] with ALiBi.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn`] with ALiBi and a window.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    Call::new(softmax_scale, window_size_left, window_size_right, 0.0)
        .with(Extra::AlibiSlopes, alibi_slopes)
        .run(q, k, v)
}

/// [`flash_attn`] with a window, a cap on the scores and, if given, ALiBi.
#[expect(clippy::too_many_arguments, reason = "as in candle-flash-attn")]
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    Call::new(softmax_scale, window_size_left, window_size_right, softcap)
        .with(Extra::AlibiSlopes, alibi_slopes)
        .run(q, k, v)
}
