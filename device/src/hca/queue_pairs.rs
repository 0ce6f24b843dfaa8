//! A queue pair as the adapter holds it: its transport, its rings, and its place in the schedule.

use ehca_mmio::control::QpState;
use ehca_qp::{Nanos, QueuePair};

use super::work_queues::WorkQueues;
use crate::time::NEVER;

/// Whether each step reads a queue pair's `sq_total`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Watch {
    Off,
    Active,
    IdleSince(Nanos),
}

/// A queue pair or a shared receive queue.
pub(super) struct Qp {
    pub(super) transport: QueuePair,
    pub(super) queues: WorkQueues,
    /// The shared receive queue that it takes from.
    pub(super) srq: Option<u32>,
    /// Queue pairs that take from this shared queue.
    pub(super) users: u32,
    pub(super) watch: Watch,
    /// It is in the ready queue, or is having its turn.
    pub(super) is_ready: bool,
    /// The deadline of its entry in the timers, or [`NEVER`]. Any other entry is stale.
    pub(super) timer: Nanos,
    /// It is in ERR, and `timer` is for waking its completion queues.
    pub(super) wakes_on_timer: bool,
    /// Sends have been rung for in ERR, where they are not counted.
    pub(super) has_late_sends: bool,
    /// Its rings have never been rewound, so whatever is in a slot that it has not reached is new.
    pub(super) is_new: bool,
}

impl Qp {
    pub(super) fn new(transport: QueuePair, queues: WorkQueues, srq: Option<u32>) -> Self {
        Self {
            transport,
            queues,
            srq,
            users: 0,
            watch: Watch::Off,
            is_ready: false,
            timer: NEVER,
            wakes_on_timer: false,
            has_late_sends: false,
            is_new: true,
        }
    }

    #[inline]
    pub(super) fn state(&self) -> QpState {
        self.transport.state()
    }

    /// Whether it is in ERR, and its driver makes up the flush completions, as IBM's does.
    #[inline]
    pub(super) fn is_silent(&self) -> bool {
        let features = self.transport.config().features;
        self.state() == QpState::ERR
            && !features.contains(ehca_mmio::extension::Features::FLUSH_COMPLETIONS)
    }
}
