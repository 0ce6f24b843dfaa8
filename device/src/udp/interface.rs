//! The network interface that has an address.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

pub(super) fn ip_of(address: &SockaddrStorage) -> Option<(IpAddr, u16)> {
    match (address.as_sockaddr_in(), address.as_sockaddr_in6()) {
        (Some(address), _) => Some((address.ip().into(), address.port())),
        (_, Some(address)) => Some((address.ip().into(), address.port())),
        _ => None,
    }
}

/// The name of the interface that has `address`. The loopback interface has all of 127.0.0.0/8.
pub(super) fn name(address: IpAddr) -> io::Result<Option<String>> {
    let has_it = |entry: &InterfaceAddress| match entry.address.as_ref().and_then(ip_of) {
        Some((own, _)) if entry.flags.contains(InterfaceFlags::IFF_LOOPBACK) => {
            own == address || (own.is_loopback() && address.is_loopback() && address.is_ipv4())
        }
        own => own.is_some_and(|(own, _)| own == address),
    };
    // An alias, such as eth0:1, is no interface.
    let base = |name: &str| name.split(':').next().unwrap_or(name).to_owned();
    Ok(getifaddrs()?
        .find(has_it)
        .map(|it| base(&it.interface_name)))
}

/// `/sys` may show another network namespace than ours, so a socket is asked.
pub(super) fn mtu(socket: BorrowedFd, name: &str) -> io::Result<u32> {
    let mut request = libc::ifreq {
        ifr_name: [0; _],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 },
    };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(name.bytes())
    {
        *place = byte as _;
    }
    // SAFETY: the call reads the name, which ends with a NUL, and writes the member that is then read.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) {
            0 => Ok(request.ifr_ifru.ifru_mtu.cast_unsigned()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
