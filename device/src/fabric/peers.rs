//! Explanations of stalls and failures that need both ends of a connection.

use ehca_mmio::completion::Status;
use ehca_mmio::control::{Mtu, QpState};
use ehca_mmio::qpedmm::qpedx_hcr;
use ehca_mmio::query::ErrorCause;
use ehca_qp::{Grh, Psn, QueuePair, Transport};

use super::ethernet::Ethernet;
use super::manager::PortId;
use super::switch::Switch;
use crate::hca::{Hca, PeerQuestion, is_refused};
use crate::network::address_of;

/// One end of a connection.
#[derive(Clone, Copy)]
struct End<'a> {
    hca: &'a Hca,
    qp: &'a QueuePair,
}

impl Switch {
    /// Answers what adapters have asked about their peers, before any more work can change those.
    #[inline]
    pub(super) fn answer_peer_questions(&mut self) {
        while let Some(adapter) = self.adapters.scheduler.with_questions.pop() {
            self.answer_peer_questions_of(adapter);
        }
    }

    #[cold]
    fn answer_peer_questions_of(&mut self, adapter: usize) -> Option<()> {
        self.adapters.get(adapter)?;
        for (number, question) in self.adapters.call(adapter, Hca::take_peer_questions) {
            let hca = self.adapters.get(adapter)?;
            let Some(own) = hca.transport(number).map(|qp| End { hca, qp }) else {
                continue;
            };
            match question {
                PeerQuestion::Failure => {
                    let obstacle = self.reason_for_failure(own);
                    (self.adapters.enter(adapter)).explain_failure(number, obstacle);
                }
                PeerQuestion::Settings => {
                    let peer = self
                        .peer_of(own)
                        .ok()
                        .filter(|&peer| self.answers_to(peer, own));
                    if let Some(rule) = peer.and_then(|peer| mtu_disagreement(own, peer)) {
                        (self.adapters.enter(adapter)).report_disagreement(number, &rule);
                    }
                }
            }
        }
        Some(())
    }

    /// The Ethernet that a queue pair is on, and its route there.
    fn ethernet_route(&self, end: End) -> Option<(&Ethernet, Grh)> {
        (self.ethernet.as_deref().filter(|_| end.hca.is_ethernet())).zip(end.qp.global_route())
    }

    /// What a queue pair calls the port that it sends to, and which port that is.
    fn far_end(&self, end: End) -> (String, Option<PortId>) {
        let (lid, number) = end.qp.peer();
        match self.ethernet_route(end) {
            Some((ethernet, route)) => (
                address_of(route.destination_gid).to_string(),
                (ethernet.adapter_of(&route, number)).map(|adapter| PortId { adapter, port: 1 }),
            ),
            None => (format!("LID {lid}"), self.forwarding.route(lid)),
        }
    }

