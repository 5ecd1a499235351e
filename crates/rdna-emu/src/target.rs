//! The GPUs that can be emulated.

use std::fmt;

use crate::fault::Error;

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Generation {
    /// RDNA 3 and 3.5.
    Gfx11,
    /// RDNA 4.
    Gfx12,
}

/// A GPU, by its LLVM name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    name: &'static str,
    /// `EF_AMDGPU_MACH` in a code object's header.
    pub(crate) machine: u8,
    /// The figures of a typical product.
    pub(crate) compute_units: i32,
    pub(crate) clock_mhz: i32,
    pub(crate) l2_kib: i32,
    pub(crate) integrated: bool,
}

const fn target(
    name: &'static str,
    machine: u8,
    compute_units: i32,
    clock_mhz: i32,
    l2_kib: i32,
    integrated: bool,
) -> Target {
    Target {
        name,
        machine,
        compute_units,
        clock_mhz,
        l2_kib,
        integrated,
    }
}

impl Target {
    /// Every target whose code can be run.
    pub const ALL: [Self; 10] = [
        target("gfx1100", 0x41, 96, 2500, 6144, false),
        target("gfx1101", 0x46, 60, 2430, 4096, false),
        target("gfx1102", 0x47, 32, 2655, 2048, false),
        target("gfx1103", 0x44, 12, 2700, 2048, true),
        target("gfx1150", 0x43, 16, 2900, 2048, true),
        target("gfx1151", 0x4a, 40, 2900, 2048, true),
        target("gfx1152", 0x55, 8, 3000, 1024, true),
        target("gfx1153", 0x58, 4, 2800, 1024, true),
        target("gfx1200", 0x48, 32, 3130, 4096, false),
        target("gfx1201", 0x4e, 64, 2970, 8192, false),
    ];

    /// Looks up one of [`Self::ALL`].
    pub fn named(name: &str) -> Result<Self, Error> {
        Self::ALL
            .into_iter()
            .find(|target| target.name == name)
            .ok_or_else(|| Error::UnknownTarget(name.into()))
    }

    /// A name such as `gfx1201`.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// Its instruction set.
    pub fn generation(self) -> Generation {
        if self.name.starts_with("gfx11") {
            Generation::Gfx11
        } else {
            Generation::Gfx12
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
