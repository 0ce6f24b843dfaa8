//! The subnet's status, with what only a view of all adapters can say about work that is not moving.

use ehca_mmio::control::QpState;
use ehca_mmio::qpedmm::qpedx_hcr;
use ehca_qp::{Psn, QueuePair, Transport};

use super::manager::PortId;
use super::state::Fabric;
use super::switch::Switch;
use crate::hca::Hca;
use crate::network::address_of;
use crate::status::{FaultStatus, Status};

impl Fabric {
    pub(crate) fn status(&self) -> Status {
        let adapter = |hca: &Hca| hca.status(&|qp| obstacle(&self.switch, hca.monitor.index, qp));
        let rule = |(id, fault, fired): (_, &crate::fault::Fault, _)| FaultStatus {
            id,
            fault: fault.clone(),
            fired,
        };
        Status {
            adapters: self.switch.adapters.iter().map(adapter).collect(),
            faults: self.link.faults.iter().map(rule).collect(),
            data_packets: self.switch.data_packets,
            roce: self.switch.ethernet.as_ref().map(|it| it.status()),
        }
    }
}

/// What keeps the peer of an adapter's reliable connection from answering.
fn obstacle(switch: &Switch, adapter: usize, own: &QueuePair) -> Option<String> {
    if own.config().transport != Transport::Rc {
        return None;
    }
    let ours = own.query();
    let (lid, peer_number) = (ours.dlid.get() as u16, ours.dest_qp_nr.get());
    let is_ethernet = switch.adapters.get(adapter).is_some_and(Hca::is_ethernet);
    let ethernet = (switch.ethernet.as_deref().filter(|_| is_ethernet)).zip(own.global_route());
    let name = match ethernet {
        Some((ethernet, route)) => {
            let address = address_of(route.destination_gid);
            if let Some(reason) = ethernet.obstacle(&route) {
                return Some(format!("no packet can leave, because {reason}"));
            } else if route.destination_gid != ethernet.gid {
                return Some(format!("the peer is at {address}, across the network"));
            }
            address.to_string()
        }
        None => format!("LID {lid}"),
    };
    let far_end = |qp: &QueuePair| match ethernet {
        Some((ethernet, _)) => {
            let adapter = ethernet.adapter_of(&qp.global_route()?, qp.peer().1)?;
            Some(PortId { adapter, port: 1 })
        }
        None => switch.forwarding.route(qp.peer().0),
    };
    let place = far_end(own).and_then(|to| Some((switch.adapters.get(to.adapter)?, to.port)));
    let peer = match place {
        None if is_ethernet => return Some(format!("{name} has no QP {peer_number}")),
        None => return Some(format!("no adapter has LID {lid}")),
        Some((hca, port)) if !hca.is_active(port) => {
            return Some(format!("the port with {name} is not active"));
        }
        Some((hca, _)) if !hca.is_running() => {
            return Some("the peer's adapter is paused or halted".into());
        }
        Some((hca, _)) => hca.transport(peer_number),
    };
    let Some(peer) = peer else {
        return Some(format!("{name} has no QP {peer_number}"));
    };
    let theirs = peer.query();
    let (its_lid, its_peer) = (theirs.dlid.get() as u16, theirs.dest_qp_nr.get());
    let (next, expected) = (ours.send_psn.get(), theirs.receive_psn.get());
    // The peer may have had any part of what has been started, or all of it.
    let is_in_sequence = next == expected
        || [expected, expected.wrapping_sub(1)]
            .iter()
            .any(|&psn| own.work_request_at(Psn::new(psn)).is_some());
    let own_port = PortId {
        adapter,
        port: own.port(),
    };
    let hcr = peer.load(qpedx_hcr::OFFSET, &[]);
    Some(match peer.state() {
        _ if peer.config().transport != Transport::Rc => "the peer is not RC".into(),
        state @ (QpState::RESET | QpState::INIT | QpState::ERR) => {
            format!("the peer is in {state}")
        }
        _ if (far_end(peer), its_peer) != (Some(own_port), own.config().number) => {
            match peer.global_route().filter(|_| is_ethernet) {
                Some(route) => format!(
                    "the peer answers to {} QP {its_peer}",
                    address_of(route.destination_gid)
                ),
                None => format!("the peer answers to LID {its_lid} QP {its_peer}"),
            }
        }
        _ if qpedx_hcr::HOLD_READS.get(hcr) != 0 && qpedx_hcr::SLOTS_WAITING.get(hcr) != 0 => {
            "the peer's hold_reads keeps a read waiting".into()
        }
        _ if own.state() != QpState::ERR && !is_in_sequence => {
            format!("the peer expects PSN {expected}, but ours is at {next}")
        }
        _ => return None,
    })
}
