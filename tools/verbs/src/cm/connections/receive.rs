//! Handles the messages that a peer sends.

use ehca_driver::Transport;

use super::connection::{Connection, State, Terms};
use super::table::Connections;
use crate::cm::event::{Datagram, Detail, Event, EventKind, Parameters};
use crate::cm::host::{Host, Route};
use crate::cm::timers::from_exponent;
use crate::cm::wire::communication::*;
use crate::cm::wire::{Mad, PathRecord};

/// How much longer an MRA asks the peer to wait: about 9 s.
const SERVICE_TIMEOUT: u8 = 21;

/// A new REQ or SIDR_REQ, for which a listener must be found.
pub(in crate::cm) struct Request {
    pub(in crate::cm) from: Route,
    pub(in crate::cm) service_id: u64,
    /// `None` for a transport that we do not support.
    pub(in crate::cm) transport: Option<Transport>,
    /// The path back to the sender. A SIDR_REQ has none.
    pub(in crate::cm) path: Option<PathRecord>,
    pub(in crate::cm) parameters: Parameters,
    remote_id: u32,
    transaction: u64,
    psn: u32,
    retry_policy: Option<RetryPolicy>,
}

impl Request {
    /// Refuses it without keeping any state. `reason` is that of a REJ.
    pub(in crate::cm) fn refuse(&self, host: &mut impl Host, reason: u16) {
        let answer = match self.path {
            Some(_) => {
                Rej::new(Ids::new(0, self.remote_id), about::REQ, reason).into_mad(self.transaction)
            }
            None => SidrRep::new(self.remote_id, self.service_id, status::UNSUPPORTED)
                .into_mad(self.transaction),
        };
        host.send(self.from, &answer);
    }
}

impl Connections {
    /// Makes a connection of a request, for `owner` to accept or reject.
    pub(in crate::cm) fn admit(
        &mut self,
        host: &mut impl Host,
        owner: u32,
        request: &Request,
    ) -> u32 {
        let id = self.unused_id(host);
        let (ids, peer) = (Ids::new(id, request.remote_id), &request.parameters);
        let mut connection = Connection::new(
            owner,
            State::Closed,
            ids,
            request.from,
            request.path.as_ref(),
        );
        (connection.transaction, connection.service_id) = (request.transaction, request.service_id);
        connection.retry_policy = request.retry_policy.unwrap_or(connection.retry_policy);
        connection.terms = Terms {
            local_qp: 0,
            remote_qp: peer.qp,
            send_psn: request.psn,
            receive_psn: host.random() & 0xff_ffff,
            responder_resources: peer.responder_resources,
            initiator_depth: peer.initiator_depth,
            retry_count: peer.retry_count,
            rnr_retry_count: peer.rnr_retry_count,
        };
        self.all.insert(id, connection);
        self.by_peer
            .insert((request.from.peer(), request.remote_id), id);
        let state = request
            .path
            .map_or(State::SidrReqReceived, |_| State::ReqReceived);
        self.enter(host, id, state, None);
        id
    }

    /// Handles any datagram, and returns it if it is a new request. A message that fits no connection's
    /// state is dropped.
    pub(in crate::cm) fn receive(
        &mut self,
        host: &mut impl Host,
        from: Route,
        mad: &Mad,
    ) -> Option<Request> {
        let transaction = mad.transaction.get();
        let request = match Message::parse(mad)? {
            Message::Req(req) => Request {
                from,
                service_id: req.service_id.get(),
                transport: req.transport(),
                path: Some(req.reverse_path()),
                parameters: req.parameters(),
                remote_id: req.local_id.get(),
                transaction,
                psn: req.psn(),
                retry_policy: Some(req.retry_policy()),
            },
            Message::SidrReq(req) => Request {
                from,
                service_id: req.service_id.get(),
                transport: Some(Transport::Ud),
                path: None,
                parameters: Parameters {
                    private_data: req.private_data.into(),
                    ..Parameters::default()
                },
                remote_id: req.request_id.get(),
                transaction,
                psn: 0,
                retry_policy: None,
            },
            answer => {
                self.receive_answer(host, from, transaction, answer);
                return None;
            }
        };
        let known = self.by_peer.get(&(from.peer(), request.remote_id));
        let Some(connection) = known.and_then(|id| self.all.get(id)) else {
            return Some(request);
        };
        match (connection.state, &connection.sent) {
            (State::ReqReceived, _) => send_mra(host, connection, about::REQ),
            (State::RepSent | State::TimeWait | State::Closed, Some(answer)) => {
                host.send(from, answer)
            }
            (State::TimeWait | State::Closed, None) => {
                request.refuse(host, reason::STALE_CONNECTION)
            }
            _ => {}
        }
        None
    }

    fn receive_answer(
        &mut self,
        host: &mut impl Host,
        from: Route,
        transaction: u64,
        message: Message,
    ) {
        match message {
            Message::Req(_) | Message::SidrReq(_) => {}
            Message::Mra(mra) => self.on_mra(host, from, &mra),
            Message::Rej(rej) => self.on_rej(host, from, &rej),
            Message::Rep(rep) => self.on_rep(host, from, &rep),
            Message::SidrRep(rep) => self.on_sidr_rep(host, from, &rep),
            Message::Dreq(dreq) => self.on_dreq(host, from, transaction, &dreq),
            Message::Rtu(rtu) => {
                if let Some(id) = self.find_in(State::RepSent, from, rtu.ids) {
                    self.enter(host, id, State::Established, None);
                    self.queue_event(id, Event::new(EventKind::Established));
                }
            }
            Message::Drep(drep) => {
                if let Some(id) = self.find_in(State::DreqSent, from, drep.ids) {
                    self.enter(host, id, State::TimeWait, None);
                    self.queue_event(id, Event::new(EventKind::Disconnected));
                }
            }
        }
    }

