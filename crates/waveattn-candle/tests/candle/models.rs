//! Whole models: greedy decoding with waveattn against the same with candle's own attention.

use std::collections::HashMap;
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use fastrand::Rng;
use waveattn::DeviceId;

use crate::Test;
use crate::attention::{Attention, model_dtype};
use crate::llama::{Config, Llama, likeliest};
use crate::support::{Place, random};

pub const TESTS: &[Test] = &[("a_random_llama_decodes_as_with_candle", random_llama)];

/// Each token that greedy decoding chose, with its logits.
pub type Steps = Vec<(u32, Vec<f32>)>;

fn decode(
    place: &Place,
    model: &Llama,
    dtype: DType,
    prompt: &[u32],
    count: usize,
) -> Result<Steps> {
    let capacity = prompt.len() + count;
    let mut attention = match place.attention.id() {
        DeviceId::Hip(_) => Attention::cached(&model.config, dtype, capacity, &place.attention)?,
        _ => Attention::flash(&model.config, dtype, capacity),
    };
    let mut steps = Steps::new();
    model.generate(prompt, &mut attention, |token, logits| {
        place.expect_own_kernel()?;
        steps.push((token, logits));
        Ok(if steps.len() < count {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        })
    })?;
    Ok(steps)
}

/// Runs the same text with candle's attention. Every token must be candle's choice or a near-tie
/// with it, and all the logits must be close.
pub fn compare(model: &Llama, dtype: DType, prompt: &[u32], steps: &Steps) -> Result<()> {
    // As a share of the logits' standard deviation. Rounding errors grow through the layers, so
    // this is 8 of the accuracy rule's `eps`.
    let tolerance = 8.0
        * match dtype {
            DType::BF16 => 2_f32.powi(-7),
            DType::F16 => 2_f32.powi(-10),
            _ => 2_f32.powi(-15),
        };
    let mut attention = Attention::candle(&model.config, dtype, prompt.len() + steps.len());
    let (mut position, mut input, mut ties, mut worst) = (0, prompt, 0, 0_f32);
    for (step, (token, ours)) in steps.iter().enumerate() {
        let theirs = model.forward(input, position, &mut attention)?;
        let mean = theirs.iter().sum::<f32>() / theirs.len() as f32;
        let deviation = root_mean_square(theirs.iter().map(|logit| logit - mean));
        let error = root_mean_square(ours.iter().zip(&theirs).map(|(a, b)| a - b)) / deviation;
        ensure!(
            error <= tolerance,
            "step {step}: the logits differ by {error}, over {tolerance}"
        );
        let best = likeliest(&theirs);
        let gap = (theirs[best as usize] - theirs[*token as usize]) / deviation;
        ensure!(
            gap <= tolerance,
            "step {step}: token {token} is {gap} behind candle's {best}"
        );
        (ties, worst) = (ties + usize::from(best != *token), worst.max(error));
        (position, input) = (position + input.len(), std::slice::from_ref(token));
    }
    let (name, count) = (dtype.as_str(), steps.len());
    eprintln!(
        "{name}: {count} tokens, {ties} near-ties, logits at {:.0}% of their bound",
        100.0 * worst / tolerance
    );
    Ok(())
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    (values.map(|value| value * value).sum::<f32>() / count).sqrt()
}

pub fn seeded_llama(device: &Device, dtype: DType) -> Result<Llama> {
    let (vocabulary, width, heads, kv_heads, head_size) = (200, 96, 4, 2, 64);
    let config = Config {
        model_type: "llama".into(),
        vocab_size: vocabulary,
        hidden_size: width,
        intermediate_size: width,
        num_hidden_layers: 2,
        num_attention_heads: heads,
        num_key_value_heads: Some(kv_heads),
        head_dim: Some(head_size),
        max_position_embeddings: 1024,
        rms_norm_eps: 1e-5,
        rope_theta: 1e4,
        ..Config::default()
    };
    let (rng, mut weights) = (&mut Rng::with_seed(7), HashMap::new());
    let mut add = |name: &str, shape: &[usize], scale: f64, centre: f64| -> Result<()> {
        let values = random(rng, shape, DType::F32, &Device::Cpu)?;
        weights.insert(format!("{name}.weight"), values.affine(scale, centre)?);
        Ok(())
    };
    let unit = (width as f64).sqrt().recip();
    add("model.embed_tokens", &[vocabulary, width], 1.0, 0.0)?;
    add("model.norm", &[width], 0.1, 1.0)?;
    add("lm_head", &[vocabulary, width], unit, 0.0)?;
    for layer in 0..config.num_hidden_layers {
        let name = |part| format!("model.layers.{layer}.{part}");
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            add(&name(norm), &[width], 0.1, 1.0)?;
        }
        // Larger queries make the softmax peaked, so that attention decides the logits.
        add(
            &name("self_attn.q_proj"),
            &[heads * head_size, width],
            2.0 * unit,
            0.0,
        )?;
        add(
            &name("self_attn.o_proj"),
            &[width, heads * head_size],
            unit,
            0.0,
        )?;
        for projection in ["self_attn.k_proj", "self_attn.v_proj"] {
            add(&name(projection), &[kv_heads * head_size, width], unit, 0.0)?;
        }
        for projection in ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"] {
            add(&name(projection), &[width, width], unit, 0.0)?;
        }
    }
    let dtype = model_dtype(device, dtype);
    Llama::load(config, &VarBuilder::from_tensors(weights, dtype, device))
}

fn random_llama(place: &Place) -> Result<()> {
    let rng = &mut Rng::with_seed(8);
    let prompt: Vec<u32> = std::iter::repeat_with(|| rng.u32(..200))
        .take(150)
        .collect();
    for &dtype in place.dtypes() {
        let model = seeded_llama(&place.tensors, dtype)?;
        let steps = decode(place, &model, dtype, &prompt, 24)?;
        compare(&model, dtype, &prompt, &steps).context(dtype.as_str())?;

        // Earlier tokens reach the logits through attention alone.
        let mut other = prompt.clone();
        other[..20].reverse();
        ensure!(
            compare(&model, dtype, &other, &steps).is_err(),
            "another prompt passed too"
        );
    }
    Ok(())
}

#[cfg(feature = "generate")]
pub const PRETRAINED_TESTS: &[Test] = &[("smollm2_decodes_as_with_candle", smollm2)];

#[cfg(feature = "generate")]
fn smollm2(place: &Place) -> Result<()> {
    use crate::checkpoint::{Checkpoint, DEFAULT_MODEL};

    let name = std::env::var("WAVEATTN_MODEL").unwrap_or(DEFAULT_MODEL.into());
    let checkpoint = Checkpoint(&name);
    let chat = checkpoint.chat()?;
    let prompt = chat.prompt("What is the capital of France?")?;
    for &dtype in place.dtypes() {
        let weights = checkpoint.weights(model_dtype(&place.tensors, dtype), &place.tensors)?;
        let model = Llama::load(checkpoint.config()?, &weights)?;
        let steps = decode(place, &model, dtype, &prompt, 12)?;
        compare(&model, dtype, &prompt, &steps).context(dtype.as_str())?;

        let tokens = steps
            .iter()
            .map(|step| step.0)
            .take_while(|&token| token != chat.end);
        let text = chat
            .tokenizer
            .decode(&tokens.collect::<Vec<_>>(), true)
            .map_err(anyhow::Error::msg)?;
        ensure!(text.contains("Paris"), "the answer is {text:?}");
    }
    Ok(())
}
