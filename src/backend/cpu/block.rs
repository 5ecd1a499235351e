//! A block of queries, and all that it reads and writes.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::row::{Row, row_address};
use super::sequence::{Sequence, Tile, entry};
use crate::DType;
use crate::kernels::args::{AttentionArgs, Pattern, Rows, Table};
use crate::problem::Visibility;

/// How the scale is shared out. Queries take its sign and any power of two below one, which is
/// exact, keeps the order of the scores, and lets no dot product overflow before its score would.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scaling {
    pub query: f32,
    /// Multiplies dot products before the softcap and the bias. It is 1 where there is nothing
    /// but hiding to apply, and the softmax then works in the units of the dot products.
    pub dot: f32,
    /// From the softmax's units to true scores.
    pub to_score: f32,
    /// From the softmax's units to base-two logarithms.
    pub to_log2: f32,
}

impl Scaling {
    pub fn new(args: &AttentionArgs) -> Scaling {
        let size = args.scale.abs();
        let (query, rest) = if size.is_normal() {
            let power = f32::from_bits(size.to_bits() & f32::INFINITY.to_bits()).min(1.0);
            (power.copysign(args.scale), size / power)
        } else if size == 0.0 {
            (0.0, 1.0)
        } else {
            let power = f32::MIN_POSITIVE;
            (power.copysign(args.scale), size / power)
        };
        let adds = args.mask.address != 0 && args.mask_dtype != DType::Bool;
        let modified = adds || args.softcap != 0.0 || args.alibi_slopes.address != 0;
        let (dot, to_score) = if modified || !(rest * LOG2_E).is_finite() {
            (rest, 1.0)
        } else {
            (1.0, rest)
        };
        Scaling {
            query,
            dot,
            to_score,
            to_log2: to_score * LOG2_E,
        }
    }
}

/// One query of a sequence.
#[derive(Clone, Copy, Debug)]
pub(super) struct Query {
    pub token: usize,
    pub head: usize,
}

/// Some rows of some K/V heads of a sequence. A K/V head's rows are all the queries that read it,
/// in the order of their tokens, so that grouped heads share each tile of K and V.
#[derive(Clone, Debug)]
pub(super) struct Block<'a> {
    args: &'a AttentionArgs,
    pub scaling: Scaling,
    pub sequence: Sequence<'a>,
    pub kv_heads: Range<usize>,
    pub rows: Range<usize>,
    group: usize,
}

impl<'a> Block<'a> {
    /// # Safety
    /// `args` is a valid call whose tensors outlive the block, and `sequence` is one of its own.
    pub unsafe fn new(
        args: &'a AttentionArgs,
        sequence: Sequence<'a>,
        kv_heads: Range<usize>,
        rows: Range<usize>,
    ) -> Self {
        Block {
            args,
            scaling: Scaling::new(args),
            sequence,
            kv_heads,
            rows,
            group: (args.heads_q / args.heads_kv) as usize,
        }
    }

