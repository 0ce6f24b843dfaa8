//! The messages of communication management: sections 12.6 and 12.11 of the specification.
//!
//! `local` and `remote` are as the sender sees them.

use ehca_driver::{Gid, Transport};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::administration::PathRecord;
use super::mad::Mad;
use crate::cm::event::Parameters;

const CLASS: u8 = 7;
const SEND: u8 = 3;

/// Why a connection is rejected.
pub(crate) mod reason {
    pub(crate) const TIMEOUT: u16 = 4;
    pub(crate) const INVALID_SERVICE_ID: u16 = 8;
    pub(crate) const INVALID_TRANSPORT: u16 = 9;
    pub(crate) const STALE_CONNECTION: u16 = 10;
    pub(crate) const INVALID_GID: u16 = 12;
    pub(crate) const INVALID_MTU: u16 = 26;
    pub(crate) const CONSUMER: u16 = 28;
}

/// How a service ID resolution ends.
pub(crate) mod status {
    pub(crate) const SUCCESS: u8 = 0;
    pub(crate) const UNSUPPORTED: u8 = 1;
    pub(crate) const REJECTED: u8 = 2;
}

/// Which message an MRA or a REJ is about, in the top bits of a byte.
pub(crate) mod about {
    pub(crate) const REQ: u8 = 0;
    pub(crate) const REP: u8 = 1 << 6;
    pub(crate) const OTHER: u8 = 2 << 6;
}

macro_rules! messages {
    ($($(#[$meta:meta])* $name:ident = $attribute:literal { $($members:tt)* })*) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
            #[repr(C)]
            pub(crate) struct $name { $($members)* }

            impl $name {
                pub(crate) fn into_mad(self, transaction: u64) -> Mad {
                    let mut mad = Mad::new(CLASS, SEND, $attribute, transaction);
                    mad.data = transmute!(self);
                    mad
                }
            }
        )*

        #[derive(Debug)]
        pub(crate) enum Message { $($name($name)),* }

        impl Message {
            pub(crate) fn parse(mad: &Mad) -> Option<Self> {
                match mad.attribute.get() {
                    _ if !mad.is_of(CLASS) || mad.method != SEND => None,
                    $($attribute => Some(Self::$name(transmute!(mad.data))),)*
                    _ => None,
                }
            }
        }
    };
}

messages! {
    /// Asks for a connection.
    Req = 0x10 {
        pub(crate) local_id: U32,
        reserved: U32,
        pub(crate) service_id: U64,
        pub(crate) guid: U64,
        reserved_and_qkey: U64,
        qp_and_responder_resources: U32,
        initiator_depth: U32,
        /// The remote response timeout (5 bits), the transport (2) and flow control (1).
        remote_timeout_and_transport: U32,
        /// The PSN (24 bits), the local response timeout (5) and the retry count (3).
        psn_and_retries: U32,
        pkey: U16,
        mtu_and_rnr_retries: u8,
        cm_retries_and_srq: u8,
        primary: ReqPath,
        alternate: ReqPath,
        pub(crate) private_data: [u8; 92],
    }
    /// Says that a message has arrived, and that the answer will take longer.
    Mra = 0x11 {
        pub(crate) ids: Ids,
        pub(crate) about: u8,
        /// In the top five bits.
        pub(crate) service_timeout: u8,
        private_data: [u8; 222],
    }
    /// Rejects a REQ or a REP.
    Rej = 0x12 {
        pub(crate) ids: Ids,
        about: u8,
        /// In the top seven bits.
        information_length: u8,
        pub(crate) reason: U16,
        information: [u8; 72],
        pub(crate) private_data: [u8; 148],
    }
    /// Accepts a request.
    Rep = 0x13 {
        pub(crate) ids: Ids,
        qkey: U32,
        qp: U32,
        end_to_end_context: U32,
        psn: U32,
        responder_resources: u8,
        initiator_depth: u8,
        /// The ACK delay (5 bits), whether failover is accepted (2) and flow control (1).
        delay_and_flow_control: u8,
        rnr_retries_and_srq: u8,
        guid: U64,
        pub(crate) private_data: [u8; 196],
    }
    /// Ready to use.
    Rtu = 0x14 { pub(crate) ids: Ids, private_data: [u8; 224] }
    /// Asks to disconnect.
    Dreq = 0x15 { pub(crate) ids: Ids, remote_qp: U32, private_data: [u8; 220] }
    /// Answers a DREQ.
    Drep = 0x16 { pub(crate) ids: Ids, private_data: [u8; 224] }
    /// Asks which queue pair takes a service's datagrams.
    SidrReq = 0x17 {
        pub(crate) request_id: U32,
        pub(crate) pkey: U16,
        reserved: U16,
        pub(crate) service_id: U64,
        pub(crate) private_data: [u8; 216],
    }
    /// Answers a SIDR_REQ.
    SidrRep = 0x18 {
        pub(crate) request_id: U32,
        pub(crate) status: u8,
        information_length_and_reserved: [u8; 3],
        qp: U32,
        service_id: U64,
        pub(crate) qkey: U32,
        information: [u8; 72],
        pub(crate) private_data: [u8; 136],
    }
}

/// The communication IDs, by which each end knows a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Ids {
    pub(crate) local: U32,
    pub(crate) remote: U32,
}

