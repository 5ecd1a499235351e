//! How one kernel covers a problem: its jobs, their order and its workspace. Pure functions.

use super::forms::with_forms;
use crate::backend::gpu::{Blocks, Jobs, Prelude, Sizes, Tile};
use crate::kernels::args::{Divisor, FAR, MOST_DECODE_QUERIES, Tiling};
use crate::kernels::hopper::Variant;
use crate::kernels::table::Kernel;
use crate::problem::Problem;
use crate::{DType, DeviceInfo, Result};

/// A box must cover whole repeats of the swizzle.
const BOX_KEYS_MULTIPLE: u32 = 8;

// The cost model's unit is the time that a block spends on one tile of keys, which the kernels'
// shapes keep near a microsecond.
const LATENT_TILE_TIME: f64 = 2.0;
const JOB_OVERHEAD: f64 = 1.0;
const MERGE_OVERHEAD: f64 = 3.0;
const MERGED_BYTES_PER_UNIT: f64 = 1e6;

/// A deal pays for its two launches where a job could otherwise take this long.
const LEAST_DEALT_TIME: f64 = 16.0;

/// Finding a job takes about as long as this many tiles.
const LEAD_STEPS: i32 = 2;

/// A call is small if it has one round of jobs, none with more tiles than this.
const SMALL_TILES: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// Without what depends on the workspace. `box_keys` is 0 if the pages are too small for TMA.
    tiling: Tiling,
    pub blocks: Blocks,
    /// Where in the workspace long jobs flush their sums, if there are any.
    pub flush_offset: Option<usize>,
    pub flush_steps: u32,
    pub variant: Variant,
    /// A rough time, in the cost model's unit.
    pub estimate: f64,
    /// Whether its time is mostly latency.
    pub is_small: bool,
}

