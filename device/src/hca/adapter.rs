//! An adapter's parts together, and the one way to call a queue pair's transport.

use std::collections::BTreeMap;

use ehca_mmio::control::QpState;
use ehca_mmio::event::{Notification, neqe};
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::ResourceType;
use ehca_mmio::query::{ErrorCause, PortState};
use ehca_qp::{QueuePair, Span};

use super::completions::{Completions, Cq};
use super::events::{Events, Guest};
use super::history::PeerQuestion;
use super::host::{Failures, QpHost};
use super::keys::Keys;
use super::monitor::Monitor;
use super::ports::{Identity, Link, Ports};
use super::queue_pairs::{Qp, Watch};
use super::schedule::{Outlook, Schedule};
use super::table::Table;
use super::work_queues::RQ_KICK;
use crate::agent::counters::Counter;
use crate::interface::Bar;
use crate::memory::{Memory, Unreachable};
use crate::offer::{FIRST_QP, Offer};
use crate::trace::{Subject, Traced};

/// What the driver has stored in BAR0.
#[derive(Default)]
pub(super) struct Setup {
    pub(super) features: Features,
    pub(super) page_base: u64,
    pub(super) ist_base: u64,
    pub(super) quirks: u64,
    /// r4 to r12, and r3.
    pub(super) mailbox: [u64; 10],
    /// Upper halves that wait for their lower ones.
    pub(super) halves: BTreeMap<(Bar, u64), u32>,
}

pub(crate) struct Hca {
    pub(crate) memory: Memory,
    pub(crate) monitor: Monitor,
    pub(super) identity: Identity,
    pub(super) offer: Offer,
    pub(super) paused: bool,
    pub(super) setup: Setup,
    pub(super) ports: Ports,
    pub(super) qps: Table<Box<Qp>>,
    pub(super) completions: Completions,
    pub(super) events: Events,
    pub(super) keys: Keys,
    pub(super) schedule: Schedule,
    /// Pages that rings and regions have been promised.
    pub(super) promised_pages: u64,
    /// Room for the spans of a scatter list that is being written to.
    pub(super) spans: Vec<Span>,
}

impl Hca {
    pub(crate) fn new(index: usize, identity: Identity, offer: Offer, memory: Memory) -> Self {
        Self {
            memory,
            monitor: Monitor {
                index,
                ..Monitor::default()
            },
            identity,
            offer,
            paused: false,
            setup: Setup::default(),
            ports: Ports::new(&identity),
            qps: Table::new(
                ResourceType::QP,
                FIRST_QP..=FIRST_QP + offer.queue_pairs - 1,
            ),
            completions: Completions::new(offer.completion_queues),
            events: Events::new(),
            keys: Keys::new(offer.regions, offer.windows),
            schedule: Schedule::default(),
            promised_pages: 0,
            spans: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        !self.paused && !self.monitor.halted
    }

    /// Whether it has no resources. Every queue needs an event queue.
    pub(crate) fn is_unused(&self) -> bool {
        self.events.queues.len() + self.keys.regions.len() + self.keys.windows.len() == 0
    }

    #[inline]
    pub(crate) fn is_active(&self, port: u8) -> bool {
        self.ports.is_active(port)
    }

    #[inline]
    pub(crate) fn outlook(&self) -> Outlook {
        Outlook {
            ready: self.schedule.ready.len(),
            timer: self.schedule.timers.next(),
            watched: self.schedule.watched.len(),
            must_notify: self.events.owes_interrupts() || self.completions.has_unannounced(),
            has_questions: !self.monitor.histories.peer_questions.is_empty(),
        }
    }

    /// The tables of queues, beside the ways to reach the driver.
    #[inline]
    pub(super) fn queues(&mut self) -> (&mut Table<Box<Qp>>, &mut Completions, Guest<'_>) {
        let guest = Guest {
            memory: &self.memory,
            events: &mut self.events,
            monitor: &mut self.monitor,
        };
        (&mut self.qps, &mut self.completions, guest)
    }

    #[inline]
    pub(super) fn guest(&mut self) -> Guest<'_> {
        self.queues().2
    }

