//! What an adapter tells people: counters, driver mistakes and trace events.

use std::fmt::Display;
use std::time::Duration;

use ehca_qp::{Burst, Header, Nanos, Packet};

use super::audit::Audit;
use super::history::{Histories, PeerQuestion};
use crate::memory::{Unreachable, Why};
use crate::mistake::{Mistake, Mistakes};
use crate::status::Counters;
use crate::trace::{Subject, TraceEvent, Traced, Tracer};

#[derive(Clone, Default)]
pub(crate) struct Monitor {
    /// The adapter's index, which is its name in reports.
    pub(crate) index: usize,
    /// The time of the present call.
    pub(crate) now: Nanos,
    /// A driver mistake halts the adapter.
    pub(crate) strict: bool,
    pub(crate) halted: bool,
    pub(crate) counters: Counters,
    pub(crate) mistakes: Mistakes,
    pub(super) tracer: Tracer,
    /// Present only in conformance mode.
    pub(super) audit: Option<Box<Audit>>,
    /// The tracer or the audit follows events. The data path tests nothing else for either.
    pub(super) is_followed: bool,
    /// While events are followed, the request that the arriving packets belong to.
    pub(super) arriving: Option<u64>,
    pub(super) histories: Histories,
    /// Its guest has not set Bus Master Enable.
    pub(crate) lacks_mastering: bool,
}

impl Monitor {
    #[inline]
    pub(crate) fn is_tracing(&self) -> bool {
        self.is_followed
    }

    pub(crate) fn set_tracer(&mut self, tracer: Tracer) {
        self.tracer = tracer;
        self.update_is_followed();
    }

    /// Returns to an earlier state for a replay, but keeps the present readers of the trace.
    pub(crate) fn go_back_to(&mut self, earlier: &Self) {
        let now = std::mem::replace(self, earlier.clone());
        self.set_tracer(now.tracer);
    }

    /// Ends what is remembered of a queue pair that starts afresh or is freed.
    pub(super) fn forget_qp(&mut self, number: u32) {
        self.histories.end(number);
        if let Some(audit) = &mut self.audit {
            audit.started.remove(&number);
        }
    }

    pub(super) fn update_is_followed(&mut self) {
        self.is_followed = self.tracer.is_on() || self.audit.is_some();
        if !self.is_followed {
            self.histories.forget_all_entries();
        }
    }

    #[inline]
    pub(crate) fn trace(&mut self, subject: Subject, what: impl FnOnce() -> Traced) {
        if self.is_tracing() {
            self.emit(subject, what());
        }
    }

    #[cold]
    fn emit(&mut self, subject: Subject, what: Traced) {
        if let Some(audit) = &mut self.audit {
            audit.report.count(&what);
            if let (Traced::Fetched { .. }, Some(number)) = (&what, subject.qp)
                && audit.started.insert(number)
            {
                self.histories
                    .peer_questions
                    .push((number, PeerQuestion::Settings));
            }
        }
        self.tracer.emit(&TraceEvent {
            time: Duration::from_nanos(self.now),
            adapter: self.index,
            qp: subject.qp,
            work_request: subject.work_request,
            what,
        });
        self.update_is_followed();
    }

    /// Traces each packet of some bursts.
    pub(crate) fn trace_packets(
        &mut self,
        subject: Subject,
        (header, bursts): (&Header, &[Burst]),
        what: impl Fn(Packet) -> Traced,
    ) {
        if self.is_tracing() {
            for packet in bursts.iter().flat_map(Burst::singles) {
                self.emit(subject, what(Packet::new(header, &packet)));
            }
        }
    }

    /// Reports a mistake that hardware would let pass, so that it halts nothing.
    #[cold]
    pub(super) fn remark(&mut self, subject: Subject, mistake: Mistake) {
        if let Some(audit) = &mut self.audit {
            audit.report.add_finding(self.index, &mistake);
        }
        self.trace(subject, || Traced::Mistake {
            mistake: mistake.clone().into(),
        });
        self.counters.mistakes += 1;
        self.mistakes.add(self.index, self.now, mistake);
    }

    #[cold]
    pub(super) fn remark_on_qp(
        &mut self,
        number: u32,
        place: impl Display,
        rule: impl Display,
        cure: &str,
    ) {
        let mistake = Mistake::new(place, format_args!("QP {number}"), rule, cure);
        self.remark(Subject::new(number, None), mistake);
    }

    #[cold]
    pub(super) fn report(&mut self, subject: Subject, mistake: Mistake) {
        self.remark(subject, mistake);
        if self.strict && !std::mem::replace(&mut self.halted, true) {
            let index = self.index;
            log::error!("adapter {index}: halted by a driver mistake in strict mode");
        }
    }

    #[cold]
    pub(super) fn report_on_qp(
        &mut self,
        number: u32,
        place: &str,
        rule: impl Display,
        cure: &str,
    ) {
        let mistake = Mistake::new(place, format_args!("QP {number}"), rule, cure);
        self.report(Subject::new(number, None), mistake);
    }

    #[cold]
    pub(super) fn report_on_cq(
        &mut self,
        number: u32,
        place: &str,
        rule: impl Display,
        cure: &str,
    ) {
        let mistake = Mistake::new(place, format_args!("CQ {number}"), rule, cure);
        self.report(Subject::default(), mistake);
    }

    /// Reports a queue pair's DMA that failed.
    #[cold]
    pub(super) fn report_dma(&mut self, number: u32, failure: Unreachable) {
        if failure.why == Why::Ended {
            // Its peers must meet silence, as they will once the adapter is detached, and no NAK.
            self.halted = true;
        } else {
            self.report_on_qp(number, "DMA", failure, failure.why.cure());
        }
    }
}
