//! Queue pairs, and their places in the schedule.

use std::cmp::Reverse;
use std::mem::replace;

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::extension::{Features, QpShadow};
use ehca_mmio::hypercall::{QpKind, SignalType};
use ehca_qp::{Config, QueuePair, Transport};

use super::parts::{Restored, restore_shadow};
use crate::hca::adapter::Hca;
use crate::hca::events::Affiliation;
use crate::hca::firmware::sges_of;
use crate::hca::queue_pairs::{Qp, Watch};
use crate::hca::ring::Ring;
use crate::hca::schedule::{MAX_WATCHED, Schedule, Timers, Watched};
use crate::hca::table::Table;
use crate::hca::work_queues::{ReceiveQueue, SQ_TOTAL, WorkQueues};
use crate::offer::Offer;
use crate::saved::{Clock, MAX_TOTAL, adapter as format, check};
use crate::time::NEVER;

fn restore_ring(saved: &format::Ring, offer: &Offer) -> Restored<Ring> {
    Ring::restore(saved, offer.work_slots.max(2), 128..=PAGE_SIZE as usize)
}

impl ReceiveQueue {
    fn save(&self) -> format::ReceiveQueue {
        let Self {
            ref ring,
            posted,
            taken,
            limit,
            early,
        } = *self;
        format::ReceiveQueue {
            ring: ring.save(),
            posted,
            taken,
            limit,
            early,
        }
    }

    fn restore(saved: &format::ReceiveQueue, offer: &Offer) -> Restored<Self> {
        let ring = restore_ring(&saved.ring, offer)?;
        let waiting = saved.posted.checked_sub(saved.taken);
        check(
            saved.posted < MAX_TOTAL && waiting.is_some_and(|it| it < ring.slots().into()),
            "a receive queue holds more entries than it can",
        )?;
        Ok(Self {
            ring,
            posted: saved.posted,
            taken: saved.taken,
            limit: saved.limit,
            early: saved.early,
        })
    }
}

impl Qp {
    pub(super) fn save(&self) -> format::Qp {
        let Self {
            ref transport,
            ref queues,
            srq,
            users: _,
            watch,
            // The schedule says so.
            is_ready: _,
            timer,
            wakes_on_timer,
            has_late_sends,
            // Only explanations use it.
            is_new: _,
        } = *self;
        let WorkQueues {
            affiliation:
                Affiliation {
                    eq,
                    number: _,
                    token,
                },
            pd,
            receive_pd: _,
            cqs,
            ref send,
            ref receive,
            shadow,
            // Words for people are not saved.
            last_refusal: _,
            first_failure,
        } = *queues;
        let Config {
            number: _,
            transport: service,
            kind,
            is_privileged,
            signalling,
            features,
            // These follow from the rings and the offer.
            send_sges: _,
            receive_sges: _,
            max_reads: _,
            send_window: _,
        } = *transport.config();
        format::Qp {
            service: service.into(),
            kind: kind.0,
            is_privileged,
            signalling: signalling.0,
            features: features.bits(),
            transport: transport.save(),
            eq,
            token,
            pd,
            cqs,
            srq,
            send: send.as_ref().map(Ring::save),
            receive: receive.as_ref().map(ReceiveQueue::save),
            shadow,
            first_failure: first_failure.0,
            watch: match watch {
                Watch::Off => format::Watch::Off,
                Watch::Active => format::Watch::Active,
                Watch::IdleSince(time) => format::Watch::IdleSince(time),
            },
            timer: (timer != NEVER).then_some(timer),
            wakes_on_timer,
            has_late_sends,
        }
    }

