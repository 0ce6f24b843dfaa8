//! From a sender's port to the receiver's.

use ehca_qp::{Nanos, Packet, Progress, Transport};

use super::disturb::Held;
use super::{Fabric, QpId};
use crate::Traced;
use crate::capture::Capture;
use crate::hca::{Circuit, MANAGER_LID, MULTICAST_LIDS, locate};
use crate::trace::Subject;

#[derive(Default)]
pub(crate) struct Switch {
    pub(crate) capture: Option<Capture>,
    pub(super) held: Held,
    /// The bytes of the packet last encoded.
    pub(super) wire: Vec<u8>,
    /// Packets that were delivered to a QP1.
    pub(super) management_packets: u64,
    /// Packets that were received by adapters which have since left.
    pub(super) departed_packets: u64,
}

impl Switch {
    #[inline]
    pub(super) fn next_release(&self) -> Option<Nanos> {
        self.held.next_release()
    }
}

impl Fabric {
    /// The route of a queue pair's requests to another adapter, if nothing has to see them on the way.
    #[inline]
    pub(super) fn open_circuit(&self, sender: QpId) -> Option<Circuit> {
        if !self.is_undisturbed() || self.bus.tracer.is_on() {
            return None;
        }
        let near = usize::from(sender.adapter);
        let circuit = self.node(near)?.hca.circuit_from(sender.number)?;
        let far = self
            .node(circuit.adapter)
            .filter(|_| circuit.adapter != near)?;
        far.hca.ends(&circuit).then_some(circuit)
    }

    /// Sends requests until the step's work passes `limit`, and gives any other progress.
    #[inline]
    pub(super) fn send_over(
        &mut self,
        circuit: &Circuit,
        sender: QpId,
        limit: usize,
    ) -> Option<Progress> {
        let ends = [sender.adapter.into(), circuit.adapter];
        let Ok([Some(near), Some(far)]) = self.nodes.get_disjoint_mut(ends) else {
            unreachable!("an open circuit joins two adapters");
        };
        let (far, budget) = ((&mut far.hca, circuit), (&mut self.spent, limit));
        (near.hca).send_over(&mut self.bus, sender.number, far, budget)
    }

    #[inline(always)]
    fn is_undisturbed(&self) -> bool {
        self.bus.faults.is_empty() && self.switch.capture.is_none()
    }

    /// Sends a packet or burst whose payload is on the bus.
    #[inline(always)]
    pub(super) fn send(&mut self, packet: &Packet, sender: QpId, port: u8) {
        if self.bus.tracer.is_on() {
            self.trace_sending(packet, sender);
        }
        if !super::hca(&mut self.nodes, sender.adapter).is_active(port) {
            self.lose(packet, Some(sender), "the sender's port is not active");
        } else if self.is_undisturbed() {
            self.deliver(packet, Some(sender));
        } else {
            self.send_disturbed(packet, Some(sender));
        }
        self.bus.work_request = None;
    }

    #[cold]
    fn trace_sending(&mut self, packet: &Packet, sender: QpId) {
        let requester = match packet.kind.is_response() {
            true => locate(packet.dlid).map(|(adapter, _)| (adapter, packet.destination_qp)),
            false => Some((sender.adapter.into(), sender.number)),
        };
        let find = |(adapter, number)| self.node(adapter)?.hca.work_request_at(number, packet.psn);
        self.bus.work_request = requester.and_then(find);
        let subject = Subject::new(sender.number, self.bus.work_request);
        self.bus
            .trace_packets(sender.adapter.into(), subject, packet, |packet| {
                Traced::Sent { packet }
            });
    }

    /// Traces a packet that reaches no adapter.
    #[cold]
    pub(super) fn lose(&mut self, packet: &Packet, sender: Option<QpId>, reason: &'static str) {
        let subject = Subject {
            qp: sender.map(|id| id.number),
            work_request: self.bus.work_request,
        };
        let adapter = sender
            .map(|id| id.adapter.into())
            .or(locate(packet.dlid).map(|(adapter, _)| adapter));
        if let Some(adapter) = adapter {
            self.bus
                .trace_packets(adapter, subject, packet, |packet| Traced::Dropped {
                    packet,
                    reason,
                });
        }
    }

    #[inline]
    pub(super) fn deliver(&mut self, packet: &Packet, sender: Option<QpId>) {
        if packet.dlid == MANAGER_LID {
            return self.answer_as_manager(packet, sender);
        }
        if MULTICAST_LIDS.contains(&packet.dlid) {
            return self.replicate(packet, sender);
        }
        let target = locate(packet.dlid)
            .and_then(|(index, port)| Some((self.nodes.get_mut(index)?.as_mut()?, port)));
        let reason = match target {
            None => "no port has that LID",
            Some((node, port)) if !node.hca.is_active(port) => "the receiver's port is not active",
            Some((node, _)) if !node.hca.is_running() => "the receiver is paused or halted",
            Some(_) if matches!(packet.destination_qp, 2 | 3) => {
                return self.answer_as_agent(packet, sender);
            }
            Some((node, port)) => {
                if packet.destination_qp == 1 {
                    self.switch.management_packets += u64::from(packet.count());
                }
                return node.hca.receive(&mut self.bus, packet, port);
            }
        };
        self.lose(packet, sender, reason);
    }

    fn replicate(&mut self, packet: &Packet, sender: Option<QpId>) {
        let mut copies = 0;
        if packet.transport == Transport::Ud {
            for node in self
                .nodes
                .iter_mut()
                .flatten()
                .filter(|node| node.hca.is_running())
            {
                copies += node.hca.receive_multicast(&mut self.bus, packet);
            }
        }
        self.spent += copies;
        if copies == 0 {
            self.lose(packet, sender, "no queue pair is attached to that group");
        }
    }
}
