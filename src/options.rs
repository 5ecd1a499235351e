//! The scalar settings of a call.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// The scalar settings of a call. The default is unmasked attention scaled by `1 / sqrt(D)`.
///
/// ```
/// // A sliding window of 4,096 tokens.
/// let options = waveattn::Options::new().causal(true).window_left(4095);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Options {
    pub(crate) causal: bool,
    pub(crate) query_offset: Option<i64>,
    pub(crate) window_left: Option<u64>,
    pub(crate) window_right: Option<u64>,
    pub(crate) chunk: Option<u64>,
    pub(crate) mask_block: Option<[u64; 2]>,
    pub(crate) batch_invariant: bool,
    pub(crate) scale: Option<f32>,
    pub(crate) softcap: Option<f32>,
    pub(crate) splits: Option<u32>,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) kernel: Option<String>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides the keys after a query's position.
    pub fn causal(self, causal: bool) -> Self {
        Options { causal, ..self }
    }

    /// Puts query `i` at position `i + offset`. The default is `Lk - Lq` of each sequence, which
    /// aligns the last query with the last key; 0 gives PyTorch's `is_causal`.
    pub fn query_offset(self, offset: i64) -> Self {
        Options {
            query_offset: Some(offset),
            ..self
        }
    }

    /// Hides the keys more than `keys` before a query's position.
    pub fn window_left(self, keys: u64) -> Self {
        Options {
            window_left: Some(keys),
            ..self
        }
    }

    /// Hides the keys more than `keys` after a query's position.
    pub fn window_right(self, keys: u64) -> Self {
        Options {
            window_right: Some(keys),
            ..self
        }
    }

    /// Cuts the keys into chunks of this many, at least 1, and hides all but the chunk that a query's
    /// position lies in. The first begins at [`kv_starts`](crate::Inputs::kv_starts), or at key 0.
    pub fn chunk(self, keys: u64) -> Self {
        Options {
            chunk: Some(keys),
            ..self
        }
    }

    /// The queries `R` and keys `C`, each at least 1, that share an entry of
    /// [`block_mask`](crate::Inputs::block_mask).
    pub fn mask_block(self, queries_and_keys: [u64; 2]) -> Self {
        Options {
            mask_block: Some(queries_and_keys),
            ..self
        }
    }

    /// Makes a sequence's bits depend on its own data and options alone: not on its neighbours, its
    /// slot, the stored capacity, its alignment or where its pages lie. [`splits`](Self::splits) is then
    /// ignored. A GPU runs a general kernel, untuned, and needs its workspace to split long sequences.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Options {
            batch_invariant,
            ..self
        }
    }

    /// Multiplies each dot product. Any finite value will do, zero and negative ones too.
    pub fn scale(self, scale: f32) -> Self {
        Options {
            scale: Some(scale),
            ..self
        }
    }

    /// Replaces each scaled score `s` with `cap * tanh(s / cap)`. The cap is positive and finite.
    pub fn softcap(self, cap: f32) -> Self {
        Options {
            softcap: Some(cap),
            ..self
        }
    }

    /// Divides each sequence's keys into this many parts, at least 1, that run in parallel and are
    /// then merged. The default suits the device. Parts that could hold no key are left out.
    /// The CPU makes at most 256, and ALiBi at millions of positions from the keys allows one.
    pub fn splits(self, splits: u32) -> Self {
        Options {
            splits: Some(splits),
            ..self
        }
    }

    /// Forces a Radeon prefill kernel with this schedule, at any query length.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Options {
            schedule: Some(schedule),
            ..self
        }
    }

    /// Forces one of the kernels that [`Device::kernels`](crate::Device::kernels) lists.
    pub fn kernel(self, name: impl Into<String>) -> Self {
        Options {
            kernel: Some(name.into()),
            ..self
        }
    }
}

/// How the waves of a Radeon prefill kernel share their work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Schedule {
    /// One barrier a tile, with the probabilities kept in registers.
    Minimal,
    /// Two groups of waves, one barrier apart, take turns at loading and multiplying.
    PingPong,
    /// Loader waves feed compute waves through a ring of tiles, with no barrier in the loop.
    Ring,
}

impl Schedule {
    const ALL: [Schedule; 3] = [Schedule::Minimal, Schedule::PingPong, Schedule::Ring];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Schedule::Minimal => "minimal",
            Schedule::PingPong => "ping-pong",
            Schedule::Ring => "ring",
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Schedule::ALL
            .into_iter()
            .find(|schedule| schedule.name() == name)
            .ok_or_else(|| {
                let names = Schedule::ALL.map(Schedule::name).join(", ");
                Error::value(
                    "schedule",
                    format!("{name:?}"),
                    format!("must be one of {names}"),
                )
            })
    }
}
