//! Subnet management packets: by LID, by directed route, or by LID to a switch and directed from there.
//!
//! A driver takes the first and last steps of a directed route itself, as Linux's core does. So a request leaves
//! its adapter with a hop pointer of 1, and arrives with one that equals its hop count. A reply does the reverse.

use ehca_qp::{Burst, Header, Packet, Payload};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::{Data, Origination, Switch, Transit};
use crate::agent::smp::{DIRECTED, PERMISSIVE_LID, Smp};
use crate::fabric::topology::{Place, Socket};
use crate::hca::Verdict;
use crate::memory::Unreachable;

const MAX_HOPS: u8 = 63;
const BAD_ROUTE: &str = "its directed route is malformed";

type Routed = Result<Place, &'static str>;

impl Switch {
    pub(super) fn carry_smp(&mut self, transit: &Transit) -> Result<(), Unreachable> {
        let smp = Smp::read_from_bytes(&self.read_payload(transit)?).ok();
        let Some(mut smp) = smp.filter(Smp::is_subnet_management) else {
            self.lose(
                transit,
                "QP 0 carries only subnet management packets, of 256 bytes",
            );
            return Ok(());
        };
        let mut header = *transit.header;
        let routed = match smp.class {
            DIRECTED if smp.hop_count > MAX_HOPS || smp.directed_dlid != PERMISSIVE_LID => {
                Err(BAD_ROUTE)
            }
            DIRECTED if smp.is_returning() => self.go_back(transit, &mut smp, &mut header),
            DIRECTED => self.go_out(transit, &mut smp, &mut header),
            _ => self.follow_tables(self.entrance(transit), transit),
        };
        let burst = Burst {
            payload: Payload::run(0, size_of::<Smp>() as u32),
            ..transit.bursts[0]
        };
        let arrived = Transit {
            header: &header,
            bursts: &[burst],
            data: Data::Bytes(smp.as_bytes()),
            ..*transit
        };
        match routed {
            Ok(place) => self.take_smp(place, &arrived, smp),
            Err(reason) => self.lose(transit, reason),
        }
        Ok(())
    }

    /// Takes a packet from a node out by one of its ports. An adapter can use only the port that it is at.
    fn hop(&mut self, from: Place, port: u8, transit: &Transit) -> Routed {
        let exit = match from {
            Place::Switch(socket) => Place::Switch(Socket { port, ..socket }),
            Place::Adapter { port: own, .. } if own == port && transit.origin == Some(from) => from,
            Place::Adapter { .. } => return Err("its directed route goes through an adapter"),
        };
        let next = self
            .far_end_of(exit)
            .ok_or("its directed route names a port that has no link")?;
        if let (Place::Switch(exit), Place::Switch(_)) = (exit, next) {
            self.count_on_trunk(exit, transit);
        }
        Ok(next)
    }

    fn go_out(&mut self, transit: &Transit, smp: &mut Smp, header: &mut Header) -> Routed {
        let mut at = match (header.dlid, smp.hop_pointer, smp.hop_count) {
            (PERMISSIVE_LID, 1, 1..) => transit.origin.ok_or(BAD_ROUTE)?,
            (..PERMISSIVE_LID, 0, _) => self.follow_tables(self.entrance(transit), transit)?,
            _ => return Err(BAD_ROUTE),
        };
        for hop in 1..=smp.hop_count {
            if hop > 1 && matches!(at, Place::Adapter { .. }) {
                return Err("its directed route goes through an adapter");
            }
            at = self.hop(at, smp.initial_path[usize::from(hop)], transit)?;
            let (Place::Adapter { port, .. } | Place::Switch(Socket { port, .. })) = at;
            (smp.hop_pointer, smp.return_path[usize::from(hop)]) = (hop, port);
            (header.slid, header.dlid) = (PERMISSIVE_LID, PERMISSIVE_LID);
        }
        Ok(at)
    }

    fn go_back(&mut self, transit: &Transit, smp: &mut Smp, header: &mut Header) -> Routed {
        if smp.hop_pointer != smp.hop_count {
            return Err(BAD_ROUTE);
        } else if smp.hop_count == 0 {
            return self.follow_tables(self.entrance(transit), transit);
        }
        let mut at = transit.origin.ok_or(BAD_ROUTE)?;
        for hop in (1..=smp.hop_count).rev() {
            if hop < smp.hop_count && matches!(at, Place::Adapter { .. }) {
                return Err("its directed route goes through an adapter");
            }
            at = self.hop(at, smp.return_path[usize::from(hop)], transit)?;
        }
        smp.hop_pointer = 1;
        match (at, smp.directed_slid.get()) {
            (_, PERMISSIVE_LID) => Ok(at),
            (Place::Switch(socket), lid) => {
                (smp.hop_pointer, header.slid, header.dlid) =
                    (0, self.lid_of_unit(socket.unit), lid);
                self.follow_tables(socket, &Transit { header, ..*transit })
            }
            (Place::Adapter { .. }, _) => Err(BAD_ROUTE),
        }
    }

    fn take_smp(&mut self, place: Place, arrived: &Transit, mut smp: Smp) {
        let verdict = match place {
            Place::Switch(socket) => self.consult_switch(socket, &mut smp),
            Place::Adapter { adapter, port } => self.adapters.call(adapter.into(), |hca| {
                hca.counts_mut(port).receive(arrived.volume);
                let verdict = hca.consult_agents(port, &mut smp);
                if verdict == Verdict::ForDriver {
                    hca.receive_smp(&arrived.delivery(arrived.bursts, None, &self.staging), port);
                }
                verdict
            }),
        };
        match verdict {
            Verdict::Answered => {
                let mut packet = Packet::new(arrived.header, &arrived.bursts[0]);
                (packet.slid, packet.dlid) = (packet.dlid, packet.slid);
                (packet.grh, packet.immediate, packet.solicited) = (None, None, false);
                self.originate(Origination {
                    origin: Some(place),
                    packet,
                    datagram: transmute!(smp),
                });
            }
            Verdict::Dropped => self.lose(arrived, "its M_Key does not match"),
            Verdict::ForDriver => {}
        }
        if let Place::Adapter { adapter, .. } = place {
            self.collect_news(adapter.into());
        }
    }
}
