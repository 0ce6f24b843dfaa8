//! Completion queues: entries, free space and arming.

use std::collections::BTreeSet;
use std::mem::{offset_of, replace, take};
use std::sync::atomic::{Ordering, fence};

use ehca_mmio::completion::{self, CompletionFlags, Cqe, Status};
use ehca_mmio::event::EventCode;
use ehca_mmio::extension::CqShadow;
use ehca_mmio::hypercall::ResourceType;
use ehca_mmio::query::ErrorCause;
use ehca_mmio::work::Operation;

use super::events::{Affiliation, Guest};
use super::ring::Ring;
use super::table::Table;
use crate::memory::{Intent, Memory, Unreachable};
use crate::trace::{Subject, Traced};

/// How many bytes ahead in the ring the cache is filled: four entries.
const WRITE_AHEAD: u64 = 256;

/// A completion's class, or the least class for which an armed queue raises an event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    Any,
    /// Solicited, or failed.
    Solicited,
}

/// A completion queue is in the error state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CqFailure {
    /// It has just entered it, so all the queue pairs that use it must fail.
    New,
    Earlier,
}

pub(super) struct Cq {
    pub(super) ring: Ring,
    pub(super) affiliation: Affiliation,
    /// Work queues that complete here.
    pub(super) users: u32,
    pub(super) cause: ErrorCause,
    pub(super) shadow: Option<u64>,
    pub(super) armed: Option<Level>,
    /// An event has been raised, and the driver has not cleared `cqx_ep`.
    pub(super) pending: bool,
    /// While tracing, what the latest completion was of.
    pub(super) subject: Subject,
    /// The low bits of `produced` when a completion last met an armed queue.
    pub(super) announced: u32,
    /// Queue pairs with an error completion here since it was last empty.
    pub(super) failed_users: BTreeSet<u32>,
    pub(super) produced: u64,
    /// The part of `produced` that is known to have been consumed, modulo 2^32.
    pub(super) consumed: u32,
    /// What to add to `consumed` to get the driver's total, which runs on when the ring is exchanged.
    pub(super) total_offset: u32,
    /// Another event is owed when `pending` is cleared.
    pub(super) owed: bool,
    /// The shadow's two arming totals, as last read.
    pub(super) armings: [u8; 8],
    /// The highest level of any completion since they were last read.
    pub(super) fresh: Option<Level>,
}

impl Cq {
    pub(super) fn new(ring: Ring, affiliation: Affiliation) -> Self {
        Self {
            ring,
            affiliation,
            users: 0,
            cause: ErrorCause::NONE,
            shadow: None,
            armed: None,
            pending: false,
            subject: Subject::default(),
            announced: 0,
            failed_users: BTreeSet::new(),
            produced: 0,
            consumed: 0,
            total_offset: 0,
            owed: false,
            armings: [0; 8],
            fresh: None,
        }
    }

    #[inline]
    pub(super) fn unread(&self) -> u32 {
        (self.produced as u32).wrapping_sub(self.consumed)
    }

    #[inline]
    pub(super) fn free(&self) -> u32 {
        self.ring.slots() - self.unread()
    }

    /// The same as `unread`, with a look at the shadow that changes nothing.
    pub(super) fn peek_unread(&self, memory: &Memory) -> u32 {
        let total = self.peek_shadow(offset_of!(CqShadow, consumed_total), memory);
        let known = self.consumed.wrapping_add(self.total_offset);
        let newly = total.map_or(0, |total| u32::from_be_bytes(total).wrapping_sub(known));
        self.unread().checked_sub(newly).unwrap_or(self.unread())
    }

    /// The same for `armed`.
    pub(super) fn peek_armed(&self, memory: &Memory) -> Option<Level> {
        let totals = self.peek_shadow(offset_of!(CqShadow, arm_solicited_total), memory);
        let totals = totals.unwrap_or(self.armings);
        let solicited = (totals[..4] != self.armings[..4]).then_some(Level::Solicited);
        let any = (totals[4..] != self.armings[4..]).then_some(Level::Any);
        [self.armed, solicited, any].into_iter().flatten().min()
    }

