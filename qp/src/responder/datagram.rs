//! Receiving unreliable datagrams.

use ehca_mmio::extension::Features;

use super::{Arrival, Fatal, Refusal};
use crate::path::pkeys_match;
use crate::{Access, Body, Burst, Discard, Header, Host, Packet, QueuePair, Request, wire};

/// Every datagram's buffer starts with room for a GRH, whether one came or not.
const GRH_ROOM: u32 = 40;

impl QueuePair {
    /// Checks the keys of datagrams that have reached `port`, and gives the index of their P_Key.
    pub(crate) fn admit_datagrams(
        &self,
        header: &Header,
        qkey: u32,
        port: u8,
        host: &impl Host,
    ) -> Result<u16, Discard> {
        let own_port = host.port(port).filter(|_| port == self.primary.port);
        let own_port = own_port.ok_or(Discard::Other("the queue pair is on another port"))?;
        // Subnet management comes before LIDs and partitions, and has a key of its own.
        if self.is_qp0 {
            let other = Discard::Other("QP0 takes only subnet management packets");
            return header.is_subnet_management().then_some(0).ok_or(other);
        }
        if own_port.lid == 0 && header.slid != 0 {
            return Err(Discard::Other("it came from an InfiniBand port"));
        }
        // QP1 is a member of every partition of its port.
        let usable = |index: u16| self.alias_port.is_some() || index == self.primary.pkey_index;
        let (pkey_index, _) = (0..)
            .zip(own_port.pkeys)
            .find(|&(index, pkey)| usable(index) && pkeys_match(header.pkey, pkey))
            .ok_or(Discard::BadPkey)?;
        (qkey == self.qkey)
            .then_some(pkey_index)
            .ok_or(Discard::BadQkey)
    }

    pub(crate) fn receive_datagram<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        packet: &Burst,
        host: &mut H,
    ) -> Result<(), Discard> {
        (self.place_datagram(arrival, packet, host)).or_else(|refusal| self.refuse(refusal, host))
    }

    fn place_datagram<H: Host>(
        &mut self,
        arrival: &Arrival<H>,
        packet: &Burst,
        host: &mut H,
    ) -> Result<(), Refusal> {
        let Body::Request(Request::Send { extra }) = packet.body else {
            return Err(Fatal::INVALID.into());
        };
        let (receive, length) = (
            &mut self.responder.receive,
            GRH_ROOM + packet.payload.length,
        );
        receive.hold(host)?;
        if length > receive.capacity {
            return Err(Fatal::TOO_LONG.into());
        }
        let list = receive.list.as_slice();
        if let Some(grh) = &arrival.header.grh {
            let packet = Packet::new(arrival.header, packet);
            let bytes = match self.config.features.contains(Features::ROCE) {
                true => wire::roce::grh_bytes(grh, &packet),
                false => wire::grh_bytes(grh, &packet),
            };
            (host.write(&bytes, list, Access::Receive)).map_err(|_| Fatal::BAD_BUFFER)?;
        }
        (host.place(
            arrival.source,
            &packet.payload,
            list,
            Access::Receive,
            GRH_ROOM,
        ))
        .map_err(|error| Refusal::of_copy(error, |_| Fatal::BAD_BUFFER))?;
        let operation = ehca_mmio::work::Operation::RECV;
        self.complete_receive(arrival, (operation, length), extra, packet.solicited, host);
        Ok(())
    }
}
