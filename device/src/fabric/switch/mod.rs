//! The switches at work: from a destination LID to an adapter, a multicast group, an agent or the administrator.
//!
//! | File | Job |
//! |---|---|
//! | `tables`, `multicast`, `routing` | The way by LID, by MLID and by GID |
//! | `directed`, `general` | Datagrams for QP 0; and for QP 1, 2 and 3 |
//! | `agents`, `inventory` | A switch's own agents; the administrator's records |
//! | `cables` | Links and traps |

mod agents;
mod cables;
mod directed;
mod general;
mod inventory;
mod multicast;
mod routing;
mod tables;

use std::collections::BTreeMap;

use ehca_qp::{Burst, Header, Packet, Span, Volume};

use super::adapters::{Adapters, QpId};
use super::ethernet::Ethernet;
use super::manager::{ForwardingTable, MANAGER_LID, PortId};
use super::topology::{Place, Topology};
use crate::admin::Administrator;
use crate::agent::counters::Counter;
use crate::agent::port_info::MULTICAST_LIDS;
use crate::hca::{Delivery, Hca, Unreadable};
use crate::memory::{Memory, Source, Staging, Unreachable};
use crate::offer::FIRST_QP;
use crate::trace::{Subject, Traced};

/// A management datagram.
pub(super) type Mad = [u8; 256];

/// A datagram that no queue pair has sent.
pub(super) struct Origination {
    pub(super) origin: Option<Place>,
    pub(super) packet: Packet,
    pub(super) datagram: Mad,
}

/// Where the payloads of packets in transit are.
#[derive(Clone, Copy)]
pub(super) enum Data<'a> {
    /// In their sender's memory.
    Spans(&'a [Span]),
    /// In a copy.
    Bytes(&'a [u8]),
}

/// Packets on their way.
#[derive(Clone, Copy)]
pub(super) struct Transit<'a> {
    pub(super) header: &'a Header,
    pub(super) bursts: &'a [Burst],
    pub(super) data: Data<'a>,
    /// It has none if it is the subnet's own, or was injected.
    pub(super) sender: Option<QpId>,
    /// The port that they have left by, unless they were injected.
    pub(super) origin: Option<Place>,
    pub(super) volume: Volume,
    /// While tracing, the request that they belong to.
    pub(super) work_request: Option<u64>,
}

impl<'a> Transit<'a> {
    #[inline]
    pub(super) fn with(&self, bursts: &'a [Burst]) -> Self {
        let volume = Volume::of(self.header, bursts);
        Self {
            bursts,
            volume,
            ..*self
        }
    }

    /// The adapter whose memory holds the payloads.
    #[inline]
    fn lender(&self) -> Option<usize> {
        match self.data {
            Data::Spans(_) => self.sender.map(|id| id.adapter),
            Data::Bytes(_) => None,
        }
    }

    #[inline]
    fn delivery(
        &self,
        bursts: &'a [Burst],
        memory: Option<&'a Memory>,
        staging: &'a Staging,
    ) -> Delivery<'a> {
        Delivery {
            header: self.header,
            bursts,
            source: match self.data {
                Data::Spans(spans) => Source::Guest {
                    memory,
                    spans,
                    staging,
                },
                Data::Bytes(bytes) => Source::Bytes(bytes),
            },
            work_request: self.work_request,
        }
    }
}

/// An adapter that is stopped.
#[derive(Clone, Copy)]
pub(super) struct Stop {
    /// It will be paused when it starts.
    pub(super) is_paused: bool,
    /// It has been saved or restored, and has not run since.
    pub(super) is_saved: bool,
}

#[derive(Default)]
pub(super) struct Switch {
    pub(super) adapters: Adapters,
    pub(super) topology: Topology,
    /// The adapter that holds each identity, by the LIDs that the built-in manager gives it.
    pub(super) holders: ForwardingTable,
    /// The same by the LIDs that they have now.
    pub(super) forwarding: ForwardingTable,
    /// The subnet's offer has subnet management. Older recordings are replayed without.
    pub(super) has_agents: bool,
    pub(super) administrator: Administrator,
    /// By adapter index.
    pub(super) stops: BTreeMap<usize, Stop>,
    /// What the administrator and the agents send, until the link takes it.
    pub(super) replies: Vec<Origination>,
    /// Packets that have reached an adapter or left for the network, apart from those for a QP1.
    pub(super) data_packets: u64,
    pub(super) staging: Staging,
    pub(super) ethernet: Option<Box<Ethernet>>,
}

