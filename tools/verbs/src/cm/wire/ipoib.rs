//! ARP and IPv6 neighbour discovery, as RFC 4391 carries them over InfiniBand.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ehca_driver::Gid;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The encapsulation headers: an EtherType and two reserved bytes.
const ARP: [u8; 4] = [0x08, 0x06, 0, 0];
const IPV6: [u8; 4] = [0x86, 0xdd, 0, 0];
/// InfiniBand addresses of 20 bytes, for IPv4 addresses of 4.
const ARP_FORMAT: [u8; 6] = [0, 32, 0x08, 0x00, 20, 4];
const ARP_REQUEST: u16 = 1;
const ARP_REPLY: u16 = 2;
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u32 = 1 << 30;
const OVERRIDE: u32 = 1 << 29;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// An interface's link-layer address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LinkAddress {
    /// The top byte holds flags.
    pub(crate) qp: U32,
    pub(crate) gid: Gid,
}

/// An ARP or neighbour discovery message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    WhoHas {
        target: IpAddr,
        asker: IpAddr,
    },
    /// `asker` is `None` in a gratuitous ARP or an unsolicited advertisement.
    IsAt {
        target: IpAddr,
        asker: Option<IpAddr>,
    },
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Arp {
    encapsulation: [u8; 4],
    format: [u8; 6],
    operation: U16,
    sender_link: LinkAddress,
    sender: [u8; 4],
    target_link: LinkAddress,
    target: [u8; 4],
}

/// An IPv6 header, and a solicitation or advertisement whose first option is a link-layer address.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Discovery {
    encapsulation: [u8; 4],
    version_and_flow: U32,
    length: U16,
    next_header: u8,
    hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
    kind: u8,
    code: u8,
    checksum: U16,
    flags: U32,
    target: [u8; 16],
    option: [u8; 4],
    link: LinkAddress,
}

/// The group to which solicitations for `target` go.
pub(crate) fn solicited_node(target: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | target.to_bits() & 0xff_ffff)
}

impl Message {
    /// Also returns the sender's link-layer address.
    pub(crate) fn parse(packet: &[u8]) -> Option<(Self, LinkAddress)> {
        if packet.starts_with(&ARP[..2]) {
            let (arp, _) = Arp::read_from_prefix(packet).ok()?;
            let (sender, target) = (arp.sender.into(), arp.target.into());
            let message = match arp.operation.get() {
                _ if arp.format != ARP_FORMAT => return None,
                ARP_REQUEST if sender == target => Self::IsAt {
                    target,
                    asker: None,
                },
                ARP_REQUEST => Self::WhoHas {
                    target,
                    asker: sender,
                },
                ARP_REPLY => Self::IsAt {
                    target: sender,
                    asker: Some(target),
                },
                _ => return None,
            };
            return Some((message, arp.sender_link));
        }
        let (ip, _) = Discovery::read_from_prefix(packet).ok()?;
        let target = ip.target.into();
        let message = match (ip.kind, ip.option) {
            _ if !packet.starts_with(&IPV6[..2]) || ip.next_header != ICMPV6 => return None,
            (SOLICITATION, [1, 3, ..]) => Self::WhoHas {
                target,
                asker: ip.source.into(),
            },
            (ADVERTISEMENT, [2, 3, ..]) => {
                let asker = (ip.flags.get() & SOLICITED != 0).then_some(ip.destination.into());
                Self::IsAt { target, asker }
            }
            _ => return None,
        };
        Some((message, ip.link))
    }

    /// `target` and `asker` must be of the same family.
    pub(crate) fn encode(self, own: LinkAddress) -> Vec<u8> {
        let v4 = |address| match address {
            IpAddr::V4(address) => address,
            IpAddr::V6(_) => Ipv4Addr::UNSPECIFIED,
        };
        let v6 = |address| match address {
            IpAddr::V4(_) => Ipv6Addr::UNSPECIFIED,
            IpAddr::V6(address) => address,
        };
        match self {
            Self::WhoHas {
                target: IpAddr::V4(target),
                asker,
            } => arp(ARP_REQUEST, own, v4(asker), target),
            Self::IsAt {
                target: IpAddr::V4(target),
                asker: None,
            } => arp(ARP_REQUEST, own, target, target),
            Self::IsAt {
                target: IpAddr::V4(target),
                asker: Some(asker),
            } => arp(ARP_REPLY, own, target, v4(asker)),
            Self::WhoHas {
                target: IpAddr::V6(target),
                asker,
            } => discovery(
                SOLICITATION,
                0,
                own,
                [v6(asker), solicited_node(target), target],
            ),
            Self::IsAt {
                target: IpAddr::V6(target),
                asker,
            } => {
                let flags = OVERRIDE | asker.map_or(0, |_| SOLICITED);
                discovery(
                    ADVERTISEMENT,
                    flags,
                    own,
                    [target, asker.map_or(ALL_NODES, v6), target],
                )
            }
        }
    }
}

fn arp(operation: u16, own: LinkAddress, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let arp = Arp {
        encapsulation: ARP,
        format: ARP_FORMAT,
        operation: operation.into(),
        sender_link: own,
        sender: sender.octets(),
        target_link: LinkAddress::new_zeroed(),
        target: target.octets(),
    };
    arp.as_bytes().into()
}

fn discovery(kind: u8, flags: u32, own: LinkAddress, addresses: [Ipv6Addr; 3]) -> Vec<u8> {
    let [source, destination, target] = addresses.map(|address| address.octets());
    let length = (size_of::<Discovery>() - std::mem::offset_of!(Discovery, kind)) as u16;
    let mut ip = Discovery {
        encapsulation: IPV6,
        version_and_flow: (6 << 28).into(),
        length: length.into(),
        next_header: ICMPV6,
        hop_limit: u8::MAX,
        source,
        destination,
        kind,
        code: 0,
        checksum: 0.into(),
        flags: flags.into(),
        target,
        option: [if kind == SOLICITATION { 1 } else { 2 }, 3, 0, 0],
        link: own,
    };
    // The checksum covers the addresses, the message, its length and its protocol.
    let words = ip.as_bytes()[std::mem::offset_of!(Discovery, source)..]
        .as_chunks()
        .0
        .iter();
    let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    let sum = sum + u32::from(length) + u32::from(ICMPV6);
    let sum = (sum >> 16) + (sum & 0xffff);
    ip.checksum.set(!((sum >> 16) + sum) as u16);
    ip.as_bytes().into()
}
