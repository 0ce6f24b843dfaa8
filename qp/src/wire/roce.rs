//! RoCEv2's framing: IP and UDP headers before a packet, and the invariant CRC after it (annex A17).
//!
//! The kernel makes the two headers, but the CRC covers them, so they are made here too. A [`Grh`] stands
//! for the IP header. Its GIDs are the addresses, with IPv4 ones mapped as `::ffff:a.b.c.d`.

use std::net::Ipv6Addr;

use super::transport::{self, BTH_SIZE};
use super::{GRH_SIZE, ICRC_SIZE, WireError};
use crate::{Grh, MAX_MTU, Packet};

/// The UDP port that every packet goes to.
pub const PORT: u16 = 4791;
/// The most bytes of an IP packet that are not payload, as Linux's `iboe_get_mtu` counts them.
pub const OVERHEAD: u32 = 96;

const IPV4_SIZE: usize = 20;
const UDP_SIZE: usize = 8;
const PROTOCOL_UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;
const LONGEST: usize = (MAX_MTU + OVERHEAD) as usize;

/// What the IP and UDP headers say, apart from the lengths.
#[derive(Clone, Copy, Debug)]
pub struct Envelope<'a> {
    /// The addresses, the traffic class and the hop limit.
    pub grh: &'a Grh,
    /// The sender's UDP port.
    pub source_port: u16,
    /// IPv4's identification.
    pub identification: u16,
}

impl<'a> Envelope<'a> {
    /// That of a packet which we send by itself.
    pub fn of(grh: &'a Grh) -> Self {
        Self {
            grh,
            source_port: PORT,
            identification: 0,
        }
    }

    /// Whether its header is IPv4's.
    pub fn is_ipv4(&self) -> bool {
        (Ipv6Addr::from(self.grh.destination_gid).to_ipv4_mapped()).is_some()
    }

    /// Where the IP header starts in [`Self::headers`].
    fn start(&self) -> usize {
        usize::from(self.is_ipv4()) * (GRH_SIZE - IPV4_SIZE)
    }

    /// The headers of a datagram of `size` bytes, with no checksums. Zeros come before an IPv4 header.
    fn headers(&self, size: usize) -> [u8; GRH_SIZE + UDP_SIZE] {
        let (grh, mut bytes) = (self.grh, [0; GRH_SIZE + UDP_SIZE]);
        let udp_size = (UDP_SIZE + size) as u16;
        if self.is_ipv4() {
            let ip = &mut bytes[GRH_SIZE - IPV4_SIZE..GRH_SIZE];
            ip[..2].copy_from_slice(&[0x45, grh.traffic_class]);
            ip[2..4].copy_from_slice(&(IPV4_SIZE as u16 + udp_size).to_be_bytes());
            ip[4..6].copy_from_slice(&self.identification.to_be_bytes());
            ip[6..10].copy_from_slice(&[DONT_FRAGMENT, 0, grh.hop_limit, PROTOCOL_UDP]);
            ip[12..16].copy_from_slice(&grh.source_gid[12..]);
            ip[16..].copy_from_slice(&grh.destination_gid[12..]);
        } else {
            bytes[..GRH_SIZE].copy_from_slice(&super::encode_grh(grh, udp_size.into()));
            bytes[6] = PROTOCOL_UDP;
        }
        let udp = [self.source_port, PORT, udp_size, 0].map(u16::to_be_bytes);
        bytes[GRH_SIZE..].copy_from_slice(udp.as_flattened());
        bytes
    }

    /// The same, with IPv4's checksum.
    fn complete_headers(&self, size: usize) -> [u8; GRH_SIZE + UDP_SIZE] {
        let mut bytes = self.headers(size);
        if self.is_ipv4() {
            let ip = &mut bytes[GRH_SIZE - IPV4_SIZE..GRH_SIZE];
            let words = ip.as_chunks().0.iter().map(|&it| u16::from_be_bytes(it));
            let sum = words.fold(0_u16, |sum, word| {
                let (sum, carry) = sum.overflowing_add(word);
                sum + u16::from(carry)
            });
            ip[10..12].copy_from_slice(&(!sum).to_be_bytes());
        }
        bytes
    }

