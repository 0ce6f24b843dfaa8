use super::transport::{LOW_24, decode_extended_headers};
use super::*;
use crate::{Kind, Psn};

/// The sample packets of InfiniBand's section 7.8.4, as public quotations of it give them.
const SAMPLE_LOCAL_ROUTE: &str = "7012375c000e17d2";
const SAMPLE_GLOBAL_ROUTE: &str = "7013375c001817d2 6000000000300010 \
    00000000000001250000000000000026 00000000000001170000000000000096";
const SAMPLE_TRANSPORT: &str = "0a2024870087b1b3000dec2a 01710a1c015d400238f27a050000000e \
    bb884d85fd5cfba4728bc0690ed40000";

fn hex(parts: &[&str]) -> Vec<u8> {
    let digits = parts.concat().replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn sealed(mut body: Vec<u8>) -> Vec<u8> {
    seal(&mut body);
    body
}

fn local_sample() -> Vec<u8> {
    hex(&[SAMPLE_LOCAL_ROUTE, SAMPLE_TRANSPORT])
}

#[test]
fn both_crcs_match_the_specifications_samples() {
    for (route, crcs) in [
        (SAMPLE_LOCAL_ROUTE, "9625b75a 45fa"),
        (SAMPLE_GLOBAL_ROUTE, "b67d1ed1 b148"),
    ] {
        let body = hex(&[route, SAMPLE_TRANSPORT]);
        assert_eq!(sealed(body), hex(&[route, SAMPLE_TRANSPORT, crcs]));
    }
}

#[test]
fn the_sample_decodes_and_encodes_again() {
    let mut bytes = sealed(local_sample());
    let (packet, payload) = decode(&bytes).unwrap();
    assert_eq!(
        packet.to_string(),
        "Rc Write only, 14 bytes, LID 6098 to 14172, QP 8892851, PSN 912426, \
         address 0x1710a1c015d4002, R_Key 0x38f27a05"
    );
    assert_eq!((packet.pkey, packet.service_level), (0x2487, 1));

    let mut again = vec![0xaa];
    encode(&packet, payload, &mut again);
    // We send on lane 0, which changes only the variant CRC.
    bytes[0] = 0;
    assert_eq!(again[..56], bytes[..56]);
}

fn random_packet(opcode: u8, random: &mut fastrand::Rng) -> Option<(Packet, Vec<u8>)> {
    let mut packet = Packet {
        slid: random.u16(..),
        dlid: random.u16(..),
        service_level: random.u8(..16),
        grh: random.bool().then(|| Grh {
            traffic_class: random.u8(..),
            flow_label: random.u32(..=FLOW_LABEL),
            hop_limit: random.u8(..),
            source_gid: random.u128(..).to_be_bytes(),
            destination_gid: random.u128(..).to_be_bytes(),
        }),
        solicited: random.bool(),
        migrated: random.bool(),
        ack_request: random.bool(),
        pkey: random.u16(..),
        destination_qp: random.u32(..=LOW_24),
        psn: Psn::new(random.u32(..)),
        ..Packet::default()
    };
    opcodes::apply(opcode, &mut packet).ok()?;
    let noise: Vec<u8> = (0..32).map(|_| random.u8(..0x40)).collect();
    decode_extended_headers(&mut Reader(&noise), &mut packet).unwrap();
    if matches!(packet.kind, Kind::Send | Kind::Write | Kind::ReadResponse) {
        packet.length = random.u32(..70);
    }
    Some((packet, (0..packet.length).map(|_| random.u8(..)).collect()))
}

#[test]
fn every_opcode_survives_the_round_trip() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut bytes, mut packets) = (Vec::new(), 0);
    for number in (0..=255).cycle().take(256 * 20) {
        let Some((packet, payload)) = random_packet(number, &mut random) else {
            continue;
        };
        encode(&packet, &payload, &mut bytes);
        assert_eq!(opcode(&packet), number);
        assert_eq!(decode(&bytes), Ok((packet, &payload[..])));
        if let Some(grh) = packet.grh.map(|grh| grh_bytes(&grh, &packet)) {
            assert_eq!(grh, bytes[8..48]);
        }
        packets += 1;
    }
    assert_eq!(packets, (23 + 12 + 2) * 20);
}

#[test]
fn any_flipped_bit_is_a_crc_error() {
    let mut bytes = sealed(local_sample());
    for bit in 0..bytes.len() * 8 {
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(decode(&bytes), Err(WireError::Crc));
        bytes[bit / 8] ^= 1 << (bit % 8);
    }
}

#[test]
fn bad_headers_under_good_crcs_are_named() {
    for (at, value, error) in [
        (0, 0x71, WireError::Header),
        (1, 0x10, WireError::Header),
        (5, 0x0f, WireError::Length),
        (8, 0x15, WireError::Opcode(0x15)),
        (8, 0x37, WireError::Opcode(0x37)),
        (8, 0x2c, WireError::Opcode(0x2c)),
        (8, 0x0c, WireError::Length),
        (9, 0x21, WireError::Header),
    ] {
        let mut body = local_sample();
        body[at] = value;
        assert_eq!(decode(&sealed(body)), Err(error), "byte {at}");
    }
    let nak = hex(&["0002000200070004 1100ffff0000000200000000 64000000"]);
    assert_eq!(decode(&sealed(nak)), Err(WireError::Syndrome(0x64)));
}

#[test]
fn a_cut_packet_is_refused_even_with_good_crcs() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut bytes = Vec::new();
    for (packet, payload) in (0..=255).filter_map(|number| random_packet(number, &mut random)) {
        encode(&packet, &payload, &mut bytes);
        for end in 0..bytes.len() - ICRC_SIZE - VCRC_SIZE {
            assert!(decode(&bytes[..end]).is_err());
            assert!(decode(&sealed(bytes[..end].to_vec())).is_err());
        }
    }
}
