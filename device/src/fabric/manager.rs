//! The built-in subnet manager: it names each adapter, and keeps the switch's forwarding table.

use crate::hca::{Identity, VENDOR};

pub(super) const MANAGER_LID: u16 = 1;

/// A port of the subnet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PortId {
    pub(super) adapter: usize,
    pub(super) port: u8,
}

/// Where each unicast LID leads.
#[derive(Default)]
pub(super) struct ForwardingTable(Vec<Option<PortId>>);

impl ForwardingTable {
    #[inline]
    pub(super) fn route(&self, lid: u16) -> Option<PortId> {
        *self.0.get(usize::from(lid))?
    }

    pub(super) fn add(&mut self, adapter: usize, identity: &Identity) {
        for (port, lid) in (1..).zip(identity.lids.map(usize::from)) {
            self.0.resize(self.0.len().max(lid + 1), None);
            self.0[lid] = Some(PortId { adapter, port });
        }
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
        lids: [1, 2].map(|port| MANAGER_LID + 2 * index as u16 + port),
        manager_lid: MANAGER_LID,
    }
}
