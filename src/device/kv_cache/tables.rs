//! The tables that a cache's kernels read. The host keeps them, and sends what has changed.

use std::iter::{empty, repeat_n};

use crate::system::try_collect;
use crate::{Buffer, DType, Layout, Result, Stream, Tensor};

pub(super) const NO_PAGE: i32 = -1;

/// In their order in memory.
#[derive(Clone, Copy)]
pub(super) enum Table {
    /// Before the step.
    OldLengths,
    Lengths,
    /// The step's tokens. They are zero once it is over, so that a late append writes nothing.
    Counts,
    Offsets,
    /// `slots` entries for each sequence, of which a contiguous cache has none.
    Pages,
}

#[derive(Debug)]
pub(super) struct Tables {
    buffer: Buffer,
    batch: usize,
    pub slots: usize,
    host: Vec<i32>,
    /// The entries that the device has yet to get, each once.
    unsent: Vec<usize>,
    is_unsent: Vec<bool>,
}

impl Tables {
    pub fn new(stream: &Stream, batch: usize, slots: usize) -> Result<Tables> {
        let vectors = Table::Pages as usize * (batch + 1);
        let count = vectors + batch * slots;
        let host = repeat_n(0, vectors).chain(repeat_n(NO_PAGE, batch * slots));
        let mut tables = Tables {
            buffer: stream.device().allocate(count * size_of::<i32>())?,
            batch,
            slots,
            host: try_collect(count, host)?,
            unsent: try_collect(count, empty())?,
            is_unsent: try_collect(count, repeat_n(false, count))?,
        };
        (tables.buffer).write(stream, 0, bytemuck::cast_slice(&tables.host))?;
        Ok(tables)
    }

    fn first(&self, table: Table) -> usize {
        table as usize * (self.batch + 1)
    }

    pub fn get(&self, table: Table, entry: usize) -> i32 {
        self.host[self.first(table) + entry]
    }

    pub fn set(&mut self, table: Table, entry: usize, value: i32) {
        let at = self.first(table) + entry;
        if self.host[at] != value && !std::mem::replace(&mut self.is_unsent[at], true) {
            self.unsent.push(at);
        }
        self.host[at] = value;
    }

    /// Notes a value that a kernel has been queued to write.
    pub fn follow(&mut self, table: Table, entry: usize, value: i32) {
        let at = self.first(table) + entry;
        self.host[at] = value;
    }

    /// Queues the changes. If that fails, the next call has them too.
    pub fn send(&mut self, stream: &Stream) -> Result<()> {
        let all = Layout::contiguous(DType::I32, &[self.host.len()])?;
        let entries = self.unsent.iter().map(|&at| (at, self.host[at]));
        stream.update(self.buffer.view_mut(0, all)?, entries)?;
        (self.unsent.drain(..)).for_each(|at| self.is_unsent[at] = false);
        Ok(())
    }

    pub fn view(&self, table: Table) -> Tensor<'_> {
        let shape = match table {
            Table::Offsets => &[self.batch + 1][..],
            Table::Pages => &[self.batch, self.slots],
            _ => &[self.batch],
        };
        let layout = Layout::contiguous(DType::I32, shape);
        let view = layout.and_then(|layout| self.buffer.view(self.first(table), layout));
        view.expect("the buffer was sized for it")
    }

    pub fn block_table(&self) -> Option<Tensor<'_>> {
        (self.slots > 0).then(|| self.view(Table::Pages))
    }
}
