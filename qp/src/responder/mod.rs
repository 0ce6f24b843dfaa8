//! The responder: arriving requests, and the receive queue.
//!
//! `sequence` decides which requests to carry out, `execute` moves their data, `refusal` says why it may
//! not, `answers` sends what RC owes in return, `slots` remembers that, and `datagram` is all of UD.

mod answers;
mod datagram;
mod execute;
mod refusal;
mod saved;
mod sequence;
mod slots;

use ehca_mmio::completion::{CompletionFlags, Cqe, Status};
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::QpKind;
use ehca_mmio::work::Operation;

use crate::queue_pair::FLUSH_BATCH;
use crate::wire::roce;
use crate::work::Receive;
use crate::{Extra, Header, Host, Psn, QueuePair, Service, Sge, Syndrome};
use refusal::{Fatal, Refusal};
use slots::Answers;

/// What the bursts of a batch that has been admitted have in common.
pub(crate) struct Arrival<'a, H: Host> {
    pub(crate) header: &'a Header,
    pub(crate) source: H::Source<'a>,
    /// The members of a receive's completion that say where the message came from.
    completion: Cqe,
}

impl<'a, H: Host> Arrival<'a, H> {
    #[inline]
    pub(crate) fn new(
        header: &'a Header,
        source: H::Source<'a>,
        peer: u32,
        pkey_index: u16,
    ) -> Self {
        let (mut flags, mut service_level) = (CompletionFlags::RECEIVE, header.service_level);
        let sender = match header.service {
            Service::Ud { source_qp, .. } => {
                flags.set(CompletionFlags::GRH, header.grh.is_some());
                if let (0, Some(grh)) = (header.slid, &header.grh) {
                    service_level = roce::header_kind(grh);
                }
                source_qp
            }
            Service::Rc | Service::Uc => peer,
        };
        let completion = Cqe {
            w_completion_flags: flags.bits(),
            remote_qp_number: sender.into(),
            rlid: header.slid.into(),
            service_level,
            pkey_index: pkey_index.into(),
            ..Cqe::default()
        };
        Self {
            header,
            source,
            completion,
        }
    }
}

/// The message whose first packet has come, and whose last has not.
#[derive(Clone, Copy, Debug)]
enum Incoming {
    Nothing,
    Send { received: u32 },
    Write { target: Sge, received: u32 },
}

#[derive(Clone, Debug)]
pub(crate) struct Responder {
    pub(crate) expected: Psn,
    /// Messages completed, modulo 2^24.
    msn: u32,
    incoming: Incoming,
    receive: Receive,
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
            receive: Receive::new(sges),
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

    /// Moves on past requests that have been carried out.
    #[inline]
    fn advance(&mut self, expected: Psn, msn: u32, needs_ack: bool) {
        (self.expected, self.msn, self.nak_sent) = (expected, msn, false);
        self.acknowledge = needs_ack.then_some((expected.previous(), Syndrome::Ack));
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

    /// Completes the held receive with a message that has ended.
    #[inline(always)]
    fn complete_receive<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        (operation, length): (Operation, u32),
        extra: Extra,
        solicited: bool,
        host: &mut H,
    ) {
        let from = &arrival.completion;
        let (mut flags, data) = match extra {
            Extra::None => (CompletionFlags::empty(), 0),
            Extra::Immediate(data) => (CompletionFlags::IMMEDIATE, data),
            Extra::Invalidate(key) => (CompletionFlags::INVALIDATED, key),
        };
        flags.set(CompletionFlags::SOLICITED, solicited);
        self.responder.receive.held = false;
        host.complete(Cqe {
            work_request_id: self.responder.receive.id,
            optype: operation.0,
            w_completion_flags: from.w_completion_flags | (flags | CompletionFlags::RECEIVE).bits(),
            nr_bytes_transferred: length.into(),
            immediate_data: data.into(),
            remote_qp_number: from.remote_qp_number,
            rlid: from.rlid,
            service_level: from.service_level,
            pkey_index: from.pkey_index,
            ..Cqe::default()
        });
    }

    /// Completes the held receive in error, and says whether there was one.
    pub(crate) fn abort_receive(&mut self, status: Status, host: &mut impl Host) -> bool {
        let held = std::mem::take(&mut self.responder.receive.held);
        if held {
            host.complete(Cqe {
                work_request_id: self.responder.receive.id,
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
        let _ = self.responder.receive.read(address, host);
        self.abort_receive(Status::RECEIVE_FLUSHED, host);
        true
    }

    pub(crate) fn flush_receives(&mut self, host: &mut impl Host) {
        if self.responder.must_flush {
            self.responder.must_flush = (0..FLUSH_BATCH).all(|_| self.flush_one_receive(host));
        }
    }
}
