//! Where one sequence's tokens lie, whether they are dense, packed or paged.

use std::ops::Range;

use super::pointer;
use super::row::{Row, row_address};
use crate::DType;
use crate::kernels::args::{AttentionArgs, Rows, Sequences, Table};

/// The most keys that a kernel takes at a time.
pub(super) const MAX_TILE_KEYS: usize = 128;

/// The address of a table's entry.
pub(super) fn entry(table: &Table, row: usize, column: usize) -> *mut i32 {
    let offset = row as i64 * table.row + column as i64 * table.column;
    pointer(table.address.wrapping_add_signed(offset)).cast()
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sequence<'a> {
    all: &'a Sequences,
    pub index: usize,
    pub queries: usize,
    /// The valid keys.
    pub keys: usize,
    /// The keys before this one are hidden.
    pub start: usize,
    /// Whether these are spare rows of Q, which have no keys and no sink.
    pub is_padding: bool,
    first_query: usize,
    first_key: usize,
}

impl<'a> Sequence<'a> {
    /// How many an attention call has. The rows of a packed Q after its last offset are one more, of
    /// padding, and with `q_lens` so are the spare rows of each sequence.
    pub fn count(args: &AttentionArgs) -> usize {
        let all = &args.sequences;
        let parts = if args.masks.q_lens.address == 0 { 1 } else { 2 };
        parts * all.batch as usize + usize::from(all.cu_seqlens_q.address != 0)
    }

    /// # Safety
    /// As for [`new`](Self::new), and `number` is below the [`count`](Self::count).
    pub unsafe fn of_call(args: &'a AttentionArgs, number: usize) -> Self {
        let (all, masks, batch) = (&args.sequences, &args.masks, args.sequences.batch as usize);
        let read = |table: &Table, row| {
            // SAFETY: a table that is present has an entry per sequence, and offsets have one more.
            (table.address != 0).then(|| unsafe { entry(table, row, 0).read() as usize })
        };
        let padding = |index, rows: Range<usize>| Sequence {
            all,
            index,
            queries: rows.len(),
            keys: 0,
            start: 0,
            is_padding: true,
            first_query: rows.start,
            first_key: 0,
        };
        if number + 1 == Self::count(args)
            && let Some(last_offset) = read(&all.cu_seqlens_q, batch)
        {
            return padding(batch, last_offset..all.len_q as usize);
        }
        // SAFETY: the caller vouches for the tables.
        let whole = unsafe { Self::new(all, number % batch) };
        let queries = read(&masks.q_lens, whole.index).unwrap_or(whole.queries);
        if number >= batch {
            let first = whole.first_query;
            return padding(whole.index, first + queries..first + whole.queries);
        }
        let start = read(&masks.kv_starts, whole.index).unwrap_or(0);
        Sequence {
            queries,
            start,
            ..whole
        }
    }

    /// # Safety
    /// The tables are readable while the result is in use, and what they hold has been validated.
    pub unsafe fn new(all: &'a Sequences, index: usize) -> Self {
        assert!(index < all.batch as usize);
        // SAFETY: a table that is present has an entry per sequence, and offsets have one more.
        let read = |table: &Table, row: usize| unsafe { entry(table, row, 0).read() as usize };
        let rows = |offsets: &Table, stored: i32| match offsets.address {
            0 => 0..stored as usize,
            _ => read(offsets, index)..read(offsets, index + 1),
        };
        let queries = rows(&all.cu_seqlens_q, all.len_q);
        let stored = rows(&all.cu_seqlens_k, all.len_k);
        Sequence {
            all,
            index,
            queries: queries.len(),
            keys: match all.kv_lens.address {
                0 => stored.len(),
                _ => read(&all.kv_lens, index),
            },
            start: 0,
            is_padding: false,
            first_query: queries.start,
            first_key: stored.start,
        }
    }

    /// A number for a query that no other query of the batch has, below the count of them all.
    pub fn query_number(&self, token: usize) -> usize {
        match self.all.cu_seqlens_q.address {
            0 => self.index * self.all.len_q as usize + self.first_query + token,
            _ => self.first_query + token,
        }
    }

    /// For `q`, `out` and `lse`.
    #[inline]
    pub fn query_address(&self, rows: &Rows, token: usize, head: usize) -> u64 {
        assert!(token < self.queries);
        row_address(rows, [self.index, self.first_query + token, head])
    }

