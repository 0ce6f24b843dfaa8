//! How work queues learn of new entries: by a doorbell, or by a running total in a shadow.

use ehca_mmio::control::QpState;
use ehca_qp::{Nanos, Transport};

use super::adapter::Hca;
use super::completions::CqFailure;
use super::queue_pairs::Watch;
use super::quirks::{self, LateWork};
use super::schedule::{MAX_WATCHED, Watched};
use super::work_queues::{SQ_KICK, SQ_TOTAL};
use crate::memory::Intent;
use crate::time::NEVER;

/// With so few shadows to poll, each one's next entry is fetched beside its total, to save a cache miss.
const FEW_WATCHED: usize = 8;

/// Whether the queue pair has the ring that `register` announces entries of.
fn can_ring(hca: &mut Hca, number: u32, register: &str, has_ring: bool) -> bool {
    hca.monitor.counters.doorbells += 1;
    let (rule, cure) = if !has_ring {
        let cure =
            "post receives to the shared receive queue's page, and sends to the queue pair's";
        ("it has no such queue", cure)
    } else if hca.qps[number].queues.missing_pages() > 0 {
        let cure = "call H_REGISTER_RPAGES until it returns H_SUCCESS";
        ("its rings are half-registered", cure)
    } else {
        return true;
    };
    hca.monitor.report_on_qp(number, register, rule, cure);
    false
}

pub(super) fn ring_sends(hca: &mut Hca, number: u32, count: u64) {
    if !can_ring(
        hca,
        number,
        "qpx_sqa",
        hca.qps[number].queues.send.is_some(),
    ) {
        return;
    }
    let qp = &hca.qps[number];
    let (state, is_shadowed) = (qp.state(), qp.queues.shadow.is_some());
    // IBM's driver lets sends on QP1 through while it still holds the state changes back.
    if state < QpState::RTS && qp.transport.alias_port().is_none() && (count > 0 || is_shadowed) {
        let rule = format!("sends were posted in {state}");
        (hca.monitor).report_on_qp(number, "qpx_sqa", rule, "move the queue pair to RTS first");
    }
    if !is_shadowed {
        post_sends(hca, number, "qpx_sqa", count);
    } else if state != QpState::RESET {
        watch_sends(hca, number);
    }
}

/// Says whether the entries were taken.
#[inline]
fn post_sends(hca: &mut Hca, number: u32, register: &'static str, count: u64) -> bool {
    let (qp, mut guest) = hca.qp(number);
    let Some(ring) = &qp.queues.send else {
        return false;
    };
    if qp.is_silent() {
        qp.has_late_sends |= count > 0;
        quirks::wake_for_late_work(hca, number, LateWork::Send, count);
        return false;
    }
    let posted = qp.transport.posted_sends();
    let outstanding = posted - qp.transport.outstanding_sends()..posted;
    let accepted = qp
        .queues
        .accept((ring, register), outstanding, count, &mut guest);
    if accepted.is_ok() {
        hca.with_transport(number, |transport, _| transport.post_sends(count));
    }
    hca.fail_on_error(number, accepted);
    accepted.is_ok()
}

pub(super) fn ring_receives(hca: &mut Hca, number: u32, count: u64) {
    if !can_ring(
        hca,
        number,
        "qpx_rqa",
        hca.qps[number].queues.receive.is_some(),
    ) {
        return;
    }
    let qp = &hca.qps[number];
    if qp.state() == QpState::RESET {
        // IBM's driver rings for its two special queue pairs in RESET, and again afterwards.
        if qp.transport.config().transport == Transport::Ud || count == 0 {
            return quirks::note_early_receives(hca, number, count);
        }
        let rule = "receives were posted in RESET, and are discarded";
        return (hca.monitor).report_on_qp(
            number,
            "qpx_rqa",
            rule,
            "move the queue pair to INIT first",
        );
    }
    if qp.is_silent() {
        return quirks::wake_for_late_work(hca, number, LateWork::Receive, count);
    }
    let rung = (qp.queues.shadow.is_none()).then(|| quirks::new_receives(hca, number, count));
    let (qp, mut guest) = hca.qp(number);
    let posted = match rung {
        Some(count) => qp.queues.post_receives("qpx_rqa", count, &mut guest),
        None => qp.queues.read_receive_total(&mut guest),
    };
    hca.with_transport(number, |transport, _| transport.receives_posted());
    hca.fail_on_error(number, posted);
}

/// How many receives are waiting, with those that only the shadow has announced.
pub(super) fn count_receives(hca: &mut Hca, number: u32) -> u64 {
    let (qp, mut guest) = hca.qp(number);
    if qp.state() != QpState::RESET {
        let read = qp.queues.read_receive_total(&mut guest);
        hca.fail_on_error(number, read);
    }
    hca.qps[number].queues.waiting_receives()
}

fn set_send_kick(hca: &Hca, number: u32, wanted: bool) {
    hca.qps[number]
        .queues
        .set_kick(SQ_KICK, wanted, &hca.memory);
}

/// Starts to use a shadow that has just been registered.
pub(super) fn adopt_shadow(hca: &mut Hca, number: u32, shadow: u64) {
    hca.qps[number].queues.shadow = Some(shadow);
    set_send_kick(hca, number, true);
}

