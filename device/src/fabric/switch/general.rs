//! Datagrams for QP 1, 2 and 3, which may be for a performance agent or the administrator.

use ehca_qp::{Packet, Service};
use zerocopy::{FromBytes, transmute};

use super::{Mad, Origination, Switch, Transit};
use crate::admin;
use crate::agent::smp::{MANAGEMENT_QKEY, PERFORMANCE, Smp};
use crate::fabric::manager::PortId;
use crate::fabric::topology::{Place, Socket};
use crate::memory::Unreachable;

const PERFORMANCE_QP: u32 = 2;

fn is_management_datagram(packet: &Transit) -> bool {
    matches!(
        packet.header.service,
        Service::Ud {
            qkey: MANAGEMENT_QKEY,
            ..
        }
    ) && packet.bursts[0].payload.length as usize == size_of::<Mad>()
}

fn performance_request(datagram: &[u8]) -> Option<Smp> {
    (Smp::read_from_bytes(datagram).ok()).filter(|it| it.class == PERFORMANCE && it.is_request())
}

impl Switch {
    /// Takes one packet that has reached an adapter's port. The performance agent needs only a link.
    pub(super) fn take_at_adapter(
        &mut self,
        to: PortId,
        packet: &Transit,
    ) -> Result<(), Unreachable> {
        let (PortId { adapter, port }, qp) = (to, packet.header.destination_qp);
        let place = Place::Adapter {
            adapter: adapter as u8,
            port,
        };
        let hca = self.adapters.enter(adapter);
        let is_awake = hca.is_active(port) && hca.is_running();
        let has_agent =
            hca.has_link(port) && (qp == PERFORMANCE_QP || (qp == 1 && hca.intercepts_qp1(port)));
        if self.has_agents
            && has_agent
            && is_management_datagram(packet)
            && let Some(mut request) = self
                .read_payload(packet)
                .ok()
                .and_then(|it| performance_request(&it))
        {
            let hca = self.adapters.enter(adapter);
            hca.counts_mut(port).receive(packet.volume);
            hca.consult_agents(port, &mut request);
            self.reply(place, packet, Some(transmute!(request)));
        } else if !is_awake || !matches!(qp, 2 | 3) {
            return self
                .deliver_to(to, packet)
                .map_err(|unreadable| unreadable.failure);
        } else if let Some(request) = self.read_request(packet)? {
            self.adapters
                .enter(adapter)
                .counts_mut(port)
                .receive(packet.volume);
            self.reply(place, packet, admin::unsupported(&request));
        }
        Ok(())
    }

    pub(super) fn take_at_switch(
        &mut self,
        socket: Socket,
        packet: &Transit,
    ) -> Result<(), Unreachable> {
        if packet.header.destination_qp != 1 {
            self.lose(packet, "the subnet manager listens only on QP 1");
            return Ok(());
        }
        let Some(request) = self.read_request(packet)? else {
            return Ok(());
        };
        let replies = match performance_request(&request).filter(|_| self.has_agents) {
            Some(mut request) => {
                self.consult_switch(socket, &mut request);
                vec![transmute!(request)]
            }
            None if self.manager_info(socket.unit).is_some() => {
                self.administer(&request, packet.header.slid)
            }
            None => Vec::from_iter(admin::unsupported(&request)),
        };
        self.reply(Place::Switch(socket), packet, replies);
        Ok(())
    }

    fn administer(&mut self, request: &Mad, lid: u16) -> Vec<Mad> {
        let ports = self.active_ports();
        self.adapters.scheduler.spent += ports.len() / 8;
        if !self.has_agents {
            return Vec::from_iter(self.administrator.answer(request, lid, &ports));
        }
        let mut administrator = std::mem::take(&mut self.administrator);
        let replies = administrator.answer_in_full(request, lid, &ports, |kind| self.records(kind));
        self.administrator = administrator;
        replies
    }

    fn read_request(&mut self, packet: &Transit) -> Result<Option<Mad>, Unreachable> {
        if !is_management_datagram(packet) {
            self.lose(
                packet,
                "a management datagram has 256 bytes and Q_Key 0x80010000",
            );
            return Ok(None);
        }
        Ok(self.read_payload(packet)?.try_into().ok())
    }

    fn reply(&mut self, from: Place, request: &Transit, replies: impl IntoIterator<Item = Mad>) {
        let mut packet = Packet::new(request.header, &request.bursts[0]);
        (packet.slid, packet.dlid) = (packet.dlid, packet.slid);
        (packet.source_qp, packet.destination_qp) = (packet.destination_qp, packet.source_qp);
        // The manager is a full member of every partition.
        packet.pkey |= 0x8000;
        (packet.immediate, packet.solicited) = (None, false);
        if let Some(grh) = &mut packet.grh {
            std::mem::swap(&mut grh.source_gid, &mut grh.destination_gid);
        }
        for datagram in replies {
            self.originate(Origination {
                origin: Some(from),
                packet,
                datagram,
            });
        }
    }
}
