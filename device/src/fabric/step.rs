//! A step: poll the shadow doorbells, give queue pairs their turns, fire timers, and raise interrupts.

use std::num::NonZeroUsize;
use std::time::Duration;

use ehca_qp::{Batch, Body, Limit, Nanos, Progress, Span, Volume};

use super::adapters::QpId;
use super::link::Link;
use super::state::Fabric;
use super::switch::{Data, Switch, Transit};
use super::topology::Place;
use crate::agent::counters::Counter;
use crate::agent::port_info::MULTICAST_LIDS;
use crate::hca::{Hca, MAX_WATCHED, Unreadable};
use crate::time::NEVER;
use crate::trace::{Subject, Traced};

/// How long an idle send queue's shadow is watched before it needs a kick again.
const WATCH_TIME: Nanos = 2_000_000;
/// About what a kick costs a guest. With many queues, an idle one is watched for this long times their number.
/// Otherwise a driver that kicks them in turn would find each unwatched again, and never stop kicking.
const KICK_TIME: Nanos = 100_000;

/// What a step leaves to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// Work is waiting.
    pub busy: bool,
    /// A shadow doorbell is being watched, so work can appear with no wake-up.
    pub polling: bool,
    /// When a timer may next be due.
    pub timer: Option<Duration>,
}

impl Step {
    /// When to step again on real time, unless [`Subnet::wake_fd`](crate::Subnet::wake_fd) becomes
    /// readable first.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        match self.busy || self.polling {
            true => Some(now),
            false => self.timer,
        }
    }
}

impl Fabric {
    /// Does a bounded amount of work at time `now`, and says whether anything has changed.
    #[inline]
    pub(crate) fn step(&mut self, now: Nanos) -> bool {
        self.advance_clock(now);
        self.switch.adapters.scheduler.spent = 0;
        let has_changed = self.round.is_some() | self.poll_shadows();
        self.release_held_packets();
        while self.has_budget() && self.advance_round() {}
        if let Some(ethernet) = &mut self.switch.ethernet {
            ethernet.flush();
        }
        self.notify();
        if self.link.capture.is_some() && !self.outlook(NEVER).busy {
            self.link
                .capture
                .iter_mut()
                .for_each(|capture| capture.flush());
        }
        has_changed || self.has_worked()
    }

    /// Lets a replay lengthen the last step by one turn, and says whether there was work for it.
    pub(crate) fn carry_on(&mut self) -> bool {
        self.switch.adapters.scheduler.spent = 0;
        self.release_held_packets();
        while !self.has_worked() && self.advance_round() {}
        self.notify();
        self.has_worked()
    }

    #[inline]
    pub(crate) fn has_turns(&self) -> bool {
        self.switch.adapters.scheduler.has_ready() || self.round.is_some()
    }

    /// Whether the last step gave a turn, released a packet or fired a timer.
    #[inline]
    pub(crate) fn has_worked(&self) -> bool {
        self.switch.adapters.scheduler.spent > 0
    }

    #[inline]
    fn has_budget(&self) -> bool {
        self.switch.adapters.scheduler.spent < self.offer.pace.step as usize
    }

    /// What is left to do, for a caller that has a deadline of its own, or [`NEVER`].
    #[inline]
    pub(crate) fn outlook(&self, deadline: Nanos) -> Step {
        let scheduler = &self.switch.adapters.scheduler;
        let timer = (scheduler.next_timer().0)
            .min(self.link.next_release())
            .min(deadline);
        Step {
            busy: self.has_turns() || timer <= self.now(),
            polling: scheduler.watched > 0,
            timer: (timer != NEVER).then(|| Duration::from_nanos(timer)),
        }
    }

    /// Says whether anything has changed.
    #[inline]
    fn poll_shadows(&mut self) -> bool {
        let adapters = &mut self.switch.adapters;
        let watched = adapters.scheduler.watched.min(MAX_WATCHED);
        let patience = WATCH_TIME.max(watched as Nanos * KICK_TIME);
        for place in 0..adapters.scheduler.polled.len() {
            let index = adapters.scheduler.polled[place];
            if let Some(input) = adapters.enter(index).poll_shadows(patience) {
                self.polled.push((input, index));
            }
        }
        if self.polled.is_empty() {
            return false;
        }
        // Work that one poll finds goes in the order in which the watches began, whatever the adapter.
        self.polled.sort_unstable();
        (self.polled.drain(..)).for_each(|(_, index)| adapters.reschedule(index));
        true
    }

