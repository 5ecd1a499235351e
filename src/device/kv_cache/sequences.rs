//! What happens to a sequence between steps: it is cut back, forked or pruned.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::KvCache;
use super::pages::page_at;
use super::storage::Place;
use super::tables::Table;
use crate::{Error, Result, Stream};

impl KvCache {
    /// Keeps the first `length` tokens of a sequence, as after a rejected draft, and gives up the pages
    /// beyond them. A length of 0 makes its place ready for a new sequence.
    ///
    /// # Errors
    /// If there is no such sequence, it is shorter than `length` or has forgotten more, or the runtime
    /// fails.
    pub fn truncate(&mut self, stream: &Stream, sequence: usize, length: usize) -> Result<()> {
        self.expect_stream(stream)?;
        self.expect_prefix(sequence, "length", length)?;
        self.shorten(sequence, length);
        self.end_step(stream)
    }

    /// Replaces sequence `to` with the first `length` tokens of sequence `from`. They share those pages,
    /// and whichever writes to one first gets a copy. So a place that is never stepped keeps a prefix
    /// for any number of others. A contiguous cache copies the tokens at once.
    ///
    /// # Errors
    /// If the two are one, and as for [`truncate`](Self::truncate).
    pub fn fork(&mut self, stream: &Stream, from: usize, to: usize, length: usize) -> Result<()> {
        self.expect_stream(stream)?;
        self.expect_prefix(from, "length", length)?;
        self.expect_prefix(to, "length", 0)?;
        if from == to {
            return Err(Error::value(
                "to",
                to,
                "a sequence cannot be forked onto itself",
            ));
        }
        if self.pool.is_none() {
            self.storage.copy(stream, [from, 0], [to, 0], length)?;
        }
        self.shorten(to, 0);
        if let Some(pool) = &mut self.pool {
            for slot in pool.slots_of(0..length) {
                let page = page_at(&self.tables, from, slot);
                pool.put(&mut self.tables, [to, slot], page);
            }
        }
        self.forgotten[to] = self.forgotten[from].min(length);
        self.set_length(to, length);
        self.end_step(stream)
    }

    /// Keeps the accepted branch of a draft tree, whose tokens follow the sequence's `first`. `branch`
    /// numbers those to keep from 0, in rising order. They move up, and the rest are dropped.
    ///
    /// Keys are not turned again, so append a tree with each token's depth in its
    /// [`positions`](crate::Append::positions).
    ///
    /// # Errors
    /// If `branch` does not rise or leaves the sequence, and as for [`truncate`](Self::truncate).
    /// [`Error::CacheFull`] if a fork shares the draft's pages and there are none for a copy.
    pub fn keep(
        &mut self,
        stream: &Stream,
        sequence: usize,
        first: usize,
        branch: &[usize],
    ) -> Result<()> {
        self.expect_stream(stream)?;
        self.expect_prefix(sequence, "first", first)?;
        let drafted = self.lengths[sequence] - first;
        if !branch.is_sorted_by(|a, b| a < b) || branch.last() >= Some(&drafted) {
            let rule = format!("must rise, and stay below the draft's {drafted} tokens");
            return Err(Error::value("branch", format!("{branch:?}"), rule));
        }
        if !branch.is_empty() && first < self.forgotten[sequence] {
            return Err(self.has_forgotten(sequence, "first", first));
        }
        let in_place = (0..)
            .zip(branch)
            .take_while(|(to, from)| to == *from)
            .count();
        let moved = first + in_place..first + branch.len();
        let written = |b, _| if b == sequence { moved.clone() } else { 0..0 };
        self.expect_room(written)?;
        self.own(stream, written)?;
        for (to, from) in moved.zip(&branch[in_place..]) {
            let [from, to] = [first + from, to].map(|token| self.place(sequence, token));
            self.storage.copy(stream, from, to, 1)?;
        }
        self.shorten(sequence, first + branch.len());
        self.end_step(stream)
    }

