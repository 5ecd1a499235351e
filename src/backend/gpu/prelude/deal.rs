//! Plans a [`Deal`], by which one long sequence among many short ones still fills the chip.

use crate::backend::gpu::jobs::MOST_JOBS;
use crate::backend::gpu::{Jobs, LEAST_SPLIT_KEYS, MOST_SPLIT_BYTES, Sizes, Tile};
use crate::kernels::args::{Deal, Job};
use crate::problem::Problem;

/// With room for fewer keys, no sequence is long enough to pay for two more launches.
const LEAST_CAPACITY: u64 = 2048;
/// One workgroup deals them all, and more would keep the rest of the chip waiting.
const MOST_UNITS: u64 = 1024;
/// Longer prompts gain more from the usual order, unless they may have many more keys than queries.
const MOST_UNITS_PER_SEQUENCE: u64 = 3;
const KEYS_PER_QUERY_IN_SERVING: u64 = 4;
/// A unit is split only above 5/4 of a share, so there are at most 8 splits for every 5 shares.
const SPLITS_PER_SHARE: f64 = 1.6;

/// An invariant sequence is cut by its own lengths alone: into splits of about this many keys, as far
/// as this many partial results allow.
const INVARIANT_SPLIT_KEYS: u32 = 1024;
const INVARIANT_PARTS: u64 = 2048;

/// How a deal cuts the keys, and the most that can come of it.
struct Rule {
    shares: u64,
    least_keys: u32,
    sequence_parts: u64,
    split_jobs: u64,
    parts: u64,
}

/// Replaces the jobs' own splits, if the call gains by that.
pub fn plan(problem: &Problem, tile: &Tile, jobs: &mut Jobs, shares: u64) -> Option<Deal> {
    let sizes = Sizes::of(problem);
    let units = jobs.bare().count / tile.streams;
    let rule = match problem.batch_invariant {
        true => invariant(problem, &sizes, jobs, units)?,
        false => balanced(problem, &sizes, jobs, units, shares)?,
    };
    let most_jobs = (units + rule.split_jobs).min(MOST_JOBS / tile.streams);
    let parts = rule.parts.min(MOST_JOBS).next_multiple_of(2);
    *jobs = Jobs {
        count: most_jobs * tile.streams,
        workspace_bytes: (parts * sizes.split_row_bytes) as usize,
        needs_workspace: problem.batch_invariant,
        ..jobs.bare()
    };
    Some(Deal {
        table: jobs.reserve((1 + most_jobs + units) as usize * size_of::<Job>()) as u64,
        units: units as i32,
        most_jobs: most_jobs as i32,
        shares: rule.shares as i32,
        least_tiles: rule.least_keys.div_ceil(tile.keys) as i32,
        sequence_parts: rule.sequence_parts as i32,
        parts: parts as i32,
    })
}

fn most_keys(problem: &Problem, sizes: &Sizes, jobs: &Jobs) -> u64 {
    (problem.args.sequences.len_k as u64).min(sizes.window + jobs.tile_rows)
}

fn balanced(
    problem: &Problem,
    sizes: &Sizes,
    jobs: &Jobs,
    units: u64,
    shares: u64,
) -> Option<Rule> {
    let (args, all) = (&problem.args, &problem.layouts);
    let tables = [&all.kv_lens, &all.kv_starts, &all.cu_seqlens_k];
    let is_ragged = sizes.batch > 1 && tables.iter().any(|table| table.is_some());
    let is_serving = units <= MOST_UNITS_PER_SEQUENCE * sizes.batch
        || sizes.keys >= KEYS_PER_QUERY_IN_SERVING * sizes.queries;
    let unit_rows = (jobs.tile_rows).min(args.sequences.len_q as u64 * sizes.heads_per_kv_head);
    let job_parts = args.heads_kv as u64 * unit_rows;
    let most_splits = MOST_SPLIT_BYTES / (job_parts * sizes.split_row_bytes).max(1);
    let shares = shares.min((most_splits as f64 / SPLITS_PER_SHARE) as u64);
    let most_keys = most_keys(problem, sizes, jobs);
    let gains = is_ragged
        && is_serving
        && shares > 1
        && most_keys >= LEAST_CAPACITY
        && units <= MOST_UNITS
        && problem.splits.is_none()
        // The device adds up the key tiles in `i32`.
        && units * (most_keys / u64::from(jobs.tile_keys) + 2) < 1 << 30;
    let split_jobs = (shares as f64 * SPLITS_PER_SHARE).ceil() as u64;
    gains.then(|| Rule {
        shares,
        least_keys: LEAST_SPLIT_KEYS as u32,
        sequence_parts: i32::MAX as u64,
        split_jobs,
        parts: split_jobs * job_parts,
    })
}

/// Gives none only if the device would split nothing, whatever the lengths.
fn invariant(problem: &Problem, sizes: &Sizes, jobs: &Jobs, units: u64) -> Option<Rule> {
    let is_known = !problem.has_packed_queries() && problem.layouts.q_lens.is_none();
    let least_rows = problem.args.heads_q as u64 * if is_known { sizes.queries } else { 1 };
    // A window need not begin with a tile.
    let keys = most_keys(problem, sizes, jobs) + u64::from(jobs.tile_keys);
    let splits =
        (keys.div_ceil(INVARIANT_SPLIT_KEYS.into())).min(INVARIANT_PARTS / least_rows.max(1));
    let units_of_a_query = sizes.heads_per_kv_head.div_ceil(jobs.tile_rows);
    (splits > 1 && problem.may_split()).then(|| Rule {
        shares: i32::MAX as u64,
        least_keys: INVARIANT_SPLIT_KEYS,
        sequence_parts: INVARIANT_PARTS,
        split_jobs: (units * splits)
            .min(sizes.batch * units_of_a_query * (INVARIANT_PARTS / problem.args.heads_q as u64)),
        parts: (sizes.output_rows * splits).min(sizes.batch * INVARIANT_PARTS),
    })
}
