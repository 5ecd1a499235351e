//! Plans the survey, which lists for each job the key tiles that the masks leave it.

use crate::backend::gpu::{Jobs, Tile};
use crate::kernels::args::{AttentionArgs, MOST_LISTED_TILES, Rows};
use crate::problem::Problem;

/// With no more keys than this, another launch costs more than it could save.
const FEW_KEYS: i32 = 128;
/// A call whose lists would be larger goes without, and applies its masks to every tile.
const MOST_LIST_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Survey {
    /// Their address is an offset in the workspace. Sequences, or K/V heads, that the masks and the
    /// lengths treat alike share their lists, and have a stride of 0.
    pub lists: Rows,
    pub count: u32,
}

impl Survey {
    /// Adds the lists to the workspace, if the call gains by them.
    pub fn new(problem: &Problem, tile: &Tile, jobs: &mut Jobs) -> Option<Survey> {
        let (args, all) = (&problem.args, &problem.layouts);
        let keys = args.sequences.len_k.min(args.masks.most_keys);
        let key_tiles = (keys as u32).div_ceil(tile.keys);
        // Whether there is a survey depends on sizes, and it changes the last bits.
        let is_wanted =
            (all.mask.is_some() || all.block_mask.is_some()) && !problem.batch_invariant;
        if !is_wanted || keys <= FEW_KEYS || key_tiles > MOST_LISTED_TILES {
            return None;
        }
        let masks = [
            args.mask,
            args.masks.patterns[0].entries,
            args.masks.patterns[1].entries,
        ];
        let tables = [&all.q_lens, &all.kv_lens, &all.kv_starts, &all.cu_seqlens_k];
        let by_head = masks.iter().any(|mask| mask.head != 0);
        // The tiles of a packed batch are numbered across it.
        let by_sequence = !problem.has_packed_queries()
            && (masks.iter().any(|mask| mask.batch != 0) || tables.iter().any(|t| t.is_some()));
        let heads = if by_head { args.heads_kv as u64 } else { 1 };
        let sequences = if by_sequence {
            args.sequences.batch as u64
        } else {
            1
        };
        // Each split adds a count and an end to its row.
        let row_bytes = 4 * (u64::from(key_tiles) + 2 * jobs.splits);
        let rows = jobs.query_tiles.saturating_mul(heads * sequences);
        let bytes = rows.saturating_mul(row_bytes);
        if !(1..=MOST_LIST_BYTES).contains(&bytes) {
            return None;
        }
        let head_bytes = (jobs.query_tiles * row_bytes) as i64;
        Some(Survey {
            lists: Rows {
                address: jobs.reserve(bytes as usize) as u64,
                batch: i64::from(by_sequence) * heads as i64 * head_bytes,
                token: row_bytes as i64,
                head: i64::from(by_head) * head_bytes,
                element: 4,
            },
            count: (rows * jobs.splits) as u32,
        })
    }

    /// The call without the sequences and heads that share another's lists.
    pub fn distinct_part(&self, mut args: AttentionArgs) -> AttentionArgs {
        if self.lists.head == 0 {
            (args.heads_q, args.heads_kv) = (args.heads_q / args.heads_kv, 1);
        }
        if self.lists.batch == 0 && args.sequences.cu_seqlens_q.address == 0 {
            args.sequences.batch = 1;
        }
        args
    }
}
