//! A decoded account of what the adapters do.

use std::fmt::{self, Display, Formatter};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ehca_mmio::BLOCKS;
use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::decode::Packed;
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::work::Operation;
use serde::{Serialize, Serializer};

use crate::{Mistake, Packet, lock};

/// The most events that wait for one reader.
const BACKLOG: usize = 1 << 16;

/// One thing that happened.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TraceEvent {
    /// The subnet's time. In JSON, `time_ns`.
    #[serde(rename = "time_ns", serialize_with = "as_nanoseconds")]
    pub time: Duration,
    /// The adapter's index.
    pub adapter: usize,
    /// The queue pair concerned.
    pub qp: Option<u32>,
    /// The id of the work request concerned. For a response, it is the requester's.
    pub work_request: Option<u64>,
    /// What it was.
    #[serde(flatten)]
    pub what: Traced,
}

/// The kinds of event. In JSON, `type` names the kind and codes are given by name.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the members' names are the description")]
pub enum Traced {
    /// A hypercall returned.
    #[non_exhaustive]
    Hypercall {
        #[serde(serialize_with = "as_text")]
        opcode: Opcode,
        args: [u64; 9],
        #[serde(serialize_with = "as_text")]
        code: ReturnCode,
        outputs: [u64; 9],
        /// The arguments, with the members of H_MODIFY_QP's block that its mask names.
        named_args: Named,
        named_outputs: Named,
    },
    /// A store to a register other than the mailbox and the work queues' doorbells.
    #[non_exhaustive]
    Store { register: &'static str, value: u64 },
    /// A doorbell or its shadow announced an entry, numbered from 0 at RESET. Addresses are DMA addresses.
    #[non_exhaustive]
    Doorbell {
        register: &'static str,
        entry: u64,
        address: u64,
    },
    /// A send request was read from its ring, and started.
    #[non_exhaustive]
    Fetched {
        #[serde(serialize_with = "as_text")]
        operation: Operation,
        length: u32,
    },
    /// A run of a payload is read or written.
    #[non_exhaustive]
    Dma {
        is_write: bool,
        address: u64,
        length: u32,
    },
    /// A packet left.
    Sent { packet: Packet },
    /// A packet was lost, or its receiver refused it.
    #[non_exhaustive]
    Dropped {
        packet: Packet,
        reason: &'static str,
    },
    /// A completion was written.
    #[non_exhaustive]
    Completion {
        cq: u32,
        #[serde(serialize_with = "as_text")]
        operation: Operation,
        #[serde(serialize_with = "as_text")]
        status: Status,
        length: u32,
        address: u64,
    },
    /// An entry was written to an event queue or the notification queue.
    #[non_exhaustive]
    Event {
        name: &'static str,
        entry: u64,
        address: u64,
    },
    /// An interrupt was raised, or a fault swallowed it.
    #[non_exhaustive]
    Interrupt { vector: u16, lost: bool },
    /// A queue pair changed state.
    #[non_exhaustive]
    State {
        #[serde(serialize_with = "as_text")]
        from: QpState,
        #[serde(serialize_with = "as_text")]
        to: QpState,
    },
    /// The driver broke a rule.
    Mistake { mistake: Box<Mistake> },
    /// A packet came from another machine.
    #[non_exhaustive]
    Arrived { packet: Packet },
}

/// Values in words, each with its name. In JSON it is an object.
#[derive(Clone, Debug, Default)]
pub struct Named(Vec<(String, String)>);

impl Named {
    pub(crate) fn add(&mut self, name: impl Display, value: impl Display) {
        self.0.push((name.to_string(), value.to_string()));
    }

    /// The value that has this name.
    pub fn get(&self, name: &str) -> Option<&str> {
        let found = self.0.iter().find(|(own, _)| own == name);
        found.map(|(_, value)| value.as_str())
    }
}

impl Display for Named {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, (name, value)) in self.0.iter().enumerate() {
            write!(f, "{}{name}={value}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}

impl Serialize for Named {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn as_nanoseconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(crate::time::nanos(*time))
}

/// Registers in hexadecimal, without the zeros at the end.
pub(crate) struct Registers<'a>(pub(crate) &'a [u64]);

impl Display for Registers<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let used = self.0.iter().rposition(|&value| value != 0);
        let used = &self.0[..used.map_or(0, |last| last + 1)];
        let texts: Vec<_> = used.iter().map(|value| format!("{value:#x}")).collect();
        write!(f, "({})", texts.join(", "))
    }
}

