//! The layout and the numbers of management datagrams.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub(super) const ADMINISTRATION_CLASS: u8 = 3;
/// The base version, and the administration class's.
pub(super) const VERSIONS: (u8, u8) = (1, 2);

pub(super) const DATA_SIZE: usize = 200;

pub(super) mod method {
    pub(crate) const GET: u8 = 0x01;
    pub(crate) const SET: u8 = 0x02;
    pub(crate) const SEND: u8 = 0x03;
    pub(crate) const TRAP: u8 = 0x05;
    pub(crate) const TRAP_REPRESS: u8 = 0x07;
    pub(crate) const GET_TABLE: u8 = 0x12;
    pub(crate) const DELETE: u8 = 0x15;
    pub(crate) const RESPONSE: u8 = 0x80;
}

pub(super) mod attribute {
    pub(crate) const CLASS_PORT_INFO: u16 = 0x01;
    pub(crate) const PATH_RECORD: u16 = 0x35;
    pub(crate) const MEMBER_RECORD: u16 = 0x38;
}

/// A reply's status, when it is not success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    BadVersion = 0x0004,
    UnsupportedMethod = 0x0008,
    UnsupportedAttribute = 0x000c,
    NoResources = 0x0100,
    InvalidRequest = 0x0200,
    NoRecords = 0x0300,
    TooManyRecords = 0x0400,
    InvalidGid = 0x0500,
    InsufficientComponents = 0x0600,
}

/// A management datagram. From `segment` on, the layout is the administration class's.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Mad {
    pub base_version: u8,
    pub class: u8,
    pub class_version: u8,
    pub method: u8,
    pub status: U16,
    class_specific: U16,
    pub transaction: U64,
    pub attribute: U16,
    reserved: U16,
    pub modifier: U32,
    segment: Segment,
    manager_key: U64,
    /// The distance between records, in 8-byte words.
    pub record_words: U16,
    reserved_too: U16,
    pub component_mask: U64,
    pub data: [u8; DATA_SIZE],
}

/// The header of the reliable multi-packet protocol (RMPP), in which tables travel.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Segment {
    version: u8,
    kind: u8,
    flags: u8,
    status: u8,
    number: U32,
    /// In an acknowledgement, the last segment that may be sent.
    payload_length: U32,
}

impl Segment {
    const DATA: u8 = 1;
    const ACTIVE: u8 = 0x01;
    const ACKNOWLEDGE: u8 = 2;
    const FIRST: u8 = 0x02;
    const LAST: u8 = 0x04;
    const NO_RESPONSE_TIME: u8 = 0xf8;
    /// The administration header counts as payload.
    const CLASS_HEADER_SIZE: usize = 20;

    /// Whether it acknowledges, stops or aborts a transfer.
    fn is_control(&self) -> bool {
        self.flags & Self::ACTIVE != 0 && self.kind != Self::DATA
    }
}

impl Mad {
    /// A successful reply that repeats the request's data, unless no reply is due.
    pub(super) fn reply(&self) -> Option<Self> {
        let method = match self.method {
            method::SEND | method::TRAP | method::TRAP_REPRESS | method::RESPONSE.. => return None,
            method::SET => method::GET,
            other => other,
        };
        let mut reply = Self {
            method: method | method::RESPONSE,
            status: U16::ZERO,
            ..*self
        };
        if self.class == ADMINISTRATION_CLASS {
            if self.segment.is_control() {
                return None;
            }
            reply.segment.zero();
            reply.manager_key.zero();
        }
        Some(reply)
    }

    /// Whether it acknowledges, stops or aborts a transfer.
    pub(super) fn is_control(&self) -> bool {
        self.class == ADMINISTRATION_CLASS && self.segment.is_control()
    }

    /// The last segment that has arrived, and the last that may be sent.
    pub(super) fn acknowledgement(&self) -> Option<(u32, u32)> {
        let segment = &self.segment;
        (segment.kind == Segment::ACKNOWLEDGE)
            .then(|| (segment.number.get(), segment.payload_length.get()))
    }

    /// The segment with this number, from 1, of a table of `records` with these headers.
    pub(super) fn segment_of(&self, records: &[u8], number: u32) -> Self {
        let segments = records.len().div_ceil(DATA_SIZE).max(1);
        let part = records
            .chunks(DATA_SIZE)
            .nth(number as usize - 1)
            .unwrap_or_default();
        let whole = segments * Segment::CLASS_HEADER_SIZE + records.len();
        let (place, length) = match (number == 1, number as usize == segments) {
            (true, true) => (Segment::FIRST | Segment::LAST, whole),
            (true, false) => (Segment::FIRST, whole),
            (false, true) => (Segment::LAST, Segment::CLASS_HEADER_SIZE + part.len()),
            (false, false) => (0, 0),
        };
        let segment = Segment {
            version: 1,
            kind: Segment::DATA,
            flags: Segment::NO_RESPONSE_TIME | place | Segment::ACTIVE,
            status: 0,
            number: number.into(),
            payload_length: (length as u32).into(),
        };
        let mut data = [0; _];
        data[..part.len()].copy_from_slice(part);
        Self {
            segment,
            data,
            ..*self
        }
    }
}

/// The administrator's ClassPortInfo: no redirection and no traps.
pub(super) fn class_port_info() -> [u8; 72] {
    const MULTICAST: u16 = 1 << 9;
    const SEND_ONLY_FULL_MEMBERS: u32 = 1 << 12;
    /// 4.096 microseconds times two to this power: about a second.
    const RESPONSE_TIME: u32 = 18;

    let mut info = [0; 72];
    (info[0], info[1]) = VERSIONS;
    info[2..4].copy_from_slice(&MULTICAST.to_be_bytes());
    info[4..8].copy_from_slice(&(SEND_ONLY_FULL_MEMBERS << 5 | RESPONSE_TIME).to_be_bytes());
    info
}
