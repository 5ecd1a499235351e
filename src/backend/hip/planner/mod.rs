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
use crate::{DeviceInfo, Result};

/// What a lane moves in one instruction.
const WIDE_BYTES: i64 = 16;
const ELEMENT_BYTES: i64 = 2;
/// Eight keys must lie within the reach of a buffer descriptor's 32-bit offsets.
const MAX_KEY_SPACING: i64 = 1 << 27;

/// Estimates this near cannot be told apart. `-turns` kernels then go first, since they leave LDS
/// the most to spare.
const DOUBT: f64 = 1.04;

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
        args.out.element = ELEMENT_BYTES;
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
        let (head_dim, head_dim_v) = (i64::from(args.head_dim), i64::from(args.head_dim_v));
        if args.sequences.len_k <= 1 {
            // The stride of a single key is arbitrary, so it might as well be a regular one.
            args.k.token = head_dim * ELEMENT_BYTES;
            args.v.token = head_dim_v * ELEMENT_BYTES;
        }
        let is_wide = |rows: &Rows, width: i64| {
            let offsets = [
                rows.address as i64,
                rows.batch,
                rows.token,
                rows.head,
                width * ELEMENT_BYTES,
            ];
            rows.element == ELEMENT_BYTES && offsets.iter().all(|offset| offset % WIDE_BYTES == 0)
        };
        let is_regular = |rows: &Rows, width: i64| {
            is_wide(rows, width) && (width * ELEMENT_BYTES..MAX_KEY_SPACING).contains(&rows.token)
        };
        let all = &args.sequences;
        let is_small_pool = |rows: &Rows, width: i64| {
            let end = i64::from(all.pages)
                .saturating_mul(rows.batch)
                .saturating_add(width * ELEMENT_BYTES);
            is_wide(rows, width)
                && (0..1 << 24).contains(&rows.batch)
                && end <= MOST_POOL_BYTES.into()
        };
        let has_token_pages = all.page_size == 1
            && all.pages <= 1 << 24
            && all.block_table.column == size_of::<i32>() as i64
            && is_small_pool(&args.k, head_dim)
            && is_small_pool(&args.v, head_dim_v);
        let regular_kv = has_token_pages
            || is_regular(&args.k, head_dim)
                && is_regular(&args.v, head_dim_v)
                && args.sequences.page_size % 8 == 0;
        let (wide_q, wide_out) = (is_wide(&args.q, head_dim), is_wide(&args.out, head_dim_v));
        args.grid.wide_q = wide_q.into();
        args.grid.wide_k = is_wide(&args.k, head_dim).into();
        args.grid.wide_v = is_wide(&args.v, head_dim_v).into();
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