impl Switch {
    /// Whether this LID leads to an adapter that is stopped.
    #[inline]
    pub(super) fn is_stopped(&self, lid: u16) -> bool {
        !self.stops.is_empty() && self.leads_to_stop(lid)
    }

    /// Whether a queue pair is connected to an adapter that is stopped.
    #[inline]
    pub(super) fn has_stopped_peer(
        &self,
        adapter: usize,
        qp: impl Fn(&Hca) -> Option<u32>,
    ) -> bool {
        let peer = || {
            let hca = self.adapters.get(adapter)?;
            hca.peer_lid(qp(hca)?)
        };
        !self.stops.is_empty() && peer().is_some_and(|lid| self.leads_to_stop(lid))
    }

    #[cold]
    fn leads_to_stop(&self, lid: u16) -> bool {
        (self.forwarding.route(lid)).is_some_and(|port| self.stops.contains_key(&port.adapter))
    }

    /// Delivers packets, or loses them. There is at least one.
    #[inline]
    pub(super) fn deliver(&mut self, transit: &Transit) -> Result<(), Unreadable> {
        match self.forwarding.route(transit.header.dlid) {
            Some(port) if transit.header.destination_qp >= FIRST_QP && self.topology.is_plain() => {
                self.deliver_to(port, transit)
            }
            Some(_) | None => self.forward(transit),
        }
    }

    #[inline(never)]
    fn forward(&mut self, transit: &Transit) -> Result<(), Unreadable> {
        let header = transit.header;
        // Only an Ethernet port sends from LID 0 on such a subnet, so no guest reaches the network.
        if (header.dlid, header.slid) == (0, 0) && self.ethernet.is_some() {
            return self.deliver_by_gid(transit);
        } else if MULTICAST_LIDS.contains(&header.dlid) {
            return self.one_by_one(transit, Self::replicate);
        } else if self.has_agents && header.is_subnet_management() {
            return self.one_by_one(transit, Self::carry_smp);
        }
        let entrance = self.entrance(transit);
        let arrival = match self
            .forwarding
            .route(header.dlid)
            .filter(|_| !self.topology.is_external)
        {
            // The built-in manager's tables lead there.
            Some(to @ PortId { adapter, port }) => {
                let leaf = self.socket_of(to).map(|socket| usize::from(socket.unit));
                self.count_between_leaves(
                    entrance.unit,
                    std::array::from_fn(|it| Some(it) == leaf),
                    transit,
                );
                Ok(Place::Adapter {
                    adapter: adapter as u8,
                    port,
                })
            }
            None => self.follow_tables(entrance, transit),
        };
        match arrival {
            Ok(Place::Adapter { adapter, port }) => {
                let to = PortId {
                    adapter: adapter.into(),
                    port,
                };
                if header.destination_qp >= FIRST_QP {
                    return self.deliver_to(to, transit);
                }
                return self
                    .one_by_one(transit, |switch, packet| switch.take_at_adapter(to, packet));
            }
            Ok(Place::Switch(socket)) if self.has_agents || header.dlid == MANAGER_LID => {
                return self.one_by_one(transit, |switch, packet| {
                    switch.take_at_switch(socket, packet)
                });
            }
            Ok(Place::Switch(_)) => self.lose(transit, "no port has that LID"),
            Err(reason) => self.lose(transit, reason),
        }
        Ok(())
    }

    #[inline]
    fn deliver_to(&mut self, to: PortId, transit: &Transit) -> Result<(), Unreadable> {
        let (PortId { adapter, port }, qp, mut done) = (to, transit.header.destination_qp, 0);
        // The packets are counted first. Any that are not delivered are subtracted below.
        self.adapters
            .enter(adapter)
            .counts_mut(port)
            .receive(transit.volume);
        while done < transit.bursts.len() {
            let rest = &transit.bursts[done..];
            let hca = self.adapters.enter(adapter);
            if !hca.is_active(port) {
                self.discard(to, &transit.with(rest), "the receiver's port is not active");
                break;
            } else if !hca.is_running() {
                self.discard(to, &transit.with(rest), "the receiver is paused or halted");
                break;
            }
            let receipt = self
                .adapters
                .call_beside(adapter, transit.lender(), |hca, memory| {
                    hca.receive(&transit.delivery(rest, memory, &self.staging), port)
                });
            done += receipt.bursts;
            self.data_packets += if qp == 1 { 0 } else { receipt.packets.into() };
            if let Some(failure) = receipt.unreadable {
                let burst = done - 1;
                self.uncount(to, &transit.with(&transit.bursts[burst..]));
                return Err(Unreadable { burst, failure });
            }
        }
        Ok(())
    }

