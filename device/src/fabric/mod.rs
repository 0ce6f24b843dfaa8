//! The subnet's deterministic core: its adapters, and the step that gives each queue pair its turn.
//!
//! `switch` carries packets, `disturb` applies faults to them, `management` answers those that are for
//! the subnet itself, `watch` polls shadow doorbells, `ready` orders the turns, `warm` prefetches for
//! them, and `bus` is what the adapters share.

mod bus;
mod disturb;
mod management;
mod ready;
mod switch;
mod warm;
mod watch;

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ehca_mmio::event::Notification;
use ehca_qp::{Nanos, Packet, Progress};

use crate::adapter::Membership;
use crate::hca::Hca;
use crate::memory::tap::Tap;
use crate::offer::Offer;
use crate::record::{Input, Recorder};
use crate::{Action, Error, Fault, FaultId, InterruptSink, Memory, Status, Step};
pub(crate) use bus::{Bus, QpId};
use switch::Switch;
pub(crate) use watch::{Idle, Watched};

pub(crate) const MAX_ADAPTERS: usize = 256;

pub(crate) struct Node {
    hca: Hca,
    sink: Box<dyn InterruptSink>,
    membership: Weak<Membership>,
}

#[derive(Default)]
pub(crate) struct Fabric {
    nodes: Vec<Option<Box<Node>>>,
    /// It may change only while no adapter is attached.
    pub(crate) offer: Offer,
    pub(crate) bus: Bus,
    pub(crate) switch: Switch,
    pub(crate) recorder: Option<Recorder>,
    /// When the present round began. It gives a turn to each queue pair that was ready then, and may
    /// span several steps.
    ///
    /// A timer fires only after a round that began when it was already due. So however late a step comes,
    /// a response that is waiting is delivered before its absence counts.
    round: Option<Nanos>,
    /// The places in `bus.watched` that this step has to look at.
    stirred: Vec<usize>,
    /// Work done in this step.
    spent: usize,
    /// What the last step said, while no wake-up has corrected it.
    promised: Option<Step>,
    /// The wake descriptor has been signalled.
    pub(crate) woken: bool,
}

/// The adapter at an index that is in use.
#[inline]
fn hca(nodes: &mut [Option<Box<Node>>], index: impl Into<usize>) -> &mut Hca {
    &mut nodes[index.into()]
        .as_mut()
        .expect("the adapter is attached")
        .hca
}

fn taps(memories: &[Memory]) -> impl Iterator<Item = (usize, &RefCell<Tap>)> {
    (memories.iter().enumerate())
        .filter_map(|(index, memory)| Some((index, memory.tap.as_deref()?)))
}

impl Fabric {
    /// Each adapter's tap, with the adapter's index.
    pub(crate) fn taps(&self) -> impl Iterator<Item = (usize, &RefCell<Tap>)> {
        taps(&self.bus.memories)
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.nodes.is_empty() && self.bus.faults.is_empty() && self.recorder.is_none()
    }

    pub(crate) fn free_index(&self) -> Option<usize> {
        (0..MAX_ADAPTERS).find(|&index| self.node(index).is_none())
    }

    #[inline]
    fn node(&self, index: usize) -> Option<&Node> {
        self.nodes.get(index)?.as_deref()
    }

    fn hcas(&self) -> impl Iterator<Item = &Hca> {
        self.nodes.iter().flatten().map(|node| &node.hca)
    }

    pub(crate) fn attach(
        &mut self,
        index: usize,
        mut memory: Memory,
        sink: Box<dyn InterruptSink>,
        membership: Weak<Membership>,
    ) {
        if index == self.nodes.len() {
            self.nodes.push(None);
            self.bus.memories.push(Memory::new());
        }
        if self.recorder.is_some() {
            memory.tap = Some(Tap::recording());
        }
        self.bus.memories[index] = memory;
        self.nodes[index] = Some(Box::new(Node {
            hca: Hca::new(index, self.offer),
            sink,
            membership,
        }));
    }

