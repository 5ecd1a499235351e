//! Estimates the host memory that running and checking a call take at their peak.

use waveattn::{Device, Options};

use super::staged::{MOST_COMPARED_INPUT_BYTES, MOST_POISONED_INPUT_BYTES};
use crate::case::{Case, Route, SAMPLED_ROWS, Settings};
use crate::system::failure::Result;
use crate::system::hardware::is_real_gpu;
use crate::system::limits;

/// The rows that each of the reference's threads has in hand.
const REFERENCE_ROWS: f64 = 32.0;

/// The sizes that memory follows. They are floats so that no absurd size overflows.
pub struct Footprint {
    /// The bytes of all the inputs, gaps included.
    pub inputs: f64,
    /// The largest of those that are staged through an image on the host.
    pub largest_input: f64,
    /// The bytes of `out` and `lse`, gaps included.
    pub results: f64,
    /// Queries times heads.
    pub rows: f64,
    pub is_sampled: bool,
    /// A call of mixed types has a second reference, on rounded values.
    pub is_mixed: bool,
    /// The most keys that one query sees.
    pub keys: f64,
    pub head_dim: f64,
    pub head_dim_v: f64,
}

impl Footprint {
    /// Fails if a placement does not fit its tensor.
    pub fn of(case: &Case) -> Result<Self> {
        let bytes = |name: &str, dtype: waveattn::DType, shape: &[usize]| -> Result<f64> {
            let placement = case.placement(name, shape);
            placement.layout(dtype, shape)?;
            Ok(placement.shifted(0).extent(shape) as f64 * dtype.size() as f64)
        };
        let v_in_k = case.staging.as_ref().is_some_and(|s| s.v_in_k);
        let inputs = (case.tensors.iter())
            .filter(|(name, _)| !(v_in_k && **name == "v"))
            .map(|(name, array)| bytes(name, array.dtype(), array.shape()))
            .collect::<Result<Vec<_>>>()?;
        let k = case.tensors["k"].shape();
        let slots = case
            .tensors
            .get("block_table")
            .and_then(|t| t.shape().last());
        let stored_keys = k[k.len() - 3] as f64 * slots.map_or(1.0, |&slots| slots as f64);
        let longest = (case.tensors.get("kv_lens")).map_or(stored_keys, |lengths| {
            (0..lengths.len()).fold(0.0, |most, b| lengths.get(b).max(most))
        });
        Ok(Footprint {
            inputs: inputs.iter().sum(),
            largest_input: (inputs.into_iter())
                .filter(|&bytes| bytes <= MOST_POISONED_INPUT_BYTES as f64)
                .fold(0.0, f64::max),
            results: bytes("out", case.dtype(), &case.out_shape())?
                + bytes("lse", waveattn::DType::F32, &case.lse_shape())?,
            rows: case.rows() as f64,
            is_sampled: case.staging.as_ref().is_some_and(|s| s.sampled),
            is_mixed: case.is_mixed(),
            keys: longest.min(stored_keys).min(window(&case.settings)),
            head_dim: case.tensors["k"].head_dim() as f64,
            head_dim_v: case.tensors["v"].head_dim() as f64,
        })
    }

    /// What a reference keeps, and what its threads hold while they compute it.
    fn reference(&self) -> (f64, f64) {
        let rows = match self.is_sampled {
            true => self.rows.min(SAMPLED_ROWS as f64),
            false => self.rows,
        };
        let in_hand = rows.min(rayon::current_num_threads() as f64 * REFERENCE_ROWS);
        let key_and_value = 16.0 * (self.head_dim + self.head_dim_v);
        (
            rows * (40.0 + 16.0 * self.head_dim_v) * (1.0 + f64::from(self.is_mixed)),
            in_hand * (16.0 * self.keys + key_and_value),
        )
    }

    /// What a trial's buffers take of the host's memory.
    fn buffers(&self, device: &Device) -> f64 {
        match is_real_gpu(device) {
            true => 0.0,
            false => self.inputs + self.results,
        }
    }

    /// The peak of a trial: its buffers, and beside them an input's image or a run.
    pub fn trial(&self, device: &Device, route: Route, workspace: f64) -> f64 {
        let running = workspace + self.trial_run(route, false);
        self.buffers(device) + self.largest_input.max(running)
    }

    /// The peak of one of a trial's runs, beyond its buffers and workspace.
    pub fn trial_run(&self, route: Route, has_reference: bool) -> f64 {
        let (kept, in_hand) = self.reference();
        let reference = if has_reference { 0.0 } else { kept + in_hand };
        let route = match route {
            Route::Direct => 0.0,
            Route::Merged(parts) => {
                self.inputs + kept + in_hand + (f64::from(parts) + 6.0) * self.results
            }
            Route::Cached(_) => 4.0 * self.inputs,
        };
        // Two outcomes and the buffer that one is gathered from; an input and its image.
        let compared = self.largest_input.min(MOST_COMPARED_INPUT_BYTES as f64);
        3.0 * self.results + 2.0 * compared + reference + route
    }
}

/// The most keys that the window leaves a query.
pub fn window(settings: &Settings) -> f64 {
    let right = (settings.is_causal().then_some(0)).or(settings.window_right);
    let both = settings.window_left.zip(right);
    both.map_or(f64::INFINITY, |(left, right)| {
        left as f64 + right as f64 + 1.0
    })
}

/// What a plan's workspace takes of the host's memory. A call that cannot be planned fails later.
pub fn workspace<T: AsRef<waveattn::Layout>>(
    device: &Device,
    inputs: &waveattn::Inputs<T>,
    options: &Options,
) -> f64 {
    let plan = (!is_real_gpu(device)).then(|| device.plan(inputs, options));
    (plan.and_then(Result::ok)).map_or(0.0, |plan| plan.workspace_bytes() as f64)
}

/// Fails unless `run` can compute the result, check it if asked, and write it to a file.
pub fn expect_room_to_run(case: &Case, device: &Device, checked: bool) -> Result<()> {
    limits::start()?;
    let sizes = Footprint::of(case)?;
    let copies = match device.id() {
        waveattn::DeviceId::Cpu => 0.0,
        _ => sizes.buffers(device),
    };
    let computing = copies + workspace(device, &case.inputs(), &case.settings.options());
    let (kept, in_hand) = sizes.reference();
    // The reference is kept twice: as it is, and with the file's expected values.
    let checking = if checked {
        kept + kept.max(in_hand)
    } else {
        0.0
    };
    let writing = 2.0 * sizes.results;
    let subject = format!("the call, whose out has shape {:?},", case.out_shape());
    limits::expect_room(
        subject,
        sizes.results + computing.max(checking).max(writing),
    )
}
