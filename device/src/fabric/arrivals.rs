//! From the network's datagrams to batches. Consecutive packets of a message become one burst again.

use ehca_qp::wire::WireError;
use ehca_qp::wire::roce::Envelope;
use ehca_qp::{Body, Burst, Grh, Header, Request, Syndrome, Volume};

use super::ethernet::Ethernet;
use super::state::{Fabric, ROCE_NEEDS_MANAGER};
use super::switch::{Data, Transit};
use crate::error::{Error, require};
use crate::network::{Arrival, Network, Wire, gid_of};
use crate::offer::Offer;
use crate::trace::{Subject, Traced};

/// The most packets in a burst.
const LONGEST: u32 = 64;

/// Adds a packet to the burst before it, if it is the next of the same message. Says whether it has.
fn join(burst: &mut Burst, packet: &Burst) -> bool {
    let mtu = burst.payload.length / burst.packets;
    let follows = !burst.last
        && !burst.ack_request
        && !packet.first
        && burst.packets < LONGEST
        && packet.psn == burst.psn + burst.packets
        && (1..=mtu).contains(&packet.payload.length)
        && (packet.last || packet.payload.length == mtu);
    burst.body = match (burst.body, packet.body) {
        _ if !follows => return false,
        (Body::Request(Request::Send { .. }), Body::Request(Request::Send { .. })) => packet.body,
        (
            Body::Request(Request::Write { target, .. }),
            Body::Request(Request::Write { immediate, .. }),
        ) => Body::Request(Request::Write { target, immediate }),
        // Only a read has responses that are not a message by themselves.
        (Body::Response(earlier), Body::Response(later))
            if [earlier.syndrome, later.syndrome] == [Syndrome::Ack; 2] =>
        {
            if packet.last {
                packet.body
            } else {
                burst.body
            }
        }
        _ => return false,
    };
    (burst.packets, burst.mtu) = (burst.packets + 1, mtu);
    burst.payload.length += packet.payload.length;
    (burst.last, burst.solicited) = (packet.last, packet.solicited);
    burst.ack_request = packet.ack_request;
    true
}

impl Fabric {
    /// Gives the subnet an address. With no `wire`, what it sends there goes nowhere.
    pub(crate) fn join_network(
        &mut self,
        network: Network,
        wire: Option<Box<dyn Wire>>,
    ) -> Result<(), Error> {
        require(
            self.is_unused() && self.switch.ethernet.is_none(),
            "a subnet gets one RoCE address, before any adapter or fault",
        )?;
        require(!self.has_external_manager(), ROCE_NEEDS_MANAGER)?;
        require(
            self.offer.cq_pages() == Offer::CURRENT.cq_pages(),
            "RoCE needs the large BAR2",
        )?;
        self.switch.ethernet = Some(Box::new(Ethernet::new(network, wire)));
        self.link.faults.has_wide_numbers = true;
        Ok(())
    }

    pub(crate) fn network(&self) -> Option<&Network> {
        Some(&self.switch.ethernet.as_ref()?.network)
    }

    /// Decides whether an adapter that has no driver yet offers RoCE, on a subnet that has an address.
    pub(crate) fn offer_roce(&mut self, index: usize, is_offered: bool) {
        let ethernet = self.switch.ethernet.as_mut().filter(|_| is_offered);
        let offer = ethernet.map(|ethernet| ethernet.new_offer());
        self.switch.adapters.enter(index).offer_roce(offer);
    }

    /// Takes datagrams that lie end to end, and says how many they are.
    pub(crate) fn arrive(&mut self, arrival: &Arrival, datagrams: &[u8]) -> usize {
        let Some(ethernet) = &mut self.switch.ethernet else {
            return 0;
        };
        let grh = Grh {
            traffic_class: arrival.traffic_class,
            flow_label: 0,
            hop_limit: arrival.hop_limit,
            source_gid: gid_of(arrival.source),
            destination_gid: ethernet.gid,
        };
        let each = datagrams.chunks(arrival.size.max(1));
        let count = each.len().max(1);
        ethernet.counters.received += count as u64;
        // Our own packets never take the network, so these are from some other program of this machine.
        if grh.source_gid == ethernet.gid || datagrams.is_empty() {
            ethernet.counters.malformed += count as u64;
            return count;
        }
        let mut payloads = std::mem::take(&mut ethernet.payloads);
        let (mut header, mut bursts) = (Header::default(), std::mem::take(&mut self.batch.bursts));
        let (mut malformed, mut bad_crcs, mut filled) = (0, 0, 0);
        payloads.resize(payloads.len().max(datagrams.len()), 0);
        bursts.clear();
        for (index, datagram) in each.enumerate() {
            let envelope = Envelope {
                grh: &grh,
                source_port: arrival.port,
                identification: index as u16,
            };
            let (packet, payload) = match envelope.decode(datagram) {
                Ok(decoded) => decoded,
                Err(error) => {
                    *(if error == WireError::Crc {
                        &mut bad_crcs
                    } else {
                        &mut malformed
                    }) += 1;
                    continue;
                }
            };
            let (its_header, mut packet) = packet.parts();
            if its_header != header {
                self.carry_inwards(&header, &bursts, &payloads);
                bursts.clear();
                header = its_header;
            }
            packet.payload.start = filled as u64;
            payloads[filled..][..payload.len()].copy_from_slice(payload);
            filled += payload.len();
            if !bursts.last_mut().is_some_and(|burst| join(burst, &packet)) {
                bursts.push(packet);
            }
        }
        self.carry_inwards(&header, &bursts, &payloads);
        self.batch.bursts = bursts;
        if let Some(ethernet) = &mut self.switch.ethernet {
            ethernet.payloads = payloads;
            ethernet.counters.malformed += malformed;
            ethernet.counters.bad_crcs += bad_crcs;
        }
        count
    }

    fn carry_inwards(&mut self, header: &Header, bursts: &[Burst], payloads: &[u8]) {
        if bursts.is_empty() {
            return;
        }
        self.trace_arrival(header, bursts);
        let transit = Transit {
            header,
            bursts,
            data: Data::Bytes(payloads),
            sender: None,
            origin: None,
            volume: Volume::of(header, bursts),
            work_request: None,
        };
        // Bytes that have arrived can always be read.
        _ = self.link.carry(&mut self.switch, &transit);
    }

    /// No adapter here has traced these packets as sent, so their receiver does.
    fn trace_arrival(&mut self, header: &Header, bursts: &[Burst]) {
        let (number, adapters) = (header.destination_qp, &mut self.switch.adapters);
        let receiver = match &self.switch.ethernet {
            Some(ethernet) if number != 1 => adapters.get(ethernet.numbering.adapter(number)),
            _ => adapters.iter().find(|hca| hca.is_ethernet()),
        };
        let receiver = receiver.filter(|hca| hca.monitor.is_tracing() && hca.is_ethernet());
        if let Some(index) = receiver.map(|hca| hca.monitor.index) {
            let (monitor, subject) = (
                &mut adapters.enter(index).monitor,
                Subject::new(number, None),
            );
            monitor.trace_packets(subject, (header, bursts), |packet| Traced::Arrived {
                packet,
            });
        }
    }
}
