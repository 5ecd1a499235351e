//! Kernel choices that were measured on a card, in place of the defaults.

mod file;

use std::sync::Arc;

use crate::kernels::args::FAR;
use crate::problem::Problem;
use crate::{DeviceInfo, Error, Layout, Result};

/// A choice serves calls whose sizes are each within this factor of those that were measured.
const REACH: f64 = 4.0;

/// The fastest kernel for each of some calls on each of some cards, as `waveattn tune` finds them.
///
/// The library never looks for a tuning file by itself:
///
/// ```no_run
/// use waveattn::{Device, Tuning};
///
/// let mut device = Device::open("hip:0".parse()?)?;
/// if let Some(path) = Tuning::default_path().filter(|path| path.exists()) {
///     match Tuning::read(path).and_then(|tuning| device.tuned(&tuning)) {
///         Ok(tuned) => device = tuned,
///         Err(why) => eprintln!("using the default kernels: {why}"),
///     }
/// }
/// # Ok::<(), waveattn::Error>(())
/// ```
///
/// Its [`Display`](std::fmt::Display) form is the file's text, and [`str::parse`] reads that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tuning {
    cards: Vec<Card>,
}

#[derive(Clone, Debug, PartialEq)]
struct Card {
    model: String,
    kernel_build: String,
    choices: Vec<Choice>,
}

#[derive(Clone, Debug, PartialEq)]
struct Choice {
    call: Call,
    kernel: String,
}

/// What decides which kernel is fastest.
#[derive(Clone, Debug, PartialEq)]
struct Call {
    /// What must be equal for a choice to carry over: type, head sizes, mask and default kernel.
    class: String,
    /// Query heads in the whole batch, and queries and keys per sequence.
    sizes: [u64; 3],
}

/// One device's part of a [`Tuning`].
#[derive(Clone, Default)]
pub(crate) struct Choices(Arc<[Choice]>);

impl Tuning {
    /// No choices.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn insert(
        &mut self,
        info: &DeviceInfo,
        problem: &Problem,
        [default, kernel]: [&str; 2],
    ) {
        let (model, kernel_build) = identity(info);
        let choice = Choice {
            call: Call::new(problem, default),
            kernel: kernel.into(),
        };
        self.add(Card {
            model,
            kernel_build,
            choices: vec![choice],
        });
    }

    /// Takes over the choices of `newer`, as if each were [recorded](Self::record) now.
    pub fn merge(&mut self, newer: Tuning) {
        newer.cards.into_iter().for_each(|card| self.add(card));
    }

    fn add(&mut self, mut newer: Card) {
        let known = self.cards.iter().position(|card| card.model == newer.model);
        let current = (known.map(|at| self.cards.remove(at)))
            .filter(|card| card.kernel_build == newer.kernel_build);
        let mut kept = current.map(|card| card.choices).unwrap_or_default();
        kept.retain(|old| newer.choices.iter().all(|new| new.call != old.call));
        newer.choices.splice(..0, kept);
        self.cards.push(newer);
    }

    pub(crate) fn choices_for(&self, info: &DeviceInfo) -> Result<Choices> {
        let (model, kernel_build) = identity(info);
        match self.cards.iter().find(|card| card.model == model) {
            None => Ok(Choices::default()),
            Some(card) if card.kernel_build == kernel_build => Ok(Choices(card.choices[..].into())),
            Some(card) => Err(Error::Tuning {
                reason: format!(
                    "it is stale: {} was tuned with kernel build {}, and this is {kernel_build}",
                    info.name, card.kernel_build
                ),
            }),
        }
    }
}

/// The card's model and kernel build, each fit to be a field of the file.
fn identity(info: &DeviceInfo) -> (String, String) {
    let field = |text: &str| text.replace(char::is_control, " ");
    let model = format!(
        "{}, {}, {} units",
        info.name, info.target, info.compute_units
    );
    (field(&model), field(&info.kernel_build))
}

impl Choices {
    /// The kernel that won on the most similar call, or else the first of `eligible`.
    pub fn pick(&self, problem: &Problem, eligible: &[&'static str]) -> &'static str {
        if self.0.is_empty() || problem.batch_invariant {
            return eligible[0];
        }
        let call = Call::new(problem, eligible[0]);
        let candidates = self.0.iter().filter_map(|choice| {
            let kernel = eligible.iter().find(|kernel| **kernel == choice.kernel)?;
            Some((call.distance(&choice.call)?, *kernel))
        });
        let nearest = candidates.min_by(|a, b| a.0.total_cmp(&b.0));
        nearest.map_or(eligible[0], |(_, kernel)| kernel)
    }
}

impl Call {
    fn new(problem: &Problem, default_kernel: &str) -> Self {
        let (args, layouts) = (&problem.args, &problem.layouts);
        let (band, sequences) = (&args.band, &args.sequences);
        let mask = match (band.lower > -FAR, band.upper < FAR) {
            (true, _) => "window",
            (_, true) => "causal",
            _ => "full",
        };
        let batch = sequences.batch.max(1) as u64;
        let per_sequence = |length: i32, offsets: &Option<Layout>| {
            length as u64 / if offsets.is_some() { batch } else { 1 }
        };
        let (dtype, head_dim, head_dim_v) = (problem.dtype(), args.head_dim, args.head_dim_v);
        let dtype = match problem.is_mixed() {
            true => format!("{dtype}/{}/{}", args.k_dtype, args.v_dtype),
            false => dtype.to_string(),
        };
        Call {
            class: format!("{dtype} {head_dim}/{head_dim_v} {mask} {default_kernel}"),
            sizes: [
                batch * args.heads_q as u64,
                per_sequence(sequences.len_q, &layouts.cu_seqlens_q),
                per_sequence(sequences.len_k, &layouts.cu_seqlens_k),
            ],
        }
    }

    /// How far apart the sizes are on a logarithmic scale, if `other`'s choice carries over.
    fn distance(&self, other: &Call) -> Option<f64> {
        let factors = std::iter::zip(self.sizes, other.sizes)
            .map(|(a, b)| a.max(b).max(1) as f64 / a.min(b).max(1) as f64);
        (self.class == other.class && factors.clone().all(|factor| factor <= REACH))
            .then(|| factors.map(f64::ln).sum())
    }
}
