//! `waveattn bench`

use std::path::PathBuf;

use waveattn::{DType, Device, DeviceId, Schedule};

use crate::case::Settings;
use crate::failure::{Failure, Result};
use crate::hardware::{DeviceChoice, TuningChoice, is_emulated, peak_tflops};
use crate::output;
use crate::results::table::{self, Columns};
use crate::results::{self, Record, Series, Status, plot, report};
use crate::stopwatch::Stopwatch;
use crate::trial::Trial;
use crate::workload::{self, Shape, Workload, WorkloadChoice};

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, hip:N or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    #[command(flatten)]
    workloads: WorkloadChoice,
    /// f16, bf16 or f32
    #[arg(long, default_value = "bf16", value_parser = workload::dtype)]
    dtype: DType,
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the results as an SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Write a Markdown file to paste into a bug report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Set this JSON, from an earlier run or from scripts/peer.py, beside the results; repeatable
    #[arg(long, value_name = "FILE")]
    compare: Vec<PathBuf>,
    /// Take the results from this JSON and time nothing
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["device", "workloads", "dtype", "seconds", "peak", "kernel", "schedule", "splits"])]
    from: Option<PathBuf>,
    /// How long to time each workload [default: 0.2 on a GPU, 1 on the CPU]
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = positive)]
    seconds: Option<f64>,
    /// The device's peak in TFLOP/s [default: a GPU's dense 16-bit matrix rate at its top clock]
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = positive)]
    peak: Option<f64>,
    /// Force the kernel of this name
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// Force a Radeon prefill kernel: minimal, ping-pong or ring
    #[arg(long, value_name = "NAME")]
    schedule: Option<Schedule>,
    /// Divide the keys into N parts
    #[arg(long, value_name = "N", allow_hyphen_values = true, value_parser = clap::value_parser!(u32).range(1..))]
    splits: Option<u32>,
    #[command(flatten)]
    tuning: TuningChoice,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    (text
        .parse()
        .ok()
        .filter(|x: &f64| x.is_finite() && *x > 0.0))
    .ok_or("must be a positive number")
}

pub fn main(args: &Args) -> Result<()> {
    let others = args
        .compare
        .iter()
        .map(|path| Series::read(path))
        .collect::<Result<Vec<_>>>()?;
    for path in [&args.json, &args.plot, &args.report].into_iter().flatten() {
        output::expect_writable(path)?;
    }
    let own = match &args.from {
        Some(path) => {
            let records = args
                .workloads
                .select(Series::read(path)?.records, |r| [&r.name, &r.group])?;
            let columns = start_table(&records, &others);
            (records.iter())
                .for_each(|record| say!("{}", columns.line(&table::cells(record, &others))));
            records
        }
        None => measure_all(args, &others)?,
    };
    let own = Series {
        label: String::new(),
        records: own,
    };
    table::summary(&own, &others)
        .iter()
        .for_each(|line| say!("{line}"));
    let write = |path: &Option<PathBuf>, text: &dyn Fn() -> String| match path {
        Some(path) => {
            output::write_file(path, text().as_bytes()).map(|()| say!("wrote {}", path.display()))
        }
        None => Ok(()),
    };
    write(&args.json, &|| own.to_json())?;
    write(&args.plot, &|| plot::svg(&own, &others))?;
    write(&args.report, &|| report::markdown(&own, &others))?;
    verdict(&own.records)
}

fn start_table(records: &[Record], others: &[Series]) -> Columns {
    let headings = table::headings(others);
    let columns = Columns::new(records.iter().map(|record| &record.name), &headings);
    match records[0].card.starts_with("rdna-emu") {
        true => say!("This device is emulated. Its times mean nothing, so none are reported."),
        false => say!("{}", table::legend(&records[0])),
    }
    say!("{}", columns.line(&headings));
    columns
}

