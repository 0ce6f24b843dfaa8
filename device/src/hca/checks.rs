//! Conformance mode: what hardware would tolerate, or would punish only sometimes.
//!
//! Its findings halt nothing and its reads are not recorded, so neither a guest nor a replay can tell it
//! from strict mode.

use std::ops::Range;

use ehca_mmio::control::QpState;
use ehca_mmio::extension::{CqShadow, QpShadow};
use ehca_mmio::hypercall::{Opcode, QueueType, ResourceType, rpages_controls};
use ehca_qp::{Body, Burst, Transport};

use super::adapter::Hca;
use super::audit::{Audit, Claim};
use super::causes::is_refused;
use super::history::{Digest, WRITE_FIRST, copy_entry, is_blank};
use super::ring::Ring;
use super::table::Handle;
use crate::conformance::Conformance;
use crate::dump::RingKind;
use crate::mistake::Mistake;
use crate::trace::Subject;

const AGREE: &str = "agree with the peer on keys, rights, lengths and path settings";
/// How many of the resources that are left a finding names.
const NAMED: usize = 8;

fn describe(claim: Claim) -> String {
    let handle = Handle::from(claim.handle);
    match (handle.kind, QueueType(claim.queue_type)) {
        (_, QueueType::SHADOW) => format!("the shadow of {handle}"),
        (ResourceType::QP, QueueType::RECEIVE) => RingKind::Receive.name(handle.number),
        (ResourceType::QP, _) => RingKind::Send.name(handle.number),
        _ => format!("the ring of {handle}"),
    }
}

impl Hca {
    pub(crate) fn set_conformance(&mut self, is_on: bool) {
        if is_on != self.monitor.audit.is_some() {
            self.monitor.audit = is_on.then(Box::default);
            self.monitor.update_is_followed();
            self.claim_all();
        }
    }

    /// Adds what it has found and counted to `report`.
    pub(crate) fn add_conformance(&self, report: &mut Conformance) {
        if let Some(audit) = &self.monitor.audit {
            report.merge(&audit.report);
            (self.unfinished_stores().iter())
                .for_each(|it| report.add_finding(self.monitor.index, it));
        }
    }

    fn audit(&mut self) -> Option<&mut Audit> {
        self.monitor.audit.as_deref_mut()
    }

    /// The memory that a resource has of one queue type: the size of each piece, and their addresses.
    fn pieces(&self, handle: Handle, queue: QueueType) -> Option<(u64, &[u64])> {
        let (number, size) = (handle.number, |size: usize| size as u64);
        let ring: &Ring = match (handle.kind, queue) {
            (ResourceType::QP, QueueType::SHADOW) => {
                let shadow = self.qps[number].queues.shadow.as_slice();
                return Some((size(size_of::<QpShadow>()), shadow));
            }
            (ResourceType::CQ, QueueType::SHADOW) => {
                let shadow = self.completions.queues[number].shadow.as_slice();
                return Some((size(size_of::<CqShadow>()), shadow));
            }
            (ResourceType::QP, QueueType::PRIMARY) => self.qps[number].queues.send.as_ref()?,
            (ResourceType::QP, QueueType::RECEIVE) => {
                &self.qps[number].queues.receive.as_ref()?.ring
            }
            (ResourceType::CQ, QueueType::PRIMARY) => &self.completions.queues[number].ring,
            (ResourceType::EQ, QueueType::PRIMARY) => &self.events.queues[number].ring,
            _ => return None,
        };
        Some((ring.piece_size(), &ring.pages))
    }

    fn all_queues(&self) -> impl Iterator<Item = Handle> {
        let (cqs, eqs) = (&self.completions.queues, &self.events.queues);
        (self.qps.iter().map(|(number, _)| self.qps.handle(number)))
            .chain(cqs.iter().map(|(number, _)| cqs.handle(number)))
            .chain(eqs.iter().map(|(number, _)| eqs.handle(number)))
    }

    /// Notes the memory of a queue that was registered earlier, and reports no overlap or dirt.
    fn claim_quietly(&mut self, handle: Handle) {
        for queue in [QueueType::PRIMARY, QueueType::RECEIVE, QueueType::SHADOW] {
            let pieces = self.pieces(handle, queue);
            let (size, addresses) = pieces.map_or((0, Vec::new()), |it| (it.0, it.1.to_vec()));
            let (handle, queue_type) = (handle.into(), queue.0);
            for address in addresses {
                _ = (self.audit())
                    .map(|it| it.claims.add(address, size, Claim { handle, queue_type }));
            }
        }
    }

