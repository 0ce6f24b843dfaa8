//! Fetching the parts of a queue pair into the cache. Any number may be given, and no result changes.

use super::adapter::Hca;
use super::ring::Ring;
use crate::memory::{Intent, prefetch_value};

/// Four of the smallest entries. Reading them fetches the rest.
const RING_LINES: usize = 8;

impl Hca {
    /// The queue pair that has `place` others before it in the ready queue.
    #[inline]
    pub(crate) fn coming_turn(&self, place: usize) -> Option<u32> {
        self.schedule.ready.get(place).copied()
    }

    #[inline]
    pub(crate) fn prefetch_qp(&self, number: u32) {
        if let Some(qp) = self.qps.get(number) {
            prefetch_value(&**qp);
        }
    }

    #[inline]
    pub(crate) fn prefetch_sends(&self, number: u32) {
        if let Some(qp) = self.qps.get(number)
            && let Some(ring) = &qp.queues.send
        {
            let oldest = qp.transport.posted_sends() - qp.transport.outstanding_sends();
            self.prefetch_ring(ring, oldest);
        }
    }

    #[inline]
    pub(crate) fn prefetch_receives(&self, number: u32) {
        if let Some(qp) = self.qps.get(number)
            && let Some(queue) = &qp.queues.receive
        {
            self.prefetch_ring(&queue.ring, queue.taken);
            if let Some(shadow) = qp.queues.shadow {
                self.memory.prefetch(shadow, 2, Intent::Read);
            }
        }
    }

    #[inline]
    fn prefetch_ring(&self, ring: &Ring, entry: u64) {
        if ring.missing_pages() == 0 {
            (self.memory).prefetch(ring.address(entry), RING_LINES, Intent::Read);
        }
    }
}
