//! The stored form of a subnet, and of an adapter that is taken out of one.

use ehca_qp::saved::List;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::adapter::Hca;
use super::management::{Place, Topology, Transfer};
use crate::fault::Fault;

const ADAPTERS: usize = 256;
/// One for each multicast LID.
const GROUPS: usize = 1 << 14;

/// The features and limits that a driver was offered, by the names that recordings use.
pub(crate) type Offer = List<(String, u64), 256>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Adapter {
    /// When it was saved, on the clock that all its times are by.
    pub(crate) now: u64,
    pub(crate) offer: Offer,
    pub(crate) hca: Hca,
    /// The subnet administrator's groups that its ports have joined, with only those members.
    pub(crate) groups: List<Group, 4096>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Group {
    /// Its MCMemberRecord.
    pub(crate) record: ByteBuf,
    /// LIDs and join states.
    pub(crate) members: List<(u16, u8), { 2 * ADAPTERS }>,
    pub(crate) standing: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Subnet {
    pub(crate) now: u64,
    pub(crate) offer: Offer,
    pub(crate) adapters: List<Member, ADAPTERS>,
    pub(crate) groups: List<Group, GROUPS>,
    pub(crate) last_mlid: u16,
    pub(crate) rules: List<Rule, 256>,
    pub(crate) last_fault_id: u64,
    pub(crate) link: Link,
    pub(crate) round: Option<u64>,
    /// The adapters that are ready, in the order of their turns, with the turns that the round owes them.
    pub(crate) turns: List<(usize, usize), ADAPTERS>,
    pub(crate) polled: List<usize, ADAPTERS>,
    pub(crate) inputs: u64,
    pub(crate) strict: bool,
    pub(crate) data_packets: u64,
    #[serde(default)]
    pub(crate) topology: Topology,
    #[serde(default)]
    pub(crate) transfers: List<Transfer, 1024>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Member {
    pub(crate) index: usize,
    pub(crate) offer: Offer,
    pub(crate) hca: Hca,
    pub(crate) stop: Option<Stop>,
    /// It has given its identity to another adapter.
    pub(crate) is_displaced: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Stop {
    pub(crate) is_paused: bool,
    pub(crate) is_saved: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    pub(crate) id: u64,
    pub(crate) fault: Fault,
    pub(crate) matched: u64,
    pub(crate) fired: u64,
}

/// An adapter and a queue pair.
pub(crate) type Sender = Option<(usize, u32)>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Link {
    /// Each with when it is due, and its serial number.
    pub(crate) held: List<(u64, u64, Parcel), 16384>,
    pub(crate) last_serial: u64,
    pub(crate) overtaken: Option<(u64, u64, Sender)>,
    pub(crate) waiting: List<Parcel, 16384>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Parcel {
    /// From LRH to VCRC.
    pub(crate) packet: ByteBuf,
    pub(crate) sender: Sender,
    pub(crate) is_new: bool,
    #[serde(default)]
    pub(crate) origin: Option<Place>,
}
