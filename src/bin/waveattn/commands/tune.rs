//! `waveattn tune`

use std::path::{Path, PathBuf};

use waveattn::{DType, Device, DeviceId, Tuning};

use crate::case::{Case, Settings};
use crate::failure::{Failure, Result};
use crate::hardware::{DeviceChoice, is_emulated};
use crate::output;
use crate::results::figure;
use crate::stopwatch::Stopwatch;
use crate::trial::Trial;
use crate::workload::{self, Shape, WorkloadChoice};

/// The kernels take turns this many times, so that a drifting clock favours none.
const ROUNDS: usize = 3;
const SECONDS_PER_TURN: f64 = 0.05;

/// A kernel whose first time is this many times the best takes no turns.
const HOPELESS: f64 = 1.5;

/// A kernel displaces the default only if it takes at most this share of its time.
const CLEAR_WIN: f64 = 0.98;

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, hip:N or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    #[command(flatten)]
    workloads: WorkloadChoice,
    /// f16, bf16 or f32, or several [default: all that the device has]
    #[arg(long, value_delimiter = ',', value_parser = workload::dtype)]
    dtype: Vec<DType>,
    /// The file to update [default: $WAVEATTN_TUNING, or ~/.cache/waveattn/tuning.txt]
    #[arg(long, value_name = "FILE")]
    tuning: Option<PathBuf>,
    /// Print every kernel's time
    #[arg(short, long)]
    verbose: bool,
}

/// A kernel that gave the right result, with its time in each round.
struct Entrant {
    kernel: &'static str,
    times_us: Vec<f64>,
}

impl Entrant {
    fn median_us(&self) -> Option<f64> {
        let mut times = self.times_us.clone();
        times.sort_by(f64::total_cmp);
        times.get(times.len() / 2).copied()
    }
}

struct Tuner<'a> {
    device: &'a Device,
    stopwatch: Stopwatch,
    tuning: Tuning,
    verbose: bool,
    stored: usize,
    wrong: usize,
}

pub fn main(args: &Args) -> Result<()> {
    let path = (args.tuning.clone().or_else(Tuning::default_path))
        .ok_or_else(|| Failure::BadInput("there is no home folder: give --tuning FILE".into()))?;
    let device = args.device.open()?;
    let workloads = args.workloads.load(device.id())?;
    // If this fails, the next line says so.
    let _ = path.parent().map(std::fs::create_dir_all);
    output::expect_writable(&path)?;
    let dtypes = match device.id() {
        _ if !args.dtype.is_empty() => &args.dtype[..],
        DeviceId::Cpu => &[DType::Bf16, DType::F16, DType::F32],
        _ => &[DType::Bf16, DType::F16],
    };
    if is_emulated(&device) {
        say!("This device is emulated. Its times mean nothing, so every default stays.");
    }
    let (stopwatch, tuning) = (Stopwatch::new(&device)?, existing(&path));
    let mut tuner = Tuner {
        device: &device,
        stopwatch,
        tuning,
        verbose: args.verbose,
        stored: 0,
        wrong: 0,
    };
    for (number, workload) in workloads.iter().enumerate() {
        for &dtype in dtypes {
            output::progress(&format!(
                "{} of {}: {} in {dtype}",
                number + 1,
                workloads.len(),
                workload.name
            ));
            let outcome = match tuner.tune(workload.shape.fitted_to(&device), dtype) {
                Err(Failure::Unsupported(why) | Failure::BadInput(why)) => {
                    format!("skipped: {why}")
                }
                other => other?,
            };
            say!("{:<26} {dtype:<4} {outcome}", workload.name);
        }
    }
    if tuner.stored > 0 {
        output::write_file(&path, tuner.tuning.to_string().as_bytes())?;
        say!("wrote {} choices to {}", tuner.stored, path.display());
    }
    match (tuner.wrong, tuner.stored) {
        (0, 0) => Err(Failure::Unsupported(format!(
            "{} ran none of the workloads",
            device.id()
        ))),
        (0, _) => Ok(()),
        (wrong, _) => Err(Failure::WrongResult(format!(
            "{wrong} runs gave a wrong result and were left out; `waveattn check` saves a case that shows it"
        ))),
    }
}

/// What the file holds for other cards and workloads stays in it.
fn existing(path: &Path) -> Tuning {
    match Tuning::read(path) {
        Err(waveattn::Error::Tuning { reason, .. }) if path.exists() => {
            note!("warning: replacing {}, because {reason}", path.display());
            Tuning::new()
        }
        read => read.unwrap_or_default(),
    }
}

