//! Opening the socket.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use ehca_qp::wire::roce::PORT;
use nix::sys::socket::{setsockopt, sockopt as option};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice};
use rustix::rand::{GetRandomFlags, getrandom};

use super::interface;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::network::{Network, is_unicast};

/// What is asked for in each direction. The kernel gives no more than `rmem_max` and `wmem_max`.
const BUFFER_SIZE: usize = 8 << 20;

/// Listens on RoCE's port of `address`.
pub(crate) fn open(address: IpAddr) -> io::Result<(Network, Sender, Receiver)> {
    let refuse = |kind, why: &str| io::Error::new(kind, format!("{address} {why}"));
    let address = address.to_canonical();
    if !is_unicast(address) {
        let why = "cannot be a GID: give one address of this machine, such as 127.0.0.1";
        return Err(refuse(ErrorKind::InvalidInput, why));
    }
    let foreign = "is not an address of this machine; `ip address` lists them";
    let interface = interface::name(address)?;
    let interface = interface.ok_or_else(|| refuse(ErrorKind::AddrNotAvailable, foreign))?;

    let socket = new_socket(address)?;
    let scope = netdevice::name_to_index(&socket, &interface)?;
    match rustix::net::bind(&socket, &socket_address(address, scope)) {
        Err(Errno::ADDRINUSE) => {
            let why = "has its UDP port 4791 in use, as by another ehca or by Soft-RoCE";
            return Err(refuse(ErrorKind::AddrInUse, why));
        }
        Err(Errno::ADDRNOTAVAIL) => {
            let why =
                "cannot be used yet: its interface is down, or the address is still tentative";
            return Err(refuse(ErrorKind::AddrNotAvailable, why));
        }
        outcome => outcome?,
    }
    let mut seed = [0; 16];
    getrandom(&mut seed, GetRandomFlags::empty())?;
    let network = Network {
        address,
        mtu: interface::mtu(socket.as_fd(), &interface)?,
        interface,
        seed: zerocopy::transmute!(seed),
    };
    let socket = Arc::new(socket);
    let sender = Sender::new(Arc::clone(&socket), move |to| socket_address(to, scope));
    Ok((network, sender, Receiver::new(socket)))
}

/// The kernel heeds the scope only for a link-local address.
fn socket_address(address: IpAddr, scope: u32) -> SocketAddr {
    match address {
        IpAddr::V4(address) => (address, PORT).into(),
        IpAddr::V6(address) => SocketAddrV6::new(address, PORT, 0, scope).into(),
    }
}

/// A socket that is not connected and never fragments sends 0 as IPv4's identification, which the CRC covers.
fn new_socket(address: IpAddr) -> io::Result<OwnedFd> {
    let family = match address {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, flags, None)?;
    if address.is_ipv4() {
        sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
        setsockopt(&socket, option::IpRecvTos, &true)?;
        setsockopt(&socket, option::Ipv4RecvTtl, &true)?;
    } else {
        sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?;
        setsockopt(&socket, option::Ipv6RecvTClass, &true)?;
        setsockopt(&socket, option::Ipv6RecvHopLimit, &true)?;
        accept_zero_checksums(&socket)?;
    }
    sockopt::set_socket_recv_buffer_size(&socket, BUFFER_SIZE)?;
    sockopt::set_socket_send_buffer_size(&socket, BUFFER_SIZE)?;
    if let Err(error) = setsockopt(&socket, option::UdpGroSegment, &true) {
        log::info!("RoCE receives one datagram at a time: {error}");
    }
    Ok(socket)
}

/// RoCEv2 senders leave the UDP checksum 0, which IPv6 otherwise forbids.
fn accept_zero_checksums(socket: &OwnedFd) -> io::Result<()> {
    const UDP_NO_CHECK6_RX: libc::c_int = 102;
    let (on, size): (libc::c_int, _) = (1, size_of::<libc::c_int>() as _);
    // SAFETY: the call reads `size` bytes of `on`.
    let outcome = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_UDP,
            UDP_NO_CHECK6_RX,
            (&raw const on).cast(),
            size,
        )
    };
    Ok(nix::Error::result(outcome).map(drop)?)
}
