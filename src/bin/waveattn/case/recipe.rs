//! Describes a call in a few numbers, and fills it with random data.

use fastrand::Rng;
use waveattn::DType;

use super::keys::{KeyStore, offsets};
pub use super::keys::{Keys, WILD};
pub use super::masks::{Hiding, Mask};
use super::{Array, Case, Placement, Settings, Strides};

/// Calls with more [`Recipe::work`] than this are checked on sampled rows.
pub const MOST_WORK_CHECKED_WHOLE: f64 = 5e8;

#[derive(Clone, Debug)]
pub struct Recipe {
    /// Of the queries and the result.
    pub dtype: DType,
    pub kv_types: [DType; 2],
    pub heads_q: usize,
    pub heads_kv: usize,
    pub head_dim: usize,
    pub head_dim_v: usize,
    /// Each sequence's queries and keys. A side that is dense, with no table of its lengths, has one
    /// length throughout.
    pub lengths: Vec<(usize, usize)>,
    pub packed_q: bool,
    pub keys: Keys,
    /// Rows of a packed tensor that follow its last offset.
    pub spare_rows: usize,
    pub settings: Settings,
    pub mask: Option<Mask>,
    pub hiding: Hiding,
    /// The type of the ALiBi slopes.
    pub alibi: Option<DType>,
    pub slopes_by_sequence: bool,
    /// The type of the sinks.
    pub sinks: Option<DType>,
    pub scores: Scores,
    pub strides: Strides,
    /// Whether some of `q`, `k` and `v` repeat along the batch or the heads with a stride of zero.
    pub broadcast: bool,
    pub v_in_k: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scores {
    /// A standard deviation of 1.
    Flat,
    /// A standard deviation of 3, so that a few keys carry each row.
    Peaked,
    /// A steady climb by this much along the keys, so that the running maximum keeps moving.
    Rising(f64),
    /// The last key is far above the rest, so that all before it is rescaled at the end.
    LateSpike,
}

impl Recipe {
    /// One dense sequence with one head.
    pub fn new(dtype: DType, head_dim: usize, len_q: usize, len_k: usize) -> Self {
        Recipe {
            dtype,
            kv_types: [dtype; 2],
            heads_q: 1,
            heads_kv: 1,
            head_dim,
            head_dim_v: head_dim,
            lengths: vec![(len_q, len_k)],
            packed_q: false,
            keys: Keys::Dense,
            spare_rows: 0,
            settings: Settings::default(),
            mask: None,
            hiding: Hiding::default(),
            alibi: None,
            slopes_by_sequence: false,
            sinks: None,
            scores: Scores::Flat,
            strides: Strides::Contiguous,
            broadcast: false,
            v_in_k: false,
        }
    }

    pub fn heads(self, heads_q: usize, heads_kv: usize) -> Self {
        Recipe {
            heads_q,
            heads_kv,
            ..self
        }
    }

    pub fn batch(self, batch: usize) -> Self {
        Recipe {
            lengths: vec![self.lengths[0]; batch],
            ..self
        }
    }

    pub fn settings(self, settings: Settings) -> Self {
        Recipe { settings, ..self }
    }

    /// Roughly the multiplications of a tiled kernel that skips nothing.
    pub fn work(&self) -> f64 {
        let pairs = |&(len_q, len_k): &(usize, usize)| len_q.max(16) as f64 * (len_k + 32) as f64;
        let width = self.head_dim.max(64) + self.head_dim_v.max(64);
        self.lengths.iter().map(pairs).sum::<f64>() * self.heads_q as f64 * width as f64
    }

    pub fn build(&self, rng: &mut Rng) -> Case {
        let spare = self.hiding.spare_queries.unwrap_or(0);
        let stored = self
            .lengths
            .iter()
            .map(|&(len_q, len_k)| (len_q + spare, len_k));
        let (len_q, len_k): (Vec<_>, Vec<_>) = stored.unzip();
        let query_axes = match self.packed_q {
            true => vec![len_q.iter().sum::<usize>() + self.spare_rows],
            false => vec![len_q.len(), len_q.iter().copied().max().unwrap_or(1)],
        };
        let store = KeyStore::new(self.keys, &len_k, self.spare_rows, rng);
        let mut random = |dtype, axes: &[usize], heads, size, deviation| {
            Array::random(dtype, &[axes, &[heads, size]].concat(), deviation, rng)
        };
        let deviation = if self.scores == Scores::Peaked {
            3.0
        } else {
            1.0
        };
        let [k_type, v_type] = self.kv_types;
        let mut case = Case::new(
            random(
                self.dtype,
                &query_axes,
                self.heads_q,
                self.head_dim,
                deviation,
            ),
            random(k_type, &store.axes, self.heads_kv, self.head_dim, 1.0),
            random(v_type, &store.axes, self.heads_kv, self.head_dim_v, 1.0),
        );
        self.shape_scores(&mut case, &store, rng);
        case.tensors.extend(store.tables);
        if self.packed_q {
            case = case.with("cu_seqlens_q", offsets(len_q.iter().copied()));
        }
        self.add_score_terms(&mut case, rng);
        case.tensors.extend(self.scales(rng));
        self.place(&mut case, rng);
        case.staging_mut().sampled = self.work() > MOST_WORK_CHECKED_WHOLE;
        case.with_settings(self.settings.clone())
    }

