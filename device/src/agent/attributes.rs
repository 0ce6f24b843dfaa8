//! The attributes of subnet management, apart from PortInfo.

use ehca_qp::PKEYS;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::smp::{Data, Refusal, data};

pub(crate) const NODE_DESCRIPTION: u16 = 0x10;
pub(crate) const NODE_INFO: u16 = 0x11;
pub(crate) const SWITCH_INFO: u16 = 0x12;
pub(crate) const GUID_INFO: u16 = 0x14;
pub(crate) const PORT_INFO: u16 = 0x15;
pub(crate) const PKEY_TABLE: u16 = 0x16;
pub(crate) const LINEAR_TABLE: u16 = 0x19;
pub(crate) const MULTICAST_TABLE: u16 = 0x1b;
pub(crate) const MANAGER_INFO: u16 = 0x20;

/// IBM's organizationally unique identifier.
pub(crate) const VENDOR: u32 = 0x00_0255;

#[derive(Clone, Copy)]
pub(crate) enum NodeType {
    Adapter = 1,
    Switch = 2,
}

/// A node, as it looks through one of its ports.
pub(crate) struct NodeInfo {
    pub kind: NodeType,
    pub ports: u8,
    pub node_guid: u64,
    pub port_guid: u64,
    pub device: u16,
    pub revision: u32,
    pub local_port: u8,
}

impl NodeInfo {
    pub(crate) const SIZE: usize = 40;

    pub(crate) fn encode(&self) -> Data {
        let members: [&[u8]; _] = [
            &[1, 1, self.kind as u8, self.ports],
            // Each node is a system by itself.
            &self.node_guid.to_be_bytes(),
            &self.node_guid.to_be_bytes(),
            &self.port_guid.to_be_bytes(),
            &(PKEYS as u16).to_be_bytes(),
            &self.device.to_be_bytes(),
            &self.revision.to_be_bytes(),
            &(u32::from(self.local_port) << 24 | VENDOR).to_be_bytes(),
        ];
        data(members.concat().as_slice())
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SwitchInfo {
    pub linear_capacity: U16,
    pub random_capacity: U16,
    pub multicast_capacity: U16,
    /// The highest LID that is forwarded.
    pub linear_top: U16,
    pub default_ports: [u8; 3],
    /// The packet lifetime, above PortStateChange and two bits that we leave clear.
    pub lifetime: u8,
    pub unsupported: [u8; 8],
}

impl SwitchInfo {
    pub(crate) const LIFETIME: u8 = 0xf8;
    pub(crate) const PORT_STATE_CHANGE: u8 = 0x04;
}

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ManagerInfo {
    pub guid: U64,
    pub key: U64,
    pub activity: U32,
    pub priority_and_state: u8,
}

/// A table that fits its first block has no other.
pub(crate) fn require_first_block(modifier: u32) -> Result<(), Refusal> {
    (modifier == 0).then_some(()).ok_or(Refusal::BadValue)
}

pub(crate) fn encode_pkeys(pkeys: [u16; PKEYS]) -> Data {
    data(&pkeys.map(U16::new))
}

pub(crate) fn decode_pkeys(block: Data) -> [u16; PKEYS] {
    let [used, _]: [[U16; PKEYS]; 2] = transmute!(block);
    used.map(U16::get)
}

/// Trap 128: a link of the switch with this LID has come up or gone down.
pub(crate) fn link_notice(lid: u16) -> Data {
    const URGENT: u8 = 1;
    notice(URGENT, NodeType::Switch, 128, lid, &lid.to_be_bytes())
}

/// Trap 144: the port with this LID has other capabilities.
pub(crate) fn capability_notice(lid: u16, capabilities: u32) -> Data {
    const INFORMATIONAL: u8 = 4;
    let details = [[0; 2], lid.to_be_bytes(), [0; 2]];
    let details = [details.as_flattened(), &capabilities.to_be_bytes()].concat();
    notice(INFORMATIONAL, NodeType::Adapter, 144, lid, &details)
}

fn notice(severity: u8, producer: NodeType, trap: u16, issuer: u16, details: &[u8]) -> Data {
    const GENERIC: u8 = 0x80;
    let members: [&[u8]; _] = [
        &[GENERIC | severity, 0, 0, producer as u8],
        &trap.to_be_bytes(),
        &issuer.to_be_bytes(),
        &[0, 0],
        details,
    ];
    data(members.concat().as_slice())
}
