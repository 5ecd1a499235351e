//! The shapes that `bench` and `tune` time.

mod cells;
mod table;
mod variation;

use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waveattn::{DType, Device, DeviceId, Inputs, Layout, Options};

use self::variation::{Lengths, Variation};
use crate::case::recipe::{Keys, MOST_WORK_CHECKED_WHOLE, Recipe};
use crate::case::{Array, Case, RUN, Route, STORED, Settings, StoredType, run_bytes};
use crate::harness::footprint::{self, Footprint};
use crate::harness::staged::MOST_POISONED_INPUT_BYTES;
use crate::system::failure::{Failure, Result};
use crate::system::hardware::{is_emulated, memory_shortage};
use crate::system::limits;
use crate::system::output;

const GPU_WORKLOADS: &str = include_str!("../../../../../data/workloads.csv");
const CPU_WORKLOADS: &str = include_str!("../../../../../data/workloads-cpu.csv");
const MAX_FILE_BYTES: u64 = 1 << 20;

/// About a second of the emulator's time.
const MOST_EMULATED_FLOPS: f64 = 5e7;

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    pub group: String,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub batch: usize,
    pub heads_q: usize,
    pub heads_kv: usize,
    pub len_q: usize,
    pub len_k: usize,
    pub head_dim: usize,
    pub head_dim_v: usize,
    pub causal: bool,
    pub window_left: Option<usize>,
    pub page_size: Option<usize>,
    pub packed: bool,
    /// Whether V is a view of K's first columns.
    #[serde(default)]
    pub v_in_k: bool,
    /// The types of K and V, if they are not that of Q.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub k_type: Option<StoredType>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub v_type: Option<StoredType>,
    #[serde(default, skip_serializing_if = "Variation::is_plain")]
    pub variation: Variation,
}

/// Which workloads a command takes.
#[derive(clap::Args)]
pub struct WorkloadChoice {
    /// A table of shapes [default: the bundled one for a GPU or for the CPU]
    #[arg(long, value_name = "CSV")]
    workloads: Option<PathBuf>,
    /// Take only these workloads or groups
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<String>,
    /// Store every workload's K in this type [default: as its table says, or as Q]
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    k_type: Option<StoredType>,
    /// The same for V
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    v_type: Option<StoredType>,
}

impl WorkloadChoice {
    pub fn path(&self) -> Option<&PathBuf> {
        self.workloads.as_ref()
    }

    pub fn load(&self, device: DeviceId) -> Result<Vec<Workload>> {
        let all = match &self.workloads {
            Some(path) => (output::read_file(path, MAX_FILE_BYTES)
                .and_then(|bytes| table::parse(&bytes)))
            .map_err(|why| format!("{}: {why}", path.display())),
            None if device == DeviceId::Cpu => table::parse(CPU_WORKLOADS.as_bytes()),
            None => table::parse(GPU_WORKLOADS.as_bytes()),
        };
        let mut all = all.map_err(Failure::BadInput)?;
        for Workload { shape, .. } in &mut all {
            shape.k_type = self.k_type.or(shape.k_type);
            shape.v_type = self.v_type.or(shape.v_type);
        }
        self.select(all, |w| [&w.name, &w.group])
    }

    /// Those of `all` that `--only` names, given the name and group of each.
    pub fn select<T>(
        &self,
        mut all: Vec<T>,
        labels: impl Fn(&T) -> [&String; 2],
    ) -> Result<Vec<T>> {
        if let Some(unknown) =
            (self.only.iter()).find(|name| !all.iter().any(|w| labels(w).contains(name)))
        {
            let names: Vec<_> = all.iter().take(40).map(|w| labels(w)[0].as_str()).collect();
            return Err(Failure::BadInput(format!(
                "--only is {unknown:?}, but no workload or group has that name; the workloads are {}",
                names.join(", ")
            )));
        }
        all.retain(|w| {
            self.only.is_empty() || labels(w).iter().any(|label| self.only.contains(label))
        });
        Ok(all)
    }
}

pub fn dtype(text: &str) -> Result<DType, &'static str> {
    ([DType::F16, DType::Bf16, DType::F32].into_iter())
        .find(|dtype| dtype.to_string().eq_ignore_ascii_case(text))
        .ok_or("must be f16, bf16 or f32")
}

impl Shape {
    /// Whether memory, and not arithmetic, bounds its speed.
    pub fn is_decode(&self) -> bool {
        self.len_q <= 16
    }

    /// The keys in the band of query `i` of sequence `b`.
    fn band(&self, b: usize, i: usize) -> Range<usize> {
        let (len_q, len_k) = self.lengths(b);
        let after = i + 1 + len_k;
        let end = if self.causal {
            after.saturating_sub(len_q)
        } else {
            len_k
        };
        let first = |left: usize| after.saturating_sub((len_q + 1).saturating_add(left));
        self.window_left.map_or(0, first)..end
    }

