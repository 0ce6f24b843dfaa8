//! The calls by which the subnet moves an adapter's traffic: turns, arriving batches and timers.

use ehca_mmio::bar0::quirks::SOLICIT_ALL;
use ehca_mmio::control::QpState;
use ehca_mmio::query::ErrorCause;
use ehca_qp::{Batch, Body, Burst, Discard, Header, Limit, Progress, Service};

use super::adapter::Hca;
use super::quirks;
use crate::fault::Faults;
use crate::interface::InterruptSink;
use crate::memory::{Source, Unreachable};
use crate::time::NEVER;
use crate::trace::{Subject, Traced};

const MULTICAST_QP: u32 = 0xff_ffff;

/// Packets that have reached an adapter.
#[derive(Clone, Copy)]
pub(crate) struct Delivery<'a> {
    pub(crate) header: &'a Header,
    /// There is at least one.
    pub(crate) bursts: &'a [Burst],
    pub(crate) source: Source<'a>,
    /// While tracing, the request that they belong to.
    pub(crate) work_request: Option<u64>,
}

/// A batch got no further than this burst, because the sender's memory failed.
#[derive(Clone, Copy)]
pub(crate) struct Unreadable {
    pub(crate) burst: usize,
    pub(crate) failure: Unreachable,
}

/// How much of a delivery an adapter has dealt with.
pub(crate) struct Receipt {
    pub(crate) bursts: usize,
    pub(crate) packets: u32,
    /// Why the payload of the last of those bursts could not be read.
    pub(crate) unreadable: Option<Unreachable>,
}

/// What an adapter has done with a multicast packet.
#[derive(Default)]
pub(crate) struct Copies {
    /// The queue pairs in its group.
    pub(crate) copies: usize,
    /// Whether each port has taken it.
    pub(crate) ports: [bool; 2],
    /// Why its payload could not be read.
    pub(crate) unreadable: Option<Unreachable>,
}

fn count_packets(bursts: &[Burst]) -> u32 {
    bursts.iter().fold(0, |sum, burst| sum + burst.packets)
}

impl Hca {
    /// Takes the queue pair whose turn it is.
    #[inline]
    pub(crate) fn begin_turn(&mut self) -> Option<u32> {
        self.schedule.ready.pop_front()
    }

    /// Ends a turn that is used up or has no more work, and says whether it has. A queue pair that still
    /// has work then waits for another.
    #[inline]
    pub(crate) fn try_to_end_turn(&mut self, number: u32, is_used_up: bool) -> bool {
        let is_running = self.is_running();
        let qp = &mut self.qps[number];
        qp.is_ready = is_running && qp.transport.has_work();
        if qp.is_ready && is_used_up {
            self.schedule.ready.push_back(number);
        }
        !qp.is_ready || is_used_up
    }

