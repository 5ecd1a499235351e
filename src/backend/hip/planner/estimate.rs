//! A rough count of the cycles that a call takes, from which the kernel and the splits are chosen.
//! Its figures are fitted to the timing model, on grids of 1 to 12 workgroups a WGP.

use super::occupancy::{Occupancy, RegisterFile, footprint};
use crate::DeviceInfo;
use crate::backend::gpu::{Entry, LEAST_SPLIT_KEYS, MOST_SPLIT_BYTES, Sizes};
use crate::backend::hip::runtime::Radeon;
use crate::kernels::radeon::is_gfx12;
use crate::kernels::table::Role;
use crate::problem::Problem;

struct Generation {
    wmma_cycles: f64,
    /// With `w` waves a SIMD takes `hypot(w, this)` times as long as each would at its full rate.
    waves_to_hide_latency: f64,
    /// What a job's start and end cost, in keys for each of a wave's rows.
    overhead_keys: f64,
}

const GFX11: Generation = Generation {
    wmma_cycles: 32.0,
    waves_to_hide_latency: 1.1,
    overhead_keys: 2.5,
};

const GFX12: Generation = Generation {
    wmma_cycles: 16.0,
    waves_to_hide_latency: 1.85,
    overhead_keys: 5.0,
};

/// The model needs less, but a card's DRAM may want more loads in flight than it does.
const DECODE_WAVES_TO_HIDE_LATENCY: f64 = 1.0;
/// Stands in for a kernel's own share, where that only sets its splits.
const TYPICAL_SHARE: f64 = 0.6;
/// The launch and the latency of the merge.
const MERGE_CYCLES: f64 = 12_000.0;
/// About what DRAM gives a compute unit, on any Radeon.
const BYTES_PER_CYCLE: f64 = 3.0;
/// Splits must gain this much to be worth a workspace.
const LEAST_GAIN: f64 = 1.03;
/// With more workgroups than this for each host, one more or less hardly matters.
const LONGEST_QUEUE: u64 = 24;

/// One kernel on one call.
pub struct Estimate {
    kernel: Entry<Radeon>,
    sizes: Sizes,
    compute_units: u64,
    occupancy: Occupancy,
    /// What a wave takes for a key on a SIMD that never waits.
    cycles_per_key: f64,
    waves_to_hide_latency: f64,
    overhead_keys: f64,
    mean_keys: u64,
    most_keys: u64,
}

impl Estimate {
    pub fn new(problem: &Problem, kernel: Entry<Radeon>, device: &DeviceInfo) -> Self {
        let (variant, sizes, target) = (&kernel.variant, Sizes::of(problem), &*device.target);
        let generation = if is_gfx12(target) { &GFX12 } else { &GFX11 };
        let footprint = footprint(kernel, target);
        // The kernel's share was modelled on a large register file, filled.
        let full = Occupancy::of(kernel, footprint, RegisterFile::Large);
        let waves = (full.workgroups_per_host * u64::from(variant.waves)) as f64
            / full.simds_per_host() as f64;
        let share = variant.share.unwrap_or(TYPICAL_SHARE)
            * (waves.hypot(generation.waves_to_hide_latency) / waves);
        let (work, waves_to_hide_latency) = match kernel.role {
            // It waits on memory, of which a SIMD has half a compute unit's share.
            Role::Decode => (
                sizes.key_bytes as f64 / (BYTES_PER_CYCLE / 2.0),
                DECODE_WAVES_TO_HIDE_LATENCY,
            ),
            _ => {
                let wmmas = f64::from(kernel.rows * (kernel.head_dim + kernel.head_dim_v)) / 4096.0;
                (
                    wmmas * generation.wmma_cycles / share,
                    generation.waves_to_hide_latency,
                )
            }
        };
        let [first, middle, last] = visible_keys(problem, &sizes);
        Estimate {
            kernel,
            sizes,
            compute_units: device.compute_units.into(),
            occupancy: Occupancy::of(kernel, footprint, RegisterFile::of(target)),
            cycles_per_key: work / f64::from(variant.waves),
            waves_to_hide_latency,
            overhead_keys: generation.overhead_keys * f64::from(variant.wave_rows),
            mean_keys: middle,
            most_keys: first.max(middle).max(last),
        }
    }

    fn hosts(&self) -> u64 {
        (self.compute_units).div_ceil(self.occupancy.compute_units_per_host)
    }

    /// `jobs` counts them unsplit.
    pub fn best_splits(&self, jobs: u64) -> u64 {
        let filling = |workgroups_per_host: u64| {
            let splits = workgroups_per_host * self.hosts() / jobs.max(1);
            splits.min(self.most_keys / LEAST_SPLIT_KEYS).max(1)
        };
        let split_bytes = self
            .sizes
            .output_rows
            .saturating_mul(self.sizes.split_row_bytes);
        let most = (MOST_SPLIT_BYTES / split_bytes.max(1)).max(1);
        let choices = (0..=LONGEST_QUEUE).map(|queue| filling(queue).min(most));
        (choices.min_by_key(|&splits| self.cycles(jobs, splits) as u64)).unwrap_or(1)
    }

    /// The time of the busiest host.
    pub fn cycles(&self, jobs: u64, splits: u64) -> f64 {
        let (variant, resident) = (&self.kernel.variant, self.occupancy.workgroups_per_host);
        // A wave with no rows skips the arithmetic.
        let rows = (self.sizes.rows_per_kv_head()).next_multiple_of(variant.wave_rows.into());
        let busy = f64::from(variant.waves) * (rows as f64 / f64::from(self.kernel.rows)).min(1.0);
        let cycles_per_key = |workgroups: u64| {
            let waves = workgroups as f64 * busy / self.occupancy.simds_per_host() as f64;
            self.cycles_per_key * waves.hypot(self.waves_to_hide_latency)
        };
        let queue = (jobs * splits).div_ceil(self.hosts()).max(1);
        let (full_rounds, last_round) = ((queue - 1) / resident, (queue - 1) % resident + 1);
        let keys = (self.mean_keys / splits).next_multiple_of(variant.tile_keys.into()) as f64
            + self.overhead_keys;
        let rounds = full_rounds as f64 * cycles_per_key(resident) + cycles_per_key(last_round);
        // The longest job is left to finish alone.
        let excess = ((self.most_keys - self.mean_keys) / splits) as f64 * cycles_per_key(1);
        let attention = keys * rounds + excess;
        if splits == 1 {
            return attention;
        }
        let bytes = 2.0 * (splits * self.sizes.split_row_bytes) as f64;
        let bytes_per_cycle = BYTES_PER_CYCLE * self.compute_units as f64;
        let traffic = self.sizes.output_rows as f64 * bytes / bytes_per_cycle;
        LEAST_GAIN * (attention + MERGE_CYCLES + traffic)
    }
}

/// How many keys a sequence's first, middle and last query see.
fn visible_keys(problem: &Problem, sizes: &Sizes) -> [u64; 3] {
    let (band, queries, keys) = (problem.args.band, sizes.queries as i64, sizes.keys as i64);
    let first = i64::from(band.bottom_right) * (keys - queries);
    [first, first + queries / 2, first + queries - 1].map(|base| {
        let edge = |distance: i32| (base + i64::from(distance)).clamp(0, keys);
        (edge(band.upper + 1) - edge(band.lower)).max(0) as u64
    })
}