    /// The CRC of a datagram's other bytes, which begin with a BTH. Fields that may change count as ones.
    fn invariant(&self, body: &[u8]) -> u32 {
        const LRH_SIZE: usize = 8;
        const BTH: usize = LRH_SIZE + GRH_SIZE + UDP_SIZE;
        let mut bytes = [0; BTH + BTH_SIZE];
        bytes[LRH_SIZE..BTH].copy_from_slice(&self.headers(body.len() + ICRC_SIZE));
        bytes[BTH..].copy_from_slice(&body[..BTH_SIZE]);
        // The UDP checksum, and the BTH's congestion bits.
        bytes[BTH - 2..BTH].fill(0xff);
        bytes[BTH + 4] = 0xff;
        let covered = &mut bytes[self.start()..];
        let (lrh, ip) = covered.split_at_mut(LRH_SIZE);
        lrh.fill(0xff);
        if self.is_ipv4() {
            // The type of service, the time to live and the checksum.
            (ip[1], ip[8], ip[10], ip[11]) = (0xff, 0xff, 0xff, 0xff);
        } else {
            // The traffic class, the flow label and the hop limit.
            ip[..4].copy_from_slice(&[0x6f, 0xff, 0xff, 0xff]);
            ip[7] = 0xff;
        }
        let mut crc = crc32fast::Hasher::new();
        crc.update(covered);
        crc.update(&body[BTH_SIZE..]);
        crc.finalize()
    }

    /// Appends the datagram of one packet (not a burst) that carries `payload`.
    pub fn encode(&self, packet: &Packet, payload: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        transport::encode(packet, payload, out);
        out.extend([0; ICRC_SIZE]);
        self.seal(&mut out[start..]);
    }

    /// Puts the CRC in the last four bytes of a datagram that has room for a BTH before them.
    pub fn seal(&self, datagram: &mut [u8]) {
        let (body, crc) = datagram.split_at_mut(datagram.len() - ICRC_SIZE);
        crc.copy_from_slice(&self.invariant(body).to_le_bytes());
    }

    /// Replaces `out` with a whole IP packet, as a capture shows it. It has no UDP checksum.
    pub fn encode_with_headers(&self, packet: &Packet, payload: &[u8], out: &mut Vec<u8>) {
        out.clear();
        out.extend(&self.complete_headers(size(packet))[self.start()..]);
        self.encode(packet, payload, out);
    }

    /// Checks a datagram, and gives its headers and its payload.
    ///
    /// A socket shows neither the identification of an IPv4 packet nor its "don't fragment" bit. So the CRC
    /// passes if any values of those 17 bits make it right. `identification` is only a first guess.
    pub fn decode<'b>(&self, datagram: &'b [u8]) -> Result<(Packet, &'b [u8]), WireError> {
        let size = datagram.len();
        let is_possible =
            (BTH_SIZE + ICRC_SIZE..=LONGEST).contains(&size) && size.is_multiple_of(4);
        let (body, crc) = (datagram.split_last_chunk())
            .filter(|_| is_possible)
            .ok_or(WireError::Length)?;
        let difference = self.invariant(body) ^ u32::from_le_bytes(*crc);
        if difference != 0 && !(self.is_ipv4() && is_from_hidden_fields(difference, body.len())) {
            return Err(WireError::Crc);
        }
        let (mut packet, payload) = transport::decode(body)?;
        packet.grh = Some(*self.grh);
        Ok((packet, payload))
    }
}

/// The bytes of a packet's datagram.
pub fn size(packet: &Packet) -> usize {
    transport::size(packet, packet.length as usize) + ICRC_SIZE
}

/// What a datagram's receive buffer gets in place of a GRH: the IP header, at the end of the 40 bytes.
pub(crate) fn grh_bytes(grh: &Grh, packet: &Packet) -> [u8; GRH_SIZE] {
    let headers = Envelope::of(grh).complete_headers(size(packet));
    std::array::from_fn(|index| headers[index])
}

