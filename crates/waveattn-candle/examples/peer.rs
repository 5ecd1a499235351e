//! Times candle's own CPU attention by the method of `waveattn bench`, and writes JSON for its
//! `--compare`. The fastest variant that gives the right result counts.

#[path = "common/matmul_attention.rs"]
mod matmul_attention;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::attention::{AttnMask, flash_attn};
use clap::Parser;
use matmul_attention::{causal_mask, matmul_attention};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use waveattn_candle::waveattn::{self, half::bf16};

const RESULTS_VERSION: u32 = 1;
/// A variant whose first run is this many times slower than the best gets no more runs.
const HOPELESS: f64 = 3.0;
/// The matrix products hold every score in `f32`, several times over.
const MOST_SCORES: usize = 1 << 28;

/// Times candle's own CPU attention, and writes JSON for `waveattn bench --compare`.
#[derive(Parser)]
struct Args {
    /// A plain CSV, with the columns of the bundled one
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../../data/workloads-cpu.csv"))]
    #[arg(hide_default_value = true)]
    workloads: PathBuf,
    /// Take only these workloads or groups
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    #[arg(long, default_value = "bf16", value_parser = ["f32", "bf16"])]
    dtype: String,
    /// Write the results to this file
    #[arg(long)]
    json: Option<PathBuf>,
    /// How long each variant is timed
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
}

/// A row of the table. It is written as a result's "shape", with some fields added.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Workload {
    #[serde(skip_serializing)]
    name: String,
    #[serde(skip_serializing, default)]
    group: String,
    batch: usize,
    heads_q: usize,
    heads_kv: usize,
    len_q: usize,
    len_k: usize,
    head_dim: usize,
    #[serde(skip_serializing)]
    causal: u8,
    #[serde(skip_serializing, default)]
    window_left: Option<i64>,
}

impl Workload {
    fn is_causal(&self) -> bool {
        self.causal != 0
    }

    fn window(&self) -> Option<i64> {
        self.window_left.filter(|&keys| keys >= 0)
    }

    fn shape(&self) -> Value {
        let mut shape = json!(self);
        shape["head_dim_v"] = json!(self.head_dim);
        shape["causal"] = json!(self.is_causal());
        shape["window_left"] = json!(self.window());
        shape["page_size"] = Value::Null;
        shape["packed"] = json!(false);
        shape
    }

    fn visible(&self, query: usize) -> Range<usize> {
        match self.is_causal() {
            true => 0..self.len_k + query + 1 - self.len_q,
            false => 0..self.len_k,
        }
    }

    fn flops(&self) -> f64 {
        let pairs: usize = (0..self.len_q).map(|i| self.visible(i).len()).sum();
        4.0 * (self.batch * self.heads_q * self.head_dim) as f64 * pairs as f64
    }

    fn elements(&self) -> usize {
        2 * self.batch * (self.heads_q * self.len_q + self.heads_kv * self.len_k) * self.head_dim
    }
}

/// One way to make a call. Its result is `[batch, heads, length, head size]`.
type Run<'a> = Box<dyn Fn() -> Result<Tensor> + 'a>;

/// A workload's tensors, heads first.
struct Call<'a> {
    workload: &'a Workload,
    qkv: [Tensor; 3],
}

impl<'a> Call<'a> {
    fn new(workload: &'a Workload, dtype: DType) -> Result<Self> {
        let Workload {
            batch,
            heads_q,
            heads_kv,
            len_q,
            len_k,
            head_dim,
            ..
        } = *workload;
        ensure!(
            workload.window().is_none(),
            "candle's CPU attention has no window"
        );
        ensure!(
            !workload.is_causal() || len_q <= len_k,
            "some queries see no key"
        );
        let random = |heads, length| {
            Tensor::randn(0_f32, 1.0, (batch, heads, length, head_dim), &Device::Cpu)?
                .to_dtype(dtype)
        };
        let qkv = [
            random(heads_q, len_q)?,
            random(heads_kv, len_k)?,
            random(heads_kv, len_k)?,
        ];
        Ok(Call { workload, qkv })
    }

