//! Event queues, the notification queue, and their interrupts.

use ehca_mmio::bar0::MSIX_VECTORS;
use ehca_mmio::event::{EventCode, Notification, eqe, neqe};
use ehca_mmio::hypercall::ResourceType;

use super::monitor::Monitor;
use super::ring::Ring;
use super::table::Table;
use crate::fault::Faults;
use crate::interface::InterruptSink;
use crate::memory::Memory;
use crate::mistake::Mistake;
use crate::trace::{Subject, Traced};

pub(super) struct Eq {
    pub(super) ring: Ring,
    pub(super) vector: u16,
    pub(super) is_notification_queue: bool,
    /// Queues that send their events here.
    pub(super) users: u32,
    pub(super) produced: u64,
    /// What the latest entry was about.
    pub(super) subject: Subject,
    /// Notifications that came during a pause, when guest memory must be left alone: the latest of each.
    pub(super) withheld: Vec<(&'static str, u64)>,
}

impl Eq {
    pub(super) fn new(ring: Ring, vector: u16, is_notification_queue: bool) -> Self {
        Self {
            ring,
            vector,
            is_notification_queue,
            users: 0,
            produced: 0,
            subject: Subject::default(),
            withheld: Vec::new(),
        }
    }
}

pub(super) struct Events {
    pub(super) queues: Table<Eq>,
    /// One bit for each vector that is owed an interrupt.
    pub(super) raised: u16,
}

impl Events {
    pub(super) fn new() -> Self {
        Self {
            queues: Table::new(ResourceType::EQ, 1..=MSIX_VECTORS.into()),
            raised: 0,
        }
    }

    #[inline]
    pub(super) fn owes_interrupts(&self) -> bool {
        self.raised != 0
    }

    /// The notification queue, once it has all of its pages.
    pub(super) fn notification_queue(&self) -> Option<u32> {
        let is_ready =
            |(_, eq): &(u32, &Eq)| eq.is_notification_queue && eq.ring.missing_pages() == 0;
        self.queues.iter().find(is_ready).map(|(number, _)| number)
    }
}

/// Where a queue's events go, and what they call it.
#[derive(Clone, Copy)]
pub(super) struct Affiliation {
    pub(super) eq: u32,
    pub(super) number: u32,
    pub(super) token: u32,
}

/// The ways to reach the driver, which every queue needs.
pub(super) struct Guest<'a> {
    pub(super) memory: &'a Memory,
    pub(super) events: &'a mut Events,
    pub(super) monitor: &'a mut Monitor,
}

impl Guest<'_> {
    /// There is no consumer index, so only the queue's size keeps unread entries from being overwritten.
    fn push_event(&mut self, number: u32, subject: Subject, name: &'static str, entry: u64) {
        let eq = &mut self.events.queues[number];
        let (address, valid) = eq.ring.locate(eq.produced);
        let entry = entry | eqe::VALID.put(valid.into());
        if let Err(failure) = self.memory.write_words(address, [entry.to_be()]) {
            let queue = format_args!("EQ {number}");
            let mistake = Mistake::new("DMA", queue, failure, failure.why.cure());
            return self.monitor.report(subject, mistake);
        }
        (eq.produced, eq.subject) = (eq.produced + 1, subject);
        self.events.raised |= 1 << eq.vector;
        self.monitor.trace(subject, || Traced::Event {
            name,
            entry,
            address,
        });
    }

    /// Raises an event of a queue pair or a completion queue. With no code, it is a completion event.
    pub(super) fn raise(&mut self, of: Affiliation, subject: Subject, code: Option<EventCode>) {
        let kind = code.map_or(eqe::COMPLETION.mask(), |code| eqe::CODE.put(code.0.into()));
        let entry = kind | eqe::NUMBER.put(of.number.into()) | eqe::TOKEN.put(of.token.into());
        let name = code.and_then(EventCode::name).unwrap_or("COMPLETION");
        self.push_event(of.eq, subject, name, entry);
    }

    /// Writes to the notification queue, if there is one. A paused adapter does so when it resumes.
    pub(super) fn notify(&mut self, code: Notification, port: u8, detail: u8, is_paused: bool) {
        let Some(number) = self.events.notification_queue() else {
            return;
        };
        let name = code.name().unwrap_or_default();
        let entry = neqe::CODE.put(code.0.into())
            | neqe::PORT.put(port.into())
            | neqe::DETAIL.put(detail.into());
        if is_paused {
            let withheld = &mut self.events.queues[number].withheld;
            withheld.retain(|&(_, earlier)| earlier != entry);
            withheld.push((name, entry));
        } else {
            self.push_event(number, Subject::default(), name, entry);
        }
    }

    pub(super) fn release_notifications(&mut self) {
        if let Some(number) = self.events.notification_queue() {
            for (name, entry) in std::mem::take(&mut self.events.queues[number].withheld) {
                self.push_event(number, Subject::default(), name, entry);
            }
        }
    }

    /// Raises one interrupt for each queue that has new entries.
    pub(super) fn interrupt(&mut self, faults: &mut Faults, sink: &mut dyn InterruptSink) {
        let raised = std::mem::take(&mut self.events.raised);
        for (_, eq) in (self.events.queues.iter()).filter(|(_, eq)| raised & 1 << eq.vector != 0) {
            let (vector, lost) = (eq.vector, faults.loses_interrupt(self.monitor.index));
            self.monitor
                .trace(eq.subject, || Traced::Interrupt { vector, lost });
            if !lost {
                self.monitor.counters.interrupts += 1;
                if let Some(tap) = self.memory.tap() {
                    tap.borrow_mut().interrupt(vector);
                }
                sink.raise(vector);
            }
        }
    }
}