/// What a datagram's completion has in place of a service level, as on Mellanox's adapters. UCX drops a
/// datagram with an IPv4 header unless this says so.
pub(crate) fn header_kind(grh: &Grh) -> u8 {
    const IPV6: u8 = 1;
    const IPV4: u8 = 2;
    if Envelope::of(grh).is_ipv4() {
        IPV4
    } else {
        IPV6
    }
}

/// CRC-32's polynomial. Here the top bit of a word stands for 1, and the bottom bit for x^31.
const POLYNOMIAL: u32 = 0xedb8_8320;

/// Entry `n` is the inverse of x^(32 n), which undoes what `n` words do to a CRC.
static UNDO: [u32; (LONGEST + IPV4_SIZE + UDP_SIZE) / 4] = {
    let mut table = [0; _];
    let (mut value, mut bit) = (1_u32 << 31, 0);
    while bit < 32 * table.len() {
        if bit % 32 == 0 {
            table[bit / 32] = value;
        }
        value = (value ^ ((value >> 31) * POLYNOMIAL)) << 1 | value >> 31;
        bit += 1;
    }
    table
};

fn multiply(a: u32, mut b: u32) -> u32 {
    (0..32).rev().fold(0, |product, bit| {
        let term = (a >> bit & 1) * b;
        b = b >> 1 ^ ((b & 1) * POLYNOMIAL);
        product ^ term
    })
}

/// Whether two CRCs of `size` bytes differ only because of the second word of the IPv4 header. A CRC is
/// linear, so the difference can be run backwards to the change in that word which would explain it.
fn is_from_hidden_fields(difference: u32, size: usize) -> bool {
    let words = (IPV4_SIZE - 4 + UDP_SIZE + size) / 4;
    let [_, _, flags, offset] = multiply(difference, UNDO[words]).to_le_bytes();
    (flags & !DONT_FRAGMENT, offset) == (0, 0)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn grh(is_ipv4: bool) -> Grh {
        let gid = |last| match is_ipv4 {
            true => Ipv4Addr::new(10, 0, 0, last).to_ipv6_mapped().octets(),
            false => Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, last.into()).octets(),
        };
        Grh {
            source_gid: gid(1),
            destination_gid: gid(2),
            hop_limit: 64,
            ..Grh::default()
        }
    }

    fn datagram(envelope: Envelope, payload: &[u8]) -> Vec<u8> {
        let packet = Packet {
            first: true,
            last: true,
            length: payload.len() as u32,
            ..Packet::default()
        };
        let mut bytes = Vec::new();
        envelope.encode(&packet, payload, &mut bytes);
        assert_eq!(bytes.len(), size(&packet));
        bytes
    }

    #[test]
    fn any_identification_passes_at_any_length() {
        let (grh, mut random) = (grh(true), fastrand::Rng::with_seed(1));
        for length in (0..=MAX_MTU as usize).step_by(37).chain([MAX_MTU as usize]) {
            let sent = Envelope {
                identification: random.u16(..),
                ..Envelope::of(&grh)
            };
            let payload = vec![random.u8(..); length];
            let bytes = datagram(sent, &payload);
            assert_eq!(Envelope::of(&grh).decode(&bytes).unwrap().1, payload);
        }
    }

    #[test]
    fn a_flipped_bit_or_another_sender_fails() {
        for grh in [grh(true), grh(false)] {
            let envelope = Envelope::of(&grh);
            let good = datagram(envelope, &[7; 64]);
            // The fifth byte has the congestion bits, which switches may change.
            for bit in (0..8 * good.len()).filter(|bit| bit / 8 != 4) {
                let mut bytes = good.clone();
                bytes[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(envelope.decode(&bytes), Err(WireError::Crc), "{bit}");
            }
            let other = Envelope {
                source_port: 1,
                ..envelope
            };
            assert_eq!(other.decode(&good), Err(WireError::Crc));
            assert_eq!(envelope.decode(&good[..15]), Err(WireError::Length));
        }
    }
}
