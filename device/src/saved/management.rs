//! The stored form of what subnet managers have set, of the ports' counters, and of the switches.

use ehca_qp::saved::List;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// By position: data and packets sent, and received; multicast and then unicast packets sent and received; link
/// failures, receive errors, relay errors and discards. Those that are left out are 0.
pub(crate) type Counts = List<u64, 12>;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Agent {
    /// A PortInfo. An adapter has none under the built-in manager.
    pub(crate) settings: Option<ByteBuf>,
    pub(crate) totals: Counts,
    pub(crate) zeros: Counts,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Topology {
    pub(crate) is_external: bool,
    /// The leaves, and then the spine.
    pub(crate) units: List<Unit, 5>,
    pub(crate) last_leaf: u8,
    pub(crate) uplinks: List<Counts, 4>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Unit {
    /// A SwitchInfo.
    pub(crate) info: ByteBuf,
    pub(crate) has_unseen_change: bool,
    pub(crate) pkeys: [u16; 16],
    pub(crate) linear: ByteBuf,
    /// Each with its MLID and position.
    pub(crate) multicast: List<(u16, u8, u16), { 9 << 14 }>,
    /// Each with its number.
    pub(crate) ports: List<(u8, Agent), 255>,
}

/// A port of a node.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Place {
    Adapter(u8, u8),
    Switch(u8, u8),
}

/// A table that the administrator is sending.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Transfer {
    pub(crate) lid: u16,
    pub(crate) reply: ByteBuf,
    pub(crate) records: ByteBuf,
    pub(crate) sent: u32,
}
