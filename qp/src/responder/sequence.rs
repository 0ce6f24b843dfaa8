//! Which RC and UC requests are carried out: PSN order, duplicates and NAKs.

use ehca_mmio::control::QpState;
use ehca_mmio::event::EventCode;

use super::slots::Fetch;
use super::{Arrival, Incoming, Refusal};
use crate::{Burst, Discard, Host, Psn, QueuePair, Received, Request, Syndrome, Transport};

/// The RNR timer code of the shortest wait, 10 microseconds.
const SHORTEST_RNR: u8 = 1;

impl QueuePair {
    /// Whether a request that is next in order needs nothing but to be carried out.
    #[inline]
    fn is_responding(&self) -> bool {
        self.responder.failing.is_none()
            && (self.responder.established || self.state != QpState::RTR)
    }

    /// Takes the whole sends of one packet that come first, if there are any.
    #[inline]
    pub(crate) fn try_small_sends<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        bursts: &[Burst],
        host: &mut H,
    ) -> Option<Received> {
        if !(self.is_responding() && matches!(self.responder.incoming, Incoming::Nothing)) {
            return None;
        }
        let (bursts, discard) = match self.execute_small_sends(arrival, bursts, host) {
            (count, Ok(())) => (count, None),
            (count, Err(refusal)) => (count + 1, self.refuse(refusal, host).err()),
        };
        (bursts > 0).then_some(Received {
            bursts,
            packets: bursts as u32,
            discard,
        })
    }

    /// Carries out several packets of a send or write in one copy, if that is all there is to do.
    pub(crate) fn try_request_burst<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        (burst, request): (&Burst, &Request),
        host: &mut H,
    ) -> bool {
        burst.psn == self.responder.expected
            && self.is_responding()
            && self.execute(arrival, (burst, request), host).is_ok()
    }

    pub(crate) fn receive_request<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        (packet, request): (&Burst, &Request),
        host: &mut H,
    ) -> Result<(), Discard> {
        let responder = &mut self.responder;
        if responder.failing.is_some() {
            return Err(Discard::AFTER_FAILURE);
        }
        if self.state == QpState::RTR && !std::mem::replace(&mut responder.established, true) {
            host.raise(EventCode::COMMUNICATION_ESTABLISHED);
        }
        if self.config.transport == Transport::Uc && packet.first {
            // The message in progress, if any, has lost its end. Its receive is used again.
            (responder.expected, responder.incoming) = (packet.psn, Incoming::Nothing);
        }
        if packet.psn != responder.expected {
            return self.receive_out_of_order(packet.psn, request);
        }
        (self.execute(arrival, (packet, request), host)).or_else(|it| self.refuse(it, host))
    }

    #[cold]
    fn receive_out_of_order(&mut self, psn: Psn, request: &Request) -> Result<(), Discard> {
        let responder = &mut self.responder;
        if self.config.transport == Transport::Uc {
            responder.incoming = Incoming::Nothing;
            return Err(Discard::Other(
                "an earlier packet of its message is missing",
            ));
        }
        if psn.is_before(responder.expected) {
            return self.repeat_answer(psn, request);
        }
        if !std::mem::replace(&mut responder.nak_sent, true) {
            responder.acknowledge = Some((responder.expected, Syndrome::SequenceError));
        }
        Err(Discard::Other("an earlier packet is missing"))
    }

    /// Answers a duplicate as the original was answered, without carrying it out again.
    fn repeat_answer(&mut self, psn: Psn, request: &Request) -> Result<(), Discard> {
        match request {
            Request::Read { .. } => self.answer_again(Fetch::Read, psn)?,
            Request::Atomic { .. } => self.answer_again(Fetch::Atomic, psn)?,
            Request::Send { .. } | Request::Write { .. } => {
                let ack = (self.responder.expected.previous(), Syndrome::Ack);
                self.responder.acknowledge.get_or_insert(ack);
            }
        }
        // The requester has gone back, so a loss in this new pass deserves a NAK of its own.
        self.responder.nak_sent = false;
        Ok(())
    }

    /// Responds to a request that was next in order, and was not carried out.
    #[cold]
    pub(super) fn refuse(&mut self, refusal: Refusal, host: &mut impl Host) -> Result<(), Discard> {
        let responder = &mut self.responder;
        let is_reliable = self.config.transport == Transport::Rc;
        if !is_reliable {
            responder.incoming = Incoming::Nothing;
        }
        let (timer, reason) = match refusal {
            Refusal::Unreadable => return Err(crate::UNREADABLE),
            Refusal::NoReceive => (responder.rnr_timer, "no receive is posted"),
            Refusal::Contended => (SHORTEST_RNR, "a CPU keeps changing the atomic's target"),
            Refusal::Fatal(fatal) => {
                if is_reliable {
                    responder.acknowledge = Some((responder.expected, fatal.syndrome));
                    responder.failing = Some(fatal);
                } else if !fatal.blames_peer() {
                    self.enter_error(fatal.cause, fatal.status, host);
                }
                return Err(Discard::Other(fatal.reason));
            }
        };
        if is_reliable {
            responder.acknowledge = Some((responder.expected, Syndrome::Rnr(timer)));
            responder.nak_sent = true;
        }
        Err(Discard::Other(reason))
    }
}
