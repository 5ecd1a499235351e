//! Which pages of the pool belong to which sequences.

use std::iter::repeat_n;
use std::ops::Range;

use super::tables::{NO_PAGE, Table, Tables};
use crate::system::try_collect;
use crate::{Error, Result};

/// A sequence holds exactly the pages that its tokens lie in, but for those that it has forgotten.
/// Every other entry of its row is [`NO_PAGE`].
#[derive(Debug)]
pub(super) struct Pool {
    pub size: usize,
    /// A stack.
    free: Vec<i32>,
    /// How many sequences hold each page.
    holders: Vec<u32>,
    /// How many of those would copy it. It is zero between calls.
    leavers: Vec<u32>,
}

impl Pool {
    pub fn new([count, size]: [usize; 2]) -> Result<Self> {
        Ok(Pool {
            size,
            free: try_collect(count, (0..count as i32).rev())?,
            holders: try_collect(count, repeat_n(0, count))?,
            leavers: try_collect(count, repeat_n(0, count))?,
        })
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    /// The slots that some tokens lie in.
    pub fn slots_of(&self, tokens: Range<usize>) -> Range<usize> {
        match tokens.is_empty() {
            true => 0..0,
            false => tokens.start / self.size..tokens.end.div_ceil(self.size),
        }
    }

    /// Fails unless there are pages to [`own`](Self::own) all that these sequences' tokens lie in. Of
    /// several that write to one page, the last need not copy it.
    pub fn expect_room(
        &mut self,
        tables: &Tables,
        writes: impl Iterator<Item = (usize, Range<usize>)> + Clone,
    ) -> Result<()> {
        let mut needed = 0;
        for (sequence, tokens) in writes.clone() {
            for slot in self.slots_of(tokens) {
                match page_at(tables, sequence, slot) {
                    Some(page) if self.holders[page] - self.leavers[page] == 1 => continue,
                    Some(page) => self.leavers[page] += 1,
                    None => {}
                }
                needed += 1;
            }
        }
        for (sequence, tokens) in writes {
            for page in (self.slots_of(tokens)).filter_map(|slot| page_at(tables, sequence, slot)) {
                self.leavers[page] = 0;
            }
        }
        match self.free.len() {
            available if available < needed => Err(Error::CacheFull {
                resource: "more pages".into(),
                needed,
                available,
            }),
            _ => Ok(()),
        }
    }

    /// Gives a slot a page that no other sequence holds. A shared one is first copied from and to.
    pub fn own(
        &mut self,
        tables: &mut Tables,
        [sequence, slot]: [usize; 2],
        copy: impl FnOnce(usize, usize) -> Result<()>,
    ) -> Result<()> {
        let old = page_at(tables, sequence, slot);
        if old.is_some_and(|page| self.holders[page] == 1) {
            return Ok(());
        }
        let new = *self.free.last().expect("there was room") as usize;
        old.map_or(Ok(()), |old| copy(old, new))?;
        self.free.pop();
        self.put(tables, [sequence, slot], Some(new));
        Ok(())
    }

    /// Replaces a slot's page. The old one is free once no sequence holds it.
    pub fn put(&mut self, tables: &mut Tables, [sequence, slot]: [usize; 2], new: Option<usize>) {
        if let Some(new) = new {
            self.holders[new] += 1;
        }
        if let Some(old) = page_at(tables, sequence, slot) {
            self.holders[old] -= 1;
            self.free
                .extend((self.holders[old] == 0).then_some(old as i32));
        }
        let entry = new.map_or(NO_PAGE, |page| page as i32);
        tables.set(Table::Pages, sequence * tables.slots + slot, entry);
    }
}

pub(super) fn page_at(tables: &Tables, sequence: usize, slot: usize) -> Option<usize> {
    usize::try_from(tables.get(Table::Pages, sequence * tables.slots + slot)).ok()
}
