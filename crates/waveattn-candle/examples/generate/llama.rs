//! A Llama whose attention is passed in, and greedy decoding with it.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use candle_core::{DType, Module, Tensor};
use candle_nn::rotary_emb::rope_thd;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};

use crate::attention::Attention;

/// The fields of a model's `config.json`.
#[derive(Clone, Default, serde::Deserialize)]
pub struct Config {
    pub model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
    pub rope_scaling: Option<serde_json::Value>,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

impl Config {
    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }
}

pub struct Llama {
    pub config: Config,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

impl Llama {
    pub fn load(config: Config, weights: &VarBuilder) -> Result<Llama> {
        ensure!(
            config.model_type == "llama"
                && config.rope_scaling.is_none()
                && !(config.attention_bias || config.mlp_bias),
            "the model is a {}, but must be a llama with no rope scaling and no biases",
            config.model_type
        );
        ensure!(
            config.num_attention_heads.min(config.kv_heads()) > 0,
            "the model has no heads"
        );
        let (model, width) = (weights.pp("model"), config.hidden_size);
        let embedding = embedding(config.vocab_size, width, model.pp("embed_tokens"))?;
        let layers =
            (0..config.num_hidden_layers).map(|i| Layer::load(&config, &model.pp("layers").pp(i)));
        Ok(Llama {
            layers: layers.collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, model.pp("norm"))?,
            head: match config.tie_word_embeddings {
                true => Linear::new(embedding.embeddings().clone(), None),
                false => linear_no_bias(width, config.vocab_size, weights.pp("lm_head"))?,
            },
            embedding,
            config,
        })
    }

    /// The logits of the token after `tokens`, of which the first is at `position`.
    pub fn forward(
        &self,
        tokens: &[u32],
        position: usize,
        attention: &mut Attention,
    ) -> Result<Vec<f32>> {
        let (end, most) = (position + tokens.len(), self.config.max_position_embeddings);
        ensure!(!tokens.is_empty(), "the prompt has no tokens");
        ensure!(
            end <= most,
            "the text has {end} tokens, but the model takes {most}"
        );
        let [cos, sin] = &self.rotation(position..end)?;
        let mut logits = self.logits(tokens, &[tokens.len() as u32 - 1], |layer, q, k, v| {
            attention.forward(layer, &rope_thd(q, cos, sin)?, &rope_thd(k, cos, sin)?, v)
        })?;
        Ok(logits.remove(0))
    }

    /// The logits after each of the `wanted` rows of `tokens`. `attend` gets a layer's number, and its
    /// q, k and v as `[1, tokens, heads, head size]`, which it has yet to turn.
    pub fn logits(
        &self,
        tokens: &[u32],
        wanted: &[u32],
        mut attend: impl FnMut(usize, &Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Vec<f32>>> {
        let device = self.embedding.embeddings().device();
        let mut x = (self.embedding).forward(&Tensor::new(tokens, device)?.unsqueeze(0)?)?;
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.forward(&x, self.config.head_size(), |q, k, v| {
                attend(index, q, k, v)
            })?;
        }
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let rows = x
            .squeeze(0)?
            .index_select(&Tensor::new(wanted, device)?, 0)?;
        let logits = rows.apply(&self.norm)?.apply(&self.head)?;
        Ok(logits.to_dtype(DType::F32)?.to_vec2()?)
    }

    /// Shows `emit` each likeliest next token and its logits, until it breaks.
    pub fn generate(
        &self,
        prompt: &[u32],
        attention: &mut Attention,
        mut emit: impl FnMut(u32, Vec<f32>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut logits = self.forward(prompt, 0, attention)?;
        for position in prompt.len().. {
            ensure!(
                logits.iter().all(|logit| logit.is_finite()),
                "the model overflowed its type"
            );
            let token = likeliest(&logits);
            if emit(token, logits)?.is_break() {
                break;
            }
            logits = self.forward(&[token], position, attention)?;
        }
        Ok(())
    }

    /// The cosines and sines of the rotary embedding.
    pub fn rotation(&self, positions: std::ops::Range<usize>) -> Result<[Tensor; 2]> {
        let (pairs, like) = (self.config.head_size() / 2, self.embedding.embeddings());
        let frequency = |pair| self.config.rope_theta.powf(-(pair as f64) / pairs as f64);
        let shape = (positions.len(), pairs);
        let angles =
            positions.flat_map(|at| (0..pairs).map(move |pair| at as f64 * frequency(pair)));
        let table = |wave: fn(f64) -> f64| {
            let values: Vec<f32> = angles.clone().map(|angle| wave(angle) as f32).collect();
            Tensor::from_vec(values, shape, like.device())?.to_dtype(like.dtype())
        };
        Ok([table(f64::cos)?, table(f64::sin)?])
    }
}

pub fn likeliest(logits: &[f32]) -> u32 {
    let best = logits.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
    best.map_or(0, |(token, _)| token as u32)
}

struct Layer {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn load(config: &Config, weights: &VarBuilder) -> Result<Layer> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let [q_width, kv_width] =
            [config.num_attention_heads, config.kv_heads()].map(|heads| heads * config.head_size());
        let linear = |name, inputs, outputs| linear_no_bias(inputs, outputs, weights.pp(name));
        let norm = |name| rms_norm(width, config.rms_norm_eps, weights.pp(name));
        Ok(Layer {
            attention_norm: norm("input_layernorm")?,
            q: linear("self_attn.q_proj", width, q_width)?,
            k: linear("self_attn.k_proj", width, kv_width)?,
            v: linear("self_attn.v_proj", width, kv_width)?,
            out: linear("self_attn.o_proj", q_width, width)?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", width, inner)?,
            up: linear("mlp.up_proj", width, inner)?,
            down: linear("mlp.down_proj", inner, width)?,
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        head_size: usize,
        attend: impl FnOnce(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let tokens = x.dim(1)?;
        let normed = x.apply(&self.attention_norm)?;
        let heads = |projection: &Linear| {
            normed
                .apply(projection)?
                .reshape((1, tokens, (), head_size))
        };
        let (q, k, v) = (heads(&self.q)?, heads(&self.k)?, heads(&self.v)?);
        let attended = attend(&q, &k, &v)?.reshape((1, tokens, ()))?;
        let x = (x + attended.apply(&self.out)?)?;

        let normed = x.apply(&self.mlp_norm)?;
        let inner = (normed.apply(&self.gate)?.silu()? * normed.apply(&self.up)?)?;
        Ok((x + inner.apply(&self.down)?)?)
    }
}
