//! The subnet's place on an IP network, and the datagrams that are about to leave for it.

use ehca_qp::wire::roce::{self, Envelope};
use ehca_qp::{Grh, Packet};

use crate::hca::RoceOffer;
use crate::network::{Draws, Network, Numbering, Wire, address_of, gid_of, is_unicast};
use crate::status::{RoceCounters, RoceStatus};

/// What one call of the kernel takes at most.
const MAX_DATAGRAMS: usize = 64;
const MAX_BYTES: usize = 65_507;

pub(super) struct Ethernet {
    pub(super) network: Network,
    pub(super) gid: [u8; 16],
    pub(super) numbering: Numbering,
    draws: Draws,
    pub(super) counters: RoceCounters,
    /// A replay has none.
    wire: Option<Box<dyn Wire>>,
    run: Run,
    /// Room for the payloads of a burst that leaves, or of datagrams that have arrived.
    pub(super) payloads: Vec<u8>,
}

/// Datagrams that can leave in one call: they go the same way, and only the last may be shorter.
#[derive(Default)]
struct Run {
    route: Grh,
    size: usize,
    count: usize,
    bytes: Vec<u8>,
}

impl Run {
    fn takes(&self, route: &Grh, size: usize) -> bool {
        size <= self.size
            && self.count < MAX_DATAGRAMS
            && self.bytes.len() == self.count * self.size
            && self.bytes.len() + size <= MAX_BYTES
            && self.route == *route
    }
}

impl Ethernet {
    pub(super) fn new(network: Network, wire: Option<Box<dyn Wire>>) -> Self {
        let mut draws = Draws::new(network.seed);
        Self {
            gid: gid_of(network.address),
            numbering: Numbering::new(&mut draws),
            network,
            draws,
            counters: RoceCounters::default(),
            wire,
            run: Run::default(),
            payloads: Vec::new(),
        }
    }

    /// What a new adapter needs to have a port here.
    pub(super) fn new_offer(&mut self) -> RoceOffer {
        RoceOffer {
            gid: self.gid,
            mtu: self.network.path_mtu(),
            numbering: self.numbering,
            draws: self.draws.fork(),
        }
    }

    /// The most payload in a packet that leaves.
    pub(super) fn mtu(&self) -> u32 {
        self.network.path_mtu().bytes().unwrap_or(0)
    }

    /// Why no packet can leave with this header.
    pub(super) fn obstacle(&self, grh: &Grh) -> Option<&'static str> {
        let destination = address_of(grh.destination_gid);
        if grh.source_gid != self.gid {
            Some("its source GID is not the port's address")
        } else if !is_unicast(destination) {
            Some("its destination GID is not one machine's address")
        } else if destination.is_ipv4() != self.network.address.is_ipv4() {
            Some("its destination GID is of the other IP version")
        } else {
            None
        }
    }

    /// The index of the adapter that would have a queue pair, unless that is on another machine.
    pub(super) fn adapter_of(&self, grh: &Grh, number: u32) -> Option<usize> {
        (grh.destination_gid == self.gid).then(|| self.numbering.adapter(number))
    }

    /// Sends one packet, by the end of the step at the latest.
    pub(super) fn send(&mut self, route: &Grh, packet: &Packet, payload: &[u8]) {
        let size = roce::size(packet);
        if !self.run.takes(route, size) {
            self.flush();
            (self.run.route, self.run.size) = (*route, size);
        }
        let envelope = Envelope {
            identification: self.run.count as u16,
            ..Envelope::of(route)
        };
        envelope.encode(packet, payload, &mut self.run.bytes);
        self.run.count += 1;
    }

    pub(super) fn flush(&mut self) {
        let run = &mut self.run;
        if run.count > 0 {
            let wire = self.wire.as_mut();
            match wire.is_none_or(|wire| wire.send(&run.route, run.size, &mut run.bytes)) {
                true => self.counters.sent += run.count as u64,
                false => self.counters.unsent += run.count as u64,
            }
            (run.count, run.size) = (0, 0);
            run.bytes.clear();
        }
    }

    pub(super) fn status(&self) -> RoceStatus {
        RoceStatus {
            address: self.network.address,
            interface: self.network.interface.clone(),
            mtu: self.mtu(),
            counters: self.counters,
        }
    }
}
