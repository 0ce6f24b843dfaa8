//! The table of connections: their owners' commands, retransmissions and timeouts.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ehca_driver::Transport;
use zerocopy::FromZeros;

use super::connection::{Connection, RETRY_POLICY, State, Terms};
use crate::cm::event::{Event, EventKind, Parameters};
use crate::cm::host::{Host, Peer, Refusal, Result, Route, require};
use crate::cm::timers::Timers;
use crate::cm::wire::communication::*;
use crate::cm::wire::{Mad, PathRecord};

const TOO_LONG: Refusal = Refusal(libc::EINVAL, "the private data is too long");
const WRONG_STATE: Refusal = Refusal(libc::EINVAL, "the connection is not in a state for that");
/// Longer than a retry interval, so that a peer that has lost our last message gets it again: from us,
/// or from the server if this process ends.
const TIME_WAIT: Duration = Duration::from_secs(2);
/// How long a connection is remembered after that, which covers all of a peer's retries.
const LINGER: Duration = Duration::from_secs(70);
/// The most connections that are remembered once their owners have gone.
const MAX_ORPHANS: usize = 8192;

#[derive(Default)]
pub(in crate::cm) struct Connections {
    /// By our communication ID.
    pub(super) all: BTreeMap<u32, Connection>,
    /// The passive connections' IDs, by the peer's port and the peer's communication ID.
    pub(super) by_peer: BTreeMap<(Peer, u32), u32>,
    pub(super) timers: Timers<u32>,
    /// The connections with no owner, oldest first. Some may have been forgotten already.
    orphans: VecDeque<u32>,
    /// Undelivered events, each with the number of the id that it is for.
    pub(in crate::cm) events: VecDeque<(u32, Event)>,
}

impl Connections {
    /// Random, since a LID passes from one process to the next and a peer may know both.
    pub(super) fn unused_id(&self, host: &mut impl Host) -> u32 {
        let tag = host.communication_tag();
        let tagged = |id: u32| tag.map_or(id, |tag| u32::from(tag) << 24 | id & 0xff_ffff);
        let mut candidates = (host.random()..=u32::MAX).chain(1..).map(tagged);
        (candidates.find(|id| *id != 0 && !self.all.contains_key(id)))
            .expect("there are fewer than 2^24")
    }

    /// Refuses what [`Self::connect`] would refuse.
    pub(in crate::cm) fn check_request(transport: Transport, own: &Parameters) -> Result<()> {
        let path = PathRecord::new_zeroed();
        match transport {
            Transport::Ud => SidrReq::new(&path, &own.private_data).map(drop),
            _ => Req::new(&path, transport, own, 0, RETRY_POLICY).map(drop),
        }
        .ok_or(TOO_LONG)
    }

    /// Sends a REQ along `path`, or a SIDR_REQ for datagrams. Returns our communication ID.
    pub(in crate::cm) fn connect(
        &mut self,
        host: &mut impl Host,
        (owner, transport): (u32, Transport),
        (route, path): (Route, &PathRecord),
        own: &Parameters,
    ) -> Result<u32> {
        let id = self.unused_id(host);
        let mut connection =
            Connection::new(owner, State::Closed, Ids::new(id, 0), route, Some(path));
        let (state, request) = if transport == Transport::Ud {
            let mut request = SidrReq::new(path, &own.private_data).ok_or(TOO_LONG)?;
            request.request_id.set(id);
            (State::SidrReqSent, request.into_mad(connection.transaction))
        } else {
            let psn = host.random() & 0xff_ffff;
            let mut request = Req::new(path, transport, own, psn, RETRY_POLICY).ok_or(TOO_LONG)?;
            (request.local_id, request.guid) = (id.into(), host.guid().into());
            connection.terms = Terms {
                receive_psn: psn,
                ..Terms::requested(own)
            };
            (State::ReqSent, request.into_mad(connection.transaction))
        };
        self.all.insert(id, connection);
        self.enter(host, id, state, Some(request));
        Ok(id)
    }