    /// Drops what is remembered of earlier resources, after a reset or a restore.
    pub(super) fn forget_resources(&mut self) {
        self.monitor.histories.end_all();
        self.claim_all();
    }

    fn claim_all(&mut self) {
        if let Some(audit) = self.audit() {
            (audit.claims, audit.started, audit.is_unloading) = Default::default();
            let queues: Vec<_> = self.all_queues().collect();
            (queues.into_iter()).for_each(|handle| self.claim_quietly(handle));
        }
    }

    /// Checks the `count` pieces that H_REGISTER_RPAGES has just added.
    fn check_new_pieces(&mut self, handle: Handle, queue: QueueType, count: usize) -> Option<()> {
        let (size, all) = self.pieces(handle, queue)?;
        let claim = Claim {
            handle: handle.into(),
            queue_type: queue.0,
        };
        let mut contents = vec![0; size as usize];
        let added = all[all.len().saturating_sub(count)..].to_vec();
        for address in added {
            let name = describe(claim);
            // The adapter writes a shadow's kick flags.
            let contents = match (handle.kind, queue) {
                (ResourceType::QP, QueueType::SHADOW) => {
                    &mut contents[..std::mem::offset_of!(QpShadow, sq_kick)]
                }
                _ => &mut contents[..],
            };
            let (rule, cure) = if let Err(other) = self.audit()?.claims.add(address, size, claim) {
                let rule = format!("{name} overlaps {} at {address:#x}", describe(other));
                (rule, "give each ring and each shadow memory of its own")
            } else if self.memory.peek(address, contents).is_ok() && !is_blank(contents) {
                let rule = format!("{name} starts dirty: it is not all zeros at {address:#x}");
                (
                    rule,
                    "zero it first, or old bytes pass for new entries and totals",
                )
            } else {
                continue;
            };
            let mistake = Mistake::new("H_REGISTER_RPAGES", handle, rule, cure);
            self.monitor.remark(Subject::default(), mistake);
            return None;
        }
        Some(())
    }

    /// Checks a hypercall that has succeeded. `args` start at r4.
    #[cold]
    pub(super) fn check_hypercall(&mut self, opcode: Opcode, args: &[u64; 9]) -> Option<()> {
        let [_, r5, r6, _, r8, ..] = *args;
        let mut needs_dma = false;
        match opcode {
            Opcode::H_ALLOC_RESOURCE => self.audit()?.is_unloading = false,
            Opcode::H_FREE_RESOURCE => {
                let was_last_eq =
                    Handle::from(r5).kind == ResourceType::EQ && self.events.queues.len() == 0;
                self.audit()?.is_unloading |= was_last_eq;
                self.audit()?.claims.release(r5);
            }
            Opcode::H_REGISTER_RPAGES => {
                let queue = QueueType(rpages_controls::QUEUE_TYPE.get(r5) as u8);
                self.check_new_pieces(r6.into(), queue, r8.max(1) as usize);
                needs_dma = r8 > 1 || queue == QueueType::SHADOW;
            }
            Opcode::H_RESIZE_CQ => {
                self.audit()?.claims.release(r5);
                self.audit()?.claims.release(r6);
                self.claim_quietly(r5.into());
                self.claim_quietly(r6.into());
            }
            // All other DMA needs one of these first.
            Opcode::H_QUERY_HCA
            | Opcode::H_QUERY_PORT
            | Opcode::H_QUERY_QP
            | Opcode::H_MODIFY_QP
            | Opcode::H_ERROR_DATA
            | Opcode::H_REREGISTER_PMR
            | Opcode::H_DEFINE_AQP1 => needs_dma = true,
            _ => {}
        }
        if needs_dma && self.monitor.lacks_mastering {
            let rule = "it needs DMA, and Bus Master Enable is not set";
            let cure = "turn bus mastering on before the first hypercall, as pci_set_master() does";
            let mistake = Mistake::new(opcode, "the adapter", rule, cure);
            self.monitor.remark(Subject::default(), mistake);
        }
        Some(())
    }

    /// Checks that entries, which cannot have completed, still hold what they did at their doorbell.
    fn check_entries(&mut self, number: u32, kind: RingKind, entries: Range<u64>) -> Option<()> {
        let (ring, live) = self.ring(kind, number)?;
        let (entry, old, new) = (entries.start..entries.end.min(live.end)).find_map(|entry| {
            let old =
                (self.monitor.histories).announced((number, kind, ring.slot(entry)), entry)?;
            let new = Digest::of(&copy_entry(ring, entry, &self.memory).ok()?);
            (new != old).then_some((entry, old, new))
        })?;
        let rule = old.describe_change(&kind.name(number), ring.slot(entry));
        (self.monitor.histories).announce((number, kind, ring.slot(entry)), entry, new);
        (self.monitor).remark_on_qp(number, "work queue entry", rule, WRITE_FIRST);
        Some(())
    }