    fn peek_shadow<const N: usize>(&self, member: usize, memory: &Memory) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        memory.peek(self.shadow? + member as u64, &mut bytes).ok()?;
        Some(bytes)
    }

    pub(super) fn is_unused(&self) -> bool {
        self.users == 0 && self.shadow.is_none() && self.produced == 0 && self.unread() == 0
    }

    /// Swaps in `ring`, which has room for the unread entries, and goes on at its first slot.
    pub(super) fn exchange_ring(&mut self, ring: &mut Ring) {
        std::mem::swap(&mut self.ring, ring);
        let produced = take(&mut self.produced) as u32;
        self.consumed = self.consumed.wrapping_sub(produced);
        self.announced = self.announced.wrapping_sub(produced);
        self.total_offset = self.total_offset.wrapping_add(produced);
    }

    pub(super) fn arm(&mut self, level: Level) {
        self.armed = Some(self.armed.map_or(level, |armed| armed.min(level)));
    }

    /// Looks at a full queue's shadow, and fails the queue if it is still full.
    #[cold]
    fn make_room(&mut self, guest: &mut Guest) -> Result<(), CqFailure> {
        if self.cause != ErrorCause::NONE {
            return Err(CqFailure::Earlier);
        }
        self.read_consumed_total(guest)?;
        if self.free() > 0 {
            return Ok(());
        }
        let slots = self.ring.slots();
        let rule = format!("overrun: a completion was due while all {slots} entries were unread");
        let cure = "add each consumed entry to cqx_feca, and make the queue as large as its work queues together";
        (guest.monitor).report_on_cq(self.affiliation.number, "cqx_feca", rule, cure);
        Err(self.fail(ErrorCause::CQ_OVERRUN, guest))
    }

    #[cold]
    fn lose(&mut self, failure: Unreachable, guest: &mut Guest) -> CqFailure {
        (guest.monitor).report_on_cq(self.affiliation.number, "DMA", failure, failure.why.cure());
        self.fail(ErrorCause::DMA, guest)
    }

    fn fail(&mut self, cause: ErrorCause, guest: &mut Guest) -> CqFailure {
        if self.cause != ErrorCause::NONE {
            return CqFailure::Earlier;
        }
        self.cause = cause;
        guest.raise(self.affiliation, self.subject, Some(EventCode::CQ_ERROR));
        CqFailure::New
    }

    /// Notes a completion that a trace or IBM's driver has to know more about.
    #[cold]
    fn note(
        &mut self,
        (owner, id): (u32, u64),
        completed: (Operation, Status, u32),
        address: u64,
        guest: &mut Guest,
    ) {
        let (cq, (operation, status, length)) = (self.affiliation.number, completed);
        if status != Status::SUCCESS {
            self.failed_users.insert(owner);
        }
        self.subject = Subject::new(owner, Some(id));
        guest.monitor.trace(self.subject, || Traced::Completion {
            cq,
            operation,
            status,
            length,
            address,
        });
    }

    pub(super) fn read_consumed_total(&mut self, guest: &mut Guest) -> Result<(), CqFailure> {
        if let Some(shadow) = self.shadow.filter(|_| self.cause == ErrorCause::NONE) {
            let total = (guest
                .memory
                .read_u32(shadow + offset_of!(CqShadow, consumed_total) as u64))
            .map_err(|failure| self.lose(failure, guest))?;
            let known = self.consumed.wrapping_add(self.total_offset);
            self.consume("consumed_total", total.wrapping_sub(known), guest);
        }
        Ok(())
    }

    pub(super) fn consume(&mut self, place: &str, count: u32, guest: &mut Guest) {
        let unread = self.unread();
        if count <= unread {
            self.consumed = self.consumed.wrapping_add(count);
        } else {
            let rule = format!("{count} entries were consumed, but only {unread} are outstanding");
            let cure = "cqx_feca takes the number just consumed, and a shadow the running total";
            (guest.monitor).report_on_cq(self.affiliation.number, place, rule, cure);
        }
    }

    /// Once the queue is empty, the queue pairs whose error completions the driver has seen.
    pub(super) fn take_polled_failures(&mut self) -> BTreeSet<u32> {
        match self.unread() {
            0 => take(&mut self.failed_users),
            _ => BTreeSet::new(),
        }
    }

    /// Raises a completion event, if the queue is armed for this level.
    #[inline]
    pub(super) fn trigger(&mut self, level: Level, guest: &mut Guest) {
        if self.armed.is_some_and(|armed| armed <= level) {
            (self.armed, self.announced) = (None, self.produced as u32);
            if replace(&mut self.pending, true) {
                self.owed = true;
            } else {
                guest.raise(self.affiliation, self.subject, None);
            }
        }
    }

    pub(super) fn set_event_pending(&mut self, pending: bool, guest: &mut Guest) {
        self.pending = pending || self.owed;
        if !pending && take(&mut self.owed) {
            guest.raise(self.affiliation, self.subject, None);
        }
    }

    /// Reads the shadow's arming totals, and raises the event that the new completions call for.
    fn announce(&mut self, guest: &mut Guest) -> Result<(), CqFailure> {
        let (Some(shadow), Some(level)) = (self.shadow, self.fresh.take()) else {
            return Ok(());
        };
        let mut totals = [0; 8];
        let address = shadow + offset_of!(CqShadow, arm_solicited_total) as u64;
        (guest.memory.read_array(address, &mut totals))
            .map_err(|failure| self.lose(failure, guest))?;
        let old = replace(&mut self.armings, totals);
        if old[..4] != totals[..4] {
            self.arm(Level::Solicited);
        }
        if old[4..] != totals[4..] {
            self.arm(Level::Any);
        }
        self.trigger(level, guest);
        Ok(())
    }
}

