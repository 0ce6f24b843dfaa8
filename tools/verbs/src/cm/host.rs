//! What the connection manager needs from its surroundings.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ehca_driver::Gid;
use ehca_driver::device::vfio_user::directory::{Binding, Location, Service};

use super::wire::{Mad, PathRecord};

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

/// An errno, and the reason for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal(pub(crate) i32, pub(crate) &'static str);

pub(super) fn require(condition: bool, rule: &'static str) -> Result<()> {
    condition.then_some(()).ok_or(Refusal(libc::EINVAL, rule))
}

/// One of the adapter's ports.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Port {
    pub(crate) number: u8,
    pub(crate) gid: Gid,
    pub(crate) lid: u16,
    pub(crate) sm_lid: u16,
    pub(crate) pkeys: [u16; 16],
    /// Set only on a RoCE port, to its MTU code. Its GID is then an IP address that other programs share.
    pub(crate) ethernet_mtu: Option<u8>,
}

impl Port {
    /// The partition's index in the P_Key table, whether as a full member or a limited one.
    pub(crate) fn pkey_index(&self, pkey: u16) -> Option<u16> {
        let matches = |own: &u16| own & 0x7fff != 0 && (own ^ pkey) & 0x7fff == 0;
        self.pkeys.iter().position(matches).map(|it| it as u16)
    }

    pub(super) fn route_to(&self, lid: u16, pkey: u16) -> Route {
        Route {
            port: self.number,
            lid,
            gid: None,
            qp: 1,
            pkey_index: self.pkey_index(pkey).unwrap_or(0),
        }
    }

    /// The route to the QP1 at the other end of a path.
    pub(super) fn route_along(&self, path: &PathRecord) -> Route {
        match self.ethernet_mtu {
            Some(_) => Route {
                gid: Some(path.destination_gid),
                ..self.route_to(0, path.pkey.get())
            },
            None => self.route_to(path.dlid.get(), path.pkey.get()),
        }
    }

    /// Its IP address, if it speaks RoCE.
    pub(super) fn address(&self) -> Option<IpAddr> {
        (self.ethernet_mtu).map(|_| Ipv6Addr::from(self.gid).to_canonical())
    }
}

/// Where a management datagram goes, or where it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    /// The local port's number.
    pub(crate) port: u8,
    pub(crate) lid: u16,
    /// On Ethernet, the other end's address.
    pub(crate) gid: Option<Gid>,
    pub(crate) qp: u32,
    pub(crate) pkey_index: u16,
}

/// Identifies a remote port: its LID, and on Ethernet its GID.
pub(super) type Peer = (u16, Option<Gid>);

impl Route {
    pub(super) fn peer(&self) -> Peer {
        (self.lid, self.gid)
    }
}

/// A multicast group that has been joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    pub(crate) gid: Gid,
    pub(crate) lid: u16,
    pub(crate) qkey: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IpoibDestination {
    Group(Group),
    Neighbour { lid: u16, qp: u32 },
}

/// Sending never fails, since any datagram may be lost.
pub(crate) trait Host {
    fn now(&self) -> Duration;
    fn random(&mut self) -> u32;
    fn guid(&self) -> u64;
    /// On RoCE, the top byte that our communication IDs must have. Programs there share QP1, and the
    /// switch uses this byte to deliver an answer to the one that asked.
    fn communication_tag(&self) -> Option<u8>;
    fn port(&mut self, number: u8) -> Result<Port>;

    /// Sends from QP1.
    fn send(&mut self, to: Route, datagram: &Mad);
    /// Sets or clears a connection's farewell: the REJ, DREQ or other message that the server sends to
    /// the peer if this process ends.
    fn set_farewell(&mut self, connection: u32, farewell: Option<(Route, &Mad)>);

    /// Whether this machine has the address.
    fn is_local(&self, address: SocketAddr) -> bool;
    /// Whether the machine has a route from one of its addresses to another.
    fn has_route(&self, from: IpAddr, to: SocketAddr) -> bool;
    fn may_bind_low_ports(&self) -> bool;
    /// Reserves a port, and returns its number. All of the subnet's host programs share the port spaces.
    fn bind(&mut self, id: u32, binding: Binding) -> Result<u16>;
    fn release(&mut self, id: u32);
    fn find_listener(&mut self, service: Service) -> Option<Location>;

    /// Attaches the IPoIB queue pair on port 1 to a group, and returns the queue pair's number.
    fn attach_ipoib(&mut self, group: Group) -> Result<u32>;
    fn send_ipoib(&mut self, to: IpoibDestination, packet: &[u8]);
}