    pub(crate) fn detach(&mut self, index: usize) -> (Option<Box<Node>>, Memory) {
        self.with(index, Hca::reset);
        self.switch.departed_packets += hca(&mut self.nodes, index).counters.packets_received;
        (
            self.nodes[index].take(),
            std::mem::take(&mut self.bus.memories[index]),
        )
    }

    pub(crate) fn membership(&self, index: usize) -> Option<Arc<Membership>> {
        self.node(index)?.membership.upgrade()
    }

    #[inline]
    pub(crate) fn with<T>(
        &mut self,
        index: usize,
        call: impl FnOnce(&mut Hca, &mut Bus) -> T,
    ) -> T {
        call(hca(&mut self.nodes, index), &mut self.bus)
    }

    pub(crate) fn with_port(
        &mut self,
        index: usize,
        port: u8,
        call: impl FnOnce(&mut Hca, &mut Bus),
    ) -> Result<(), Error> {
        self.node(index).ok_or(Error::NoAdapter(index))?;
        matches!(port, 1 | 2)
            .then(|| self.with(index, call))
            .ok_or(Error::NoPort(port))
    }

    pub(crate) fn inject(&mut self, fault: Fault) -> Result<FaultId, Error> {
        let action = fault.action;
        let id = self.bus.faults.add(fault)?;
        if let Action::Notify { code, port, detail } = action {
            for (index, node) in self.nodes.iter_mut().enumerate() {
                if let Some(node) = node
                    && node.hca.notification_queue().is_some()
                    && self.bus.faults.newest_hits(index)
                {
                    (node.hca).notify_port(&mut self.bus, Notification(code), port, detail);
                }
            }
        }
        Ok(id)
    }

    pub(crate) fn clear_faults(&mut self) {
        self.bus.faults.clear();
        for node in self.nodes.iter_mut().flatten() {
            (1..=2).for_each(|port| node.hca.set_link(&mut self.bus, port, true));
        }
    }

    pub(crate) fn status(&self) -> Status {
        let neighbours = |index| Some(&self.node(index)?.hca);
        let received: u64 = self.hcas().map(|hca| hca.counters.packets_received).sum();
        Status {
            data_packets: (received + self.switch.departed_packets)
                .saturating_sub(self.switch.management_packets),
            adapters: self.hcas().map(|hca| hca.status(&neighbours)).collect(),
            faults: self.bus.faults.status(),
        }
    }

    /// Raises the interrupts that are owed.
    #[inline]
    pub(crate) fn notify(&mut self) {
        while let Some(index) = self.bus.to_notify.pop() {
            if let Some(node) = &mut self.nodes[index] {
                node.hca.notify(&mut self.bus, &mut *node.sink);
            }
        }
    }

    /// Hands the recorder what the adapters have read and done, and the input that caused it.
    pub(crate) fn record(&mut self, input: Option<Input>) {
        if let Some(recorder) = &mut self.recorder {
            recorder.add(self.bus.now, taps(&self.bus.memories), input);
            if recorder.has_failed() {
                self.bus
                    .memories
                    .iter_mut()
                    .for_each(|memory| memory.tap = None);
            }
        }
    }

    pub(crate) fn take_recorder(&mut self) -> Option<Recorder> {
        let recorder = self.recorder.take()?;
        self.bus
            .memories
            .iter_mut()
            .for_each(|memory| memory.tap = None);
        Some(recorder)
    }

    #[inline]
    pub(crate) fn has_turns(&self) -> bool {
        !self.bus.ready.is_empty() || self.round.is_some()
    }

    /// Whether the last step gave a turn or fired a timer.
    #[inline]
    pub(crate) fn has_worked(&self) -> bool {
        self.spent > 0
    }

    #[inline]
    fn outlook(&self) -> Step {
        let flush = self.recorder.as_ref().and_then(Recorder::flush_time);
        let timer = [self.bus.timers.next(), self.switch.next_release(), flush]
            .into_iter()
            .flatten()
            .min();
        Step {
            busy: self.has_turns() || timer.is_some_and(|due| due <= self.bus.now),
            polling: !self.bus.watched.is_empty(),
            timer: timer.map(Duration::from_nanos),
        }
    }

