//! The three ways in which the model can attend.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_nn::kv_cache::KvCache;
use waveattn_candle::waveattn::{self, KvCacheConfig, Options};
use waveattn_candle::{CachedAttention, flash_attn};

use crate::llama::Config;
use crate::matmul_attention::{causal_mask, matmul_attention};

/// Causal attention for one sequence, with the keys and values of every layer.
pub struct Attention {
    dtype: DType,
    method: Method,
}

enum Method {
    Candle {
        caches: Vec<KvCache>,
        mask: Option<Tensor>,
    },
    Flash {
        caches: Vec<KvCache>,
    },
    Cached(CachedAttention),
}

impl Attention {
    /// candle's own operations, on the model's device.
    pub fn candle(config: &Config, dtype: DType, capacity: usize) -> Attention {
        let caches = candle_caches(config, capacity);
        let method = Method::Candle { caches, mask: None };
        Attention { dtype, method }
    }

    /// waveattn, on the model's device.
    pub fn flash(config: &Config, dtype: DType, capacity: usize) -> Attention {
        let caches = candle_caches(config, capacity);
        let method = Method::Flash { caches };
        Attention { dtype, method }
    }

    /// waveattn on `device`, for a model on the host.
    pub fn cached(
        config: &Config,
        dtype: DType,
        capacity: usize,
        device: &waveattn::Device,
    ) -> Result<Attention> {
        let stored = match dtype {
            DType::F16 => waveattn::DType::F16,
            DType::BF16 => waveattn::DType::Bf16,
            DType::F32 => waveattn::DType::F32,
            _ => bail!("attention has no {}", dtype.as_str()),
        };
        let cache =
            KvCacheConfig::new(stored, [1, capacity, config.kv_heads(), config.head_size()]);
        let method = Method::Cached(CachedAttention::new(
            device,
            config.num_hidden_layers,
            &cache,
        )?);
        Ok(Attention { dtype, method })
    }

    /// Takes the new tokens as `[1, tokens, heads, head size]`, and returns `q`'s shape and type.
    pub fn forward(&mut self, layer: usize, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let model_dtype = q.dtype();
        let (q, k, v) = (
            q.to_dtype(self.dtype)?,
            k.to_dtype(self.dtype)?,
            v.to_dtype(self.dtype)?,
        );
        let out = match &mut self.method {
            Method::Candle { caches, mask } => {
                let (k, v) = append(&mut caches[layer], &k, &v)?;
                if layer == 0 {
                    *mask = causal_mask(q.dim(1)?, k.dim(2)?, q.device())?;
                }
                matmul_attention(&q.transpose(1, 2)?, &k, &v, mask.as_ref())?.transpose(1, 2)?
            }
            Method::Flash { caches } => {
                let (k, v) = append(&mut caches[layer], &k, &v)?;
                let scale = (q.dim(3)? as f32).sqrt().recip();
                flash_attn(&q, &k.transpose(1, 2)?, &v.transpose(1, 2)?, scale, true)?
            }
            Method::Cached(cached) => {
                cached.forward(layer, &q, &k, &v, &Options::new().causal(true))?
            }
        };
        Ok(out.to_dtype(model_dtype)?)
    }
}

/// candle's CPU products have no `bf16`, so there only attention takes the chosen type.
pub fn model_dtype(device: &Device, attention: DType) -> DType {
    if device.is_cpu() {
        DType::F32
    } else {
        attention
    }
}

fn candle_caches(config: &Config, capacity: usize) -> Vec<KvCache> {
    vec![KvCache::new(2, capacity); config.num_hidden_layers]
}

/// Returns all the keys and values so far, heads first.
fn append(cache: &mut KvCache, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
    let heads_first = |tensor: &Tensor| tensor.transpose(1, 2)?.contiguous();
    Ok(cache.append(&heads_first(k)?, &heads_first(v)?)?)
}
