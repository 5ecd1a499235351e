//! One call with all its data: what a case file holds and what the suite runs.

mod array;
pub mod file;
mod keys;
mod masks;
mod placement;
pub mod recipe;
pub mod samples;
mod settings;
mod types;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use waveattn::ndarray::ArrayD;
use waveattn::reference::{self, Reference};
use waveattn::{DType, Device, Inputs, Layout, Tensor};

use crate::system::failure::Result;
pub use array::{Array, RUN, run_bytes};
pub use placement::{Placement, Strides};
pub use settings::{Settings, boolean};
pub use types::{STORED, StoredType};

/// How many rows stand for a call that is too large to check whole.
pub const SAMPLED_ROWS: usize = 96;

#[derive(Clone, Debug)]
pub struct Case {
    /// The inputs by name, with length before heads. `q`, `k` and `v` are always there.
    pub tensors: BTreeMap<&'static str, Array>,
    pub settings: Settings,
    pub expected_out: Option<ArrayD<f64>>,
    pub expected_lse: Option<ArrayD<f64>>,
    pub staging: Option<Staging>,
}

/// How the suite lays a case out in device memory, and what it asks of the result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Staging {
    pub demand: Demand,
    pub route: Route,
    /// By tensor, `out` and `lse` included. The others are contiguous.
    pub placements: BTreeMap<String, Placement>,
    /// Whether `v` is a view of the first columns of `k`.
    pub v_in_k: bool,
    pub without_lse: bool,
    /// Whether only some rows are compared.
    pub sampled: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Demand {
    /// The accuracy rule.
    #[default]
    Accurate,
    /// The accuracy rule with no allowance for large scores.
    Strict,
    /// The tables hold nonsense. The CPU refuses them, and a GPU stays inside its tensors.
    Contained,
}

/// Which parts of the library lead to the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Route {
    /// One launch of a plan.
    #[default]
    Direct,
    /// `Stream::merge`, of the exact results over this many ranges of the keys.
    Merged(u8),
    /// A `KvCache`, with pages of this size if any, and then a launch on it.
    Cached(Option<u16>),
}

impl Case {
    pub fn new(q: Array, k: Array, v: Array) -> Self {
        Case {
            tensors: [("q", q), ("k", k), ("v", v)].into(),
            settings: Settings::default(),
            expected_out: None,
            expected_lse: None,
            staging: None,
        }
    }

    pub fn with(mut self, name: &'static str, tensor: Array) -> Self {
        self.tensors.insert(name, tensor);
        self
    }

    pub fn with_settings(self, settings: Settings) -> Self {
        Case { settings, ..self }
    }

    pub fn demanding(mut self, demand: Demand) -> Self {
        self.staging_mut().demand = demand;
        self
    }

    pub fn tensor_mut(&mut self, name: &str) -> &mut Array {
        self.tensors.get_mut(name).expect("the case has it")
    }

    pub fn staging_mut(&mut self) -> &mut Staging {
        self.staging.get_or_insert_default()
    }

    pub fn place(&mut self, name: &str, placement: Placement) {
        self.staging_mut().placements.insert(name.into(), placement);
    }

    pub fn placement(&self, name: &str, shape: &[usize]) -> Placement {
        let placed = self.staging.as_ref().and_then(|s| s.placements.get(name));
        placed.map_or_else(|| Placement::contiguous(shape), Clone::clone)
    }

    pub fn demand(&self) -> Demand {
        self.staging.as_ref().map_or(Demand::Accurate, |s| s.demand)
    }

    pub fn route(&self) -> Route {
        self.staging.as_ref().map_or(Route::Direct, |s| s.route)
    }

    pub fn dtype(&self) -> DType {
        self.tensors["q"].dtype()
    }

    /// Whether `q`, `k` and `v` are not all of one type.
    pub fn is_mixed(&self) -> bool {
        ["k", "v"].map(|name| self.tensors[name].dtype()) != [self.dtype(); 2]
    }

