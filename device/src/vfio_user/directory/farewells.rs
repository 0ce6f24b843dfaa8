//! Sends the last datagrams of clients that have gone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ehca_qp::{Grh, Packet, Transport, wire};

use super::request::Farewell;
use crate::Subnet;
use crate::agent::smp::MANAGEMENT_QKEY;

/// How many are sent before each pause. A peer's QP1 has that many receives posted.
const BURST: usize = 256;
const PAUSE: Duration = Duration::from_millis(50);
/// While a fault is in force, each is sent this often. No reply can show that it arrived, since its sender has
/// gone.
const TRIES_UNDER_FAULTS: u8 = 16;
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
            let tries = if subnet.has_faults() {
                TRIES_UNDER_FAULTS
            } else {
                1
            };
            let burst: Vec<_> = self
                .waiting
                .drain(..BURST.min(self.waiting.len()))
                .collect();
            for (farewell, sent) in burst {
                subnet.inject_packet(&encode(&farewell));
                if sent + 1 < tries {
                    self.waiting.push_back((farewell, sent + 1));
                }
            }
            self.paused_since = (!self.waiting.is_empty()).then(Instant::now);
        }
        !self.waiting.is_empty()
    }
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
