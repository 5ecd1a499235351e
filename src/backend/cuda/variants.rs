//! A row of the table of Hopper kernels. The build script includes this file and compiles each row;
//! the planner picks among the same rows.

/// The threads of a warp group, and the rows that it multiplies.
pub const GROUP_THREADS: u32 = 128;
pub const GROUP_ROWS: u32 = 64;

/// Shared memory holds a tile in panels this many elements wide.
pub const PANEL_COLUMNS: u32 = 64;

/// A thread's registers hold no more of the output, so wider values take several launches.
pub const MOST_VALUE_COLUMNS: u32 = 256;

/// One build of `cuda/attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub bf16: bool,
    /// The largest head sizes that it takes. Smaller ones are padded with zeros on the way in.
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
    /// Takes any strides, page size and modified scores. The others are built without those paths.
    pub general: bool,
}

impl Variant {
    pub fn rows(&self) -> u32 {
        self.consumers * GROUP_ROWS
    }

    fn output_columns(&self) -> u32 {
        self.head_dim_v + 8 * u32::from(self.ones_column)
    }

    /// What a block keeps between a job's runs: its output in `f32`, and 16 bytes for each thread.
    pub fn run_bytes(&self) -> u32 {
        self.rows() * self.output_columns() * 4 + self.consumers * GROUP_THREADS * 16
    }

    /// The tiles, and a last kilobyte for the jobs and signals. The kernel asserts it.
    pub fn shared_bytes(&self) -> u32 {
        let [key, value] = [self.head_dim, self.output_columns()]
            .map(|columns| 2 * columns.next_multiple_of(PANEL_COLUMNS));
        let rings = self.tile_keys * (self.key_stages * key + self.value_stages * value);
        self.rows() * key + rings + 1024
    }
}