    /// The sum of `count` over the sequences. Many are sampled, so that an absurd batch takes no time.
    fn over_batch(&self, count: impl Fn(usize) -> f64) -> f64 {
        let others = if self.variation.is_plain() {
            0
        } else {
            (self.batch - 1).min(256)
        };
        let sample = (0..others).map(|n| count(1 + n * (self.batch - 1) / others));
        match others {
            0 => count(0) * self.batch as f64,
            _ => count(0) + sample.sum::<f64>() * (self.batch - 1) as f64 / others as f64,
        }
    }

    /// A multiplication and an addition for each visible pair and element, in both products.
    pub fn flops(&self) -> f64 {
        let visible = |b, i| -> usize {
            let band = self.band(b, i);
            let in_band = |run: Range<usize>| {
                run.end
                    .min(band.end)
                    .saturating_sub(run.start.max(band.start))
            };
            self.kept(b, i).map(in_band).sum()
        };
        let pairs = self
            .over_batch(|b| (0..self.lengths(b).0).map(|i| visible(b, i)).sum::<usize>() as f64);
        2.0 * pairs * product([self.heads_q, self.head_dim + self.head_dim_v])
    }

    /// The types of K and V beside a Q of `dtype`.
    fn kv_types(&self, dtype: DType) -> [DType; 2] {
        [self.k_type, self.v_type].map(|stored| stored.map_or(dtype, DType::from))
    }

    /// The bytes of one key and of one value, as they are stored.
    fn row_bytes(&self, dtype: DType) -> [f64; 2] {
        let ([k, v], run) = (self.kv_types(dtype), RUN as f64);
        [(k, self.head_dim), (v, self.head_dim_v)]
            .map(|(stored, size)| product([size, run_bytes(stored), stored.size()]) / run)
    }

    /// Q, the output, the mask, and the keys and values in some query's band, each once.
    pub fn bytes(&self, dtype: DType) -> f64 {
        let query_bytes = product([self.head_dim + self.head_dim_v, dtype.size()]);
        let [key, value] = self.row_bytes(dtype);
        let key_bytes = if self.v_in_k { key } else { key + value };
        let rows = self.over_batch(|b| {
            let (len_q, len_k) = self.lengths(b);
            let keys = len_k - self.band(b, 0).start;
            product([self.heads_q, len_q]) * query_bytes
                + product([self.heads_kv, keys]) * key_bytes
        });
        rows + self.mask_bytes(dtype)
    }

    fn mask_bytes(&self, dtype: DType) -> f64 {
        let bytes = |(_, dtype, shape): (_, DType, _)| product(shape) * dtype.size() as f64;
        self.mask(dtype).map_or(0.0, bytes)
    }

    /// Says what is short if the case, a trial of it and a plan for each kernel would not fit.
    pub fn shortage(&self, device: &Device, dtype: DType) -> Option<String> {
        let stored_keys = self.len_k + 3 * self.page_size.unwrap_or(0);
        let rows = self.over_batch(|b| product([self.lengths(b).0, self.heads_q]));
        let is_padded = self.page_size.is_none() && !self.packed;
        let unused = |b| {
            if is_padded {
                0
            } else {
                self.len_k - self.lengths(b).1
            }
        };
        let key_rows = self.over_batch(|b| product([stored_keys - unused(b), self.heads_kv]));
        let bytes = |rows: f64, width: usize| rows * product([width, dtype.size()]);
        let slots = (self.page_size).map_or(0, |size| self.len_k.div_ceil(size) + 1);
        let inputs = [
            bytes(rows, self.head_dim),
            key_rows * self.row_bytes(dtype)[0],
            key_rows * self.row_bytes(dtype)[1],
            product([4, self.batch, slots + 3]),
            self.mask_bytes(dtype),
        ];
        let recipe = self.sequence(dtype);
        let sizes = Footprint {
            inputs: inputs.iter().sum(),
            largest_input: (inputs.into_iter().fold(0.0, f64::max))
                .min(MOST_POISONED_INPUT_BYTES as f64),
            results: bytes(rows, self.head_dim_v) + 4.0 * rows,
            rows,
            is_sampled: recipe.work() * self.batch as f64 > MOST_WORK_CHECKED_WHOLE,
            is_mixed: recipe.kv_types != [dtype; 2],
            keys: footprint::window(&recipe.settings).min(self.len_k as f64),
            head_dim: self.head_dim as f64,
            head_dim_v: self.head_dim_v as f64,
        };
        // While the case is made: the state of each key, the free pages, and lists of lengths.
        let making = product([self.batch, 8 * stored_keys + 12 * slots + 96]);
        let workspaces = self.workspaces(device, dtype, stored_keys).unwrap_or(0.0);
        let trial = sizes.trial(device, Route::Direct, workspaces);
        let on_device = (sizes.inputs + sizes.results) as u64;
        limits::shortage(sizes.inputs + making.max(trial))
            .or_else(|| memory_shortage(device, on_device))
    }

