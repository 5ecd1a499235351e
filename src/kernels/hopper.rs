//! The table of Hopper kernels.

use std::sync::LazyLock;

use super::dtype::DType;
use super::table::{Kernel, Role, typed};

pub const TARGET: &str = "sm_90";

/// The threads of a warp group, and the rows that it multiplies.
pub const GROUP_THREADS: u32 = 128;
const GROUP_ROWS: u32 = 64;
const WARP_ROWS: u32 = 16;

/// Shared memory holds a tile in panels this many elements wide.
pub const PANEL_COLUMNS: u32 = 64;

/// A warp group's registers hold no more of the output. Wider values take several launches, or the
/// latent kernel.
pub const MOST_VALUE_COLUMNS: u32 = 256;

/// One build of `cuda/attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub head_dim: u32,
    pub head_dim_v: u32,
    /// The warp groups that multiply. One is for decode.
    pub consumers: u32,
    pub tile_keys: u32,
    /// Slots in the two rings.
    pub key_stages: u32,
    pub value_stages: u32,
    /// Whether 8 columns of ones follow the values, so that the tensor cores sum the weights.
    pub ones_column: bool,
    pub queries_in_registers: bool,
    pub general: bool,
    /// The room for a row of a tile of the dense mask. Tiles that do not fit are read in place.
    pub mask_bytes: u32,
    /// Whether V is the first columns of K. Both consumers then have the same 64 rows.
    pub latent: bool,
    /// The blocks that take each job together, and multicast its keys and values to each other.
    pub cluster_size: u32,
    /// A mixed kernel's room for keys and values as they are stored. The others have none.
    pub code_bytes: u32,
    /// The warp groups that expand those into tiles.
    pub expanders: u32,
}

impl Variant {
    pub fn is_mixed(&self) -> bool {
        self.code_bytes > 0
    }

    /// Whether the consumers' warps all have the same rows, and each expands a slice of the keys.
    pub fn is_direct(&self) -> bool {
        self.is_mixed() && self.expanders == 0
    }

    /// A block's runs of rows.
    pub fn row_groups(&self) -> u32 {
        if self.latent || self.is_direct() {
            1
        } else {
            self.consumers
        }
    }

    pub fn group_rows(&self) -> u32 {
        if self.is_direct() {
            WARP_ROWS
        } else {
            GROUP_ROWS
        }
    }

    fn rows(&self) -> u32 {
        self.row_groups() * self.group_rows()
    }

    fn output_columns(&self) -> u32 {
        self.head_dim_v + 8 * u32::from(self.ones_column)
    }

    /// What a block flushes from a long job: its output in `f32`, and 16 bytes for each thread.
    pub fn flush_bytes(&self) -> u32 {
        let groups = if self.latent { 1 } else { self.consumers };
        groups * GROUP_ROWS * self.output_columns() * 4 + self.consumers * GROUP_THREADS * 16
    }

    /// The tiles, and a kilobyte or two for the jobs and signals. The kernel asserts it.
    pub fn shared_bytes(&self) -> u32 {
        let [key, value] = [self.head_dim, self.output_columns()]
            .map(|columns| 2 * columns.next_multiple_of(PANEL_COLUMNS));
        if self.is_direct() {
            let exchange = self.consumers * GROUP_THREADS * (self.head_dim_v + 16) + 1024;
            return self.rows() * key + exchange + 2 * 2048 + 2048;
        }
        let values = match self.latent {
            // They lie among the keys. This is for one tile's weights and the state of its softmax.
            true => GROUP_ROWS * self.tile_keys * 2 + GROUP_THREADS * 16,
            false => self.value_stages * self.tile_keys * value,
        };
        let signals = if self.is_mixed() { 2048 } else { 1024 };
        (self.rows() + self.key_stages * self.tile_keys) * key + values + signals
    }

    /// The slots of keys, and the shared memory, of a launch that stages a mask or gathers.
    pub fn shortened(&self, stages_mask: bool) -> (u32, u32) {
        let stages = (self.key_stages - 1).max(2).min(self.key_stages);
        let spare = (self.key_stages - stages) * self.tile_keys * 2 * self.head_dim;
        let mask = u32::from(stages_mask) * self.rows() * self.mask_bytes;
        (stages, self.shared_bytes() - spare + mask)
    }
}

/// Of the kernels with one head size, the earlier is preferred where their estimates tie.
pub static TABLE: LazyLock<Vec<Kernel<Variant>>> = LazyLock::new(|| typed(&variants(), describe));

