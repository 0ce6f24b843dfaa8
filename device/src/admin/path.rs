//! Path records. The switches form a tree, so any two ports that share a partition have one path.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::query::{FULL_MEMBER, PortInfo, Query, same_partition};
use super::selector::{LIFETIME, MTU, RATE};

/// Bits of the component mask. A bounded quantity has two: the selector's and the value's.
mod component {
    pub(super) const SERVICE_ID: u64 = 3;
    pub(super) const DESTINATION_GID: u64 = 1 << 2;
    pub(super) const SOURCE_GID: u64 = 1 << 3;
    pub(super) const DLID: u64 = 1 << 4;
    pub(super) const SLID: u64 = 1 << 5;
    pub(super) const FLOW_LABEL: u64 = 1 << 8;
    pub(super) const TRAFFIC_CLASS: u64 = 1 << 10;
    pub(super) const PKEY: u64 = 1 << 13;
    pub(super) const QOS_CLASS: u64 = 1 << 14;
    pub(super) const SERVICE_LEVEL: u64 = 1 << 15;
    pub(super) const MTU: u64 = 3 << 16;
    pub(super) const RATE: u64 = 3 << 18;
    pub(super) const LIFETIME: u64 = 3 << 20;
}

const REVERSIBLE: u8 = 0x80;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct PathRecord {
    service_id: U64,
    destination_gid: [u8; 16],
    source_gid: [u8; 16],
    dlid: U16,
    slid: U16,
    /// The flow label above an 8-bit hop limit, which is 0 inside a subnet.
    flow: U32,
    traffic_class: u8,
    reversible: u8,
    pkey: U16,
    /// The QoS class above a 4-bit service level.
    service: U16,
    mtu: u8,
    rate: u8,
    lifetime: u8,
    preference_and_reserved: [u8; 7],
}

/// The paths that match.
pub(super) fn find(
    query: &Query<PathRecord>,
    ports: &[PortInfo],
) -> impl Iterator<Item = PathRecord> {
    let asked = &query.record;
    let is_source = |port: &&PortInfo| {
        query.allows(component::SOURCE_GID, asked.source_gid, port.gid)
            && query.allows(component::SLID, asked.slid.get(), port.lid)
    };
    let is_destination = |port: &&PortInfo| {
        query.allows(component::DESTINATION_GID, asked.destination_gid, port.gid)
            && query.allows(component::DLID, asked.dlid.get(), port.lid)
    };
    ports.iter().filter(is_source).flat_map(move |source| {
        let destinations = ports.iter().filter(is_destination);
        destinations.filter_map(move |destination| between(source, destination, query))
    })
}

fn between(
    source: &PortInfo,
    destination: &PortInfo,
    query: &Query<PathRecord>,
) -> Option<PathRecord> {
    let asked = &query.record;
    let wanted_pkey = query.given(component::PKEY, asked.pkey.get());
    let flow = query.given(component::FLOW_LABEL, asked.flow & 0x0fff_ff00);
    let qos_class = query.given(component::QOS_CLASS, asked.service & 0xfff0);
    let level = query.given(component::SERVICE_LEVEL, asked.service & 0x000f);
    let service_id = query.given(component::SERVICE_ID, asked.service_id);
    let traffic_class = query.given(component::TRAFFIC_CLASS, asked.traffic_class);
    Some(PathRecord {
        service_id: service_id.unwrap_or_default(),
        destination_gid: destination.gid,
        source_gid: source.gid,
        dlid: destination.lid.into(),
        slid: source.lid.into(),
        flow: flow.unwrap_or_default(),
        traffic_class: traffic_class.unwrap_or_default(),
        reversible: REVERSIBLE,
        service: qos_class.unwrap_or_default() | level.unwrap_or_default(),
        mtu: MTU.best_within(query.given(component::MTU, asked.mtu))?,
        rate: RATE.best_within(query.given(component::RATE, asked.rate))?,
        lifetime: LIFETIME.best_within(query.given(component::LIFETIME, asked.lifetime))?,
        pkey: shared_pkey(source, destination, wanted_pkey)?.into(),
        ..PathRecord::new_zeroed()
    })
}

/// A P_Key with which the two ports can talk: at least one of them must be a full member.
fn shared_pkey(source: &PortInfo, destination: &PortInfo, wanted: Option<u16>) -> Option<u16> {
    let reaches = |own: u16| {
        let mut theirs = destination.valid_pkeys();
        theirs.any(|their| same_partition(own, their) && (own | their) & FULL_MEMBER != 0)
    };
    let is_wanted = |own: u16| wanted.is_none_or(|wanted| same_partition(own, wanted));
    let shared = source
        .valid_pkeys()
        .find(|&own| is_wanted(own) && reaches(own))?;
    Some(wanted.unwrap_or(shared))
}