    pub fn inputs(&self) -> Inputs<Tensor<'_>> {
        assemble(Inputs::new, |name| self.tensors.get(name).map(Array::view))
    }

    /// The inputs as they lie once staged.
    pub fn layouts(&self) -> Result<Inputs<Layout>> {
        let v_in_k = self.staging.as_ref().is_some_and(|s| s.v_in_k);
        let mut layouts = BTreeMap::new();
        for (&name, array) in &self.tensors {
            let owner = if name == "v" && v_in_k { "k" } else { name };
            let placement = self.placement(owner, self.tensors[owner].shape());
            layouts.insert(name, placement.layout(array.dtype(), array.shape())?);
        }
        Ok(assemble(Inputs::from_layouts, |name| {
            layouts.get(name).cloned()
        }))
    }

    /// Fails if no device would accept the shapes, types and options. The methods below need it.
    pub fn validate(&self) -> Result<()> {
        match Device::cpu().kernels(&self.inputs(), &self.settings.options()) {
            Err(error) if error.is_bad_input() => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn out_shape(&self) -> Vec<usize> {
        let q = self.tensors["q"].shape();
        [&q[..q.len() - 1], &[self.tensors["v"].head_dim()]].concat()
    }

    pub fn lse_shape(&self) -> Vec<usize> {
        let mut shape = self.out_shape();
        shape.pop();
        let rank = shape.len();
        shape.swap(rank - 2, rank - 1);
        shape
    }

    /// Queries times heads.
    pub fn rows(&self) -> usize {
        self.lse_shape().iter().product()
    }

    pub fn reference(&self) -> Result<Reference> {
        let (inputs, options, rows) = (self.inputs(), self.settings.options(), self.rows());
        if rows <= SAMPLED_ROWS || !self.staging.as_ref().is_some_and(|s| s.sampled) {
            return Ok(reference::attention(&inputs, &options)?);
        }
        let mut rng = fastrand::Rng::with_seed(rows as u64);
        let mut sample = vec![0, rows - 1];
        sample.resize_with(SAMPLED_ROWS, || rng.usize(..rows));
        Ok(reference::sampled(&inputs, &options, &sample)?)
    }

    pub fn has_expectations(&self) -> bool {
        self.expected_out.is_some() || self.expected_lse.is_some()
    }

    /// Puts the case's own expected values in the place of the reference's.
    pub fn with_expectations(&self, mut reference: Reference) -> Result<Reference> {
        if let Some(out) = &self.expected_out {
            reference = reference.with_out(out.view())?;
        }
        if let Some(lse) = &self.expected_lse {
            reference = reference.with_lse(lse.view())?;
        }
        Ok(reference)
    }
}

type Attach<T> = fn(Inputs<T>, T) -> Inputs<T>;

fn optional_inputs<T>() -> [(&'static str, Attach<T>); 13] {
    [
        ("q_lens", Inputs::q_lens),
        ("kv_lens", Inputs::kv_lens),
        ("kv_starts", Inputs::kv_starts),
        ("cu_seqlens_q", Inputs::cu_seqlens_q),
        ("cu_seqlens_k", Inputs::cu_seqlens_k),
        ("block_table", Inputs::block_table),
        ("mask", Inputs::mask),
        ("block_mask", Inputs::block_mask),
        ("tail_mask", Inputs::tail_mask),
        ("alibi_slopes", Inputs::alibi_slopes),
        ("sinks", Inputs::sinks),
        ("k_scale", Inputs::k_scale),
        ("v_scale", Inputs::v_scale),
    ]
}

fn input_names() -> impl Iterator<Item = &'static str> {
    (["q", "k", "v"].into_iter()).chain(optional_inputs::<()>().map(|(name, _)| name))
}

/// The inputs that `tensor` finds by name, among which are `q`, `k` and `v`.
pub fn assemble<T>(new: fn(T, T, T) -> Inputs<T>, tensor: impl Fn(&str) -> Option<T>) -> Inputs<T> {
    let [q, k, v] = ["q", "k", "v"].map(|name| tensor(name).expect("every case has it"));
    let mut inputs = new(q, k, v);
    for (name, attach) in optional_inputs() {
        inputs = tensor(name).into_iter().fold(inputs, attach);
    }
    inputs
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.dtype())?;
        for name in input_names() {
            if let Some(tensor) = self.tensors.get(name) {
                write!(f, ", {name} {:?}", tensor.shape())?;
                if self.is_mixed() && matches!(name, "k" | "v") {
                    write!(f, " in {}", tensor.dtype())?;
                }
            }
        }
        (self.settings.entries()).try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}
