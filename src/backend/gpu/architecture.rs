//! What the planner asks of a family of GPUs.

use super::driver::{Blocks, Driver};
use super::jobs::Jobs;
use super::module::Function;
use crate::backend::Handle;
use crate::kernels::args::AttentionArgs;
use crate::kernels::table::Kernel;
use crate::problem::Problem;
use crate::{DeviceInfo, Result};

/// A kernel of an architecture's table.
pub type Entry<A> = &'static Kernel<<A as Architecture>::Variant>;

pub trait Architecture: Driver {
    type Variant: Sync;
    /// What a launch needs beside its [`Jobs`].
    type Geometry: Send + Sync;

    /// A kernel that takes values this wide takes wider ones too, in several launches.
    const VALUE_COLUMNS_PER_LAUNCH: u32 = u32::MAX;
    /// The most shared memory that [`merge_blocks`](Self::merge_blocks) asks for.
    const MERGE_SHARED_BYTES: u32 = 0;
    /// The most strips of keys that a workgroup of the survey takes side by side.
    const SURVEY_STRIPS: u32 = 1;
    /// The workgroups, for each compute unit, that share the merging of a deal.
    const DEAL_MERGERS: u32;

    fn table(target: &str) -> &'static [Kernel<Self::Variant>];

    /// Whether a kernel of the right type and head size will do, provided that the addresses and
    /// `out` turn out to be aligned.
    fn suits(problem: &Problem, kernel: Entry<Self>) -> bool;
    /// Whether a kernel in another role gives this call the bits of the first general one.
    fn has_general_bits(_problem: &Problem, _kernel: Entry<Self>) -> bool {
        false
    }
    /// Whether a kernel that suits a call rules out those for larger heads. One that is newer than a
    /// release must not, since programs and files may name those.
    fn rules_out_larger(_kernel: Entry<Self>) -> bool {
        true
    }
    /// Whether a decode kernel is the faster although the call has more rows than its tile.
    fn favours_decode(_problem: &Problem, _kernel: Entry<Self>, _device: &DeviceInfo) -> bool {
        false
    }
    /// Why no kernel has the problem's head sizes and schedule.
    fn refusal(problem: &Problem) -> String;
    /// Ranks the plain prefill kernels for a problem, least first.
    fn cost(problem: &Problem, kernel: Entry<Self>, device: &DeviceInfo) -> f64;
    fn divide(
        problem: &Problem,
        kernel: Entry<Self>,
        device: &DeviceInfo,
    ) -> Result<(Jobs, Self::Geometry)>;

    /// Notes in `args` what is aligned, and returns whether that is all that a plain kernel needs.
    fn note_alignment(args: &mut AttentionArgs) -> bool;
    /// Whether the tensors lie as a plain kernel needs, alignment apart.
    fn suits_addresses(_args: &AttentionArgs, _kernel: Entry<Self>) -> bool {
        true
    }

    /// # Safety
    /// The jobs and the geometry are this kernel's for `args`, which is bound to valid memory and a
    /// workspace, and has been through `note_alignment`. The jobs' prelude was the last launch.
    unsafe fn launch(
        function: &Function<Self>,
        stream: Handle,
        args: &AttentionArgs,
        jobs: &Jobs,
        geometry: &Self::Geometry,
    ) -> Result<()>;

    /// The grid that merges the splits of so many rows.
    fn merge_blocks(_args: &AttentionArgs, rows: u32, _device: &DeviceInfo) -> Blocks {
        Blocks::looping_over(rows)
    }
}