    /// `shared` has the shared receive queues, which need not have the lower numbers.
    fn restore(
        saved: &format::Qp,
        affiliation: Affiliation,
        shared: &Table<Option<&format::Qp>>,
        (offer, clock): (&Offer, Clock),
    ) -> Restored<Self> {
        check_shape(saved, offer)?;
        let send = saved.send.as_ref().map(|ring| restore_ring(ring, offer));
        let receive = (saved.receive.as_ref()).map(|queue| ReceiveQueue::restore(queue, offer));
        let (send, receive) = (send.transpose()?, receive.transpose()?);
        let (receive_pd, receive_sges) = match saved.srq {
            Some(number) => describe_shared_queue(shared.get(number).copied().flatten(), offer)?,
            None => (saved.pd, receive.as_ref().map_or(0, |it| sges_of(&it.ring))),
        };
        let features = Features::from_bits_truncate(saved.features);
        let config = Config {
            number: affiliation.number,
            transport: saved.service.into(),
            kind: QpKind(saved.kind),
            is_privileged: saved.is_privileged,
            signalling: SignalType(saved.signalling),
            send_sges: send.as_ref().map_or(0, sges_of),
            receive_sges,
            features,
            max_reads: offer.reads_with(features),
            send_window: offer.pace.send_window as usize,
        };
        let qp = Self {
            is_new: false,
            transport: QueuePair::restore(config, &saved.transport, &|time| clock.rebase(time))?,
            queues: WorkQueues {
                affiliation,
                pd: saved.pd,
                receive_pd,
                cqs: saved.cqs,
                send,
                receive,
                shadow: restore_shadow(saved.shadow, size_of::<QpShadow>())?,
                last_refusal: None,
                first_failure: Status(saved.first_failure),
            },
            srq: saved.srq,
            users: 0,
            watch: match saved.watch {
                format::Watch::Off => Watch::Off,
                format::Watch::Active => Watch::Active,
                format::Watch::IdleSince(time) => Watch::IdleSince(clock.rebase_past(time)),
            },
            is_ready: false,
            timer: saved.timer.map_or(NEVER, |time| clock.rebase(time)),
            wakes_on_timer: saved.wakes_on_timer,
            has_late_sends: saved.has_late_sends,
        };
        qp.check_against_rings()?;
        Ok(qp)
    }

    fn check_against_rings(&self) -> Restored<()> {
        let (transport, queues) = (&self.transport, &self.queues);
        let slots = queues.send.as_ref().map_or(0, Ring::slots);
        check(
            transport.outstanding_sends() <= slots.into(),
            "a send queue holds more entries than it can",
        )?;
        let own_receives = queues.receive.as_ref();
        check(
            !transport.holds_receive() || own_receives.is_none_or(|queue| queue.taken > 0),
            "a queue pair holds a receive that it has not taken",
        )?;
        let is_unused = self.state() == QpState::RESET
            && transport.posted_sends() == 0
            && own_receives.is_none_or(|queue| queue.posted == 0)
            && queues.shadow.is_none();
        check(
            is_unused || queues.missing_pages() == 0,
            "a queue pair is in use before its rings are registered",
        )
    }
}

fn check_shape(saved: &format::Qp, offer: &Offer) -> Restored<()> {
    let (sends, shares) = match QpKind(saved.kind) {
        QpKind::NORMAL => (true, false),
        QpKind::SRQ_BASE => (true, true),
        QpKind::SRQ => (false, false),
        _ => return Err("a queue pair is of a kind that is not offered"),
    };
    check(
        [saved.send.is_some(), saved.cqs.is_some()] == [sends; 2]
            && [saved.srq.is_some(), saved.receive.is_none()] == [shares; 2],
        "a queue pair does not have the queues of its kind",
    )?;
    check(
        saved.features & !offer.features.bits() == 0,
        "a queue pair uses an extension that was not offered",
    )
}

/// The protection domain and the scatter count of a shared receive queue.
fn describe_shared_queue(saved: Option<&format::Qp>, offer: &Offer) -> Restored<(u32, usize)> {
    const UNUSABLE: &str = "a queue pair has no usable shared receive queue";
    let saved = saved.ok_or(UNUSABLE)?;
    let shape = &saved.receive.as_ref().ok_or(UNUSABLE)?.ring;
    // The pages are left out, so that many users of one long queue cost little.
    let empty = format::Ring {
        pages: format::Addresses::new(),
        ..*shape
    };
    let ring = restore_ring(&empty, offer)?;
    let pages = shape.pages.len() / size_of::<u64>();
    check(pages == ring.page_count() as usize, UNUSABLE)?;
    Ok((saved.pd, sges_of(&ring)))
}

