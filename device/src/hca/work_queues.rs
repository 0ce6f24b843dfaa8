//! The rings of a queue pair or shared receive queue, and their shadow doorbell.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use ehca_mmio::completion::Status;
use ehca_mmio::event::EventCode;
use ehca_mmio::extension::QpShadow;
use ehca_mmio::query::ErrorCause;

use super::events::{Affiliation, Guest};
use super::history::{Digest, WRITE_FIRST, copy_entry, header_of, shows_changes};
use super::ring::Ring;
use crate::dump::RingKind;
use crate::memory::Memory;
use crate::trace::{Subject, Traced};

/// The members of a shadow, by their offsets.
pub(super) const SQ_TOTAL: u64 = offset_of!(QpShadow, sq_total) as u64;
pub(super) const RQ_TOTAL: u64 = offset_of!(QpShadow, rq_total) as u64;
pub(super) const SQ_KICK: u64 = offset_of!(QpShadow, sq_kick) as u64;
pub(super) const RQ_KICK: u64 = offset_of!(QpShadow, rq_kick) as u64;

pub(super) struct ReceiveQueue {
    pub(super) ring: Ring,
    /// Entries posted and taken since RESET.
    pub(super) posted: u64,
    pub(super) taken: u64,
    /// A shared queue's armed limit, or 0.
    pub(super) limit: u32,
    /// Entries whose doorbells were discarded in RESET, for as long as the driver may ring for them again.
    pub(super) early: Option<u64>,
}

impl ReceiveQueue {
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            posted: 0,
            taken: 0,
            limit: 0,
            early: Some(0),
        }
    }

    #[inline]
    pub(super) fn waiting(&self) -> u64 {
        self.posted - self.taken
    }

    /// Whether the next one can be taken with no look at the shadow or the limit.
    #[inline]
    pub(super) fn has_plenty(&self) -> bool {
        self.waiting() > self.limit.into()
    }

    /// Takes a receive that is waiting, and gives its DMA address.
    #[inline]
    pub(super) fn take(&mut self) -> u64 {
        self.taken += 1;
        self.ring.address(self.taken - 1)
    }
}

/// All of a queue pair that is not its transport. An error that a method gives has been reported, and
/// the queue pair must then fail with it.
pub(super) struct WorkQueues {
    pub(super) affiliation: Affiliation,
    pub(super) pd: u32,
    /// The domain of its receives: a shared receive queue has its own.
    pub(super) receive_pd: u32,
    /// For sends and for receives. A shared receive queue has none.
    pub(super) cqs: Option<[u32; 2]>,
    pub(super) send: Option<Ring>,
    pub(super) receive: Option<ReceiveQueue>,
    pub(super) shadow: Option<u64>,
    pub(super) last_refusal: Option<&'static str>,
    /// The first status since RESET that was not SUCCESS.
    pub(super) first_failure: Status,
}

impl WorkQueues {
    #[inline]
    pub(super) fn number(&self) -> u32 {
        self.affiliation.number
    }

    pub(super) fn rings(&self) -> impl Iterator<Item = &Ring> {
        (self.send.iter()).chain(self.receive.as_ref().map(|queue| &queue.ring))
    }

    #[inline]
    pub(super) fn missing_pages(&self) -> u32 {
        self.rings().map(Ring::missing_pages).sum()
    }

    pub(super) fn waiting_receives(&self) -> u64 {
        self.receive.as_ref().map_or(0, ReceiveQueue::waiting)
    }

    /// Follows the transport into RESET.
    pub(super) fn reset(&mut self, memory: &Memory) {
        (self.last_refusal, self.first_failure) = (None, Status::SUCCESS);
        self.receive = (self.receive.take()).map(|queue| ReceiveQueue::new(queue.ring));
        self.set_kick(RQ_KICK, false, memory);
        self.set_kick(SQ_KICK, true, memory);
    }

    pub(super) fn raise(&self, code: EventCode, guest: &mut Guest) {
        guest.raise(
            self.affiliation,
            Subject::new(self.number(), None),
            Some(code),
        );
    }

