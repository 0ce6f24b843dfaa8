//! Packets as bytes. Within a subnet they are made only for a capture, and parsed only when injected.
//!
//! This file is InfiniBand's framing: the local and global route headers before a packet, and the two
//! CRCs after it. What lies between them is in [`transport`], and [`roce`] frames it for IP.

mod checksum;
mod opcodes;
mod reader;
pub mod roce;
#[cfg(test)]
mod tests;
pub mod transport;

use crate::{Grh, Packet, Transport};
pub use opcodes::opcode;
use reader::Reader;
pub use reader::WireError;
use transport::BTH_SIZE;

const LRH_SIZE: usize = 8;
const GRH_SIZE: usize = 40;
const ICRC_SIZE: usize = 4;
const VCRC_SIZE: usize = 2;

/// The LRH's link-next-header values.
const NEXT_IS_BTH: u8 = 2;
const NEXT_IS_GRH: u8 = 3;
const MANAGEMENT_LANE: u8 = 15;
const GRH_VERSION: u32 = 6;
const GRH_NEXT_IS_BTH: u8 = 0x1b;
const FLOW_LABEL: u32 = 0xf_ffff;

/// A packet's global route header, as a datagram's receive buffer gets it.
pub(crate) fn grh_bytes(grh: &Grh, packet: &Packet) -> [u8; GRH_SIZE] {
    encode_grh(
        grh,
        transport::size(packet, packet.length as usize) + ICRC_SIZE,
    )
}

/// Replaces `out` with the bytes of one packet (not a burst) that carries `payload`.
pub fn encode(packet: &Packet, payload: &[u8], out: &mut Vec<u8>) {
    let size = transport::size(packet, payload.len()) + ICRC_SIZE;
    let (next_header, route_size) = match packet.grh {
        Some(_) => (NEXT_IS_GRH, LRH_SIZE + GRH_SIZE),
        None => (NEXT_IS_BTH, LRH_SIZE),
    };

    let is_smp =
        (packet.transport, packet.source_qp, packet.destination_qp) == (Transport::Ud, 0, 0);
    let lane = if is_smp { MANAGEMENT_LANE } else { 0 };

    out.clear();
    out.extend([lane << 4, packet.service_level << 4 | next_header]);
    out.extend(packet.dlid.to_be_bytes());
    out.extend((((route_size + size) / 4) as u16).to_be_bytes());
    out.extend(packet.slid.to_be_bytes());
    if let Some(grh) = &packet.grh {
        out.extend(encode_grh(grh, size));
    }
    transport::encode(packet, payload, out);
    seal(out);
}

/// Appends both CRCs to a packet's other bytes.
pub fn seal(bytes: &mut Vec<u8>) {
    bytes.extend(checksum::invariant(bytes));
    bytes.extend(checksum::variant(bytes));
}

/// Checks one packet's lengths and both of its CRCs, and returns its headers and payload.
pub fn decode(bytes: &[u8]) -> Result<(Packet, &[u8]), WireError> {
    let mut reader = Reader(strip_crcs(bytes)?);
    let [lane_and_version, level_and_next] = reader.take()?;
    let dlid = reader.u16()?;
    let words = usize::from(reader.u16()? & 0x7ff);
    let slid = reader.u16()?;
    if words * 4 + VCRC_SIZE != bytes.len() {
        return Err(WireError::Length);
    }
    let grh = match (lane_and_version & 0xf, level_and_next & 3) {
        (0, NEXT_IS_BTH) => None,
        (0, NEXT_IS_GRH) => Some(decode_grh(&mut reader)?),
        _ => return Err(WireError::Header),
    };
    let (packet, payload) = transport::decode(reader.0)?;
    let routed = Packet {
        slid,
        dlid,
        service_level: level_and_next >> 4,
        grh,
        ..packet
    };
    Ok((routed, payload))
}

fn strip_crcs(bytes: &[u8]) -> Result<&[u8], WireError> {
    let (link_packet, vcrc) = bytes.split_last_chunk().ok_or(WireError::Length)?;
    let (body, icrc) = link_packet.split_last_chunk().ok_or(WireError::Length)?;
    if body.len() < LRH_SIZE + BTH_SIZE {
        return Err(WireError::Length);
    }
    if *vcrc != checksum::variant(link_packet) || *icrc != checksum::invariant(body) {
        return Err(WireError::Crc);
    }
    Ok(body)
}

fn encode_grh(grh: &Grh, transport_size: usize) -> [u8; GRH_SIZE] {
    let class = u32::from(grh.traffic_class);
    let flow = GRH_VERSION << 28 | class << 20 | grh.flow_label & FLOW_LABEL;
    let mut bytes = [0; GRH_SIZE];
    bytes[..4].copy_from_slice(&flow.to_be_bytes());
    bytes[4..6].copy_from_slice(&(transport_size as u16).to_be_bytes());
    bytes[6..8].copy_from_slice(&[GRH_NEXT_IS_BTH, grh.hop_limit]);
    bytes[8..24].copy_from_slice(&grh.source_gid);
    bytes[24..].copy_from_slice(&grh.destination_gid);
    bytes
}

fn decode_grh(reader: &mut Reader) -> Result<Grh, WireError> {
    let flow = reader.u32()?;
    let transport_size = usize::from(reader.u16()?);
    let [next_header, hop_limit] = reader.take()?;
    let grh = Grh {
        traffic_class: (flow >> 20) as u8,
        flow_label: flow & FLOW_LABEL,
        hop_limit,
        source_gid: reader.take()?,
        destination_gid: reader.take()?,
    };
    if flow >> 28 != GRH_VERSION || next_header != GRH_NEXT_IS_BTH {
        return Err(WireError::Header);
    }
    if transport_size != reader.0.len() + ICRC_SIZE {
        return Err(WireError::Length);
    }
    Ok(grh)
}
