//! Attention on sequences of different lengths, packed end to end.

#![expect(clippy::too_many_arguments, reason = "as in candle-flash-attn")]

use candle_core::{DType, Result, Tensor, bail};

use crate::call::{Call, Extra};
use crate::convert::expect_dtype;

/// Attention on packed sequences. `q`, `k` and `v` are `[all the tokens, heads, head size]`.
///
/// The [crate's page](crate) has the arguments and errors of all the functions.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use waveattn_candle::flash_attn_varlen;
/// // Two sequences of two tokens, each of which averages its own values.
/// let seqlens = Tensor::new(&[0_u32, 2, 4], &Device::Cpu)?;
/// let zeros = Tensor::zeros((4, 1, 1), DType::F32, &Device::Cpu)?;
/// let v = Tensor::new(&[0_f32, 2., 4., 6.], &Device::Cpu)?.reshape((4, 1, 1))?;
/// let out = flash_attn_varlen(&zeros, &zeros, &v, &seqlens, &seqlens, 2, 2, 1.0, false)?;
/// assert_eq!(out.flatten_all()?.to_vec1::<f32>()?, [1., 1., 5., 5.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let call = Call::new(softmax_scale, None, causal.then_some(0), 0.0);
    packed(call, seqlens_q, seqlens_k).run(q, k, v)
}

/// [`flash_attn_varlen`] within a window around each query.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let call = Call::new(softmax_scale, window_size_left, window_size_right, 0.0);
    packed(call, seqlens_q, seqlens_k).run(q, k, v)
}

/// [`flash_attn_varlen`] with ALiBi.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let call = Call::new(softmax_scale, None, causal.then_some(0), 0.0);
    packed(call, seqlens_q, seqlens_k)
        .with(Extra::AlibiSlopes, alibi_slopes)
        .run(q, k, v)
}

/// [`flash_attn_varlen`] with ALiBi and a window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let call = Call::new(softmax_scale, window_size_left, window_size_right, 0.0);
    packed(call, seqlens_q, seqlens_k)
        .with(Extra::AlibiSlopes, alibi_slopes)
        .run(q, k, v)
}

/// [`flash_attn_varlen`] with a window, a cap on the scores and, if given, ALiBi.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let call = Call::new(softmax_scale, window_size_left, window_size_right, softcap);
    packed(call, seqlens_q, seqlens_k)
        .with(Extra::AlibiSlopes, alibi_slopes)
        .run(q, k, v)
}

/// [`flash_attn_varlen_windowed`] on a paged cache.
///
/// `k` and `v` are `[pages, page_block_size, heads, head size]`, and pages may have any size. Row `b`
/// of `block_table`, in `u32` or `i32`, lists the pages of sequence `b`. `seqlens_k` still holds the
/// running sums of the lengths. `mm_prefix_ranges` is not supported, and must be `None`.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// // One new query for each of two sequences, which have 20 and 5 keys.
/// let q = Tensor::ones((2, 8, 64), DType::F32, &Device::Cpu)?;
/// let pages = Tensor::ones((3, 16, 2, 64), DType::F32, &Device::Cpu)?;
/// let seqlens_q = Tensor::new(&[0_u32, 1, 2], &Device::Cpu)?;
/// let seqlens_k = Tensor::new(&[0_u32, 20, 25], &Device::Cpu)?;
/// let table = Tensor::new(&[[2_u32, 0], [1, 0]], &Device::Cpu)?;
/// let out = waveattn_candle::flash_attn_varlen_paged_windowed(
///     &q, &pages, &pages, &seqlens_q, &seqlens_k, &table, None, 1, 20, 0.125, None, Some(0), 16,
///     None,
/// )?;
/// assert_eq!(out.dims(), q.dims());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    _max_seqlen_q: usize,
    _max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if mm_prefix_ranges.is_some() {
        bail!("mm_prefix_ranges is given, but waveattn has no bidirectional ranges");
    }
    if let &[_, page_size, _, _] = k.dims()
        && page_size != page_block_size
    {
        bail!(
            "page_block_size is {page_block_size}, but k has shape {:?}",
            k.dims()
        );
    }
    if seqlens_k.dims() != seqlens_q.dims() {
        let (own, needed) = (seqlens_k.dims(), seqlens_q.dims());
        bail!("seqlens_k has shape {own:?}, but seqlens_q has {needed:?}");
    }
    let softcap = softcap.unwrap_or(0.0);
    Call::new(softmax_scale, window_size_left, window_size_right, softcap)
        .with(Extra::QueryOffsets, seqlens_q)
        .with(Extra::KeyLengths, &key_lengths(seqlens_k)?)
        .with(Extra::BlockTable, block_table)
        .run(q, k, v)
}

fn packed(call: Call, seqlens_q: &Tensor, seqlens_k: &Tensor) -> Call {
    call.with(Extra::QueryOffsets, seqlens_q)
        .with(Extra::KeyOffsets, seqlens_k)
}

/// The steps between the running sums, computed on their own device.
fn key_lengths(seqlens_k: &Tensor) -> Result<Tensor> {
    expect_dtype("seqlens_k", seqlens_k.dtype(), &[DType::U32])?;
    let count = match *seqlens_k.dims() {
        [1] => return seqlens_k.narrow(0, 0, 0),
        [sums] if sums > 1 => sums - 1,
        ref shape => bail!("seqlens_k has shape {shape:?}, but must be [batch + 1]"),
    };
    // On the CPU, candle's subtraction would panic at a negative step.
    if seqlens_k.device().is_cpu() {
        let sums = seqlens_k.to_vec1::<u32>()?;
        if let Some(i) = (1..=count).find(|&i| sums[i] < sums[i - 1]) {
            let (own, previous) = (sums[i], sums[i - 1]);
            bail!("seqlens_k[{i}] is {own}, but must not be less than the one before, {previous}");
        }
    }
    seqlens_k.narrow(0, 1, count)? - seqlens_k.narrow(0, 0, count)?
}
