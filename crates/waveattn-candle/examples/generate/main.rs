//! Answers a prompt with a small Llama, whose attention runs on the chosen device.

mod attention;
mod checkpoint;
mod llama;
#[path = "../common/matmul_attention.rs"]
mod matmul_attention;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use attention::{Attention, model_dtype};
use candle_core::{DType, Device};
use checkpoint::{Checkpoint, DEFAULT_MODEL};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use llama::{Config, Llama};
use waveattn_candle::last_kernel;
use waveattn_candle::waveattn::{self, DeviceId};

/// Answers a prompt with a small Llama, whose attention runs on the chosen device.
#[derive(Parser)]
struct Args {
    #[arg(default_value = "What is the capital of France?")]
    prompt: String,
    /// A folder, or a name on the Hugging Face hub
    #[arg(long, env = "WAVEATTN_MODEL", default_value = DEFAULT_MODEL)]
    model: String,
    /// cpu, hip:N or cuda:N. With hip:N, the rest of the model runs on the CPU
    #[arg(long, default_value = "cpu")]
    device: DeviceId,
    /// The type of attention, and on CUDA of the whole model [default: f32 on the CPU, else bf16]
    #[arg(long, value_parser = dtypes())]
    dtype: Option<DType>,
    /// Use candle's own attention, for comparison
    #[arg(long)]
    candle: bool,
    /// The most tokens to generate
    #[arg(long, default_value = "100")]
    tokens: NonZeroUsize,
    /// For timing: repeat the prompt to this many tokens, print no text, and never stop early
    #[arg(long, value_name = "PROMPT_TOKENS")]
    bench: Option<NonZeroUsize>,
}

fn dtypes() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["f32", "f16", "bf16"]).try_map(|name| name.parse::<DType>())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let radeon = match args.device {
        DeviceId::Hip(_) => {
            ensure!(
                !args.candle,
                "candle's own attention cannot run on a Radeon"
            );
            Some(waveattn::Device::open(args.device)?)
        }
        _ => None,
    };
    let device = match args.device {
        DeviceId::Cuda(ordinal) => Device::new_cuda(ordinal as usize)?,
        _ => Device::Cpu,
    };
    let on_cpu = args.device == DeviceId::Cpu;
    let dtype = args
        .dtype
        .unwrap_or(if on_cpu { DType::F32 } else { DType::BF16 });

    let checkpoint = Checkpoint(&args.model);
    let (config, chat): (Config, _) = (checkpoint.config()?, checkpoint.chat()?);
    let mut prompt = chat.prompt(&args.prompt)?;
    let length = args.bench.map_or(prompt.len(), NonZeroUsize::get);
    let (capacity, most) = (
        length.saturating_add(args.tokens.get()),
        config.max_position_embeddings,
    );
    ensure!(
        capacity <= most,
        "the prompt's {length} tokens and --tokens {} exceed the model's {most}",
        args.tokens
    );
    prompt = prompt.into_iter().cycle().take(length).collect();

    let model = Llama::load(
        config,
        &checkpoint.weights(model_dtype(&device, dtype), &device)?,
    )?;
    let mut attention = match &radeon {
        Some(radeon) => Attention::cached(&model.config, dtype, capacity, radeon)?,
        None if args.candle => Attention::candle(&model.config, dtype, capacity),
        None => Attention::flash(&model.config, dtype, capacity),
    };

    let mut text = chat.tokenizer.decode_stream(true);
    let (start, mut steps) = (Instant::now(), Vec::new());
    model.generate(&prompt, &mut attention, |token, _| {
        steps.push(Step {
            seconds: start.elapsed().as_secs_f64(),
            kernel: last_kernel().unwrap_or("candle"),
        });
        if args.bench.is_none() {
            if token == chat.end {
                return Ok(ControlFlow::Break(()));
            }
            let piece = text.step(token).map_err(Error::msg)?;
            write!(stdout(), "{}", piece.unwrap_or_default())?;
            stdout().flush()?;
        }
        Ok(match steps.len() < args.tokens.get() {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        })
    })?;
    writeln!(stdout())?;

    let emulated = radeon.is_some_and(|radeon| radeon.info().name.starts_with("rdna-emu"));
    let report = |phase, tokens: usize, seconds: f64, kernel| {
        let speed = match emulated {
            true => "emulated, so not timed".into(),
            false => format!("{:.1} tokens/s", tokens as f64 / seconds),
        };
        let (dtype, device) = (dtype.as_str(), args.device);
        eprintln!("{phase}: {tokens} tokens, {dtype} attention by {kernel} on {device}, {speed}");
    };
    // The prompt's pass gives the first token.
    let first = &steps[0];
    report("prompt", prompt.len(), first.seconds, first.kernel);
    if let [_, .., last] = &steps[..] {
        report(
            "decode",
            steps.len() - 1,
            last.seconds - first.seconds,
            last.kernel,
        );
    }
    Ok(())
}

/// When a token was ready, and the attention that made it.
struct Step {
    seconds: f64,
    kernel: &'static str,
}
