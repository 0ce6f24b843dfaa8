//! The parts of a subnet together, and its inputs other than a step.

use std::cell::RefCell;
use std::num::NonZeroUsize;

use ehca_mmio::event::Notification;
use ehca_mmio::extension::Features;
use ehca_qp::{Batch, Nanos, Packet};

use super::adapters::Node;
use super::link::Link;
use super::switch::Switch;
use crate::capture::Capture;
use crate::conformance::Conformance;
use crate::error::{Error, require};
use crate::fault::{Action, Fault, FaultId, Faults};
use crate::hca::Hca;
use crate::interface::InterruptSink;
use crate::memory::Memory;
use crate::memory::tap::Tap;
use crate::offer::Offer;
use crate::time::LATEST;
use crate::trace::{Trace, Tracer};

/// RoCE rules out an external manager. A port that it has not set up has LID 0, and LID 0 marks a packet for
/// the network.
pub(super) const ROCE_NEEDS_MANAGER: &str = "a subnet that speaks RoCE needs the built-in manager";

#[derive(Default)]
pub(crate) struct Fabric {
    /// It may change only while no adapter is attached.
    pub(crate) offer: Offer,
    /// The most bursts in a batch. Tests lower it, to show that it changes no result.
    pub(crate) batch_limit: Option<NonZeroUsize>,
    pub(super) switch: Switch,
    pub(super) link: Link,
    /// When the present round began. It gives a turn to each queue pair that was ready then, and may
    /// span several steps.
    ///
    /// A timer fires only after a round that began when it was already due. So however late a step comes,
    /// a response that is waiting is delivered before its absence counts.
    pub(super) round: Option<Nanos>,
    /// Room for the batch in transit, and for the adapters that a poll has changed.
    pub(super) batch: Batch,
    pub(super) polled: Vec<(u64, usize)>,
    /// How many inputs the adapters have had.
    pub(super) inputs: u64,
    /// What each new adapter starts with.
    pub(super) strict: bool,
    pub(super) tracer: Tracer,
    /// In conformance mode, the report of the adapters that have left.
    pub(super) departed_report: Option<Conformance>,
}

impl Fabric {
    pub(crate) fn is_unused(&self) -> bool {
        self.switch.adapters.never_had_any() && self.link.faults.is_empty()
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.switch.adapters.now
    }

    /// Moves the time on, and does none of the work that falls due. It never moves back.
    #[inline]
    pub(crate) fn advance_clock(&mut self, now: Nanos) {
        self.switch.adapters.now = self.now().max(now.min(LATEST));
    }

    pub(crate) fn free_index(&self) -> Option<usize> {
        self.switch.adapters.free_index()
    }

    pub(crate) fn attach(&mut self, index: usize, memory: Memory, sink: Box<dyn InterruptSink>) {
        let identity = self.free_identity(index);
        let mut hca = Hca::new(index, identity, self.offer, memory);
        hca.monitor.strict = self.strict;
        hca.monitor.set_tracer(self.tracer.clone());
        hca.set_conformance(self.departed_report.is_some());
        hca.offer_roce(self.switch.ethernet.as_mut().map(|it| it.new_offer()));
        if self.switch.topology.is_external {
            hca.await_manager();
        }
        self.switch.has_agents = self.offer.features.contains(Features::SUBNET_MANAGEMENT);
        self.switch.adapters.insert(index, hca, sink);
        self.plug(index);
    }

    /// Lets an adapter hold the identity that it has.
    pub(super) fn plug(&mut self, index: usize) {
        self.switch.plug(index);
        self.link.take_replies(&mut self.switch);
    }

    pub(crate) fn has_external_manager(&self) -> bool {
        self.switch.topology.is_external
    }

    /// Lets a replay go back to before the manager was chosen, or forward past it. A restore must follow.
    pub(crate) fn rewind_manager(&mut self, is_external: bool) {
        self.switch.topology.is_external = is_external;
    }

    pub(crate) fn use_external_manager(&mut self) -> Result<(), Error> {
        require(
            self.is_unused(),
            "the subnet manager must be chosen before any adapter or fault",
        )?;
        require(self.switch.ethernet.is_none(), ROCE_NEEDS_MANAGER)?;
        self.switch.topology.is_external = true;
        Ok(())
    }

    /// Gives what is left of the adapter, with the embedder's memory and sink in it.
    pub(crate) fn detach(&mut self, index: usize) -> Option<Box<Node>> {
        self.reset(index);
        if let (Some(report), Some(hca)) =
            (&mut self.departed_report, self.switch.adapters.get(index))
        {
            hca.add_conformance(report);
        }
        self.give_up_identity(index);
        self.switch.adapters.remove(index)
    }

