//! Why a driver may be waiting in vain, as far as one adapter can tell.

use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::decode::Number;
use ehca_mmio::hypercall::SignalType;
use ehca_mmio::work::{Header, Operation, WorkFlags};

use ehca_qp::FailedRequest;

use super::adapter::Hca;
use super::completions::{Cq, Level};
use super::history::{Digest, PeerQuestion, copy_entry, header_of, shows_changes};
use super::queue_pairs::{Qp, Watch};
use super::work_queues::{RQ_TOTAL, SQ_TOTAL};
use crate::dump::RingKind;

impl Hca {
    fn peek_total(&self, qp: &Qp, member: u64) -> Option<u32> {
        let mut total = [0; 4];
        (self.memory.peek(qp.queues.shadow? + member, &mut total)).ok()?;
        Some(u32::from_be_bytes(total))
    }

    /// The entry after the last that was announced, if the driver has written it.
    ///
    /// Entries have no valid bit. After the first lap, only a slot that was watched can be seen to change.
    fn unannounced_entry(&self, number: u32, kind: RingKind) -> Option<(u64, Header)> {
        let ((ring, live), histories) = (self.ring(kind, number)?, &self.monitor.histories);
        let entry = copy_entry(ring, live.end, &self.memory).ok()?;
        let (header, digest) = (header_of(&entry), Digest::of(&entry));
        let is_written = match live.end.checked_sub(ring.slots().into()) {
            Some(earlier) => {
                histories.announced((number, kind, ring.slot(earlier)), earlier)? != digest
            }
            None => self.qps[number].is_new,
        };
        (is_written && !digest.is_blank).then_some((ring.slot(live.end), header))
    }

    /// Work that the driver has written, and the adapter has not been told of.
    pub(super) fn missing_doorbell(&self, number: u32, qp: &Qp) -> Option<String> {
        let is_in_use =
            qp.queues.missing_pages() == 0 && !matches!(qp.state(), QpState::RESET | QpState::ERR);
        if !is_in_use || !shows_changes(&self.memory) {
            return None;
        }
        let bell = |register, total| {
            if qp.queues.shadow.is_some() {
                total
            } else {
                register
            }
        };
        let is_behind = |member, known: u64| {
            (self.peek_total(qp, member)).is_some_and(|total| total != known as u32)
        };
        if is_behind(SQ_TOTAL, qp.transport.posted_sends()) {
            let cause = "sq_total has moved while sq_kick was set, and no doorbell has followed: store to qpx_sqa";
            let is_asleep = qp.watch == Watch::Off && self.is_running();
            return is_asleep.then(|| cause.into());
        }
        let describe = |what: &dyn std::fmt::Display, slot, header: Header, bell| {
            let id = Number(header.work_request_id.get(), &[]);
            format!(
                "the {what} with id {id} is in slot {slot}, but no doorbell has announced it: {bell}"
            )
        };
        if let Some((slot, header)) = self.unannounced_entry(number, RingKind::Send)
            && let Some(operation) = Operation(header.optype).name()
        {
            let bell = bell("store 1 to qpx_sqa", "add 1 to sq_total");
            return Some(describe(&operation, slot, header, bell));
        }
        // A shadow's receives are counted only when one is needed.
        if is_behind(RQ_TOTAL, qp.queues.receive.as_ref()?.posted) {
            return None;
        }
        let (slot, header) = self.unannounced_entry(number, RingKind::Receive)?;
        let bell = bell("store 1 to qpx_rqa", "add 1 to rq_total");
        Some(describe(&"receive", slot, header, bell))
    }

