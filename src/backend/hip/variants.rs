//! The table of RDNA kernels. The build script includes this file and compiles each row, for each
//! type and target; the planner picks among the same rows.

/// The instruction sets that kernels can be built for.
pub const TARGETS: [&str; 10] = [
    "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153",
    "gfx1200", "gfx1201",
];

/// The code object that holds the merge and append kernels, and their workgroup size.
pub const UTILITIES: &str = "utilities";
pub const UTILITY_THREADS: u32 = 128;

const WAVE_SIZE: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Minimal,
    PingPong,
    /// With this many loader waves.
    Ring(u32),
    /// With this many waves sharing each row.
    Sliced(u32),
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub kind: Kind,
    pub bf16: bool,
    /// The largest head sizes that it takes. Smaller ones are padded with zeros on the way in.
    pub head_dim: u32,
    pub head_dim_v: u32,
    /// Takes any strides, pages and modified scores. A plain kernel is built without those paths.
    pub general: bool,
    /// The waves that multiply.
    pub waves: u32,
    pub wave_rows: u32,
    pub tile_keys: u32,
    /// Confines a workgroup to one compute unit, instead of spreading it over a pair.
    pub cu_mode: bool,
}

impl Variant {
    /// The rows of a workgroup.
    pub fn rows(&self) -> u32 {
        match self.kind {
            Kind::Decode => self.wave_rows,
            Kind::Sliced(slices) => self.waves / slices * self.wave_rows,
            _ => self.waves * self.wave_rows,
        }
    }

    pub fn threads(&self) -> u32 {
        WAVE_SIZE
            * (self.waves
                + if let Kind::Ring(loaders) = self.kind {
                    loaders
                } else {
                    0
                })
    }

    /// Such as `minimal-bf16-d128-128x32`: rows by keys of a tile.
    pub fn name(&self) -> String {
        let kind = match self.kind {
            Kind::Minimal => "minimal",
            Kind::PingPong => "ping-pong",
            Kind::Ring(_) => "ring",
            Kind::Sliced(_) => "sliced",
            Kind::Decode => "decode",
        };
        let dtype = if self.bf16 { "bf16" } else { "f16" };
        let general = if self.general && self.kind != Kind::Decode {
            "-general"
        } else {
            ""
        };
        let mode = if self.cu_mode { "-cu" } else { "" };
        let (head_dim, rows, keys) = (self.head_dim, self.rows(), self.tile_keys);
        format!("{kind}-{dtype}-d{head_dim}-{rows}x{keys}{general}{mode}")
    }

    pub fn symbol(&self) -> String {
        self.name().replace('-', "_")
    }
}

/// A target's kernels. Of those with one head size, the earlier is preferred.
pub fn variants(target: &str) -> Vec<Variant> {
    let shape = |kind, head_dim, tile_keys| Variant {
        kind,
        bf16: false,
        head_dim,
        head_dim_v: head_dim,
        general: false,
        waves: 8,
        wave_rows: 16,
        tile_keys,
        cu_mode: false,
    };
    let general = |plain| Variant {
        general: true,
        ..plain
    };
    let decode = |head_dim, keys| Variant {
        waves: 4,
        ..general(shape(Kind::Decode, head_dim, keys))
    };

    let gfx12 = target.starts_with("gfx12");
    let schedules = [Kind::Minimal, Kind::PingPong, Kind::Ring(2)];
    let d64 = schedules.map(|kind| match kind {
        // Signals cost the same on any tile, and here there are the registers and the LDS for a long one.
        Kind::Ring(_) if gfx12 => shape(kind, 64, 64),
        _ => shape(kind, 64, 32),
    });
    let d128 = schedules.map(|kind| shape(kind, 128, 32));
    // A gfx12 wave can just hold a head of 256: with the general paths, only if others load for it.
    // A gfx11 operand takes twice the registers.
    let [d256, general_d256] = match gfx12 {
        true => [Kind::Minimal, Kind::Ring(2)].map(|kind| shape(kind, 256, 16)),
        false => [shape(Kind::Sliced(2), 256, 32); 2],
    };

    let mut table = [d64, d128].concat();
    table.extend([
        Variant {
            cu_mode: true,
            ..d64[0]
        },
        Variant {
            cu_mode: true,
            ..d128[0]
        },
        // Each fragment from LDS feeds two instructions.
        Variant {
            wave_rows: 32,
            tile_keys: if gfx12 { 32 } else { 16 },
            ..d64[0]
        },
        // Half the barriers, for more registers.
        Variant {
            tile_keys: 64,
            ..d64[0]
        },
        // Half the rows, for small grids. Also for the smaller register file, whose few waves then
        // belong to twice as many workgroups, and so meet their barriers at different times.
        Variant { waves: 4, ..d64[0] },
        Variant {
            waves: 4,
            tile_keys: 16,
            ..d128[0]
        },
        shape(Kind::Minimal, 48, 32),
        shape(Kind::Minimal, 80, 32),
        shape(Kind::Minimal, 96, 32),
        shape(Kind::Minimal, 160, 16),
        d256,
    ]);
    table.extend(d64.into_iter().chain(d128).map(general));
    table.extend([
        general(Variant {
            head_dim_v: 128,
            ..shape(Kind::Minimal, 192, 16)
        }),
        general(general_d256),
        general(Variant {
            waves: 12,
            ..shape(Kind::Sliced(3), 384, 16)
        }),
        general(Variant {
            head_dim_v: 512,
            waves: 16,
            ..shape(Kind::Sliced(4), 576, 16)
        }),
        decode(64, 64),
        decode(128, 64),
        decode(256, 32),
        Variant {
            head_dim_v: 512,
            waves: 8,
            ..decode(576, 16)
        },
    ]);
    let typed = |bf16| {
        table
            .iter()
            .map(move |&variant| Variant { bf16, ..variant })
    };
    typed(false).chain(typed(true)).collect()
}