    fn get(&mut self, id: u32) -> Result<&mut Connection> {
        self.all.get_mut(&id).ok_or(WRONG_STATE)
    }

    pub(in crate::cm) fn accept(
        &mut self,
        host: &mut impl Host,
        id: u32,
        own: &Parameters,
    ) -> Result<()> {
        let connection = self.get(id)?;
        let (state, answer) = match connection.state {
            State::SidrReqReceived => {
                let answer = connection
                    .sidr_rep(status::SUCCESS)
                    .carrying(own)
                    .ok_or(TOO_LONG)?;
                (State::TimeWait, answer.into_mad(connection.transaction))
            }
            State::ReqReceived => {
                let terms = &mut connection.terms;
                let answer = Rep::new(connection.ids, host.guid(), own, terms.receive_psn)
                    .ok_or(TOO_LONG)?;
                terms.local_qp = own.qp;
                terms.responder_resources = own.responder_resources;
                terms.initiator_depth = own.initiator_depth;
                (State::RepSent, answer.into_mad(connection.transaction))
            }
            _ => return Err(WRONG_STATE),
        };
        self.enter(host, id, state, Some(answer));
        Ok(())
    }

    /// Tells the passive side that our queue pair is ready.
    pub(in crate::cm) fn establish(&mut self, host: &mut impl Host, id: u32) -> Result<()> {
        let connection = self.get(id)?;
        require(connection.state == State::RepReceived, WRONG_STATE.1)?;
        let ready = Rtu::new(connection.ids).into_mad(connection.transaction);
        self.enter(host, id, State::Established, Some(ready));
        Ok(())
    }

    /// Data has arrived before the RTU, which establishes the connection too. See Linux's `ib_cm_notify`.
    pub(in crate::cm) fn notify(&mut self, host: &mut impl Host, id: u32) -> Result<()> {
        match self.get(id)?.state {
            State::RepSent => self.enter(host, id, State::Established, None),
            State::Established => return Err(Refusal(libc::EISCONN, "it is established already")),
            _ => return Err(WRONG_STATE),
        }
        self.queue_event(id, Event::new(EventKind::Established));
        Ok(())
    }

    pub(in crate::cm) fn reject(
        &mut self,
        host: &mut impl Host,
        id: u32,
        reason: u16,
        data: &[u8],
    ) -> Result<()> {
        let connection = self.get(id)?;
        let answer = if connection.state == State::SidrReqReceived {
            let own = Parameters {
                private_data: data.into(),
                ..Parameters::default()
            };
            let answer = connection.sidr_rep(status::REJECTED).carrying(&own);
            answer.ok_or(TOO_LONG)?.into_mad(connection.transaction)
        } else {
            let answer = connection.rej(reason).ok_or(WRONG_STATE)?.carrying(data);
            answer.ok_or(TOO_LONG)?.into_mad(connection.transaction)
        };
        self.enter(host, id, State::TimeWait, Some(answer));
        Ok(())
    }

    /// Sends a DREQ, or answers the peer's with a DREP. In any other state it does nothing, as in Linux.
    pub(in crate::cm) fn disconnect(&mut self, host: &mut impl Host, id: u32) {
        if self
            .all
            .get(&id)
            .is_some_and(|it| matches!(it.state, State::Established | State::DreqReceived))
        {
            self.end(host, id);
        }
    }

    fn end(&mut self, host: &mut impl Host, id: u32) {
        let connection = &self.all[&id];
        let next = match connection.state {
            State::DreqSent | State::TimeWait | State::Closed => return,
            State::Established => State::DreqSent,
            _ => State::TimeWait,
        };
        self.enter(host, id, next, connection.farewell(host.guid()));
    }