impl Ids {
    pub(crate) fn new(local: u32, remote: u32) -> Self {
        Self {
            local: local.into(),
            remote: remote.into(),
        }
    }

    pub(crate) fn reversed(self) -> Self {
        Self {
            local: self.remote,
            remote: self.local,
        }
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ReqPath {
    local_lid: U16,
    remote_lid: U16,
    local_gid: Gid,
    remote_gid: Gid,
    flow_label_and_rate: U32,
    traffic_class: u8,
    hop_limit: u8,
    /// The service level (4 bits), and whether the path stays in the subnet (1).
    service_level: u8,
    /// In the top five bits.
    ack_timeout: u8,
}

/// Private data, padded with zeros. `None` if it is too long.
fn padded<const N: usize>(data: &[u8]) -> Option<[u8; N]> {
    let mut padded = [0; N];
    padded.get_mut(..data.len())?.copy_from_slice(data);
    Some(padded)
}

/// A REQ's CM response timeout and its maximum CM retries.
#[derive(Clone, Copy)]
pub(crate) struct RetryPolicy {
    /// In InfiniBand's encoding: 4.096 µs times two to this power.
    pub(crate) response_timeout: u8,
    pub(crate) retries: u8,
}

impl Req {
    /// The caller fills in the communication ID and the GUID.
    pub(crate) fn new(
        path: &PathRecord,
        transport: Transport,
        own: &Parameters,
        psn: u32,
        retry_policy: RetryPolicy,
    ) -> Option<Self> {
        let reliable = transport == Transport::Rc;
        let if_reliable = |value: u8| if reliable { value } else { 0 };
        let timeout = u32::from(retry_policy.response_timeout) << 3;
        let flags = u32::from(!reliable) << 1 | u32::from(own.flow_control);
        let retries = u32::from(if_reliable(own.retry_count.min(7)));
        Some(Self {
            service_id: path.service_id,
            qp_and_responder_resources: (own.qp << 8 | u32::from(own.responder_resources)).into(),
            initiator_depth: u32::from(own.initiator_depth).into(),
            remote_timeout_and_transport: (timeout | flags).into(),
            psn_and_retries: (psn << 8 | timeout | retries).into(),
            pkey: path.pkey,
            mtu_and_rnr_retries: path.mtu() << 4 | if_reliable(own.rnr_retry_count.min(7)),
            cm_retries_and_srq: retry_policy.retries << 4 | u8::from(own.has_srq) << 3,
            primary: ReqPath {
                local_lid: path.slid,
                remote_lid: path.dlid,
                local_gid: path.source_gid,
                remote_gid: path.destination_gid,
                flow_label_and_rate: (path.flow_label() << 12 | u32::from(path.rate())).into(),
                traffic_class: path.traffic_class,
                hop_limit: path.hop_limit(),
                service_level: path.service_level() << 4 | u8::from(path.hop_limit() <= 1) << 3,
                ack_timeout: path.ack_timeout() << 3,
            },
            private_data: padded(&own.private_data)?,
            ..Self::new_zeroed()
        })
    }

    pub(crate) fn transport(&self) -> Option<Transport> {
        [Transport::Rc, Transport::Uc]
            .get(self.remote_timeout_and_transport.get() as usize >> 1 & 3)
            .copied()
    }

    /// The first PSN that the sender expects.
    pub(crate) fn psn(&self) -> u32 {
        self.psn_and_retries.get() >> 8
    }

    /// How long the sender takes to answer, and how often to ask it.
    pub(crate) fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy {
            response_timeout: self.psn_and_retries.get() as u8 >> 3,
            retries: self.cm_retries_and_srq >> 4,
        }
    }

    /// The sender's parameters, as the receiver sees them: what one end initiates, the other responds to.
    pub(crate) fn parameters(&self) -> Parameters {
        Parameters {
            qp: self.qp_and_responder_resources.get() >> 8,
            qkey: 0,
            has_srq: self.cm_retries_and_srq & 1 << 3 != 0,
            responder_resources: self.initiator_depth.get() as u8,
            initiator_depth: self.qp_and_responder_resources.get() as u8,
            flow_control: self.remote_timeout_and_transport.get() & 1 != 0,
            retry_count: self.psn_and_retries.get() as u8 & 7,
            rnr_retry_count: self.mtu_and_rnr_retries & 7,
            private_data: self.private_data.into(),
        }
    }

    /// The path back to the sender.
    pub(crate) fn reverse_path(&self) -> PathRecord {
        let there = &self.primary;
        let (flow, lifetime) = (there.flow_label_and_rate.get(), there.ack_timeout >> 3);
        let mtu = self.mtu_and_rnr_retries >> 4;
        let mut back = PathRecord::with_limits(mtu, flow as u8, lifetime.saturating_sub(1));
        (back.service_id, back.pkey) = (self.service_id, self.pkey);
        (back.source_gid, back.destination_gid) = (there.remote_gid, there.local_gid);
        (back.slid, back.dlid) = (there.remote_lid, there.local_lid);
        back.flow.set(flow >> 12 << 8 | u32::from(there.hop_limit));
        back.traffic_class = there.traffic_class;
        back.service.set((there.service_level >> 4).into());
        back
    }
}

impl Rep {
    pub(crate) fn new(ids: Ids, guid: u64, own: &Parameters, psn: u32) -> Option<Self> {
        Some(Self {
            ids,
            qp: (own.qp << 8).into(),
            psn: (psn << 8).into(),
            responder_resources: own.responder_resources,
            initiator_depth: own.initiator_depth,
            delay_and_flow_control: own.flow_control.into(),
            rnr_retries_and_srq: own.rnr_retry_count.min(7) << 5 | u8::from(own.has_srq) << 4,
            guid: guid.into(),
            private_data: padded(&own.private_data)?,
            ..Self::new_zeroed()
        })
    }

