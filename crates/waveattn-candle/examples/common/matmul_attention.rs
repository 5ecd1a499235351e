//! Attention from candle's own operations, as the baseline.

use candle_core::{DType, Device, Result, Tensor};

/// Scores, softmax and sum in `f32`, as candle-transformers' Llama computes them, on `[batch, heads,
/// length, head size]` tensors. Unlike there, grouped heads do not copy the keys and values.
pub fn matmul_attention(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
) -> Result<Tensor> {
    let ((batch, heads, queries, size), (_, kv_heads, keys, _)) = (q.dims4()?, k.dims4()?);
    let rows = (batch, kv_heads, heads / kv_heads * queries, size);
    let scaled = (q.to_dtype(DType::F32)?.reshape(rows)? / (size as f64).sqrt())?;
    let mut scores = scaled.matmul(&k.to_dtype(DType::F32)?.t()?)?;
    if let Some(mask) = mask {
        let by_head = scores.reshape((batch, heads, queries, keys))?;
        scores = by_head.broadcast_add(mask)?.reshape(scores.shape())?;
    }
    let out = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&v.to_dtype(DType::F32)?)?;
    out.reshape((batch, heads, queries, v.dim(3)?))?
        .to_dtype(q.dtype())
}

/// The scores' addend when the last query stands on the last key. One query needs none.
pub fn causal_mask(queries: usize, keys: usize, device: &Device) -> Result<Option<Tensor>> {
    let addend = |i, j| {
        if j + queries <= i + keys {
            0.0
        } else {
            f32::NEG_INFINITY
        }
    };
    let addends = (0..queries).flat_map(|i| (0..keys).map(move |j| addend(i, j)));
    (queries > 1)
        .then(|| Tensor::from_vec(addends.collect(), (queries, keys), device))
        .transpose()
}