    /// Gives up the pages that hold nothing but a sequence's first `count` tokens, which have left its
    /// window. Lengths and positions still count them. No later query may see them: the CPU would
    /// refuse it, and a GPU gives an unspecified result.
    ///
    /// # Errors
    /// If there is no such sequence, it is shorter than `count`, or the runtime fails.
    pub fn forget(&mut self, stream: &Stream, sequence: usize, count: usize) -> Result<()> {
        self.expect_stream(stream)?;
        let old = self.forgotten.get(sequence).copied().unwrap_or(0);
        self.expect_prefix(sequence, "count", count.max(old))?;
        self.forgotten[sequence] = count.max(old);
        if let Some(pool) = &mut self.pool {
            for slot in old / pool.size..count / pool.size {
                pool.put(&mut self.tables, [sequence, slot], None);
            }
        }
        self.end_step(stream)
    }

    pub(super) fn expect_stream(&self, stream: &Stream) -> Result<()> {
        stream.handle_on(self.device.id())?;
        if stream.is_capturing.load(Relaxed) {
            let rule = "a replay could not change the cache's sequences: capture only step_append and launches";
            return Err(Error::value("stream", "being captured", rule));
        }
        Ok(())
    }

    /// Fails unless a sequence can be cut back to `length`.
    fn expect_prefix(&self, sequence: usize, name: &str, length: usize) -> Result<()> {
        let Some(&old) = self.lengths.get(sequence) else {
            let rule = format!(
                "the cache has {} sequences, numbered from 0",
                self.config.batch
            );
            return Err(Error::value("sequence", sequence, rule));
        };
        if length > old {
            let rule = format!("sequence {sequence} has only {old} tokens");
            return Err(Error::value(name, length, rule));
        }
        match (1..self.forgotten[sequence]).contains(&length) {
            true => Err(self.has_forgotten(sequence, name, length)),
            false => Ok(()),
        }
    }

    fn has_forgotten(&self, sequence: usize, name: &str, value: usize) -> Error {
        let count = self.forgotten[sequence];
        Error::value(
            name,
            value,
            format!("sequence {sequence} has forgotten its first {count} tokens"),
        )
    }

    fn place(&self, sequence: usize, token: usize) -> Place {
        let Some(pool) = &self.pool else {
            return [sequence, token];
        };
        let page = page_at(&self.tables, sequence, token / pool.size);
        [page.expect("it is not forgotten"), token % pool.size]
    }

    /// Fails unless the pool has the pages to [`own`](Self::own) some tokens of each sequence, given its
    /// number and length.
    pub(super) fn expect_room(
        &mut self,
        written: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<()> {
        let writes = (self.lengths.iter().enumerate()).map(|(b, &length)| (b, written(b, length)));
        (self.pool.as_mut()).map_or(Ok(()), |pool| pool.expect_room(&self.tables, writes))
    }

    /// Gives tokens that are about to be written pages that no other sequence holds.
    pub(super) fn own(
        &mut self,
        stream: &Stream,
        written: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<()> {
        let Some(pool) = &mut self.pool else {
            return Ok(());
        };
        let size = pool.size;
        for (sequence, &length) in self.lengths.iter().enumerate() {
            for slot in pool.slots_of(written(sequence, length)) {
                pool.own(&mut self.tables, [sequence, slot], |from, to| {
                    let held = size.min(length - slot * size);
                    self.storage.copy(stream, [from, 0], [to, 0], held)
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn shorten(&mut self, sequence: usize, length: usize) {
        if let Some(pool) = &mut self.pool {
            let slots = length.div_ceil(pool.size)..self.lengths[sequence].div_ceil(pool.size);
            for slot in slots.rev() {
                pool.put(&mut self.tables, [sequence, slot], None);
            }
        }
        self.forgotten[sequence] = self.forgotten[sequence].min(length);
        self.set_length(sequence, length);
    }

    fn set_length(&mut self, sequence: usize, length: usize) {
        self.lengths[sequence] = length;
        self.tables.set(Table::Lengths, sequence, length as i32);
    }

    /// The step's places may now be another sequence's, so nothing more may be written to them.
    pub(super) fn end_step(&mut self, stream: &Stream) -> Result<()> {
        (0..self.config.batch).for_each(|b| self.tables.set(Table::Counts, b, 0));
        self.tables.send(stream)
    }
}
