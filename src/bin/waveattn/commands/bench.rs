//! `waveattn bench`

use std::path::PathBuf;

use waveattn::{DType, Schedule};

use crate::bench::results::table::{self, Columns};
use crate::bench::results::{Record, Series, Status, plot, report};
use crate::bench::workload::{self, Workload, WorkloadChoice};
use crate::files::{Guard, Kind, Output};
use crate::system::failure::{Failure, Result};
use crate::system::hardware::TuningChoice;
use crate::system::{interrupt, output, positive};
use crate::worker::measure::Order;
use crate::worker::{Forced, Request, Setback, Worker, WorkerChoice};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    worker: WorkerChoice,
    #[command(flatten)]
    workloads: WorkloadChoice,
    /// f16, bf16 or f32
    #[arg(long, default_value = "bf16", value_parser = workload::dtype)]
    dtype: DType,
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the results as an SVG or a PNG, by the name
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
    #[arg(conflicts_with_all = ["device", "timeout", "workloads", "dtype", "k_type", "v_type", "seconds", "peak", "kernel", "schedule", "splits"])]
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

pub fn main(args: &Args) -> Result<()> {
    let mut guard = Guard::default()
        .reading("the workload table", args.workloads.path())
        .reading("the results in", args.from.iter().chain(&args.compare))
        .reading("the tuning file", args.tuning.path());
    let json = guard.claim_if_given("--json", &args.json, Kind::Json)?;
    let plot = guard.claim_if_given("--plot", &args.plot, Kind::Plot)?;
    let page = guard.claim_if_given("--report", &args.report, Kind::Page)?;
    let others =
        (args.compare.iter().map(|path| Series::read(path))).collect::<Result<Vec<_>>>()?;
    let (records, ending) = match &args.from {
        Some(path) => {
            let records = args
                .workloads
                .select(Series::read(path)?.records, |r| [&r.name, &r.group])?;
            let columns = start_table(&records, &others);
            (records.iter())
                .for_each(|record| say!("{}", columns.line(&table::cells(record, &others))));
            (records, Ok(()))
        }
        None => measure_all(args, &others)?,
    };
    if records.is_empty() {
        return ending;
    }
    let own = Series {
        label: String::new(),
        records,
    };
    table::summary(&own, &others)
        .iter()
        .for_each(|line| say!("{line}"));
    let write = |output: Option<Output>, bytes: &dyn Fn() -> Result<Vec<u8>>| {
        output.map_or(Ok(()), |output| output.finish(&bytes()?))
    };
    let format = args
        .plot
        .as_deref()
        .and_then(|path| plot::Format::of(path).ok());
    // One file's failure does not keep the others from being written.
    write(json, &|| Ok(own.to_json().into()))
        .and(write(plot, &|| {
            plot::draw(format.unwrap_or_default(), &own, &others)
        }))
        .and(write(page, &|| Ok(report::page(&own, &others).into())))
        .and(ending)
        .and(verdict(&own.records))
}

pub fn start_table(records: &[Record], others: &[Series]) -> Columns {
    let headings = table::headings(others);
    let columns = Columns::new(records.iter().map(|record| &record.name), &headings);
    match records[0].is_emulated() {
        true => say!("{}", table::EMULATED),
        false => say!("{}", table::legend(&records[0])),
    }
    say!("{}", columns.line(&headings));
    columns
}

/// The finished rows, and what cut them short.
fn measure_all(args: &Args, others: &[Series]) -> Result<(Vec<Record>, Result<()>)> {
    let timeouts = [60.0, 3600.0].map(|least| least + 3.0 * args.seconds.unwrap_or(0.0));
    let mut worker = Worker::open(&args.worker, args.tuning.path(), timeouts)?;
    worker.card.record.peak_tflops = (args.peak.or(worker.card.record.peak_tflops))
        .filter(|_| !worker.card.record.is_emulated());
    let workloads = args.workloads.load(worker.device())?;
    let blanks: Vec<_> = (workloads.iter().map(|w| blank(&worker, w, args.dtype))).collect();
    let forced = Forced {
        kernel: args.kernel.clone(),
        schedule: args.schedule.map(|schedule| schedule.to_string()),
        splits: args.splits,
    };
    interrupt::defer();
    let (columns, mut records) = (start_table(&blanks, others), Vec::new());
    for blank in &blanks {
        output::progress(records.len(), blanks.len(), &blank.name);
        let Some(record) = row(&mut worker, blank, &forced, args.seconds) else {
            break;
        };
        say!("{}", columns.line(&table::cells(&record, others)));
        records.push(record);
    }
    Ok((records, worker.expect_unbroken()))
}

pub fn blank(worker: &Worker, workload: &Workload, dtype: DType) -> Record {
    Record {
        name: workload.name.clone(),
        group: workload.group.clone(),
        shape: Some(workload.shape),
        dtype: dtype.to_string(),
        status: Status::NotRun,
        ..worker.card.record.clone()
    }
}

/// Has the worker fill in a blank record. Gives none if it has stopped.
pub fn row(
    worker: &mut Worker,
    blank: &Record,
    forced: &Forced,
    seconds: Option<f64>,
) -> Option<Record> {
    if worker.has_stopped() {
        return None;
    }
    let order = Order {
        record: blank.clone(),
        forced: forced.clone(),
        seconds,
        barred: worker.barred(),
    };
    match worker.ask_one(&Request::Measure(order.into())) {
        Ok(record) => Some(record),
        Err(Setback::Stopped) => None,
        Err(Setback::Failed(kernel, failure)) => Some(Record {
            kernel,
            note: Some(failure.to_string()),
            status: match failure {
                Failure::Unsupported(_) | Failure::BadInput(_) => Status::Unsupported,
                _ => Status::Failed,
            },
            ..blank.clone()
        }),
    }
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
