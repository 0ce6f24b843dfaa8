//! One end of one connection.

use std::time::Duration;

use crate::cm::event::Parameters;
use crate::cm::host::Route;
use crate::cm::timers::from_exponent;
use crate::cm::wire::communication::*;
use crate::cm::wire::{Mad, PathRecord};

/// Linux allows a peer 4 s for each answer. Ours is shorter, so that a lost datagram costs about a
/// second. A peer that needs longer says so with an MRA.
pub(super) const RETRY_POLICY: RetryPolicy = RetryPolicy {
    response_timeout: 17,
    retries: 15,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    DreqReceived,
    SidrReqSent,
    SidrReqReceived,
    /// The connection has ended, but packets and our last message may still be on their way.
    TimeWait,
    /// The connection is kept only to recognise the peer's retransmissions.
    Closed,
}

/// What the two ends have agreed for their queue pairs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) local_qp: u32,
    pub(crate) remote_qp: u32,
    pub(crate) send_psn: u32,
    pub(crate) receive_psn: u32,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
}

impl Terms {
    /// What the active side knows before the peer has replied.
    pub(in crate::cm) fn requested(own: &Parameters) -> Self {
        Self {
            local_qp: own.qp,
            responder_resources: own.responder_resources,
            initiator_depth: own.initiator_depth,
            retry_count: own.retry_count.min(7),
            ..Self::default()
        }
    }
}

pub(super) struct Connection {
    /// The id that gets its events, until that is destroyed.
    pub(super) owner: Option<u32>,
    pub(super) state: State,
    pub(super) ids: Ids,
    pub(super) transaction: u64,
    pub(super) route: Route,
    pub(super) service_id: u64,
    pub(super) terms: Terms,
    /// Our last message, which is sent again if the peer does not answer, or asks again.
    pub(super) sent: Option<Mad>,
    pub(super) retry_policy: RetryPolicy,
    pub(super) round_trip: Duration,
    pub(super) retries_left: u8,
    /// The farewell that the server holds, to send if this process ends.
    pub(super) stored_farewell: Option<Mad>,
}

impl Connection {
    pub(super) fn new(
        owner: u32,
        state: State,
        ids: Ids,
        route: Route,
        path: Option<&PathRecord>,
    ) -> Self {
        Self {
            owner: Some(owner),
            state,
            ids,
            transaction: ids.local.get().into(),
            route,
            service_id: path.map_or(0, |path| path.service_id.get()),
            terms: Terms::default(),
            sent: None,
            retry_policy: RETRY_POLICY,
            round_trip: path.map_or(Duration::ZERO, |path| from_exponent(path.ack_timeout())),
            retries_left: 0,
            stored_farewell: None,
        }
    }

    pub(super) fn retry_interval(&self) -> Duration {
        from_exponent(self.retry_policy.response_timeout) + self.round_trip
    }

    pub(super) fn dreq(&self) -> Mad {
        // A DREQ starts a new transaction, so its transaction ID differs from the REQ's.
        Dreq::new(self.ids, self.terms.remote_qp)
            .into_mad(1 << 32 | u64::from(self.ids.local.get()))
    }

    /// The REJ for a connection in this state, if it can still be rejected.
    pub(super) fn rej(&self, reason: u16) -> Option<Rej> {
        let about = match self.state {
            State::ReqReceived => about::REQ,
            State::RepReceived => about::REP,
            State::ReqSent | State::RepSent => about::OTHER,
            _ => return None,
        };
        Some(Rej::new(self.ids, about, reason))
    }

    pub(super) fn sidr_rep(&self, status: u8) -> SidrRep {
        SidrRep::new(self.ids.remote.get(), self.service_id, status)
    }

    /// The message that ends the connection for the peer, as Linux's `cm_destroy_id` chooses it.
    pub(super) fn farewell(&self, guid: u64) -> Option<Mad> {
        let transaction = self.transaction;
        match self.state {
            State::ReqSent => Some(Rej::withdrawal(self.ids, guid).into_mad(transaction)),
            State::ReqReceived | State::RepSent | State::RepReceived => {
                Some(self.rej(reason::CONSUMER)?.into_mad(transaction))
            }
            State::Established => Some(self.dreq()),
            State::DreqReceived => Some(Drep::new(self.ids).into_mad(transaction)),
            State::SidrReqReceived => Some(self.sidr_rep(status::REJECTED).into_mad(transaction)),
            State::DreqSent | State::TimeWait => self.sent,
            State::SidrReqSent | State::Closed => None,
        }
    }
}
