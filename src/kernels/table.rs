//! What the tables of all GPUs have in common. The build compiles each entry, and the planner picks
//! among the same entries.

use super::dtype::DType;

/// Each row of a table is compiled for each of these.
pub const DTYPES: [DType; 2] = [DType::F16, DType::Bf16];

/// The name of the code object that holds the merge and append kernels.
pub const UTILITIES: &str = "utilities";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Prefill on aligned tensors and unmodified scores.
    Plain,
    /// Prefill on anything.
    General,
    Decode,
}

/// A row of a table, for one type.
#[derive(Debug)]
pub struct Kernel<Variant> {
    /// Such as `minimal-bf16-d128-128x32`: the kind, type, head size, and a tile's rows by keys.
    pub name: String,
    pub kind: &'static str,
    pub role: Role,
    /// Takes any strides, pages and modified scores. The others are built without those paths.
    pub is_general: bool,
    /// Takes the calls whose q, k and v are not all of one type, and no others. It is general.
    pub is_mixed: bool,
    /// The type that it multiplies in.
    pub dtype: DType,
    /// The largest head sizes that it takes. Smaller ones are padded with zeros on the way in.
    pub head_dim: u32,
    pub head_dim_v: u32,
    pub rows: u32,
    pub tile_keys: u32,
    pub threads: u32,
    /// The shared memory that a launch must ask for.
    pub shared_bytes: u32,
    pub variant: Variant,
}

impl<Variant> Kernel<Variant> {
    pub fn symbol(&self) -> String {
        self.name.replace('-', "_")
    }
}

/// Every row in every type. `describe` gives as the name only what follows its common part.
pub fn typed<V: Copy>(rows: &[V], describe: fn(V, DType) -> Kernel<V>) -> Vec<Kernel<V>> {
    let of_type = |dtype| rows.iter().map(move |&row| describe(row, dtype));
    let named = |k: Kernel<V>| Kernel {
        name: format!(
            "{}-{}-d{}-{}x{}{}",
            k.kind, k.dtype, k.head_dim, k.rows, k.tile_keys, k.name
        ),
        ..k
    };
    DTYPES.into_iter().flat_map(of_type).map(named).collect()
}
