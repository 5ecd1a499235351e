//! The table of RDNA kernels.

use std::sync::LazyLock;

use self::Kind::{Decode, Minimal, PingPong, Ring, Sliced, Turns};
use super::dtype::DType;
use super::table::{Kernel, Role, typed};

/// The instruction sets that kernels can be built for.
pub const TARGETS: [&str; 10] = [
    "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153",
    "gfx1200", "gfx1201",
];

pub const WAVE_SIZE: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Minimal,
    /// `minimal` with one stage of LDS, in which K and V take turns.
    Turns,
    PingPong,
    /// With this many loader waves.
    Ring(u32),
    /// With this many waves sharing each row.
    Sliced(u32),
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variant {
    pub kind: Kind,
    pub head_dim: u32,
    pub head_dim_v: u32,
    pub general: bool,
    /// It learns the types of q, k and v at run time.
    pub mixed: bool,
    /// The waves that multiply.
    pub waves: u32,
    pub wave_rows: u32,
    pub tile_keys: u32,
    /// Confines a workgroup to one compute unit, instead of spreading it over a pair.
    pub cu_mode: bool,
    /// Its modelled share of the WMMA peak on long sequences, as docs/radeon.md explains. Of the
    /// kernels for one head size, one with no figure is left for `tune` to find.
    pub share: Option<f64>,
}

/// What a compiled kernel takes of a compute unit.
#[derive(Clone, Copy, Debug)]
#[allow(
    dead_code,
    reason = "the build writes them, and the planner reads them"
)]
pub struct Footprint {
    pub vgprs: u64,
    pub lds_bytes: u64,
    pub spills: bool,
}

/// Of the kernels that the planner expects to be equally fast, the earlier is preferred.
pub fn table(target: &str) -> &'static [Kernel<Variant>] {
    static GENERATIONS: LazyLock<[Vec<Kernel<Variant>>; 2]> =
        LazyLock::new(|| [GFX11, GFX12].map(|own| typed(&[BOTH, own].concat(), describe)));
    &GENERATIONS[usize::from(is_gfx12(target))]
}

pub fn is_gfx12(target: &str) -> bool {
    target.starts_with("gfx12")
}

fn describe(variant: Variant, dtype: DType) -> Kernel<Variant> {
    let Variant { waves, general, .. } = variant;
    let (kind, waves_along_rows, loaders) = match variant.kind {
        Minimal | Turns => ("minimal", waves, 0),
        PingPong => ("ping-pong", waves, 0),
        Ring(loaders) => ("ring", waves, loaders),
        Sliced(slices) => ("sliced", waves / slices, 0),
        Decode => ("decode", 1, 0),
    };
    let role = match variant.kind {
        Decode => Role::Decode,
        _ if general => Role::General,
        _ => Role::Plain,
    };
    let suffixes = [
        (variant.kind == Turns && !general, "-turns"),
        (variant.cu_mode, "-cu"),
        (role == Role::General && !variant.mixed, "-general"),
        (variant.mixed, "-mixed"),
    ];
    Kernel {
        name: (suffixes.iter().filter(|suffix| suffix.0))
            .map(|suffix| suffix.1)
            .collect(),
        kind,
        role,
        is_general: general,
        is_mixed: variant.mixed,
        dtype,
        head_dim: variant.head_dim,
        head_dim_v: variant.head_dim_v,
        rows: waves_along_rows * variant.wave_rows,
        tile_keys: variant.tile_keys,
        threads: WAVE_SIZE * (waves + loaders),
        shared_bytes: 0,
        variant,
    }
}

/// A kind, its head size, and a tile's waves, rows of each wave, and keys.
const fn shape(kind: Kind, head_dim: u32, [waves, wave_rows, tile_keys]: [u32; 3]) -> Variant {
    Variant {
        kind,
        head_dim,
        head_dim_v: head_dim,
        general: false,
        mixed: false,
        waves,
        wave_rows,
        tile_keys,
        cu_mode: false,
        share: None,
    }
}

impl Variant {
    const fn rated(mut self, share: f64) -> Self {
        self.share = Some(share);
        self
    }

    const fn on_one_cu(mut self) -> Self {
        self.cu_mode = true;
        self
    }

    const fn general(mut self) -> Self {
        self.general = true;
        self
    }

    const fn mixed(mut self) -> Self {
        self.mixed = true;
        self.general()
    }

    const fn values_of(mut self, head_dim_v: u32) -> Self {
        self.head_dim_v = head_dim_v;
        self
    }
}

// With 32 rows a wave, each fragment from LDS feeds two instructions. Tiles of 64 rows are for small
// grids. No rated tile has over 128 rows, or a call that went without a workspace might need one.

