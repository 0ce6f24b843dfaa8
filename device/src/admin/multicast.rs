//! Multicast groups and their members.

use std::collections::{BTreeMap, BTreeSet};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::mad::Refusal;
use super::query::{FULL_MEMBER, PortInfo, Query, same_partition};
use super::selector::{LIFETIME, MTU, RATE};
use crate::agent::port_info::MULTICAST_LIDS;

/// Bits of the component mask. A bounded quantity has two: the selector's and the value's.
mod component {
    pub(super) const MGID: u64 = 1;
    pub(super) const PORT_GID: u64 = 1 << 1;
    pub(super) const QKEY: u64 = 1 << 2;
    pub(super) const MLID: u64 = 1 << 3;
    pub(super) const MTU: u64 = 3 << 4;
    pub(super) const TRAFFIC_CLASS: u64 = 1 << 6;
    pub(super) const PKEY: u64 = 1 << 7;
    pub(super) const RATE: u64 = 3 << 8;
    pub(super) const LIFETIME: u64 = 3 << 10;
    pub(super) const SERVICE_LEVEL: u64 = 1 << 12;
    pub(super) const FLOW_LABEL: u64 = 1 << 13;
    pub(super) const HOP_LIMIT: u64 = 1 << 14;
    pub(super) const JOIN_STATE: u64 = 1 << 16;

    pub(super) const TO_CREATE: u64 = QKEY | PKEY | SERVICE_LEVEL | FLOW_LABEL | TRAFFIC_CLASS;
}

/// The most groups that one port can be in, so that no guest uses up the MLIDs alone.
pub(super) const GROUPS_PER_PORT: usize = 1024;
/// The join states that create a group and keep it alive: full member, and send-only full member.
const FULL_JOIN_STATES: u8 = 0b1001;
const IPOIB_QKEY: u32 = 0x0b1b;
/// ff12:401b:PKEY::ffff:ffff, from RFC 4391.
const IPOIB_BROADCAST: u128 = 0xff12_401b << 96 | 0xffff_ffff;
/// ff12:a01b::MLID, for a creator that leaves the choice to us.
const ASSIGNED_MGIDS: u128 = 0xff12_a01b << 96;

type Gid = [u8; 16];

/// An MCMemberRecord, padded to a multiple of 8 bytes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct MemberRecord {
    pub(super) mgid: Gid,
    port_gid: Gid,
    qkey: U32,
    pub(super) mlid: U16,
    mtu: u8,
    traffic_class: u8,
    pkey: U16,
    rate: u8,
    lifetime: u8,
    /// Service level (4 bits), flow label (20) and hop limit (8).
    flow: U32,
    scope_and_join_state: u8,
    proxy_and_reserved: [u8; 7],
}

impl MemberRecord {
    fn join_state(&self) -> u8 {
        self.scope_and_join_state & 0xf
    }

    /// Whether this group has the attributes that the query asks for.
    fn satisfies(&self, query: &Query<Self>) -> bool {
        let asked = &query.record;
        let allows_flow = |part, bits: u32| query.allows(part, asked.flow & bits, self.flow & bits);
        let (asked_class, class) = (asked.traffic_class, self.traffic_class);
        query.allows(component::MGID, asked.mgid, self.mgid)
            && query.allows(component::QKEY, asked.qkey, self.qkey)
            && query.allows(component::MLID, asked.mlid, self.mlid)
            && query.allows(component::TRAFFIC_CLASS, asked_class, class)
            && (!query.has(component::PKEY) || same_partition(asked.pkey.get(), self.pkey.get()))
            && allows_flow(component::SERVICE_LEVEL, 0xf000_0000)
            && allows_flow(component::FLOW_LABEL, 0x0fff_ff00)
            && allows_flow(component::HOP_LIMIT, 0x0000_00ff)
            && MTU.is_within(self.mtu, query.given(component::MTU, asked.mtu))
            && RATE.is_within(self.rate, query.given(component::RATE, asked.rate))
            && LIFETIME.is_within(
                self.lifetime,
                query.given(component::LIFETIME, asked.lifetime),
            )
    }

