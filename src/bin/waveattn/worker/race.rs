//! The worker's side of tuning: checks and times every kernel that can run one workload.

use serde::{Deserialize, Serialize};
use waveattn::{Device, Tuning};

use super::protocol::{launching, reply};
use crate::bench::results::figure;
use crate::bench::workload::{self, Shape};
use crate::case::{Case, Settings};
use crate::harness::stopwatch::Stopwatch;
use crate::harness::trial::Trial;
use crate::system::failure::{Failure, Result};

/// The kernels take turns this many times, so that a drifting clock favours none.
const ROUNDS: usize = 3;
const SECONDS_PER_TURN: f64 = 0.05;

/// A kernel whose first time is this many times the best takes no turns.
const HOPELESS: f64 = 1.5;

/// A kernel displaces the default only if it takes at most this share of its time.
const CLEAR_WIN: f64 = 0.98;

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub shape: Shape,
    pub dtype: String,
    /// Kernels that take no part.
    pub excluded: Vec<String>,
    pub verbose: bool,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    /// A kernel, and what was wrong with its result.
    Wrong(String, Failure),
    Won(Victory),
}

#[derive(Serialize, Deserialize)]
pub struct Victory {
    pub kernel: String,
    /// How it compares with the default.
    pub words: String,
    /// The text of a tuning file with this one choice.
    pub tuning: String,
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

pub fn answer(device: &Device, order: &Order) -> Result<()> {
    let dtype = workload::dtype(&order.dtype).expect("a type wrote it");
    let (shape, mut stopwatch) = (order.shape.fitted_to(device), Stopwatch::new(device)?);
    if let Some(shortage) = shape.shortage(device, dtype) {
        return Err(Failure::Unsupported(format!("it {shortage}")));
    }
    let case = shape.case(dtype)?;
    let (inputs, options) = (case.inputs(), case.settings.options());
    let mut kernels = device.kernels(&inputs, &options)?;
    kernels.retain(|kernel| order.excluded.iter().all(|name| name != kernel));
    let entrants = race(device, &mut stopwatch, &case, &kernels)?;
    let Some(best) = winner(&entrants) else {
        return Ok(());
    };
    let mut tuning = Tuning::new();
    tuning.record(device, &inputs, &options, best.kernel)?;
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
    for entrant in entrants.iter().filter(|_| order.verbose) {
        let time = entrant.median_us().map_or("-".into(), figure);
        words += &format!("\n  {time:>9} us  {}", entrant.kernel);
    }
    reply(News::Won(Victory {
        kernel: best.kernel.into(),
        words,
        tuning: tuning.to_string(),
    }));
    Ok(())
}

/// Checks each kernel, and times those that are right.
fn race(
    device: &Device,
    stopwatch: &mut Stopwatch,
    case: &Case,
    kernels: &[&'static str],
) -> Result<Vec<Entrant>> {
    let mut trial = Trial::new(device, case)?;
    let mut field = Vec::new();
    for &kernel in kernels {
        let settings = Settings {
            kernel: Some(kernel.into()),
            ..case.settings.clone()
        };
        launching(kernel);
        match trial.run(&settings, false) {
            Err(failure @ Failure::WrongResult(_)) => {
                reply(News::Wrong(kernel.into(), failure));
                continue;
            }
            other => other?,
        };
        let mut launcher = trial.staged.launcher(&settings.options())?;
        let estimate = stopwatch.estimate_us(&mut trial.staged, &mut launcher)?;
        let times_us = estimate.into_iter().collect();
        field.push((Entrant { kernel, times_us }, launcher));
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
                launching(entrant.kernel);
                let timing = stopwatch.measure(&mut trial.staged, launcher, SECONDS_PER_TURN)?;
                entrant
                    .times_us
                    .extend(timing.map(|timing| timing.median_us));
            }
        }
    }
    Ok(field.into_iter().map(|(entrant, _)| entrant).collect())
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
