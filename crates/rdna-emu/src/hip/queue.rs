//! A stream's queue. Nothing runs until something waits for it, so a missing synchronise shows.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::graphs::Capture;
use super::lock;
use super::status::{Failure, Outcome};
use crate::memory::AddressSpace;

/// A copy, a fill or a launch, given the memory that existed when it was submitted.
pub(super) type Work = Arc<dyn Fn(AddressSpace) -> Outcome + Send + Sync>;

/// A point in a stream: everything submitted before it.
#[derive(Clone)]
pub(super) struct Mark {
    pub stream: Arc<Stream>,
    position: u64,
}

enum Entry {
    Run(Work, AddressSpace, ThreadId),
    Await(Mark),
}

#[derive(Default)]
struct Pending {
    entries: VecDeque<Entry>,
    submitted: u64,
}

#[derive(Default)]
struct Progress {
    finished: u64,
    /// Not yet reported, and the thread whose work it was. Later work is dropped until then.
    failure: Option<(Failure, ThreadId)>,
}

pub(super) struct Stream {
    pub gpu: usize,
    /// Whether it is ordered against the null stream.
    pub blocking: bool,
    pub capture: Mutex<Option<Capture>>,
    pending: Mutex<Pending>,
    /// Held while work runs.
    progress: Mutex<Progress>,
}

impl Stream {
    pub fn new(gpu: usize, blocking: bool) -> Self {
        Self {
            gpu,
            blocking,
            capture: Mutex::default(),
            pending: Mutex::default(),
            progress: Mutex::default(),
        }
    }

    fn push(&self, entry: Entry) {
        let mut pending = lock(&self.pending);
        pending.entries.push_back(entry);
        pending.submitted += 1;
    }

    pub fn push_work(&self, work: Work, space: AddressSpace) {
        self.push(Entry::Run(work, space, thread::current().id()));
    }

    pub fn push_wait(&self, mark: Mark) {
        self.push(Entry::Await(mark));
    }

    pub fn mark(self: &Arc<Self>) -> Mark {
        Mark {
            stream: self.clone(),
            position: lock(&self.pending).submitted,
        }
    }

    /// Reports a failure once: any, or only one of work that `submitter` submitted.
    pub fn take_failure(&self, submitter: Option<ThreadId>) -> Outcome {
        let failure = lock(&self.progress)
            .failure
            .take_if(|(_, thread)| submitter.is_none_or(|wanted| wanted == *thread));
        failure.map_or(Ok(()), |(failure, _)| Err(failure))
    }
}

impl Mark {
    pub fn is_reached(&self) -> bool {
        lock(&self.stream.progress).finished >= self.position
    }

    /// Runs the stream up to here, and whatever that waits for.
    pub fn reach(&self) {
        let mut goals = vec![self.clone()];
        while let Some(goal) = goals.last() {
            match goal.advance() {
                Some(dependency) => goals.push(dependency),
                None => {
                    goals.pop();
                    if let Some(waiter) = goals.last() {
                        waiter.stream.skip_reached_wait();
                    }
                }
            }
        }
    }

    /// Runs up to here, or returns the mark in another stream that must be reached first. That is
    /// done with this stream unlocked, so streams that wait for each other cannot deadlock.
    fn advance(&self) -> Option<Mark> {
        let mut progress = lock(&self.stream.progress);
        while progress.finished < self.position {
            let mut pending = lock(&self.stream.pending);
            if let Some(Entry::Await(mark)) = pending.entries.front() {
                return Some(mark.clone());
            }
            let entry = pending.entries.pop_front();
            drop(pending);
            progress.finished += 1;
            if let (Some(Entry::Run(work, space, thread)), None) = (entry, &progress.failure) {
                progress.failure = work(space).err().map(|failure| (failure, thread));
            }
        }
        None
    }
}

impl Stream {
    /// Removes the wait at the head of the queue if it is over, unless another thread has.
    fn skip_reached_wait(&self) {
        let head = |pending: &Pending| match pending.entries.front() {
            Some(Entry::Await(mark)) => Some((
                mark.clone(),
                pending.submitted - pending.entries.len() as u64,
            )),
            _ => None,
        };
        let waiting = head(&lock(&self.pending));
        let Some((_, position)) = waiting.filter(|(mark, _)| mark.is_reached()) else {
            return;
        };
        let mut progress = lock(&self.progress);
        if progress.finished == position {
            lock(&self.pending).entries.pop_front();
            progress.finished += 1;
        }
    }
}