    /// The first PSN that the sender expects.
    pub(crate) fn psn(&self) -> u32 {
        self.psn.get() >> 8
    }

    /// The sender's parameters, as the receiver sees them.
    pub(crate) fn parameters(&self) -> Parameters {
        Parameters {
            qp: self.qp.get() >> 8,
            has_srq: self.rnr_retries_and_srq & 1 << 4 != 0,
            responder_resources: self.initiator_depth,
            initiator_depth: self.responder_resources,
            flow_control: self.delay_and_flow_control & 1 != 0,
            rnr_retry_count: self.rnr_retries_and_srq >> 5,
            private_data: self.private_data.into(),
            ..Parameters::default()
        }
    }
}

impl Mra {
    pub(crate) fn new(ids: Ids, about: u8, service_timeout: u8) -> Self {
        Self {
            ids,
            about,
            service_timeout: service_timeout << 3,
            ..Self::new_zeroed()
        }
    }
}

impl Rej {
    pub(crate) fn new(ids: Ids, about: u8, reason: u16) -> Self {
        Self {
            ids,
            about,
            reason: reason.into(),
            ..Self::new_zeroed()
        }
    }

    /// Withdraws a request. We lack the receiver's communication ID, so the REJ carries our GUID for it to
    /// find the request by.
    pub(crate) fn withdrawal(ids: Ids, guid: u64) -> Self {
        let mut rej = Self::new(ids, about::OTHER, reason::TIMEOUT);
        rej.information_length = 8 << 1;
        rej.information[..8].copy_from_slice(&guid.to_be_bytes());
        rej
    }

    pub(crate) fn carrying(self, private_data: &[u8]) -> Option<Self> {
        Some(Self {
            private_data: padded(private_data)?,
            ..self
        })
    }
}

impl Rtu {
    pub(crate) fn new(ids: Ids) -> Self {
        Self {
            ids,
            ..Self::new_zeroed()
        }
    }
}

impl Dreq {
    pub(crate) fn new(ids: Ids, remote_qp: u32) -> Self {
        Self {
            ids,
            remote_qp: (remote_qp << 8).into(),
            ..Self::new_zeroed()
        }
    }

    pub(crate) fn remote_qp(&self) -> u32 {
        self.remote_qp.get() >> 8
    }
}

impl Drep {
    pub(crate) fn new(ids: Ids) -> Self {
        Self {
            ids,
            ..Self::new_zeroed()
        }
    }
}

impl SidrReq {
    /// The caller fills in the request's ID.
    pub(crate) fn new(path: &PathRecord, private_data: &[u8]) -> Option<Self> {
        Some(Self {
            pkey: path.pkey,
            service_id: path.service_id,
            private_data: padded(private_data)?,
            ..Self::new_zeroed()
        })
    }
}

impl SidrRep {
    pub(crate) fn new(request_id: u32, service_id: u64, status: u8) -> Self {
        Self {
            request_id: request_id.into(),
            status,
            service_id: service_id.into(),
            ..Self::new_zeroed()
        }
    }

    pub(crate) fn carrying(self, own: &Parameters) -> Option<Self> {
        Some(Self {
            qp: (own.qp << 8).into(),
            qkey: own.qkey.into(),
            private_data: padded(&own.private_data)?,
            ..self
        })
    }

    pub(crate) fn qp(&self) -> u32 {
        self.qp.get() >> 8
    }
}
