//! Launches a planned call.

use super::geometry::Geometry;
use super::merge::SplitMerge;
use super::module::{Function, parameter};
use super::tensor_map::{PanelMaps, Source, out_is_wide};
use super::variants::MOST_VALUE_COLUMNS;
use crate::Result;
use crate::args::{AttentionArgs, Grid};
use crate::backend::{Handle, Prepared};

pub struct Kernel {
    pub name: &'static str,
    pub function: Function,
    pub geometry: Geometry,
}

pub struct PreparedCall {
    pub chosen: Kernel,
    /// Present if the chosen kernel is plain: addresses are known only at the launch.
    pub general_twin: Option<Kernel>,
    pub clear_job_counter: Function,
    pub merge_splits: SplitMerge,
}

impl Prepared for PreparedCall {
    fn workspace_bytes(&self) -> usize {
        let kernels = self.general_twin.iter().chain([&self.chosen]);
        kernels.fold(0, |bytes, kernel| {
            bytes.max(kernel.geometry.workspace_bytes)
        })
    }

    unsafe fn launch(&self, stream: Handle, args: AttentionArgs) -> Result<&'static str> {
        let is_aligned = sources(&args).iter().all(Source::suits_tma) && out_is_wide(&args);
        let kernel = self
            .general_twin
            .as_ref()
            .filter(|_| !is_aligned)
            .unwrap_or(&self.chosen);
        for first in (0..args.head_dim_v).step_by(MOST_VALUE_COLUMNS as usize) {
            let mut part = args;
            part.head_dim_v = (MOST_VALUE_COLUMNS as i32).min(args.head_dim_v - first);
            for rows in [&mut part.v, &mut part.out] {
                rows.address = rows
                    .address
                    .wrapping_add_signed(i64::from(first) * rows.element);
            }
            part.grid = Grid {
                workspace: args.grid.workspace,
                wide_out: out_is_wide(&part).into(),
                ..kernel.geometry.grid
            };
            // SAFETY: the caller vouches for the memory, and the kernel suits its alignment. The
            // merge reads the workspace that the kernel fills.
            unsafe {
                if let Some(counter) = kernel.job_counter(&part) {
                    self.clear_job_counter
                        .launch(stream, 1, &mut [parameter(&counter)])?;
                }
                kernel.launch(stream, &part)?;
                if part.grid.splits > 1 {
                    self.merge_splits.launch(stream, &part, &kernel.geometry)?;
                }
            }
        }
        Ok(kernel.name)
    }
}

fn sources(args: &AttentionArgs) -> [Source; 3] {
    let all = &args.sequences;
    Source::all(
        args,
        all.cu_seqlens_q.address != 0,
        all.cu_seqlens_k.address != 0,
    )
}

impl Kernel {
    fn job_counter(&self, args: &AttentionArgs) -> Option<u64> {
        (self.geometry.counter_offset).map(|offset| args.grid.workspace + offset as u64)
    }

    /// # Safety
    /// As for [`Prepared::launch`]; and unless the kernel is general, every tensor is aligned.
    unsafe fn launch(&self, stream: Handle, args: &AttentionArgs) -> Result<()> {
        let (context, geometry) = (self.function.context(), &self.geometry);
        let mut tiling = geometry.tiling;
        let mut maps = [PanelMaps::default(); 3];
        let [q, k, v] = sources(args);
        if tiling.box_keys > 0 && [q, k, v].iter().all(Source::suits_tma) {
            maps = [
                q.encode(
                    context,
                    tiling.packed_heads as u32,
                    tiling.group_tokens as u32,
                )?,
                k.encode(context, 1, tiling.box_keys as u32)?,
                v.encode(context, 1, tiling.box_keys as u32)?,
            ];
        } else {
            tiling.box_keys = 0;
        }
        tiling.job_counter = self.job_counter(args).unwrap_or(0);
        tiling.runs = args.grid.workspace + geometry.runs_offset.unwrap_or(0) as u64;
        let mut parameters = [parameter(&maps), parameter(args), parameter(&tiling)];
        // SAFETY: the workspace is as large as the geometry asks, and the parameters are the kernel's.
        unsafe {
            self.function
                .launch(stream, geometry.blocks, &mut parameters)
        }
    }
}
