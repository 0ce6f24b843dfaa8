//! A switch's subnet management agent and performance agent.

use ehca_mmio::query::PortState;
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, transmute};

use super::Switch;
use crate::agent::attributes::{self as attribute, ManagerInfo, NodeInfo, NodeType, SwitchInfo};
use crate::agent::counters::{self, Counts};
use crate::agent::port_info::{LAST_UNICAST_LID, MULTICAST_LIDS, PortInfo, capability};
use crate::agent::smp::{Data, PERFORMANCE, Refusal, Smp, data};
use crate::fabric::manager::MANAGER_LID;
use crate::fabric::topology::{self, Cable, NO_PORT, Place, SPINE, Socket, port_count};
use crate::hca::Verdict;

/// Our definition, next to the adapter's.
const DEVICE_ID: u16 = 0xe4cb;

impl Switch {
    pub(super) fn node_info(&self, Socket { unit, port }: Socket) -> NodeInfo {
        NodeInfo {
            kind: NodeType::Switch,
            ports: port_count(unit),
            node_guid: topology::guid(unit),
            port_guid: topology::guid(unit),
            device: DEVICE_ID,
            revision: 1,
            local_port: port,
        }
    }

    pub(super) fn switch_info(&self, unit: u8) -> SwitchInfo {
        SwitchInfo {
            linear_capacity: (LAST_UNICAST_LID + 1).into(),
            multicast_capacity: (MULTICAST_LIDS.len() as u16).into(),
            linear_top: self.linear_top(unit).into(),
            ..self.topology.unit(unit).info
        }
    }

    /// The built-in manager runs on the first leaf.
    pub(super) fn manager_info(&self, unit: u8) -> Option<ManagerInfo> {
        const HIGHEST_PRIORITY: u8 = 15 << 4;
        const MASTER: u8 = 3;
        (unit == 0 && !self.topology.is_external).then(|| ManagerInfo {
            guid: topology::guid(unit).into(),
            key: 0.into(),
            // A standby manager takes over once this stops rising.
            activity: ((self.adapters.now / 1_000_000) as u32).into(),
            priority_and_state: HIGHEST_PRIORITY | MASTER,
        })
    }

    pub(super) fn port_info(&self, socket: Socket) -> PortInfo {
        let mut info = self.topology.settings(socket);
        info.local_port = socket.port;
        if socket.port == 0 {
            let is_manager = self.manager_info(socket.unit).is_some();
            let manager = if is_manager {
                capability::IS_MANAGER
            } else {
                0
            };
            info.capabilities
                .set(capability::TRAPS | capability::SYSTEM_IMAGE_GUID | manager);
            info.set_state(PortState::ACTIVE);
            info.lid.set(self.lid_of_unit(socket.unit));
            if !self.topology.is_external {
                info.manager_lid.set(MANAGER_LID);
            }
            return info;
        }
        match self.far_end_of(Place::Switch(socket)) {
            None => info.show_down(),
            Some(_) if self.topology.is_external => {}
            Some(Place::Switch(_)) => info.set_state(PortState::ACTIVE),
            Some(Place::Adapter { adapter, port }) => {
                let hca = self.adapters.get(adapter.into());
                info.set_state(hca.map_or(PortState::INIT, |hca| hca.port_info(port).state()));
            }
        }
        info
    }

    pub(super) fn linear_block(&self, unit: u8, block: u16) -> Data {
        std::array::from_fn(|index| self.linear_entry(unit, block * 64 + index as u16))
    }

    /// Gives the agents a datagram that has come in by `socket`.
    pub(super) fn consult_switch(&mut self, socket: Socket, datagram: &mut Smp) -> Verdict {
        let unit = socket.unit;
        if !datagram.is_request() {
            return Verdict::ForDriver;
        } else if datagram.class == PERFORMANCE {
            counters::answer(datagram, (1..=port_count(unit), 0), |port, cleared| {
                let socket = Socket { unit, port };
                let traffic = self.traffic(socket);
                let own = self.topology.port_mut(socket);
                own.totals.plus(&traffic).read(&mut own.zeros, cleared)
            });
        } else if !self
            .topology
            .port_mut(Socket { unit, port: 0 })
            .settings
            .admits(datagram)
        {
            return Verdict::Dropped;
        } else {
            let outcome = datagram.check_versions().and_then(|()| {
                if datagram.is_set() {
                    self.set_attribute(unit, datagram)?;
                } else if datagram.attribute == attribute::SWITCH_INFO {
                    self.topology.unit_mut(unit).has_unseen_change = false;
                }
                self.get_attribute(socket, datagram)
            });
            datagram.answer(outcome);
        }
        Verdict::Answered
    }

    /// What a port's present link has carried. Only one end counts it.
    fn traffic(&self, socket: Socket) -> Counts {
        match socket.cable() {
            Some(Cable::Slot { slot, port }) => self
                .occupant(slot)
                .map_or_else(Counts::default, |hca| hca.counts(port).mirrored()),
            Some(Cable::Trunk(leaf)) if socket.unit == SPINE => {
                self.topology.uplinks[usize::from(leaf.unit)].mirrored()
            }
            Some(Cable::Trunk(_)) => self.topology.uplinks[usize::from(socket.unit)],
            None => Counts::default(),
        }
    }

