//! Hopper's limits and launch.

use super::driver::Hopper;
use super::geometry::{Geometry, box_keys};
use super::tensor_map::{Source, TensorMaps, out_is_wide};
use crate::backend::Handle;
use crate::backend::gpu::{Architecture, Blocks, Entry, Function, Jobs, Sizes, parameter};
use crate::kernels::args::{
    AttentionArgs, MERGED_COLUMNS, MOST_MERGE_LANES, MOST_SURVEY_STRIPS, NO_FORM, Rows,
    UTILITY_THREADS,
};
use crate::kernels::hopper::{MOST_VALUE_COLUMNS, TABLE, Variant};
use crate::kernels::table::Kernel;
use crate::problem::Problem;
use crate::{DeviceInfo, Result};

impl Architecture for Hopper {
    type Variant = Variant;
    type Geometry = Geometry;

    const VALUE_COLUMNS_PER_LAUNCH: u32 = MOST_VALUE_COLUMNS;
    /// Blocks that claimed no shared memory would all start on the few multiprocessors that
    /// attention leaves idle, and queue there: 1 µs on an H100. So a multiprocessor's fair share
    /// of the blocks claims this much in all, which is nearly half of what it has.
    const MERGE_SHARED_BYTES: u32 = 100 << 10;
    const SURVEY_STRIPS: u32 = MOST_SURVEY_STRIPS;
    const DEAL_MERGERS: u32 = 4;

