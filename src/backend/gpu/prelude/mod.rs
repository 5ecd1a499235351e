//! What the device works out before attention, in the workspace. A launch with none goes without.

mod deal;
mod survey;

use self::survey::Survey;
use super::architecture::Architecture;
use super::driver::Blocks;
use super::jobs::{Jobs, Tile};
use crate::DeviceInfo;
use crate::kernels::args::{AttentionArgs, DEAL_THREADS, Deal, SURVEY_STRIP_THREADS};
use crate::problem::Problem;

#[derive(Clone, Copy, Debug)]
pub enum Prelude {
    Survey(Survey),
    /// Its table's address is an offset in the workspace.
    Deal(Deal),
    /// Only zeroes the counter of jobs, which the others do too.
    #[cfg(feature = "cuda")]
    Counter,
}

impl Prelude {
    /// Gives the jobs a survey of the masks, or else a deal, if the call gains by that. Unless it is
    /// invariant, a deal cuts the keys into about `shares` parts, and with 1 there is none.
    pub fn add_to(jobs: &mut Jobs, problem: &Problem, tile: &Tile, shares: u64) {
        // The device counts rows in `i32`, to the end of their last tile.
        if jobs.tile_rows > 1 << 20 {
            return;
        }
        jobs.prelude = (Survey::new(problem, tile, jobs).map(Prelude::Survey))
            .or_else(|| deal::plan(problem, tile, jobs, shares).map(Prelude::Deal));
    }

    pub fn symbol(&self) -> &'static str {
        match self {
            Prelude::Survey(_) => "survey_masks",
            Prelude::Deal(_) => "deal",
            #[cfg(feature = "cuda")]
            Prelude::Counter => "clear_job_counter",
        }
    }

    /// Tells a call that has its workspace where the results are. Returns the prelude's own
    /// arguments, count of items and grid.
    pub fn bind<A: Architecture>(
        &self,
        args: &mut AttentionArgs,
        device: &DeviceInfo,
    ) -> (AttentionArgs, u32, Blocks) {
        match self {
            Prelude::Survey(survey) => {
                args.tile_lists = survey.lists;
                args.tile_lists.address += args.grid.workspace;
                // Few lists need wide workgroups to fill the chip, and many are quicker in narrow ones.
                let room = A::SURVEY_STRIPS * device.compute_units / survey.count;
                let strips =
                    (room.min(args.prelude.tile_keys as u32 / 16)).clamp(1, A::SURVEY_STRIPS);
                args.prelude.strips = strips as i32;
                let blocks = Blocks::at_most(survey.count, strips * SURVEY_STRIP_THREADS);
                (survey.distinct_part(*args), survey.count, blocks)
            }
            Prelude::Deal(deal) => {
                args.deal = *deal;
                args.deal.table += args.grid.workspace;
                (*args, 1, Blocks::at_most(1, DEAL_THREADS))
            }
            #[cfg(feature = "cuda")]
            Prelude::Counter => (*args, 1, Blocks::at_most(1, 1)),
        }
    }
}