fn measure_all(args: &Args, others: &[Series]) -> Result<Vec<Record>> {
    let device = args.tuning.apply(args.device.open()?);
    let workloads = args.workloads.load(device.id())?;
    let mut records: Vec<_> = workloads
        .iter()
        .map(|workload| blank_record(args, &device, workload))
        .collect();
    let columns = start_table(&records, others);
    let mut stopwatch = Stopwatch::new(&device)?;
    for (number, (record, workload)) in records.iter_mut().zip(&workloads).enumerate() {
        output::progress(&format!(
            "{} of {}: {}",
            number + 1,
            workloads.len(),
            workload.name
        ));
        if let Err(failure) = measure(args, &device, workload.shape, &mut stopwatch, record) {
            record.note = Some(failure.to_string());
            record.status = match failure {
                Failure::WrongResult(_) => Status::Wrong,
                Failure::Device(_) => Status::Failed,
                Failure::Unsupported(_) | Failure::BadInput(_) => Status::Unsupported,
            };
        }
        say!("{}", columns.line(&table::cells(record, others)));
    }
    Ok(records)
}

fn blank_record(args: &Args, device: &Device, workload: &Workload) -> Record {
    let info = device.info().clone();
    Record {
        version: results::VERSION,
        name: workload.name.clone(),
        group: workload.group.clone(),
        shape: Some(workload.shape),
        dtype: args.dtype.to_string(),
        program: concat!("waveattn ", env!("CARGO_PKG_VERSION")).into(),
        peak_tflops: args
            .peak
            .or(peak_tflops(&info))
            .filter(|_| !is_emulated(device)),
        device: info.id.to_string(),
        card: info.name,
        target: info.target,
        driver: info.driver,
        compiler: info.compiler,
        kernel_build: info.kernel_build,
        ..Record::default()
    }
}

/// Checks the workload, and then times it.
fn measure(
    args: &Args,
    device: &Device,
    full: Shape,
    stopwatch: &mut Stopwatch,
    record: &mut Record,
) -> Result<()> {
    let shape = full.fitted_to(device);
    if let Some(shortage) = shape.shortage(device, args.dtype) {
        (record.status, record.note) = (Status::TooLarge, Some(format!("it {shortage}")));
        return Ok(());
    }
    let case = shape.case(args.dtype);
    let settings = Settings {
        kernel: args.kernel.clone(),
        schedule: args.schedule,
        splits: args.splits,
        ..case.settings.clone()
    };
    let mut trial = Trial::new(device, &case)?;
    record.kernel = Some(trial.run(&settings, false)?.kernel.into());
    let mut launcher = trial.staged.launcher(&settings.options())?;
    let seconds = args.seconds.unwrap_or(if device.id() == DeviceId::Cpu {
        1.0
    } else {
        0.2
    });
    let Some(timing) = stopwatch.measure(&mut trial.staged, &mut launcher, seconds)? else {
        record.status = Status::Emulated;
        record.note =
            (shape != full).then(|| format!("shrunk to {} x {} tokens", shape.len_q, shape.len_k));
        return Ok(());
    };
    record.median_us = Some(timing.median_us);
    (record.spread, record.runs) = (Some(timing.spread), Some(timing.runs));
    record.tflops = Some(shape.flops() / timing.median_us / 1e6);
    record.gbps = Some(shape.bytes(args.dtype) / timing.median_us / 1e3);
    Ok(())
}

fn verdict(records: &[Record]) -> Result<()> {
    let names = |status| {
        let names: Vec<_> = records
            .iter()
            .filter(|r| r.status == status)
            .map(|r| r.name.as_str())
            .collect();
        (!names.is_empty()).then(|| names.join(", "))
    };
    match (names(Status::Wrong), names(Status::Failed)) {
        (Some(names), _) => Err(Failure::WrongResult(format!(
            "the result was wrong for {names}; `waveattn check` saves a case that shows it"
        ))),
        (_, Some(names)) => Err(Failure::Device(format!("the device failed on {names}"))),
        _ => Ok(()),
    }
}