    fn table(_: &str) -> &'static [Kernel<Variant>] {
        &TABLE
    }

    fn suits(problem: &Problem, kernel: Entry<Self>) -> bool {
        let (args, packed_k) = (&problem.args, problem.layouts.cu_seqlens_k.is_some());
        let sources = Source::all(args, problem.has_packed_queries(), packed_k);
        kernel.is_general
            || args.head_dim_v % 8 == 0
                && sources.iter().all(Source::suits_tma)
                && box_keys(problem, kernel.tile_keys).is_some()
                && (!kernel.variant.latent || may_hold_values(args, kernel))
    }

    /// Then each sequence is one tile of rows in both, laid out alike.
    fn has_general_bits(problem: &Problem, kernel: Entry<Self>) -> bool {
        let rows = problem.args.sequences.len_q as u64 * Sizes::of(problem).heads_per_kv_head;
        kernel.is_general && rows <= kernel.rows.into()
    }

    fn rules_out_larger(kernel: Entry<Self>) -> bool {
        kernel.head_dim != 160
    }

    /// Blocks of 64 rows spread a small call over twice as many multiprocessors.
    fn favours_decode(problem: &Problem, kernel: Entry<Self>, device: &DeviceInfo) -> bool {
        Self::divide(problem, kernel, device).is_ok_and(|(_, geometry)| geometry.is_small)
    }

    fn refusal(problem: &Problem) -> String {
        match problem.schedule {
            Some(schedule) => format!("schedule {schedule}, which is a Radeon's"),
            None => format!(
                "head size {} in q and k; the most is 576",
                problem.args.head_dim
            ),
        }
    }

    /// A third consumer fills the gaps that two leave, so its rows come cheaper than theirs.
    fn cost(problem: &Problem, kernel: Entry<Self>, device: &DeviceInfo) -> f64 {
        const THREE_CONSUMERS_COST: f64 = 1.17;
        // What a turn costs besides its keys, in keys.
        const TURN_COST: u32 = 32;
        // No call has measured faster in a cluster, so those are left to tuning.
        if kernel.variant.cluster_size > 1 {
            return f64::INFINITY;
        }
        let rows_cost = match kernel.variant.consumers {
            3 => THREE_CONSUMERS_COST,
            _ => 1.0,
        };
        let turns =
            Self::divide(problem, kernel, device).map_or(f64::INFINITY, |(_, g)| g.estimate);
        let turn = (kernel.tile_keys + TURN_COST) * (kernel.head_dim + kernel.head_dim_v);
        turns * f64::from(turn) * rows_cost
    }

    fn divide(
        problem: &Problem,
        kernel: Entry<Self>,
        device: &DeviceInfo,
    ) -> Result<(Jobs, Geometry)> {
        Geometry::new(problem, kernel, device)
    }

    fn note_alignment(args: &mut AttentionArgs) -> bool {
        out_is_wide(args) && bound_sources(args).iter().all(Source::suits_tma)
    }

    fn suits_addresses(args: &AttentionArgs, kernel: Entry<Self>) -> bool {
        !kernel.variant.latent || args.v.address == args.k.address
    }

    unsafe fn launch(
        function: &Function<Self>,
        stream: Handle,
        args: &AttentionArgs,
        jobs: &Jobs,
        geometry: &Geometry,
    ) -> Result<()> {
        let (hopper, mut args, mut tiling) =
            (&function.context().driver, *args, geometry.tiling(jobs));
        let [q, k, v] = bound_sources(&args);
        args.grid.wide_q = q.suits_tma().into();
        args.grid.wide_k = k.suits_tma().into();
        args.grid.wide_v = v.suits_tma().into();
        args.grid.wide_out = out_is_wide(&args).into();
        let mut maps = TensorMaps::default();
        let [heads, tokens] = [tiling.packed_heads, tiling.group_tokens].map(|count| count as u32);
        if tiling.box_keys > 0 && [q, k, v].iter().all(Source::suits_tma) {
            maps.q = q.encode(hopper, heads, tokens)?;
            maps.k = k.encode(hopper, 1, tiling.box_keys as u32)?;
            maps.v = v.encode(hopper, 1, tiling.box_keys as u32)?;
        } else {
            tiling.box_keys = 0;
        }
        if let Some(offset) = geometry.flush_offset.filter(|_| args.grid.workspace != 0) {
            tiling.flushed_sums = args.grid.workspace + offset as u64;
            tiling.flush_span = geometry.flush_steps as i32 * tiling.stride;
        }
        let mut blocks = geometry.blocks;
        blocks.is_dependent = jobs.prelude.is_some();
        let mask = Source::mask(&args);
        if tiling.stages_mask != 0 && tiling.box_keys > 0 && mask.suits_tma() {
            maps.mask = mask.encode_mask(hopper, [jobs.tile_keys, heads, tokens])?;
        } else {
            (tiling.stages_mask, tiling.masked_form) = (0, NO_FORM);
        }
        if tiling.stages_mask != 0 || tiling.box_keys == 0 {
            let (stages, bytes) = geometry.variant.shortened(tiling.stages_mask != 0);
            (tiling.key_stages, blocks.shared_bytes) = (stages as i32, bytes);
        }
        let mut parameters = [parameter(&maps), parameter(&args), parameter(&tiling)];
        // SAFETY: the workspace is as large as the jobs ask, and the parameters are the kernel's.
        unsafe { function.launch(stream, blocks, &mut parameters) }
    }

    fn merge_blocks(args: &AttentionArgs, rows: u32, device: &DeviceInfo) -> Blocks {
        // Lanes share out a row's splits only while all threads can run at once.
        const RESIDENT_THREADS: u64 = 1024;
        let parts = u64::from(rows) * u64::from((args.head_dim_v as u32).div_ceil(MERGED_COLUMNS));
        let room = RESIDENT_THREADS * u64::from(device.compute_units) / parts.max(1);
        let wanted = (args.grid.splits as u32).min(MOST_MERGE_LANES);
        let lanes = u64::from(wanted.next_power_of_two()).min(1 << room.max(1).ilog2());
        // There are fewer blocks than kilobytes in the workspace.
        let count = (parts * lanes).div_ceil(UTILITY_THREADS.into()) as u32;
        let fair_share = count.div_ceil(device.compute_units.max(1));
        Blocks {
            count,
            threads: UTILITY_THREADS,
            shared_bytes: Self::MERGE_SHARED_BYTES / fair_share.max(1),
            is_dependent: true,
        }
    }
}

/// Whether V is laid out as a view of K's first columns would be. A V as wide as K says nothing,
/// since any two such tensors have the same strides.
fn may_hold_values(args: &AttentionArgs, kernel: Entry<Hopper>) -> bool {
    let strides = |rows: Rows| Rows { address: 0, ..rows };
    strides(args.v) == strides(args.k)
        && args.head_dim as u32 > MOST_VALUE_COLUMNS
        && args.head_dim_v < args.head_dim
        && args.head_dim_v as u32 <= kernel.head_dim_v
}

fn bound_sources(args: &AttentionArgs) -> [Source; 3] {
    let all = &args.sequences;
    Source::all(
        args,
        all.cu_seqlens_q.address != 0,
        all.cu_seqlens_k.address != 0,
    )
}
