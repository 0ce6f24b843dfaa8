//! The table of identifiers, and the inputs that are not a program's commands.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use ehca_driver::Transport;

use super::identifier::{Id, State};
use super::multicast::Membership;
use crate::cm::address::space;
use crate::cm::connections::Connections;
use crate::cm::event::{Detail, Event, EventKind};
use crate::cm::host::{Host, Refusal, Result, Route};
use crate::cm::neighbours::Neighbours;
use crate::cm::queries::{Purpose, Queries};
use crate::cm::timers::Timers;
use crate::cm::wire::Mad;

/// The most ids of a process, and the most memberships. librdmacm indexes a table by their numbers.
const MAX_IDS: u32 = 1 << 14;

/// After any call, take the events and ask for the next deadline.
pub(crate) struct Manager {
    pub(super) ids: Numbered<Id>,
    pub(super) memberships: Numbered<Membership>,
    /// By service ID.
    pub(super) listeners: BTreeSet<(u64, u32)>,
    /// When each id with an early request next looks for its listener.
    pub(super) listener_polls: Timers<u32>,
    pub(super) connections: Connections,
    pub(super) queries: Queries,
    pub(super) neighbours: Neighbours,
    pub(super) events: VecDeque<(u32, Event)>,
}

/// A table that allocates numbers cyclically, so that a stale number rarely names a live entry.
pub(super) struct Numbered<T> {
    pub(super) all: BTreeMap<u32, T>,
    last: u32,
}

impl<T> Numbered<T> {
    fn new() -> Self {
        Self {
            all: BTreeMap::new(),
            last: 0,
        }
    }

    pub(super) fn add(&mut self, value: T) -> Result<u32> {
        if self.all.len() == MAX_IDS as usize {
            return Err(Refusal(
                libc::ENOMEM,
                "a process may have 16,384 ids, and as many memberships",
            ));
        }
        let mut candidates = (self.last + 1..=2 * MAX_IDS).chain(1..);
        self.last = (candidates.find(|it| !self.all.contains_key(it))).expect("there is room");
        self.all.insert(self.last, value);
        Ok(self.last)
    }

    pub(super) fn get(&mut self, number: u32) -> Result<&mut T> {
        self.all.get_mut(&number).ok_or(UNKNOWN)
    }
}

const UNKNOWN: Refusal = Refusal(libc::ENOENT, "there is no such id");

impl Manager {
    /// `ipoib_address` is the one by which guests reach this machine's listeners.
    pub(crate) fn new(ipoib_address: Option<IpAddr>) -> Self {
        Self {
            ids: Numbered::new(),
            memberships: Numbered::new(),
            listeners: BTreeSet::new(),
            listener_polls: Timers::default(),
            connections: Connections::default(),
            queries: Queries::default(),
            neighbours: Neighbours::new(ipoib_address),
            events: VecDeque::new(),
        }
    }

    /// Only the InfiniBand port space lets the program choose the transport.
    pub(crate) fn create(&mut self, space: u16, chosen: Option<Transport>) -> Result<u32> {
        let transport = match space {
            space::TCP => Some(Transport::Rc),
            space::UDP | space::IPOIB => Some(Transport::Ud),
            space::IB => chosen,
            _ => None,
        };
        let transport = transport.ok_or(Refusal(
            libc::EINVAL,
            "no such port space or queue pair type",
        ))?;
        self.ids.add(Id {
            space,
            transport,
            ..Id::default()
        })
    }

    /// Ends the id's connection, leaves its groups and frees its port.
    pub(crate) fn destroy(&mut self, host: &mut impl Host, number: u32) {
        let Some(id) = self.ids.all.remove(&number) else {
            return;
        };
        self.queries.cancel(Purpose::Route(number));
        self.neighbours.cancel(number);
        self.listener_polls.cancel(number);
        self.leave_all(host, number);
        if let Some(connection) = id.connection {
            self.connections.abandon(host, connection);
        }
        if id.binding.is_some() {
            host.release(number);
        }
        if self.listeners.remove(&(id.source_service_id(), number)) && self.listeners.is_empty() {
            _ = self
                .neighbours
                .set_listening(host, &mut self.queries, false);
        }
    }

    pub(crate) fn describe(&self, number: u32) -> Result<&Id> {
        self.ids.all.get(&number).ok_or(UNKNOWN)
    }

    /// A datagram has come to a QP1.
    pub(crate) fn receive(&mut self, host: &mut impl Host, from: Route, datagram: &Mad) {
        if datagram.is_sa_reply() {
            if let Some((purpose, reply)) = self.queries.receive(from, datagram) {
                self.on_sa_reply(host, purpose, reply);
            }
        } else if let Some(request) = self.connections.receive(host, from, datagram) {
            self.on_request(host, &request);
        }
    }

    /// A packet has come from the IPoIB interface at `lid`.
    pub(crate) fn receive_ipoib(&mut self, host: &mut impl Host, lid: u16, packet: &[u8]) {
        for (number, gid) in self.neighbours.receive(host, lid, packet) {
            self.on_address_resolved(number, Some(gid));
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        let deadlines = [
            self.listener_polls.next_deadline(),
            self.connections.next_deadline(),
            self.queries.next_deadline(),
            self.neighbours.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Runs the timers that are due.
    pub(crate) fn expire(&mut self, host: &mut impl Host) {
        self.poll_for_listeners(host);
        self.connections.expire(host);
        while let Some((purpose, failure)) = self.queries.expire(host) {
            self.on_sa_reply(host, purpose, failure);
        }
        while let Some(number) = self.neighbours.expire(host) {
            self.on_address_resolved(number, None);
        }
    }

    fn on_sa_reply(&mut self, host: &mut impl Host, purpose: Purpose, reply: Result<Mad>) {
        match purpose {
            Purpose::Route(number) => self.on_path_record(host, number, reply),
            Purpose::Join(membership) => self.on_join_reply(membership, reply),
            Purpose::Leave(_) => {}
            Purpose::IpoibBroadcast => {
                self.neighbours
                    .joined_broadcast(host, &mut self.queries, reply)
            }
            Purpose::IpoibSolicitations => self.neighbours.joined_solicitations(host, reply),
        }
    }

    /// The next event, with the number of the id that it is for.
    pub(crate) fn next_event(&mut self) -> Option<(u32, Event)> {
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        loop {
            let (number, mut event) = self.connections.events.pop_front()?;
            let Ok(id) = self.ids.get(number) else {
                continue;
            };
            match (event.kind, &mut event.detail, id.port, id.path) {
                (EventKind::TimeWaitExit, ..) if id.state != State::Disconnected => continue,
                (EventKind::Disconnected, ..) => id.state = State::Disconnected,
                (EventKind::Established, Detail::Datagram(service), Some(port), Some(path)) => {
                    (service.port, service.path) = (port.number, path.path());
                }
                _ => {}
            }
            return Some((number, event));
        }
    }
}