    #[inline(always)]
    pub fn args(&self) -> &'a AttentionArgs {
        self.args
    }

    pub fn query_count(&self) -> usize {
        self.kv_heads.len() * self.rows.len()
    }

    #[inline(always)]
    pub fn query(&self, kv_head: usize, row: usize) -> Query {
        Query {
            token: row / self.group,
            head: kv_head * self.group + row % self.group,
        }
    }

    /// The queries head by head, which is the order of their results.
    pub fn queries(&self) -> impl Iterator<Item = Query> {
        let of_head = move |kv_head| self.rows.clone().map(move |row| self.query(kv_head, row));
        self.kv_heads.clone().flat_map(of_head)
    }

    #[inline(always)]
    pub fn visibility(&self) -> Visibility<'a> {
        Visibility {
            args: self.args,
            queries: self.sequence.queries,
            keys: self.sequence.keys,
            start: self.sequence.start,
        }
    }

    /// The first and the last token of some rows.
    #[inline(always)]
    pub fn tokens(&self, rows: &Range<usize>) -> [usize; 2] {
        [rows.start / self.group, (rows.end - 1) / self.group]
    }

    /// The query heads that read a K/V head.
    pub fn heads(&self, kv_head: usize) -> Range<usize> {
        kv_head * self.group..(kv_head + 1) * self.group
    }

    /// The keys among `keys` that are in the band of any of `rows`.
    pub fn seen_by_any(&self, rows: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        self.visibility().between(self.tokens(rows), keys)
    }

    /// The keys among `keys` that are in the band of all of `rows`.
    pub fn seen_by_all(&self, rows: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        let [first, last] = self.tokens(rows);
        self.visibility().between([last, first], keys)
    }

    /// The keys in the band of any query of the whole sequence.
    pub fn seen_by_sequence(&self) -> Range<usize> {
        self.visibility().seen_by_any()
    }

    pub fn k(&self, keys: Range<usize>) -> Tile {
        let (args, shape) = (self.args, [self.args.heads_kv, self.args.head_dim]);
        let stored = (args.k_dtype, &args.k_scale);
        // SAFETY: this is the call's K, with its shape, type and scales.
        unsafe { Tile::new(&self.sequence, keys, &args.k, shape, stored) }
    }

    pub fn v(&self, keys: Range<usize>) -> Tile {
        let (args, shape) = (self.args, [self.args.heads_kv, self.args.head_dim_v]);
        let stored = (args.v_dtype, &args.v_scale);
        // SAFETY: this is the call's V, with its shape, type and scales.
        unsafe { Tile::new(&self.sequence, keys, &args.v, shape, stored) }
    }

    #[inline(always)]
    pub fn q(&self, query: Query) -> Row {
        let args = self.args;
        // SAFETY: this is the call's Q, with its head size and type.
        unsafe { self.row(&args.q, query, args.head_dim, args.dtype) }
    }

    #[inline(always)]
    pub fn out(&self, query: Query) -> Row {
        let args = self.args;
        // SAFETY: this is the call's output, with its head size and type.
        unsafe { self.row(&args.out, query, args.head_dim_v, args.dtype) }
    }

    /// A row of one element.
    #[inline(always)]
    pub fn lse(&self, query: Query) -> Option<Row> {
        let lse = &self.args.lse;
        // SAFETY: the call's lse has an `f32` for each query.
        (lse.address != 0).then(|| unsafe { self.row(lse, query, 1, DType::F32) })
    }

    #[inline(always)]
    pub fn mask(&self, query: Query) -> Option<Row> {
        let (mask, dtype, keys) = (&self.args.mask, self.args.mask_dtype, self.sequence.keys);
        assert!(query.token < self.sequence.queries && query.head < self.args.heads_q as usize);
        let address = row_address(mask, [self.sequence.index, query.token, query.head]);
        // SAFETY: the call's mask reaches each of this sequence's queries and keys.
        (mask.address != 0).then(|| unsafe { Row::new(address, mask.element, keys, dtype) })
    }

    /// The entries of one of the call's patterns for a query.
    #[inline(always)]
    pub fn pattern(&self, pattern: &Pattern, query: Query) -> Row {
        let (sequence, entries) = (&self.sequence, &pattern.entries);
        assert!(query.token < sequence.queries && query.head < self.args.heads_q as usize);
        let count = match pattern.on_tail {
            0 => sequence.keys.div_ceil(pattern.keys.value as usize),
            _ => sequence.queries,
        };
        let row = query.token / pattern.queries.value as usize;
        let address = row_address(entries, [sequence.index, row, query.head]);
        // SAFETY: the call's patterns reach each of this sequence's queries and keys.
        unsafe { Row::new(address, entries.element, count, DType::Bool) }
    }

    #[inline(always)]
    pub fn alibi_slope(&self, query: Query) -> Option<f32> {
        // SAFETY: these are the call's slopes, with their type.
        unsafe { self.per_head(&self.args.alibi_slopes, self.args.alibi_dtype, query) }
    }

    #[inline(always)]
    pub fn sink(&self, query: Query) -> Option<f32> {
        // SAFETY: these are the call's sinks, with their type.
        unsafe { self.per_head(&self.args.sinks, self.args.sinks_dtype, query) }
    }

    /// # Safety
    /// `rows` has `len` elements of `dtype` for each query of the call.
    #[inline(always)]
    unsafe fn row(&self, rows: &Rows, query: Query, len: i32, dtype: DType) -> Row {
        assert!(query.head < self.args.heads_q as usize);
        let address = self.sequence.query_address(rows, query.token, query.head);
        // SAFETY: the token and the head have been checked, and the caller vouches for the rest.
        unsafe { Row::new(address, rows.element, len as usize, dtype) }
    }

    /// # Safety
    /// `table` is absent, or has an element of `dtype` for each query head and sequence.
    #[inline(always)]
    unsafe fn per_head(&self, table: &Table, dtype: DType, query: Query) -> Option<f32> {
        if table.address == 0 || self.sequence.is_padding {
            return None;
        }
        let address = entry(table, 0, self.sequence.index).addr() as u64;
        // SAFETY: the caller vouches for the table.
        let heads = unsafe { Row::new(address, table.row, self.args.heads_q as usize, dtype) };
        Some(heads.get(query.head))
    }
}
