//! How much a requester may have under way across an IP network, which has delay and drops what it cannot hold.
//!
//! A window of packets grows while acknowledgements come, and shrinks on loss. A responder answers a read as
//! fast as it can, so a long read is asked for in pieces, which the window then paces.

use std::collections::VecDeque;

use ehca_mmio::extension::Features;

use super::Requester;
use crate::work::fetches;
use crate::{MAX_BURST, Psn, QueuePair, Transport};

const FIRST_WINDOW: u32 = 32;
const LEAST_WINDOW: u32 = 4;
/// The largest window, in bytes.
const MAX_WINDOW_BYTES: u32 = 2 << 20;
/// What a round trip adds to the window after the first loss. Before that it doubles.
const GROWTH: u32 = 4;
/// The most response packets that one read request asks for.
const READ_PIECE: u32 = 32;
/// Each retry in a row waits twice as long as the last, up to the timeout with this code: 0.54 s.
const LONGEST_BACKOFF: u8 = 17;

#[derive(Clone, Debug)]
pub(crate) struct Flow {
    /// The most packets unacknowledged. A read counts as its responses.
    window: u32,
    /// Below this the window doubles each round trip.
    threshold: u32,
    most: u32,
    /// Growth so far towards the next packet of window, in units of 1 / `window`.
    credit: u32,
    /// At least half of the window was in use. It grows only then, since light traffic does not test it.
    is_used: bool,
    /// Where each read or atomic request on the wire ends, oldest first.
    fetches: VecDeque<Psn>,
}

impl Flow {
    /// A batch has left, and so many packets are now under way.
    pub(super) fn sent(&mut self, in_flight: u32) {
        self.is_used = in_flight >= self.window / 2;
    }

    /// `count` packets have been acknowledged, up to `psn`. They count one by one, so that it makes no
    /// difference how many came together.
    #[inline(never)]
    pub(super) fn advance(&mut self, psn: Psn, count: u32) {
        self.fetches.retain(|&end| psn.is_before(end));
        if !self.is_used {
            return;
        }
        for _ in 0..count.min(self.most) {
            self.credit += if self.window < self.threshold {
                self.window
            } else {
                GROWTH
            };
            if self.credit >= self.window {
                self.credit -= self.window;
                self.window = (self.window + 1).min(self.most);
            }
        }
    }

    /// Halves the window. After a timeout it starts again from the least.
    pub(super) fn lose(&mut self, has_timed_out: bool) {
        self.credit = 0;
        self.threshold = (self.window / 2).max(LEAST_WINDOW);
        self.window = if has_timed_out {
            LEAST_WINDOW
        } else {
            self.threshold
        };
    }

    /// Everything from `psn` on is to be sent again.
    pub(super) fn seek(&mut self, psn: Psn) {
        self.fetches.retain(|&end| !psn.is_before(end));
    }

    pub(super) fn fetch(&mut self, end: Psn) {
        self.fetches.push_back(end);
    }
}

impl Requester {
    #[inline]
    pub(crate) fn crosses_a_network(&self) -> bool {
        self.flow.is_some()
    }

    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.next_psn.since(self.unacked)
    }

    /// Whether the next request must wait for the network.
    #[inline]
    pub(super) fn is_held_back(&self) -> bool {
        self.flow.is_some() && self.room() == 0
    }

    /// How many packets the next burst may have. Its last asks for an ACK, and there are two in a window, so
    /// that one lost ACK costs no timeout.
    #[inline(never)]
    pub(super) fn room(&self) -> u32 {
        let Some(flow) = &self.flow else {
            return MAX_BURST;
        };
        let is_fetch = (self.window.get(self.cursor)).is_some_and(|it| fetches(it.operation));
        match is_fetch && self.has_all_fetches() {
            true => 0,
            false => (flow.window.saturating_sub(self.in_flight()))
                .min(flow.window / 2)
                .min(MAX_BURST),
        }
    }

    /// The most packets in the next burst, when it is not held back.
    #[inline]
    pub(super) fn burst_limit(&self) -> u32 {
        match self.flow {
            Some(_) => self.room().max(1),
            None => MAX_BURST,
        }
    }

    /// Whether the pieces of reads fill the responder's slots.
    #[inline]
    pub(super) fn has_all_fetches(&self) -> bool {
        (self.flow.as_ref()).is_some_and(|flow| flow.fetches.len() >= self.depth.max(1).into())
    }

    /// Where the request for packet `index` of a read of `packets` ends.
    #[inline]
    pub(super) fn read_end(&self, index: u32, packets: u32) -> u32 {
        match self.flow {
            Some(_) => (index + 1).next_multiple_of(READ_PIECE).min(packets),
            None => packets,
        }
    }

    /// The code of the time to wait for a response, on a path with this `timeout`.
    #[inline]
    pub(super) fn patience(&self, timeout: u8) -> u8 {
        match self.flow {
            Some(_) => (timeout + self.retries).min(LONGEST_BACKOFF).max(timeout),
            None => timeout,
        }
    }
}

impl QueuePair {
    /// Gives a reliable connection a window if its path leaves the machine, and takes it away otherwise.
    pub(crate) fn follow_path(&mut self) {
        let r = &self.registers;
        let is_remote = self.has(Features::ROCE)
            && self.config.transport == Transport::Rc
            && self.mtu > 0
            && (r.qpedx_ppsgp, r.qpedx_ppsgu) != (r.qpedx_ppdgp, r.qpedx_ppdgu);
        if is_remote != self.requester.flow.is_some() {
            self.requester.flow = is_remote.then(|| {
                Box::new(Flow {
                    window: FIRST_WINDOW,
                    threshold: MAX_WINDOW_BYTES / self.mtu,
                    most: MAX_WINDOW_BYTES / self.mtu,
                    credit: 0,
                    is_used: false,
                    fetches: VecDeque::new(),
                })
            });
        }
    }
}