    /// The attributes of the group that `query` would create, if the subnet can give them.
    fn proposed(query: &Query<Self>) -> Option<Self> {
        let asked = &query.record;
        let hop_limit = query.given(component::HOP_LIMIT, asked.flow & 0xff);
        Some(Self {
            mgid: query.given(component::MGID, asked.mgid).unwrap_or_default(),
            qkey: asked.qkey,
            traffic_class: asked.traffic_class,
            pkey: asked.pkey,
            flow: asked.flow & !0xff | hop_limit.unwrap_or_default(),
            mtu: MTU.best_within(query.given(component::MTU, asked.mtu))?,
            rate: RATE.best_within(query.given(component::RATE, asked.rate))?,
            lifetime: LIFETIME.best_within(query.given(component::LIFETIME, asked.lifetime))?,
            ..Self::new_zeroed()
        })
    }

    fn ipoib_broadcast(pkey: u16) -> Self {
        Self {
            mgid: (IPOIB_BROADCAST | u128::from(pkey) << 80).to_be_bytes(),
            qkey: IPOIB_QKEY.into(),
            pkey: pkey.into(),
            mtu: MTU.best(),
            rate: RATE.best(),
            lifetime: LIFETIME.best(),
            ..Self::new_zeroed()
        }
    }

    /// This group's record for one port. The scope is the MGID's.
    fn for_member(&self, port_gid: Gid, join_state: u8) -> Self {
        Self {
            port_gid,
            scope_and_join_state: self.mgid[1] << 4 | join_state,
            ..*self
        }
    }
}

pub(super) struct Group {
    pub(super) record: MemberRecord,
    /// Each member's join state, by LID.
    pub(super) members: BTreeMap<u16, u8>,
    /// An IPoIB broadcast group, which lasts for as long as its partition.
    pub(super) standing: bool,
}

#[derive(Default)]
pub(super) struct Groups {
    pub(super) by_mgid: BTreeMap<Gid, Group>,
    pub(super) mlids: BTreeSet<u16>,
    pub(super) last_mlid: u16,
}

impl Groups {
    /// The groups that match; with a port GID, that port's memberships.
    pub(super) fn find(
        &mut self,
        query: &Query<MemberRecord>,
        ports: &[PortInfo],
    ) -> impl Iterator<Item = MemberRecord> {
        self.follow_partitions(ports);
        let port_gid = query.given(component::PORT_GID, query.record.port_gid);
        let port = ports.iter().find(move |port| Some(port.gid) == port_gid);
        let groups = self.by_mgid.values();
        groups
            .filter(|group| group.record.satisfies(query))
            .filter_map(move |group| {
                let join_state = match port_gid {
                    Some(_) => *group.members.get(&port?.lid)?,
                    None => 0,
                };
                let port_gid = port_gid.unwrap_or_default();
                Some(group.record.for_member(port_gid, join_state))
            })
    }

    /// Adds to the port's join state, and creates the group if need be.
    pub(super) fn join(
        &mut self,
        query: &Query<MemberRecord>,
        port: &PortInfo,
        ports: &[PortInfo],
    ) -> Result<MemberRecord, Refusal> {
        let join_state = requested_state(query, port)?;
        self.follow_partitions(ports);
        let mgid = query.given(component::MGID, query.record.mgid);
        let is_member = |group: &&Group| group.members.contains_key(&port.lid);
        let others = self.by_mgid.values().filter(is_member);
        let others = others.filter(|group| Some(group.record.mgid) != mgid);
        if others.count() >= GROUPS_PER_PORT {
            return Err(Refusal::NoResources);
        }

        let group = match mgid.and_then(|mgid| self.by_mgid.get_mut(&mgid)) {
            Some(group) => {
                let record = &group.record;
                if !record.satisfies(query) || !port.is_in_partition(record.pkey.get()) {
                    return Err(Refusal::InvalidRequest);
                }
                group
            }
            None => self.create(query, port)?,
        };
        let state = group.members.entry(port.lid).or_default();
        *state |= join_state;
        Ok(group.record.for_member(port.gid, *state))
    }