fn describe(variant: Variant, dtype: DType) -> Kernel<Variant> {
    let is_mixed = variant.is_mixed();
    let (kind, role) = match (variant.general, variant.consumers) {
        _ if variant.is_direct() => ("mixed", Role::Decode),
        _ if is_mixed => ("mixed", Role::General),
        (true, 1) if variant.tile_keys > 64 => ("masked", Role::Decode),
        (true, _) if variant.tile_keys > 64 => ("masked", Role::General),
        (true, _) => ("general", Role::General),
        _ if variant.latent => ("latent", Role::Plain),
        (false, 1) => ("decode", Role::Decode),
        (false, _) => ("prefill", Role::Plain),
    };
    Kernel {
        name: match variant.cluster_size {
            1 => String::new(),
            size => format!("-cluster{size}"),
        },
        kind,
        role,
        is_general: variant.general,
        is_mixed,
        dtype,
        head_dim: variant.head_dim,
        head_dim_v: variant.head_dim_v,
        rows: variant.rows(),
        tile_keys: variant.tile_keys,
        threads: (1 + variant.consumers + variant.expanders) * GROUP_THREADS,
        shared_bytes: variant.shared_bytes().max(variant.shortened(true).1) + variant.code_bytes,
        variant,
    }
}

fn variants() -> Vec<Variant> {
    let prefill = |head_dim, tile_keys, stages| Variant {
        head_dim,
        head_dim_v: head_dim,
        consumers: 2,
        tile_keys,
        key_stages: stages,
        value_stages: stages,
        // It gains 5 to 12%, but wider heads leave it no room.
        ones_column: head_dim <= 128,
        queries_in_registers: head_dim <= 128,
        general: false,
        mask_bytes: 0,
        latent: false,
        cluster_size: 1,
        expanders: 0,
        code_bytes: 0,
    };
    // Rings of 64 to 96 KiB read fastest. An H100 prefers the first by 1%, and an H200 the second.
    let decode = |head_dim, tile_keys, stages| Variant {
        consumers: 1,
        ones_column: false,
        ..prefill(head_dim, tile_keys, stages)
    };
    let general = |head_dim, stages| Variant {
        general: true,
        mask_bytes: 256,
        ones_column: false,
        ..prefill(head_dim, 64, stages)
    };
    // The shapes of prefill, with as many stages as the mask leaves room for.
    let masked = |head_dim, tile_keys, [key_stages, value_stages]: [u32; 2], mask_bytes| Variant {
        general: true,
        mask_bytes,
        value_stages,
        ..prefill(head_dim, tile_keys, key_stages)
    };
    // These give a row the same bits as those with two consumers, which invariant calls rely on.
    let masked_decode = |head_dim| Variant {
        consumers: 1,
        ..masked(head_dim, 128, [3, 2], 256)
    };
    // Small heads leave registers for a third consumer, which hides more of softmax.
    let tall = |head_dim, tile_keys| Variant {
        consumers: 3,
        ..prefill(head_dim, tile_keys, 4)
    };
    let d128 = Variant {
        value_stages: 2,
        ..prefill(128, 128, 3)
    };
    // The ones, and queries in registers, fit some wider heads if the tile is shorter.
    let summed = |variant| Variant {
        ones_column: true,
        queries_in_registers: true,
        ..variant
    };
    let d192 = |tile_keys| Variant {
        head_dim_v: 128,
        ..prefill(192, tile_keys, 2)
    };
    let latent = Variant {
        head_dim_v: 2 * MOST_VALUE_COLUMNS,
        latent: true,
        ..prefill(576, 64, 2)
    };
    let paired = |variant| Variant {
        cluster_size: 2,
        ..variant
    };
    let widest = Variant {
        head_dim_v: MOST_VALUE_COLUMNS,
        consumers: 1,
        tile_keys: 32,
        mask_bytes: 128,
        ..general(576, 2)
    };
    let mixed = |variant, code_kib: u32| Variant {
        general: true,
        mask_bytes: 0,
        queries_in_registers: false,
        code_bytes: code_kib << 10,
        ..variant
    };
    let direct = |head_dim, tile_keys| Variant {
        ones_column: false,
        ..mixed(prefill(head_dim, tile_keys, 1), 144)
    };
    let expanding = |variant, code_kib| Variant {
        expanders: 2,
        ..mixed(variant, code_kib)
    };
    vec![
        prefill(48, 128, 4),
        tall(48, 96),
        prefill(64, 128, 4),
        tall(64, 96),
        // For the 77 tokens of a text prompt.
        prefill(64, 80, 4),
        prefill(80, 128, 3),
        tall(80, 80),
        prefill(96, 128, 3),
        d128,
        paired(d128),
        summed(prefill(160, 96, 2)),
        d192(128),
        summed(d192(112)),
        prefill(256, 80, 2),
        paired(prefill(256, 80, 2)),
        latent,
        paired(latent),
        decode(64, 128, 2),
        decode(128, 64, 2),
        summed(decode(160, 64, 2)),
        decode(256, 32, 3),
        masked_decode(64),
        masked_decode(128),
        masked(64, 128, [4, 3], 512),
        masked(128, 128, [3, 2], 256),
        masked(256, 80, [2, 2], 0),
        general(64, 6),
        general(128, 4),
        general(256, 2),
        widest,
        direct(64, 256),
        direct(128, 128),
        direct(256, 128),
        expanding(prefill(64, 128, 2), 64),
        expanding(prefill(128, 96, 2), 64),
        // Beside the expanders, two consumers would lack the registers.
        expanding(decode(256, 64, 2), 64),
        expanding(widest, 48),
    ]
}
