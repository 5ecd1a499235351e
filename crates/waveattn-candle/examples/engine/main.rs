//! A small serving engine: continuous batching, chunked prompts and a shared prefix, on a paged cache
//! of any type. It uses only waveattn's public API.

#[allow(dead_code, reason = "`generate` uses the rest")]
#[path = "../generate/attention.rs"]
mod attention;
#[path = "../generate/checkpoint.rs"]
mod checkpoint;
#[allow(dead_code, reason = "`generate` uses the rest")]
#[path = "../generate/llama.rs"]
mod llama;
#[path = "../common/matmul_attention.rs"]
mod matmul_attention;
mod runner;
mod scheduler;

use std::fs;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use checkpoint::{Chat, Checkpoint, DEFAULT_MODEL};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use llama::Llama;
use runner::{Bounds, Runner};
use scheduler::{Request, serve};
use waveattn_candle::waveattn::{DType, Device, DeviceId};

/// Answers many prompts at once with a small Llama, whose cache and attention are on the chosen device.
#[derive(Parser)]
struct Args {
    #[arg(default_values = [
        "What is the capital of France?",
        "Name three planets.",
        "I have a loaf of bread, two eggs, some milk and a little butter. What can I cook?",
        "Who wrote Hamlet?",
        "Translate 'good morning' into Spanish.",
    ])]
    prompts: Vec<String>,
    /// A folder, or a name on the Hugging Face hub
    #[arg(long, env = "WAVEATTN_MODEL", default_value = DEFAULT_MODEL)]
    model: String,
    /// cpu, hip:N or cuda:N. The rest of the model runs on the CPU
    #[arg(long, default_value = "cpu")]
    device: DeviceId,
    /// The type of the cache
    #[arg(long, value_parser = types(), default_value = "f16")]
    cache: DType,
    /// The type of its values, if that differs
    #[arg(long, value_parser = types())]
    v_cache: Option<DType>,
    /// The most tokens of an answer
    #[arg(long, default_value = "40")]
    tokens: NonZeroU16,
    /// The most requests at once
    #[arg(long, default_value = "4")]
    batch: NonZeroU16,
    /// The most tokens in a step
    #[arg(long, default_value = "16")]
    step_tokens: NonZeroU16,
    /// The most tokens of a prompt and its answer
    #[arg(long, default_value = "2048")]
    context: NonZeroU16,
    /// The pages of 16 tokens that all requests share
    #[arg(long, default_value = "128")]
    pages: NonZeroU16,
    /// Also answer each prompt alone and whole, and fail if its text differs
    #[arg(long)]
    check: bool,
    /// Instead, give the model's perplexity on this text, in whole windows of --context tokens
    #[arg(long, value_name = "FILE")]
    perplexity: Option<PathBuf>,
}

fn types() -> impl TypedValueParser<Value = DType> {
    use DType::*;
    let all = [F32, F16, Bf16, F8E4M3, Q8_0, Q4_0];
    PossibleValuesParser::new(["f32", "f16", "bf16", "fp8", "q8_0", "q4_0"]).try_map(move |name| {
        all.into_iter()
            .find(|dtype| dtype.to_string() == name)
            .context(name)
    })
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (device, checkpoint) = (Device::open(args.device)?, Checkpoint(&args.model));
    let weights = checkpoint.weights(candle_core::DType::F32, &candle_core::Device::Cpu)?;
    let (model, chat) = (
        Llama::load(checkpoint.config()?, &weights)?,
        checkpoint.chat()?,
    );
    let size = |flag: NonZeroU16| usize::from(flag.get());
    let bounds = Bounds {
        sequences: size(args.batch) + 1,
        length: size(args.context),
        step_tokens: size(args.step_tokens),
        pages: size(args.pages),
        page_size: 16,
    };
    let most = model.config.max_position_embeddings;
    ensure!(
        bounds.length <= most,
        "--context is {}, but the model takes {most}",
        args.context
    );
    let types = [args.cache, args.v_cache.unwrap_or(args.cache)];
    let mut runner = Runner::new(&model, &device, types, bounds)?;
    eprintln!(
        "{} on {}, {} graphs; {} keys and {} values take {} bytes a token",
        runner.plan.kernel(),
        args.device,
        runner.graphs.len(),
        types[0],
        types[1],
        runner.cache.bytes() / (bounds.pages * bounds.page_size)
    );
    if let Some(file) = &args.perplexity {
        return perplexity(&mut runner, &chat, file);
    }

    let most = size(args.tokens);
    let requests = (args.prompts.iter()).map(|text| {
        Ok(Request {
            prompt: chat.prompt(text)?,
            most,
        })
    });
    let requests = requests.collect::<Result<Vec<_>>>()?;
    let mut answers = vec![Vec::new(); requests.len()];
    let totals = serve(
        &mut runner,
        &requests,
        Some(chat.end),
        |number, token, _| answers[number].push(token),
    )?;
    let text = |tokens: &[u32]| chat.tokenizer.decode(tokens, true).map_err(Error::msg);
    for (prompt, answer) in args.prompts.iter().zip(&answers) {
        println!("> {prompt}\n{}\n", text(answer)?);
    }
    eprintln!(
        "{} tokens in {} steps, after a shared prefix of {}; at most {} sequences and {} pages at once",
        totals.tokens - totals.prefix_tokens,
        totals.steps,
        totals.prefix_tokens,
        totals.most_sequences,
        totals.most_pages
    );

    if args.check {
        let step_tokens = requests
            .iter()
            .map(|request| request.prompt.len())
            .fold(1, usize::max);
        let mut runner = Runner::new(
            &model,
            &device,
            types,
            Bounds {
                sequences: 2,
                step_tokens,
                ..bounds
            },
        )?;
        for (request, answer) in requests.chunks(1).zip(&answers) {
            let mut alone = Vec::new();
            serve(&mut runner, request, Some(chat.end), |_, token, _| {
                alone.push(token)
            })?;
            ensure!(
                alone == *answer,
                "{:?} is {:?} when unbatched",
                text(answer)?,
                text(&alone)?
            );
        }
        println!("every answer is the same unbatched");
    }
    Ok(())
}

/// Every key is read back from the cache, those of a token's own step too.
fn perplexity(runner: &mut Runner, chat: &Chat, file: &Path) -> Result<()> {
    let text =
        fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let encoding = chat.tokenizer.encode(text, false).map_err(Error::msg)?;
    let (bounds, mut losses) = (runner.bounds, Vec::new());
    for window in encoding.get_ids().chunks_exact(bounds.length) {
        let (given, next) = (&window[..window.len() - 1], &window[1..]);
        for (chunk, next) in given
            .chunks(bounds.step_tokens)
            .zip(next.chunks(bounds.step_tokens))
        {
            let mut counts = vec![0; bounds.sequences];
            counts[0] = chunk.len();
            let logits = runner.step(chunk, &counts, &Vec::from_iter(0..chunk.len() as u32))?;
            losses.extend(logits.iter().zip(next).map(|(logits, &token)| {
                let odds = |&logit: &f32| f64::from(logit - logits[token as usize]).exp();
                logits.iter().map(odds).sum::<f64>().ln()
            }));
        }
        runner.cache.truncate(&runner.stream, 0, 0)?;
    }
    ensure!(
        !losses.is_empty(),
        "the text has {} tokens, which fill no window of {}",
        encoding.len(),
        bounds.length
    );
    let mean = losses.iter().sum::<f64>() / losses.len() as f64;
    println!("perplexity {:.3} over {} tokens", mean.exp(), losses.len());
    Ok(())
}
