//! The transport headers and the payload: from the BTH up to the invariant CRC.
//!
//! These bytes are the same on every link layer.

use super::opcodes::{self, Headers, opcode};
use super::reader::{Reader, WireError};
use crate::{Kind, MAX_MTU, Packet, Psn, Syndrome};

pub(super) const BTH_SIZE: usize = 12;
pub(super) const LOW_24: u32 = 0xff_ffff;

/// The bytes that [`encode`] adds for so many bytes of payload.
pub fn size(packet: &Packet, payload: usize) -> usize {
    BTH_SIZE + Headers::of(packet).size() + payload.next_multiple_of(4)
}

/// Appends one packet's transport headers, its payload and the padding.
pub fn encode(packet: &Packet, payload: &[u8], out: &mut Vec<u8>) {
    let pad = payload.len().next_multiple_of(4) - payload.len();
    let flags = u8::from(packet.solicited) << 7 | u8::from(packet.migrated) << 6;
    out.extend([opcode(packet), flags | (pad as u8) << 4]);
    out.extend(packet.pkey.to_be_bytes());
    out.extend((packet.destination_qp & LOW_24).to_be_bytes());
    out.extend((u32::from(packet.ack_request) << 31 | packet.psn.get()).to_be_bytes());
    encode_extended_headers(packet, out);

    out.extend_from_slice(payload);
    out.resize(out.len() + pad, 0);
}

/// Parses what [`encode`] makes, and gives the headers and the payload. The LIDs and the GRH are left out.
pub fn decode(bytes: &[u8]) -> Result<(Packet, &[u8]), WireError> {
    let (mut reader, mut packet) = (Reader(bytes), Packet::default());
    let [opcode, flags] = reader.take()?;
    if flags & 0xf != 0 {
        return Err(WireError::Header);
    }
    opcodes::apply(opcode, &mut packet)?;
    packet.solicited = flags & 0x80 != 0;
    packet.migrated = flags & 0x40 != 0;
    packet.pkey = reader.u16()?;
    packet.destination_qp = reader.u32()? & LOW_24;
    let sequence = reader.u32()?;
    packet.ack_request = sequence >> 31 != 0;
    packet.psn = Psn::new(sequence);
    decode_extended_headers(&mut reader, &mut packet)?;

    let longest = match packet.kind {
        Kind::Send | Kind::Write | Kind::ReadResponse => MAX_MTU as usize,
        Kind::ReadRequest
        | Kind::Acknowledge
        | Kind::AtomicAcknowledge
        | Kind::CompareSwap
        | Kind::FetchAdd => 0,
    };
    let pad = usize::from(flags >> 4 & 3);
    let length = reader.0.len().checked_sub(pad);
    let length = length.filter(|&length| length <= longest);
    let length = length.ok_or(WireError::Length)?;
    packet.length = length as u32;
    Ok((packet, &reader.0[..length]))
}

fn encode_extended_headers(packet: &Packet, out: &mut Vec<u8>) {
    let headers = Headers::of(packet);
    if headers.datagram {
        out.extend(packet.qkey.to_be_bytes());
        out.extend((packet.source_qp & LOW_24).to_be_bytes());
    }
    if headers.rdma || headers.atomic {
        out.extend(packet.address.to_be_bytes());
        out.extend(packet.rkey.to_be_bytes());
    }
    if headers.rdma {
        out.extend(packet.dma_length.to_be_bytes());
    }
    if headers.atomic {
        out.extend(packet.operand.to_be_bytes());
        out.extend(packet.compare.to_be_bytes());
    }
    if headers.ack {
        let syndrome = u32::from(encode_syndrome(packet.syndrome));
        out.extend((syndrome << 24 | packet.msn & LOW_24).to_be_bytes());
    }
    if headers.atomic_ack {
        out.extend(packet.operand.to_be_bytes());
    }
    if headers.immediate {
        out.extend(packet.immediate.unwrap_or_default().to_be_bytes());
    }
    if headers.invalidate {
        out.extend(packet.invalidate.unwrap_or_default().to_be_bytes());
    }
}

pub(super) fn decode_extended_headers(
    reader: &mut Reader,
    packet: &mut Packet,
) -> Result<(), WireError> {
    let headers = Headers::of(packet);
    if headers.datagram {
        packet.qkey = reader.u32()?;
        packet.source_qp = reader.u32()? & LOW_24;
    }
    if headers.rdma || headers.atomic {
        packet.address = reader.u64()?;
        packet.rkey = reader.u32()?;
    }
    if headers.rdma {
        packet.dma_length = reader.u32()?;
    }
    if headers.atomic {
        packet.operand = reader.u64()?;
        packet.compare = reader.u64()?;
    }
    if headers.ack {
        let word = reader.u32()?;
        packet.syndrome = decode_syndrome((word >> 24) as u8)?;
        packet.msn = word & LOW_24;
    }
    if headers.atomic_ack {
        packet.operand = reader.u64()?;
    }
    if headers.immediate {
        packet.immediate = Some(reader.u32()?);
    }
    if headers.invalidate {
        packet.invalidate = Some(reader.u32()?);
    }
    Ok(())
}

fn encode_syndrome(syndrome: Syndrome) -> u8 {
    match syndrome {
        // A credit count of 31 says that the responder gives no credits.
        Syndrome::Ack => 0x1f,
        Syndrome::Rnr(timer) => 0x20 | timer & 0x1f,
        Syndrome::SequenceError => 0x60,
        Syndrome::InvalidRequest => 0x61,
        Syndrome::AccessError => 0x62,
        Syndrome::OperationError => 0x63,
    }
}

fn decode_syndrome(byte: u8) -> Result<Syndrome, WireError> {
    Ok(match byte & 0x7f {
        0..=0x1f => Syndrome::Ack,
        0x20..=0x3f => Syndrome::Rnr(byte & 0x1f),
        0x60 => Syndrome::SequenceError,
        0x61 => Syndrome::InvalidRequest,
        0x62 => Syndrome::AccessError,
        0x63 => Syndrome::OperationError,
        _ => return Err(WireError::Syndrome(byte)),
    })
}