    fn peer_of(&self, own: End) -> Result<End<'_>, String> {
        let ((name, port), number) = (self.far_end(own), own.qp.peer().1);
        if let Some((ethernet, route)) = self.ethernet_route(own) {
            if let Some(reason) = ethernet.obstacle(&route) {
                return Err(format!("no packet can leave, because {reason}"));
            } else if route.destination_gid != ethernet.gid {
                return Err(format!("the peer is at {name}, across the network"));
            }
        }
        let no_qp = || format!("{name} has no QP {number}");
        match port.and_then(|to| Some((self.adapters.get(to.adapter)?, to.port))) {
            None if own.hca.is_ethernet() => Err(no_qp()),
            None => Err(format!("no adapter has {name}")),
            Some((hca, port)) if !hca.is_active(port) => {
                Err(format!("the port with {name} is not active"))
            }
            Some((hca, _)) if !hca.is_running() => {
                Err("the peer's adapter is paused or halted".into())
            }
            Some((hca, _)) => (hca.transport(number).map(|qp| End { hca, qp })).ok_or_else(no_qp),
        }
    }

    fn answers_to(&self, peer: End, own: End) -> bool {
        let (adapter, port, config) = (own.hca.monitor.index, own.qp.port(), own.qp.config());
        config.transport != Transport::Ud
            && self.far_end(peer).1 == Some(PortId { adapter, port })
            && peer.qp.peer().1 == config.number
    }

    /// What the peer had to do with the failure of a request.
    fn reason_for_failure(&self, own: End) -> Option<String> {
        let (number, peer) = (own.qp.config().number, self.peer_of(own).ok());
        let Some(request) = own.hca.failed_request(number) else {
            // One that is connected to itself fails as a responder, before its NAK arrives.
            let is_own_peer = peer.is_some_and(|peer| std::ptr::eq(peer.qp, own.qp));
            let has_refused = matches!(
                own.qp.cause(),
                ErrorCause::ACCESS_VIOLATION
                    | ErrorCause::INVALID_REQUEST
                    | ErrorCause::OPERATION
                    | ErrorCause::WORK_REQUEST
            );
            let refusal = own
                .hca
                .refusal(number)
                .filter(|_| is_own_peer && has_refused)?;
            return Some(format!("it refused its own request because {refusal}"));
        };
        let disagreement = peer.and_then(|peer| mtu_disagreement(own, peer));
        match request.status {
            Status::RETRY_EXCEEDED => self.obstacle_at(own, request.unacknowledged),
            Status::RNR_RETRY_EXCEEDED => Some("the peer had no receive posted".into()),
            Status::BAD_RESPONSE => disagreement,
            status if is_refused(status) => {
                let refusal = peer?.hca.refusal(own.qp.peer().1)?;
                let disagreement = disagreement.map(|it| format!("; {it}")).unwrap_or_default();
                Some(format!(
                    "the peer refused it because {refusal}{disagreement}"
                ))
            }
            _ => None,
        }
    }

    /// What keeps the peer of a reliable connection from answering.
    pub(super) fn obstacle(&self, hca: &Hca, qp: &QueuePair) -> Option<String> {
        self.obstacle_at(End { hca, qp }, qp.unacknowledged().0)
    }

    fn obstacle_at(&self, own: End, oldest: Psn) -> Option<String> {
        if own.qp.config().transport != Transport::Rc {
            return None;
        }
        let peer = match self.peer_of(own) {
            Ok(peer) => peer,
            Err(obstacle) => return Some(obstacle),
        };
        let (expected, next) = (peer.qp.query().receive_psn.get(), own.qp.unacknowledged().1);
        // The peer may have had any part of what has been sent, or all of it.
        let is_in_sequence = Psn::new(expected).since(oldest) <= next.since(oldest);
        let hcr = peer.qp.load(qpedx_hcr::OFFSET, &[]);
        Some(match peer.qp.state() {
            _ if peer.qp.config().transport != Transport::Rc => "the peer is not RC".into(),
            state @ (QpState::RESET | QpState::INIT | QpState::ERR) => {
                format!("the peer is in {state}")
            }
            _ if !self.answers_to(peer, own) => {
                let ((name, _), number) = (self.far_end(peer), peer.qp.peer().1);
                format!("the peer answers to {name} QP {number}")
            }
            _ if qpedx_hcr::HOLD_READS.get(hcr) != 0 && qpedx_hcr::SLOTS_WAITING.get(hcr) != 0 => {
                "the peer's hold_reads keeps a read waiting".into()
            }
            _ if is_in_sequence => return None,
            _ => {
                let oldest = oldest.get();
                let disagreement = mtu_disagreement(own, peer).map(|it| format!("; {it}"));
                format!(
                    "the ends disagree on the PSN: the peer expects {expected}, and ours is {oldest}{}",
                    disagreement.unwrap_or_default()
                )
            }
        })
    }
}

fn mtu_disagreement(own: End, peer: End) -> Option<String> {
    let [ours, theirs] = [own, peer].map(|end| Mtu(end.qp.query().path_mtu.get() as u8));
    (ours != theirs && theirs.name().is_some()).then(|| {
        format!("the ends disagree on the path MTU: ours is {ours}, and the peer's {theirs}")
    })
}
