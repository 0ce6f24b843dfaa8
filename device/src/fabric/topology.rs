//! The switches, and where each cable goes.
//!
//! An adapter's identity gives it a slot, and so two ports of a leaf. A subnet starts with one leaf. Once it
//! needs another, it gets a spine too, with one link to each leaf. Switches are never taken away.

use std::collections::BTreeMap;

use ehca_qp::PKEYS;

use crate::agent::attributes::{SwitchInfo, VENDOR};
use crate::agent::counters::Counts;
use crate::agent::port_info::PortInfo;
use crate::offer::MAX_ADAPTERS;

const SLOTS_PER_LEAF: usize = 64;
pub(super) const LEAVES: usize = MAX_ADAPTERS / SLOTS_PER_LEAF;
/// The number of the spine among the switches. The leaves come before it.
pub(super) const SPINE: u8 = LEAVES as u8;
/// A leaf's last port.
pub(super) const UPLINK: u8 = 2 * SLOTS_PER_LEAF as u8 + 1;
/// In a linear forwarding table, the port of a LID that leads nowhere.
pub(super) const NO_PORT: u8 = 0xff;

/// A port of a switch. Port 0 is the switch itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Socket {
    pub(super) unit: u8,
    pub(super) port: u8,
}

/// A port of any node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Adapter { adapter: u8, port: u8 },
    Switch(Socket),
}

/// What a switch's port is wired to.
pub(super) enum Cable {
    Slot { slot: usize, port: u8 },
    Trunk(Socket),
}

impl Socket {
    pub(super) fn of_slot(slot: usize, port: u8) -> Self {
        Self {
            unit: (slot / SLOTS_PER_LEAF) as u8,
            port: 2 * (slot % SLOTS_PER_LEAF) as u8 + port,
        }
    }

    pub(super) fn cable(self) -> Option<Cable> {
        let Self { unit, port } = self;
        Some(match (unit, port) {
            _ if port == 0 || port > port_count(unit) => return None,
            (SPINE, _) => Cable::Trunk(Self {
                unit: port - 1,
                port: UPLINK,
            }),
            (_, UPLINK) => Cable::Trunk(Self {
                unit: SPINE,
                port: unit + 1,
            }),
            _ => Cable::Slot {
                slot: usize::from(unit) * SLOTS_PER_LEAF + usize::from((port - 1) / 2),
                port: (port - 1) % 2 + 1,
            },
        })
    }

    /// The port by which a packet leaves the switch `unit` on its way here.
    pub(super) fn approach_from(self, unit: u8) -> u8 {
        match unit {
            _ if unit == self.unit => self.port,
            SPINE => self.unit + 1,
            _ => UPLINK,
        }
    }
}

pub(super) fn port_count(unit: u8) -> u8 {
    if unit == SPINE { LEAVES as u8 } else { UPLINK }
}

pub(super) fn guid(unit: u8) -> u64 {
    u64::from(VENDOR) << 40 | 1 << 32 | (u64::from(unit) + 1) << 8
}

pub(super) fn description(unit: u8) -> String {
    match unit {
        SPINE => "Emulated spine".into(),
        leaf => format!("Emulated leaf {leaf}"),
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct SwitchPort {
    pub(super) settings: PortInfo,
    /// It had a link to an adapter when that was last looked at.
    pub(super) is_up: bool,
    /// Its errors, and the traffic of adapters that have left it. The other end counts the rest.
    pub(super) totals: Counts,
    pub(super) zeros: Counts,
}

/// One switch. Under the built-in manager its tables stay empty, and are worked out when they are read.
#[derive(Clone)]
pub(super) struct Unit {
    pub(super) info: SwitchInfo,
    /// A link has changed since anybody last read `info`.
    pub(super) has_unseen_change: bool,
    pub(super) pkeys: [u16; PKEYS],
    /// The port for each LID.
    pub(super) linear: Vec<u8>,
    /// The masks that are not 0, by MLID and by which 16 ports they stand for.
    pub(super) multicast: BTreeMap<(u16, u8), u16>,
    /// Those that have been used.
    pub(super) ports: BTreeMap<u8, SwitchPort>,
}

impl Default for Unit {
    fn default() -> Self {
        Self {
            info: SwitchInfo::default(),
            has_unseen_change: false,
            pkeys: std::array::from_fn(|index| if index == 0 { 0xffff } else { 0 }),
            linear: Vec::new(),
            multicast: BTreeMap::new(),
            ports: BTreeMap::new(),
        }
    }
}

#[derive(Default)]
pub(super) struct Topology {
    /// The subnet has no built-in manager.
    pub(super) is_external: bool,
    /// The highest leaf that has been needed.
    pub(super) last_leaf: u8,
    pub(super) units: [Unit; LEAVES + 1],
    /// The traffic of each leaf's uplink.
    pub(super) uplinks: [Counts; LEAVES],
}

impl Topology {
    /// Whether there is one switch and the built-in manager, so that a LID leads straight to its port.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        !self.is_external && self.last_leaf == 0
    }

    /// The switches that exist.
    pub(super) fn units(&self) -> impl Iterator<Item = u8> + use<> {
        (0..=self.last_leaf).chain((self.last_leaf > 0).then_some(SPINE))
    }

    pub(super) fn has(&self, unit: u8) -> bool {
        unit <= self.last_leaf || (unit == SPINE && self.last_leaf > 0)
    }

    pub(super) fn unit(&self, unit: u8) -> &Unit {
        &self.units[usize::from(unit)]
    }

    pub(super) fn unit_mut(&mut self, unit: u8) -> &mut Unit {
        &mut self.units[usize::from(unit)]
    }

    pub(super) fn port(&self, socket: Socket) -> Option<&SwitchPort> {
        self.unit(socket.unit).ports.get(&socket.port)
    }

    pub(super) fn settings(&self, socket: Socket) -> PortInfo {
        self.port(socket)
            .map_or_else(PortInfo::default, |port| port.settings)
    }

    pub(super) fn port_mut(&mut self, socket: Socket) -> &mut SwitchPort {
        self.unit_mut(socket.unit)
            .ports
            .entry(socket.port)
            .or_default()
    }
}
