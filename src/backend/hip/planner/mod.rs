//! The Radeon's limits, grids and launch.

mod estimate;
mod occupancy;

use self::estimate::Estimate;
use super::runtime::Radeon;
use crate::backend::Handle;
use crate::backend::gpu::{
    Architecture, Blocks, Entry, Function, Jobs, Prelude, Sizes, Tile, parameter,
};
use crate::kernels::args::{AttentionArgs, MOST_DECODE_QUERIES, MOST_POOL_BYTES, Rows};
use crate::kernels::radeon::{self, Kind, Variant};
use crate::kernels::table::{Kernel, Role};
use crate::problem::Problem;
use crate::{DType, DeviceInfo, Result};

/// What a lane moves in one instruction.
const WIDE_BYTES: i64 = 16;
/// Eight keys must lie within the reach of a buffer descriptor's 32-bit offsets.
const MAX_KEY_SPACING: i64 = 1 << 27;

/// Estimates this near cannot be told apart. `-turns` kernels then go first, since they leave LDS
/// the most to spare.
const DOUBT: f64 = 1.04;

/// One head's values for one token.
#[derive(Clone, Copy)]
struct Row {
    dtype: DType,
    width: i32,
    bytes: i64,
}

impl Row {
    fn new(dtype: DType, width: i32) -> Row {
        let elements = dtype.stored_width(width as usize).expect("whole blocks");
        let bytes = (elements * dtype.size()) as i64;
        Row {
            dtype,
            width,
            bytes,
        }
    }

    /// Whether a lane can move eight values at a time. Quantised ones may begin at any byte.
    fn is_wide_in(self, rows: &Rows) -> bool {
        let offsets = [rows.address as i64, rows.batch, rows.token, rows.head];
        let is_aligned = offsets.iter().all(|offset| offset % WIDE_BYTES == 0);
        rows.element == self.dtype.size() as i64
            && self.width % 8 == 0
            && (is_aligned || self.dtype.is_quantised())
    }
}

impl Architecture for Radeon {
    type Variant = Variant;
    /// The threads of a workgroup, which does one job.
    type Geometry = u32;

    const DEAL_MERGERS: u32 = 8;

