//! Links that come up and go down, and the traps that tell a manager of them.

use ehca_mmio::query::PortState;
use ehca_qp::{Packet, Transport};
use zerocopy::transmute;

use super::{Origination, Switch};
use crate::agent::attributes::{SwitchInfo, capability_notice, link_notice};
use crate::agent::counters::Counter;
use crate::agent::port_info::{LinkCommand, PortInfo};
use crate::agent::smp::{Data, Smp};
use crate::fabric::manager::{self, ForwardingTable, PortId};
use crate::fabric::topology::{Cable, Place, SPINE, Socket};
use crate::hca::{Hca, News};
use crate::offer::MAX_ADAPTERS;

impl Switch {
    /// The adapter that holds a slot's identity.
    pub(super) fn occupant(&self, slot: usize) -> Option<&Hca> {
        self.adapters
            .get(self.holders.route(manager::lid(slot, 1))?.adapter)
    }

    /// The switch's port that an adapter's is wired to, whether the link is up or not.
    pub(super) fn socket_of(&self, PortId { adapter, port }: PortId) -> Option<Socket> {
        let slot = manager::slot(&self.adapters.get(adapter)?.identity());
        (self.occupant(slot)?.monitor.index == adapter).then(|| Socket::of_slot(slot, port))
    }

    /// The other end of a link that is up.
    pub(super) fn far_end_of(&self, place: Place) -> Option<Place> {
        let socket = match place {
            Place::Adapter { adapter, port } => {
                let adapter = adapter.into();
                let has_link = self.adapters.get(adapter)?.has_link(port);
                return has_link
                    .then(|| self.socket_of(PortId { adapter, port }))?
                    .map(Place::Switch);
            }
            Place::Switch(socket) => socket,
        };
        match socket.cable()? {
            Cable::Slot { slot, port } => {
                let adapter = self
                    .occupant(slot)
                    .filter(|hca| hca.has_link(port))?
                    .monitor
                    .index as u8;
                Some(Place::Adapter { adapter, port })
            }
            Cable::Trunk(far) => {
                let is_ready = |end: Socket| {
                    self.topology.has(end.unit) && !self.topology.settings(end).is_disabled()
                };
                (is_ready(socket) && is_ready(far)).then_some(Place::Switch(far))
            }
        }
    }

    /// Lets an adapter hold the identity that it has, in place of any other.
    pub(in crate::fabric) fn plug(&mut self, index: usize) {
        let identity = self.adapters.enter(index).identity();
        let slot = manager::slot(&identity);
        self.holders.add(index, identity.lids);
        while self.topology.last_leaf < Socket::of_slot(slot, 1).unit {
            self.topology.last_leaf += 1;
            self.announce(if self.topology.last_leaf == 1 {
                0
            } else {
                SPINE
            });
        }
        for port in 1..=2 {
            let socket = Socket::of_slot(slot, port);
            if self.topology.settings(socket).is_disabled() {
                self.adapters.call(index, |hca| hca.set_link(port, false));
            }
        }
        let news = self.adapters.enter(index).take_news();
        self.follow_slot(slot, news.unwrap_or_default());
    }

    /// Takes an adapter's identity from it. `heir` is a copy that goes on with its links and counters.
    pub(in crate::fabric) fn unplug(&mut self, index: usize, heir: Option<usize>) {
        let slot = manager::slot(&self.adapters.enter(index).identity());
        self.holders.remove(index);
        if let Some(heir) = heir {
            return self.plug(heir);
        }
        for port in 1..=2 {
            let past = self.adapters.enter(index).counts(port).mirrored();
            let totals = &mut self.topology.port_mut(Socket::of_slot(slot, port)).totals;
            *totals = totals.plus(&past);
        }
        self.follow_slot(slot, News::default());
    }

    /// Acts on what has happened to an adapter's ports.
    #[cold]
    pub(in crate::fabric) fn follow_news(&mut self, adapter: usize, news: News) {
        if self.socket_of(PortId { adapter, port: 1 }).is_none() {
            return;
        }
        let slot = manager::slot(&self.adapters.enter(adapter).identity());
        self.follow_slot(slot, news);
        for port in (1..=2).filter(|&port| news.has_other_capabilities[usize::from(port - 1)]) {
            let info = self.adapters.enter(adapter).port_info(port);
            let notice = capability_notice(info.lid.get(), info.capabilities.get());
            self.trap(
                Place::Adapter {
                    adapter: adapter as u8,
                    port,
                },
                &info,
                notice,
            );
        }
    }

