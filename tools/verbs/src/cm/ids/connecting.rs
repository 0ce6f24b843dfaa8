//! Making and ending an identifier's connection.

use ehca_driver::{Path, Transport};

use super::early::EarlyRequest;
use super::identifier::{Id, State};
use super::manager::Manager;
use crate::cm::address::{Address, IP_HEADER_SIZE, IbAddress, ip_header, parse_ip_header};
use crate::cm::connections::{Connections, Request, Terms};
use crate::cm::event::{Datagram, Detail, Event, EventKind, Parameters};
use crate::cm::host::{Host, Port, Refusal, Result};
use crate::cm::wire::communication::reason;

const UNROUTED: Refusal = Refusal(
    libc::EINVAL,
    "the route must be resolved first, and the id not yet connected",
);
const UNCONNECTED: Refusal = Refusal(libc::EINVAL, "the id has no connection");

/// The attributes for an id's queue pair, as `rdma_init_qp_attr` needs them.
#[derive(Debug)]
pub(crate) struct QpAttributes {
    pub(crate) transport: Transport,
    pub(crate) port: u8,
    pub(crate) pkey_index: u16,
    pub(crate) qkey: u32,
    /// `None` before a connection is asked for.
    pub(crate) terms: Option<Terms>,
    /// The path, its MTU and its ACK timeout, once the terms are agreed.
    pub(crate) path: Option<(Path, u8, u8)>,
}

impl Manager {
    pub(crate) fn connect(
        &mut self,
        host: &mut impl Host,
        number: u32,
        mut own: Parameters,
    ) -> Result<()> {
        let id = self.ids.get(number)?;
        if id.state != State::RouteResolved {
            return Err(UNROUTED);
        }
        if let (Some(Address::Ip(source)), Some(Address::Ip(destination))) =
            (id.source, id.destination)
        {
            own.private_data.splice(..0, ip_header(source, destination));
        }
        if id.lacks_listener(host) {
            Connections::check_request(id.transport, &own)?;
            self.await_listener(host, number, own)
        } else {
            self.send_request(host, number, &own)
        }
    }

    pub(super) fn send_request(
        &mut self,
        host: &mut impl Host,
        number: u32,
        own: &Parameters,
    ) -> Result<()> {
        let id = self.ids.get(number)?;
        id.follow_listener(host);
        let (port, mut path) = id.port.zip(id.path).ok_or(UNROUTED)?;
        path.service_id.set(id.destination_service_id());
        let route = port.route_along(&path);
        let connection =
            self.connections
                .connect(host, (number, id.transport), (route, &path), own)?;
        (id.state, id.connection) = (State::Connecting, Some(connection));
        Ok(())
    }

    /// Gives a peer's request to its listener. With a full backlog it is dropped, and the peer asks again.
    pub(super) fn on_request(&mut self, host: &mut impl Host, request: &Request) {
        let Ok(port) = host.port(request.from.port) else {
            return;
        };
        let (listener, mut child) = match self.find_listener(&port, request) {
            Ok(found) => found,
            Err(_) if self.is_for_another_program(host, &port, request) => return,
            Err(reason) => return request.refuse(host, reason),
        };
        let State::Listening { room: room @ 1.. } = child.state else {
            return;
        };
        let mut peer = request.parameters.clone();
        if let Some(Address::Ip(_)) = child.source {
            peer.private_data.drain(..IP_HEADER_SIZE);
        }
        (child.state, child.binding) = (State::Connecting, None);
        let Ok(number) = self.ids.add(child) else {
            return;
        };
        let connection = self.connections.admit(host, number, request);
        (self.ids.all.entry(number)).and_modify(|id| id.connection = Some(connection));
        (self.ids.all.entry(listener))
            .and_modify(|id| id.state = State::Listening { room: room - 1 });
        let detail = match request.path {
            Some(_) => Detail::Connection(peer),
            None => Detail::Datagram(Datagram {
                private_data: peer.private_data,
                ..Datagram::default()
            }),
        };
        let event = Event {
            subject: Some(number),
            ..Event::with(EventKind::ConnectRequest, detail)
        };
        self.events.push_back((listener, event));
    }