    /// The workspaces of all the CPU's kernels, which `tune` holds at once.
    fn workspaces(&self, device: &Device, dtype: DType, keys: usize) -> Result<f64> {
        if device.id() != DeviceId::Cpu {
            return Ok(0.0);
        }
        let layout = |len, heads, size| Layout::contiguous(dtype, &[self.batch, len, heads, size]);
        let inputs = Inputs::from_layouts(
            layout(self.len_q, self.heads_q, self.head_dim)?,
            layout(keys, self.heads_kv, self.head_dim)?,
            layout(keys, self.heads_kv, self.head_dim_v)?,
        );
        let kernels = device.kernels(&inputs, &Options::new())?.into_iter();
        let of = |kernel| footprint::workspace(device, &inputs, &Options::new().kernel(kernel));
        Ok(kernels.map(of).sum())
    }

    /// The shape itself, or on the emulator a likeness that is small enough to run there.
    pub fn fitted_to(mut self, device: &Device) -> Shape {
        let width = self.head_dim + self.head_dim_v;
        let flops = |s: &Shape| {
            2.0 * product([s.batch, s.heads_q, s.len_q.max(16), s.len_k.max(32), width])
        };
        if !is_emulated(device) || flops(&self) <= MOST_EMULATED_FLOPS {
            return self;
        }
        let most_grouped = if self.is_decode() { 16 } else { 2 };
        (self.batch, self.heads_q, self.heads_kv) =
            (1, most_grouped.min(self.heads_q / self.heads_kv), 1);
        while flops(&self) > MOST_EMULATED_FLOPS && self.len_q.max(self.len_k) > 64 {
            let halve = |length: usize| {
                if length > 64 {
                    length.div_ceil(2)
                } else {
                    length
                }
            };
            (self.len_q, self.len_k) = (halve(self.len_q), halve(self.len_k));
            self.window_left = self.window_left.map(halve);
        }
        self
    }

    /// The call on random data. It asks for no lse, as inference does not.
    pub fn case(&self, dtype: DType) -> Result<Case> {
        let recipe = Recipe {
            lengths: (0..self.batch).map(|b| self.lengths(b)).collect(),
            ..self.sequence(dtype)
        };
        let [k, v] = recipe.kv_types;
        if recipe.clone().stored_as([k, v]).kv_types != [k, v] {
            return Err(Failure::Unsupported(format!(
                "K in {k} and V in {v} do not fit it: blocks need a head size that is a multiple \
                 of {RUN}, and v_in_k needs one type"
            )));
        }
        let rng = &mut fastrand::Rng::with_seed(0);
        let mut case = self.add_mask(recipe.build(rng), rng);
        for ([_, name, _], stored) in STORED.into_iter().zip([k, v]) {
            if stored == DType::F8E4M3 {
                let scales = Array::from_fn(DType::F32, &[self.batch, self.heads_kv], |_| 0.9);
                case = case.with(name, scales);
            }
        }
        case.staging_mut().without_lse = true;
        Ok(case)
    }

    /// One sequence of the batch.
    fn sequence(&self, dtype: DType) -> Recipe {
        let settings = Settings {
            causal: Some(self.causal),
            window_left: self.window_left.map(|keys| keys as u64),
            softcap: self.variation.softcap.map(|cap| cap as f32),
            batch_invariant: self.variation.batch_invariant.then_some(true),
            ..Settings::default()
        };
        let dense = Recipe::new(dtype, self.head_dim, self.len_q, self.len_k);
        Recipe {
            kv_types: self.kv_types(dtype),
            head_dim_v: self.head_dim_v,
            packed_q: self.packed || self.variation.lengths == Some(Lengths::Chunk),
            alibi: self.variation.alibi.then_some(DType::F32),
            v_in_k: self.v_in_k,
            keys: match self.page_size {
                Some(size) => Keys::Paged(size),
                None if self.packed => Keys::Packed(0),
                None if self.variation.lengths.is_some() => Keys::Padded(0),
                None => Keys::Dense,
            },
            ..dense.heads(self.heads_q, self.heads_kv).settings(settings)
        }
    }
}

fn product<const N: usize>(factors: [usize; N]) -> f64 {
    factors.iter().map(|&factor| factor as f64).product()
}

#[cfg(test)]
mod tests;