    /// Steers the scores with one element of each query and key. Neighbouring queries climb at
    /// different rates or fall, so that the lanes of one wave disagree on when to rescale.
    fn shape_scores(&self, case: &mut Case, store: &KeyStore, rng: &mut Rng) {
        let height = match self.scores {
            Scores::Flat | Scores::Peaked => return,
            Scores::Rising(height) => height,
            Scores::LateSpike => 30.0,
        };
        // As a value it would outweigh the rest of its row, and its rounding would count as bias.
        let column = if self.v_in_k { self.head_dim - 1 } else { 0 };
        let q = case.tensor_mut("q");
        for row in 0..q.len() / self.head_dim {
            let rate = [1.0, 1.0, 0.1, -1.0][rng.usize(..4)];
            q.set(
                row * self.head_dim + column,
                rate * (self.head_dim as f64).sqrt(),
            );
        }
        let k = case.tensor_mut("k");
        for (row, progress) in store.progress.iter().enumerate() {
            let progress = f64::from(progress.unwrap_or(0.0));
            let share = if self.scores == Scores::LateSpike {
                progress.floor()
            } else {
                progress
            };
            for head in 0..self.heads_kv {
                k.set_value([row * self.heads_kv + head, column], share * height);
            }
        }
    }

    fn add_score_terms(&self, case: &mut Case, rng: &mut Rng) {
        let heads = self.heads_q;
        if let Some(dtype) = self.alibi {
            let shape = &[self.lengths.len(), heads][usize::from(!self.slopes_by_sequence)..];
            let count: usize = shape.iter().product();
            let slope = |h: usize| (-8.0 * (h + 1) as f64 / (count + 1) as f64).exp2();
            (case.tensors).insert("alibi_slopes", Array::from_fn(dtype, shape, slope));
        }
        if let Some(dtype) = self.sinks {
            let sinks = Array::from_fn(dtype, &[heads], |_| 10.0 * rng.f64() - 2.0);
            case.tensors.insert("sinks", sinks);
        }
        let stored = ["q", "k"].map(|name| case.tensors[name].shape()[1]);
        case.tensors.extend(self.masks(stored, rng));
    }

    fn place(&self, case: &mut Case, rng: &mut Rng) {
        let inputs = case
            .tensors
            .iter()
            .map(|(name, array)| (*name, array.dtype(), array.shape().to_vec()));
        let outputs = [
            ("out", self.dtype, case.out_shape()),
            ("lse", DType::F32, case.lse_shape()),
        ];
        for (name, dtype, shape) in inputs.chain(outputs).collect::<Vec<_>>() {
            let mut placement = Placement::random(dtype, &shape, self.strides, rng);
            if self.broadcast && matches!(name, "q" | "k" | "v") && rng.bool() {
                // Sequences that differ in length or pages cannot share their keys.
                let along_batch = self.keys == Keys::Dense && shape.len() == 4 && rng.bool();
                let axis = if along_batch { 0 } else { shape.len() - 2 };
                let mut repeating = Placement::contiguous(&shape);
                (repeating.strides[axis], placement.strides[axis]) = (0, 0);
                let array = case.tensor_mut(name);
                *array = repeating.gather(dtype, &shape, array.bytes());
            }
            if placement != Placement::contiguous(&shape) {
                case.place(name, placement);
            }
        }
        if self.v_in_k {
            let (k, v) = (&case.tensors["k"], &case.tensors["v"]);
            let columns = Placement::contiguous(k.shape()).gather(k.dtype(), v.shape(), k.bytes());
            case.tensors.insert("v", columns);
            case.staging_mut().v_in_k = true;
        }
    }
}