    /// The owner has gone. The connection is ended, and kept for as long as the peer may need it.
    pub(in crate::cm) fn abandon(&mut self, host: &mut impl Host, id: u32) {
        let Some(connection) = self.all.get_mut(&id) else {
            return;
        };
        connection.owner = None;
        match connection.state {
            State::Closed => self.enter(host, id, State::Closed, None),
            _ => self.end(host, id),
        }
        self.orphans.push_back(id);
        if self.orphans.len() > MAX_ORPHANS
            && let Some(oldest) = self.orphans.pop_front()
        {
            self.forget(host, oldest);
        }
    }

    fn forget(&mut self, host: &mut impl Host, id: u32) {
        if let Some((_, gone)) = self
            .all
            .extract_if(id..=id, |_, it| it.owner.is_none())
            .next()
        {
            self.timers.cancel(id);
            self.by_peer
                .remove(&(gone.route.peer(), gone.ids.remote.get()));
            if gone.stored_farewell.is_some() {
                host.set_farewell(id, None);
            }
        }
    }

    /// The terms so far, and whether they are complete enough to connect a queue pair.
    pub(in crate::cm) fn terms(&self, id: u32) -> Option<(Terms, bool)> {
        use State::{Established, RepReceived, RepSent, ReqReceived};
        let connection = self.all.get(&id)?;
        let agreed = matches!(
            connection.state,
            ReqReceived | RepSent | RepReceived | Established
        );
        Some((connection.terms, agreed))
    }

    /// Every change of state goes through here, which keeps the timer and the farewell in step.
    pub(super) fn enter(
        &mut self,
        host: &mut impl Host,
        id: u32,
        state: State,
        message: Option<Mad>,
    ) {
        let Some(connection) = self.all.get_mut(&id) else {
            return;
        };
        connection.state = state;
        connection.retries_left = connection.retry_policy.retries;
        if state != State::Closed {
            connection.sent = message;
        }
        let wait = match state {
            State::ReqSent | State::RepSent | State::DreqSent | State::SidrReqSent => {
                Some(connection.retry_interval())
            }
            State::TimeWait => Some(TIME_WAIT),
            State::Closed if connection.owner.is_none() => Some(LINGER),
            _ => None,
        };
        match wait {
            Some(wait) => self.timers.set(id, host.now() + wait),
            None => self.timers.cancel(id),
        }
        let farewell = connection.farewell(host.guid());
        if farewell != connection.stored_farewell {
            host.set_farewell(id, farewell.as_ref().map(|it| (connection.route, it)));
            connection.stored_farewell = farewell;
        }
        if let Some(message) = &message {
            host.send(connection.route, message);
        }
    }

    pub(super) fn queue_event(&mut self, id: u32, event: Event) {
        if let Some(owner) = self.all.get(&id).and_then(|connection| connection.owner) {
            self.events.push_back((owner, event));
        }
    }

    pub(in crate::cm) fn next_deadline(&self) -> Option<Duration> {
        self.timers.next_deadline()
    }

    pub(in crate::cm) fn expire(&mut self, host: &mut impl Host) {
        let now = host.now();
        while let Some(id) = self.timers.take_due(now) {
            let Some(connection) = self.all.get_mut(&id) else {
                continue;
            };
            match (connection.state, &connection.sent) {
                (State::Closed, _) => self.forget(host, id),
                (State::TimeWait, _) => {
                    self.enter(host, id, State::Closed, None);
                    self.queue_event(id, Event::new(EventKind::TimeWaitExit));
                }
                (_, Some(message)) if connection.retries_left > 0 => {
                    connection.retries_left -= 1;
                    host.send(connection.route, message);
                    self.timers.set(id, now + connection.retry_interval());
                }
                (State::DreqSent, _) => {
                    self.enter(host, id, State::TimeWait, None);
                    self.queue_event(id, Event::failure(EventKind::Disconnected, libc::ETIMEDOUT));
                }
                _ => {
                    self.end(host, id);
                    self.queue_event(id, Event::failure(EventKind::Unreachable, libc::ETIMEDOUT));
                }
            }
        }
    }
}
