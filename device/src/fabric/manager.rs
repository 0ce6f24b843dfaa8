//! The built-in subnet manager: it names each adapter and switch.

use crate::agent::attributes::VENDOR;
use crate::hca::Identity;
use crate::offer::MAX_ADAPTERS;

pub(super) const MANAGER_LID: u16 = 1;

/// A port of the subnet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PortId {
    pub(super) adapter: usize,
    pub(super) port: u8,
}

/// Which adapter's port has each unicast LID.
#[derive(Clone, Default)]
pub(super) struct ForwardingTable(Vec<Option<PortId>>);

impl ForwardingTable {
    #[inline]
    pub(super) fn route(&self, lid: u16) -> Option<PortId> {
        *self.0.get(usize::from(lid))?
    }

    pub(super) fn add(&mut self, adapter: usize, lids: [u16; 2]) {
        for (port, lid) in (1..)
            .zip(lids.map(usize::from))
            .filter(|&(_, lid)| lid != 0)
        {
            self.0.resize(self.0.len().max(lid + 1), None);
            self.0[lid] = Some(PortId { adapter, port });
        }
    }

    /// The highest LID in use.
    pub(super) fn top(&self) -> u16 {
        self.0.iter().rposition(Option::is_some).unwrap_or(0) as u16
    }

    pub(super) fn remove(&mut self, adapter: usize) {
        for route in &mut self.0 {
            route.take_if(|port| port.adapter == adapter);
        }
    }
}

/// What a new adapter is called. Only this function derives a name from the index.
pub(super) fn identity(index: usize) -> Identity {
    let node_guid = u64::from(VENDOR) << 40 | (index as u64 + 1) << 8;
    Identity {
        handle: 0x1000_0000_0000_0001 + index as u64,
        node_guid,
        port_guids: [1, 2].map(|port| node_guid | port),
        lids: [1, 2].map(|port| lid(index, port)),
        manager_lid: MANAGER_LID,
    }
}

pub(super) fn lid(slot: usize, port: u8) -> u16 {
    MANAGER_LID + 2 * slot as u16 + u16::from(port)
}

/// The index that an identity was made for, which also says where its cables go.
pub(super) fn slot(identity: &Identity) -> usize {
    usize::from(identity.lids[0] - lid(0, 1)) / 2
}

/// The first switch has the manager's LID, and the others follow the adapters.
pub(super) fn switch_lid(unit: u8) -> u16 {
    match unit {
        0 => MANAGER_LID,
        _ => lid(MAX_ADAPTERS - 1, 2) + u16::from(unit),
    }
}
