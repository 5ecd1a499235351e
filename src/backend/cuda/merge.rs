//! The launch that merges a call's splits.

use super::geometry::Geometry;
use super::module::{Function, parameter};
use crate::Result;
use crate::args::AttentionArgs;
use crate::backend::Handle;

/// As `kMergedColumns` in `cuda/support.cu`.
const THREAD_COLUMNS: u32 = 4;
/// With more, a warp would use half of each sector that it reads.
const MOST_LANES: u32 = 16;

/// Blocks that claimed no shared memory would all start on the few multiprocessors that attention
/// leaves idle, and queue there: 1 µs on an H100. So a multiprocessor's fair share of the blocks
/// claims this much in all, which is nearly half of what it has.
pub const CLAIMED_BYTES: u32 = 100 << 10;

pub struct SplitMerge(pub Function);

impl SplitMerge {
    /// # Safety
    /// The stream's last kernel fills the workspace for `args`, whose outputs outlive the run.
    pub unsafe fn launch(
        &self,
        stream: Handle,
        args: &AttentionArgs,
        geometry: &Geometry,
    ) -> Result<()> {
        let SplitMerge(function) = self;
        let lanes = (args.grid.splits as u32)
            .min(MOST_LANES)
            .next_power_of_two();
        let row_threads = (args.head_dim_v as u32).div_ceil(THREAD_COLUMNS) * lanes;
        let threads = u64::from(geometry.output_rows) * u64::from(row_threads);
        // There are fewer blocks than kilobytes in the workspace.
        let blocks = threads.div_ceil(function.threads.into()) as u32;
        let fair_share = blocks.div_ceil(function.context().info.compute_units.max(1));
        let function = function.with_shared_bytes(CLAIMED_BYTES / fair_share.max(1));
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { function.launch(stream, blocks, &mut [parameter(args), parameter(&lanes)]) }
    }
}
