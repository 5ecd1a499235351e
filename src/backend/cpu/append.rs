//! Rotates new tokens, quantises them and writes them to a cache, as `common/append.hpp` does.

use std::ops::Range;

use super::row::{Row, row_address};
use super::sequence::entry;
use crate::kernels::args::{AppendArgs, AppendPart, Table};
use crate::kernels::dtype::BLOCK_VALUES;
use crate::{DType, Error, Result, quantised};

/// Nothing is written if a table is wrong, or if a token has no place and nothing counts that.
///
/// # Safety
/// `args` names valid memory that nothing else uses meanwhile, and its offsets are valid.
pub(super) unsafe fn append(args: &AppendArgs) -> Result<()> {
    let batches = 0..args.sequences.batch as usize;
    // SAFETY: the caller vouches for it all.
    let mut growths = batches.map(|batch| unsafe { Growth::new(args, batch) });
    growths.clone().try_for_each(|growth| growth?.check())?;
    growths.try_for_each(|growth| growth?.write())
}

/// A sequence's rows of the new tensors, and how many of them are tokens to add after its old ones.
struct Growth<'a> {
    args: &'a AppendArgs,
    batch: usize,
    rows: Range<usize>,
    count: usize,
    old: usize,
}

/// Why a token has no place.
enum Lack {
    Room,
    Slot(i32),
    Page { run: usize, page: i32 },
    Angles(i32),
}

impl<'a> Growth<'a> {
    /// # Safety
    /// As for [`append`], while the result is in use.
    unsafe fn new(args: &'a AppendArgs, batch: usize) -> Result<Self> {
        let all = &args.sequences;
        // SAFETY: a table that is present has an entry per sequence, and offsets have one more.
        let read =
            |table: &Table, row| (table.address != 0).then(|| unsafe { *entry(table, row, 0) });
        let offset = |row, otherwise| read(&all.cu_seqlens_q, row).unwrap_or(otherwise) as usize;
        let rows = offset(batch, 0)..offset(batch + 1, all.len_q);
        let within = |name, table, absent, most| match read(table, batch).unwrap_or(absent) {
            entry if (0..=most).contains(&entry) => Ok(entry as usize),
            entry => {
                let rule = format!("must be from 0 to {most}, which the sequence has room for");
                Err(Error::value(format!("{name}[{batch}]"), entry, rule))
            }
        };
        let stored = args.parts[0].tokens.min(rows.len() as i32);
        Ok(Growth {
            args,
            batch,
            rows,
            count: within("counts", &args.counts, stored, stored)?,
            old: within("cache_lens", &all.kv_lens, 0, all.len_k)?,
        })
    }

    /// A token's entry of a table, or else its place in the sequence.
    fn entry_or_place(&self, table: &Table, index: usize) -> i32 {
        match table.address {
            0 => (self.old + index) as i32,
            // SAFETY: a table that is present has an entry for each token of its part.
            _ => unsafe { *entry(table, self.batch, self.rows.start + index) },
        }
    }

    fn position(&self, part: &AppendPart, index: usize) -> Result<usize, Lack> {
        let position = self.entry_or_place(&part.positions, index);
        match self.args.rotary.positions {
            0 => Ok(0),
            most if position.cast_unsigned() < most => Ok(position as usize),
            _ => Err(Lack::Angles(position)),
        }
    }

    /// A token's page, its place in that, and its position. It has none if it is to be skipped.
    fn place(&self, index: usize) -> Result<Option<[usize; 3]>, Lack> {
        let (args, all) = (self.args, &self.args.sequences);
        let slot = self.entry_or_place(&args.slots, index);
        if slot < 0 {
            return Ok(None);
        }
        let run = (slot / all.page_size) as usize;
        let page = match (args.slots.address, all.block_table.address) {
            (1.., _) if run >= all.pages as usize => return Err(Lack::Slot(slot)),
            (1.., _) => run,
            _ if slot >= all.len_k => return Err(Lack::Room),
            (_, 0) => self.batch,
            // SAFETY: the table has an entry for every key that the sequence has room for.
            _ => match unsafe { *entry(&all.block_table, self.batch, run) } {
                page if (0..all.pages).contains(&page) => page as usize,
                page => return Err(Lack::Page { run, page }),
            },
        };
        let position = self.position(&args.parts[0], index)?;
        Ok(Some([page, (slot % all.page_size) as usize, position]))
    }

    fn queries(&self) -> Range<usize> {
        0..self.rows.len().min(self.args.parts[2].tokens as usize)
    }

