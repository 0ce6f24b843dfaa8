//! From a destination LID to an adapter, a multicast group or the subnet administrator.

mod routing;

use std::collections::BTreeMap;

use ehca_qp::{Burst, Header, Packet, Service, Span};

use super::adapters::{Adapters, QpId};
use super::ethernet::Ethernet;
use super::manager::{ForwardingTable, MANAGER_LID, PortId};
use crate::admin::{self, Administrator};
use crate::hca::{Delivery, Hca, MULTICAST_LIDS, Unreadable};
use crate::memory::{Memory, Source, Staging, Unreachable};
use crate::trace::{Subject, Traced};

const MANAGEMENT_QKEY: u32 = 0x8001_0000;

/// A management datagram.
pub(super) type Mad = [u8; 256];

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
    /// While tracing, the request that they belong to.
    pub(super) work_request: Option<u64>,
}

impl<'a> Transit<'a> {
    #[inline]
    pub(super) fn with(&self, bursts: &'a [Burst]) -> Self {
        Self { bursts, ..*self }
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
    pub(super) forwarding: ForwardingTable,
    pub(super) administrator: Administrator,
    /// By adapter index.
    pub(super) stops: BTreeMap<usize, Stop>,
    /// The answers of the administrator and of the adapters' agents, until the link takes them.
    pub(super) replies: Vec<(Packet, Mad)>,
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
        let dlid = transit.header.dlid;
        match self.forwarding.route(dlid) {
            Some(port) => return self.deliver_to(port, transit),
            None if dlid == MANAGER_LID => {
                return self.one_by_one(transit, Self::answer_as_manager);
            }
            None if MULTICAST_LIDS.contains(&dlid) => {
                return self.one_by_one(transit, Self::replicate);
            }
            // Only an Ethernet port sends from LID 0, so no guest reaches the network.
            None if (dlid, transit.header.slid) == (0, 0) && self.ethernet.is_some() => {
                return self.deliver_by_gid(transit);
            }
            None => self.lose(transit, "no port has that LID"),
        }
        Ok(())
    }

    #[inline]
    fn deliver_to(
        &mut self,
        PortId { adapter, port }: PortId,
        transit: &Transit,
    ) -> Result<(), Unreadable> {
        let (mut done, qp) = (0, transit.header.destination_qp);
        while done < transit.bursts.len() {
            let rest = &transit.bursts[done..];
            let hca = self.adapters.enter(adapter);
            if !hca.is_active(port) {
                self.lose(&transit.with(rest), "the receiver's port is not active");
                break;
            } else if !hca.is_running() {
                self.lose(&transit.with(rest), "the receiver is paused or halted");
                break;
            } else if matches!(qp, 2 | 3) {
                return self.one_by_one(transit, Self::answer_as_agent);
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
                return Err(Unreadable { burst, failure });
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn one_by_one(
        &mut self,
        transit: &Transit,
        take: fn(&mut Self, &Transit) -> Result<(), Unreachable>,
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
                room.resize(room.len().max(length), 0);
                let (memory, room) = (&self.adapters.enter(lender).memory, &mut room[..length]);
                memory.gather_into(spans, payload, room)?;
                Ok(room)
            }
        }
    }

    fn replicate(&mut self, packet: &Transit) -> Result<(), Unreachable> {
        let (mut copies, mut unreadable) = (0, None);
        for index in self.adapters.indices() {
            if matches!(packet.header.service, Service::Ud { .. })
                && self.adapters.get(index).is_some_and(Hca::is_running)
            {
                let (count, failure) =
                    self.adapters
                        .call_beside(index, packet.lender(), |hca, memory| {
                            hca.receive_multicast(&packet.delivery(
                                packet.bursts,
                                memory,
                                &self.staging,
                            ))
                        });
                (copies, unreadable) = (copies + count, unreadable.or(failure));
            }
        }
        self.adapters.scheduler.spent += copies;
        self.data_packets += copies as u64;
        if copies == 0 {
            self.lose(packet, "no queue pair is attached to that group");
        }
        unreadable.map_or(Ok(()), Err)
    }

    fn answer_as_manager(&mut self, packet: &Transit) -> Result<(), Unreachable> {
        if packet.header.destination_qp != 1 {
            self.lose(packet, "the subnet manager listens only on QP 1");
        } else if let Some(request) = self.read_request(packet)? {
            let ports: Vec<_> = self.adapters.iter().flat_map(Hca::active_ports).collect();
            self.adapters.scheduler.spent += ports.len() / 8;
            let reply = self
                .administrator
                .answer(&request, packet.header.slid, &ports);
            self.reply(packet, reply);
        }
        Ok(())
    }

    /// The agents in an adapter's firmware, on its queue pairs 2 and 3, support nothing.
    fn answer_as_agent(&mut self, packet: &Transit) -> Result<(), Unreachable> {
        if let Some(request) = self.read_request(packet)? {
            self.reply(packet, admin::unsupported(&request));
        }
        Ok(())
    }

    fn read_request(&mut self, packet: &Transit) -> Result<Option<Mad>, Unreachable> {
        if !matches!(
            packet.header.service,
            Service::Ud {
                qkey: MANAGEMENT_QKEY,
                ..
            }
        ) || packet.bursts[0].payload.length as usize != size_of::<Mad>()
        {
            self.lose(
                packet,
                "a management datagram has 256 bytes and Q_Key 0x80010000",
            );
            return Ok(None);
        }
        Ok(self.read_payload(packet)?.try_into().ok())
    }

    fn reply(&mut self, request: &Transit, reply: Option<Mad>) {
        let mut packet = Packet::new(request.header, &request.bursts[0]);
        (packet.slid, packet.dlid) = (packet.dlid, packet.slid);
        (packet.source_qp, packet.destination_qp) = (packet.destination_qp, packet.source_qp);
        // The manager is a full member of every partition.
        packet.pkey |= 0x8000;
        (packet.immediate, packet.solicited) = (None, false);
        if let Some(grh) = &mut packet.grh {
            std::mem::swap(&mut grh.source_gid, &mut grh.destination_gid);
        }
        self.replies.extend(reply.map(|reply| (packet, reply)));
    }
}
