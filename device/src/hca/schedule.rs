//! What an adapter has to do: queue pairs with work, deadlines, and shadow doorbells to poll.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use ehca_qp::Nanos;

use crate::time::NEVER;

/// The most shadows of one adapter that each step polls. Further queues go on needing kicks.
pub(crate) const MAX_WATCHED: usize = 1024;

/// What the subnet needs to know after each call of an adapter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Outlook {
    /// How many queue pairs wait for a turn.
    pub(crate) ready: usize,
    /// The earliest deadline, or [`NEVER`].
    pub(crate) timer: Nanos,
    /// How many shadows are to be polled.
    pub(crate) watched: usize,
    /// Interrupts may be owed.
    pub(crate) must_notify: bool,
    /// It has questions about its peers.
    pub(crate) has_questions: bool,
}

/// Deadlines, earliest first. An entry that its queue pair no longer awaits stays until it is swept.
#[derive(Default)]
pub(super) struct Timers {
    pub(super) heap: BinaryHeap<Reverse<(Nanos, u32)>>,
    pub(super) after_last_sweep: usize,
}

impl Timers {
    pub(super) fn push(&mut self, deadline: Nanos, number: u32) {
        self.heap.push(Reverse((deadline, number)));
    }

    #[inline]
    pub(super) fn next(&self) -> Nanos {
        self.heap.peek().map_or(NEVER, |entry| entry.0.0)
    }

    pub(super) fn pop(&mut self) -> Option<(Nanos, u32)> {
        self.heap.pop().map(|entry| entry.0)
    }

    /// Drops stale entries, once there may be enough of them to pay for it.
    pub(super) fn sweep(&mut self, is_awaited: impl Fn(Nanos, u32) -> bool) {
        if self.heap.len() > 2 * self.after_last_sweep + 1024 {
            let mut entries = std::mem::take(&mut self.heap).into_vec();
            entries.retain(|&Reverse((deadline, number))| is_awaited(deadline, number));
            entries.sort_unstable();
            entries.dedup();
            (self.after_last_sweep, self.heap) = (entries.len(), entries.into());
        }
    }
}

/// A queue pair whose `sq_total` is polled.
#[derive(Clone, Copy)]
pub(super) struct Watched {
    pub(super) number: u32,
    /// The input that began the watch, by which the subnet orders the work that one poll finds.
    pub(super) input: u64,
    /// The DMA addresses of `sq_total`, and of the entry that will be posted next.
    pub(super) total_address: u64,
    pub(super) next_entry: u64,
    /// While it has this value the queue is still idle, which can be seen without a look at its queue pair.
    pub(super) idle_total: u32,
    /// Since when it has been so, or [`NEVER`] if it needs that look.
    pub(super) idle_since: Nanos,
}

#[derive(Default)]
pub(super) struct Schedule {
    /// The queue pairs that wait for a turn.
    pub(super) ready: VecDeque<u32>,
    pub(super) timers: Timers,
    pub(super) watched: Vec<Watched>,
    /// The places in `watched` that the present poll has to look at.
    pub(super) changed: Vec<usize>,
    /// The number of the subnet's present input.
    pub(super) input: u64,
}

impl Schedule {
    pub(super) fn stop_watching(&mut self, number: u32) {
        self.watched.retain(|watched| watched.number != number);
    }
}
