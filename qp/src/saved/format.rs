//! The stored form of a transport. A member has the meaning of the live one with its name.
//!
//! Names are part of the format. A new member needs `#[serde(default)]`, with the value that older state
//! stands for.

#![allow(missing_docs, reason = "the live structures describe the members")]

use serde::{Deserialize, Serialize};

use super::list::List;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Service {
    Rc,
    Uc,
    Ud,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TransportState {
    pub(crate) alias_port: Option<u8>,
    #[serde(default)]
    pub(crate) is_qp0: bool,
    pub(crate) state: u8,
    pub(crate) enabled: bool,
    pub(crate) cause: u8,
    pub(crate) primary: Path,
    pub(crate) destination_qp: u32,
    pub(crate) qkey: u32,
    pub(crate) mtu: u32,
    pub(crate) requester_next: bool,
    pub(crate) requester: Requester,
    pub(crate) responder: Responder,
    /// Those of `hipz_qpedmm` that are not 0, by their offset in it.
    pub(crate) registers: List<(u16, u64), 512>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Path {
    pub(crate) dlid: u16,
    pub(crate) pkey_index: u16,
    pub(crate) service_level: u8,
    pub(crate) has_grh: bool,
    pub(crate) path_bits: u8,
    pub(crate) port: u8,
    pub(crate) static_rate: u8,
    pub(crate) timeout: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Requester {
    pub(crate) posted: u64,
    pub(crate) completed: u64,
    /// The first PSN of the window's first request. The others follow it with no gap.
    pub(crate) first_psn: u32,
    pub(crate) window: List<Started, 256>,
    pub(crate) cursor: u8,
    pub(crate) blocked: bool,
    pub(crate) unacked: u32,
    pub(crate) next_psn: u32,
    pub(crate) high_psn: u32,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
    pub(crate) resent: bool,
    pub(crate) draining: bool,
    pub(crate) timer: Timer,
    pub(crate) depth: u8,
    pub(crate) total_retries: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Started {
    pub(crate) id: u64,
    pub(crate) length: u32,
    pub(crate) status: u32,
    pub(crate) operation: u8,
    pub(crate) signalled: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Timer {
    Off,
    Ack(u64),
    Rnr(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Responder {
    pub(crate) expected: u32,
    pub(crate) msn: u32,
    pub(crate) incoming: Incoming,
    /// The receive that is held.
    pub(crate) receive: Option<Receive>,
    pub(crate) receive_fault: Option<ReceiveFault>,
    pub(crate) acknowledge: Option<(u32, Syndrome)>,
    pub(crate) nak_sent: bool,
    pub(crate) failing: Option<Fatal>,
    pub(crate) established: bool,
    pub(crate) must_flush: bool,
    pub(crate) depth: u8,
    pub(crate) rnr_timer: u8,
    pub(crate) access: u32,
    /// The entries of each ring that have been used.
    pub(crate) reads: List<Answer, 64>,
    pub(crate) atomics: List<Answer, 64>,
    pub(crate) oldest: [u8; 2],
    pub(crate) in_slot: [u8; 4],
}

/// An address, a key and a length.
pub(crate) type Sge = (u64, u32, u32);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) enum Incoming {
    Nothing,
    Send { received: u32 },
    Write { target: Sge, received: u32 },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Receive {
    pub(crate) id: u64,
    pub(crate) list: List<Sge, 256>,
    pub(crate) capacity: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum ReceiveFault {
    Empty,
    Unreadable,
    Malformed,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Syndrome {
    Ack,
    Rnr(u8),
    SequenceError,
    InvalidRequest,
    AccessError,
    OperationError,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fatal {
    pub(crate) syndrome: Syndrome,
    pub(crate) cause: u8,
    pub(crate) status: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Answer {
    pub(crate) place: u8,
    pub(crate) first_psn: u32,
    pub(crate) next: u32,
    pub(crate) msn: u32,
    pub(crate) value: u64,
    pub(crate) source: Sge,
    pub(crate) owes_ack: bool,
    pub(crate) due: bool,
    pub(crate) starting: bool,
    pub(crate) unanswered: bool,
}