    fn find_in(&mut self, state: State, from: Route, theirs: Ids) -> Option<u32> {
        let (id, connection) = self.find(from, theirs)?;
        (connection.state == state).then_some(id)
    }

    /// The connection that a peer's message is about. Until the first answer, we lack the peer's ID.
    fn find(&mut self, from: Route, theirs: Ids) -> Option<(u32, &mut Connection)> {
        let id = match theirs.remote.get() {
            0 => *self.by_peer.get(&(from.peer(), theirs.local.get()))?,
            id => id,
        };
        let connection = self.all.get_mut(&id)?;
        let is_peer = [0, theirs.local.get()].contains(&connection.ids.remote.get());
        (is_peer && connection.route.peer() == from.peer()).then_some((id, connection))
    }

    fn on_mra(&mut self, host: &mut impl Host, from: Route, mra: &Mra) {
        let Some((id, connection)) = self.find(from, mra.ids) else {
            return;
        };
        if let (State::ReqSent, about::REQ) | (State::RepSent, about::REP) =
            (connection.state, mra.about & 0xc0)
        {
            // The peer is alive, and its program may take as long as it likes.
            connection.retries_left = connection.retry_policy.retries;
            let wait = from_exponent(mra.service_timeout >> 3) + connection.round_trip;
            self.timers.set(id, host.now() + wait);
        }
    }

    fn on_rej(&mut self, host: &mut impl Host, from: Route, rej: &Rej) {
        use State::{DreqSent, Established, RepReceived, RepSent, ReqReceived, ReqSent};
        let Some((id, connection)) = self.find(from, rej.ids) else {
            return;
        };
        if let ReqSent | ReqReceived | RepSent | RepReceived | Established | DreqSent =
            connection.state
        {
            self.enter(host, id, State::TimeWait, None);
            let peer = Parameters {
                private_data: rej.private_data.into(),
                ..Parameters::default()
            };
            let event = Event::with(EventKind::Rejected, Detail::Connection(peer));
            self.queue_event(
                id,
                Event {
                    status: rej.reason.get().into(),
                    ..event
                },
            );
        }
    }

    fn on_rep(&mut self, host: &mut impl Host, from: Route, rep: &Rep) {
        let Some((id, connection)) = self.find(from, rep.ids) else {
            return;
        };
        match (connection.state, &connection.sent) {
            (State::ReqSent, _) => {
                let peer = rep.parameters();
                connection.ids.remote = rep.ids.local;
                connection.terms = Terms {
                    remote_qp: peer.qp,
                    send_psn: rep.psn(),
                    responder_resources: peer.responder_resources,
                    initiator_depth: peer.initiator_depth,
                    rnr_retry_count: peer.rnr_retry_count,
                    ..connection.terms
                };
                self.enter(host, id, State::RepReceived, None);
                self.queue_event(
                    id,
                    Event::with(EventKind::ConnectResponse, Detail::Connection(peer)),
                );
            }
            (State::RepReceived, _) => send_mra(host, connection, about::REP),
            (State::Established | State::TimeWait | State::Closed, Some(answer)) => {
                host.send(from, answer)
            }
            _ => {}
        }
    }

    fn on_dreq(&mut self, host: &mut impl Host, from: Route, transaction: u64, dreq: &Dreq) {
        let drep = Drep::new(dreq.ids.reversed()).into_mad(transaction);
        let found = self
            .find(from, dreq.ids)
            .filter(|(_, it)| it.terms.local_qp == dreq.remote_qp());
        let Some((id, connection)) = found else {
            return host.send(from, &drep);
        };
        match connection.state {
            // The program agrees by calling `rdma_disconnect`, once it has stopped its queue pair.
            State::RepSent | State::Established => {
                connection.transaction = transaction;
                self.enter(host, id, State::DreqReceived, None);
            }
            State::DreqSent => self.enter(host, id, State::TimeWait, Some(drep)),
            State::TimeWait | State::Closed => return host.send(from, &drep),
            _ => return,
        }
        self.queue_event(id, Event::new(EventKind::Disconnected));
    }

    fn on_sidr_rep(&mut self, host: &mut impl Host, from: Route, rep: &SidrRep) {
        let ids = Ids::new(0, rep.request_id.get());
        let Some(id) = self.find_in(State::SidrReqSent, from, ids) else {
            return;
        };
        self.enter(host, id, State::Closed, None);
        let service = Datagram {
            qp: rep.qp(),
            qkey: rep.qkey.get(),
            private_data: rep.private_data.into(),
            ..Datagram::default()
        };
        let kind = match rep.status {
            status::SUCCESS => EventKind::Established,
            _ => EventKind::Unreachable,
        };
        let event = Event::with(kind, Detail::Datagram(service));
        self.queue_event(
            id,
            Event {
                status: rep.status.into(),
                ..event
            },
        );
    }
}

/// Asks the peer to wait longer. It has retransmitted while our program is still deciding.
fn send_mra(host: &mut impl Host, connection: &Connection, about: u8) {
    let mra = Mra::new(connection.ids, about, SERVICE_TIMEOUT);
    host.send(connection.route, &mra.into_mad(connection.transaction));
}
