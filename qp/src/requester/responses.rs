//! What the requester does with ACKs, NAKs, and read and atomic responses.

use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;

use crate::work::fetches;
use crate::{
    Access, Answer, Burst, Discard, Host, PlaceError, Psn, QueuePair, Request, Response, Syndrome,
};

/// Why a response was not taken.
enum Unused {
    /// The oldest request must fail with this status.
    Fails(Status),
    /// The responder's memory failed, so it is as if the packet never came.
    Unreadable,
}

impl From<Status> for Unused {
    fn from(status: Status) -> Self {
        Self::Fails(status)
    }
}

impl QueuePair {
    #[inline]
    fn awaits(&self, psn: Psn) -> bool {
        let requester = &self.requester;
        psn.since(requester.unacked) < requester.high_psn.since(requester.unacked)
    }

    /// Takes several read responses in one copy, if that is all there is to do.
    pub(crate) fn try_response_burst<H: Host>(
        &mut self,
        burst: &Burst,
        source: H::Source<'_>,
        host: &mut H,
    ) -> bool {
        self.awaits(burst.psn)
            && self.acknowledge_before(burst.psn, host)
            && self.take_read_response(burst, source, host).is_ok()
    }

    #[inline(never)]
    pub(crate) fn receive_response<H: Host>(
        &mut self,
        packet: &Burst,
        response: &Response,
        source: H::Source<'_>,
        host: &mut H,
    ) -> Result<(), Discard> {
        if !self.awaits(packet.psn) {
            return Err(Discard::Other("no request awaits this response"));
        }
        let is_ack = (response.answer, response.syndrome) == (Answer::Acknowledge, Syndrome::Ack);
        let reached = self.acknowledge_before(packet.psn + u32::from(is_ack), host);
        if self.state == QpState::ERR {
            return Ok(());
        }
        let fatal = match response.syndrome {
            Syndrome::InvalidRequest => Some(Status::REMOTE_INVALID_REQUEST),
            Syndrome::AccessError => Some(Status::REMOTE_ACCESS),
            Syndrome::OperationError => Some(Status::REMOTE_OPERATION),
            Syndrome::Ack | Syndrome::Rnr(_) | Syndrome::SequenceError => None,
        };
        if let Some(status) = fatal
            && (self.requester.window.first()).is_some_and(|oldest| oldest.covers(packet.psn))
        {
            self.fail_oldest(status, host);
            return Ok(());
        }
        if !reached {
            self.retry_once(host);
            return Err(Discard::Other("an earlier response is missing"));
        }
        let taken = match response.answer {
            Answer::Acknowledge => {
                if let Syndrome::Rnr(code) = response.syndrome {
                    self.wait_for_receiver(code, host);
                } else if response.syndrome == Syndrome::SequenceError {
                    self.retry_once(host);
                }
                Ok(())
            }
            Answer::Read => self.take_read_response(packet, source, host),
            Answer::Atomic { original } => self.take_atomic_response(packet.psn, original, host),
        };
        match taken {
            Ok(()) => {}
            Err(Unused::Fails(status)) => self.fail_oldest(status, host),
            Err(Unused::Unreadable) => return Err(crate::UNREADABLE),
        }
        Ok(())
    }

    /// Acknowledges every packet before `psn`, and says whether that was possible. It stops at a read
    /// or atomic, whose own response must then have been lost.
    #[inline]
    fn acknowledge_before(&mut self, psn: Psn, host: &mut impl Host) -> bool {
        let requester = &self.requester;
        let mut reach = psn;
        if requester.fetching > 0
            && let Some(fetch) =
                (requester.window.iter()).find(|started| fetches(started.operation))
        {
            let barrier = if fetch.covers(requester.unacked) {
                requester.unacked
            } else {
                fetch.first_psn
            };
            if barrier.since(requester.unacked) < psn.since(requester.unacked) {
                reach = barrier;
            }
        }
        if reach != requester.unacked {
            self.advance(reach, host);
        }
        reach == psn && self.state != QpState::ERR
    }

    /// Records progress up to `psn`.
    #[inline]
    fn advance(&mut self, psn: Psn, host: &mut impl Host) {
        let requester = &mut self.requester;
        let (in_flight, count) = (requester.in_flight(), psn.since(requester.unacked));
        if in_flight < count {
            requester.seek(psn);
        }
        if let Some(flow) = &mut requester.flow {
            flow.advance(psn, count);
        }
        requester.unacked = psn;
        (requester.retries, requester.rnr_retries, requester.resent) = (0, 0, false);
        self.restart_ack_timer(host);
        self.retire(host);
    }

    /// Copies the oldest request's scatter list again, and gives the request.
    fn reread_oldest(&mut self, host: &mut impl Host) -> Result<Request, Status> {
        let read = self.read_started(0, host).map(|read| read.1);
        read.map_err(|lost| lost.report(host))
    }

    /// Places responses that start at `unacked`.
    fn take_read_response<H: Host>(
        &mut self,
        burst: &Burst,
        source: H::Source<'_>,
        host: &mut H,
    ) -> Result<(), Unused> {
        let read = *self.requester.window.first().ok_or(Unused::Unreadable)?;
        let done = burst.psn.since(read.first_psn);
        let (offset, end) = (done * self.mtu, done + burst.packets);
        let asked = self.requester.read_end(done, read.packets);
        let expected = match end == read.packets {
            true => read.length - offset,
            false => burst.packets * self.mtu,
        };
        if end > asked || (burst.last, burst.payload.length) != (end == asked, expected) {
            return Err(Status::BAD_RESPONSE.into());
        }
        let Request::Read { .. } = self.reread_oldest(host)? else {
            return Err(Status::BAD_RESPONSE.into());
        };
        let list = self.requester.copy.list.as_slice();
        (host.place(source, &burst.payload, list, Access::Fetch, offset)).map_err(|error| {
            match error {
                PlaceError::Denied(_) => Unused::Fails(Status::LOCAL_PROTECTION),
                PlaceError::Source => Unused::Unreadable,
            }
        })?;
        self.advance(read.first_psn + end, host);
        Ok(())
    }

    fn take_atomic_response(
        &mut self,
        psn: Psn,
        original: u64,
        host: &mut impl Host,
    ) -> Result<(), Unused> {
        if self.requester.window.is_empty() {
            return Err(Status::BAD_RESPONSE.into());
        }
        let Request::Atomic { .. } = self.reread_oldest(host)? else {
            return Err(Status::BAD_RESPONSE.into());
        };
        let (bytes, list) = (
            self.operand_bytes(original),
            self.requester.copy.list.as_slice(),
        );
        (host.write(&bytes, list, Access::Fetch)).map_err(|_| Status::LOCAL_PROTECTION)?;
        self.advance(psn + 1, host);
        Ok(())
    }
}
