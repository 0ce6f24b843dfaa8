//! Sends the last datagrams of clients that have gone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ehca_qp::{Grh, Packet, Transport, wire};
use rustix::event::{Timespec, poll};

use super::request::Farewell;
use crate::Subnet;
use crate::agent::smp::MANAGEMENT_QKEY;

/// How many are sent before each pause. A peer's QP1 has that many receives posted.
const BURST: usize = 256;
const PAUSE: Duration = Duration::from_millis(50);
/// While a fault is in force, each is sent this often. No reply can show that it arrived, since its sender has
/// gone.
const TRIES_UNDER_FAULTS: u8 = 16;
/// A network loses datagrams by itself, so one for another machine is repeated even with no fault.
const TRIES_ACROSS_A_NETWORK: u8 = 4;
/// The most bursts that a stopping server sends, which take about three seconds.
const MAX_LAST_BURSTS: usize = 64;
const MAX_WAITING: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Farewells {
    /// With how often each has been sent.
    waiting: VecDeque<(Farewell, u8)>,
    paused_since: Option<Instant>,
}

impl Farewells {
    pub(super) fn add(&mut self, farewells: impl Iterator<Item = Farewell>) {
        let room = MAX_WAITING - self.waiting.len();
        self.waiting
            .extend(farewells.take(room).map(|farewell| (farewell, 0)));
    }

    /// Sends those that are due, and says whether any are left.
    pub(super) fn send(&mut self, subnet: &Subnet) -> bool {
        if !self.waiting.is_empty() && self.paused_since.is_none_or(|it| it.elapsed() >= PAUSE) {
            self.send_burst(subnet);
        }
        !self.waiting.is_empty()
    }

    /// Sends those for other machines, whose peers outlive this server. `clock` gives the subnet's time.
    pub(super) fn finish(mut self, subnet: &Subnet, clock: impl Fn() -> Duration) {
        self.waiting.retain(|(it, _)| leaves_the_machine(it));
        for _ in 0..MAX_LAST_BURSTS {
            if self.waiting.is_empty() {
                return;
            }
            if let Some(since) = self.paused_since {
                let rest = PAUSE.saturating_sub(since.elapsed());
                // The seccomp filter of `ehca serve` allows `poll`, and no call that only sleeps.
                _ = poll(&mut [], Timespec::try_from(rest).ok().as_ref());
            }
            self.send_burst(subnet);
            // A step does a limited amount of work, and may leave some of the burst.
            _ = (0..BURST).all(|_| subnet.step(clock()).busy);
        }
    }

    fn send_burst(&mut self, subnet: &Subnet) {
        let has_faults = subnet.has_faults();
        let count = BURST.min(self.waiting.len());
        let burst: Vec<_> = self.waiting.drain(..count).collect();
        for (farewell, sent) in burst {
            subnet.inject_packet(&encode(&farewell));
            let tries = match (has_faults, leaves_the_machine(&farewell)) {
                (true, _) => TRIES_UNDER_FAULTS,
                (false, true) => TRIES_ACROSS_A_NETWORK,
                (false, false) => 1,
            };
            if sent + 1 < tries {
                self.waiting.push_back((farewell, sent + 1));
            }
        }
        self.paused_since = (!self.waiting.is_empty()).then(Instant::now);
    }
}

fn leaves_the_machine(farewell: &Farewell) -> bool {
    (farewell.gids).is_some_and(|[source, destination]| source != destination)
}

fn encode(farewell: &Farewell) -> Vec<u8> {
    let mut packet = Packet::default();
    (packet.slid, packet.dlid, packet.pkey) = (farewell.slid, farewell.dlid, farewell.pkey);
    (packet.transport, packet.first, packet.last) = (Transport::Ud, true, true);
    (packet.source_qp, packet.destination_qp, packet.qkey) = (1, 1, MANAGEMENT_QKEY);
    packet.grh = farewell.gids.map(|[source_gid, destination_gid]| Grh {
        source_gid,
        destination_gid,
        ..Grh::default()
    });
    packet.length = farewell.datagram.len() as u32;
    let mut bytes = Vec::new();
    wire::encode(&packet, &farewell.datagram, &mut bytes);
    bytes
}