impl Schedule {
    pub(super) fn save(&self) -> format::Schedule {
        let Self {
            ready,
            timers: Timers {
                heap,
                after_last_sweep,
            },
            watched,
            // These last only as long as a call.
            changed: _,
            input: _,
        } = self;
        let save_watched = |watched: &Watched| {
            let Watched {
                number,
                input,
                idle_total,
                idle_since,
                // These follow from the queue pair.
                total_address: _,
                next_entry: _,
            } = *watched;
            format::Watched {
                number,
                input,
                idle: (idle_since != NEVER).then_some((idle_total, idle_since)),
            }
        };
        format::Schedule {
            ready: ready.iter().copied().collect(),
            timers: heap.iter().map(|entry| entry.0).collect(),
            timers_after_last_sweep: *after_last_sweep as u32,
            watched: watched.iter().map(save_watched).collect(),
        }
    }
}

impl Hca {
    pub(super) fn restore_queue_pairs(
        &mut self,
        saved: &format::Hca,
        clock: Clock,
    ) -> Restored<()> {
        let mut shared = Table::new(self.qps.kind, self.qps.numbers.clone());
        shared.restore(&saved.queue_pairs, |_, qp| {
            Ok((QpKind(qp.kind) == QpKind::SRQ).then_some(qp))
        })?;
        self.qps.restore(&saved.queue_pairs, |number, qp| {
            let affiliation = self.events.affiliate(qp.eq, number, qp.token)?;
            (qp.cqs.into_iter().flatten()).try_for_each(|cq| self.completions.add_user(cq))?;
            let qp = Qp::restore(qp, affiliation, &shared, (&self.offer, clock))?;
            if let Some(port) = qp.transport.alias_port() {
                let is_datagram = qp.transport.config().transport == Transport::Ud;
                let link = self.ports.links.get_mut(usize::from(port).wrapping_sub(1));
                let alias = link.map(|link| match qp.transport.is_qp0() {
                    true => &mut link.qp0,
                    false => &mut link.qp1,
                });
                check(
                    alias.is_some_and(|alias| is_datagram && alias.replace(number).is_none()),
                    "a queue pair cannot be the QP0 or QP1 of its port",
                )?;
            }
            Ok(Box::new(qp))
        })?;
        for srq in saved.queue_pairs.values.iter().filter_map(|qp| qp.srq) {
            self.qps[srq].users += 1;
        }
        Ok(())
    }

    pub(super) fn restore_schedule(
        &mut self,
        saved: &format::Schedule,
        clock: Clock,
    ) -> Restored<()> {
        for &number in &*saved.ready {
            check(
                (self.qps.get_mut(number)).is_some_and(|qp| !replace(&mut qp.is_ready, true)),
                "a queue pair is ready twice, or does not exist",
            )?;
        }
        let mut numbers: Vec<_> = saved.watched.iter().map(|it| it.number).collect();
        numbers.sort_unstable();
        let watching = self.qps.iter().filter(|(_, qp)| qp.watch != Watch::Off);
        check(
            numbers.len() <= MAX_WATCHED && watching.map(|(number, _)| number).eq(numbers),
            "the list of watched shadows is wrong",
        )?;
        let restore_watched = |saved: &format::Watched| {
            let queues = &self.qps[saved.number].queues;
            let (shadow, ring) = (queues.shadow.zip(queues.send.as_ref()))
                .ok_or("a queue pair is watched, and has no shadow")?;
            let posted = self.qps[saved.number].transport.posted_sends();
            Ok(Watched {
                number: saved.number,
                input: saved.input,
                total_address: shadow + SQ_TOTAL,
                next_entry: ring.address(posted),
                idle_total: saved.idle.map_or(0, |(total, _)| total),
                idle_since: (saved.idle).map_or(NEVER, |(_, since)| clock.rebase_past(since)),
            })
        };
        let timers = (saved.timers.iter()).map(|&(due, qp)| Reverse((clock.rebase(due), qp)));
        self.schedule = Schedule {
            ready: saved.ready.iter().copied().collect(),
            timers: Timers {
                heap: timers.collect(),
                after_last_sweep: (saved.timers_after_last_sweep.min(self.offer.queue_pairs))
                    as usize,
            },
            watched: (saved.watched.iter().map(restore_watched)).collect::<Restored<_>>()?,
            ..Schedule::default()
        };
        Ok(())
    }
}