impl Tuner<'_> {
    /// Records the best kernel for one call, and says how it compares with the default.
    fn tune(&mut self, shape: Shape, dtype: DType) -> Result<String> {
        if let Some(shortage) = shape.shortage(self.device, dtype) {
            return Err(Failure::Unsupported(format!("it {shortage}")));
        }
        let case = shape.case(dtype);
        let (inputs, options) = (case.inputs(), case.settings.options());
        let kernels = self.device.kernels(&inputs, &options)?;
        let entrants = self.race(&case, &kernels)?;
        let Some(best) = winner(&entrants) else {
            return Ok("no kernel gave the right result".into());
        };
        self.tuning
            .record(self.device, &inputs, &options, best.kernel)?;
        self.stored += 1;
        let (first, count) = (&entrants[0], kernels.len());
        let mut words = match (best.median_us(), first.median_us()) {
            (Some(time), Some(other)) if best.kernel != first.kernel => format!(
                "{}, {} us, {:.2}x as fast as {}",
                best.kernel,
                figure(time),
                other / time,
                first.kernel
            ),
            (Some(time), _) => format!(
                "{}, {} us: none of {count} is clearly faster",
                best.kernel,
                figure(time)
            ),
            (None, _) => format!(
                "{}: {} of {count} kernels are right",
                best.kernel,
                entrants.len()
            ),
        };
        for entrant in entrants.iter().filter(|_| self.verbose) {
            let time = entrant.median_us().map_or("-".into(), figure);
            words += &format!("\n  {time:>9} us  {}", entrant.kernel);
        }
        Ok(words)
    }

    /// Checks each kernel, and times those that are right.
    fn race(&mut self, case: &Case, kernels: &[&'static str]) -> Result<Vec<Entrant>> {
        let mut trial = Trial::new(self.device, case)?;
        let mut field = Vec::new();
        for &kernel in kernels {
            let settings = Settings {
                kernel: Some(kernel.into()),
                ..case.settings.clone()
            };
            match trial.run(&settings, false) {
                Err(Failure::WrongResult(why)) => {
                    say!("WRONG RESULT: {why}");
                    self.wrong += 1;
                    continue;
                }
                other => other?,
            };
            let mut launcher = trial.staged.launcher(&settings.options())?;
            let estimate = self
                .stopwatch
                .estimate_us(&mut trial.staged, &mut launcher)?;
            field.push((
                Entrant {
                    kernel,
                    times_us: estimate.into_iter().collect(),
                },
                launcher,
            ));
        }
        let best = field
            .iter()
            .filter_map(|(entrant, _)| entrant.median_us())
            .fold(f64::INFINITY, f64::min);
        let has_hope = |entrant: &Entrant| {
            entrant
                .median_us()
                .is_some_and(|time| time <= HOPELESS * best)
        };
        let mut finalists: Vec<_> = field
            .iter_mut()
            .filter(|(entrant, _)| has_hope(entrant))
            .collect();
        if finalists.len() > 1 {
            finalists
                .iter_mut()
                .for_each(|(entrant, _)| entrant.times_us.clear());
            for _ in 0..ROUNDS {
                for (entrant, launcher) in &mut finalists {
                    let timing =
                        self.stopwatch
                            .measure(&mut trial.staged, launcher, SECONDS_PER_TURN)?;
                    entrant
                        .times_us
                        .extend(timing.map(|timing| timing.median_us));
                }
            }
        }
        Ok(field.into_iter().map(|(entrant, _)| entrant).collect())
    }
}

/// The fastest entrant, unless its lead over the first could be noise.
fn winner(entrants: &[Entrant]) -> Option<&Entrant> {
    let first = entrants.first()?;
    let time_to_beat = CLEAR_WIN * first.median_us().unwrap_or(0.0);
    let timed = entrants
        .iter()
        .filter_map(|entrant| Some((entrant.median_us()?, entrant)));
    let fastest = timed
        .filter(|(time, _)| *time < time_to_beat)
        .min_by(|a, b| a.0.total_cmp(&b.0));
    Some(fastest.map_or(first, |(_, entrant)| entrant))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(times_us: [&[f64]; 3]) -> &'static str {
        let entrants: Vec<_> = std::iter::zip(["default", "second", "third"], times_us)
            .map(|(kernel, times)| Entrant {
                kernel,
                times_us: times.to_vec(),
            })
            .collect();
        winner(&entrants).unwrap().kernel
    }

    #[test]
    fn the_fastest_kernel_wins() {
        assert_eq!(chosen([&[100.0], &[90.0], &[80.0]]), "third");
        assert_eq!(chosen([&[100.0], &[97.0], &[180.0]]), "second");
        assert_eq!(chosen([&[70.0], &[90.0], &[80.0]]), "default");
    }

    #[test]
    fn the_default_stays_when_the_lead_is_within_noise() {
        assert_eq!(chosen([&[100.0], &[99.0], &[98.5]]), "default");
    }

    #[test]
    fn one_lucky_or_unlucky_round_decides_nothing() {
        assert_eq!(
            chosen([&[100.0, 500.0, 100.0], &[10.0, 105.0, 105.0], &[110.0]]),
            "default"
        );
    }

    #[test]
    fn the_default_stays_without_times_and_nothing_wins_without_entrants() {
        assert_eq!(chosen([&[], &[], &[]]), "default");
        assert!(winner(&[]).is_none());
    }
}