pub(super) struct Completions {
    pub(super) queues: Table<Cq>,
    /// Queues with a shadow that have had completions since their arming totals were read.
    pub(super) unannounced: Vec<u32>,
}

impl Completions {
    pub(super) fn new(limit: u32) -> Self {
        Self {
            queues: Table::new(ResourceType::CQ, 1..=limit),
            unannounced: Vec::new(),
        }
    }

    pub(super) fn remove(&mut self, number: u32) -> Cq {
        self.unannounced.retain(|&other| other != number);
        self.queues.remove(number)
    }

    #[inline]
    pub(super) fn has_unannounced(&self) -> bool {
        !self.unannounced.is_empty()
    }

    /// Writes a completion to queue `number`, with the valid bit of its lap.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        number: u32,
        mut cqe: Cqe,
        guest: &mut Guest,
    ) -> Result<(), CqFailure> {
        let cq = &mut self.queues[number];
        if cq.free() == 0 || cq.cause != ErrorCause::NONE {
            cq.make_room(guest)?;
        }
        let (address, valid) = cq.ring.locate(cq.produced);
        cqe.cqe_flags = if valid { completion::VALID } else { 0 };
        (guest.memory).prefetch(address.wrapping_add(WRITE_AHEAD), 1, Intent::Write);
        (guest
            .memory
            .write_words::<8>(address, zerocopy::transmute!(cqe)))
        .map_err(|failure| cq.lose(failure, guest))?;
        cq.produced += 1;
        guest.monitor.counters.completions += 1;
        let status = Status(cqe.status.get());
        if status != Status::SUCCESS || guest.monitor.is_tracing() {
            let request = (cqe.local_qp_number.get(), cqe.work_request_id.get());
            let length = cqe.nr_bytes_transferred.get();
            cq.note(
                request,
                (Operation(cqe.optype), status, length),
                address,
                guest,
            );
        }
        let is_solicited = cqe.w_completion_flags & CompletionFlags::SOLICITED.bits() != 0;
        let level = match is_solicited || status != Status::SUCCESS {
            true => Level::Solicited,
            false => Level::Any,
        };
        if cq.shadow.is_none() {
            cq.trigger(level, guest);
        } else if cq.fresh.is_none() {
            cq.fresh = Some(level);
            self.unannounced.push(number);
        } else if level == Level::Solicited {
            cq.fresh = Some(level);
        }
        Ok(())
    }

    /// Reads the arming totals of each shadowed queue that has new completions. It stops at a queue that
    /// fails in doing so, and gives its number.
    pub(super) fn announce(&mut self, guest: &mut Guest) -> Result<(), u32> {
        // The driver arms, fences and polls; we complete, fence and look. One of us sees the other.
        fence(Ordering::SeqCst);
        while let Some(number) = self.unannounced.pop() {
            if self.queues[number].announce(guest) == Err(CqFailure::New) {
                return Err(number);
            }
        }
        Ok(())
    }
}
