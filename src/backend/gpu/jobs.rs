//! How a call is cut into jobs: a tile of rows against its keys, or against one split of them.
//! These are pure functions.

use super::prelude::Prelude;
use crate::kernels::args::{AttentionArgs, Divisor, SPLIT_ROW_MULTIPLE};
use crate::problem::Problem;
use crate::{DeviceInfo, Error, Layout, Result};

/// Kernels number jobs and rows in `i32`, and every block may count one job past the end.
pub const MOST_JOBS: u64 = 1 << 30;
/// A shorter split would spend more on its Q and its partial result than on its keys.
pub const LEAST_SPLIT_KEYS: u64 = 256;
/// The most that partial results may take, where splits only even out the work.
pub const MOST_SPLIT_BYTES: u64 = 32 << 20;

/// A problem's sizes. The lengths in a packed batch are on the device, so means stand for them.
pub struct Sizes {
    pub batch: u64,
    pub queries: u64,
    pub keys: u64,
    pub heads_per_kv_head: u64,
    pub output_rows: u64,
    /// The most keys that one query sees.
    pub window: u64,
    /// The bytes of one key and its value.
    pub key_bytes: u64,
    /// The bytes of one row of one split, as in `SplitWorkspace`: a denominator and a padded row.
    pub split_row_bytes: u64,
}

impl Sizes {
    pub fn of(problem: &Problem) -> Sizes {
        let (args, packed_q) = (&problem.args, problem.has_packed_queries());
        let batch = args.sequences.batch as u64;
        let mean =
            |length: i32, packed| (length as u64).div_ceil(if packed { batch.max(1) } else { 1 });
        let tokens = args.sequences.len_q as u64 * if packed_q { 1 } else { batch };
        let padded_row = (args.head_dim_v as u64).next_multiple_of(SPLIT_ROW_MULTIPLE as u64);
        let row_bytes =
            |rows: &Layout| (rows.shape().last().unwrap_or(&0) * rows.dtype().size()) as u64;
        Sizes {
            batch,
            queries: mean(args.sequences.len_q, packed_q),
            keys: mean(args.sequences.len_k, problem.layouts.cu_seqlens_k.is_some()),
            heads_per_kv_head: (args.heads_q / args.heads_kv).max(1) as u64,
            output_rows: tokens.saturating_mul(args.heads_q as u64),
            window: (i64::from(args.band.upper) - i64::from(args.band.lower) + 1).max(0) as u64,
            key_bytes: row_bytes(&problem.layouts.k) + row_bytes(&problem.layouts.v),
            split_row_bytes: 4 * (2 + padded_row),
        }
    }

    pub fn rows_per_kv_head(&self) -> u64 {
        self.queries * self.heads_per_kv_head
    }
}

/// How a kernel tiles a sequence: as `streams` runs of rows, each some heads' queries.
pub struct Tile {
    pub streams: u64,
    pub rows_per_query: u64,
    pub rows: u64,
    pub keys: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Jobs {
    /// Of each stream.
    pub query_tiles: u64,
    /// Of all the sequences.
    pub streams: u64,
    /// How many streams run together, so that their keys and values share the last-level cache.
    pub group_streams: u64,
    /// As in [`AttentionArgs`].
    pub abreast: u64,
    pub splits: u64,
    pub count: u64,
    pub output_rows: u32,
    /// A job's queries, each with all the heads of a K/V head.
    pub tile_rows: u64,
    pub tile_keys: u32,
    pub prelude: Option<Prelude>,
    /// Where in the workspace a counter lies that deals out jobs of unequal length.
    pub counter_offset: Option<usize>,
    pub workspace_bytes: usize,
    /// If not, a launch that lacks it goes [bare](Self::bare).
    pub needs_workspace: bool,
}

impl Jobs {
    /// `best_splits` is given the count of unsplit jobs, unless the caller forced the splits.
    pub fn new(
        problem: &Problem,
        device: &DeviceInfo,
        tile: &Tile,
        best_splits: impl FnOnce(u64) -> u64,
    ) -> Result<Jobs> {
        let (sequences, sizes) = (&problem.args.sequences, Sizes::of(problem));
        let rows = sequences.len_q as u64 * tile.rows_per_query;
        // A packed batch's tiles are numbered as `find_packed_tile` explains. The rows after its
        // last offset are one more sequence.
        let (query_tiles, streams) = match problem.has_packed_queries() {
            true => (rows / tile.rows + sizes.batch + 1, tile.streams),
            false => (rows.div_ceil(tile.rows), tile.streams * sizes.batch),
        };
        let unsplit = query_tiles.saturating_mul(streams);
        let splits = match problem.splits {
            Some(forced) => forced
                .min((sequences.len_k as u32).div_ceil(tile.keys))
                .into(),
            None => best_splits(unsplit),
        }
        .max(1);
        let (count, output_rows) = (unsplit.saturating_mul(splits), sizes.output_rows);
        if count.max(output_rows) > MOST_JOBS {
            let feature = format!(
                "{output_rows} rows of output in {count} jobs ({splits} splits) in one call"
            );
            return Err(Error::unsupported(device.id, feature));
        }
        let mask = &problem.args.mask;
        let shares_bias = mask.batch == 0
            && mask.head != 0
            && mask.token != 0
            && query_tiles > 1
            && !problem.has_packed_queries();
        // `SplitWorkspace` pads its denominators to an even count.
        let split_rows = if splits > 1 { output_rows * splits } else { 0 };
        Ok(Jobs {
            query_tiles,
            streams,
            group_streams: streams.max(1),
            abreast: if shares_bias { sizes.batch.max(1) } else { 1 },
            splits,
            count,
            output_rows: output_rows as u32,
            tile_rows: tile.rows * sizes.heads_per_kv_head / tile.rows_per_query,
            tile_keys: tile.keys,
            prelude: None,
            counter_offset: None,
            workspace_bytes: (split_rows.next_multiple_of(2) * sizes.split_row_bytes) as usize,
            // Splits that only even out a grid are worth less than a launch that fails.
            needs_workspace: splits > 1
                && (2 * unsplit <= device.compute_units.into() || problem.splits.is_some()),
        })
    }

    /// Without splits, a prelude or a counter.
    pub fn bare(self) -> Jobs {
        Jobs {
            splits: 1,
            count: self.query_tiles * self.streams,
            prelude: None,
            counter_offset: None,
            ..self
        }
    }

    /// Makes the groups even, and no larger than `limit`.
    pub fn limit_groups(&mut self, limit: u64) {
        let groups = self.streams.div_ceil(limit.max(1)).max(1);
        self.group_streams = self.streams.div_ceil(groups).max(1);
    }

    /// Adds to the workspace, and returns the offset of the addition.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self
            .workspace_bytes
            .next_multiple_of(crate::kernels::args::WORKSPACE_ALIGNMENT);
        self.workspace_bytes = offset + bytes;
        offset
    }

    pub fn describe(&self, args: &mut AttentionArgs) {
        args.abreast = Divisor::new(self.abreast);
        let (grid, prelude) = (&mut args.grid, &mut args.prelude);
        prelude.job_counter = (self.counter_offset).map_or(0, |at| grid.workspace + at as u64);
        prelude.tile_rows = self.tile_rows as i32;
        prelude.tile_keys = self.tile_keys as i32;
        grid.query_tiles = self.query_tiles as i32;
        grid.heads_per_group = self.group_streams as i32;
        grid.splits = self.splits as i32;
    }
}