    /// Does one piece of the work that a queue pair has, which may be to fill `batch`.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        number: u32,
        batch: &mut Batch,
        mut limit: Limit,
    ) -> Progress {
        if !self.is_running() {
            return Progress::Idle;
        }
        // A trace is easier to follow with each message from start to end.
        if self.monitor.is_tracing() {
            limit.bursts = 1;
            self.check_next_send(number);
        }
        let progress = self.with_transport(number, |transport, host| {
            transport.transmit(batch, limit, host)
        });
        if SOLICIT_ALL.is_set(self.setup.quirks) {
            (batch.bursts.iter_mut())
                .for_each(|burst| burst.solicited = burst.consumes_a_receive());
        }
        progress
    }

    /// Finishes a batch that has been delivered or lost, and says how many packets went.
    #[inline]
    pub(crate) fn sent(
        &mut self,
        number: u32,
        batch: &Batch,
        outcome: Result<(), Unreadable>,
    ) -> u32 {
        let (mut packets, mut bytes) = (batch.packets, batch.bytes);
        if let Err(Unreadable { burst, failure }) = outcome {
            for unsent in &batch.bursts[burst + 1..] {
                packets -= unsent.packets;
                bytes -= u64::from(unsent.payload.length);
            }
            self.monitor.report_dma(number, failure);
            self.with_transport(number, |transport, host| {
                transport.unreadable(batch, burst, host)
            });
        } else if batch.header.service != Service::Rc {
            self.with_transport(number, |transport, host| transport.sent(host));
        }
        self.monitor.counters.packets_sent += u64::from(packets);
        self.monitor.counters.bytes_sent += bytes;
        packets
    }

    /// Takes unicast packets that have reached `port`. The caller offers those that are left again.
    #[inline]
    pub(crate) fn receive(&mut self, delivery: &Delivery, port: u8) -> Receipt {
        let (header, index) = (delivery.header, usize::from(port - 1));
        let gid = &self.ports.addresses[index].gid;
        if (header.grh.as_ref()).is_some_and(|grh| grh.destination_gid != *gid) {
            return self.drop_all(delivery, "its destination GID is not the port's");
        }
        let number = match header.destination_qp {
            1 => self.ports.links[index].qp1,
            number => self.qps.get(number).map(|_| number),
        };
        if let Some(number) = number.filter(|_| self.monitor.is_tracing()) {
            self.monitor.arriving = delivery.work_request;
            self.check_awaiting(number, &delivery.bursts[0]);
        }
        match number {
            Some(number) => self.receive_on(number, delivery, port),
            None => self.drop_all(delivery, "there is no such queue pair"),
        }
    }

    /// Gives a subnet management packet to the port's QP0.
    pub(crate) fn receive_smp(&mut self, delivery: &Delivery, port: u8) {
        match self.ports.links[usize::from(port - 1)].qp0 {
            Some(number) if self.is_running() => self.receive_on(number, delivery, port),
            Some(_) => self.drop_all(delivery, "the receiver is paused or halted"),
            None => self.drop_all(delivery, "the port has no QP0"),
        };
    }

    /// Gives one packet to each queue pair of its group, on those `ports` that it has reached.
    pub(crate) fn receive_multicast(&mut self, delivery: &Delivery, ports: [bool; 2]) -> Copies {
        let (header, mut taken) = (delivery.header, Copies::default());
        let Some(grh) = header.grh.filter(|_| header.destination_qp == MULTICAST_QP) else {
            return taken;
        };
        let group = (grh.destination_gid, header.dlid);
        while let Some(&number) =
            (self.ports.groups.get(&group)).and_then(|members| members.get(taken.copies))
        {
            let port = self.qps[number].transport.port();
            if self.is_active(port) && ports[usize::from(port - 1)] {
                self.monitor.arriving = delivery.work_request;
                let unreadable = self.receive_on(number, delivery, port).unreadable;
                taken.unreadable = taken.unreadable.or(unreadable);
                taken.ports[usize::from(port - 1)] = true;
            }
            taken.copies += 1;
        }
        taken
    }

    fn receive_on(&mut self, number: u32, delivery: &Delivery, port: u8) -> Receipt {
        let Delivery { header, bursts, .. } = *delivery;
        // Reads must each see memory no older than the one before, so responses share no system call.
        let is_batch = bursts.len() > 1 && matches!(bursts[0].body, Body::Request(_));
        if is_batch {
            self.memory.begin_batch();
        }
        let (received, unreadable) = self.with_transport_and_source(number, |transport, host| {
            transport.receive((header, bursts), &delivery.source, port, host)
        });
        if is_batch && let Some(failure) = self.memory.end_batch() {
            self.monitor.report_dma(number, failure);
            self.fail_on_error(number, Err(ErrorCause::DMA));
        }
        let packets = received.packets;
        self.monitor.counters.packets_received += u64::from(packets);
        if let Some(discard) = received.discard {
            let bursts = &bursts[received.bursts - 1..received.bursts];
            self.count_refusal(
                number,
                &Delivery {
                    bursts,
                    ..*delivery
                },
                port,
                discard,
            );
        }
        Receipt {
            bursts: received.bursts,
            packets,
            unreadable,
        }
    }

    #[cold]
    fn count_refusal(&mut self, number: u32, refused: &Delivery, port: u8, discard: Discard) {
        let link = &mut self.ports.links[usize::from(port - 1)];
        // The counters are 16 bits wide, and stop at the top.
        let count =
            |counter: &mut u32| *counter = (*counter + count_packets(refused.bursts)).min(0xffff);
        let reason = match discard {
            Discard::BadPkey => {
                count(&mut link.pkey_violations);
                "its P_Key does not match"
            }
            Discard::BadQkey => {
                count(&mut link.qkey_violations);
                "its Q_Key does not match"
            }
            Discard::Other(reason) => reason,
        };
        let qp = &mut self.qps[number];
        // What led to the error state says more than the packets that came after.
        let has_failed = qp.state() == QpState::ERR || discard == Discard::AFTER_FAILURE;
        if !has_failed || qp.queues.last_refusal.is_none() {
            qp.queues.last_refusal = Some(reason);
        }
        self.check_refusal(number, reason);
        self.count_dropped(Some(number), refused, reason);
    }

    #[cold]
    fn drop_all(&mut self, delivery: &Delivery, reason: &'static str) -> Receipt {
        let packets = count_packets(delivery.bursts);
        self.monitor.counters.packets_received += u64::from(packets);
        self.count_dropped(None, delivery, reason);
        Receipt {
            bursts: delivery.bursts.len(),
            packets,
            unreadable: None,
        }
    }

    fn count_dropped(&mut self, qp: Option<u32>, dropped: &Delivery, reason: &'static str) {
        self.monitor.counters.packets_dropped += u64::from(count_packets(dropped.bursts));
        let subject = Subject {
            qp,
            work_request: dropped.work_request,
        };
        let packets = (dropped.header, dropped.bursts);
        (self.monitor).trace_packets(subject, packets, |packet| Traced::Dropped {
            packet,
            reason,
        });
    }

    /// Takes the earliest timer, whose deadline has come, and says whether a queue pair still awaited it.
    pub(crate) fn fire_timer(&mut self) -> bool {
        let Some((due, number)) = self.schedule.timers.pop() else {
            return false;
        };
        let is_running = self.is_running();
        let Some(qp) = self.qps.get_mut(number).filter(|qp| qp.timer == due) else {
            return false;
        };
        qp.timer = NEVER;
        if is_running {
            if std::mem::take(&mut qp.wakes_on_timer) {
                quirks::wake_to_flush(self, number, None);
            }
            self.with_transport(number, |transport, host| {
                if transport.deadline() == Some(due) {
                    transport.expire(host);
                }
            });
        }
        true
    }

    /// Ends a step or a call: raises completion events, and then interrupts.
    pub(crate) fn notify(&mut self, faults: &mut Faults, sink: &mut dyn InterruptSink) {
        while self.completions.has_unannounced() {
            let (_, completions, mut guest) = self.queues();
            if let Err(cq) = completions.announce(&mut guest) {
                self.fail_users(cq);
            }
        }
        if self.events.owes_interrupts() {
            self.guest().interrupt(faults, sink);
        }
    }
}
