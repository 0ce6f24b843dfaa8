//! Allowances for IBM's kernel driver, which the `quirks` register turns on.

use ehca_mmio::bar0::quirks::{REPEATED_RECEIVES, SOLICIT_ALL, WAKE_TO_FLUSH};
use ehca_qp::Nanos;

use super::adapter::Hca;
use super::completions::Level;

pub(super) const ALL: u64 = REPEATED_RECEIVES.mask() | WAKE_TO_FLUSH.mask() | SOLICIT_ALL.mask();

/// The adapter cannot see when the driver has acted on the answer to H_DISABLE_AND_GETC's function 4, so it
/// waits this long before waking it.
const WAKE_DELAY: Nanos = 250_000_000;

pub(super) fn note_early_receives(hca: &mut Hca, number: u32, count: u64) {
    if let Some(queue) = &mut hca.qps[number].queues.receive {
        queue.early = queue.early.map(|early| early.saturating_add(count));
    }
}

/// How many receives a doorbell of `count` adds.
///
/// On QP0 and QP1 the driver rings for one at a time. When the port becomes active it also rings for
/// all that it has posted, even those that it has rung for since the queue pair left RESET.
#[inline]
pub(super) fn new_receives(hca: &mut Hca, number: u32, count: u64) -> u64 {
    if count > 1
        && REPEATED_RECEIVES.is_set(hca.setup.quirks)
        && is_special(hca, number)
        && let Some(queue) = &mut hca.qps[number].queues.receive
        && let Some(early) = queue.early.take()
        && (count.checked_sub(early)).is_some_and(|repeated| repeated <= queue.posted)
    {
        return early;
    }
    count
}

/// The driver never says which queue pair is QP0, but it has QP1's completion queues.
fn is_special(hca: &Hca, number: u32) -> bool {
    let mut aliases = hca.ports.links.iter().filter_map(|link| link.qp1);
    aliases.any(|alias| hca.qps[alias].queues.cqs == hca.qps[number].queues.cqs)
}

/// Whether the driver has to be woken to flush this queue pair. It makes up flush completions when it
/// is polled, but tells nobody to poll.
fn needs_waking(hca: &Hca, number: u32) -> bool {
    WAKE_TO_FLUSH.is_set(hca.setup.quirks) && hca.qps.get(number).is_some_and(|qp| qp.is_silent())
}

/// The driver gets ready to flush after it has moved a queue pair to ERR and called function 4.
pub(super) fn plan_wake(hca: &mut Hca, number: u32) {
    if needs_waking(hca, number) && !std::mem::replace(&mut hca.qps[number].wakes_on_timer, true) {
        hca.set_timer(number, hca.monitor.now + WAKE_DELAY);
    }
}

/// The driver also gets ready to flush when it polls an error completion. It flushes into that queue
/// unprompted, so only its other queue is woken.
pub(super) fn wake_failed_users(hca: &mut Hca, cq: u32) {
    for number in hca.completions.queues[cq].take_polled_failures() {
        wake_to_flush(hca, number, Some(cq));
    }
}

pub(super) enum LateWork {
    Send,
    Receive,
}

/// A consumer that was interrupted while posting can add work after its last poll, and then waits for
/// that work to be flushed too.
#[cold]
pub(super) fn wake_for_late_work(hca: &mut Hca, number: u32, work: LateWork, count: u64) {
    if count == 0 || !hca.offer.wakes_for_late_work || !needs_waking(hca, number) {
        return;
    }
    let qp = &hca.qps[number];
    let Some(cqs) = qp.queues.cqs else { return };
    let has_unread_error = |cq: &u32| hca.completions.queues[*cq].failed_users.contains(&number);
    // The driver is not ready to flush yet, and will be woken when it is.
    if qp.wakes_on_timer || cqs.iter().any(has_unread_error) {
        return;
    }
    let [send_cq, receive_cq] = cqs;
    let (cq, mut guest) = hca.cq(match work {
        LateWork::Send => send_cq,
        LateWork::Receive => receive_cq,
    });
    cq.trigger(Level::Solicited, &mut guest);
}

/// Raises one event on each completion queue that has work to flush. RDS crashes on an event that follows the
/// flush, so there must be no more.
pub(super) fn wake_to_flush(hca: &mut Hca, number: u32, polled: Option<u32>) {
    if !needs_waking(hca, number) {
        return;
    }
    let qp = &hca.qps[number];
    let has_work = [
        qp.transport.outstanding_sends() > 0 || qp.has_late_sends,
        (qp.queues.receive.as_ref())
            .is_some_and(|queue| queue.waiting() > 0 || qp.transport.holds_receive()),
    ];
    for (number, has_work) in qp.queues.cqs.into_iter().flatten().zip(has_work) {
        if has_work && Some(number) != polled {
            let (cq, mut guest) = hca.cq(number);
            cq.trigger(Level::Solicited, &mut guest);
        }
    }
}