impl Geometry {
    pub fn new(
        problem: &Problem,
        kernel: &Kernel<Variant>,
        device: &DeviceInfo,
    ) -> Result<(Jobs, Geometry)> {
        let (args, layouts, mut sizes) = (&problem.args, &problem.layouts, Sizes::of(problem));
        let variant = &kernel.variant;
        if variant.latent {
            sizes.key_bytes = args.head_dim as u64 * args.dtype.size() as u64;
        }
        let [row_groups, cluster_size] =
            [variant.row_groups(), variant.cluster_size].map(u64::from);
        // A row's bits depend on the other rows of its warp, so invariant tiles ignore the lengths.
        let queries = if problem.batch_invariant {
            1
        } else {
            sizes.queries
        };
        let most_tokens = args.sequences.len_q.max(1) as u64;
        let packed_heads = packed_heads(sizes.heads_per_kv_head, queries, variant);
        let group_tokens = most_tokens.min(u64::from(variant.group_rows()) / packed_heads);
        // A cluster's blocks have the same tokens where they can, and so see the same keys.
        let (job_heads, tile_tokens) =
            match (sizes.heads_per_kv_head / packed_heads).is_multiple_of(cluster_size) {
                true => (packed_heads * cluster_size, group_tokens * row_groups),
                false => (packed_heads, group_tokens * row_groups * cluster_size),
            };
        let head_packs = args.heads_q as u64 / job_heads;
        let tiles_each = sizes.queries.div_ceil(tile_tokens);
        let tables = [
            &layouts.cu_seqlens_q,
            &layouts.cu_seqlens_k,
            &layouts.q_lens,
            &layouts.kv_lens,
            &layouts.kv_starts,
        ];
        let is_ragged = sizes.batch > 1 && tables.iter().any(|table| table.is_some());
        let has_left_edge = -i64::from(args.band.lower) < sizes.keys as i64;
        let skips_first_keys = has_left_edge || layouts.kv_starts.is_some();
        // Whether the band gives a sequence's tiles of queries different numbers of keys.
        let is_banded =
            tiles_each > 1 && (has_left_edge || i64::from(args.band.upper) < sizes.keys as i64);
        let longest_span = sizes.keys.min(sizes.window + tile_tokens);
        // Under a causal mask, each tile of queries sees `tile_tokens` keys more than the one before.
        let causal_span =
            sizes.keys.saturating_sub(sizes.queries) + (tiles_each + 1) * tile_tokens / 2;
        let mean_span = longest_span.min(if is_banded { causal_span } else { u64::MAX });
        let load = Load {
            jobs: (tiles_each * sizes.batch).saturating_mul(head_packs),
            tiles: longest_span.div_ceil(variant.tile_keys.into()),
            mean_tiles: mean_span as f64 / f64::from(variant.tile_keys),
            tile_time: if variant.latent {
                LATENT_TILE_TIME
            } else {
                1.0
            },
            clusters: (u64::from(device.compute_units) / cluster_size).max(1),
            split_bytes: sizes.output_rows.saturating_mul(sizes.split_row_bytes),
            is_uneven: is_banded || is_ragged,
        };
        let tile = Tile {
            streams: head_packs,
            rows_per_query: 1,
            rows: tile_tokens,
            keys: variant.tile_keys,
        };
        let mut jobs = Jobs::new(problem, device, &tile, |_| load.best_splits())?;
        let (streams, even_splits, needs_workspace) =
            (jobs.streams, jobs.splits, jobs.needs_workspace);
        // Packed keys may all be one sequence's, which matters only in decode.
        let most_tiles = match sizes.queries {
            ..=MOST_DECODE_QUERIES => {
                sizes.window.min(args.sequences.len_k as u64) / u64::from(tile.keys)
            }
            _ => load.tiles,
        };
        // An even batch is split as it would have been. Where that is not at all, finer shares than
        // these cost more in partial results than they gain.
        let shares = match (most_tiles / even_splits) as f64 * load.tile_time >= LEAST_DEALT_TIME {
            true if even_splits > 1 => load.jobs * even_splits / head_packs,
            true => load.jobs.min(3 * load.clusters / 2).div_ceil(head_packs),
            false => 1,
        };
        Prelude::add_to(&mut jobs, problem, &tile, shares);
        let is_uneven = load.is_uneven || jobs.prelude.is_some();

        let streams_per_kv_head = sizes.heads_per_kv_head / job_heads;
        // The few latent jobs that share their keys run side by side, and keep in step.
        let reads_keys_once = tiles_each == 1 && (streams_per_kv_head == 1 || variant.latent);
        let group_limit = match (tiles_each, is_uneven) {
            // Nothing is read twice, and neighbouring heads are neighbours in memory.
            (1, _) => streams,
            (_, false) => streams_per_kv_head,
            (_, true) => streams_per_kv_head * heads_in_cache(&sizes, device),
        };
        jobs.limit_groups(group_limit);
        let (count, group_streams) = (jobs.count, jobs.group_streams);
        // Even jobs take as many rounds on fewer blocks, and a full last round keeps memory busy.
        let clusters = match is_uneven {
            true => count.min(load.clusters),
            false => count.div_ceil(count.div_ceil(load.clusters).max(1)),
        };
        let blocks = clusters * cluster_size;
        if is_uneven && count > load.clusters {
            jobs.counter_offset = Some(jobs.reserve(size_of::<i32>()));
            jobs.prelude.get_or_insert(Prelude::Counter);
        }
        let run_keys = run_keys(kernel.dtype);
        let flush_steps = run_keys.div_ceil(tile.keys);
        let most_keys =
            (args.sequences.len_k as u64).min(sizes.window + tile_tokens + u64::from(tile.keys));
        let flushes =
            most_keys.div_ceil(tile.keys.into()).div_ceil(jobs.splits) > flush_steps.into();
        // A tile or two more do no harm.
        jobs.needs_workspace |= needs_workspace || most_keys > u64::from(run_keys + 2 * tile.keys);
        let starts_at_first_key = !problem.has_packed_queries()
            && !skips_first_keys
            && !matches!(jobs.prelude, Some(Prelude::Survey(_)));
        let geometry = Geometry {
            tiling: Tiling {
                flush_span: FAR,
                streams: streams as i32,
                group_streams: Divisor::new(group_streams),
                last_group_streams: Divisor::new(streams.saturating_sub(1) % group_streams + 1),
                splits: Divisor::new(even_splits),
                query_tiles: Divisor::new(jobs.query_tiles),
                head_packs: Divisor::new(head_packs),
                heads_per_kv_head: Divisor::new(sizes.heads_per_kv_head),
                packed_heads: packed_heads as i32,
                packed_heads_reciprocal: (1_u64 << 16).div_ceil(packed_heads) as i32,
                group_tokens: group_tokens as i32,
                box_keys: box_keys(problem, variant.tile_keys).unwrap_or(0) as i32,
                evicts_keys_first: (reads_keys_once && is_brief(problem, &sizes, device)).into(),
                starts_at_first_key: starts_at_first_key.into(),
                lead: LEAD_STEPS,
                key_stages: variant.key_stages as i32,
                ..with_forms(problem, variant)
            },
            blocks: Blocks {
                count: blocks as u32,
                threads: kernel.threads,
                shared_bytes: variant.shared_bytes(),
                is_dependent: false,
            },
            flush_steps,
            variant: *variant,
            flush_offset: flushes
                .then(|| jobs.reserve(blocks as usize * variant.flush_bytes() as usize)),
            estimate: load.time(even_splits),
            is_small: load.is_small(),
        };
        Ok((jobs, geometry))
    }

