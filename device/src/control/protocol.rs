//! The lines that cross the control socket. Each request is answered by a `Result<T, String>`.

use serde::{Deserialize, Serialize};

use crate::{Bar, Fault, RingKind, TraceEvent, Traced};

/// The longest request, with its newline.
pub(super) const MAX_REQUEST: usize = 4096;
/// The most guest memory that one request reads.
pub(super) const MAX_READ: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Status,
    Inject(Fault),
    ClearFaults,
    SetLink {
        adapter: usize,
        port: u8,
        up: bool,
    },
    Load {
        adapter: usize,
        bar: Bar,
        offset: u64,
    },
    Store {
        adapter: usize,
        bar: Bar,
        offset: u64,
        value: u64,
    },
    Hypercall {
        adapter: usize,
        opcode: u64,
        args: [u64; 9],
    },
    ReadMemory {
        adapter: usize,
        address: u64,
        length: usize,
    },
    Dump {
        adapter: usize,
        kind: RingKind,
        number: u32,
    },
    /// After its answer, the server sends only [`TraceLine`]s.
    Trace(TraceFilter),
}

/// The names by which a [`TraceFilter`] chooses kinds of event.
pub const TRACE_KINDS: &[&str] = &[
    "hypercall",
    "store",
    "doorbell",
    "fetched",
    "dma",
    "sent",
    "arrived",
    "dropped",
    "completion",
    "event",
    "interrupt",
    "state",
    "mistake",
];

fn kind_name(what: &Traced) -> &'static str {
    match what {
        Traced::Hypercall { .. } => "hypercall",
        Traced::Store { .. } => "store",
        Traced::Doorbell { .. } => "doorbell",
        Traced::Fetched { .. } => "fetched",
        Traced::Dma { .. } => "dma",
        Traced::Sent { .. } => "sent",
        Traced::Arrived { .. } => "arrived",
        Traced::Dropped { .. } => "dropped",
        Traced::Completion { .. } => "completion",
        Traced::Event { .. } => "event",
        Traced::Interrupt { .. } => "interrupt",
        Traced::State { .. } => "state",
        Traced::Mistake { .. } => "mistake",
    }
}

/// Which events to follow. An event must meet every condition that is set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TraceFilter {
    /// The adapter's index.
    pub adapter: Option<usize>,
    /// The queue pair's number.
    pub qp: Option<u32>,
    /// The work request's id.
    pub work_request: Option<u64>,
    /// Any of [`TRACE_KINDS`]. Empty means all.
    pub kinds: Vec<String>,
}

impl TraceFilter {
    pub(super) fn matches(&self, event: &TraceEvent) -> bool {
        self.adapter.is_none_or(|adapter| adapter == event.adapter)
            && (self.qp.is_none() || self.qp == event.qp)
            && (self.work_request.is_none() || self.work_request == event.work_request)
            && (self.kinds.is_empty()
                || self.kinds.iter().any(|kind| kind == kind_name(&event.what)))
    }
}

/// One line of a followed trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TraceLine {
    /// A [`TraceEvent`], in both of its forms.
    Event {
        /// As it is displayed.
        text: String,
        /// As it is serialized.
        json: serde_json::Value,
    },
    /// So many events, matching or not, were dropped because the reader fell behind.
    Lost(u64),
}