    fn check(&self) -> Result<()> {
        if self.args.overflow.address != 0 {
            return Ok(());
        }
        let keys = (0..self.count).map(|index| self.place(index).err());
        let queries = (self.queries()).map(|index| self.position(&self.args.parts[2], index).err());
        let (all, batch) = (&self.args.sequences, self.batch);
        let pages = || format!("the cache has {} pages of {}", all.pages, all.page_size);
        Err(match keys.chain(queries).flatten().next() {
            None => return Ok(()),
            Some(Lack::Room) => Error::CacheFull {
                resource: format!("tokens in sequence {batch}"),
                needed: self.old + self.count,
                available: all.len_k as usize,
            },
            Some(Lack::Slot(slot)) => Error::value("an entry of slots", slot, pages()),
            Some(Lack::Page { run, page }) => {
                Error::value(format!("block_table[{batch}][{run}]"), page, pages())
            }
            Some(Lack::Angles(position)) => {
                let rule = format!("rotary_cos has {} rows", self.args.rotary.positions);
                Error::value(format!("a position in sequence {batch}"), position, rule)
            }
        })
    }

    fn write(&self) -> Result<()> {
        let (args, [k, v, q]) = (self.args, &self.args.parts);
        let mut dropped = 0;
        for index in 0..self.count {
            match self.place(index) {
                Ok(Some(place)) => [k, v]
                    .iter()
                    .try_for_each(|part| self.write_token(part, index, place))?,
                Ok(None) => {}
                Err(_) => dropped += 1,
            }
        }
        for index in self.queries() {
            let last = args.rotary.positions as usize - 1;
            let position = self.position(q, index).unwrap_or(last);
            self.write_token(q, index, [self.batch, self.rows.start + index, position])?;
        }
        let own = |table: &Table| (table.address != 0).then(|| entry(table, self.batch, 0));
        // SAFETY: each table has an entry for the sequence, which is ours to write.
        unsafe {
            if let Some(length) = own(&args.new_lens) {
                *length = args.sequences.len_k.min((self.old + self.count) as i32);
            }
            if let Some(overflow) = own(&args.overflow) {
                *overflow = (*overflow).wrapping_add(dropped);
            }
        }
        Ok(())
    }

    fn write_token(&self, part: &AppendPart, index: usize, place: [usize; 3]) -> Result<()> {
        let [page, token, position] = place;
        let (rotary, pairs) = (&self.args.rotary, part.pairs as usize);
        let (width, dtype) = (part.width as usize, part.to_dtype);
        let stored = |dtype: DType| {
            if dtype.is_quantised() {
                DType::U8
            } else {
                dtype
            }
        };
        let is_copy = part.from_dtype == dtype && pairs == 0;
        let bytes_of = |values| dtype.stored_width(values).expect("whole blocks");
        for head in 0..part.heads as usize {
            let from = row_address(&part.from, [self.batch, self.rows.start + index, head]);
            let to = row_address(&part.to, [page, token, head]);
            let to_width = if is_copy { width } else { bytes_of(width) };
            // SAFETY: the rows lie in their tensors, the tables have the position and the pairs, and
            // `to` is ours to write.
            unsafe {
                let from = Row::new(from, part.from.element, width, stored(part.from_dtype));
                let to = Row::new(to, part.to.element, to_width, stored(dtype));
                if is_copy {
                    to.copy_from(from);
                    continue;
                }
                let angles = [&rotary.cos, &rotary.sin].map(|table| {
                    let first = entry(table, position, 0).addr() as u64;
                    Row::new(first, table.column, pairs, rotary.dtype)
                });
                let value = |at| rotated(from, angles, rotary.is_interleaved != 0, at);
                if !dtype.is_quantised() {
                    (0..width).for_each(|at| to.set(at, value(at)));
                    continue;
                }
                let scale = match part.scale.address {
                    0 => 1.0,
                    _ => *entry(&part.scale, head, self.batch).cast::<f32>(),
                };
                let (mut values, mut bytes) = ([0.0; BLOCK_VALUES], [0_u8; 2 * BLOCK_VALUES]);
                for first in (0..width).step_by(BLOCK_VALUES) {
                    let values = &mut values[..BLOCK_VALUES.min(width - first)];
                    let target = to.slice(bytes_of(first)..bytes_of(first + values.len()));
                    (values.iter_mut().zip(first..)).for_each(|(x, at)| *x = value(at) / scale);
                    quantised::encode(dtype, values, &mut bytes[..target.len()])?;
                    let encoded = bytes.as_ptr().expose_provenance() as u64;
                    target.copy_from(Row::new(encoded, 1, target.len(), DType::U8));
                }
            }
        }
        Ok(())
    }
}

fn rotated(row: Row, [cos, sin]: [Row; 2], is_interleaved: bool, element: usize) -> f32 {
    let pairs = cos.len();
    let (pair, other) = match element {
        _ if element >= 2 * pairs => return row.get(element),
        _ if is_interleaved => (element / 2, element ^ 1),
        _ if element < pairs => (element, element + pairs),
        _ => (element - pairs, element - pairs),
    };
    let sin = if other < element {
        sin.get(pair)
    } else {
        -sin.get(pair)
    };
    row.get(element) * cos.get(pair) + row.get(other) * sin
}
