//! Which adapter goes next. Adapters alternate, so that many busy queue pairs delay only their own.
//!
//! Each adapter keeps its own queue pairs, timers and shadows in order. The scheduler knows only each
//! one's [`Outlook`], which it is given after every call.

use std::collections::VecDeque;

use ehca_qp::Nanos;

use crate::hca::Outlook;
use crate::time::NEVER;

/// The outlook of an adapter that has nothing to do, or is not there.
pub(super) const AT_REST: Outlook = Outlook {
    ready: 0,
    timer: NEVER,
    watched: 0,
    must_notify: false,
    has_questions: false,
};

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) outlook: Outlook,
    /// How many turns the present round still owes it.
    pub(super) owed: usize,
}

pub(super) struct Scheduler {
    /// By adapter index.
    pub(super) entries: Vec<Entry>,
    /// The adapters that are ready, in the order of their turns.
    pub(super) turns: VecDeque<usize>,
    /// The sum of the turns owed.
    pub(super) owed: usize,
    /// The earliest deadline, and the lowest adapter that has it.
    pub(super) earliest: (Nanos, usize),
    /// The adapters that have shadows to poll, and how many those are in all.
    pub(super) polled: Vec<usize>,
    pub(super) watched: usize,
    pub(super) to_notify: Vec<usize>,
    /// The adapters that have questions about their peers.
    pub(super) with_questions: Vec<usize>,
    /// The work done in this step, counted in packets.
    pub(super) spent: usize,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            turns: VecDeque::new(),
            owed: 0,
            earliest: (NEVER, 0),
            polled: Vec::new(),
            watched: 0,
            to_notify: Vec::new(),
            with_questions: Vec::new(),
            spent: 0,
        }
    }
}

impl Scheduler {
    pub(super) fn make_room_for(&mut self, adapter: usize) {
        let entry = Entry {
            outlook: AT_REST,
            owed: 0,
        };
        self.entries
            .resize(self.entries.len().max(adapter + 1), entry);
    }

    /// Follows what a call has changed in an adapter.
    #[inline]
    pub(super) fn update(&mut self, adapter: usize, new: Outlook) {
        if self.entries[adapter].outlook != new {
            self.follow(adapter, new);
        }
    }

    #[inline(never)]
    fn follow(&mut self, adapter: usize, new: Outlook) {
        let old = std::mem::replace(&mut self.entries[adapter].outlook, new);
        if new.ready < old.ready {
            self.withdraw_turns(adapter, new.ready);
        } else if new.ready > 0 && old.ready == 0 {
            self.turns.push_back(adapter);
        }
        if new.must_notify && !old.must_notify {
            self.to_notify.push(adapter);
        }
        if new.has_questions && !old.has_questions {
            self.with_questions.push(adapter);
        }
        if new.timer != old.timer {
            self.move_timer(adapter, new.timer);
        }
        if new.watched != old.watched {
            self.count_watched(adapter, old.watched, new.watched);
        }
    }

    /// Queue pairs that were ready have been freed.
    #[cold]
    fn withdraw_turns(&mut self, adapter: usize, ready: usize) {
        let owed = &mut self.entries[adapter].owed;
        let excess = owed.saturating_sub(ready);
        (*owed, self.owed) = (*owed - excess, self.owed - excess);
        if ready == 0 {
            self.turns.retain(|&other| other != adapter);
        }
    }

    #[inline(never)]
    fn move_timer(&mut self, adapter: usize, timer: Nanos) {
        if (timer, adapter) < self.earliest {
            self.earliest = (timer, adapter);
        } else if self.earliest.1 == adapter {
            let timers = self.entries.iter().map(|entry| entry.outlook.timer);
            self.earliest = timers.zip(0..).min().unwrap_or((NEVER, 0));
        }
    }

    #[inline(never)]
    fn count_watched(&mut self, adapter: usize, old: usize, new: usize) {
        self.watched = self.watched - old + new;
        if old == 0 {
            self.polled.push(adapter);
        } else if new == 0 {
            self.polled.retain(|&other| other != adapter);
        }
    }

    #[inline]
    pub(super) fn has_ready(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Owes a turn to each queue pair that is ready now.
    #[inline]
    pub(super) fn begin_round(&mut self) {
        for &adapter in &self.turns {
            let entry = &mut self.entries[adapter];
            entry.owed = entry.outlook.ready;
            self.owed += entry.owed;
        }
    }

    /// The adapter that must now begin a turn, unless the round is complete. It may be one that came later.
    #[inline]
    pub(super) fn next_in_round(&mut self) -> Option<usize> {
        let adapter = self.turns.pop_front_if(|_| self.owed > 0)?;
        let entry = &mut self.entries[adapter];
        if entry.owed > 0 {
            (entry.owed, self.owed) = (entry.owed - 1, self.owed - 1);
        }
        entry.outlook.ready -= 1;
        if entry.outlook.ready > 0 {
            self.turns.push_back(adapter);
        }
        Some(adapter)
    }

    /// The earliest deadline, or [`NEVER`], and whose it is.
    #[inline]
    pub(super) fn next_timer(&self) -> (Nanos, usize) {
        self.earliest
    }

    #[inline]
    pub(super) fn next_to_notify(&mut self) -> Option<usize> {
        self.to_notify.pop()
    }
}