    /// The latest send, if it has ended well and so without a completion.
    pub(super) fn unsignalled_request(&self, number: u32, qp: &Qp) -> Option<String> {
        let (ring, live) = self.ring(RingKind::Send, number)?;
        let is_idle = live.is_empty() && matches!(qp.state(), QpState::RTS | QpState::SQD);
        let latest = live.end.checked_sub(1).filter(|_| is_idle)?;
        let entry = copy_entry(ring, latest, &self.memory).ok()?;
        let header = header_of(&entry);
        let why = match qp.transport.config().signalling {
            SignalType::NO_CQE => "the queue pair's signal_type is NO_CQE",
            SignalType::BY_WQE if header.wr_flag & WorkFlags::SIGNALLED.bits() == 0 => {
                "its wr_flag lacks SIGNALLED"
            }
            _ => return None,
        };
        let id = Number(header.work_request_id.get(), &[]);
        Some(format!(
            "its latest request, with id {id}, is unsignalled and has no completion: {why}"
        ))
    }

    /// Why a queue's latest completions have raised no event.
    pub(super) fn missing_event(&self, cq: &Cq) -> Option<String> {
        if cq.owed {
            let cause = "an event is still pending, and holds the next one back: store 0 to cqx_ep";
            return Some(cause.into());
        }
        let latest = match (cq.produced as u32).wrapping_sub(cq.announced) {
            0 => return None,
            1 => "its latest completion".into(),
            count => format!("its latest {count} completions"),
        };
        Some(match cq.peek_armed(&self.memory) {
            None if cq.shadow.is_some() => {
                format!("it is not armed, so {latest} raised no event: add 1 to arm_any_total")
            }
            None => format!("it is not armed, so {latest} raised no event: arm it through cqx_n1"),
            Some(_) if cq.peek_unread(&self.memory) == 0 => return None,
            Some(Level::Solicited) => {
                format!("it is armed only for solicited completions, so {latest} raised no event")
            }
            Some(Level::Any) => format!("it was armed after {latest}: poll again after arming"),
        })
    }

    /// Which check of the responder last failed.
    pub(crate) fn refusal(&self, number: u32) -> Option<String> {
        let reason = self.qps.get(number)?.queues.last_refusal?;
        let history = self.monitor.histories.get(number);
        Some(match history.and_then(|it| it.denial.as_ref()) {
            Some((rule, details)) if *rule == reason => details.clone(),
            _ => reason.into(),
        })
    }

    /// The request that has stopped a queue pair.
    pub(crate) fn failed_request(&self, number: u32) -> Option<FailedRequest> {
        self.monitor.histories.get(number)?.request
    }

    /// The same in words.
    pub(super) fn describe_failed_request(&self, number: u32) -> Option<String> {
        let FailedRequest {
            id,
            operation,
            status,
            ..
        } = self.failed_request(number)?;
        let id = Number(id, &[]);
        Some(format!("its {operation} with id {id} failed with {status}"))
    }

    pub(crate) fn take_peer_questions(&mut self) -> Vec<(u32, PeerQuestion)> {
        std::mem::take(&mut self.monitor.histories.peer_questions)
    }

    /// Remembers why a queue pair has just failed, with what its peer had to do with it.
    pub(crate) fn explain_failure(&mut self, number: u32, obstacle: Option<String>) {
        let summary = match (self.describe_failed_request(number), &obstacle) {
            (Some(request), Some(obstacle)) => format!("QP {number}: {request}; {obstacle}"),
            (Some(request), None) => format!("QP {number}: {request}"),
            (None, _) => {
                let cause = self.qps[number].transport.cause();
                let refusal = self
                    .refusal(number)
                    .map(|it| format!("; it last refused a packet because {it}"));
                format!(
                    "QP {number}: it failed for {cause}{}",
                    refusal.unwrap_or_default()
                )
            }
        };
        log::info!("adapter {}: {summary}", self.monitor.index);
        let history = self.monitor.histories.of(number);
        (history.obstacle, history.summary) = (obstacle, Some(summary));
        self.check_failure(number);
    }
}

/// Whether a request with this status got a NAK.
pub(crate) fn is_refused(status: Status) -> bool {
    matches!(
        status,
        Status::REMOTE_INVALID_REQUEST | Status::REMOTE_ACCESS | Status::REMOTE_OPERATION
    )
}
