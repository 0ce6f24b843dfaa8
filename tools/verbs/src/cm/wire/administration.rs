//! Requests to the subnet administrator: chapter 15 of the specification.

use ehca_driver::{Gid, GlobalRoute, Path};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::mad::Mad;

const CLASS: u8 = 3;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const DELETE: u8 = 0x15;
const RESPONSE: u8 = 0x80;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;
/// Where the component mask lies in a datagram's data. The record follows it.
const MASK_OFFSET: usize = 24;
const RECORD_OFFSET: usize = MASK_OFFSET + 8;

/// The top two bits of an MTU, a rate or a lifetime are a selector.
const VALUE: u8 = 0x3f;
const EXACTLY: u8 = 2 << 6;
/// Reversible, and one path.
const ONE_REVERSIBLE: u8 = 0x81;

fn request(method: u8, attribute: u16, mask: u64, record: &[u8]) -> Mad {
    let mut mad = Mad::new(CLASS, method, attribute, 0);
    mad.data[MASK_OFFSET..RECORD_OFFSET].copy_from_slice(&mask.to_be_bytes());
    mad.data[RECORD_OFFSET..][..record.len()].copy_from_slice(record);
    mad
}

impl Mad {
    pub(crate) fn is_sa_reply(&self) -> bool {
        self.is_of(CLASS) && self.method & RESPONSE != 0
    }

    pub(crate) fn record<R: FromBytes>(&self) -> R {
        R::read_from_prefix(&self.data[RECORD_OFFSET..])
            .expect("a record fits a datagram")
            .0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PathRecord {
    pub(crate) service_id: U64,
    pub(crate) destination_gid: Gid,
    pub(crate) source_gid: Gid,
    pub(crate) dlid: U16,
    pub(crate) slid: U16,
    /// Reserved (4 bits), flow label (20) and hop limit (8).
    pub(super) flow: U32,
    pub(super) traffic_class: u8,
    reversible_and_count: u8,
    pub(crate) pkey: U16,
    /// QoS class (12 bits) and service level (4).
    pub(super) service: U16,
    mtu: u8,
    rate: u8,
    lifetime: u8,
    preference_and_reserved: [u8; 7],
}

impl PathRecord {
    pub(super) fn with_limits(mtu: u8, rate: u8, lifetime: u8) -> Self {
        Self {
            reversible_and_count: ONE_REVERSIBLE,
            mtu: EXACTLY | mtu & VALUE,
            rate: EXACTLY | rate & VALUE,
            lifetime: EXACTLY | lifetime & VALUE,
            ..Self::new_zeroed()
        }
    }

    /// The path to an IP address, which no administrator knows. See Linux's `cma_resolve_iboe_route`.
    pub(crate) fn over_ip(gids: [Gid; 2], pkey: u16, mtu: u8, traffic_class: u8) -> Self {
        const PERMISSIVE_LID: u16 = 0xffff;
        const RATE_20_GBPS: u8 = 6;
        // It gives an ACK timeout of 0.27 s.
        const LIFETIME: u8 = 15;
        Self {
            source_gid: gids[0],
            destination_gid: gids[1],
            slid: PERMISSIVE_LID.into(),
            dlid: PERMISSIVE_LID.into(),
            flow: u32::from(crate::ethernet::HOP_LIMIT).into(),
            traffic_class,
            pkey: pkey.into(),
            ..Self::with_limits(mtu, RATE_20_GBPS, LIFETIME)
        }
    }

    /// Asks for one path, with the components of Linux's `cma_query_ib_route`.
    pub(crate) fn query(gids: [Gid; 2], pkey: u16, service_id: u64, type_of_service: u8) -> Mad {
        const SERVICE_ID_AND_GIDS: u64 = 0xf;
        const REVERSIBLE_COUNT_PKEY_AND_QOS_CLASS: u64 = 0xf << 11;
        let record = Self {
            service_id: service_id.into(),
            source_gid: gids[0],
            destination_gid: gids[1],
            reversible_and_count: ONE_REVERSIBLE,
            pkey: pkey.into(),
            service: (u16::from(type_of_service) << 4).into(),
            ..Self::new_zeroed()
        };
        let mask = SERVICE_ID_AND_GIDS | REVERSIBLE_COUNT_PKEY_AND_QOS_CLASS;
        request(GET, PATH_RECORD, mask, record.as_bytes())
    }

    pub(crate) fn mtu(&self) -> u8 {
        self.mtu & VALUE
    }

    pub(super) fn rate(&self) -> u8 {
        self.rate & VALUE
    }

    /// The exponent of a round trip's time: twice a packet's lifetime.
    pub(crate) fn ack_timeout(&self) -> u8 {
        ((self.lifetime & VALUE) + 1).min(31)
    }

    pub(super) fn flow_label(&self) -> u32 {
        self.flow.get() >> 8 & 0xf_ffff
    }

    pub(super) fn hop_limit(&self) -> u8 {
        self.flow.get() as u8
    }

    pub(super) fn service_level(&self) -> u8 {
        self.service.get() as u8 & 0xf
    }

    /// A path that stays in the subnet has no global route.
    pub(crate) fn path(&self) -> Path {
        let route = GlobalRoute {
            destination: self.destination_gid,
            source_index: 0,
            traffic_class: self.traffic_class,
            flow_label: self.flow_label(),
            hop_limit: self.hop_limit(),
        };
        Path {
            service_level: self.service_level(),
            grh: (route.hop_limit > 0).then_some(route),
            ..Path::to(self.dlid.get())
        }
    }
}

pub(crate) const FULL_MEMBER: u8 = 1;
pub(crate) const SEND_ONLY_FULL_MEMBER: u8 = 8;

/// An MCMemberRecord.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct MemberRecord {
    pub(crate) mgid: Gid,
    port_gid: Gid,
    pub(crate) qkey: U32,
    pub(crate) mlid: U16,
    mtu: u8,
    traffic_class: u8,
    pkey: U16,
    rate: u8,
    lifetime: u8,
    /// Service level (4 bits), flow label (20) and hop limit (8).
    flow: U32,
    scope_and_join_state: u8,
    reserved: [u8; 3],
}

/// One port's membership of one multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Member {
    pub(crate) mgid: Gid,
    pub(crate) port_gid: Gid,
    pub(crate) join_state: u8,
}