    pub(super) fn collect_news(&mut self, adapter: usize) {
        if let Some(news) = self.adapters.enter(adapter).take_news() {
            self.follow_news(adapter, news);
        }
    }

    fn follow_slot(&mut self, slot: usize, news: News) {
        for (port, has_been_down) in (1..).zip(news.has_been_down) {
            let socket = Socket::of_slot(slot, port);
            let occupant = self.occupant(slot).map(|hca| hca.has_link(port));
            let (is_up, own) = (occupant == Some(true), self.topology.port_mut(socket));
            let was_up = std::mem::replace(&mut own.is_up, is_up);
            if was_up != is_up || (is_up && has_been_down) {
                // An adapter that leaves has not failed, and host programs do so all the time.
                own.totals
                    .add(Counter::LinkDowned, (was_up && has_been_down).into());
                own.settings.set_state(PortState::INIT);
                own.settings
                    .set_disabled(own.settings.is_disabled() && !is_up);
                self.announce(socket.unit);
            }
        }
        self.survey();
    }

    /// Takes the links as they are, after a restore.
    pub(in crate::fabric) fn notice_links(&mut self) {
        for (slot, port) in (0..MAX_ADAPTERS).flat_map(|slot| [(slot, 1), (slot, 2)]) {
            if let Some(is_up) = self.occupant(slot).map(|hca| hca.has_link(port)) {
                let socket = Socket::of_slot(slot, port);
                self.topology.last_leaf = self.topology.last_leaf.max(socket.unit);
                self.topology.port_mut(socket).is_up = is_up;
            }
        }
        self.survey();
    }

    /// Works out again which port has which LID, and whether a manager is running.
    fn survey(&mut self) {
        if !self.topology.is_external {
            return self.forwarding.clone_from(&self.holders);
        }
        let (mut forwarding, mut has_manager) = (ForwardingTable::default(), false);
        for hca in (0..MAX_ADAPTERS).filter_map(|slot| self.occupant(slot)) {
            forwarding.add(hca.monitor.index, hca.lids());
            has_manager |= hca.hosts_manager();
        }
        self.forwarding = forwarding;
        for index in self.adapters.indices() {
            if self.adapters.get(index).is_some() {
                self.adapters.enter(index).expect_manager(has_manager);
            }
        }
    }

    /// Carries out what a manager has told a switch's port.
    pub(super) fn command_link(&mut self, socket: Socket, command: LinkCommand, was_up: bool) {
        match socket.cable().filter(|_| command != LinkCommand::Stay) {
            Some(Cable::Slot { slot, port }) => {
                if let Some(adapter) = self.occupant(slot).map(|hca| hca.monitor.index) {
                    self.adapters.call(adapter, |hca| {
                        hca.set_link(port, false);
                        hca.set_link(port, command == LinkCommand::Retrain);
                    });
                    self.collect_news(adapter);
                }
            }
            Some(Cable::Trunk(far)) if self.topology.has(far.unit) => {
                for end in [socket, far] {
                    let port = self.topology.port_mut(end);
                    port.totals.add(Counter::LinkDowned, was_up.into());
                    port.settings.set_state(PortState::INIT);
                    self.announce(end.unit);
                }
            }
            Some(Cable::Trunk(_)) | None => {}
        }
    }

    /// Notes that a link of a switch has changed. One trap stands for all changes until a manager has looked.
    fn announce(&mut self, unit: u8) {
        let switch = &mut self.topology.units[usize::from(unit)];
        if self.topology.is_external && !std::mem::replace(&mut switch.has_unseen_change, true) {
            switch.info.lifetime |= SwitchInfo::PORT_STATE_CHANGE;
            let own = Socket { unit, port: 0 };
            let settings = self.topology.settings(own);
            self.trap(
                Place::Switch(own),
                &settings,
                link_notice(settings.lid.get()),
            );
        }
    }

    /// Sends a trap, once. A manager that misses it finds the change in its next sweep.
    fn trap(&mut self, origin: Place, port: &PortInfo, notice: Data) {
        let mut packet = Packet::default();
        (packet.slid, packet.dlid) = (port.lid.get(), port.manager_lid.get());
        (packet.transport, packet.first, packet.last) = (Transport::Ud, true, true);
        (packet.pkey, packet.length) = (0xffff, size_of::<Smp>() as u32);
        if self.topology.is_external && packet.slid != 0 && packet.dlid != 0 {
            let datagram = transmute!(Smp::trap(self.adapters.now, port.key, notice));
            self.originate(Origination {
                origin: Some(origin),
                packet,
                datagram,
            });
        }
    }
}
