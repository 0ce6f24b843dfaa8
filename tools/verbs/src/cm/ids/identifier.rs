//! One identifier.

use ehca_driver::device::vfio_user::directory::Binding;
use ehca_driver::{Gid, Transport};

use super::early::EarlyRequest;
use crate::cm::address::{Address, space};
use crate::cm::host::{Port, Refusal, Result, require};
use crate::cm::wire::PathRecord;

/// The Q_Key of the UDP port space, and that of IPoIB's broadcast group.
const UDP_QKEY: u32 = 0x0123_4567;
const IPOIB_QKEY: u32 = 0x0b1b;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Idle,
    Bound,
    /// `room` is the free space in the backlog.
    Listening {
        room: u32,
    },
    ResolvingAddress,
    AddressResolved,
    ResolvingRoute,
    RouteResolved,
    Connecting,
    Disconnected,
}

#[derive(Clone, Default)]
pub(crate) struct Id {
    pub(super) space: u16,
    pub(super) transport: Transport,
    pub(super) state: State,
    pub(crate) source: Option<Address>,
    pub(crate) destination: Option<Address>,
    /// The adapter's port, once an address has chosen one.
    pub(crate) port: Option<Port>,
    pub(crate) pkey: u16,
    pub(crate) destination_gid: Gid,
    pub(crate) path: Option<PathRecord>,
    /// The destination is this machine, so its GID is that of whichever process listens.
    pub(super) destination_is_local: bool,
    /// Its entry in the server's directory of bound ports.
    pub(super) binding: Option<Binding>,
    pub(super) early_request: Option<EarlyRequest>,
    pub(super) connection: Option<u32>,
    pub(super) type_of_service: u8,
    pub(super) reuse_address: bool,
    pub(super) family_only: Option<bool>,
    pub(super) ack_timeout: Option<u8>,
}

impl Id {
    pub(super) fn require(&self, state: State, rule: &'static str) -> Result<()> {
        require(self.state == state, rule)
    }

    pub(super) fn require_port(&self) -> Result<Port> {
        (self.port).ok_or(Refusal(
            libc::EINVAL,
            "the id has no device until it is bound to an address or resolved",
        ))
    }

    pub(super) fn use_port(&mut self, port: Port) {
        (self.port, self.pkey) = (Some(port), port.pkeys[0]);
    }

    pub(super) fn qkey(&self) -> u32 {
        match self.space {
            space::IPOIB => IPOIB_QKEY,
            _ => UDP_QKEY,
        }
    }

    /// The service ID that goes with its source address.
    pub(crate) fn source_service_id(&self) -> u64 {
        self.source.map_or(0, |it| it.service_id(self.space))
    }

    /// The service ID that goes with its destination address.
    pub(crate) fn destination_service_id(&self) -> u64 {
        self.destination.map_or(0, |it| it.service_id(self.space))
    }
}