    #[inline]
    fn release_held_packets(&mut self) {
        while self.link.next_release() <= self.now() && self.has_budget() {
            self.switch.adapters.scheduler.spent += 1;
            self.link.release_next(&mut self.switch);
        }
    }

    /// Gives one turn or fires one timer, and says whether there may be more to do.
    #[inline]
    fn advance_round(&mut self) -> bool {
        let adapters = &mut self.switch.adapters;
        let began = *self.round.get_or_insert_with(|| {
            adapters.scheduler.begin_round();
            adapters.now
        });
        let (deadline, owner) = adapters.scheduler.next_timer();
        if let Some(adapter) = adapters.scheduler.next_in_round() {
            self.give_turn(adapter);
        } else if self.link.next_release() <= began {
            self.release_held_packets();
        } else if deadline <= began {
            self.fire_timer(owner);
        } else {
            self.round = None;
            return adapters.scheduler.has_ready() || began < adapters.now;
        }
        true
    }

    #[inline(never)]
    fn fire_timer(&mut self, owner: usize) {
        if self.switch.has_stopped_peer(owner, Hca::next_timer_owner) {
            return self.switch.adapters.call(owner, Hca::suspend_timer);
        }
        let has_fired = self.switch.adapters.call(owner, Hca::fire_timer);
        self.switch.adapters.scheduler.spent += usize::from(has_fired);
    }

    /// Lets an adapter's next queue pair send batches, until it has no more or has used up its turn.
    #[inline(never)]
    fn give_turn(&mut self, adapter: usize) {
        let (switch, batch) = (&mut self.switch, &mut self.batch);
        let turn = self.offer.pace.turn as usize;
        let end = switch.adapters.scheduler.spent + turn;
        switch.adapters.scheduler.spent += 1;
        let hca = switch.adapters.enter(adapter);
        let number = hca.begin_turn().expect("the adapter is ready");
        if hca.coming_turn(0).is_some() {
            prefetch_coming_turns(switch, adapter);
        }
        if switch.has_stopped_peer(adapter, |_| Some(number)) {
            return switch
                .adapters
                .call(adapter, |hca| hca.suspend_turn(number));
        }
        loop {
            let limit = Limit {
                packets: end.saturating_sub(switch.adapters.scheduler.spent) as u32,
                bursts: self.batch_limit.map_or(usize::MAX, NonZeroUsize::get),
            };
            let progress = switch
                .adapters
                .call(adapter, |hca| hca.transmit(number, batch, limit));
            let outcome = (progress == Progress::Batch)
                .then(|| send(&mut self.link, switch, batch, QpId { adapter, number }));
            let mut spent = switch.adapters.scheduler.spent;
            let is_over = switch.adapters.call(adapter, |hca| {
                spent += match progress {
                    Progress::Idle => 0,
                    Progress::NoPacket => 1,
                    Progress::Flushed => turn,
                    Progress::Batch => outcome.map_or(0, |it| hca.sent(number, batch, it) as usize),
                };
                hca.try_to_end_turn(number, spent > end)
            });
            switch.adapters.scheduler.spent = spent;
            if is_over {
                return;
            }
        }
    }
}

/// Puts a batch on its sender's link.
#[inline]
fn send(
    link: &mut Link,
    switch: &mut Switch,
    batch: &Batch,
    sender: QpId,
) -> Result<(), Unreadable> {
    let mut transit = Transit {
        header: &batch.header,
        bursts: &batch.bursts,
        data: Data::Spans(&batch.spans),
        sender: Some(sender),
        origin: Some(Place::Adapter {
            adapter: sender.adapter as u8,
            port: batch.port,
        }),
        volume: batch.volume(),
        work_request: None,
    };
    let hca = switch.adapters.enter(sender.adapter);
    let is_active = hca.is_active(batch.port);
    let may_leave = is_active || may_leave_idle_port(hca, batch);
    if may_leave {
        count_sent(hca, batch, transit.volume);
    }
    if hca.monitor.is_tracing() {
        transit.work_request = trace_sending(switch, batch, sender);
    }
    if !may_leave {
        switch.lose(&transit, "the sender's port is not active");
        return Ok(());
    }
    (link.carry(switch, &transit))
        .inspect_err(|unreadable| uncount(switch, batch, sender, unreadable.burst))
}