    fn table(target: &str) -> &'static [Kernel<Variant>] {
        radeon::table(target)
    }

    fn suits(problem: &Problem, kernel: Entry<Self>) -> bool {
        let mut args = problem.args;
        args.out.element = args.dtype.size() as i64;
        match kernel.role {
            Role::Plain => problem.layouts.block_table.is_none() && Self::note_alignment(&mut args),
            Role::General => true,
            Role::Decode => Sizes::of(problem).queries <= MOST_DECODE_QUERIES,
        }
    }

    fn refusal(problem: &Problem) -> String {
        let sizes = format!(
            "head sizes {} and {}",
            problem.args.head_dim, problem.args.head_dim_v
        );
        match problem.schedule {
            Some(schedule) => format!("schedule {schedule} with {sizes}"),
            None => format!("{sizes}; the most is 576 for q and k, and 512 for v"),
        }
    }

    fn cost(problem: &Problem, kernel: Entry<Self>, device: &DeviceInfo) -> f64 {
        let is_rated = kernel.variant.share.is_some();
        let is_fit = is_rated && !occupancy::footprint(kernel, &device.target).spills;
        let Some(Ok((jobs, _))) = is_fit.then(|| Self::divide(problem, kernel, device)) else {
            return f64::INFINITY;
        };
        let cycles = Estimate::new(problem, kernel, device).cycles(jobs.bare().count, jobs.splits);
        // A few queries wait on memory, and each tile of rows reads the keys again.
        let sizes = Sizes::of(problem);
        let reads = match sizes.queries {
            ..=MOST_DECODE_QUERIES => sizes.rows_per_kv_head().div_ceil(kernel.rows.into()),
            _ => 1,
        };
        let doubt = if kernel.variant.kind == Kind::Turns {
            1.0
        } else {
            DOUBT
        };
        cycles * reads as f64 * doubt
    }

    fn divide(problem: &Problem, kernel: Entry<Self>, device: &DeviceInfo) -> Result<(Jobs, u32)> {
        let (sizes, stored_keys) = (Sizes::of(problem), problem.args.sequences.len_k as u64);
        let tile = Tile {
            streams: problem.args.heads_kv as u64,
            rows_per_query: sizes.heads_per_kv_head,
            rows: kernel.rows.into(),
            keys: kernel.tile_keys,
        };
        let splits = |jobs| Estimate::new(problem, kernel, device).best_splits(jobs);
        let mut jobs = Jobs::new(problem, device, &tile, splits)?;
        // Q and the output pass through the cache as well, and two groups overlap as they change.
        let head_bytes = stored_keys * sizes.key_bytes;
        jobs.limit_groups(device.cache_bytes.unwrap_or(0) / 4 / head_bytes.max(1));
        if kernel.is_general {
            // An even batch is then split as it would have been.
            let shares = jobs.count / tile.streams;
            Prelude::add_to(&mut jobs, problem, &tile, shares);
        }
        Ok((jobs, kernel.threads))
    }

    fn note_alignment(args: &mut AttentionArgs) -> bool {
        let [q_row, k_row, v_row, out_row] = [
            (args.dtype, args.head_dim),
            (args.k_dtype, args.head_dim),
            (args.v_dtype, args.head_dim_v),
            (args.dtype, args.head_dim_v),
        ]
        .map(|(dtype, width)| Row::new(dtype, width));
        if args.sequences.len_k <= 1 {
            // The stride of a single key is arbitrary, so it might as well be a regular one.
            args.k.token = k_row.bytes;
            args.v.token = v_row.bytes;
        }
        let is_regular = |rows: &Rows, row: Row| {
            row.is_wide_in(rows) && (row.bytes..MAX_KEY_SPACING).contains(&rows.token)
        };
        let all = &args.sequences;
        let is_small_pool = |rows: &Rows, row: Row| {
            let end = i64::from(all.pages)
                .saturating_mul(rows.batch)
                .saturating_add(row.bytes);
            row.is_wide_in(rows)
                && (0..1 << 24).contains(&rows.batch)
                && end <= MOST_POOL_BYTES.into()
        };
        let has_token_pages = all.page_size == 1
            && all.pages <= 1 << 24
            && all.block_table.column == size_of::<i32>() as i64
            && is_small_pool(&args.k, k_row)
            && is_small_pool(&args.v, v_row);
        let regular_kv = has_token_pages
            || is_regular(&args.k, k_row)
                && is_regular(&args.v, v_row)
                && args.sequences.page_size % 8 == 0;
        let (wide_q, wide_out) = (q_row.is_wide_in(&args.q), out_row.is_wide_in(&args.out));
        args.grid.wide_q = wide_q.into();
        args.grid.wide_k = k_row.is_wide_in(&args.k).into();
        args.grid.wide_v = v_row.is_wide_in(&args.v).into();
        args.grid.wide_out = wide_out.into();
        args.grid.regular_kv = regular_kv.into();
        wide_q && wide_out && regular_kv
    }

    unsafe fn launch(
        function: &Function<Self>,
        stream: Handle,
        args: &AttentionArgs,
        jobs: &Jobs,
        &threads: &u32,
    ) -> Result<()> {
        let mut args = *args;
        while let left @ 1.. = jobs.count as u32 - args.grid.first_workgroup as u32 {
            let blocks = Blocks::at_most(left, threads);
            // SAFETY: the kernel takes this struct, whose memory the caller vouches for.
            unsafe { function.launch(stream, blocks, &mut [parameter(&args)]) }?;
            args.grid.first_workgroup += blocks.count as i32;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