/// Reads `sq_total`, and says whether that has brought new entries.
#[inline]
fn read_send_total(hca: &mut Hca, number: u32) -> bool {
    let (qp, mut guest) = hca.qp(number);
    match (qp.queues).read_total(SQ_TOTAL, qp.transport.posted_sends(), &mut guest) {
        Ok(count) => count > 0 && post_sends(hca, number, "sq_total", count),
        Err(cause) => {
            hca.fail_on_error(number, Err(cause));
            false
        }
    }
}

/// Reads a send queue's shadow now, and has each step go on doing so.
pub(super) fn watch_sends(hca: &mut Hca, number: u32) {
    let (qp, schedule) = (&mut hca.qps[number], &mut hca.schedule);
    let Some(shadow) = qp.queues.shadow.filter(|_| qp.queues.send.is_some()) else {
        return;
    };
    if qp.watch != Watch::Off {
        qp.watch = Watch::Active;
    } else if schedule.watched.len() >= MAX_WATCHED {
        // The list is full, so it needs kicks. A pause may have ended its last watch with the flag still clear.
        set_send_kick(hca, number, true);
    } else {
        qp.watch = Watch::Active;
        schedule.watched.push(Watched {
            number,
            input: schedule.input,
            total_address: shadow + SQ_TOTAL,
            next_entry: 0,
            idle_total: 0,
            idle_since: NEVER,
        });
        set_send_kick(hca, number, false);
    }
    read_send_total(hca, number);
}

/// Looks at the shadow at `place` in the list of those watched, and says whether anything has changed.
#[inline]
fn poll_shadow(hca: &mut Hca, place: usize, patience: Nanos) -> bool {
    let (watched, now) = (&mut hca.schedule.watched[place], hca.monitor.now);
    let number = watched.number;
    watched.idle_since = NEVER;
    if !hca.is_running() {
        // Resuming looks at every shadow.
        hca.qps[number].watch = Watch::Off;
        return true;
    }
    let has_moved = read_send_total(hca, number);
    let qp = &hca.qps[number];
    // A failed queue's total may be nonsense, which should be reported once for each kick.
    let is_sound = qp.state() != QpState::ERR;
    let before = qp.watch;
    let watch = match before {
        _ if has_moved => Watch::Active,
        Watch::Active if is_sound => Watch::IdleSince(now),
        Watch::IdleSince(since) if is_sound && now - since < patience => before,
        Watch::Active | Watch::IdleSince(_) | Watch::Off => {
            set_send_kick(hca, number, true);
            if read_send_total(hca, number) {
                set_send_kick(hca, number, false);
                Watch::Active
            } else {
                Watch::Off
            }
        }
    };
    let (qp, watched) = (&mut hca.qps[number], &mut hca.schedule.watched[place]);
    qp.watch = watch;
    if let (Watch::IdleSince(since), Some(ring)) = (watch, &qp.queues.send) {
        let posted = qp.transport.posted_sends();
        (watched.idle_since, watched.idle_total) = (since, posted as u32);
        watched.next_entry = ring.address(posted);
    }
    watch != before || !matches!(watch, Watch::IdleSince(_))
}

impl Hca {
    /// Reads each watched shadow. One that has been idle for `patience` is left to kicks again.
    ///
    /// It gives `None` if nothing has changed. Otherwise it gives the key by which the subnet orders the new
    /// work: the number of the input that began the first watch to find any, or else `u64::MAX`.
    #[inline]
    pub(crate) fn poll_shadows(&mut self, patience: Nanos) -> Option<u64> {
        let (schedule, memory, now) = (&mut self.schedule, &self.memory, self.monitor.now);
        if schedule.watched.len() <= FEW_WATCHED {
            (schedule.watched.iter())
                .for_each(|it| memory.prefetch(it.next_entry, 2, Intent::Read));
        }
        let words = schedule.watched.iter().map(|watched| {
            let is_patient = now
                .checked_sub(watched.idle_since)
                .is_some_and(|idle| idle < patience);
            is_patient.then_some((watched.total_address, watched.idle_total))
        });
        memory.find_changed(words, |place| schedule.changed.push(place));
        match schedule.changed.is_empty() {
            true => None,
            false => self.poll_changed_shadows(patience),
        }
    }

    #[inline(never)]
    fn poll_changed_shadows(&mut self, patience: Nanos) -> Option<u64> {
        if self.schedule.watched.len() > FEW_WATCHED {
            for &place in &self.schedule.changed {
                self.prefetch_qp(self.schedule.watched[place].number);
            }
        }
        let (mut has_changed, mut any_ended, mut first) = (false, false, None);
        for index in 0..self.schedule.changed.len() {
            let place = self.schedule.changed[index];
            has_changed |= poll_shadow(self, place, patience);
            let watched = &self.schedule.watched[place];
            any_ended |= self.qps[watched.number].watch == Watch::Off;
            first = first.or((!self.schedule.ready.is_empty()).then_some(watched.input));
        }
        self.schedule.changed.clear();
        if any_ended {
            (self.schedule.watched).retain(|watched| self.qps[watched.number].watch != Watch::Off);
        }
        has_changed.then_some(first.unwrap_or(u64::MAX))
    }
}

/// Reads a completion queue's shadow, to learn how much room it has.
pub(super) fn read_consumed_total(hca: &mut Hca, number: u32) {
    let (cq, mut guest) = hca.cq(number);
    match cq.read_consumed_total(&mut guest) {
        Ok(()) => quirks::wake_failed_users(hca, number),
        Err(CqFailure::New) => hca.fail_users(number),
        Err(CqFailure::Earlier) => {}
    }
}
