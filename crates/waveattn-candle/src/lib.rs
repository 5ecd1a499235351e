//! [waveattn]'s attention on [candle](candle_core) tensors.
//!
//! The functions have the names and arguments of `candle-flash-attn`'s. They read tensors where
//! they lie, with any strides: on the CPU in `f32`, `f16` or `bf16`, and with the `cuda` feature on
//! a Hopper GPU in `f16` or `bf16`, on candle's own stream.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use waveattn_candle::flash_attn; // in place of candle_flash_attn::flash_attn
//!
//! let q = Tensor::ones((1, 100, 8, 64), DType::BF16, &Device::Cpu)?;
//! let kv = Tensor::ones((1, 100, 2, 64), DType::BF16, &Device::Cpu)?;
//! assert_eq!(flash_attn(&q, &kv, &kv, 0.125, true)?.dims(), [1, 100, 8, 64]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! candle has no Radeon device. For one, enable `hip` and use [`CachedAttention`].
//!
//! # Arguments that the functions share
//!
//! | Argument | Is |
//! |---|---|
//! | `q`, `k`, `v` | With heads and head size as their last two axes. `k`'s heads divide `q`'s. The result has `q`'s shape, but is as wide as `v` |
//! | Their types | One float type, or an `f32` `q` beside 16 bits. `k` and `v` may each be [quantised](waveattn::quantised) instead: `F8E4M3` with a scale of 1, or `u8` with 34 (`q8_0`) or 18 (`q4_0`) bytes for each 32 values |
//! | `softmax_scale` | The factor of each dot product, usually `1 / sqrt(head size)` |
//! | `causal` | Hides the keys after a query's position. A sequence's last query stands on its last key |
//! | `window_size_left`, `window_size_right` | How many keys a query sees before and after its position, or `None` for all. `Some(0)` on the right is causal |
//! | `alibi_slopes` | `[query heads]` or `[batch, query heads]`, in `f32` or `q`'s type. A score loses its head's slope for each key of distance |
//! | `softcap` | Turns a scaled score `s` into `softcap * tanh(s / softcap)`. Zero is no cap |
//! | `seqlens_q`, `seqlens_k` | `u32`, `[sequences + 1]`: the running sums of the lengths, from 0 to the number of rows |
//! | `max_seqlen_q`, `max_seqlen_k` | Not used, since the kernels read the lengths |
//!
//! A query that sees no key gives zeros.
//!
//! # Errors
//!
//! An argument that does not fit, or a call that the tensors' device cannot run, gives an error that
//! names the argument and its values. So does `backward` through a function's result. Lengths and
//! page numbers in GPU memory are clamped instead, since checking them would stall the stream.

mod cached;
mod call;
mod convert;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod dense;
mod varlen;

pub use cached::CachedAttention;
pub use call::last_kernel;
pub use dense::{
    flash_attn, flash_attn_alibi, flash_attn_alibi_windowed, flash_attn_alibi_windowed_softcap,
    flash_attn_windowed,
};
pub use varlen::{
    flash_attn_varlen, flash_attn_varlen_alibi, flash_attn_varlen_alibi_windowed,
    flash_attn_varlen_alibi_windowed_softcap, flash_attn_varlen_paged_windowed,
    flash_attn_varlen_windowed,
};
pub use waveattn;
