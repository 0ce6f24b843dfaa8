//! An adapter's part of the status.

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::hypercall::QpKind;
use ehca_mmio::query::ErrorCause;
use ehca_qp::{QueuePair, Transport};

use super::adapter::Hca;
use super::ethernet::page_of;
use super::queue_pairs::Qp;
use crate::network::address_of;
use crate::status::{AdapterStatus, PortStatus, QpStatus};

/// Says what keeps the peer of a queue pair from answering.
type Obstacle<'a> = &'a dyn Fn(&QueuePair) -> Option<String>;

impl Hca {
    #[inline]
    pub(crate) fn transport(&self, number: u32) -> Option<&QueuePair> {
        Some(&self.qps.get(number)?.transport)
    }

    pub(crate) fn status(&self, obstacle: Obstacle) -> AdapterStatus {
        let port = |index: usize| {
            let (address, link) = (&self.ports.addresses[index], &self.ports.links[index]);
            PortStatus {
                number: index as u8 + 1,
                lid: address.lid,
                gid: address.gid.into(),
                state: link.state().to_string(),
                pkey_violations: link.pkey_violations,
                qkey_violations: link.qkey_violations,
            }
        };
        AdapterStatus {
            index: self.monitor.index,
            paused: self.paused,
            halted: self.monitor.halted,
            features: (self.setup.features.iter_names())
                .map(|(name, _)| name.into())
                .collect(),
            ports: (0..self.port_count()).map(port).collect(),
            event_queues: self.events.queues.len(),
            completion_queues: self.completions.queues.len(),
            regions: self.keys.regions.len(),
            windows: self.keys.windows.len(),
            queue_pairs: (self.qps.iter())
                .map(|(number, qp)| self.qp_status(number, qp, obstacle))
                .collect(),
            counters: self.monitor.counters,
            mistakes: self.monitor.mistakes.to_vec(),
        }
    }

    fn qp_status(&self, number: u32, qp: &Qp, obstacle: Obstacle) -> QpStatus {
        let transport = &qp.transport;
        let (config, block) = (transport.config(), transport.query());
        let service = match config.transport {
            _ if config.kind == QpKind::SRQ => "SRQ",
            Transport::Rc => "RC",
            Transport::Uc => "UC",
            Transport::Ud => "UD",
        };
        let peer = (block.dlid.get() as u16, block.dest_qp_nr.get());
        QpStatus {
            number,
            handle: self.qps.handle(number).into(),
            page: page_of(number) * PAGE_SIZE,
            transport: service.into(),
            state: qp.state().to_string(),
            cause: (transport.cause() != ErrorCause::NONE).then(|| transport.cause().to_string()),
            first_failure: (qp.queues.first_failure != Status::SUCCESS)
                .then(|| qp.queues.first_failure.to_string()),
            port: transport.port(),
            peer: (peer != (0, 0)).then_some(peer),
            peer_address: (transport.global_route().filter(|_| self.is_ethernet()))
                .map(|route| address_of(route.destination_gid)),
            sends: transport.outstanding_sends(),
            receives: qp.queues.waiting_receives(),
            retries: transport.retries(),
            stall: self.stall(qp, obstacle),
            last_refusal: qp.queues.last_refusal.map(Into::into),
        }
    }

    /// Why a queue pair's work is not moving.
    fn stall(&self, qp: &Qp, obstacle: Obstacle) -> Option<String> {
        let (transport, own) = (&qp.transport, self.own_stall(qp));
        let obstacle = || obstacle(transport);
        // Retries run out long before a person can ask why.
        let gave_up = transport.cause() == ErrorCause::WORK_REQUEST && transport.retries() > 0;
        if gave_up && let Some(obstacle) = obstacle() {
            return Some(format!("it failed after retries; {obstacle}"));
        }
        let is_sending =
            transport.outstanding_sends() > 0 && matches!(qp.state(), QpState::RTS | QpState::SQD);
        match (own?, is_sending.then(obstacle).flatten()) {
            (own, Some(obstacle)) => Some(format!("{own}; {obstacle}")),
            (own, None) => Some(own.into()),
        }
    }

    fn own_stall(&self, qp: &Qp) -> Option<&'static str> {
        let transport = &qp.transport;
        match transport.stall() {
            _ if qp.queues.missing_pages() > 0 => Some("its rings are half-registered"),
            stall if transport.outstanding_sends() == 0 => stall,
            _ if self.monitor.halted => Some("a mistake in strict mode has halted the adapter"),
            _ if self.paused => Some("the adapter is paused"),
            _ if qp.state() == QpState::RTS && !self.is_active(transport.port()) => {
                Some("its port is not active")
            }
            stall => stall,
        }
    }
}
