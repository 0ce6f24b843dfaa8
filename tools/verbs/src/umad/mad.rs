//! The headers of a management datagram of any class.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const SIZE: usize = 256;
pub(super) const COMMON_HEADER_SIZE: usize = 24;
pub(super) const RMPP_HEADER_END: usize = 36;

const LID_ROUTED: u8 = 0x01;
const DIRECTED: u8 = 0x81;
pub(super) const PERMISSIVE_LID: u16 = 0xffff;
pub(super) const RESPONSE: u8 = 0x80;
const TRAP_REPRESS: u8 = 0x07;

pub(super) fn is_subnet_class(class: u8) -> bool {
    matches!(class, LID_ROUTED | DIRECTED)
}

/// Whether a class is shared by vendors, which an OUI tells apart.
pub(super) fn has_oui(class: u8) -> bool {
    (0x30..=0x4f).contains(&class)
}

/// Where a segment's data starts, in a class that has RMPP.
pub(super) fn data_offset(class: u8) -> Option<usize> {
    match class {
        0x03 => Some(56),
        0x06 | 0x10 | 0x12 => Some(64),
        _ => has_oui(class).then_some(40),
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Mad {
    base_version: u8,
    pub class: u8,
    pub class_version: u8,
    pub method: u8,
    status: U16,
    hop_pointer: u8,
    hop_count: u8,
    /// The high half of the transaction ID, which names the agent that has asked.
    pub asker: U32,
    transaction: U32,
    attribute: [u8; 8],
    /// These five are the RMPP header, in a class that has one.
    pub rmpp_version: u8,
    pub rmpp_kind: u8,
    pub rmpp_flags: [u8; 2],
    pub segment: U32,
    pub length_or_window: U32,
    rest: [u8; SIZE - RMPP_HEADER_END],
}

impl Mad {
    /// The start of a message, padded with zeros.
    pub(super) fn of(message: &[u8]) -> Self {
        let (mut bytes, length) = ([0; SIZE], message.len().min(SIZE));
        bytes[..length].copy_from_slice(&message[..length]);
        zerocopy::transmute!(bytes)
    }

    pub(super) fn is_response(&self) -> bool {
        self.method & RESPONSE != 0 || self.method == TRAP_REPRESS
    }

    pub(super) fn is_same_transaction(&self, other: &Self) -> bool {
        (self.class, self.asker, self.transaction) == (other.class, other.asker, other.transaction)
    }

    pub(super) fn oui(&self) -> u32 {
        u32::from_be_bytes([0, self.rest[1], self.rest[2], self.rest[3]])
    }

    fn is_returning(&self) -> bool {
        self.status.get() & 0x8000 != 0
    }

    fn starts_directed(&self) -> bool {
        self.as_bytes()[32..34] == PERMISSIVE_LID.to_be_bytes()
    }

    /// Whether it is a directed route that leads to the sender's own port.
    pub(super) fn is_local(&self) -> bool {
        self.class == DIRECTED && self.hop_count == 0 && self.starts_directed()
    }

    /// Takes the first step of a directed route from `port`, and says whether the route allows it.
    pub(super) fn depart(&mut self, port: u8) -> bool {
        const FIRST_HOP: usize = 129;
        if self.class != DIRECTED || !(self.is_returning() || self.starts_directed()) {
            return true;
        }
        let (pointer, count) = (self.hop_pointer, self.hop_count);
        let is_valid = match self.is_returning() {
            true => pointer == count.wrapping_add(1),
            false => pointer == 0 && (count == 0 || self.as_bytes()[FIRST_HOP] == port),
        };
        self.hop_pointer = if self.is_returning() { count } else { 1 };
        is_valid && count < 64
    }

    /// Takes the last step of a directed route.
    pub(super) fn arrive(&mut self) {
        if self.class == DIRECTED {
            self.hop_pointer = if self.is_returning() {
                0
            } else {
                self.hop_count.wrapping_add(1)
            };
        }
    }
}
