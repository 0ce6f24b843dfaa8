//! The addresses that programs give, and their InfiniBand forms (annex A11 of the specification).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ehca_driver::Gid;
use ehca_driver::device::vfio_user::directory::Service;

pub(crate) const AF_IB: u16 = 27;

/// The port spaces (`RDMA_PS_*`). A service ID is a port space followed by a 16-bit port.
pub(super) mod space {
    pub(crate) const IPOIB: u16 = 0x0002;
    pub(crate) const TCP: u16 = 0x0106;
    pub(crate) const UDP: u16 = 0x0111;
    pub(crate) const IB: u16 = 0x013f;
}

pub(super) fn service_id(space: u16, port: u16) -> u64 {
    u64::from(space) << 16 | u64::from(port)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Ip(SocketAddr),
    Ib(IbAddress),
}

/// As in `struct sockaddr_ib`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct IbAddress {
    pub(crate) gid: Gid,
    pub(crate) pkey: u16,
    pub(crate) service_id: u64,
    pub(crate) service_mask: u64,
}

impl Address {
    pub(super) fn family(&self) -> u16 {
        match self {
            Self::Ip(SocketAddr::V4(_)) => libc::AF_INET as u16,
            Self::Ip(SocketAddr::V6(_)) => libc::AF_INET6 as u16,
            Self::Ib(_) => AF_IB,
        }
    }

    pub(super) fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib(address) => (address.service_id & address.service_mask) as u16,
        }
    }

    pub(super) fn set_service(&mut self, space: u16, port: u16) {
        match self {
            Self::Ip(address) => address.set_port(port),
            Self::Ib(address) => {
                (address.service_id, address.service_mask) = (service_id(space, port), u64::MAX);
            }
        }
    }

    pub(super) fn service_id(&self, space: u16) -> u64 {
        match self {
            Self::Ip(address) => service_id(space, address.port()),
            Self::Ib(address) => address.service_id,
        }
    }

    /// A GID has the form of an IPv6 address, with the same loopback and multicast values.
    pub(super) fn host(&self) -> IpAddr {
        match self {
            Self::Ip(address) => address.ip(),
            Self::Ib(address) => address.gid.into(),
        }
    }

    /// As in Linux's `cma_any_addr`, loopback counts as a wildcard.
    pub(super) fn is_wildcard(&self) -> bool {
        self.host().is_unspecified() || self.host().is_loopback()
    }

    /// The wildcard address of the same family, with port 0.
    pub(super) fn unspecified(&self) -> Self {
        match *self {
            Self::Ip(SocketAddr::V4(_)) => Self::Ip((Ipv4Addr::UNSPECIFIED, 0).into()),
            Self::Ip(SocketAddr::V6(_)) => Self::Ip((Ipv6Addr::UNSPECIFIED, 0).into()),
            Self::Ib(address) => Self::Ib(IbAddress {
                gid: Gid::default(),
                service_id: address.service_id & !0xffff,
                ..address
            }),
        }
    }

    /// The port space that an id of `space` binds this address in. See Linux's `cma_select_ib_ps`.
    pub(super) fn space_for(&self, space: u16) -> Option<u16> {
        let Self::Ib(address) = self else {
            return Some(space);
        };
        let is_named = |&it: &u16| {
            (address.service_id ^ service_id(it, 0)) & address.service_mask >> 16 << 16 == 0
        };
        let is_allowed = |&it: &u16| space == space::IB || space == it;
        [space::IB, space::TCP, space::UDP]
            .into_iter()
            .filter(is_allowed)
            .find(is_named)
    }

    /// The key for this address in the server's directory of bound ports.
    pub(super) fn service(&self, space: u16) -> Service {
        let octets = match self.host() {
            IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        Service {
            space: (self.service_id(space) >> 16) as u16,
            port: self.port(),
            family: self.family(),
            address: (!self.is_wildcard()).then_some(octets),
        }
    }

    /// The MGID that stands for this address. All zeros asks the administrator for a new one.
    /// See Linux's `cma_set_mgid`.
    pub(super) fn mgid(&self, space: u16, pkey: u16) -> Gid {
        let mut mgid = match (self, self.host()) {
            _ if self.is_wildcard() => return Gid::default(),
            (Self::Ib(address), _) => return address.gid,
            // The address is already an MGID that the administrator has assigned.
            (_, IpAddr::V6(it)) if (it.to_bits() >> 96) & 0xfff0_ffff == 0xff10_a01b => {
                return it.octets();
            }
            (_, host) => ipoib_mgid(host, pkey),
        };
        if space == space::UDP {
            // RDMA CM's signature takes the place of IPoIB's.
            mgid[3] = 0x01;
        }
        mgid
    }
}

/// The MGID of an IP multicast group: RFC 4391, section 4.
pub(super) fn ipoib_mgid(group: IpAddr, pkey: u16) -> Gid {
    let (signature, low) = match group {
        IpAddr::V4(Ipv4Addr::BROADCAST) => (0xff12_401b_u128, u32::MAX.into()),
        IpAddr::V4(group) => (0xff12_401b, u128::from(group.to_bits() & 0x0fff_ffff)),
        IpAddr::V6(group) => (0xff12_601b, group.to_bits() & ((1 << 80) - 1)),
    };
    (signature << 96 | u128::from(pkey | 0x8000) << 80 | low).to_be_bytes()
}

/// A request between IP addresses carries them at the start of its private data.
pub(super) const IP_HEADER_SIZE: usize = 36;

pub(super) fn ip_header(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let version = if source.is_ipv4() { 4 } else { 6 };
    let mut header = vec![0, version << 4];
    header.extend(source.port().to_be_bytes());
    for address in [source.ip(), destination.ip()] {
        header.extend(match address {
            IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
            IpAddr::V6(address) => address.octets(),
        });
    }
    header
}

/// The source and the destination. The header lacks the destination's `port`, which is in the service ID.
pub(super) fn parse_ip_header(data: &[u8], port: u16) -> Option<[SocketAddr; 2]> {
    let ([0, version, high, low], rest) = data
        .split_first_chunk::<4>()
        .map(|(it, rest)| (*it, rest))?
    else {
        return None;
    };
    let address = |octets: &[u8; 16]| match version >> 4 {
        4 => Some(IpAddr::from(*octets.last_chunk::<4>()?)),
        6 => Some(IpAddr::from(*octets)),
        _ => None,
    };
    let [source, destination, ..] = rest.as_chunks().0 else {
        return None;
    };
    let source_port = u16::from_be_bytes([high, low]);
    Some([
        (address(source)?, source_port).into(),
        (address(destination)?, port).into(),
    ])
}
