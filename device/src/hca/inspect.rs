//! An adapter's part of the status.

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::hypercall::{QpKind, ResourceType};
use ehca_mmio::query::ErrorCause;
use ehca_qp::{QueuePair, Transport};

use super::adapter::Hca;
use super::causes::is_refused;
use super::completions::{Cq, Level};
use super::ethernet::page_of;
use super::events::Eq;
use super::keys::{Grant, Keys, RegionKind};
use super::queue_pairs::Qp;
use super::table::Handle;
use crate::network::address_of;
use crate::status::{AdapterStatus, CqStatus, EqStatus, KeyStatus, PortStatus, QpStatus};

const LISTED_KEYS: usize = 4096;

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
            cqs: (self.completions.queues.iter())
                .map(|(number, cq)| self.cq_status(number, cq))
                .collect(),
            eqs: (self.events.queues.iter())
                .map(|(number, eq)| self.eq_status(number, eq))
                .collect(),
            keys: self.key_statuses(),
            half_written: (self.unfinished_stores().iter())
                .map(|it| format!("{} of {}", it.place, it.resource))
                .collect(),
            past_failures: self.monitor.histories.past_failures.clone().into(),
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
            stall: match (
                self.stall(number, qp, obstacle),
                self.missing_doorbell(number, qp),
            ) {
                (Some(stall), Some(unannounced)) => Some(format!("{stall}; {unannounced}")),
                (stall, unannounced) => stall.or(unannounced),
            },
            last_refusal: self.refusal(number),
            pd: qp.queues.pd,
            cqs: qp.queues.cqs,
            failure: self.failure(number),
            no_completion: self.unsignalled_request(number, qp),
        }
    }

    fn cq_status(&self, number: u32, cq: &Cq) -> CqStatus {
        CqStatus {
            number,
            handle: self.completions.queues.handle(number).into(),
            page: (self.offer.cq_pages() + u64::from(number)) * PAGE_SIZE,
            eq: cq.affiliation.eq,
            slots: cq.ring.slots(),
            written: cq.produced,
            unread: cq.peek_unread(&self.memory),
            armed: cq.peek_armed(&self.memory).map(|level| match level {
                Level::Any => "any".into(),
                Level::Solicited => "solicited".into(),
            }),
            event_pending: cq.pending,
            cause: (cq.cause != ErrorCause::NONE).then(|| cq.cause.to_string()),
            no_event: self.missing_event(cq),
        }
    }

    fn eq_status(&self, number: u32, eq: &Eq) -> EqStatus {
        EqStatus {
            number,
            handle: self.events.queues.handle(number).into(),
            is_notification_queue: eq.is_notification_queue,
            vector: eq.vector,
            slots: eq.ring.slots(),
            written: eq.produced,
        }
    }

    fn key_statuses(&self) -> Vec<KeyStatus> {
        let status = |handle: Handle, grant: Grant, defect: Option<&str>| KeyStatus {
            handle: handle.into(),
            is_window: handle.kind == ResourceType::MW,
            key: grant.key,
            pd: grant.pd,
            address: grant.address,
            length: grant.length,
            rights: grant.rights.iter_names().map(|it| it.0.into()).collect(),
            defect: defect.map(Into::into),
        };
        let Keys { regions, windows } = &self.keys;
        let of_regions = regions.iter().take(LISTED_KEYS).map(|(number, region)| {
            let defect = match region.kind {
                RegionKind::Fast { is_valid: false } => Some("not valid"),
                _ => (region.missing_pages() > 0).then_some("half-registered"),
            };
            status(regions.handle(number), region.grant, defect)
        });
        let of_windows = windows.iter().take(LISTED_KEYS).map(|(number, window)| {
            let defect = window.region.is_none().then_some("not bound");
            status(windows.handle(number), window.grant, defect)
        });
        of_regions.chain(of_windows).collect()
    }

    fn failure(&self, number: u32) -> Option<String> {
        let (request, history) = (
            self.describe_failed_request(number)?,
            self.monitor.histories.get(number)?,
        );
        Some(match (&history.obstacle, history.request) {
            (Some(obstacle), Some(it)) if is_refused(it.status) => format!("{request}; {obstacle}"),
            _ => request,
        })
    }

    /// Why a queue pair's work is not moving.
    fn stall(&self, number: u32, qp: &Qp, obstacle: Obstacle) -> Option<String> {
        let (transport, own) = (&qp.transport, self.own_stall(qp));
        let obstacle = || obstacle(transport);
        // Retries run out long before a person can ask why.
        if let Some(history) = self.monitor.histories.get(number)
            && history.request.is_some_and(|it| !is_refused(it.status))
            && let Some(obstacle) = &history.obstacle
        {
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
