//! Hopper's limits and launch.

use super::codes::{self, Codes, Copying};
use super::driver::Hopper;
use super::geometry::{Geometry, box_keys};
use super::tensor_map::{Source, TensorMaps, out_is_wide};
use crate::backend::Handle;
use crate::backend::gpu::{Architecture, Blocks, Entry, Function, Jobs, Sizes, parameter};
use crate::kernels::args::{
    AttentionArgs, MERGED_COLUMNS, MOST_MERGE_LANES, MOST_SURVEY_STRIPS, NO_FORM, Rows, Tiling,
    UTILITY_THREADS,
};
use crate::kernels::hopper::{MOST_VALUE_COLUMNS, TABLE, Variant};
use crate::kernels::table::Kernel;
use crate::problem::Problem;
use crate::{DType, DeviceInfo, Result};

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
        kernel.is_general && !kernel.is_mixed && rows <= kernel.rows.into()
    }

    fn rules_out_larger(kernel: Entry<Self>) -> bool {
        kernel.head_dim != 160
    }

    /// Blocks of 64 rows spread a small call over twice as many multiprocessors.
    fn favours_decode(problem: &Problem, kernel: Entry<Self>, device: &DeviceInfo) -> bool {
        // A direct kernel's tile of rows costs a fraction of what an expanded tile of keys does.
        const DIRECT_TILES: u64 = 2;
        if kernel.variant.is_direct() {
            return Sizes::of(problem).rows_per_kv_head() <= DIRECT_TILES * u64::from(kernel.rows);
        }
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
        if tiling.has_factors != 0 {
            args.scale = 1.0;
        }
        let (mut maps, code_bytes) =
            describe_loads(hopper, &mut args, &mut tiling, &geometry.variant)?;
        if let Some(offset) = geometry.flush_offset.filter(|_| args.grid.workspace != 0) {
            tiling.flushed_sums = args.grid.workspace + offset as u64;
            tiling.flush_span = geometry.flush_steps as i32 * tiling.stride;
        }
        let mut blocks = geometry.blocks;
        blocks.is_dependent = jobs.prelude.is_some();
        let mask = Source::mask(&args);
        let [heads, tokens] = [tiling.packed_heads, tiling.group_tokens].map(|count| count as u32);
        if tiling.stages_mask != 0 && tiling.box_keys > 0 && mask.suits_tma() {
            maps.mask = mask.encode_mask(hopper, [jobs.tile_keys, heads, tokens])?;
        } else {
            (tiling.stages_mask, tiling.masked_form) = (0, NO_FORM);
        }
        if tiling.stages_mask != 0 || tiling.box_keys == 0 {
            let (stages, bytes) = geometry.variant.shortened(tiling.stages_mask != 0);
            (tiling.key_stages, blocks.shared_bytes) = (stages as i32, bytes);
        }
        blocks.shared_bytes += code_bytes;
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

/// Tells the kernel how to move each tensor at its bound address: by TMA if all allow that, or else by
/// gathering. Returns the maps, and the shared memory for codes.
fn describe_loads(
    hopper: &Hopper,
    args: &mut AttentionArgs,
    tiling: &mut Tiling,
    variant: &Variant,
) -> Result<(TensorMaps, u32)> {
    let ([q, k, v], is_packed) = (
        bound_sources(args),
        args.sequences.cu_seqlens_k.address != 0,
    );
    let sides = [(k, args.k_dtype), (v, args.v_dtype)]
        .map(|(rows, dtype)| (rows, Codes::of(rows, dtype, is_packed, variant)));
    [args.grid.wide_k, args.grid.wide_v] =
        sides.map(|(rows, codes)| codes.map_or(rows.suits_tma(), |c| c.is_wide()).into());
    [args.grid.wide_q, args.grid.wide_out] = [q.suits_tma(), out_is_wide(args)].map(i32::from);
    let copying = sides.map(|(rows, codes)| match codes {
        Some(codes) => codes.copying(),
        None => rows.suits_tma().then_some(Copying::Boxes(rows)),
    });
    // The kernel reads `f32` queries itself.
    let has_floats = args.dtype == DType::F32;
    let uses_tma =
        tiling.box_keys > 0 && (has_floats || q.suits_tma()) && copying.iter().all(Option::is_some);
    let (rings, code_bytes) = codes::rings(sides.map(|side| side.1), uses_tma, variant);
    [tiling.key_codes, tiling.value_codes] = rings;
    let mut maps = TensorMaps::default();
    if !uses_tma {
        tiling.box_keys = 0;
        return Ok((maps, code_bytes));
    }
    if !has_floats {
        maps.q = q.encode(
            hopper,
            tiling.packed_heads as u32,
            tiling.group_tokens as u32,
        )?;
    }
    for ((maps, copying), ring) in [&mut maps.k, &mut maps.v]
        .into_iter()
        .zip(copying)
        .zip(rings)
    {
        if let Some(Copying::Boxes(source)) = copying {
            *maps = match ring.pitch {
                0 => source.encode(hopper, 1, tiling.box_keys as u32),
                pitch => source.encode_codes(hopper, pitch as u32, tiling.box_keys as u32),
            }?;
        }
    }
    Ok((maps, code_bytes))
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
