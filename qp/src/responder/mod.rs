//! The responder: arriving requests, and the receive queue.
//!
//! `sequence` decides which requests to carry out, `execute` moves their data, `answers` sends what RC
//! owes in return, and `datagram` is all of UD.

mod answers;
mod datagram;
mod execute;
mod sequence;

use ehca_mmio::completion::{CompletionFlags, Cqe, Status};
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::QpKind;
use ehca_mmio::query::ErrorCause;
use ehca_mmio::work::Operation;

use crate::queue_pair::FLUSH_BATCH;
use crate::work::{NoReceive, ReceiveRequest};
use crate::{Host, Kind, Packet, Psn, QueuePair, Sge, Syndrome, Transport};
use answers::Answers;

/// The message whose first packet has come, and whose last has not.
#[derive(Clone, Copy, Debug)]
enum Incoming {
    Nothing,
    Send { received: u32 },
    Write { target: Sge, received: u32 },
}

/// A failure that ends the connection.
#[derive(Clone, Copy, Debug)]
struct Fatal {
    syndrome: Syndrome,
    cause: ErrorCause,
    /// The status of the receive in progress, if there is one.
    status: Status,
}

impl Fatal {
    const INVALID: Self = Self {
        syndrome: Syndrome::InvalidRequest,
        cause: ErrorCause::INVALID_REQUEST,
        status: Status::RECEIVE_OPERATION,
    };
    const ACCESS: Self = Self {
        syndrome: Syndrome::AccessError,
        cause: ErrorCause::ACCESS_VIOLATION,
        status: Status::RECEIVE_FLUSHED,
    };
    const ACCESS_WITH_IMMEDIATE: Self = Self {
        status: Status::RECEIVE_ACCESS,
        ..Self::ACCESS
    };
    const OPERATION: Self = Self {
        syndrome: Syndrome::OperationError,
        cause: ErrorCause::OPERATION,
        status: Status::RECEIVE_FLUSHED,
    };
    const TOO_LONG: Self = Self {
        syndrome: Syndrome::InvalidRequest,
        cause: ErrorCause::WORK_REQUEST,
        status: Status::RECEIVE_LENGTH,
    };
    const BAD_BUFFER: Self = Self {
        syndrome: Syndrome::OperationError,
        cause: ErrorCause::WORK_REQUEST,
        status: Status::RECEIVE_PROTECTION,
    };
    const BAD_ENTRY: Self = Self {
        status: Status::RECEIVE_OPERATION,
        ..Self::BAD_BUFFER
    };
    const BAD_RING: Self = Self {
        cause: ErrorCause::DMA,
        ..Self::OPERATION
    };

    /// Whether the peer's request is at fault, and not this side's receive.
    fn blames_peer(self) -> bool {
        self.syndrome != Syndrome::OperationError
    }
}

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug)]
enum Refusal {
    NoReceive,
    /// The sender's memory failed, so it is as if the packet never came.
    Unreadable,
    Fatal(Fatal),
}

impl From<Fatal> for Refusal {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

impl From<NoReceive> for Refusal {
    fn from(reason: NoReceive) -> Self {
        match reason {
            NoReceive::Empty => Self::NoReceive,
            NoReceive::Unreadable => Fatal::BAD_RING.into(),
            NoReceive::Malformed => Fatal::BAD_ENTRY.into(),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Responder {
    pub(crate) expected: Psn,
    /// Messages completed, modulo 2^24.
    msn: u32,
    incoming: Incoming,
    receive: ReceiveRequest,
    /// The ACK or NAK to send once the answers before it have gone.
    acknowledge: Option<(Psn, Syndrome)>,
    /// The requester has been told to go back to `expected`, and need not be told again.
    nak_sent: bool,
    /// The error state follows when `acknowledge` has gone.
    failing: Option<Fatal>,
    established: bool,
    /// There may be receives to flush.
    pub(crate) must_flush: bool,
    /// The most reads and atomics unanswered.
    pub(crate) depth: u8,
    pub(crate) rnr_timer: u8,
    /// `rdma_atomic_ctrl`.
    pub(crate) access: u32,
    answers: Answers,
}

impl Responder {
    pub(crate) fn new(sges: usize) -> Self {
        Self {
            expected: Psn::default(),
            msn: 0,
            incoming: Incoming::Nothing,
            receive: ReceiveRequest::new(sges),
            acknowledge: None,
            nak_sent: false,
            failing: None,
            established: false,
            must_flush: false,
            depth: 0,
            rnr_timer: 0,
            access: 0,
            answers: Answers::default(),
        }
    }
}

impl QueuePair {
    /// Whether a receive has been taken from its queue and not completed.
    pub fn holds_receive(&self) -> bool {
        self.responder.receive.held
    }

    /// Tells of new entries in its own receive queue, which the error state must flush.
    pub fn receives_posted(&mut self) {
        self.responder.must_flush =
            self.has(Features::FLUSH_COMPLETIONS) && self.config.kind != QpKind::SRQ_BASE;
    }

    /// Completes the held receive with the message that `last` ends.
    #[inline(always)]
    fn complete_receive(
        &mut self,
        last: &Packet,
        length: u32,
        pkey_index: u16,
        host: &mut impl Host,
    ) {
        let is_datagram = last.transport == Transport::Ud;
        let mut flags = CompletionFlags::RECEIVE;
        flags.set(CompletionFlags::IMMEDIATE, last.immediate.is_some());
        flags.set(CompletionFlags::SOLICITED, last.solicited);
        flags.set(CompletionFlags::GRH, is_datagram && last.grh.is_some());
        let operation = if last.kind == Kind::Send {
            Operation::RECV
        } else {
            Operation::RECV_RDMA_WITH_IMM
        };
        self.responder.receive.held = false;
        host.complete(Cqe {
            work_request_id: self.responder.receive.id.into(),
            optype: operation.0,
            w_completion_flags: flags.bits(),
            nr_bytes_transferred: length.into(),
            immediate_data: last.immediate.unwrap_or(0).into(),
            remote_qp_number: if is_datagram {
                last.source_qp
            } else {
                self.destination_qp
            }
            .into(),
            rlid: last.slid.into(),
            service_level: last.service_level,
            pkey_index: pkey_index.into(),
            ..Cqe::default()
        });
    }

    /// Completes the held receive in error, and says whether there was one.
    pub(crate) fn abort_receive(&mut self, status: Status, host: &mut impl Host) -> bool {
        let held = std::mem::take(&mut self.responder.receive.held);
        if held {
            host.complete(Cqe {
                work_request_id: self.responder.receive.id.into(),
                optype: Operation::RECV.0,
                w_completion_flags: CompletionFlags::RECEIVE.bits(),
                status: status.0.into(),
                ..Cqe::default()
            });
        }
        held
    }

    /// Flushes the oldest posted receive, and says whether there was one.
    pub(crate) fn flush_one_receive(&mut self, host: &mut impl Host) -> bool {
        let Some(address) = host.take_receive() else {
            return false;
        };
        // Only the id matters.
        let _ = self.responder.receive.load(address, host);
        self.abort_receive(Status::RECEIVE_FLUSHED, host);
        true
    }

    pub(crate) fn flush_receives(&mut self, host: &mut impl Host) {
        if self.responder.must_flush {
            self.responder.must_flush = (0..FLUSH_BATCH).all(|_| self.flush_one_receive(host));
        }
    }
}
