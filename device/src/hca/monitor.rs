//! What an adapter tells people: counters, driver mistakes and trace events.

use std::fmt::Display;
use std::time::Duration;

use ehca_qp::{Burst, Header, Nanos, Packet};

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
    pub(crate) tracer: Tracer,
}

impl Monitor {
    #[inline]
    pub(crate) fn is_tracing(&self) -> bool {
        self.tracer.is_on()
    }

    #[inline]
    pub(super) fn trace(&mut self, subject: Subject, what: impl FnOnce() -> Traced) {
        if self.is_tracing() {
            self.emit(subject, what());
        }
    }

    #[cold]
    fn emit(&mut self, subject: Subject, what: Traced) {
        self.tracer.emit(&TraceEvent {
            time: Duration::from_nanos(self.now),
            adapter: self.index,
            qp: subject.qp,
            work_request: subject.work_request,
            what,
        });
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

    #[cold]
    pub(super) fn report(&mut self, subject: Subject, mistake: Mistake) {
        self.trace(subject, || Traced::Mistake {
            mistake: mistake.clone().into(),
        });
        self.counters.mistakes += 1;
        self.mistakes.add(self.index, self.now, mistake);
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
