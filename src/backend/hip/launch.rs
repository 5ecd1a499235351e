//! Launches a planned call.

use std::ptr;

use super::module::Function;
use super::select::{Geometry, note_alignment};
use crate::Result;
use crate::args::AttentionArgs;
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
    pub merge_splits: Function,
}

impl Prepared for PreparedCall {
    fn workspace_bytes(&self) -> usize {
        let twin_bytes = self
            .general_twin
            .as_ref()
            .map_or(0, |twin| twin.geometry.workspace_bytes);
        self.chosen.geometry.workspace_bytes.max(twin_bytes)
    }

    unsafe fn launch(&self, stream: Handle, mut args: AttentionArgs) -> Result<&'static str> {
        let aligned = note_alignment(&mut args);
        let Kernel {
            name,
            function,
            geometry,
        } = self
            .general_twin
            .as_ref()
            .filter(|_| !aligned)
            .unwrap_or(&self.chosen);
        args.grid.query_tiles = geometry.query_tiles;
        args.grid.heads_per_group = geometry.heads_per_group;
        args.grid.splits = geometry.splits;

        for first in (0..geometry.workgroups).step_by(function.max_workgroups() as usize) {
            args.grid.first_workgroup = first as i32;
            let count = function.max_workgroups().min(geometry.workgroups - first);
            // SAFETY: the kernel takes just this struct, whose memory the caller vouches for, and
            // was chosen for this problem and this alignment.
            unsafe { function.launch(stream, count, &mut [ptr::from_mut(&mut args).cast()]) }?;
        }
        if geometry.splits > 1 {
            // SAFETY: as above; it reads the workspace that the first kernel filled.
            unsafe {
                self.merge_splits
                    .launch_over(stream, &args, geometry.output_rows)
            }?;
        }
        Ok(name)
    }
}
