//! The two CRCs, as their bytes stand on the wire (InfiniBand 7.8).

use crc::{Algorithm, Crc, Table};

use super::{BTH_SIZE, GRH_SIZE, LRH_SIZE, NEXT_IS_GRH};

static VARIANT: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    // Only catalogues read these two.
    check: 0,
    residue: 0,
});

/// The end-to-end CRC of everything before it. Fields that may change on the way count as ones.
pub(super) fn invariant(body: &[u8]) -> [u8; 4] {
    let mut headers = [0; LRH_SIZE + GRH_SIZE + BTH_SIZE];
    let (start, rest) = body.split_at(body.len().min(headers.len()));
    headers[..start.len()].copy_from_slice(start);

    let bth = if headers[1] & 3 == NEXT_IS_GRH {
        // The whole LRH; then the GRH's traffic class, flow label and hop limit.
        headers[..LRH_SIZE].fill(0xff);
        let grh = &mut headers[LRH_SIZE..];
        grh[0] |= 0x0f;
        grh[1..4].fill(0xff);
        grh[7] = 0xff;
        LRH_SIZE + GRH_SIZE
    } else {
        // The virtual lane.
        headers[0] |= 0xf0;
        LRH_SIZE
    };
    // The reserved byte before the destination queue pair.
    headers[bth + 4] = 0xff;

    let mut digest = crc32fast::Hasher::new();
    digest.update(&headers[..start.len()]);
    digest.update(rest);
    digest.finalize().to_le_bytes()
}

/// The link's CRC of everything before it.
pub(super) fn variant(link_packet: &[u8]) -> [u8; 2] {
    VARIANT.checksum(link_packet).to_le_bytes()
}