    /// Takes from the port's join state. The reply says which bits went.
    pub(super) fn leave(
        &mut self,
        query: &Query<MemberRecord>,
        port: &PortInfo,
    ) -> Result<MemberRecord, Refusal> {
        let leaving = requested_state(query, port)?;
        let mgid = query.given(component::MGID, &query.record.mgid);
        let mgid = mgid.ok_or(Refusal::InsufficientComponents)?;
        let group = self.by_mgid.get_mut(mgid).ok_or(Refusal::InvalidRequest)?;
        let held = group.members.get(&port.lid).copied().unwrap_or_default();
        if held & leaving == 0 {
            return Err(Refusal::InvalidRequest);
        }
        match held & !leaving {
            0 => group.members.remove(&port.lid),
            rest => group.members.insert(port.lid, rest),
        };
        let reply = group.record.for_member(port.gid, held & leaving);
        self.remove_deserted();
        Ok(reply)
    }

    pub(super) fn port_left(&mut self, lid: u16) {
        for group in self.by_mgid.values_mut() {
            group.members.remove(&lid);
        }
        self.remove_deserted();
    }

    fn create(
        &mut self,
        query: &Query<MemberRecord>,
        port: &PortInfo,
    ) -> Result<&mut Group, Refusal> {
        if query.record.join_state() & FULL_JOIN_STATES == 0 {
            return Err(Refusal::InvalidRequest);
        }
        if !query.has(component::TO_CREATE) {
            return Err(Refusal::InsufficientComponents);
        }
        let record = MemberRecord::proposed(query)
            .filter(|record| port.is_in_partition(record.pkey.get()))
            .ok_or(Refusal::InvalidRequest)?;
        let mgid = u128::from_be_bytes(record.mgid);
        if mgid != 0 && (record.mgid[0] != 0xff || mgid >> 16 == ASSIGNED_MGIDS >> 16) {
            return Err(Refusal::InvalidGid);
        }
        self.add(record).ok_or(Refusal::NoResources)
    }

    /// Gives a new group its MLID. They are taken in turn, so that a stale one rarely has an owner.
    fn add(&mut self, mut record: MemberRecord) -> Option<&mut Group> {
        if self.mlids.len() == MULTICAST_LIDS.len() {
            return None;
        }
        let later = (self.last_mlid + 1).max(*MULTICAST_LIDS.start())..=*MULTICAST_LIDS.end();
        let mlid = later
            .chain(MULTICAST_LIDS)
            .find(|&mlid| self.mlids.insert(mlid))?;
        self.last_mlid = mlid;
        record.mlid.set(mlid);
        if record.mgid == Gid::default() {
            record.mgid = (ASSIGNED_MGIDS | u128::from(mlid)).to_be_bytes();
        }
        Some(self.by_mgid.entry(record.mgid).or_insert(Group {
            record,
            members: BTreeMap::new(),
            standing: false,
        }))
    }

    /// Keeps an IPoIB broadcast group standing for each partition in use, and for no other.
    fn follow_partitions(&mut self, ports: &[PortInfo]) {
        for group in self.by_mgid.values_mut() {
            group.standing = false;
        }
        for pkey in ports.iter().flat_map(PortInfo::valid_pkeys) {
            let record = MemberRecord::ipoib_broadcast(pkey | FULL_MEMBER);
            if let Some(group) = self.by_mgid.get_mut(&record.mgid) {
                group.standing = true;
            } else if let Some(group) = self.add(record) {
                group.standing = true;
            }
        }
        self.remove_deserted();
    }

    pub(super) fn remove_deserted(&mut self) {
        self.by_mgid.retain(|_, group| {
            let is_full = |state: &u8| state & FULL_JOIN_STATES != 0;
            let alive = group.standing || group.members.values().any(is_full);
            if !alive {
                self.mlids.remove(&group.record.mlid.get());
            }
            alive
        });
    }
}

/// The join state of a join or a leave, which a port may ask only for itself.
fn requested_state(query: &Query<MemberRecord>, port: &PortInfo) -> Result<u8, Refusal> {
    if !query.has(component::PORT_GID | component::JOIN_STATE) {
        return Err(Refusal::InsufficientComponents);
    }
    if query.record.port_gid != port.gid || query.record.join_state() == 0 {
        return Err(Refusal::InvalidRequest);
    }
    Ok(query.record.join_state())
}
