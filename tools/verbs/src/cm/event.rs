//! What the connection manager tells a program.

use ehca_driver::Path;

/// The numbers are those of `enum rdma_cm_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    MulticastError = 13,
    TimeWaitExit = 15,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Event {
    pub(crate) kind: EventKind,
    /// The peer's reason if it is positive, and a negated errno otherwise.
    pub(crate) status: i32,
    pub(crate) detail: Detail,
    /// The new id of a connection request, or the membership of a multicast event.
    pub(crate) subject: Option<u32>,
}

impl Event {
    pub(crate) fn new(kind: EventKind) -> Self {
        Self::with(kind, Detail::Connection(Parameters::default()))
    }

    pub(super) fn with(kind: EventKind, detail: Detail) -> Self {
        Self {
            kind,
            status: 0,
            detail,
            subject: None,
        }
    }

    pub(super) fn failure(kind: EventKind, errno: i32) -> Self {
        Self {
            status: -errno,
            ..Self::new(kind)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    Connection(Parameters),
    Datagram(Datagram),
}

/// As in `struct rdma_conn_param`. An event gives the peer's, seen from our side.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) qp: u32,
    /// Only for datagrams. 0 means the port space's default.
    pub(crate) qkey: u32,
    pub(crate) has_srq: bool,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) flow_control: bool,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) private_data: Vec<u8>,
}

/// As in `struct rdma_ud_param`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Datagram {
    pub(crate) port: u8,
    pub(crate) path: Path,
    pub(crate) qp: u32,
    pub(crate) qkey: u32,
    pub(crate) private_data: Vec<u8>,
}
