//! The commands and replies of `<rdma/rdma_user_cm.h>`, and what they mean to the connection manager.

use std::net::{SocketAddr, SocketAddrV6};

use ehca_driver::{Gid, Path};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::cm::{AF_IB, Address, Datagram, Detail, IbAddress, Parameters, PathRecord};
use crate::error::{Error, Result};

macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident { $($member:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $member: $type),* }
    )*};
}

/// The commands that carry only IP addresses are left out: librdmacm has no use for them once it has
/// found that `AF_IB` works.
pub(super) mod command {
    pub(crate) const CREATE_ID: u32 = 0;
    pub(crate) const DESTROY_ID: u32 = 1;
    pub(crate) const RESOLVE_ROUTE: u32 = 4;
    pub(crate) const CONNECT: u32 = 6;
    pub(crate) const LISTEN: u32 = 7;
    pub(crate) const ACCEPT: u32 = 8;
    pub(crate) const REJECT: u32 = 9;
    pub(crate) const DISCONNECT: u32 = 10;
    pub(crate) const INIT_QP_ATTR: u32 = 11;
    pub(crate) const GET_EVENT: u32 = 12;
    pub(crate) const SET_OPTION: u32 = 14;
    pub(crate) const NOTIFY: u32 = 15;
    pub(crate) const LEAVE_MCAST: u32 = 17;
    pub(crate) const MIGRATE_ID: u32 = 18;
    pub(crate) const QUERY: u32 = 19;
    pub(crate) const BIND: u32 = 20;
    pub(crate) const RESOLVE_ADDR: u32 = 21;
    pub(crate) const JOIN_MCAST: u32 = 22;
    pub(crate) const WRITE_CM_EVENT: u32 = 24;
}

layouts! {
    Header { command: u32, size_in: u16, size_out: u16 }

    CreateId { uid: u64, response: u64, space: u16, qp_type: u8, reserved: [u8; 5] }
    /// The form of each command that takes an id and one number.
    IdAndValue { id: u32, value: u32 }
    /// The same, with a reply.
    IdAndValueWithReply { response: u64, id: u32, value: u32 }
    Bind { id: u32, size: u16, reserved: u16, address: Storage }
    ResolveAddress {
        id: u32, timeout_ms: u32, source_size: u16, destination_size: u16, reserved: u32,
        source: Storage, destination: Storage,
    }
    Connect { parameters: ConnectionParameters, id: u32, reserved: u32 }
    Accept { uid: u64, parameters: ConnectionParameters, id: u32, reserved: u32 }
    Reject { id: u32, length: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256] }
    SetOption { value: u64, id: u32, level: u32, name: u32, length: u32 }
    Join { response: u64, uid: u64, id: u32, size: u16, flags: u16, address: Storage }
    WriteEvent { id: u32, reserved: u32, kind: u32, status: i32, argument: [u8; 8] }

    Addresses {
        node_guid: U64, port: u8, reserved: u8, pkey: U16, source_size: u16, destination_size: u16,
        source: Storage, destination: Storage, device_index: u32, reserved_too: u32,
    }
    PathData { flags: u32, reserved: u32, path: PathRecord }
    Paths { count: u32, reserved: u32, first: PathData }
    EventReply { uid: u64, id: u32, kind: u32, status: i32, detail: [u8; 308], ece: [u32; 2] }
    QpAttributes {
        mask: u32, state: u32, current_state: u32, path_mtu: u32, migration_state: u32, qkey: u32,
        receive_psn: u32, send_psn: u32, destination_qp: u32, access: u32,
        address: AddressAttributes, alternate_address: AddressAttributes, capacity: [u32; 5],
        pkey_index: u16, alternate_pkey_index: u16, draining: [u8; 2], initiator_depth: u8,
        responder_resources: u8, rnr_timer: u8, port: u8, timeout: u8, retry_count: u8,
        rnr_retry_count: u8, alternate_and_reserved: [u8; 7],
    }

    ConnectionParameters {
        qp: u32, qkey: u32, private_data: [u8; 256], length: u8, has_srq: u8, responder_resources: u8,
        initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, valid: u8,
    }
    DatagramParameters {
        qp: u32, qkey: u32, address: AddressAttributes, private_data: [u8; 256], length: u8, reserved: [u8; 7],
    }
    AddressAttributes {
        destination_gid: Gid, flow_label: u32, source_index: u8, hop_limit: u8, traffic_class: u8, reserved: u8,
        dlid: u16, service_level: u8, path_bits: u8, static_rate: u8, is_global: u8, port: u8, reserved_too: u8,
    }

    /// `struct sockaddr_storage`.
    Storage { bytes: [u8; 128] }
    Ipv4 { family: u16, port: U16, address: [u8; 4], zero: [u8; 8] }
    Ipv6 { family: u16, port: U16, flow: u32, address: [u8; 16], scope: u32 }
    Ib { family: u16, pkey: U16, flow: U32, gid: Gid, service_id: U64, service_mask: U64, scope: u64 }
}

/// The flags of a primary path that serves both directions, and management datagrams too.
pub(super) const BIDIRECTIONAL_PRIMARY: u32 = 0x2b;

