//! The InfiniBand transport of the eHCA emulator: RC, UC and UD queue pairs, without I/O or a clock.
//!
//! A [`QueuePair`] is plain data. Its owner calls [`QueuePair::transmit`] while
//! [`QueuePair::has_work`], [`QueuePair::receive`] for each arriving [`Batch`], and
//! [`QueuePair::expire`] at [`QueuePair::deadline`]. Time, rings, memory and completions all come
//! through the [`Host`] passed to each call.
//!
//! A batch holds parsed headers and says where the payloads are, so no byte of them passes through this
//! crate. [`Packet`] is the flat view of one packet that traces give, and [`wire`] turns it into bytes.
//!
//! This crate serves `ehca-device`. Apart from the packet types that it re-exports, nothing here is a
//! stable interface.

#![forbid(unsafe_code)]

mod attributes;
mod batch;
mod host;
mod packet;
mod path;
mod psn;
mod queue_pair;
mod registers;
mod requester;
mod responder;
pub mod saved;
pub mod wire;
mod work;

pub use attributes::BadAttribute;
pub use batch::{
    Answer, Atomic, Batch, Body, Burst, Extra, Header, Limit, Payload, Request, Response, Service,
    Span, Volume,
};
pub use host::{
    Access, Denied, Discard, ENTRY_PIECE, FailedRequest, Host, KeyRequest, Nanos, PlaceError, Port,
    Sge, UpdateError,
};
pub use packet::{Grh, Kind, Packet, Syndrome, Transport};
pub use psn::Psn;
pub use queue_pair::{Config, Progress, QueuePair, Received};

/// The read slots of `hipz_qpedmm`. A stock eHCA has no more reads and atomics unanswered than that.
pub const READ_SLOTS: usize = 4;
/// The longest message.
pub const MAX_MESSAGE: u32 = 1 << 31;
/// The most payload in one packet.
const MAX_MTU: u32 = 4096;
/// The most packets in one burst.
const MAX_BURST: u32 = 64;
/// The size of a port's P_Key table.
pub const PKEYS: usize = 16;

const UNREADABLE: Discard = Discard::Other("the sender's memory could not be read");
