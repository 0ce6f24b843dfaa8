//! Posting to a queue pair.

use std::sync::atomic::Ordering;

use crate::error::require;
use crate::work_queue::{Doorbell, Draft, Outstanding};
use crate::{Qp, QpState, ReceiveBatch, Result, Sge, Work};

/// Sends that share one doorbell. The queue is locked until this is submitted, or dropped, which
/// posts nothing. Meanwhile, do not poll a queue whose [`poll_each`](crate::Cq::poll_each) posts here.
#[must_use = "nothing is posted until `submit`"]
pub struct SendBatch<'a> {
    qp: &'a Qp,
    draft: Draft<'a>,
}

impl SendBatch<'_> {
    /// Adds a work request. An error leaves the batch as it was.
    #[inline(always)]
    pub fn push(&mut self, work: Work<'_>) -> Result<()> {
        let (qp, queue) = (self.qp, self.draft.queue);
        let tail = qp.queues.progress().send_tail.load(Ordering::Acquire);
        let head = self.draft.next.slot;
        let offset = self.draft.offset(queue.distance(tail, head))?;
        let qkey = qp.queues.qkey.load(Ordering::Relaxed);
        let outstanding = Outstanding { queue, tail, head };
        work.encode(outstanding, offset, (qp.transport, qp.context()), qkey)?;
        self.draft.advance();
        Ok(())
    }

    /// Posts the work requests.
    #[inline]
    pub fn submit(self) -> Result<()> {
        (self.draft).submit(&self.qp.queues.doorbells, Doorbell::SEND)
    }
}

impl Qp {
    /// Posts one work request.
    #[inline]
    pub fn post(&self, work: Work<'_>) -> Result<()> {
        let mut batch = self.sends()?;
        batch.push(work)?;
        batch.submit()
    }

    /// Posts all of `works` with one doorbell, or none of them.
    #[inline]
    pub fn post_all<'a>(&self, works: impl IntoIterator<Item = Work<'a>>) -> Result<()> {
        let mut batch = self.sends()?;
        works.into_iter().try_for_each(|work| batch.push(work))?;
        batch.submit()
    }

    /// Starts a batch of sends.
    #[inline]
    pub fn sends(&self) -> Result<SendBatch<'_>> {
        self.require_state(
            |state| !matches!(state, QpState::RESET | QpState::INIT | QpState::RTR),
            "sends cannot be posted before the RTS state",
        )?;
        self.queues.doorbells.warm(Doorbell::SEND);
        Ok(SendBatch {
            qp: self,
            draft: self.send_queue().draft(),
        })
    }

    /// Posts one receive.
    #[inline]
    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> Result<()> {
        let mut batch = self.receives()?;
        batch.push(id, sges)?;
        batch.submit()
    }

    /// Starts a batch of receives.
    #[inline]
    pub fn receives(&self) -> Result<ReceiveBatch<'_>> {
        self.require_state(
            |state| state != QpState::RESET,
            "receives cannot be posted in the RESET state",
        )?;
        self.queues.receives()
    }

    /// Asks the adapter only before refusing, since a fault or a raw hypercall may have moved the state on.
    #[inline]
    fn require_state(&self, allows: fn(QpState) -> bool, rule: &'static str) -> Result<()> {
        let known = QpState(self.queues.state.load(Ordering::Relaxed));
        require(allows(known) || allows(self.state()?), rule)
    }
}
