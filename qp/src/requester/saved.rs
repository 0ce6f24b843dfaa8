//! Saving and restoring the requester.

use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::work::Operation;

use super::{Requester, Started, Timer};
use crate::saved::{Inconsistency, MAX_TOTAL, check, format};
use crate::work::{changes_a_key, fetches};
use crate::{Host, MAX_MESSAGE, Nanos, Psn, QueuePair, Transport};

impl Started {
    fn save(&self) -> format::Started {
        let Self {
            id,
            // Both follow from the lengths.
            first_psn: _,
            packets: _,
            length,
            status,
            operation,
            signalled,
        } = *self;
        format::Started {
            id,
            length,
            status: status.0,
            operation: operation.0,
            signalled,
        }
    }
}

impl Requester {
    pub(crate) fn save(&self) -> format::Requester {
        let Self {
            posted,
            completed,
            ref window,
            cursor,
            // It follows from the window.
            fetching: _,
            blocked,
            unacked,
            next_psn,
            high_psn,
            retries,
            rnr_retries,
            resent,
            draining,
            timer,
            depth,
            total_retries,
            // The entry is still in its ring.
            copy: _,
            // An Ethernet adapter is never saved.
            flow: _,
        } = *self;
        let first_psn = window.first().map(|started| started.first_psn);
        format::Requester {
            posted,
            completed,
            first_psn: first_psn.unwrap_or(unacked).get(),
            window: window.iter().map(Started::save).collect(),
            cursor: cursor as u8,
            blocked,
            unacked: unacked.get(),
            next_psn: next_psn.get(),
            high_psn: high_psn.get(),
            retries,
            rnr_retries,
            resent,
            draining,
            timer: match timer {
                Timer::Off => format::Timer::Off,
                Timer::Ack(deadline) => format::Timer::Ack(deadline),
                Timer::Rnr(deadline) => format::Timer::Rnr(deadline),
            },
            depth,
            total_retries,
        }
    }
}

impl QueuePair {
    pub(crate) fn restore_requester(
        &mut self,
        saved: &format::Requester,
        rebase: &dyn Fn(Nanos) -> Nanos,
    ) -> Result<(), Inconsistency> {
        check(
            saved.completed <= saved.posted
                && saved.posted.max(saved.total_retries) < MAX_TOTAL
                && u32::from(saved.depth) <= self.config.max_reads,
            "a send queue has a count out of range",
        )?;
        let window = self.restore_window(saved)?;
        let fetching = window.iter().filter(|it| fetches(it.operation)).count();
        self.requester = Requester {
            posted: saved.posted,
            completed: saved.completed,
            window,
            cursor: 0,
            fetching: fetching as u8,
            blocked: saved.blocked,
            unacked: Psn::new(saved.unacked),
            next_psn: Psn::default(),
            high_psn: Psn::new(saved.high_psn),
            retries: saved.retries,
            rnr_retries: saved.rnr_retries,
            resent: saved.resent,
            draining: saved.draining,
            timer: match saved.timer {
                format::Timer::Off => Timer::Off,
                format::Timer::Ack(deadline) => Timer::Ack(rebase(deadline)),
                format::Timer::Rnr(deadline) => Timer::Rnr(rebase(deadline)),
            },
            depth: saved.depth,
            total_retries: saved.total_retries,
            copy: self.requester.copy.clone(),
            flow: None,
        };
        let (requester, cursor) = (&mut self.requester, usize::from(saved.cursor));
        requester.seek(Psn::new(saved.next_psn));
        // The saved cursor may lag behind `seek`, but only by changes of keys, which take no PSN.
        let passed = requester.window.get(cursor..requester.cursor);
        requester.cursor = cursor;
        check(
            passed.is_some_and(|passed| passed.iter().all(|started| started.packets == 0)),
            "a send queue's next request is not that of its next PSN",
        )
    }

    fn restore_window(&self, saved: &format::Requester) -> Result<Vec<Started>, Inconsistency> {
        let room = match self.state {
            QpState::RTS | QpState::SQD => self.config.send_window as u64,
            _ => 0,
        };
        check(
            saved.window.len() as u64 <= room.min(saved.posted - saved.completed),
            "more sends have started than can have",
        )?;
        let (first_psn, mut total) = (Psn::new(saved.first_psn), 0);
        let mut window = Vec::with_capacity(saved.window.len());
        for started in &*saved.window {
            let packets = match self.config.transport {
                _ if changes_a_key(Operation(started.operation)) => 0,
                Transport::Ud => 1,
                Transport::Rc | Transport::Uc => started.length.div_ceil(self.mtu).max(1),
            };
            check(
                started.length <= MAX_MESSAGE && total + packets <= Psn::WINDOW,
                "the sends that have started are too long",
            )?;
            window.push(Started {
                id: started.id,
                first_psn: first_psn + total,
                packets,
                length: started.length,
                status: Status(started.status),
                operation: Operation(started.operation),
                signalled: started.signalled,
            });
            total += packets;
        }
        let [unacked, next, high] = [saved.unacked, saved.next_psn, saved.high_psn]
            .map(|psn| Psn::new(psn).since(first_psn));
        check(
            [unacked, next, high, total].is_sorted()
                && window.first().is_none_or(|first| unacked < first.packets),
            "a send queue's PSNs do not fit the sends that have started",
        )?;
        Ok(window)
    }

    /// Gives the response that it awaits its whole time again, since one end has been stopped.
    pub fn restart_wait(&mut self, host: &impl Host) {
        if matches!(self.requester.timer, Timer::Ack(_)) {
            self.restart_ack_timer(host);
        }
    }
}