    /// Whether whoever steps the subnet may be asleep, and must be told of new work.
    #[inline]
    pub(crate) fn must_wake(&mut self) -> bool {
        let must = self
            .promised
            .is_some_and(|promised| promised != self.outlook());
        if must {
            (self.promised, self.woken) = (None, true);
        }
        must
    }

    pub(crate) fn step(&mut self, now: Nanos) -> Step {
        self.bus.now = self.bus.now.max(now);
        (self.spent, self.bus.did_something) = (0, self.round.is_some());
        self.poll_shadows();
        self.release_held_packets();
        while self.spent < self.offer.pace.step as usize && self.advance_round() {}
        self.notify();
        let nodes = &self.nodes;
        self.bus
            .timers
            .sweep(|deadline, id| Self::is_awaited(nodes, deadline, id));

        if self.recorder.is_some() {
            let busy = self.has_turns();
            self.record((self.spent > 0 || self.bus.did_something).then_some(Input::Step { busy }));
        }
        let step = self.outlook();
        if !step.busy
            && let Some(capture) = &mut self.switch.capture
        {
            capture.flush();
        }
        self.promised = (!step.busy && !step.polling).then_some(step);
        step
    }

    /// Lets a replay lengthen the last step by one turn, and says whether there was work for it.
    pub(crate) fn carry_on(&mut self) -> bool {
        self.spent = 0;
        self.release_held_packets();
        while self.spent == 0 && self.advance_round() {}
        self.notify();
        self.has_worked()
    }

    fn is_awaited(nodes: &[Option<Box<Node>>], deadline: Nanos, id: QpId) -> bool {
        let node = nodes[usize::from(id.adapter)].as_ref();
        node.is_some_and(|node| node.hca.awaits_timer(id.number, deadline))
    }

    /// Gives one turn or fires one timer, and says whether there may be more to do.
    #[inline]
    fn advance_round(&mut self) -> bool {
        let bus = &mut self.bus;
        let began = *self.round.get_or_insert_with(|| {
            bus.ready.begin_round();
            bus.now
        });
        if let Some(id) = bus.ready.next_in_round() {
            self.take_turn(id);
            return true;
        }
        if self.switch.next_release().is_some_and(|due| due <= began) {
            self.release_held_packets();
        } else if let Some((deadline, id)) = bus.timers.pop_due(began) {
            if Self::is_awaited(&self.nodes, deadline, id) {
                self.spent += 1;
                hca(&mut self.nodes, id.adapter).timer_is_due(bus, id.number);
            }
        } else {
            self.round = None;
            return !bus.ready.is_empty() || began < bus.now;
        }
        true
    }

    #[inline(never)]
    fn take_turn(&mut self, id: QpId) {
        let end = self.spent + self.offer.pace.turn as usize;
        self.spent += 1;
        self.warm_coming_turns(id.adapter);
        let mut packet = Packet::default();
        while self.spent <= end {
            let progress = if let Some(circuit) = self.open_circuit(id) {
                let Some(progress) = self.send_over(&circuit, id, end) else {
                    continue;
                };
                progress
            } else {
                hca(&mut self.nodes, id.adapter).transmit(&mut self.bus, id.number, &mut packet)
            };
            match progress {
                Progress::Idle => break,
                Progress::NoPacket => self.spent += 1,
                Progress::Flushed => self.spent += self.offer.pace.turn as usize,
                Progress::Packet { port } => {
                    self.spent += packet.count() as usize;
                    self.send(&packet, id, port);
                    hca(&mut self.nodes, id.adapter).sent(&mut self.bus, id.number, &packet);
                }
            }
        }
        if hca(&mut self.nodes, id.adapter).end_turn(id.number) {
            self.bus.ready.push(id);
        }
    }
}