    /// The address of a key's first head, and how many keys from it on are evenly spaced.
    pub fn key_address(&self, rows: &Rows, key: usize) -> (u64, usize) {
        assert!(key < self.keys);
        if self.all.block_table.address == 0 {
            let address = row_address(rows, [self.index, self.first_key + key, 0]);
            return (address, self.keys - key);
        }
        let page_size = self.all.page_size as usize;
        let (slot, token) = (key / page_size, key % page_size);
        // SAFETY: the table has a slot for every valid key.
        let page = unsafe { entry(&self.all.block_table, self.index, slot).read() };
        // Where a mask hides all its keys, the slot may hold anything.
        let page = page.clamp(0, self.all.pages - 1);
        (
            row_address(rows, [page as usize, token, 0]),
            page_size - token,
        )
    }
}

/// The rows of K or V for a few consecutive keys, at every head.
pub(super) struct Tile {
    addresses: [u64; MAX_TILE_KEYS],
    keys: usize,
    rows: Rows,
    heads: usize,
    head_dim: usize,
    dtype: DType,
    /// The sequence's scale for each head, if it has any.
    scales: Option<Row>,
}

impl Tile {
    /// # Safety
    /// `rows` is a K or V of the sequence's call with `[heads, head_dim]` values of `dtype` for
    /// each key, and `scales` is its table. Both stay readable while the tile is in use.
    pub unsafe fn new(
        sequence: &Sequence<'_>,
        keys: Range<usize>,
        rows: &Rows,
        [heads, head_dim]: [i32; 2],
        (dtype, scales): (DType, &Table),
    ) -> Tile {
        assert!(keys.end <= sequence.keys);
        let mut addresses = [0; MAX_TILE_KEYS];
        let mut done = 0;
        while done < keys.len() {
            let (first, spaced) = sequence.key_address(rows, keys.start + done);
            let run = spaced.min(keys.len() - done);
            for (i, address) in addresses[done..done + run].iter_mut().enumerate() {
                *address = first.wrapping_add_signed(i as i64 * rows.token);
            }
            done += run;
        }
        let scales = (scales.address != 0 && !keys.is_empty()).then(|| {
            let address = entry(scales, 0, sequence.index).addr() as u64;
            // SAFETY: a sequence that has keys has an `f32` in the table for each head.
            unsafe { Row::new(address, scales.row, heads as usize, DType::F32) }
        });
        Tile {
            addresses,
            keys: keys.len(),
            rows: *rows,
            heads: heads as usize,
            head_dim: head_dim as usize,
            dtype,
            scales,
        }
    }

    /// A tile of one head over contiguous rows.
    ///
    /// # Safety
    /// `staged` stays unchanged while the tile is in use.
    pub unsafe fn over(staged: &[f32], head_dim: usize) -> Tile {
        let keys = staged.len() / head_dim;
        let mut addresses = [0; MAX_TILE_KEYS];
        for (address, row) in addresses[..keys].iter_mut().zip(staged.chunks(head_dim)) {
            *address = row.as_ptr().expose_provenance() as u64;
        }
        let rows = Rows {
            element: size_of::<f32>() as i64,
            ..Rows::default()
        };
        Tile {
            addresses,
            keys,
            rows,
            heads: 1,
            head_dim,
            dtype: DType::F32,
            scales: None,
        }
    }

    #[inline(always)]
    pub fn head(&self, head: usize) -> HeadTile<'_> {
        assert!(head < self.heads);
        HeadTile {
            addresses: &self.addresses[..self.keys],
            offset: head as i64 * self.rows.head,
            step: self.rows.element,
            head_dim: self.head_dim,
            dtype: self.dtype,
            scale: self.scales.map_or(1.0, |scales| scales.get(head)),
        }
    }
}

/// One head of a [`Tile`].
#[derive(Clone, Copy)]
pub(super) struct HeadTile<'a> {
    addresses: &'a [u64],
    offset: i64,
    step: i64,
    head_dim: usize,
    dtype: DType,
    scale: f32,
}

impl HeadTile<'_> {
    #[inline(always)]
    pub fn keys(self) -> usize {
        self.addresses.len()
    }

    #[inline(always)]
    pub fn head_dim(self) -> usize {
        self.head_dim
    }

    #[inline(always)]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub fn scale(self) -> f32 {
        self.scale
    }

    /// Whether each row is contiguous and a whole number of vectors.
    pub fn is_whole_vectors(self, lanes: usize) -> bool {
        self.step == self.dtype.size() as i64 && self.head_dim.is_multiple_of(lanes)
    }

    #[inline(always)]
    fn address(self, key: usize) -> u64 {
        self.addresses[key].wrapping_add_signed(self.offset)
    }

    /// The first element of a row.
    #[inline(always)]
    pub fn first(self, key: usize) -> *const u8 {
        pointer(self.address(key))
    }

    #[inline(always)]
    pub fn row(self, key: usize) -> Row {
        // SAFETY: the tile's maker vouched for its rows, and the key and head have been checked.
        unsafe { Row::new(self.address(key), self.step, self.head_dim, self.dtype) }
            .scaled(self.scale)
    }
}
