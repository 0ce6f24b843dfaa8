//! What differs when the process's adapter has an Ethernet port.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;

use ehca_driver::{Features, GRH_SPACE, Gid, GlobalRoute};

use crate::adapter;

/// Linux replaces the program's hop limit by that of the route, which is this unless somebody has changed it.
pub(crate) const HOP_LIMIT: u8 = 64;

pub(crate) fn is_ethernet() -> bool {
    adapter::current().is_some_and(|adapter| adapter.driver.features().contains(Features::ROCE))
}

/// The kernel's number for the interface that has the port's address, or 0.
pub(crate) fn interface_index() -> u32 {
    static INDEX: OnceLock<u32> = OnceLock::new();
    let find = || {
        let root = std::env::var_os(ehca_sysfs::ROOT_VARIABLE)?;
        let name = ehca_sysfs::interface(root.as_ref()).ok()?;
        let socket = UnixDatagram::unbound().ok()?;
        rustix::net::netdevice::name_to_index(socket, &name).ok()
    };
    *INDEX.get_or_init(|| find().unwrap_or(0))
}

/// The route back to a datagram's sender, from the IP header at the start of its buffer. `own` is the port's
/// address, which tells the two kinds of header apart.
pub(crate) fn reply_route(header: &[u8; GRH_SPACE], own: Gid) -> GlobalRoute {
    let (destination, traffic_class) = match Ipv6Addr::from(own).to_ipv4_mapped() {
        Some(_) => {
            let source = Ipv4Addr::from(std::array::from_fn(|index| header[32 + index]));
            (source.to_ipv6_mapped().octets(), header[21])
        }
        None => (
            std::array::from_fn(|index| header[8 + index]),
            header[0] << 4 | header[1] >> 4,
        ),
    };
    GlobalRoute {
        destination,
        source_index: 1,
        traffic_class,
        flow_label: 0,
        hop_limit: HOP_LIMIT,
    }
}
