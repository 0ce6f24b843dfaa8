//! From a destination GID to an adapter that has the subnet's IP address, or to the network.
//!
//! An Ethernet port has no LID, so both LIDs of its packets are 0.

use ehca_qp::{Grh, Packet};

use super::{Switch, Transit};
use crate::fabric::ethernet::Ethernet;
use crate::fabric::manager::PortId;
use crate::hca::{Hca, Unreadable};
use crate::memory::Unreachable;

/// The top byte of the communication ID that a management datagram is addressed to, if it has one.
fn addressee(mad: &[u8]) -> Option<u8> {
    const CM: u8 = 7;
    const DATA: usize = 24;
    let offset = match (*mad.get(1)?, mad.get(16..18)?) {
        // From MRA to DREP, and SIDR_REP.
        (CM, [0, 0x11..=0x16]) => DATA + 4,
        (CM, [0, 0x18]) => DATA,
        _ => return None,
    };
    let id = mad.get(offset..offset + 4)?;
    (id != [0; 4]).then_some(id[0])
}

impl Switch {
    /// Delivers, sends or loses packets that have no LIDs, on a subnet that has an address.
    #[inline(never)]
    pub(super) fn deliver_by_gid(&mut self, transit: &Transit) -> Result<(), Unreadable> {
        let (Some(ethernet), Some(grh)) = (&self.ethernet, &transit.header.grh) else {
            self.lose(transit, "a packet of an Ethernet port needs a GRH");
            return Ok(());
        };
        if grh.destination_gid != ethernet.gid {
            return self.send_away(grh, transit);
        }
        let number = transit.header.destination_qp;
        if number == 1 {
            return self.one_by_one(transit, Self::share_qp1);
        }
        let adapter = ethernet.numbering.adapter(number);
        if number > 3 && self.adapters.get(adapter).is_some_and(Hca::is_ethernet) {
            return self.deliver_to(PortId { adapter, port: 1 }, transit);
        }
        self.lose_unclaimed(transit);
        Ok(())
    }

    fn lose_unclaimed(&mut self, transit: &Transit) {
        if let Some(ethernet) = &mut self.ethernet {
            let packets = transit.bursts.iter().map(|burst| u64::from(burst.packets));
            ethernet.counters.unclaimed += packets.sum::<u64>();
        }
        self.lose(transit, "no adapter has that queue pair");
    }

    /// The adapters share QP1 as programs share a kernel's. An answer goes to the one that asked, and
    /// anything else to all.
    fn share_qp1(&mut self, packet: &Transit) -> Result<(), Unreachable> {
        let tag = addressee(&self.read_payload(packet)?);
        let sharers = || (self.adapters.iter()).filter(|hca| hca.is_ethernet() && hca.is_active(1));
        let has_owner = sharers().any(|hca| Some(hca.communication_tag()) == tag);
        let chosen = sharers().filter(|hca| !has_owner || Some(hca.communication_tag()) == tag);
        let chosen: Vec<_> = chosen.map(|hca| hca.monitor.index).collect();
        if chosen.is_empty() {
            self.lose_unclaimed(packet);
        }
        self.adapters.scheduler.spent += chosen.len();
        (chosen.into_iter())
            .try_for_each(|adapter| self.deliver_to(PortId { adapter, port: 1 }, packet))
            .map_err(|unreadable| unreadable.failure)
    }

    fn send_away(&mut self, grh: &Grh, transit: &Transit) -> Result<(), Unreadable> {
        let mut ethernet = self.ethernet.take().expect("the subnet has an address");
        let mut payloads = std::mem::take(&mut ethernet.payloads);
        let outcome = self.send_bursts(&mut ethernet, &mut payloads, grh, transit);
        ethernet.payloads = payloads;
        self.ethernet = Some(ethernet);
        outcome
    }

    fn send_bursts(
        &mut self,
        ethernet: &mut Ethernet,
        room: &mut Vec<u8>,
        grh: &Grh,
        transit: &Transit,
    ) -> Result<(), Unreadable> {
        let (obstacle, mtu) = (ethernet.obstacle(grh), ethernet.mtu());
        for (index, burst) in transit.bursts.iter().enumerate() {
            let alone = transit.with(std::slice::from_ref(burst));
            let is_too_long = burst.part(0, 1).payload.length > mtu;
            let too_long = is_too_long.then_some("it is longer than the port's MTU");
            if let Some(reason) = obstacle.or(too_long) {
                ethernet.counters.unsent += u64::from(burst.packets);
                self.lose(&alone, reason);
                continue;
            }
            let mut rest = (self.borrow_payload(&alone, room)).map_err(|failure| Unreadable {
                burst: index,
                failure,
            })?;
            for packet in burst.singles() {
                let payload;
                (payload, rest) = rest.split_at(packet.payload.length as usize);
                ethernet.send(grh, &Packet::new(transit.header, &packet), payload);
            }
            if transit.header.destination_qp != 1 {
                self.data_packets += u64::from(burst.packets);
            }
        }
        Ok(())
    }
}