    fn get_attribute(&self, ingress: Socket, request: &Smp) -> Result<Data, Refusal> {
        let (unit, modifier) = (ingress.unit, request.modifier.get());
        Ok(match request.attribute.get() {
            attribute::NODE_DESCRIPTION => data(topology::description(unit).as_str()),
            attribute::NODE_INFO => self.node_info(ingress).encode(),
            attribute::SWITCH_INFO => data(&self.switch_info(unit)),
            attribute::MANAGER_INFO => data(&self.manager_info(unit).ok_or(Refusal::Unsupported)?),
            attribute::GUID_INFO => {
                attribute::require_first_block(modifier)?;
                data(&topology::guid(unit).to_be_bytes())
            }
            // Only port 0 has P_Keys: a switch does not enforce partitions.
            attribute::PKEY_TABLE => {
                attribute::require_first_block(modifier)?;
                attribute::encode_pkeys(self.topology.unit(unit).pkeys)
            }
            attribute::PORT_INFO => {
                let mut info = self
                    .port_info(chosen_port(unit, modifier)?)
                    .shown_to(request);
                info.local_port = ingress.port;
                transmute!(info)
            }
            attribute::LINEAR_TABLE => self.linear_block(unit, chosen_block(modifier)?),
            attribute::MULTICAST_TABLE => {
                let (first, position) = chosen_masks(unit, modifier)?;
                transmute!(self.multicast_block(unit, first, position).map(U16::new))
            }
            _ => return Err(Refusal::Unsupported),
        })
    }

    fn set_attribute(&mut self, unit: u8, request: &Smp) -> Result<(), Refusal> {
        let modifier = request.modifier.get();
        let own = &mut self.topology.units[usize::from(unit)];
        match request.attribute.get() {
            _ if !self.topology.is_external => return Err(Refusal::Unsupported),
            attribute::SWITCH_INFO => {
                let (asked, _) = SwitchInfo::read_from_prefix(&request.data).expect("it fits");
                if asked.linear_top > LAST_UNICAST_LID {
                    return Err(Refusal::BadValue);
                }
                // Writing 1 to PortStateChange clears it. A manager does so after its sweep, which would lose a
                // change that came meanwhile.
                let cleared = if own.has_unseen_change {
                    0
                } else {
                    asked.lifetime
                };
                let change = own.info.lifetime & !cleared & SwitchInfo::PORT_STATE_CHANGE;
                own.info.lifetime = asked.lifetime & SwitchInfo::LIFETIME | change;
                own.info.linear_top = asked.linear_top;
            }
            attribute::PKEY_TABLE => {
                attribute::require_first_block(modifier)?;
                own.pkeys = attribute::decode_pkeys(request.data);
            }
            attribute::LINEAR_TABLE => {
                let start = usize::from(chosen_block(modifier)?) * 64;
                own.linear.resize(own.linear.len().max(start + 64), NO_PORT);
                own.linear[start..][..64].copy_from_slice(&request.data);
            }
            attribute::MULTICAST_TABLE => {
                let (first, position) = chosen_masks(unit, modifier)?;
                let masks: [U16; 32] = transmute!(request.data);
                for (mask, mlid) in masks.into_iter().zip(first..=*MULTICAST_LIDS.end()) {
                    match mask.get() {
                        0 => own.multicast.remove(&(mlid, position)),
                        mask => own.multicast.insert((mlid, position), mask),
                    };
                }
            }
            attribute::PORT_INFO => {
                let (socket, asked) = (chosen_port(unit, modifier)?, transmute!(request.data));
                let is_up = self.far_end_of(Place::Switch(socket)).is_some();
                let settings = &mut self.topology.port_mut(socket).settings;
                if socket.port == 0 {
                    return settings.set_address(&asked);
                }
                let command = settings.set_link(&asked, is_up)?;
                self.command_link(socket, command, is_up);
            }
            _ => return Err(Refusal::Unsupported),
        }
        Ok(())
    }
}

fn chosen_port(unit: u8, modifier: u32) -> Result<Socket, Refusal> {
    let port = modifier as u8;
    (port <= port_count(unit))
        .then_some(Socket { unit, port })
        .ok_or(Refusal::BadValue)
}

fn chosen_block(modifier: u32) -> Result<u16, Refusal> {
    (modifier <= u32::from(LAST_UNICAST_LID / 64))
        .then_some(modifier as u16)
        .ok_or(Refusal::BadValue)
}

/// The first MLID of a block of the multicast table, and which 16 ports it is for.
fn chosen_masks(unit: u8, modifier: u32) -> Result<(u16, u8), Refusal> {
    let (block, position) = (modifier as u16 & 0x1ff, (modifier >> 28) as u8);
    (position <= port_count(unit) / 16)
        .then_some((MULTICAST_LIDS.start() + block * 32, position))
        .ok_or(Refusal::BadValue)
}