/// The start of `bytes`, if they are enough.
pub(super) fn read<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    let read = T::read_from_prefix(bytes).map(|(value, _)| value);
    read.map_err(|_| Error::invalid("the command, or an address in it, is too short"))
}

/// `bytes`, followed by zeros.
pub(super) fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

impl Storage {
    pub(super) fn address(&self, size: u16) -> Result<Address> {
        let bytes = &self.bytes[..self.bytes.len().min(size.into())];
        Ok(match read::<u16>(bytes)?.into() {
            libc::AF_INET => {
                read(bytes).map(|it: Ipv4| Address::Ip((it.address, it.port.get()).into()))?
            }
            libc::AF_INET6 => {
                let Ipv6 {
                    address,
                    port,
                    flow,
                    scope,
                    ..
                } = read(bytes)?;
                Address::Ip(SocketAddrV6::new(address.into(), port.get(), flow, scope).into())
            }
            family if family == i32::from(AF_IB) => read(bytes).map(|it: Ib| {
                Address::Ib(IbAddress {
                    gid: it.gid,
                    pkey: it.pkey.get(),
                    service_id: it.service_id.get(),
                    service_mask: it.service_mask.get(),
                })
            })?,
            _ => {
                return Err(Error::new(
                    libc::EAFNOSUPPORT,
                    "the address is not IPv4, IPv6 or InfiniBand",
                ));
            }
        })
    }

    /// The address as a `sockaddr`, and the size of that.
    pub(super) fn of(address: Option<Address>) -> (Self, u16) {
        let store = |bytes: &[u8]| {
            (
                Self {
                    bytes: padded(bytes),
                },
                bytes.len() as u16,
            )
        };
        match address {
            None => store(&[]),
            Some(Address::Ip(SocketAddr::V4(it))) => {
                let (family, port) = (libc::AF_INET as u16, it.port().into());
                store(
                    Ipv4 {
                        family,
                        port,
                        address: it.ip().octets(),
                        zero: [0; 8],
                    }
                    .as_bytes(),
                )
            }
            Some(Address::Ip(SocketAddr::V6(it))) => {
                let (family, port, address) =
                    (libc::AF_INET6 as u16, it.port().into(), it.ip().octets());
                store(
                    Ipv6 {
                        family,
                        port,
                        flow: it.flowinfo(),
                        address,
                        scope: it.scope_id(),
                    }
                    .as_bytes(),
                )
            }
            Some(Address::Ib(it)) => {
                let address = Ib {
                    family: AF_IB,
                    pkey: it.pkey.into(),
                    gid: it.gid,
                    service_id: it.service_id.into(),
                    service_mask: it.service_mask.into(),
                    ..Ib::new_zeroed()
                };
                store(address.as_bytes())
            }
        }
    }
}

impl ConnectionParameters {
    pub(super) fn given(&self) -> Option<Parameters> {
        (self.valid != 0).then(|| Parameters {
            qp: self.qp & 0xff_ffff,
            qkey: self.qkey,
            has_srq: self.has_srq != 0,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: self.flow_control != 0,
            retry_count: self.retry_count,
            rnr_retry_count: self.rnr_retry_count,
            private_data: self.private_data[..self.length.into()].into(),
        })
    }

    fn of(peer: &Parameters) -> Self {
        Self {
            qp: peer.qp,
            qkey: peer.qkey,
            private_data: padded(&peer.private_data),
            length: peer.private_data.len() as u8,
            has_srq: peer.has_srq.into(),
            responder_resources: peer.responder_resources,
            initiator_depth: peer.initiator_depth,
            flow_control: peer.flow_control.into(),
            retry_count: peer.retry_count,
            rnr_retry_count: peer.rnr_retry_count,
            valid: 0,
        }
    }
}

impl DatagramParameters {
    fn of(service: &Datagram) -> Self {
        Self {
            qp: service.qp,
            qkey: service.qkey,
            address: AddressAttributes::of(&service.path, service.port),
            private_data: padded(&service.private_data),
            length: service.private_data.len() as u8,
            reserved: [0; _],
        }
    }
}

impl AddressAttributes {
    pub(super) fn of(path: &Path, port: u8) -> Self {
        let route = path.grh.unwrap_or_default();
        Self {
            destination_gid: route.destination,
            flow_label: route.flow_label,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            dlid: path.dlid,
            service_level: path.service_level,
            is_global: path.grh.is_some().into(),
            port,
            ..Self::new_zeroed()
        }
    }
}

impl EventReply {
    pub(super) fn new(kind: u32, status: i32, detail: &[u8]) -> Self {
        Self {
            kind,
            status,
            detail: padded(detail),
            ..Self::new_zeroed()
        }
    }

    pub(super) fn of(event: &crate::cm::Event) -> Self {
        let reply = |detail: &[u8]| Self::new(event.kind as u32, event.status, detail);
        match &event.detail {
            Detail::Connection(peer) => reply(ConnectionParameters::of(peer).as_bytes()),
            Detail::Datagram(service) => reply(DatagramParameters::of(service).as_bytes()),
        }
    }
}
