//! What a subnet that speaks RoCE knows of its IP network, and the random numbers that it shows there.

use std::net::{IpAddr, Ipv6Addr};

use ehca_mmio::control::Mtu;
use ehca_qp::Grh;
use ehca_qp::wire::roce::OVERHEAD;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// The address that a subnet's RoCE ports share. Recordings hold it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Network {
    pub(crate) address: IpAddr,
    /// The name and the MTU of the interface that has it.
    pub(crate) interface: String,
    pub(crate) mtu: u32,
    pub(crate) seed: [u64; 2],
}

impl Network {
    /// The largest path MTU whose packets the interface takes, or else the least.
    pub(crate) fn path_mtu(&self) -> Mtu {
        let payload = self.mtu.saturating_sub(OVERHEAD).clamp(256, 4096);
        Mtu(payload.ilog2() as u8 - 7)
    }
}

pub(crate) fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

pub(crate) fn address_of(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// Whether an address can be one machine's.
pub(crate) fn is_unicast(address: IpAddr) -> bool {
    let is_broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
    !(address.is_unspecified() || address.is_multicast() || is_broadcast)
}

/// Where the datagrams for other machines go.
pub(crate) trait Wire: Send {
    /// Sends datagrams that lie end to end, and says whether they left. Each but the last has `size` bytes.
    /// Their CRCs are for IPv4 identifications that count from 0.
    fn send(&mut self, route: &Grh, size: usize, datagrams: &mut [u8]) -> bool;
}

/// What came with datagrams that arrived end to end. Recordings hold it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub(crate) source: IpAddr,
    pub(crate) port: u16,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
    /// The bytes of each but the last.
    pub(crate) size: usize,
}

/// A pseudo-random series. A replay gets the same one from the seed, and without the seed it cannot be
/// predicted.
#[derive(Clone, Copy)]
pub(crate) struct Draws {
    key: [u64; 2],
    count: u64,
}

impl Draws {
    pub(crate) fn new(key: [u64; 2]) -> Self {
        Self { key, count: 0 }
    }

    pub(crate) fn next(&mut self) -> u64 {
        self.count += 1;
        SipHasher13::new_with_keys(self.key[0], self.key[1]).hash(&self.count.to_le_bytes())
    }

    /// Another series, which does not depend on how much of this one is used later.
    pub(crate) fn fork(&mut self) -> Self {
        Self::new([self.next(), self.next()])
    }
}

/// Shares the 24-bit queue pair numbers out among the adapters.
///
/// An adapter draws the low 16 bits, which are also the number of the register page. The top 8 are its
/// index plus a hash of those, so a packet finds its adapter with no table.
#[derive(Clone, Copy)]
pub(crate) struct Numbering {
    multiplier: u32,
}

impl Numbering {
    pub(crate) fn new(draws: &mut Draws) -> Self {
        let multiplier = draws.next() as u32 | 1;
        Self { multiplier }
    }

    #[inline]
    fn hash(self, page: u16) -> u8 {
        (u32::from(page).wrapping_mul(self.multiplier) >> 24) as u8
    }

    #[inline]
    pub(crate) fn number(self, adapter: usize, page: u16) -> u32 {
        u32::from(self.hash(page).wrapping_add(adapter as u8)) << 16 | u32::from(page)
    }

    #[inline]
    pub(crate) fn adapter(self, number: u32) -> usize {
        usize::from(((number >> 16) as u8).wrapping_sub(self.hash(number as u16)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_mtu_leaves_room_for_the_headers() {
        let path_mtu = |mtu| {
            let network = Network {
                address: Ipv6Addr::LOCALHOST.into(),
                interface: String::new(),
                mtu,
                seed: [0; 2],
            };
            network.path_mtu().bytes().unwrap()
        };
        assert_eq!(
            [0, 1119, 1120, 1500, 4191, 4192, 65536].map(path_mtu),
            [256, 512, 1024, 1024, 2048, 4096, 4096]
        );
    }

    /// Recordings rely on these.
    #[test]
    fn a_seed_always_gives_the_same_numbers() {
        let mut draws = Draws::new([1, 2]);
        assert_eq!(
            [draws.next(), draws.fork().next()],
            [7272185176333513567, 5495753689646263870]
        );
    }
}
