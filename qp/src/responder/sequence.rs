//! Which RC and UC requests are carried out: PSN order, duplicates and NAKs.

use ehca_mmio::control::QpState;
use ehca_mmio::event::EventCode;
use ehca_mmio::query::ErrorCause;

use super::{Incoming, Refusal};
use crate::{Discard, Host, Kind, Packet, QueuePair, Syndrome, Transport};

impl QueuePair {
    /// Carries out a burst of sends or writes in one copy, if that is all there is to do.
    pub(crate) fn try_request_burst(&mut self, burst: &Packet, host: &mut impl Host) -> bool {
        let responder = &self.responder;
        burst.psn == responder.expected
            && responder.failing.is_none()
            && (responder.established || self.state != QpState::RTR)
            && self.execute(burst, 0, host).is_ok()
    }

    #[inline(always)]
    pub(crate) fn receive_request(
        &mut self,
        packet: &Packet,
        offset: u32,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        let responder = &mut self.responder;
        if responder.failing.is_some() {
            return Err(Discard::Other("the responder has failed"));
        }
        if self.state == QpState::RTR && !std::mem::replace(&mut responder.established, true) {
            host.raise(EventCode::COMMUNICATION_ESTABLISHED);
        }
        if packet.transport == Transport::Uc {
            if packet.first {
                // The message in progress, if any, has lost its end. Its receive is used again.
                (responder.expected, responder.incoming) = (packet.psn, Incoming::Nothing);
            } else if packet.psn != responder.expected {
                responder.incoming = Incoming::Nothing;
                return Err(Discard::Other(
                    "an earlier packet of its message is missing",
                ));
            }
        } else if packet.psn.is_before(responder.expected) {
            return self.repeat_answer(&packet.spill());
        } else if packet.psn != responder.expected {
            if !std::mem::replace(&mut responder.nak_sent, true) {
                responder.acknowledge = Some((responder.expected, Syndrome::SequenceError));
            }
            return Err(Discard::Other("an earlier packet is missing"));
        }
        self.execute(packet, offset, host)
            .or_else(|refusal| self.refuse(refusal, host))
    }

    /// Responds to a request at the expected PSN that was not carried out.
    #[cold]
    fn refuse(&mut self, refusal: Refusal, host: &mut impl Host) -> Result<(), Discard> {
        let responder = &mut self.responder;
        let is_reliable = self.config.transport == Transport::Rc;
        if !is_reliable {
            responder.incoming = Incoming::Nothing;
        }
        let reason = match refusal {
            Refusal::Unreadable => "the sender's memory could not be read",
            Refusal::NoReceive => {
                if is_reliable {
                    responder.acknowledge =
                        Some((responder.expected, Syndrome::Rnr(responder.rnr_timer)));
                    responder.nak_sent = true;
                }
                "no receive is posted"
            }
            Refusal::Fatal(fatal) => {
                if is_reliable {
                    responder.acknowledge = Some((responder.expected, fatal.syndrome));
                    responder.failing = Some(fatal);
                } else if !fatal.blames_peer() {
                    self.enter_error(fatal.cause, fatal.status, host);
                }
                match fatal.syndrome {
                    Syndrome::AccessError => "its key does not grant the access",
                    _ if fatal.cause == ErrorCause::INVALID_REQUEST => "it is an invalid request",
                    _ => "the receive cannot take it",
                }
            }
        };
        Err(Discard::Other(reason))
    }

    /// Answers a duplicate as the original was answered, without carrying it out again.
    #[cold]
    fn repeat_answer(&mut self, packet: &Packet) -> Result<(), Discard> {
        if !matches!(packet.kind, Kind::Send | Kind::Write) {
            return self.answer_again(packet);
        }
        let responder = &mut self.responder;
        responder
            .acknowledge
            .get_or_insert((responder.expected.previous(), Syndrome::Ack));
        // The requester has gone back, so a loss in this new pass deserves a NAK of its own.
        responder.nak_sent = false;
        Ok(())
    }
}
