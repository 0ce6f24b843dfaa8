//! The adapter, as one queue pair's transport sees it for the length of a batch.

use std::cell::Cell;

use ehca_mmio::completion::{CompletionFlags, Cqe, Status};
use ehca_mmio::event::EventCode;
use ehca_mmio::query::ErrorCause;
use ehca_mmio::work::{Bind, Operation};
use ehca_qp::{
    Access, Denied, ENTRY_PIECE, FailedRequest, Header, Host, KeyRequest, Nanos, Payload,
    PlaceError, Port, Service, Sge, Span, UpdateError,
};

use super::completions::{Completions, CqFailure};
use super::events::Guest;
use super::key_changes::{Breach, Owner};
use super::keys::{Denial, Keys, Needs, Run, is_remote};
use super::ports::Ports;
use super::work_queues::WorkQueues;
use crate::agent::port_info::MULTICAST_LIDS;
use crate::memory::{CopyFailure, Intent, Source, Unreachable, Why};
use crate::offer::FIRST_QP;
use crate::trace::{Subject, Traced};

/// How many bytes ahead in a work queue the cache is filled: four of the smallest entries.
const READ_AHEAD: u64 = 512;

/// What went wrong around a transport while it ran. The adapter acts on it once the call has returned.
#[derive(Clone, Copy, Default)]
pub(super) struct Failures {
    /// Why the queue pair must fail.
    pub(super) own: Option<ErrorCause>,
    /// Why its shared receive queue must.
    pub(super) srq: Option<ErrorCause>,
    /// Its completion queues, for sends and for receives, if they have just failed.
    pub(super) cqs: [Option<u32>; 2],
    /// Why the payload of an arriving packet could not be read.
    pub(super) source: Option<Unreachable>,
}

/// Why a ring or a scatter list is out of reach, or a key cannot be changed.
pub(super) enum AccessError {
    Key(Denial, Sge, Access),
    Dma(Unreachable),
    /// What the request is called, and the rule that it breaks.
    Change(&'static str, Breach),
}

pub(super) struct QpHost<'a> {
    pub(super) queues: &'a mut WorkQueues,
    /// Its shared receive queue, while that is in RTR.
    pub(super) srq: Option<&'a mut WorkQueues>,
    pub(super) completions: &'a mut Completions,
    pub(super) keys: &'a mut Keys,
    pub(super) ports: &'a Ports,
    pub(super) guest: Guest<'a>,
    /// Room for the spans of a scatter list that is being written to.
    pub(super) spans: &'a mut Vec<Span>,
    /// The region that was last found for a receive, and for the data of a send. Changing a key clears them.
    pub(super) runs: [Cell<Run>; 2],
    pub(super) failures: Option<Box<Failures>>,
}