    /// Checks that `count` entries fit in `ring` after those that are `outstanding`, and traces them.
    #[inline]
    pub(super) fn accept(
        &self,
        (ring, register): (&Ring, &'static str),
        outstanding: Range<u64>,
        count: u64,
        guest: &mut Guest,
    ) -> Result<(), ErrorCause> {
        let (used, capacity) = (
            outstanding.end - outstanding.start,
            u64::from(ring.slots() - 1),
        );
        if used + count > capacity {
            return Err(self.overrun(register, [count, used, capacity], guest));
        }
        if guest.monitor.is_tracing() {
            self.trace_doorbell(
                (ring, register),
                outstanding.end..outstanding.end + count,
                guest,
            );
        }
        Ok(())
    }

    #[cold]
    fn overrun(
        &self,
        register: &str,
        [count, used, capacity]: [u64; 3],
        guest: &mut Guest,
    ) -> ErrorCause {
        let rule = format!(
            "the doorbell goes beyond the ring: {count} new entries and {used} outstanding, of at most {capacity}"
        );
        let cure = "a doorbell takes the number of new entries and a shadow the running total; wait for completions when the ring is full";
        guest
            .monitor
            .report_on_qp(self.number(), register, rule, cure);
        ErrorCause::DOORBELL_OVERRUN
    }

    #[cold]
    fn trace_doorbell(
        &self,
        (ring, register): (&Ring, &'static str),
        entries: Range<u64>,
        guest: &mut Guest,
    ) {
        let (number, monitor) = (self.number(), &mut *guest.monitor);
        let kind = match register {
            "qpx_sqa" | "sq_total" => RingKind::Send,
            _ => RingKind::Receive,
        };
        for entry in entries {
            let copy = copy_entry(ring, entry, guest.memory).ok();
            let id = copy.as_ref().map(|it| header_of(it).work_request_id.get());
            monitor.trace(Subject::new(number, id), || Traced::Doorbell {
                register,
                entry,
                address: ring.address(entry),
            });
            let copy = copy.filter(|_| shows_changes(guest.memory));
            let Some(digest) = copy.as_deref().map(Digest::of) else {
                continue;
            };
            (monitor.histories).announce((number, kind, ring.slot(entry)), entry, digest);
            // A receive with no id and no buffer is all zeros too.
            if digest.is_blank && kind == RingKind::Send && monitor.audit.is_some() {
                let rule = digest.describe_change(&kind.name(number), ring.slot(entry));
                monitor.remark_on_qp(number, register, rule, WRITE_FIRST);
            }
        }
    }

    #[inline]
    pub(super) fn post_receives(
        &mut self,
        register: &'static str,
        count: u64,
        guest: &mut Guest,
    ) -> Result<(), ErrorCause> {
        if let Some(queue) = &self.receive {
            self.accept(
                (&queue.ring, register),
                queue.taken..queue.posted,
                count,
                guest,
            )?;
        }
        if let Some(queue) = &mut self.receive {
            queue.posted += count;
        }
        Ok(())
    }

    /// How far a total in the shadow, if there is one, is ahead of `known`.
    #[inline]
    pub(super) fn read_total(
        &self,
        member: u64,
        known: u64,
        guest: &mut Guest,
    ) -> Result<u64, ErrorCause> {
        let Some(shadow) = self.shadow else {
            return Ok(0);
        };
        let total = guest.memory.read_u32(shadow + member).map_err(|failure| {
            guest.monitor.report_dma(self.number(), failure);
            ErrorCause::DMA
        })?;
        Ok(total.wrapping_sub(known as u32).into())
    }

    pub(super) fn read_receive_total(&mut self, guest: &mut Guest) -> Result<(), ErrorCause> {
        let Some(queue) = &self.receive else {
            return Ok(());
        };
        let count = self.read_total(RQ_TOTAL, queue.posted, guest)?;
        self.post_receives("rq_total", count, guest)
    }

    /// Takes the oldest receive, and raises the event of a shared queue that falls below its limit.
    pub(super) fn take_receive(&mut self, guest: &mut Guest) -> Option<u64> {
        let queue = self.receive.as_mut().filter(|queue| queue.waiting() > 0)?;
        let address = queue.take();
        if queue.waiting() < queue.limit.into() {
            queue.limit = 0;
            self.raise(EventCode::SRQ_LIMIT_REACHED, guest);
        }
        Some(address)
    }

    /// Sets a kick flag. A total that is read afterwards is no older than the driver's look at the flag.
    pub(super) fn set_kick(&self, member: u64, wanted: bool, memory: &Memory) {
        if let Some(shadow) = self.shadow {
            // Reading the totals reports a shadow that is out of reach.
            _ = memory.write(shadow + member, &u32::from(wanted).to_be_bytes());
            fence(Ordering::SeqCst);
        }
    }
}
