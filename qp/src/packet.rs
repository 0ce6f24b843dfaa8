//! One packet's headers as a flat structure: the view that traces give, and that `wire` encodes.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::{Answer, Atomic, Body, Burst, Extra, Header, Psn, Request, Response, Service, Sge};

/// The transport service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Transport {
    /// Reliable connected.
    #[default]
    Rc,
    /// Unreliable connected.
    Uc,
    /// Unreliable datagram.
    Ud,
}

/// What a packet does, apart from its place in the message.
// Recordings hold these by position, so new ones go last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub enum Kind {
    #[default]
    Send,
    Write,
    ReadRequest,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
    CompareSwap,
    FetchAdd,
}

impl Kind {
    /// The kind of a packet with this body.
    #[doc(hidden)]
    #[inline]
    pub fn of(body: &Body) -> Self {
        match body {
            Body::Request(Request::Send { .. }) => Self::Send,
            Body::Request(Request::Write { .. }) => Self::Write,
            Body::Request(Request::Read { .. }) => Self::ReadRequest,
            Body::Request(Request::Atomic { operation, .. }) => match operation {
                Atomic::CompareSwap { .. } => Self::CompareSwap,
                Atomic::FetchAdd { .. } => Self::FetchAdd,
            },
            Body::Response(response) => match response.answer {
                Answer::Acknowledge => Self::Acknowledge,
                Answer::Read => Self::ReadResponse,
                Answer::Atomic { .. } => Self::AtomicAcknowledge,
            },
        }
    }

    /// Whether a responder sends it.
    #[inline]
    pub fn is_response(self) -> bool {
        matches!(
            self,
            Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge
        )
    }
}

/// The global route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "InfiniBand's own names")]
pub struct Grh {
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub source_gid: [u8; 16],
    pub destination_gid: [u8; 16],
}

/// The syndrome of the ACK extended header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[serde(rename_all = "snake_case")]
pub enum Syndrome {
    /// Done. It is sent without end-to-end credits.
    #[default]
    Ack,
    /// Receiver not ready, with the timer code to wait for.
    Rnr(u8),
    /// A packet is missing.
    SequenceError,
    /// The rules forbid the request.
    InvalidRequest,
    /// A bad key, address or right.
    AccessError,
    /// The responder failed.
    OperationError,
}

/// One packet, or a burst: a run of consecutive packets of one message.
///
/// A member that the opcode has no header for is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Packet {
    /// The source LID.
    pub slid: u16,
    /// The destination LID.
    pub dlid: u16,
    /// The service level.
    pub service_level: u8,
    /// The global route header.
    pub grh: Option<Grh>,
    /// The transport service.
    pub transport: Transport,
    /// What it does.
    pub kind: Kind,
    /// It starts its message. Set, with `last`, for every kind that has only one packet.
    pub first: bool,
    /// It ends its message.
    pub last: bool,
    /// The solicited-event bit.
    pub solicited: bool,
    /// The MigReq bit: the sender is in the migrated state.
    pub migrated: bool,
    /// The AckReq bit.
    pub ack_request: bool,
    /// The partition key.
    pub pkey: u16,
    /// The destination queue pair.
    pub destination_qp: u32,
    /// The sequence number; of a burst, the first.
    pub psn: Psn,
    /// The virtual address of an RDMA or atomic request.
    pub address: u64,
    /// The R_Key of an RDMA or atomic request.
    pub rkey: u32,
    /// The whole length of an RDMA request.
    pub dma_length: u32,
    /// An atomic request's value to swap in or add; an atomic acknowledgement's original value.
    pub operand: u64,
    /// A compare-and-swap's value to compare.
    pub compare: u64,
    /// A response's syndrome.
    pub syndrome: Syndrome,
    /// A response's message sequence number.
    pub msn: u32,
    /// A datagram's Q_Key.
    pub qkey: u32,
    /// A datagram's source queue pair.
    pub source_qp: u32,
    /// Immediate data.
    pub immediate: Option<u32>,
    /// The R_Key that an RC send has its receiver invalidate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invalidate: Option<u32>,
    /// Bytes of payload.
    pub length: u32,
    /// In a burst, the payload of each packet but the last. 0 in a single packet.
    pub burst_mtu: u32,
}

impl Packet {
    /// How many packets this stands for.
    #[inline]
    pub fn count(&self) -> u32 {
        if self.burst_mtu == 0 {
            1
        } else {
            self.length.div_ceil(self.burst_mtu)
        }
    }

    /// Whether it is a RoCE packet. That has no LIDs, and its GRH stands for the IP header.
    #[inline]
    pub fn is_on_ethernet(&self) -> bool {
        (self.slid, self.dlid) == (0, 0) && self.grh.is_some()
    }

    /// `invalidate`, if the packet is of a kind that has it.
    pub(crate) fn key_to_invalidate(&self) -> Option<u32> {
        let is_send_end =
            (self.transport, self.kind, self.last) == (Transport::Rc, Kind::Send, true);
        (self.invalidate).filter(|_| is_send_end && self.immediate.is_none())
    }