    #[cold]
    fn uncount(&mut self, PortId { adapter, port }: PortId, transit: &Transit) {
        self.adapters
            .enter(adapter)
            .counts_mut(port)
            .receive(transit.volume.negated());
    }

    /// Loses packets at the switch's port that leads to an adapter.
    #[cold]
    fn discard(&mut self, to: PortId, transit: &Transit, reason: &'static str) {
        self.uncount(to, transit);
        if let Some(socket) = self.socket_of(to) {
            self.count_error(socket, Counter::Discards, transit);
        }
        self.lose(transit, reason);
    }

    /// Counts a packet that a fault has dropped at the port that sent it.
    #[cold]
    pub(super) fn count_dropped(&mut self, transit: &Transit) {
        match transit.origin {
            Some(Place::Adapter { adapter, port })
                if self.adapters.get(adapter.into()).is_some() =>
            {
                let counts = self.adapters.enter(adapter.into()).counts_mut(port);
                counts.add(Counter::Discards, transit.volume.packets);
            }
            _ => self.count_error(self.entrance(transit), Counter::Discards, transit),
        }
    }

    /// Counts a packet with a bad CRC at its receiver, or else at its first switch.
    #[cold]
    pub(super) fn count_damaged(&mut self, transit: &Transit) {
        match self.forwarding.route(transit.header.dlid) {
            Some(PortId { adapter, port }) => {
                let counts = self.adapters.enter(adapter).counts_mut(port);
                counts.add(Counter::ReceiveErrors, transit.volume.packets);
            }
            None => self.count_error(self.entrance(transit), Counter::ReceiveErrors, transit),
        }
    }

    /// Has the link send a datagram of an agent or the administrator.
    fn originate(&mut self, origination: Origination) {
        if let Some(Place::Adapter { adapter, port }) = origination.origin {
            let ((header, burst), hca) = (
                origination.packet.parts(),
                self.adapters.enter(adapter.into()),
            );
            hca.counts_mut(port).send(Volume::of(&header, &[burst]));
        }
        self.replies.push(origination);
    }

    #[inline(never)]
    fn one_by_one(
        &mut self,
        transit: &Transit,
        take: impl Fn(&mut Self, &Transit) -> Result<(), Unreachable>,
    ) -> Result<(), Unreadable> {
        (transit.bursts.chunks(1).enumerate()).try_for_each(|(burst, alone)| {
            take(self, &transit.with(alone)).map_err(|failure| Unreadable { burst, failure })
        })
    }

    /// Traces packets that reach no adapter.
    #[cold]
    pub(super) fn lose(&mut self, transit: &Transit, reason: &'static str) {
        let subject = Subject {
            qp: transit.sender.map(|id| id.number),
            work_request: transit.work_request,
        };
        let receiver = self
            .forwarding
            .route(transit.header.dlid)
            .map(|port| port.adapter);
        let witness = transit.sender.map(|id| id.adapter).or(receiver);
        if let Some(index) = witness.filter(|&index| self.adapters.get(index).is_some()) {
            let (monitor, packets) = (
                &mut self.adapters.enter(index).monitor,
                (transit.header, transit.bursts),
            );
            monitor.trace_packets(subject, packets, |packet| Traced::Dropped {
                packet,
                reason,
            });
        }
    }

    /// A copy of the payload of the first burst.
    pub(super) fn read_payload(&mut self, transit: &Transit) -> Result<Vec<u8>, Unreachable> {
        Ok(self.borrow_payload(transit, &mut Vec::new())?.into())
    }

    /// The payload of the first burst, which is read into `room` if it is in its sender's memory.
    fn borrow_payload<'a>(
        &mut self,
        transit: &Transit<'a>,
        room: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Unreachable> {
        let payload = transit.bursts[0].payload;
        let length = payload.length as usize;
        match transit.data {
            Data::Bytes(bytes) => Ok(&bytes[payload.start as usize..][..length]),
            Data::Spans(spans) => {
                let lender = transit.lender().expect("spans have a sender");
                (self.adapters.enter(lender).memory).gather_in(spans, payload, room)
            }
        }
    }
}