impl QpHost<'_> {
    #[cold]
    fn failures(&mut self) -> &mut Failures {
        self.failures.get_or_insert_default()
    }

    #[inline]
    fn needs(&self, access: Access) -> Needs {
        Needs {
            qp: self.queues.number(),
            pd: match access == Access::Receive {
                true => self.queues.receive_pd,
                false => self.queues.pd,
            },
            rights: access.rights(),
        }
    }

    fn owner(&self) -> Owner {
        Owner {
            qp: self.queues.number(),
            pd: self.queues.pd,
        }
    }

    /// The DMA address of `length` bytes from `offset` of `list`, if they are one run in its first entry.
    #[inline(always)]
    fn locate(&self, list: &[Sge], access: Access, offset: u32, length: u32) -> Option<u64> {
        let sge = (list.first()).filter(|sge| length > 0 && offset + length <= sge.length)?;
        let unkept = Cell::default();
        let run = match access {
            Access::Receive => &self.runs[0],
            Access::Send => &self.runs[1],
            Access::Fetch | Access::RemoteRead | Access::RemoteWrite | Access::RemoteAtomic => {
                &unkept
            }
        };
        match run.get().locate(sge) {
            Some(address) => Some(address + u64::from(offset)),
            // A trace shows the spans that are written to.
            None if access != Access::Send
                && access != Access::RemoteRead
                && self.guest.monitor.is_tracing() =>
            {
                None
            }
            None => (self.keys).translate_run(self.needs(access), *sge, (offset, length), run),
        }
    }

    /// Puts in `self.spans` where `length` bytes from `offset` of `list` are.
    fn translate(
        &mut self,
        list: &[Sge],
        access: Access,
        offset: u32,
        length: u32,
    ) -> Result<(), Denied> {
        self.spans.clear();
        let needs = self.needs(access);
        (self.keys.translate(needs, list, offset, length, self.spans))
            .map_err(|(denial, sge)| self.report(AccessError::Key(denial, sge, access)))?;
        if self.guest.monitor.is_tracing() {
            self.trace_spans();
        }
        Ok(())
    }

    #[cold]
    fn trace_spans(&mut self) {
        let monitor = &mut *self.guest.monitor;
        let subject = Subject::new(self.queues.number(), monitor.arriving);
        for &Span { address, length } in &*self.spans {
            monitor.trace(subject, || Traced::Dma {
                is_write: true,
                address,
                length,
            });
        }
    }

    #[inline(never)]
    fn take_shared_or_scarce_receive(&mut self) -> Option<u64> {
        let is_shared = self.srq.is_some();
        let queues = self.srq.as_deref_mut().unwrap_or(self.queues);
        let read = match queues.receive.as_ref()?.has_plenty() {
            true => Ok(()),
            false => queues.read_receive_total(&mut self.guest),
        };
        let address = queues.take_receive(&mut self.guest);
        match read {
            Ok(()) => {}
            Err(cause) if is_shared => self.failures().srq = Some(cause),
            Err(cause) => self.failures().own = Some(cause),
        }
        address
    }

    #[inline(never)]
    fn place_in_spans(
        &mut self,
        (source, payload): (&Source, Payload),
        list: &[Sge],
        access: Access,
        offset: u32,
    ) -> Result<(), PlaceError> {
        (self.translate(list, access, offset, payload.length)).map_err(PlaceError::Denied)?;
        (self.guest.memory.copy_to_spans(source, payload, self.spans))
            .map_err(|failure| self.copy_failed(failure))
    }

    #[cold]
    fn copy_failed(&mut self, failure: CopyFailure) -> PlaceError {
        match failure {
            CopyFailure::Target(failure) => {
                PlaceError::Denied(self.report(AccessError::Dma(failure)))
            }
            CopyFailure::Source(failure) => {
                self.failures().source = Some(failure);
                PlaceError::Source
            }
        }
    }

    #[cold]
    fn completion_failed(&mut self, side: usize, failure: CqFailure) {
        let number = self.queues.cqs.map(|cqs| cqs[side]);
        let failures = self.failures();
        failures.own = Some(ErrorCause::CQ_OVERRUN);
        if failure == CqFailure::New {
            failures.cqs[side] = number;
        }
    }
}