    /// The mask is made before the timing.
    fn matmul(&self) -> Result<Run<'_>> {
        let Workload {
            batch,
            heads_q,
            len_q,
            len_k,
            ..
        } = *self.workload;
        ensure!(
            batch * heads_q * len_q * len_k <= MOST_SCORES,
            "too many scores"
        );
        let mask = match self.workload.is_causal() {
            true => causal_mask(len_q, len_k, &Device::Cpu)?,
            false => None,
        };
        let [q, k, v] = &self.qkv;
        Ok(Box::new(move || {
            Ok(matmul_attention(q, k, v, mask.as_ref())?)
        }))
    }

    /// The copy into the layout that this kernel reads is made before the timing.
    fn flash(&self) -> Result<Run<'_>> {
        let [q, k, v] = self
            .qkv
            .each_ref()
            .map(|tensor| tensor.transpose(1, 2)?.contiguous());
        let (q, k, v) = (q?, k?, v?);
        let mask = match self.workload.is_causal() {
            true => AttnMask::causal_with_offset(self.workload.len_k - self.workload.len_q),
            false => AttnMask::None,
        };
        let scale = (self.workload.head_dim as f32).sqrt().recip();
        let attend = match q.dtype() {
            DType::BF16 => flash_attn::<bf16>,
            _ => flash_attn::<f32>,
        };
        Ok(Box::new(move || {
            Ok(attend(&q, &k, &v, scale, mask.clone(), None, None)?)
        }))
    }

    /// Compares a few rows with `f64`, loosely: it is for a wrong mask, not for rounding.
    fn check(&self, out: &Tensor) -> Result<()> {
        let Workload {
            batch,
            len_q,
            head_dim,
            ..
        } = *self.workload;
        let last_head = |tensor: &Tensor, rows: Range<usize>| {
            tensor
                .i((batch - 1, tensor.dim(1)? - 1, rows))?
                .to_dtype(DType::F64)
        };
        let norm = |tensor: Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>();
        let [q, k, v] = &self.qkv;
        for i in [0, len_q / 2, len_q - 1] {
            let keys = self.workload.visible(i);
            let scores = last_head(q, i..i + 1)?.matmul(&last_head(k, keys.clone())?.t()?)?;
            let weights = candle_nn::ops::softmax(&(scores / (head_dim as f64).sqrt())?, 1)?;
            let exact = weights.matmul(&last_head(v, keys)?)?;
            let error = norm((last_head(out, i..i + 1)? - &exact)?)?;
            ensure!(
                error <= 0.03 * norm(exact)? + 1e-4,
                "wrong result for query {i}"
            );
        }
        Ok(())
    }

    /// The times of the runs in microseconds, shortest first.
    fn time(&self, run: &Run, seconds: f64, best_us: f64) -> Result<Vec<f64>> {
        let timed = || -> Result<(f64, Tensor)> {
            let start = Instant::now();
            let out = run()?;
            Ok((1e6 * start.elapsed().as_secs_f64(), out))
        };
        let times = |count| {
            (0..count)
                .map(|_| Ok(timed()?.0))
                .collect::<Result<Vec<f64>>>()
        };
        let (first_us, out) = timed()?;
        self.check(&out)?;
        // A short first run may be mostly the start of a thread pool.
        if first_us > HOPELESS * best_us && first_us > 1e6 * seconds {
            return Ok(vec![first_us]);
        }
        let estimate_us = times(2)?.into_iter().fold(f64::INFINITY, f64::min);
        let count = ((1e6 * seconds / estimate_us) as usize).clamp(5, 200);
        times(count / 4)?;
        let mut runs = times(count)?;
        runs.sort_by(f64::total_cmp);
        Ok(runs)
    }
}