    /// For the planned jobs, or their bare form.
    pub fn tiling(&self, jobs: &Jobs) -> Tiling {
        let group_jobs = jobs
            .group_streams
            .saturating_mul(jobs.query_tiles * jobs.splits);
        let (splits, stride) = match jobs.prelude {
            Some(Prelude::Deal(_)) => (self.tiling.splits, 1),
            Some(Prelude::Survey(_)) => (Divisor::new(jobs.splits), 1),
            Some(Prelude::Counter) | None => (Divisor::new(jobs.splits), jobs.splits as i32),
        };
        Tiling {
            jobs: jobs.count as i32,
            group_jobs: Divisor::new(group_jobs),
            splits,
            stride,
            ..self.tiling
        }
    }
}

/// How many heads share a tile: as many as leave the fewest tiles.
fn packed_heads(sharing: u64, queries: u64, variant: &Variant) -> u64 {
    let [rows, row_groups] = [variant.group_rows(), variant.row_groups()].map(u64::from);
    let tiles = |&heads: &u64| sharing / heads * queries.div_ceil(rows / heads * row_groups);
    let divisors = (1..=rows)
        .rev()
        .filter(|&heads| sharing.is_multiple_of(heads));
    divisors.min_by_key(tiles).unwrap_or(1)
}

/// The keys that one copy moves: a tile's or all there are, or with pages the most that divide a
/// tile and never straddle two pages, if TMA can copy so few.
pub fn box_keys(problem: &Problem, tile_keys: u32) -> Option<u32> {
    let sequences = &problem.args.sequences;
    let page_size = sequences.page_size as u32;
    if page_size == 0 {
        return Some((sequences.len_k as u32).clamp(1, tile_keys));
    }
    (1..=tile_keys / BOX_KEYS_MULTIPLE)
        .rev()
        .map(|multiple| multiple * BOX_KEYS_MULTIPLE)
        .find(|&keys| tile_keys.is_multiple_of(keys) && page_size.is_multiple_of(keys))
}

/// The keys from one flush to the next. Tensor cores lose up to 2⁻²⁶ of a sum on each key, and on this
/// many that is half the bias bound.
fn run_keys(dtype: DType) -> u32 {
    match dtype {
        DType::F16 => 4096,
        DType::Bf16 => 32768,
        _ => unreachable!("no kernel has this type"),
    }
}

/// Hopper's L2 cache is two halves that each keep a copy of what all blocks read.
fn heads_in_cache(sizes: &Sizes, device: &DeviceInfo) -> u64 {
    (device.cache_bytes.unwrap_or(0) / 3 / (sizes.keys * sizes.key_bytes).max(1)).max(1)
}

/// Keys that are evicted first spare the cache's other lines, and the wait while dirty ones are
/// written back. On an H100 that gains 3 µs on 128 MiB, but loses 6 µs on 512 MiB.
fn is_brief(problem: &Problem, sizes: &Sizes, device: &DeviceInfo) -> bool {
    let heads = sizes.batch * problem.args.heads_kv as u64;
    let bytes = heads.saturating_mul(sizes.keys.min(sizes.window) * sizes.key_bytes);
    bytes <= 5 * device.cache_bytes.unwrap_or(0)
}

/// A call before its keys are split.
struct Load {
    jobs: u64,
    /// Of the longest job.
    tiles: u64,
    mean_tiles: f64,
    tile_time: f64,
    /// How many jobs run at once. A block by itself counts as a cluster.
    clusters: u64,
    /// The partial results of one split.
    split_bytes: u64,
    is_uneven: bool,
}

impl Load {
    fn time(&self, splits: u64) -> f64 {
        let rounds = self.jobs as f64 * splits as f64 / self.clusters as f64;
        // Short jobs fill the gaps that a last round of long ones would leave.
        let (rounds, tiles) = match self.is_uneven && rounds > 2.0 {
            true => (rounds, self.mean_tiles / splits as f64),
            false => (rounds.ceil(), self.tiles.div_ceil(splits) as f64),
        };
        let merge = match splits {
            1 => 0.0,
            _ => MERGE_OVERHEAD + splits as f64 * self.split_bytes as f64 / MERGED_BYTES_PER_UNIT,
        };
        rounds * (tiles * self.tile_time + JOB_OVERHEAD) + merge
    }

    fn is_small(&self) -> bool {
        // The short jobs of an uneven call can follow each other.
        let room = self.clusters + if self.is_uneven { self.clusters / 2 } else { 0 };
        self.jobs <= room && self.tiles <= SMALL_TILES
    }

    fn best_splits(&self) -> u64 {
        let most = (4 * self.clusters / self.jobs.max(1)).min(self.tiles / 2);
        (1..=most)
            .min_by(|&a, &b| self.time(a).total_cmp(&self.time(b)))
            .unwrap_or(1)
    }
}
