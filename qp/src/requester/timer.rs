//! The ACK and RNR timers, and going back to send again.

use ehca_mmio::completion::Status;

use super::Requester;
use crate::{Host, Nanos, Psn, QueuePair, Transport};

/// An RNR retry count that means no limit.
const FOREVER: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timer {
    Off,
    /// A response is due by then.
    Ack(Nanos),
    /// Nothing is sent until then.
    Rnr(Nanos),
}

impl Timer {
    #[inline]
    pub(crate) fn deadline(self) -> Option<Nanos> {
        match self {
            Self::Off => None,
            Self::Ack(deadline) | Self::Rnr(deadline) => Some(deadline),
        }
    }
}

/// The delay that an RNR NAK's timer code stands for.
fn rnr_delay(code: u8) -> Nanos {
    let units = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code if code % 2 == 0 => 1 << (code / 2),
        code => 3 << (code / 2 - 1),
    };
    units * 10_000
}

impl Requester {
    /// Makes `psn` the next to be sent.
    pub(super) fn seek(&mut self, psn: Psn) {
        self.next_psn = psn;
        if let Some(flow) = &mut self.flow {
            flow.seek(psn);
        }
        self.cursor = self
            .window
            .iter()
            .position(|started| started.covers(psn))
            .unwrap_or(self.window.len());
    }

    fn go_back(&mut self, timer: Timer) {
        self.seek(self.unacked);
        self.timer = timer;
        self.total_retries += 1;
    }
}

impl QueuePair {
    #[inline]
    pub(super) fn restart_ack_timer(&mut self, host: &impl Host) {
        let (requester, timeout) = (&mut self.requester, self.primary.timeout);
        requester.timer = if timeout == 0 || requester.unacked == requester.high_psn {
            Timer::Off
        } else {
            Timer::Ack(
                host.now()
                    .saturating_add(4096 << requester.patience(timeout)),
            )
        };
    }

    /// Acts on the timer, whose deadline has come.
    pub fn expire(&mut self, host: &mut impl Host) {
        self.requester.resent = false;
        match self.requester.timer {
            Timer::Off => {}
            Timer::Rnr(_) => self.requester.timer = Timer::Off,
            Timer::Ack(_) => self.retry(true, host),
        }
    }

    /// Sends again because a response shows that something was lost.
    pub(super) fn retry_once(&mut self, host: &mut impl Host) {
        if !self.requester.resent && !matches!(self.requester.timer, Timer::Rnr(_)) {
            self.requester.resent = true;
            self.retry(false, host);
        }
    }

    fn retry(&mut self, has_timed_out: bool, host: &mut impl Host) {
        if let Some(flow) = &mut self.requester.flow {
            flow.lose(has_timed_out);
        }
        if self.requester.retries < self.primary.retry_count {
            self.requester.retries += 1;
            self.requester.go_back(Timer::Off);
        } else if !self.migrate(host) {
            self.fail_oldest(Status::RETRY_EXCEEDED, host);
        }
    }

    pub(crate) fn resend_on_new_path(&mut self) {
        let requester = &mut self.requester;
        (requester.retries, requester.rnr_retries, requester.resent) = (0, 0, false);
        if self.config.transport == Transport::Rc && requester.unacked != requester.high_psn {
            requester.go_back(Timer::Off);
        }
    }

    pub(super) fn wait_for_receiver(&mut self, code: u8, host: &mut impl Host) {
        let (requester, limit) = (&mut self.requester, self.primary.rnr_retry_count);
        if matches!(requester.timer, Timer::Rnr(_)) {
            return;
        }
        if limit != FOREVER && requester.rnr_retries >= limit {
            return self.fail_oldest(Status::RNR_RETRY_EXCEEDED, host);
        }
        requester.rnr_retries = requester.rnr_retries.saturating_add(1);
        // The peer answered, so the path is alive.
        requester.retries = 0;
        requester.go_back(Timer::Rnr(host.now().saturating_add(rnr_delay(code))));
    }

    pub(super) fn fail_oldest(&mut self, status: Status, host: &mut impl Host) {
        if let Some(&oldest) = self.requester.window.first() {
            self.fail_send(oldest, status, host);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_follow_the_infiniband_table() {
        let microseconds =
            [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| super::rnr_delay(code) / 1000);
        assert_eq!(
            microseconds,
            [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]
        );
    }
}
