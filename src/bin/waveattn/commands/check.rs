//! `waveattn check`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use clap::ValueEnum;
use waveattn::Device;

use crate::case::{Case, Settings, file};
use crate::failure::{Failure, Result};
use crate::hardware::DeviceChoice;
use crate::output;
use crate::suite::runner::Runner;
use crate::suite::{Depth, Group, Job, Scope};

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, hip:N or cuda:N
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// Run fewer cases, and each on fewer kernels
    #[arg(long, conflicts_with = "full")]
    quick: bool,
    /// Add the giant cases, and give most cases to every kernel that takes them
    #[arg(long)]
    full: bool,
    /// Run these groups only
    #[arg(long, value_delimiter = ',')]
    group: Vec<Group>,
    /// Make every run whose case or kernel has TEXT in its name, and no other; repeat to narrow
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// The seed of all random data and shapes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many random cases to run
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    random: Option<u32>,
    /// Stop after this many failures
    #[arg(long, value_name = "N", default_value_t = 5)]
    max_failures: usize,
    /// The folder for the case files of failures
    #[arg(
        long,
        value_name = "DIR",
        env = "WAVEATTN_FAILURES",
        default_value = "waveattn-failures"
    )]
    failures: PathBuf,
    /// Print a line for every run
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Tally {
            passed,
            failed,
            skipped,
        } = self;
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

struct Session<'a> {
    args: &'a Args,
    device: &'a Device,
    tally: Tally,
    /// How often each reason to skip came up, with its first case.
    skips: BTreeMap<String, (usize, String)>,
}

pub fn main(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let depth = match (args.quick, args.full) {
        (true, _) => Depth::Quick,
        (_, true) => Depth::Full,
        _ => Depth::Standard,
    };
    let scope = Scope {
        device: &device,
        depth,
        random_cases: args.random.map(|n| n as usize),
    };
    let mut runner = Runner::new(scope, &args.only);
    let mut session = Session {
        args,
        device: &device,
        tally: Tally::default(),
        skips: BTreeMap::new(),
    };
    let groups = if args.group.is_empty() {
        Group::value_variants()
    } else {
        &args.group
    };
    for &group in groups {
        session.run_group(group, group.jobs(scope), depth, &mut runner);
    }
    session.conclude(&runner)
}

