//! Copying a multicast packet to the ports of its group.

use ehca_qp::Service;

use super::tables::Reach;
use super::{Switch, Transit};
use crate::agent::counters::Counter;
use crate::fabric::manager::PortId;
use crate::fabric::topology::{SPINE, Socket, UPLINK};
use crate::hca::Hca;
use crate::memory::Unreachable;

impl Switch {
    pub(super) fn replicate(&mut self, packet: &Transit) -> Result<(), Unreachable> {
        let (entrance, mlid) = (self.entrance(packet), packet.header.dlid);
        let reach = self
            .topology
            .is_external
            .then(|| self.reach(entrance.unit, mlid));
        let (mut copies, mut unreadable, mut served) = (0, None, Reach::default());
        for adapter in self.adapters.indices() {
            if !matches!(packet.header.service, Service::Ud { .. })
                || !self.adapters.get(adapter).is_some_and(Hca::is_running)
            {
                continue;
            }
            let sockets = [1, 2].map(|port| self.socket_of(PortId { adapter, port }));
            // A port loops its own packets back, whatever the tables say.
            let is_reached = |socket: Socket, reach: Reach| {
                socket == entrance || (reach[usize::from(socket.unit)] && self.floods(socket, mlid))
            };
            let ports = sockets.map(|socket| {
                reach.is_none_or(|reach| socket.is_some_and(|socket| is_reached(socket, reach)))
            });
            let receipt = self
                .adapters
                .call_beside(adapter, packet.lender(), |hca, memory| {
                    hca.receive_multicast(
                        &packet.delivery(packet.bursts, memory, &self.staging),
                        ports,
                    )
                });
            (copies, unreadable) = (copies + receipt.copies, unreadable.or(receipt.unreadable));
            for (port, (socket, has_taken)) in (1..).zip(sockets.into_iter().zip(receipt.ports)) {
                if let Some(socket) = socket.filter(|&socket| has_taken && socket != entrance) {
                    served[usize::from(socket.unit)] = true;
                    let counts = self.adapters.enter(adapter).counts_mut(port);
                    counts.receive(packet.volume);
                    counts.add(Counter::ReceivedMulticast, packet.volume.packets);
                }
            }
        }
        self.count_between_leaves(entrance.unit, served, packet);
        self.adapters.scheduler.spent += copies;
        self.data_packets += copies as u64;
        if copies == 0 {
            self.lose(packet, "no queue pair is attached to that group");
        }
        unreadable.map_or(Ok(()), Err)
    }

    /// Counts packets that go from one switch to each of some leaves.
    pub(super) fn count_between_leaves(&mut self, from: u8, mut to: Reach, transit: &Transit) {
        (to.get_mut(usize::from(from)).into_iter()).for_each(|own| *own = false);
        if from != SPINE && to.contains(&true) {
            self.count_on_trunk(
                Socket {
                    unit: from,
                    port: UPLINK,
                },
                transit,
            );
        }
        for (port, _) in (1..).zip(to).filter(|&(_, is_goal)| is_goal) {
            self.count_on_trunk(Socket { unit: SPINE, port }, transit);
        }
    }
}