impl Member {
    /// The component mask for MGID, port GID and join state.
    const MASK: u64 = 3 | 1 << 16;

    fn record(&self) -> MemberRecord {
        MemberRecord {
            mgid: self.mgid,
            port_gid: self.port_gid,
            scope_and_join_state: self.join_state,
            ..MemberRecord::new_zeroed()
        }
    }

    /// Joins a group that must exist.
    pub(crate) fn join(&self) -> Mad {
        request(SET, MEMBER_RECORD, Self::MASK, self.record().as_bytes())
    }

    pub(crate) fn join_or_create(&self, qkey: u32, pkey: u16) -> Mad {
        // Q_Key, traffic class, P_Key, service level and flow label.
        const TO_CREATE: u64 = 1 << 2 | 3 << 6 | 3 << 12;
        let record = MemberRecord {
            qkey: qkey.into(),
            pkey: pkey.into(),
            ..self.record()
        };
        request(
            SET,
            MEMBER_RECORD,
            Self::MASK | TO_CREATE,
            record.as_bytes(),
        )
    }

    pub(crate) fn leave(&self) -> Mad {
        request(DELETE, MEMBER_RECORD, Self::MASK, self.record().as_bytes())
    }
}

impl MemberRecord {
    pub(crate) fn path(&self) -> Path {
        let flow = self.flow.get();
        Path {
            service_level: (flow >> 28) as u8,
            grh: Some(GlobalRoute {
                destination: self.mgid,
                source_index: 0,
                traffic_class: self.traffic_class,
                flow_label: flow >> 8 & 0xf_ffff,
                hop_limit: flow as u8,
            }),
            ..Path::to(self.mlid.get())
        }
    }
}