    /// Calls an adapter that is attached, with the faults that its hypercalls meet.
    #[inline]
    pub(crate) fn with<T>(
        &mut self,
        index: usize,
        call: impl FnOnce(&mut Hca, &mut Faults) -> T,
    ) -> T {
        self.inputs += 1;
        let (outcome, news) = self.switch.adapters.call(index, |hca| {
            hca.set_input(self.inputs);
            let outcome = call(hca, &mut self.link.faults);
            for lid in hca.take_departed_ports().into_iter().flatten() {
                // A displaced adapter's LIDs are another's.
                if (self.switch.forwarding.route(lid)).is_some_and(|port| port.adapter == index) {
                    self.switch.administrator.port_left(lid);
                }
            }
            (outcome, hca.take_news())
        });
        if let Some(news) = news {
            self.switch.follow_news(index, news);
            self.link.take_replies(&mut self.switch);
        }
        outcome
    }

    pub(crate) fn adapter_count(&self) -> usize {
        self.switch.adapters.iter().count()
    }

    /// Reads what can be read from an adapter without changing it.
    #[inline]
    pub(crate) fn adapter(&self, index: usize) -> Option<&Hca> {
        self.switch.adapters.get(index)
    }

    pub(crate) fn with_each(&mut self, mut call: impl FnMut(&mut Hca, &mut Faults)) {
        for index in self.switch.adapters.indices() {
            if self.adapter(index).is_some() {
                self.with(index, &mut call);
            }
        }
    }

    pub(crate) fn with_port(
        &mut self,
        index: usize,
        port: u8,
        call: impl FnOnce(&mut Hca),
    ) -> Result<(), Error> {
        self.adapter(index).ok_or(Error::NoAdapter(index))?;
        matches!(port, 1 | 2)
            .then(|| self.with(index, |hca, _| call(hca)))
            .ok_or(Error::NoPort(port))
    }

    /// Each adapter's tap, with the adapter's index.
    pub(crate) fn taps(&self) -> impl Iterator<Item = (usize, &RefCell<Tap>)> {
        (self.switch.adapters.iter()).filter_map(|hca| Some((hca.monitor.index, hca.memory.tap()?)))
    }

    /// Raises the interrupts that are owed, and explains what has just failed.
    #[inline]
    pub(crate) fn notify(&mut self) {
        self.switch.adapters.notify(&mut self.link.faults);
        self.switch.answer_peer_questions();
    }

    pub(crate) fn faults(&self) -> &Faults {
        &self.link.faults
    }

    pub(crate) fn inject(&mut self, fault: Fault) -> Result<FaultId, Error> {
        let action = fault.action;
        let id = self.link.faults.add(fault)?;
        if let Action::Notify { code, port, detail } = action {
            self.with_each(|hca, faults| {
                if hca.has_notification_queue() && faults.newest_hits(hca.monitor.index) {
                    hca.notify_port(Notification(code), port, detail);
                }
            });
        }
        Ok(id)
    }

    pub(crate) fn clear_faults(&mut self) {
        self.link.faults.clear();
        self.with_each(|hca, _| (1..=2).for_each(|port| hca.set_link(port, true)));
    }

    /// Sends a packet that no adapter made, at the next step.
    pub(crate) fn originate(&mut self, packet: &Packet, payload: &[u8]) {
        self.link.originate(&mut self.switch, None, packet, payload);
    }

    pub(crate) fn is_strict(&self) -> bool {
        self.strict
    }

    pub(crate) fn set_strict(&mut self, strict: bool) {
        self.strict = strict;
        self.with_each(|hca, _| hca.monitor.strict = strict);
    }

    pub(crate) fn set_conformance(&mut self, is_on: bool) {
        self.departed_report = is_on.then(|| self.departed_report.take().unwrap_or_default());
        self.with_each(|hca, _| hca.set_conformance(is_on));
    }

    pub(crate) fn trace(&mut self) -> Trace {
        let trace = self.tracer.follow();
        let tracer = self.tracer.clone();
        self.with_each(|hca, _| hca.monitor.set_tracer(tracer.clone()));
        trace
    }

    /// Starts or ends a capture, and gives the one before.
    pub(crate) fn replace_capture(&mut self, capture: Option<Capture>) -> Option<Capture> {
        std::mem::replace(&mut self.link.capture, capture)
    }
}