    /// Checks the send that is about to start.
    #[cold]
    pub(super) fn check_next_send(&mut self, number: u32) {
        let transport = &self.qps[number].transport;
        if self.monitor.audit.is_some() && transport.state() == QpState::RTS {
            let next = transport.started_sends().end;
            self.check_entries(number, RingKind::Send, next..next + 1);
        }
    }

    /// Checks the entries that an arriving burst may complete.
    #[cold]
    pub(super) fn check_awaiting(&mut self, number: u32, burst: &Burst) {
        let qp = &self.qps[number];
        if self.monitor.audit.is_none() || qp.state() == QpState::ERR {
            return;
        }
        let owner = qp.srq.unwrap_or(number);
        match (burst.body, &self.qps[owner].queues.receive) {
            (Body::Response(_), _) => {
                self.check_entries(number, RingKind::Send, qp.transport.started_sends())
            }
            (Body::Request(_), Some(queue)) => {
                self.check_entries(owner, RingKind::Receive, queue.taken..queue.taken + 1)
            }
            (Body::Request(_), None) => None,
        };
    }

    /// Checks a queue pair whose failure has just been explained.
    pub(super) fn check_failure(&mut self, number: u32) -> Option<()> {
        let (_, history) = (
            self.monitor.audit.as_ref()?,
            self.monitor.histories.get(number)?,
        );
        let (place, rule) = match (history.request, history.obstacle.as_deref()) {
            (Some(request), why) if is_refused(request.status) => {
                let (why, status) = (why.unwrap_or("the peer refused it"), request.status);
                (
                    request.operation.to_string(),
                    format!("{why}, so it failed with {status}"),
                )
            }
            (None, Some(why)) => ("work queue entry".into(), why.into()),
            _ => return None,
        };
        self.monitor.remark_on_qp(number, place, rule, AGREE);
        Some(())
    }

    /// Checks a packet that a queue pair has refused. On UC its sender is never told of a bad key.
    pub(super) fn check_refusal(&mut self, number: u32, reason: &str) -> Option<()> {
        let (_, history) = (
            self.monitor.audit.as_ref()?,
            self.monitor.histories.get(number)?,
        );
        let is_uc = self.qps[number].transport.config().transport == Transport::Uc;
        let (_, details) = history
            .denial
            .as_ref()
            .filter(|it| is_uc && it.0 == reason)?;
        let rule = format!("a peer's write was dropped because {details}");
        (self.monitor).remark_on_qp(number, "R_Key", rule, AGREE);
        Some(())
    }

    /// Reports settings that differ from the peer's. Short messages pass even so.
    pub(crate) fn report_disagreement(&mut self, number: u32, rule: &str) {
        (self.monitor).remark_on_qp(
            number,
            "H_MODIFY_QP",
            rule,
            "give both ends the same path_mtu",
        );
    }

    /// Checks that a driver which has gone has freed everything. One that was halted could not.
    pub(crate) fn check_unloaded(&mut self) {
        let is_halted = self.monitor.halted;
        let Some(audit) = self.audit().filter(|_| !is_halted) else {
            return;
        };
        audit.is_unloading = false;
        let (regions, windows) = (&self.keys.regions, &self.keys.windows);
        let mut left = (self.all_queues())
            .chain(regions.iter().map(|(number, _)| regions.handle(number)))
            .chain(windows.iter().map(|(number, _)| windows.handle(number)));
        let mut names: Vec<_> = (left.by_ref().take(NAMED).map(|it| it.to_string())).collect();
        names.extend(
            Some(left.count())
                .filter(|&it| it > 0)
                .map(|it| format!("{it} more")),
        );
        if !names.is_empty() {
            let rule = format!("resources are left: {}", names.join(", "));
            let cure =
                "free each with H_FREE_RESOURCE, before its memory is used for anything else";
            let mistake = Mistake::new("unload", "the adapter", rule, cure);
            self.monitor.remark(Subject::default(), mistake);
        }
    }

    /// Checks what a reset is about to wipe out.
    pub(super) fn check_before_reset(&mut self) {
        if self.audit().is_some_and(|audit| audit.is_unloading) {
            self.check_unloaded();
        }
        if self.monitor.audit.is_some() {
            (self.unfinished_stores().into_iter())
                .for_each(|it| self.monitor.remark(Subject::default(), it));
        }
    }
}