    /// The listener, and a copy of it with the request's addresses. The error is the reason for a REJ.
    fn find_listener(&self, port: &Port, request: &Request) -> std::result::Result<(u32, Id), u16> {
        let (service_id, path) = (request.service_id, request.path);
        if path.is_some_and(|path| path.source_gid != port.gid) {
            return Err(reason::INVALID_GID);
        }
        if let (Some(path), Some(mtu)) = (path, port.ethernet_mtu) {
            // The path must lead back to the sender, or it could aim our queue pair at a third machine.
            if request.from.gid != Some(path.destination_gid) {
                return Err(reason::INVALID_GID);
            } else if path.mtu() > mtu {
                return Err(reason::INVALID_MTU);
            }
        }
        let received_pkey = port.pkeys[usize::from(request.from.pkey_index) % port.pkeys.len()];
        let pkey = path.map_or(received_pkey, |path| path.pkey.get());
        let destination_gid = path
            .map(|path| path.destination_gid)
            .or(request.from.gid)
            .unwrap_or_default();
        let ib = |gid, service_id| {
            Address::Ib(IbAddress {
                gid,
                pkey,
                service_id,
                service_mask: u64::MAX,
            })
        };
        let ip = parse_ip_header(&request.parameters.private_data, service_id as u16);

        let candidates = self
            .listeners
            .range((service_id, 0)..=(service_id, u32::MAX));
        let mut matching = candidates.filter_map(|&(_, number)| {
            let listener = self.ids.all.get(&number)?;
            let [theirs, ours] = match listener.source? {
                Address::Ip(_) => ip?.map(Address::Ip),
                Address::Ib(_) => [ib(destination_gid, 0), ib(port.gid, service_id)],
            };
            let child = Id {
                source: Some(ours),
                destination: Some(theirs),
                port: Some(*port),
                pkey,
                destination_gid,
                path,
                ..listener.clone()
            };
            listener
                .binding?
                .serves(&ours.service(listener.space))
                .then_some((number, child))
        });
        match matching.next() {
            None => Err(reason::INVALID_SERVICE_ID),
            Some((_, child)) if Some(child.transport) != request.transport => {
                Err(reason::INVALID_TRANSPORT)
            }
            Some(found) => Ok(found),
        }
    }

    fn connection_of(&mut self, number: u32) -> Result<u32> {
        self.ids.get(number)?.connection.ok_or(UNCONNECTED)
    }

    /// With `own`, accepts a request by a REP or SIDR_REP. Without it, confirms the peer's REP by an RTU.
    pub(crate) fn accept(
        &mut self,
        host: &mut impl Host,
        number: u32,
        own: Option<Parameters>,
    ) -> Result<()> {
        let connection = self.connection_of(number)?;
        let Some(mut own) = own else {
            return self.connections.establish(host, connection);
        };
        if own.qkey == 0 {
            own.qkey = self.ids.get(number)?.qkey();
        }
        // As in Linux, a peer is not left waiting for an answer that could not be sent.
        (self.connections.accept(host, connection, &own)).inspect_err(|_| {
            _ = self
                .connections
                .reject(host, connection, reason::CONSUMER, &[])
        })
    }

    /// `reason` is that of a REJ, and 0 stands for a consumer reject.
    pub(crate) fn reject(
        &mut self,
        host: &mut impl Host,
        number: u32,
        reason: u8,
        data: &[u8],
    ) -> Result<()> {
        const VENDOR_OPTION: u16 = 35;
        let reason = match reason.into() {
            0 => reason::CONSUMER,
            known @ (reason::CONSUMER | VENDOR_OPTION) => known,
            _ => return Err(Refusal(libc::EINVAL, "a program cannot give that reason")),
        };
        let connection = self.connection_of(number)?;
        self.connections.reject(host, connection, reason, data)
    }

    /// The queue pair has had its first packet.
    pub(crate) fn notify_established(&mut self, host: &mut impl Host, number: u32) -> Result<()> {
        let connection = self.connection_of(number)?;
        self.connections.notify(host, connection)
    }

    pub(crate) fn disconnect(&mut self, host: &mut impl Host, number: u32) -> Result<()> {
        // As in Linux, a request that has had no answer is left as it is.
        if self.ids.get(number)?.early_request.is_some() {
            return Ok(());
        }
        let connection = self.connection_of(number)?;
        self.connections.disconnect(host, connection);
        Ok(())
    }

    pub(crate) fn qp_attributes(&self, number: u32) -> Result<QpAttributes> {
        let id = self.describe(number)?;
        let port = id.require_port()?;
        let terms = id.connection.and_then(|it| self.connections.terms(it));
        let path = id.path.filter(|_| terms.is_some_and(|(_, agreed)| agreed));
        let pkey_index = port.pkey_index(id.pkey);
        Ok(QpAttributes {
            transport: id.transport,
            port: port.number,
            pkey_index: pkey_index.ok_or(Refusal(
                libc::ENOENT,
                "the port is not in the path's partition",
            ))?,
            qkey: id.qkey(),
            terms: (terms.map(|(terms, _)| terms))
                .or(id.early_request.as_ref().map(EarlyRequest::terms)),
            path: path.map(|it| {
                (
                    it.path(),
                    it.mtu(),
                    id.ack_timeout.unwrap_or(it.ack_timeout()),
                )
            }),
        })
    }
}
