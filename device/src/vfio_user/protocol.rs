//! The messages of vfio-user 0.1, in the host's byte order, and our extensions.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use vfio_bindings::bindings::vfio::{VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_BAR2_REGION_INDEX};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Bar;

/// The most descriptors in one message: one for each MSI-X vector.
pub(super) const MAX_DESCRIPTORS: usize = 16;
/// The most bytes in one region access: the whole of BAR0.
pub(super) const MAX_TRANSFER: usize = 16 << 10;
/// The most bytes of saved state or of a dirty bitmap in one message: the protocol's default.
pub(super) const MAX_BULK: usize = 1 << 20;
/// The largest message, with its header, apart from those that carry saved state or a bitmap.
pub(super) const MAX_MESSAGE: usize = size_of::<Header>() + size_of::<Access>() + MAX_TRANSFER;

pub(super) mod command {
    pub(crate) const VERSION: u16 = 1;
    pub(crate) const DMA_MAP: u16 = 2;
    pub(crate) const DMA_UNMAP: u16 = 3;
    pub(crate) const DEVICE_GET_INFO: u16 = 4;
    pub(crate) const DEVICE_GET_REGION_INFO: u16 = 5;
    pub(crate) const DEVICE_GET_IRQ_INFO: u16 = 7;
    pub(crate) const DEVICE_SET_IRQS: u16 = 8;
    pub(crate) const REGION_READ: u16 = 9;
    pub(crate) const REGION_WRITE: u16 = 10;
    pub(crate) const DEVICE_RESET: u16 = 13;
    pub(crate) const DEVICE_FEATURE: u16 = 16;
    pub(crate) const MIG_DATA_READ: u16 = 17;
    pub(crate) const MIG_DATA_WRITE: u16 = 18;
    /// Ours. Unknown unless the handshake has agreed on `ehca_process_memory`.
    pub(crate) const PROCESS_MAP: u16 = 0xe4ca;
    /// Ours: a request to RDMA CM's directory. Only the `any` socket knows it.
    pub(crate) const DIRECTORY: u16 = 0xe4cb;
    /// Ours: the desk of a thread that fetches long payloads for a process that is mapped by its pid.
    pub(crate) const COPIER: u16 = 0xe4cc;
}

pub(super) mod flag {
    pub(crate) const TYPE: u32 = 0xf;
    pub(crate) const REPLY: u32 = 1;
    pub(crate) const NO_REPLY: u32 = 1 << 4;
    pub(crate) const ERROR: u32 = 1 << 5;
}

/// Among a map's flags: the descriptor is to be mapped, which is also the default.
pub(super) const MAP_BY_MMAP: u32 = 1 << 2;

macro_rules! messages {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub(super) struct $name { $($(#[$doc])* pub(super) $field: $type),* }
    )*};
}

messages! {
    /// Starts every message. `size` counts the header too.
    Header { id: u16, command: u16, size: u32, flags: u32, error: u32 }
    /// May be followed by a [`Handshake`] and a NUL.
    Version { major: u16, minor: u16 }
    Map { argsz: u32, flags: u32, offset: u64, address: u64, size: u64 }
    Unmap { argsz: u32, flags: u32, address: u64, size: u64 }
    DeviceInfo { argsz: u32, flags: u32, regions: u32, irqs: u32 }
    RegionInfo { argsz: u32, flags: u32, index: u32, cap_offset: u32, size: u64, offset: u64 }
    IrqInfo { argsz: u32, flags: u32, index: u32, count: u32 }
    SetIrqs { argsz: u32, flags: u32, index: u32, start: u32, count: u32 }
    /// Followed by the data, in a write and in the reply to a read.
    Access { offset: u64, region: u32, count: u32 }
    /// Followed by the feature's own data.
    Feature { argsz: u32, flags: u32 }
    DeviceState { state: u32, data_fd: u32 }
    /// Followed by the ranges.
    LoggingControl { page_size: u64, ranges: u32, reserved: u32 }
    LoggingRange { address: u64, length: u64 }
    /// Followed by the bitmap, in the reply.
    LoggingReport { address: u64, length: u64, page_size: u64 }
    /// Followed by the data, in a write and in the reply to a read.
    MigrationData { argsz: u32, size: u32 }
    /// Maps the client's ordinary memory: through an attached `/proc/PID/mem`, or else by its pid.
    ProcessMap {
        own_address: u64,
        address: u64,
        size: u64,
        /// Where in its memory the client keeps the handshake's challenge.
        proof_address: u64,
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Handshake {
    pub(super) capabilities: Capabilities,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Capabilities {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) max_msg_fds: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) max_data_xfer_size: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) max_dma_maps: Option<usize>,
    /// A client asks for the extension with any number. The server agrees with a random challenge.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ehca_process_memory: Option<u64>,
}

impl Handshake {
    /// Parses what follows a [`Version`].
    pub(super) fn parse(text: &[u8]) -> Result<Self, Refusal> {
        match text {
            [] => Ok(Self::default()),
            [json @ .., 0] => serde_json::from_slice(json)
                .map_err(|error| Refusal::invalid(format!("bad capabilities: {error}"))),
            _ => Err(Refusal::invalid("the capabilities do not end with a NUL")),
        }
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut text = serde_json::to_vec(self).expect("numbers always serialize");
        text.push(0);
        text
    }
}

pub(super) fn region(bar: Bar) -> u32 {
    match bar {
        Bar::Control => VFIO_PCI_BAR0_REGION_INDEX,
        Bar::Pages => VFIO_PCI_BAR2_REGION_INDEX,
    }
}

/// Why a command failed: a number for the client and words for the log.
pub(super) struct Refusal {
    pub(super) errno: Errno,
    pub(super) reason: String,
}

impl Refusal {
    pub(super) fn new(errno: Errno, reason: impl ToString) -> Self {
        Self {
            errno,
            reason: reason.to_string(),
        }
    }

    pub(super) fn invalid(reason: impl ToString) -> Self {
        Self::new(Errno::INVAL, reason)
    }
}

/// Checks that the client has left room for a reply of this size.
pub(super) fn require_room(argsz: u32, size: usize) -> Result<(), Refusal> {
    match size <= argsz as usize {
        true => Ok(()),
        false => Err(Refusal::invalid(format!(
            "argsz is {argsz}, and the reply needs {size}"
        ))),
    }
}

/// Splits a body into its fixed part and the rest.
pub(super) fn split<T: FromBytes>(body: &[u8]) -> Result<(T, &[u8]), Refusal> {
    T::read_from_prefix(body).map_err(|_| Refusal::invalid("the message is too short"))
}