/// An operand takes twice the registers of gfx12's, so only small heads leave room for 32 rows.
const GFX11: &[Variant] = &[
    shape(Turns, 48, [4, 32, 32]).rated(0.69),
    shape(Minimal, 48, [8, 16, 32]).rated(0.67),
    shape(Turns, 64, [4, 32, 32]).rated(0.71),
    shape(Minimal, 64, [8, 16, 32]).rated(0.71),
    shape(Minimal, 64, [4, 16, 32]).rated(0.70),
    shape(Minimal, 64, [8, 32, 16]),
    shape(Ring(4), 64, [8, 16, 32]).rated(0.70),
    shape(Minimal, 80, [8, 16, 32]).rated(0.73),
    shape(Minimal, 96, [8, 16, 32]).rated(0.75),
    shape(Turns, 128, [4, 16, 32]).on_one_cu().rated(0.77),
    shape(Minimal, 128, [8, 16, 32]).rated(0.77),
    shape(Minimal, 128, [4, 16, 16]).rated(0.74),
    shape(PingPong, 128, [8, 16, 32]).rated(0.66),
    shape(Ring(4), 128, [8, 16, 32]).rated(0.75),
    shape(Sliced(2), 256, [8, 16, 32]).rated(0.64),
    shape(Ring(2), 64, [8, 16, 32]).general(),
    // With two stages, some compilers spill.
    shape(Turns, 192, [8, 16, 16]).values_of(128).general(),
    shape(Sliced(2), 256, [8, 16, 32]).general(),
];

const GFX12: &[Variant] = &[
    shape(Turns, 48, [4, 32, 32]).rated(0.62),
    shape(Minimal, 48, [8, 16, 32]).rated(0.59),
    shape(Turns, 64, [4, 32, 32]).rated(0.66),
    shape(Minimal, 64, [8, 16, 32]).rated(0.64),
    shape(Minimal, 64, [4, 16, 32]).rated(0.63),
    shape(Minimal, 64, [8, 32, 32]),
    // Signals cost the same on any tile, and here there are the registers and the LDS for a long one.
    shape(Ring(2), 64, [8, 16, 64]),
    shape(Turns, 80, [4, 32, 32]).rated(0.68),
    shape(Minimal, 80, [8, 16, 32]).rated(0.66),
    shape(Turns, 96, [4, 32, 32]).rated(0.71),
    shape(Minimal, 96, [8, 16, 32]).rated(0.69),
    shape(Turns, 128, [4, 32, 16]).rated(0.73),
    shape(Minimal, 128, [8, 16, 32]).rated(0.71),
    shape(Minimal, 128, [4, 16, 16]).rated(0.69),
    shape(PingPong, 128, [8, 16, 16]).rated(0.60),
    shape(PingPong, 128, [8, 16, 32]).rated(0.49),
    shape(Ring(2), 128, [4, 32, 16]).rated(0.46),
    shape(Ring(2), 128, [8, 16, 32]).rated(0.36),
    shape(Turns, 256, [8, 16, 16]).rated(0.72),
    shape(Minimal, 256, [8, 16, 16]).rated(0.70),
    shape(Ring(2), 64, [8, 16, 64]).general(),
    shape(Minimal, 192, [8, 16, 16]).values_of(128).general(),
    // With the general paths, a wave can hold this head only if others load for it.
    shape(Ring(2), 256, [8, 16, 16]).general(),
];

const BOTH: &[Variant] = &[
    shape(Minimal, 64, [8, 16, 32]).on_one_cu(),
    shape(Minimal, 64, [8, 16, 64]),
    shape(PingPong, 64, [8, 16, 32]),
    shape(Minimal, 128, [8, 16, 32]).on_one_cu(),
    shape(Minimal, 160, [8, 16, 16]),
    shape(Turns, 64, [8, 16, 32]).general(),
    shape(PingPong, 64, [8, 16, 32]).general(),
    shape(Turns, 128, [8, 16, 32]).general(),
    shape(PingPong, 128, [8, 16, 32]).general(),
    shape(Ring(2), 128, [8, 16, 32]).general(),
    shape(Sliced(3), 384, [12, 16, 16]).general(),
    shape(Sliced(4), 576, [16, 16, 16]).values_of(512).general(),
    shape(Decode, 64, [4, 16, 64]).general(),
    shape(Decode, 128, [4, 16, 64]).general(),
    shape(Decode, 256, [4, 16, 32]).general(),
    shape(Decode, 576, [8, 16, 16]).values_of(512).general(),
    shape(Turns, 64, [8, 16, 32]).mixed(),
    shape(Turns, 128, [8, 16, 32]).mixed(),
    shape(Sliced(2), 256, [16, 16, 16]).mixed(),
    shape(Sliced(4), 576, [16, 16, 16]).values_of(512).mixed(),
    shape(Decode, 64, [4, 16, 64]).mixed(),
    shape(Decode, 128, [4, 16, 64]).mixed(),
    shape(Decode, 256, [4, 16, 32]).mixed(),
    shape(Decode, 576, [8, 16, 16]).values_of(512).mixed(),
];
