//! The two ports: what the subnet manager has given them, their links and their multicast groups.

use std::collections::BTreeMap;

use ehca_mmio::control::Mtu;
use ehca_mmio::query::{PortCapabilities, PortState};
use ehca_qp::{Header, PKEYS, Port};

use crate::agent::counters::Counts;
use crate::agent::port_info::{DEFAULT_PREFIX, PortInfo};
use crate::network::{Draws, Numbering};

/// What an adapter is given when it joins a subnet.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    /// What r4 of each hypercall must hold.
    pub(crate) handle: u64,
    pub(crate) node_guid: u64,
    pub(crate) port_guids: [u64; 2],
    pub(crate) lids: [u16; 2],
    pub(crate) manager_lid: u16,
}

/// What an adapter is given so that it can have an Ethernet port.
#[derive(Clone, Copy)]
pub(crate) struct RoceOffer {
    pub(crate) gid: [u8; 16],
    pub(crate) mtu: Mtu,
    pub(crate) numbering: Numbering,
    pub(crate) draws: Draws,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    pub(super) down: bool,
    /// The queue pair that is its QP1.
    pub(super) qp1: Option<u32>,
    pub(super) qp0: Option<u32>,
    /// The state in which an external manager has left it, unless that is ACTIVE.
    pub(super) unready: Option<PortState>,
    pub(super) capabilities: PortCapabilities,
    pub(super) pkey_violations: u32,
    pub(super) qkey_violations: u32,
}

impl Link {
    #[inline]
    pub(super) fn state(&self) -> PortState {
        match (self.down, self.qp1) {
            (true, _) => PortState::DOWN,
            (false, None) => PortState::INIT,
            (false, Some(_)) => self.unready.unwrap_or(PortState::ACTIVE),
        }
    }
}

/// What the management agents keep for a port. A reset of the adapter leaves it alone.
#[derive(Clone, Copy, Default)]
pub(super) struct Agent {
    /// What an external manager has set. It has none under the built-in one.
    pub(super) settings: Option<PortInfo>,
    pub(super) totals: Counts,
    /// The totals at which the counters were last cleared.
    pub(super) zeros: Counts,
}

impl Agent {
    pub(super) fn unready(&self) -> Option<PortState> {
        (self.settings.map(|settings| settings.state())).filter(|&state| state != PortState::ACTIVE)
    }
}

/// Changes to each port that the switch has yet to hear of. Even with no flag set, it makes the switch look at
/// the links and addresses again.
#[derive(Clone, Copy, Default)]
pub(crate) struct News {
    pub(crate) has_been_down: [bool; 2],
    pub(crate) has_other_capabilities: [bool; 2],
}

pub(super) struct Ports {
    pub(super) addresses: [Port; 2],
    pub(super) links: [Link; 2],
    pub(super) agents: [Agent; 2],
    pub(super) news: Option<News>,
    /// An external manager is running somewhere on the subnet.
    pub(super) expects_manager: bool,
    /// The queue pairs in each multicast group, by GID and MLID.
    pub(super) groups: BTreeMap<([u8; 16], u16), Vec<u32>>,
    /// Which have stopped being active since the subnet last asked.
    pub(super) have_left: [bool; 2],
    pub(super) roce: Option<RoceOffer>,
}

impl Ports {
    pub(super) fn new(identity: &Identity) -> Self {
        let mut pkeys = [0; PKEYS];
        pkeys[0] = 0xffff;
        let address = |index: usize| Port {
            lid: identity.lids[index],
            gid: (u128::from(DEFAULT_PREFIX) << 64 | u128::from(identity.port_guids[index]))
                .to_be_bytes(),
            pkeys,
        };
        Self {
            addresses: [0, 1].map(address),
            agents: Default::default(),
            news: None,
            expects_manager: false,
            links: Default::default(),
            groups: BTreeMap::new(),
            have_left: [false; 2],
            roce: None,
        }
    }

    /// The subnet manager's settings are not the adapter's to lose.
    pub(super) fn reset(&mut self) {
        let news = self.news.get_or_insert_default();
        news.has_other_capabilities = self.links.map(|link| !link.capabilities.is_empty());
        (self.links, self.have_left) = (Default::default(), [true; 2]);
        self.groups.clear();
    }

    /// The index of the port with this number.
    #[inline]
    pub(super) fn index(number: impl Into<u64>) -> Option<usize> {
        let index = number.into().wrapping_sub(1);
        (index < 2).then_some(index as usize)
    }

    #[inline]
    pub(super) fn address(&self, port: u8) -> Option<&Port> {
        Self::index(port).map(|index| &self.addresses[index])
    }

    /// Whether packets with this header come back to the adapter, which has the index `adapter`.
    #[inline]
    pub(super) fn is_own(&self, header: &Header, adapter: usize) -> bool {
        self.addresses.iter().any(|port| port.lid == header.dlid)
            && (header.dlid != 0 || self.has_queue_pair_of(header, adapter))
    }

    /// Ethernet ports share their address, so only the queue pair's number tells them apart.
    #[inline(never)]
    fn has_queue_pair_of(&self, header: &Header, adapter: usize) -> bool {
        self.roce
            .as_ref()
            .zip(header.grh)
            .is_some_and(|(roce, grh)| {
                grh.destination_gid == roce.gid
                    && roce.numbering.adapter(header.destination_qp) == adapter
            })
    }

    #[inline]
    pub(super) fn is_active(&self, port: u8) -> bool {
        let is_active = |link: &Link| !link.down && link.qp1.is_some() && link.unready.is_none();
        Self::index(port).is_some_and(|index| is_active(&self.links[index]))
    }
}