impl Host for QpHost<'_> {
    type Source<'s> = &'s Source<'s>;
    type Error = AccessError;

    #[inline]
    fn now(&self) -> Nanos {
        self.guest.monitor.now
    }

    #[inline]
    fn port(&self, number: u8) -> Option<&Port> {
        self.ports.address(number)
    }

    /// A message travels alone if its delivery can change what its sender does next, or if the subnet
    /// does more than deliver it.
    #[inline]
    fn batch_limit(&self, header: &Header) -> usize {
        let is_loopback = || self.ports.is_own(header, self.guest.monitor.index);
        let is_special = header.destination_qp < FIRST_QP || MULTICAST_LIDS.contains(&header.dlid);
        match header.service {
            Service::Rc if header.destination_qp == self.queues.number() && is_loopback() => 1,
            Service::Rc => usize::MAX,
            Service::Uc | Service::Ud { .. } if is_special || is_loopback() => 1,
            // These complete as they leave, and none may leave after one that overran its queue.
            Service::Uc | Service::Ud { .. } => {
                (self.queues.cqs).map_or(1, |[cq, _]| self.completions.queues[cq].free() as usize)
            }
        }
    }

    #[inline]
    fn has_failed(&self) -> bool {
        self.failures.is_some() || self.guest.monitor.halted
    }

    #[inline]
    fn send_address(&self, entry: u64) -> u64 {
        let ring = self.queues.send.as_ref();
        ring.expect("sends are posted only to a ring")
            .address(entry)
    }

    #[inline]
    fn send_slot(&self, entry: u64) -> u16 {
        (self.queues.send.as_ref()).map_or(0, |ring| ring.slot(entry) as u16)
    }

    #[inline(always)]
    fn take_receive(&mut self) -> Option<u64> {
        match &mut self.queues.receive {
            Some(queue) if queue.has_plenty() => Some(queue.take()),
            Some(_) | None => self.take_shared_or_scarce_receive(),
        }
    }

    #[inline(always)]
    fn read_entry(&self, address: u64, into: &mut [u8; ENTRY_PIECE]) -> Result<(), AccessError> {
        let memory = self.guest.memory;
        memory.prefetch(address.wrapping_add(READ_AHEAD), 2, Intent::Read);
        memory.read_array(address, into).map_err(AccessError::Dma)
    }

    #[inline]
    fn gather(
        &self,
        list: &[Sge],
        access: Access,
        offset: u32,
        length: u32,
        spans: &mut Vec<Span>,
    ) -> Result<Payload, AccessError> {
        if let Some(address) = self.locate(list, access, offset, length) {
            return Ok(Payload::run(address, length));
        }
        let needs = self.needs(access);
        let first_span = Some(spans.len() as u32);
        (self.keys.translate(needs, list, offset, length, spans))
            .map_err(|(denial, sge)| AccessError::Key(denial, sge, access))?;
        Ok(Payload {
            first_span,
            ..Payload::run(0, length)
        })
    }

    #[cold]
    fn report(&mut self, error: AccessError) -> Denied {
        let (number, monitor) = (self.queues.number(), &mut *self.guest.monitor);
        let (denial, sge, access) = match error {
            AccessError::Key(denial, sge, access) => (denial, sge, access),
            AccessError::Dma(failure) => {
                monitor.report_dma(number, failure);
                return Denied("its memory is out of reach");
            }
            AccessError::Change(place, Breach(rule, cure)) => {
                monitor.report_on_qp(number, place, rule, cure);
                return Denied(rule);
            }
        };
        // A peer's bad key is no mistake of this driver, and must not halt its adapter.
        if is_remote(access.rights()) {
            self.queues.last_refusal = Some(denial.rule());
            let details = self.keys.describe_denial(denial, sge, access.rights());
            monitor.histories.of(number).denial = Some((denial.rule(), details));
        } else {
            let (rule, key, length, address) = (denial.rule(), sge.key, sge.length, sge.address);
            let rule = format_args!("{rule} (L_Key {key:#x}, {length} bytes at {address:#x})");
            monitor.report_on_qp(number, "scatter list", rule, denial.cure());
        }
        Denied(denial.rule())
    }

    #[inline]
    fn check(&mut self, range: Sge, access: Access) -> Result<(), Denied> {
        let checked = self.keys.authorize(self.needs(access), range);
        (checked.map(drop)).map_err(|denial| self.report(AccessError::Key(denial, range, access)))
    }

    #[inline(always)]
    fn place(
        &mut self,
        source: &Source,
        payload: &Payload,
        list: &[Sge],
        access: Access,
        offset: u32,
    ) -> Result<(), PlaceError> {
        match self.locate(list, access, offset, payload.length) {
            Some(address) => (self.guest.memory.copy_to_run(source, payload, address))
                .map_err(|failure| self.copy_failed(failure))?,
            None => self.place_in_spans((source, *payload), list, access, offset)?,
        }
        self.guest.monitor.counters.bytes_received += u64::from(payload.length);
        Ok(())
    }

    fn write(&mut self, bytes: &[u8], list: &[Sge], access: Access) -> Result<(), Denied> {
        self.translate(list, access, 0, bytes.len() as u32)?;
        (self.guest.memory.scatter(self.spans, bytes))
            .map_err(|failure| self.report(AccessError::Dma(failure)))
    }

    fn update(
        &mut self,
        target: Sge,
        update: &dyn Fn([u8; 8]) -> [u8; 8],
    ) -> Result<[u8; 8], UpdateError> {
        (self.translate(&[target], Access::RemoteAtomic, 0, 8)).map_err(UpdateError::Denied)?;
        let old = self.guest.memory.update_spans(self.spans, update);
        old.map_err(|failure| match failure.why == Why::Contended {
            true => UpdateError::Contended,
            false => UpdateError::Denied(self.report(AccessError::Dma(failure))),
        })
    }

    fn bind(&mut self, request: &Bind) -> Result<(), Denied> {
        (self.keys.bind_type_1(self.owner(), request))
            .map_err(|breach| self.report(AccessError::Change("window bind", breach)))
    }

    fn change_key(&mut self, request: KeyRequest) -> Result<(), AccessError> {
        self.runs = Default::default();
        let (owner, keys) = (self.owner(), &mut *self.keys);
        let (place, outcome) = match request {
            KeyRequest::Register(request) => (
                "fast registration",
                keys.fast_register(owner, request, self.guest.memory),
            ),
            KeyRequest::Bind(request) => ("window bind", keys.bind_type_2(owner, request)),
            KeyRequest::Invalidate(key) => ("invalidation", keys.invalidate(owner, key, false)),
        };
        outcome.map_err(|breach| AccessError::Change(place, breach))
    }

    fn invalidate_for_peer(&mut self, key: u32) -> Result<(), Denied> {
        self.runs = Default::default();
        (self.keys.invalidate(self.owner(), key, true)).map_err(|Breach(rule, _)| {
            self.queues.last_refusal = Some(rule);
            Denied(rule)
        })
    }

    #[inline]
    fn started(&mut self, id: u64, operation: Operation, length: u32) {
        if self.guest.monitor.is_tracing() {
            let subject = Subject::new(self.queues.number(), Some(id));
            (self.guest.monitor).trace(subject, || Traced::Fetched { operation, length });
        }
    }

    fn failed(&mut self, request: FailedRequest) {
        let history = self.guest.monitor.histories.of(self.queues.number());
        (history.request, history.obstacle) = (Some(request), None);
    }

    fn refused(&mut self, reason: &'static str) {
        self.queues.last_refusal = Some(reason);
    }

    fn malformed(&mut self, rule: &'static str) {
        let cure = "write the whole entry, big-endian and in the next slot, before the doorbell";
        (self.guest.monitor).report_on_qp(self.queues.number(), "work queue entry", rule, cure);
    }

    #[inline(always)]
    fn complete(&mut self, mut cqe: Cqe) {
        let queues = &mut *self.queues;
        if cqe.status != Status::SUCCESS.0 && queues.first_failure == Status::SUCCESS {
            queues.first_failure = Status(cqe.status.get());
        }
        let Some(cqs) = queues.cqs else {
            return;
        };
        let side = usize::from(cqe.w_completion_flags & CompletionFlags::RECEIVE.bits() != 0);
        cqe.local_qp_number = queues.number().into();
        cqe.qp_token = queues.affiliation.token.into();
        if let Err(failure) = self.completions.push(cqs[side], cqe, &mut self.guest) {
            self.completion_failed(side, failure);
        }
    }

    fn raise(&mut self, event: EventCode) {
        self.queues.raise(event, &mut self.guest);
    }
}
