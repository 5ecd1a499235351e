//! The correctness suite: the cases, and which of a device's kernels run each.

mod edges;
mod features;
mod large;
mod poison;
mod random;
pub mod runner;
mod situations;
mod sweep;
mod types;
mod utilities;

use fastrand::Rng;
use waveattn::{DType, Device, DeviceId};

use crate::case::{Case, Demand, file, samples};
use crate::system::hardware::{is_emulated, is_real_gpu};

/// The parts of the suite, in the order that they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// Inputs from real models
    Samples,
    /// Every kernel on several tiles, causal, windowed and ragged
    Kernels,
    /// Inputs that have broken other attention kernels
    Edges,
    /// Empty rows, huge scores, NaN and empty calls
    Situations,
    /// Each feature by itself
    Features,
    /// Quantised keys and values, and f32 queries beside narrower ones
    Types,
    /// Nonsense in the lengths, offsets and page numbers
    Wild,
    /// Merging partial results, and the KV cache
    Utilities,
    /// Seeded combinations of everything
    Random,
    /// Full-size shapes, on sampled rows
    Large,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Quick,
    Standard,
    Full,
}

/// What the cases are made for.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub device: &'a Device,
    pub depth: Depth,
    /// How many random cases, if not the number that suits the depth and the device.
    pub random_cases: Option<usize>,
}

/// Which of the kernels that can run a case do so. [`Depth::Full`] gives all but `Once` and `First`
/// cases to every kernel.
#[derive(Clone, Debug)]
enum Spread {
    Every,
    /// The default kernel, and the default of each schedule.
    Defaults,
    /// The default kernel alone, and once: the case takes the emulator a minute.
    First,
    /// Those that have not yet run a case with this label.
    Once(String),
    /// The default kernel, and those to which some trait of the case is new.
    Novel,
}

pub struct Job {
    pub name: String,
    spread: Spread,
    /// The least depth at which it runs.
    pub depth: Depth,
    make: Box<dyn Fn(&mut Rng) -> Case>,
}

impl Job {
    fn new(name: impl Into<String>, make: impl Fn(&mut Rng) -> Case + 'static) -> Self {
        Job {
            name: name.into(),
            spread: Spread::Every,
            depth: Depth::Quick,
            make: Box::new(make),
        }
    }

    fn spread(self, spread: Spread) -> Self {
        Job { spread, ..self }
    }

    fn starting_at(self, depth: Depth) -> Self {
        Job { depth, ..self }
    }

    /// Its data depends on its name and the seed alone, so a filter does not change it.
    pub fn case(&self, seed: u64) -> Case {
        let mix = |state: u64, byte: u8| Rng::with_seed(state ^ u64::from(byte)).u64(..);
        let mut case = (self.make)(&mut Rng::with_seed(self.name.bytes().fold(seed, mix)));
        if case.demand() != Demand::Contained {
            poison::poison_unseen(&mut case);
        }
        case
    }
}

impl Group {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn jobs(self, scope: Scope<'_>) -> Vec<Job> {
        let mut jobs = match self {
            Group::Samples => sample_jobs(),
            Group::Kernels => sweep::jobs(scope),
            Group::Edges => edges::jobs(scope),
            Group::Situations => situations::jobs(scope),
            Group::Features => features::jobs(scope),
            Group::Types => types::jobs(scope),
            Group::Wild => features::wild_jobs(scope),
            Group::Utilities => utilities::jobs(scope),
            Group::Random => random::jobs(scope),
            Group::Large => large::jobs(scope),
        };
        for job in &mut jobs {
            job.name = format!("{}/{}", self.name(), job.name);
        }
        jobs
    }
}

impl Scope<'_> {
    fn dtypes(&self) -> &'static [DType] {
        match self.device.id() {
            DeviceId::Cpu => &[DType::F16, DType::Bf16, DType::F32],
            _ => &[DType::F16, DType::Bf16],
        }
    }

    /// Each type with a head size of its own, for cases whose subject is neither.
    fn variants(&self) -> impl Iterator<Item = (DType, usize)> + use<> {
        self.dtypes().iter().copied().zip([64, 128, 40])
    }

    fn is_emulated(&self) -> bool {
        is_emulated(self.device)
    }

    fn is_real_gpu(&self) -> bool {
        is_real_gpu(self.device)
    }

    /// `depth` on the emulator, where the case is slow, and every depth elsewhere.
    fn emulated_from(&self, depth: Depth) -> Depth {
        if self.is_emulated() {
            depth
        } else {
            Depth::Quick
        }
    }
}

fn sample_jobs() -> Vec<Job> {
    let job = |&(name, bytes): &(&str, &'static [u8])| {
        let parse = move || file::parse(bytes, Default::default());
        Job::new(name, move |_| parse().expect("the samples are valid").0)
    };
    samples::ALL.iter().map(job).collect()
}