fn median(sorted: &[f64]) -> f64 {
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// The measured fields of a result, or why no variant ran.
fn measure(workload: &Workload, dtype: DType, seconds: f64) -> Result<Value> {
    let call = Call::new(workload, dtype)?;
    let (mut medians, mut refused) = (BTreeMap::new(), BTreeMap::new());
    let mut best: Option<(&str, Vec<f64>)> = None;
    for (name, run) in [("matmul", call.matmul()), ("flash", call.flash())] {
        let best_us = best
            .as_ref()
            .map_or(f64::INFINITY, |(_, runs)| median(runs));
        match run.and_then(|run| call.time(&run, seconds, best_us)) {
            Ok(runs) => {
                medians.insert(name, median(&runs));
                if median(&runs) < best_us {
                    best = Some((name, runs));
                }
            }
            Err(error) => drop(refused.insert(name, error.to_string())),
        }
    }
    let (kernel, runs) = best.with_context(|| format!("no variant ran: {refused:?}"))?;
    let median_us = median(&runs);
    Ok(json!({
        "status": "timed",
        "kernel": kernel,
        "median_us": median_us,
        "spread": (runs[3 * runs.len() / 4] - runs[runs.len() / 4]) / median_us,
        "runs": runs.len(),
        "tflops": workload.flops() / median_us / 1e6,
        "gbps": (workload.elements() * dtype.size_in_bytes()) as f64 / median_us / 1e3,
        "variants_us": medians,
        "refused": refused,
    }))
}

fn read_workloads(args: &Args) -> Result<Vec<Workload>> {
    let rows =
        csv::Reader::from_path(&args.workloads).and_then(|mut table| table.deserialize().collect());
    let mut workloads: Vec<Workload> =
        rows.with_context(|| format!("cannot use {}", args.workloads.display()))?;
    for w in &workloads {
        let sizes = [w.batch, w.heads_q, w.heads_kv, w.len_q, w.len_k, w.head_dim];
        let product = sizes.into_iter().try_fold(4, usize::checked_mul);
        ensure!(
            product.is_some_and(|product| product > 0) && w.heads_q.is_multiple_of(w.heads_kv),
            "{} has the impossible sizes {sizes:?}",
            w.name
        );
    }
    let is_called = |w: &Workload, label: &String| [&w.name, &w.group].contains(&label);
    for label in &args.only {
        ensure!(
            workloads.iter().any(|w| is_called(w, label)),
            "no workload or group is named {label}"
        );
    }
    workloads.retain(|w| args.only.is_empty() || args.only.iter().any(|label| is_called(w, label)));
    Ok(workloads)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (workloads, dtype) = (read_workloads(&args)?, args.dtype.parse()?);
    let card = waveattn::Device::cpu().info().name.clone();
    let threads = format!("{} threads", candle_core::utils::get_num_threads());
    println!("candle, cpu, {card}, {threads}, {}", args.dtype);
    let mut records = Vec::new();
    for workload in &workloads {
        let mut record = measure(workload, dtype, args.seconds)
            .unwrap_or_else(|why| json!({ "status": "unsupported", "note": why.to_string() }));
        match record["median_us"].as_f64() {
            Some(time) => println!(
                "{:<28} {time:11.1} us  {}",
                workload.name,
                record["kernel"].as_str().unwrap_or_default()
            ),
            None => println!("{:<28} unsupported: {}", workload.name, record["note"]),
        }
        for (key, value) in [
            ("version", json!(RESULTS_VERSION)),
            ("name", json!(workload.name)),
            ("group", json!(workload.group)),
            ("shape", workload.shape()),
            ("dtype", json!(args.dtype)),
            ("program", json!("candle")),
            ("device", json!("cpu")),
            ("card", json!(card)),
            ("driver", json!(threads)),
        ] {
            record[key] = value;
        }
        records.push(record);
        // After each workload, so that an interrupted run keeps what it has.
        if let Some(path) = &args.json {
            std::fs::write(path, serde_json::to_string_pretty(&records)? + "\n")
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    Ok(())
}
