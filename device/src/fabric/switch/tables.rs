//! Following the forwarding tables from switch to switch.

use ehca_mmio::query::PortState;

use super::{Switch, Transit};
use crate::agent::counters::Counter;
use crate::agent::port_info::MULTICAST_LIDS;
use crate::fabric::manager::{self, PortId};
use crate::fabric::topology::{LEAVES, NO_PORT, Place, SPINE, Socket, UPLINK, port_count};

/// For each leaf, whether a multicast packet gets there.
pub(super) type Reach = [bool; LEAVES];

impl Switch {
    pub(super) fn lid_of_unit(&self, unit: u8) -> u16 {
        match self.topology.is_external {
            true => self.topology.settings(Socket { unit, port: 0 }).lid.get(),
            false => manager::switch_lid(unit),
        }
    }

    /// A switch's entry for a LID in its linear table.
    pub(super) fn linear_entry(&self, unit: u8, lid: u16) -> u8 {
        if self.topology.is_external {
            let table = &self.topology.unit(unit).linear;
            return table.get(usize::from(lid)).copied().unwrap_or(NO_PORT);
        }
        let adapter = self
            .forwarding
            .route(lid)
            .and_then(|port| self.socket_of(port));
        let switch = || {
            self.topology
                .units()
                .find(|&unit| manager::switch_lid(unit) == lid)
        };
        (adapter.or_else(|| switch().map(|unit| Socket { unit, port: 0 })))
            .map_or(NO_PORT, |goal| goal.approach_from(unit))
    }

    pub(super) fn linear_top(&self, unit: u8) -> u16 {
        match self.topology.is_external {
            true => self.topology.unit(unit).info.linear_top.get(),
            false => (self.topology.units().map(manager::switch_lid))
                .fold(self.forwarding.top(), u16::max),
        }
    }

    /// A switch's masks for 32 MLIDs from `first`, and for 16 ports from 16 × `position`.
    pub(super) fn multicast_block(&self, unit: u8, first: u16, position: u8) -> [u16; 32] {
        let mut block = [0; 32];
        if self.topology.is_external {
            for (mask, mlid) in block.iter_mut().zip(first..=u16::MAX) {
                *mask = self
                    .topology
                    .unit(unit)
                    .multicast
                    .get(&(mlid, position))
                    .map_or(0, |&it| it);
            }
            return block;
        }
        // The built-in manager routes a group to the ports that have a queue pair attached.
        for (hca, port) in self.adapters.iter().flat_map(|hca| [(hca, 1), (hca, 2)]) {
            let socket = self.socket_of(PortId {
                adapter: hca.monitor.index,
                port,
            });
            let exit = socket.map(|socket| socket.approach_from(unit));
            if let Some(exit) = exit.filter(|exit| exit / 16 == position) {
                for index in hca
                    .multicast_lids(port)
                    .filter_map(|mlid| mlid.checked_sub(first))
                {
                    (block.get_mut(usize::from(index)).into_iter())
                        .for_each(|it| *it |= 1 << (exit % 16));
                }
            }
        }
        block
    }

    /// Whether a port with a link lets data out.
    fn is_open(&self, exit: Socket) -> bool {
        !self.topology.is_external || self.topology.settings(exit).state() == PortState::ACTIVE
    }

    /// Whether an external manager's tables send a multicast packet out by this port.
    pub(super) fn floods(&self, exit: Socket, mlid: u16) -> bool {
        let mask = self
            .topology
            .unit(exit.unit)
            .multicast
            .get(&(mlid, exit.port / 16));
        mask.is_some_and(|mask| mask >> (exit.port % 16) & 1 != 0)
            && self.is_open(exit)
            && self.far_end_of(Place::Switch(exit)).is_some()
    }

    pub(super) fn reach(&self, from: u8, mlid: u16) -> Reach {
        let climbs = from == SPINE
            || self.floods(
                Socket {
                    unit: from,
                    port: UPLINK,
                },
                mlid,
            );
        std::array::from_fn(|leaf| {
            let down = Socket {
                unit: SPINE,
                port: leaf as u8 + 1,
            };
            leaf == usize::from(from) || (climbs && self.floods(down, mlid))
        })
    }

    /// Where packets meet their first switch. Injected ones start at their source, or else beside their goal.
    pub(super) fn entrance(&self, transit: &Transit) -> Socket {
        let of_lid = |lid| self.socket_of(self.forwarding.route(lid)?);
        let known = match transit.origin {
            Some(Place::Switch(socket)) => Some(Socket { port: 0, ..socket }),
            Some(Place::Adapter { adapter, port }) => self.socket_of(PortId {
                adapter: adapter.into(),
                port,
            }),
            None => of_lid(transit.header.slid),
        };
        let unit = || of_lid(transit.header.dlid).map_or(0, |socket| socket.unit);
        known.unwrap_or_else(|| Socket {
            unit: unit(),
            port: 0,
        })
    }

    /// Counts packets that leave by one end of a link between switches.
    pub(super) fn count_on_trunk(&mut self, exit: Socket, transit: &Transit) {
        let is_multicast = MULTICAST_LIDS.contains(&transit.header.dlid);
        let multicast = transit.volume.packets * u64::from(is_multicast);
        if exit.unit == SPINE {
            let counts = &mut self.topology.uplinks[usize::from(exit.port - 1)];
            counts.receive(transit.volume);
            counts.add(Counter::ReceivedMulticast, multicast);
        } else {
            let counts = &mut self.topology.uplinks[usize::from(exit.unit)];
            counts.send(transit.volume);
            counts.add(Counter::SentMulticast, multicast);
        }
    }

    pub(super) fn count_error(&mut self, socket: Socket, counter: Counter, transit: &Transit) {
        self.topology
            .port_mut(socket)
            .totals
            .add(counter, transit.volume.packets);
    }

    /// Takes packets from `at` to the port that has their DLID. For a switch, it gives the port that they came by.
    pub(super) fn follow_tables(
        &mut self,
        mut at: Socket,
        transit: &Transit,
    ) -> Result<Place, &'static str> {
        let (dlid, is_data) = (transit.header.dlid, transit.header.destination_qp != 0);
        // No way is longer than a leaf, the spine and a leaf.
        for _ in 0..3 {
            let exit = Socket {
                port: self.linear_entry(at.unit, dlid),
                ..at
            };
            let is_above_top = self.topology.is_external && dlid > self.linear_top(at.unit);
            if dlid != 0 && dlid == self.lid_of_unit(at.unit) {
                return Ok(Place::Switch(at));
            } else if is_above_top || !(1..=port_count(at.unit)).contains(&exit.port) {
                break;
            }
            match self
                .far_end_of(Place::Switch(exit))
                .filter(|_| !is_data || self.is_open(exit))
            {
                Some(Place::Switch(next)) => {
                    self.count_on_trunk(exit, transit);
                    at = next;
                }
                Some(place @ Place::Adapter { adapter, port }) => {
                    let lids = self.adapters.enter(adapter.into()).lids();
                    return (dlid != 0 && lids[usize::from(port - 1)] == dlid)
                        .then_some(place)
                        .ok_or("the forwarding tables lead to a port that has another LID");
                }
                None => {
                    self.count_error(exit, Counter::Discards, transit);
                    return Err("a link on its way is not active");
                }
            }
        }
        self.count_error(at, Counter::RelayErrors, transit);
        Err(match self.forwarding.route(dlid) {
            Some(_) => "the forwarding tables do not lead to that LID",
            None => "no port has that LID",
        })
    }
}