    /// The view of a burst.
    #[doc(hidden)]
    pub fn new(header: &Header, burst: &Burst) -> Self {
        let mut packet = Self {
            slid: header.slid,
            dlid: header.dlid,
            service_level: header.service_level,
            grh: header.grh,
            transport: header.service.transport(),
            kind: Kind::of(&burst.body),
            first: burst.first,
            last: burst.last,
            solicited: burst.solicited,
            migrated: header.migrated,
            ack_request: burst.ack_request,
            pkey: header.pkey,
            destination_qp: header.destination_qp,
            psn: burst.psn,
            length: burst.payload.length,
            burst_mtu: if burst.packets > 1 { burst.mtu } else { 0 },
            ..Self::default()
        };
        if let Service::Ud { qkey, source_qp } = header.service {
            (packet.qkey, packet.source_qp) = (qkey, source_qp);
        }
        match burst.body {
            Body::Request(request) => packet.show_request(request),
            Body::Response(response) => packet.show_response(response),
        }
        packet
    }

    fn show_request(&mut self, request: Request) {
        let mut range = Sge::default();
        match request {
            Request::Send { extra } => match extra {
                Extra::None => {}
                Extra::Immediate(data) => self.immediate = Some(data),
                Extra::Invalidate(key) => self.invalidate = Some(key),
            },
            Request::Write { target, immediate } => {
                self.immediate = immediate;
                if self.first {
                    range = target;
                }
            }
            Request::Read { source } => range = source,
            Request::Atomic {
                address,
                key,
                operation,
            } => {
                (range.address, range.key) = (address, key);
                (self.operand, self.compare) = match operation {
                    Atomic::CompareSwap { compare, swap } => (swap, compare),
                    Atomic::FetchAdd { add } => (add, 0),
                };
            }
        }
        (self.address, self.rkey, self.dma_length) = (range.address, range.key, range.length);
    }

    fn show_response(&mut self, response: Response) {
        if self.first || self.last {
            (self.syndrome, self.msn) = (response.syndrome, response.msn);
        }
        self.operand = match response.answer {
            Answer::Atomic { original } => original,
            Answer::Acknowledge | Answer::Read => 0,
        };
    }

    /// The packet as the transport takes it. Its payload starts at the first byte of its source.
    #[doc(hidden)]
    pub fn parts(&self) -> (Header, Burst) {
        let (address, key, immediate) = (self.address, self.rkey, self.immediate);
        let range = Sge {
            address,
            key,
            length: self.dma_length,
        };
        let atomic = |operation| {
            Body::Request(Request::Atomic {
                address,
                key,
                operation,
            })
        };
        let response = |answer| {
            Body::Response(Response {
                answer,
                syndrome: self.syndrome,
                msn: self.msn,
            })
        };
        let (operand, compare) = (self.operand, self.compare);
        let body = match self.kind {
            Kind::Send => Body::Request(Request::Send {
                extra: (self.key_to_invalidate()).map_or(immediate.into(), Extra::Invalidate),
            }),
            Kind::Write => Body::Request(Request::Write {
                target: range,
                immediate,
            }),
            Kind::ReadRequest => Body::Request(Request::Read { source: range }),
            Kind::CompareSwap => atomic(Atomic::CompareSwap {
                compare,
                swap: operand,
            }),
            Kind::FetchAdd => atomic(Atomic::FetchAdd { add: operand }),
            Kind::Acknowledge => response(Answer::Acknowledge),
            Kind::ReadResponse => response(Answer::Read),
            Kind::AtomicAcknowledge => response(Answer::Atomic { original: operand }),
        };
        let mut burst = Burst {
            packets: self.count(),
            mtu: self.burst_mtu,
            first: self.first,
            last: self.last,
            solicited: self.solicited,
            ack_request: self.ack_request,
            ..Burst::only(self.psn, body)
        };
        burst.payload.length = self.length;
        let header = Header {
            slid: self.slid,
            dlid: self.dlid,
            service_level: self.service_level,
            grh: self.grh,
            service: match self.transport {
                Transport::Rc => Service::Rc,
                Transport::Uc => Service::Uc,
                Transport::Ud => Service::Ud {
                    qkey: self.qkey,
                    source_qp: self.source_qp,
                },
            },
            migrated: self.migrated,
            pkey: self.pkey,
            destination_qp: self.destination_qp,
        };
        (header, burst)
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?}", self.transport, self.kind)?;
        if matches!(self.kind, Kind::Send | Kind::Write | Kind::ReadResponse) {
            let place = [["middle", "last"], ["first", "only"]];
            let place = place[usize::from(self.first)][usize::from(self.last)];
            write!(f, " {place}, {} bytes", self.length)?;
        }
        if self.syndrome != Syndrome::Ack {
            write!(f, " {:?}", self.syndrome)?;
        }
        let (slid, dlid, qp, psn) = (self.slid, self.dlid, self.destination_qp, self.psn.get());
        let address = |gid| Ipv6Addr::from(gid).to_canonical();
        match self.grh.filter(|_| self.is_on_ethernet()) {
            Some(grh) => write!(
                f,
                ", {} to {}",
                address(grh.source_gid),
                address(grh.destination_gid)
            ),
            None => write!(f, ", LID {slid} to {dlid}"),
        }?;
        write!(f, ", QP {qp}, PSN {psn}")?;
        if let Some(key) = self.invalidate {
            write!(f, ", invalidates R_Key {key:#x}")?;
        }
        if self.first && self.kind != Kind::Send && !self.kind.is_response() {
            write!(f, ", address {:#x}, R_Key {:#x}", self.address, self.rkey)?;
        }
        Ok(())
    }
}
