//! Receiving unreliable datagrams.

use ehca_mmio::hypercall::Rights;

use super::execute::refusal;
use super::{Fatal, Refusal};
use crate::path::pkeys_match;
use crate::{Denied, Discard, Host, Packet, QueuePair, wire};

/// Every datagram's buffer starts with room for a GRH, whether one came or not.
const GRH_ROOM: u32 = 40;

impl QueuePair {
    pub(crate) fn receive_datagram(
        &mut self,
        packet: &Packet,
        port: u8,
        host: &mut impl Host,
    ) -> Result<(), Discard> {
        let pkeys = host
            .port(port)
            .filter(|_| port == self.primary.port)
            .map(|port| &port.pkeys);
        let pkeys = pkeys.ok_or(Discard::Other("the queue pair is on another port"))?;
        // QP1 is a member of every partition of its port.
        let usable = |index: u16| self.alias_port.is_some() || index == self.primary.pkey_index;
        let matching = (0..)
            .zip(pkeys)
            .find(|&(index, &pkey)| usable(index) && pkeys_match(packet.pkey, pkey));
        let (pkey_index, _) = matching.ok_or(Discard::BadPkey)?;
        if packet.qkey != self.qkey {
            return Err(Discard::BadQkey);
        }
        let reason = match self.place_datagram(packet, host) {
            Ok(()) => {
                self.complete_receive(packet, GRH_ROOM + packet.length, pkey_index, host);
                return Ok(());
            }
            Err(Refusal::NoReceive) => "no receive is posted",
            Err(Refusal::Unreadable) => "the sender's memory could not be read",
            Err(Refusal::Fatal(fatal)) => {
                // Anybody can send a datagram, so an oversized one must not end the queue pair.
                if !fatal.blames_peer() {
                    self.enter_error(fatal.cause, fatal.status, host);
                }
                "the receive cannot take it"
            }
        };
        Err(Discard::Other(reason))
    }

    fn place_datagram(&mut self, packet: &Packet, host: &mut impl Host) -> Result<(), Refusal> {
        let receive = &mut self.responder.receive;
        receive.hold(host)?;
        if GRH_ROOM + packet.length > receive.capacity {
            return Err(Fatal::TOO_LONG.into());
        }
        if let Some(grh) = wire::grh_bytes(packet) {
            host.write(&grh, &receive.list)
                .map_err(|Denied| Fatal::BAD_BUFFER)?;
        }
        let placed = host.place(
            0..packet.length,
            &receive.list,
            GRH_ROOM,
            Rights::LOCAL_WRITE,
        );
        placed.map_err(|error| refusal(error, Fatal::BAD_BUFFER))
    }
}