impl Session<'_> {
    fn has_stopped(&self) -> bool {
        self.tally.failed >= self.args.max_failures.max(1)
    }

    fn run_group(
        &mut self,
        group: Group,
        mut jobs: Vec<Job>,
        depth: Depth,
        runner: &mut Runner<'_>,
    ) {
        let (before, started, listed) = (self.tally, Instant::now(), jobs.len());
        jobs.retain(|job| job.depth <= depth);
        let deferred = listed - jobs.len();
        for (number, job) in jobs.iter().enumerate() {
            if self.has_stopped() {
                break;
            }
            output::progress(&format!("{} of {}: {}", number + 1, jobs.len(), job.name));
            self.run_job(job, runner);
        }
        let tally = Tally {
            passed: self.tally.passed - before.passed,
            failed: self.tally.failed - before.failed,
            skipped: self.tally.skipped - before.skipped,
        };
        if tally.passed + tally.failed + tally.skipped > 0
            || self.args.only.is_empty() && !self.has_stopped()
        {
            let seconds = started.elapsed().as_secs_f64();
            let more = if deferred > 0 {
                format!("; --full has {deferred} more cases")
            } else {
                String::new()
            };
            say!("{:<11} {tally} in {seconds:.1} s{more}", group.name());
        }
    }

    fn run_job(&mut self, job: &Job, runner: &mut Runner<'_>) {
        let case = job.case(self.args.seed);
        match runner.run(job, &case) {
            Ok(runs) => {
                for run in runs {
                    if !self.has_stopped() {
                        self.record(&job.name, run.kernel, (&case, &run.settings), run.result);
                    }
                }
            }
            Err(failure) if self.args.only.iter().all(|text| job.name.contains(text)) => {
                self.record(
                    &job.name,
                    "any kernel",
                    (&case, &case.settings),
                    Err(failure),
                );
            }
            Err(_) => {}
        }
    }

    fn record(
        &mut self,
        name: &str,
        kernel: &str,
        (case, settings): (&Case, &Settings),
        result: Result<()>,
    ) {
        match result {
            Ok(()) => {
                self.tally.passed += 1;
                if self.args.verbose {
                    say!("ok {name} on {kernel}: {case}");
                }
            }
            Err(Failure::Unsupported(why)) => {
                self.tally.skipped += 1;
                self.skips.entry(why).or_insert((0, name.into())).0 += 1;
            }
            Err(failure) => {
                self.tally.failed += 1;
                say!("FAILED {name} on {kernel}\n  call: {case}\n  {failure}");
                match self.save(name, case, settings, &failure) {
                    Ok(command) => say!("  reproduce: {command}"),
                    Err(why) => say!("  no case file was saved: {why}"),
                }
            }
        }
    }

    /// Writes the case file, and returns the command that runs it. The kernel is a flag and not
    /// part of the file, so that the file runs on any device.
    fn save(
        &self,
        name: &str,
        case: &Case,
        settings: &Settings,
        failure: &Failure,
    ) -> Result<String> {
        let stem = [name, settings.kernel.as_deref().unwrap_or("any")].join("-");
        let stem = stem.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
        let path = self.args.failures.join(format!("{stem}.safetensors"));
        let program = std::env::args().next().unwrap_or("waveattn".into());
        let mut words = vec![program, "run".into(), path.display().to_string()];
        words.extend(["--device".into(), self.device.id().to_string()]);
        for (flag, value) in settings
            .entries()
            .filter(|(flag, _)| matches!(*flag, "kernel" | "schedule"))
        {
            words.extend([format!("--{flag}"), value]);
        }
        let note = format!(
            "{name}, seed {}, on {}: {failure}",
            self.args.seed,
            self.device.info().name
        );
        // If this fails, so does the write, which says why.
        let _ = std::fs::create_dir_all(&self.args.failures);
        output::write_file(&path, &file::case_bytes(case, &note)?)?;
        Ok(words
            .iter()
            .map(|word| quoted(word))
            .collect::<Vec<_>>()
            .join(" "))
    }

    fn conclude(&self, runner: &Runner<'_>) -> Result<()> {
        for (why, (count, first)) in &self.skips {
            say!("skipped {count}, such as {first}: {why}");
        }
        let (kernels, missed) = runner.coverage();
        let Tally {
            passed,
            failed,
            skipped,
        } = self.tally;
        say!("total: {} on {kernels} kernels", self.tally);
        let device = self.device.id();
        let is_whole = self.args.only.is_empty()
            && (self.args.group.is_empty() || self.args.group.contains(&Group::Kernels));
        if failed > 0 {
            let stopped = if self.has_stopped() {
                ", and the check stopped there"
            } else {
                ""
            };
            Err(Failure::WrongResult(format!(
                "{failed} runs failed on {device}{stopped}"
            )))
        } else if is_whole && !missed.is_empty() {
            Err(Failure::WrongResult(format!(
                "the kernels group has no case for {}",
                missed.join(", ")
            )))
        } else if passed == 0 && skipped > 0 {
            Err(Failure::Unsupported(format!(
                "{device} supports none of these cases"
            )))
        } else if passed == 0 && !self.args.only.is_empty() {
            let only = &self.args.only;
            Err(Failure::BadInput(format!(
                "--only {only:?} matches no case and no kernel at this depth"
            )))
        } else {
            Ok(())
        }
    }
}

/// `word` as a shell needs it.
fn quoted(word: &str) -> String {
    match word
        .chars()
        .all(|c| c.is_alphanumeric() || "-_./:=+,".contains(c))
    {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