    #[inline]
    pub(super) fn qp(&mut self, number: u32) -> (&mut Qp, Guest<'_>) {
        let (qps, _, guest) = self.queues();
        (&mut qps[number], guest)
    }

    #[inline]
    pub(super) fn cq(&mut self, number: u32) -> (&mut Cq, Guest<'_>) {
        let (_, completions, guest) = self.queues();
        (&mut completions.queues[number], guest)
    }

    /// Calls a queue pair's transport, and then schedules or fails whatever that calls for.
    #[inline]
    pub(super) fn with_transport<T>(
        &mut self,
        number: u32,
        call: impl FnOnce(&mut QueuePair, &mut QpHost) -> T,
    ) -> T {
        self.with_transport_and_source(number, call).0
    }

    /// The same, and also gives why the payload of an arriving packet could not be read.
    #[inline]
    pub(super) fn with_transport_and_source<T>(
        &mut self,
        number: u32,
        call: impl FnOnce(&mut QueuePair, &mut QpHost) -> T,
    ) -> (T, Option<Unreachable>) {
        let (outcome, failures) = self.call_transport(number, call);
        let Some(failures) = failures else {
            return (outcome, None);
        };
        self.fail_all(self.casualties(number, &failures));
        (outcome, failures.source)
    }

    #[inline]
    fn call_transport<T>(
        &mut self,
        number: u32,
        call: impl FnOnce(&mut QueuePair, &mut QpHost) -> T,
    ) -> (T, Option<Box<Failures>>) {
        let (qp, srq) = match self.qps[number].srq {
            Some(srq) => {
                let [qp, srq] = self.qps.pair_mut([number, srq]);
                (qp, (srq.state() == QpState::RTR).then_some(&mut srq.queues))
            }
            None => (&mut self.qps[number], None),
        };
        let state = qp.state();
        let mut host = QpHost {
            queues: &mut qp.queues,
            srq,
            completions: &mut self.completions,
            keys: &mut self.keys,
            ports: &self.ports,
            guest: Guest {
                memory: &self.memory,
                events: &mut self.events,
                monitor: &mut self.monitor,
            },
            spans: &mut self.spans,
            runs: Default::default(),
            failures: None,
        };
        let outcome = call(&mut qp.transport, &mut host);
        let failures = host.failures;
        if !qp.is_ready && qp.transport.has_work() {
            qp.is_ready = true;
            self.schedule.ready.push_back(number);
        }
        // A deadline that moves later keeps its entry, which is then renewed when it comes up.
        let deadline = qp.transport.deadline().filter(|&due| due < qp.timer);
        let has_changed = qp.state() != state;
        if let Some(deadline) = deadline {
            self.set_timer(number, deadline);
        }
        if has_changed {
            self.follow_state(number, state);
        }
        (outcome, failures)
    }

    #[inline(never)]
    pub(super) fn set_timer(&mut self, number: u32, deadline: ehca_qp::Nanos) {
        self.qps[number].timer = deadline;
        let (timers, qps) = (&mut self.schedule.timers, &self.qps);
        timers.push(deadline, number);
        timers.sweep(|deadline, number| qps.get(number).is_some_and(|qp| qp.timer == deadline));
    }

    /// Brings the rest of a queue pair in line with a transport that has left the state `from`.
    #[cold]
    fn follow_state(&mut self, number: u32, from: QpState) {
        let qp = &mut *self.qps[number];
        let to = qp.state();
        (self.monitor).trace(Subject::new(number, None), || Traced::State { from, to });
        let histories = &mut self.monitor.histories;
        if from == QpState::SQE || to == QpState::SQE {
            // Recovery from SQE changes entries that have been posted.
            histories.forget_entries(number);
        }
        if to == QpState::SQE || (to == QpState::ERR && qp.transport.cause() != ErrorCause::NONE) {
            histories
                .peer_questions
                .push((number, PeerQuestion::Failure));
        } else if to == QpState::RESET || (from, to) == (QpState::SQE, QpState::RTS) {
            self.monitor.forget_qp(number);
        }
        if to == QpState::ERR {
            qp.queues.set_kick(RQ_KICK, true, &self.memory);
        } else if to == QpState::RESET {
            (qp.wakes_on_timer, qp.has_late_sends, qp.is_new) = (false, false, false);
            if std::mem::replace(&mut qp.watch, Watch::Off) != Watch::Off {
                self.schedule.stop_watching(number);
            }
            qp.queues.reset(&self.memory);
        }
    }