impl Display for TraceEvent {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:12.6} hca{}", self.time.as_secs_f64(), self.adapter)?;
        if let Some(qp) = self.qp {
            write!(f, " qp {qp}")?;
        }
        if let Some(id) = self.work_request {
            write!(f, " wr {id:#x}")?;
        }
        write!(f, ": {}", self.what)
    }
}

impl Display for Traced {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hypercall {
                opcode,
                code,
                named_args,
                named_outputs,
                ..
            } => {
                write!(f, "{opcode}({named_args}) = {code}")?;
                match named_outputs.0[..] {
                    [] => Ok(()),
                    _ => write!(f, "({named_outputs})"),
                }
            }
            &Self::Store { register, value } => {
                let mut all = BLOCKS.iter().flat_map(|block| block.registers);
                let found = all.find(|it| it.name == register);
                let (owner, fields) = (register, found.map_or(&[][..], |it| it.fields));
                write!(
                    f,
                    "store {} to {register}",
                    Packed {
                        owner,
                        fields,
                        value
                    }
                )
            }
            Self::Doorbell {
                register,
                entry,
                address,
            } => write!(f, "doorbell {register}, entry {entry} at {address:#x}"),
            Self::Dma {
                is_write,
                address,
                length,
            } => {
                let direction = if *is_write { "write" } else { "read" };
                write!(f, "DMA {direction} of {length} bytes at {address:#x}")
            }
            Self::Fetched { operation, length } => write!(f, "fetched {operation}, {length} bytes"),
            Self::Sent { packet } => write!(f, "sent {packet}"),
            Self::Arrived { packet } => write!(f, "arrived {packet}"),
            Self::Dropped { packet, reason } => write!(f, "dropped {packet}: {reason}"),
            Self::Completion {
                cq,
                operation,
                status,
                length,
                address,
            } => {
                write!(
                    f,
                    "completion on CQ {cq} at {address:#x}: {operation} {status}, {length} bytes"
                )
            }
            Self::Event {
                name,
                entry,
                address,
            } => write!(f, "event {name} at {address:#x}, {entry:#018x}"),
            Self::Interrupt {
                vector,
                lost: false,
            } => write!(f, "interrupt {vector}"),
            Self::Interrupt { vector, lost: true } => {
                write!(f, "interrupt {vector}, lost to a fault")
            }
            Self::State { from, to } => write!(f, "state {from} to {to}"),
            Self::Mistake { mistake } => write!(f, "mistake: {mistake}"),
        }
    }
}

#[derive(Default)]
struct Backlog {
    events: Vec<TraceEvent>,
    lost: u64,
}

/// A reader of a subnet's events. Up to 65,536 wait for it; later ones are counted and lost.
pub struct Trace(Arc<Mutex<Backlog>>);

impl Trace {
    /// The events since the last call.
    pub fn take(&self) -> Vec<TraceEvent> {
        std::mem::take(&mut lock(&self.0).events)
    }

    /// How many events have been lost in all.
    pub fn lost(&self) -> u64 {
        lock(&self.0).lost
    }
}

/// The queue pair and work request that an event is about.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Subject {
    pub(crate) qp: Option<u32>,
    pub(crate) work_request: Option<u64>,
}

impl Subject {
    #[inline]
    pub(crate) fn new(qp: u32, work_request: Option<u64>) -> Self {
        let qp = Some(qp);
        Self { qp, work_request }
    }
}

/// The readers that follow events. Each adapter has its own copy of the list.
#[derive(Clone, Default)]
pub(crate) struct Tracer {
    readers: Vec<Weak<Mutex<Backlog>>>,
}

impl Tracer {
    pub(crate) fn follow(&mut self) -> Trace {
        let backlog = Arc::default();
        self.readers.retain(|reader| reader.strong_count() > 0);
        self.readers.push(Arc::downgrade(&backlog));
        Trace(backlog)
    }

    pub(crate) fn is_on(&self) -> bool {
        !self.readers.is_empty()
    }

    #[cold]
    pub(crate) fn emit(&mut self, event: &TraceEvent) {
        self.readers.retain(|reader| {
            let Some(backlog) = reader.upgrade() else {
                return false;
            };
            let mut backlog = lock(&backlog);
            match backlog.events.len() < BACKLOG {
                true => backlog.events.push(event.clone()),
                false => backlog.lost += 1,
            }
            true
        });
    }
}
