//! Launches a planned call.

use std::sync::Arc;

use super::architecture::{Architecture, Entry};
use super::driver::{Blocks, Driver, parameter};
use super::jobs::Jobs;
use super::module::Function;
use crate::Result;
use crate::backend::{Handle, Prepared};
use crate::kernels::args::AttentionArgs;

/// One kernel's way through a call.
pub struct Launch<A: Architecture> {
    pub kernel: Entry<A>,
    pub function: Arc<Function<A>>,
    pub jobs: Jobs,
    pub geometry: A::Geometry,
    pub prelude: Option<Function<A>>,
    /// Present if the prelude is a deal.
    pub merge_dealt: Option<Function<A>>,
}

pub struct PreparedCall<A: Architecture> {
    pub chosen: Launch<A>,
    /// Present if the chosen kernel is plain: addresses are known only at the launch.
    pub general_twin: Option<Launch<A>>,
    pub merge_splits: Arc<Function<A>>,
    /// Present if the call has `q_lens`.
    pub clear_spare_rows: Option<Function<A>>,
}

impl<A: Architecture> PreparedCall<A> {
    fn jobs(&self) -> impl Iterator<Item = &Jobs> {
        let launches = self.general_twin.iter().chain([&self.chosen]);
        launches.map(|launch| &launch.jobs)
    }
}

impl<A: Architecture> Prepared for PreparedCall<A> {
    fn workspace_bytes(&self) -> usize {
        (self.jobs()).fold(0, |bytes, jobs| bytes.max(jobs.workspace_bytes))
    }

    fn needs_workspace(&self) -> bool {
        (self.jobs()).any(|jobs| jobs.needs_workspace && jobs.workspace_bytes != 0)
    }

    unsafe fn launch(&self, stream: Handle, mut args: AttentionArgs) -> Result<&'static str> {
        let suits = A::note_alignment(&mut args) && A::suits_addresses(&args, self.chosen.kernel);
        let launch = self
            .general_twin
            .as_ref()
            .filter(|_| !suits)
            .unwrap_or(&self.chosen);
        let merge = &self.merge_splits;
        let jobs = &match args.grid.workspace {
            0 => launch.jobs.bare(),
            _ => launch.jobs,
        };
        jobs.describe(&mut args);
        let prelude =
            (jobs.prelude).map(|prelude| prelude.bind::<A>(&mut args, &merge.context().info));
        for part in value_parts(args, launch.kernel.head_dim_v) {
            // SAFETY: the caller vouches for the memory, and the kernel suits its alignment. Each
            // kernel reads what the one before wrote to the workspace.
            unsafe {
                if let Some((function, (own, items, blocks))) = launch.prelude.as_ref().zip(prelude)
                {
                    launch_utility(function, stream, &own, items, blocks)?;
                }
                A::launch(&launch.function, stream, &part, jobs, &launch.geometry)?;
                if let Some(merge) = launch.merge_dealt.as_ref().filter(|_| prelude.is_some()) {
                    let count = A::DEAL_MERGERS * merge.context().info.compute_units;
                    let blocks = Blocks {
                        is_dependent: true,
                        ..Blocks::looping_over(count)
                    };
                    launch_utility(merge, stream, &part, 0, blocks)?;
                }
                if jobs.splits > 1 {
                    let blocks = A::merge_blocks(&part, jobs.output_rows, &merge.context().info);
                    launch_utility(merge, stream, &part, jobs.output_rows, blocks)?;
                }
            }
        }
        if let Some(clear) = &self.clear_spare_rows {
            let tokens = jobs.output_rows / args.heads_q as u32;
            // SAFETY: the kernel takes this struct, whose memory the caller vouches for.
            unsafe { launch_utility(clear, stream, &args, tokens, Blocks::looping_over(tokens)) }?;
        }
        Ok(&launch.kernel.name)
    }
}

/// The same call on each `width` columns of the values and the output.
fn value_parts(args: AttentionArgs, width: u32) -> impl Iterator<Item = AttentionArgs> {
    (0..args.head_dim_v)
        .step_by(width as usize)
        .map(move |first| {
            let mut part = args;
            part.head_dim_v = width.min((args.head_dim_v - first) as u32) as i32;
            for (rows, dtype) in [(&mut part.v, args.v_dtype), (&mut part.out, args.dtype)] {
                let skipped = dtype.stored_width(first as usize).expect("whole blocks") as i64;
                rows.address = rows.address.wrapping_add_signed(skipped * rows.element);
            }
            part
        })
}

/// # Safety
/// The kernel takes `Args` and the counts of items and of blocks, and `args` names valid memory.
pub unsafe fn launch_utility<Args>(
    function: &Function<impl Driver>,
    stream: Handle,
    args: &Args,
    items: u32,
    blocks: Blocks,
) -> Result<()> {
    let mut parameters = [parameter(args), parameter(&items), parameter(&blocks.count)];
    // SAFETY: the caller vouches for the signature and the memory.
    unsafe { function.launch(stream, blocks, &mut parameters) }
}