    /// Moves a queue pair to the error state, if `outcome` is an error.
    #[inline]
    pub(super) fn fail_on_error(&mut self, number: u32, outcome: Result<(), ErrorCause>) {
        if let Err(cause) = outcome {
            self.fail_all(vec![(number, cause)]);
        }
    }

    /// A completion queue that fails takes its queue pairs with it.
    #[cold]
    pub(super) fn fail_users(&mut self, cq: u32) {
        self.fail_all(self.users_of(cq).collect());
    }

    fn users_of(&self, cq: u32) -> impl Iterator<Item = (u32, ErrorCause)> {
        let uses = move |qp: &Qp| qp.queues.cqs.is_some_and(|cqs| cqs.contains(&cq));
        (self.qps.iter().filter(move |(_, qp)| uses(qp)))
            .map(|(user, _)| (user, ErrorCause::CQ_OVERRUN))
    }

    /// The queue pairs that must fail after a call of the transport of `number`, which comes last.
    #[cold]
    fn casualties(&self, number: u32, failures: &Failures) -> Vec<(u32, ErrorCause)> {
        let users = (failures.cqs.into_iter().flatten()).flat_map(|cq| self.users_of(cq));
        let srq = self.qps[number].srq.zip(failures.srq);
        (users
            .chain(srq)
            .chain(failures.own.map(|cause| (number, cause))))
        .collect()
    }

    /// Fails queue pairs, the last first. Their completions can overrun more queues, and so on.
    #[cold]
    fn fail_all(&mut self, mut pending: Vec<(u32, ErrorCause)>) {
        while let Some((number, cause)) = pending.pop() {
            let fail = |transport: &mut QueuePair, host: &mut QpHost| transport.fail(cause, host);
            if let ((), Some(failures)) = self.call_transport(number, fail) {
                pending.extend(self.casualties(number, &failures));
            }
        }
    }

    /// Writes to the notification queue, if there is one.
    pub(crate) fn notify_port(&mut self, code: Notification, port: u8, detail: u8) {
        let is_paused = self.paused;
        self.guest().notify(code, port, detail, is_paused);
    }

    /// Changes a port, and tells the driver what has come of it.
    pub(super) fn change_link(&mut self, port: u8, change: impl FnOnce(&mut Link)) {
        let (index, was_active) = (usize::from(port - 1), self.is_active(port));
        let (link, agent) = (&mut self.ports.links[index], &mut self.ports.agents[index]);
        let old = *link;
        change(link);
        let has_failed = link.down && !old.down;
        agent.totals.add(Counter::LinkDowned, has_failed.into());
        if let Some(settings) = agent.settings.as_mut().filter(|_| link.down != old.down) {
            settings.set_state(PortState::INIT);
            settings.set_disabled(settings.is_disabled() && link.down);
        }
        link.unready = agent.unready();
        if (link.down, link.capabilities) != (old.down, old.capabilities) {
            let news = self.ports.news.get_or_insert_default();
            news.has_been_down[index] |= has_failed;
            news.has_other_capabilities[index] |= link.capabilities != old.capabilities;
        }
        let is_active = self.is_active(port);
        self.ports.have_left[index] |= was_active && !is_active;
        // A driver that frees its QP1 declares the port down by itself.
        if was_active != is_active && self.ports.links[index].qp1.is_some() {
            let detail = neqe::DETAIL.get(neqe::FLAG.put(is_active.into())) as u8;
            self.notify_port(Notification::PORT_AVAILABILITY, port, detail);
        }
    }
}