/// Subnet management needs only a link. Anything else is counted as discarded.
#[cold]
fn may_leave_idle_port(hca: &mut Hca, batch: &Batch) -> bool {
    let may_leave = batch.header.is_subnet_management() && hca.has_link(batch.port);
    // A poked register may name no port.
    if !may_leave && matches!(batch.port, 1 | 2) {
        hca.counts_mut(batch.port)
            .add(Counter::Discards, batch.packets.into());
    }
    may_leave
}

#[inline]
fn count_sent(hca: &mut Hca, batch: &Batch, volume: Volume) {
    let counts = hca.counts_mut(batch.port);
    counts.send(volume);
    if MULTICAST_LIDS.contains(&batch.header.dlid) {
        counts.add(Counter::SentMulticast, volume.packets);
    }
}

/// Takes the bursts from `first` on off the port's counters, since they have not left.
#[cold]
fn uncount(switch: &mut Switch, batch: &Batch, sender: QpId, first: usize) {
    let unsent = Volume::of(&batch.header, &batch.bursts[first..]);
    count_sent(
        switch.adapters.enter(sender.adapter),
        batch,
        unsent.negated(),
    );
}

/// Traces a batch, which then has one burst, and gives the request that it belongs to.
#[cold]
fn trace_sending(switch: &mut Switch, batch: &Batch, sender: QpId) -> Option<u64> {
    let (header, burst) = (&batch.header, &batch.bursts[0]);
    let requester = match burst.body {
        Body::Request(_) => Some((sender.adapter, sender.number)),
        Body::Response(_) => {
            let by_gid = || {
                switch
                    .ethernet
                    .as_ref()?
                    .adapter_of(&header.grh?, header.destination_qp)
            };
            let by_lid = (switch.forwarding.route(header.dlid)).map(|port| port.adapter);
            by_lid.or_else(by_gid).zip(Some(header.destination_qp))
        }
    };
    let work_request = requester.and_then(|(adapter, number)| {
        switch
            .adapters
            .get(adapter)?
            .transport(number)?
            .work_request_at(burst.psn)
    });
    let monitor = &mut switch.adapters.enter(sender.adapter).monitor;
    let subject = Subject::new(sender.number, work_request);
    for Span { address, length } in payload_spans(batch) {
        monitor.trace(subject, || Traced::Dma {
            is_write: false,
            address,
            length,
        });
    }
    monitor.trace_packets(subject, (header, &batch.bursts), |packet| Traced::Sent {
        packet,
    });
    work_request
}

/// Where the payload of a batch's one burst is.
fn payload_spans(batch: &Batch) -> Vec<Span> {
    let payload = batch.bursts[0].payload;
    match (payload.first_span, payload.length) {
        (_, 0) => Vec::new(),
        (Some(first), _) => batch.spans[first as usize..].to_vec(),
        (None, length) => vec![Span {
            address: payload.start,
            length,
        }],
    }
}

/// Fetches both ends of an adapter's next turns, so that the cache misses of many queue pairs overlap.
#[inline(never)]
fn prefetch_coming_turns(switch: &Switch, adapter: usize) -> Option<()> {
    let hca = switch.adapters.get(adapter)?;
    let peer_of = |number| {
        let (lid, peer) = hca.transport(number)?.peer();
        Some((
            switch.adapters.get(switch.forwarding.route(lid)?.adapter)?,
            peer,
        ))
    };
    let next = hca.coming_turn(0)?;
    hca.prefetch_sends(next);
    let (far, peer) = peer_of(next)?;
    far.prefetch_receives(peer);
    let (far, peer) = peer_of(hca.coming_turn(1)?)?;
    far.prefetch_qp(peer);
    Some(())
}
