//! Taking a packet's bytes apart, and why that can fail.

use std::fmt;

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WireError {
    /// The size disagrees with a length field or with the opcode.
    Length,
    /// The invariant or the variant CRC is wrong.
    Crc,
    /// A raw packet, or a header of another version.
    Header,
    /// An opcode that is reserved, or that an eHCA lacks.
    Opcode(u8),
    /// A reserved acknowledgement syndrome.
    Syndrome(u8),
}

impl fmt::Display for WireError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Length => f.write_str("the packet's size disagrees with its headers"),
            Self::Crc => f.write_str("bad CRC"),
            Self::Header => f.write_str("a raw packet, or an unknown header version"),
            Self::Opcode(opcode) => write!(f, "unsupported opcode {opcode:#04x}"),
            Self::Syndrome(syndrome) => write!(f, "reserved syndrome {syndrome:#04x}"),
        }
    }
}

impl std::error::Error for WireError {}

/// The bytes not yet parsed.
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl Reader<'_> {
    pub(super) fn take<const N: usize>(&mut self) -> Result<[u8; N], WireError> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(WireError::Length)?;
        self.0 = rest;
        Ok(*taken)
    }

    pub(super) fn u16(&mut self) -> Result<u16, WireError> {
        self.take().map(u16::from_be_bytes)
    }

    pub(super) fn u32(&mut self) -> Result<u32, WireError> {
        self.take().map(u32::from_be_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64, WireError> {
        self.take().map(u64::from_be_bytes)
    }
}
