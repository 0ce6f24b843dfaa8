//! What an RC responder sends: read responses from the slot registers, atomic results, ACKs and NAKs.

use ehca_mmio::extension::Features;
use ehca_mmio::qpedmm::qpedx_hcr;

use super::Fatal;
use super::slots::{Entry, Fetch, load_slot};
use crate::{
    Access, Answer, Batch, Body, Burst, Denied, Discard, Host, MAX_BURST, MAX_MESSAGE, Payload,
    Psn, QueuePair, Response, Sge, Span, Syndrome,
};

#[inline]
fn response(psn: Psn, answer: Answer, syndrome: Syndrome, msn: u32) -> Burst {
    let response = Response {
        answer,
        syndrome,
        msn,
    };
    Burst::only(psn, Body::Response(response))
}

impl QueuePair {
    pub(super) fn check_depth(&self) -> Result<(), Fatal> {
        let unanswered = self.responder.answers.unanswered.count_ones();
        if unanswered < self.responder.depth.into() {
            Ok(())
        } else {
            Err(Fatal::invalid(
                "more reads and atomics are outstanding than rdma_nr_atomic_resp_res allows",
            ))
        }
    }

    /// Puts a read in the next slot, and gives the number of PSNs that it takes.
    #[inline(never)]
    pub(super) fn accept_read(
        &mut self,
        psn: Psn,
        source: Sge,
        msn: u32,
        host: &mut impl Host,
    ) -> Result<u32, Fatal> {
        self.check_depth()?;
        if source.length > MAX_MESSAGE {
            return Err(Fatal::OVERSIZED);
        }
        self.allow(Access::RemoteRead)?;
        // Check the key on arrival, since no request after a bad read may be carried out. A held read is
        // checked later, because a store to its slot can still correct it.
        if source.length > 0 && !self.holds_reads() {
            (host.check(source, Access::RemoteRead)).map_err(Fatal::access)?;
        }
        let owes_ack = matches!(self.responder.acknowledge, Some((_, Syndrome::Ack)));
        let packets = source.length.div_ceil(self.mtu).max(1);
        let entry = Entry {
            first_psn: psn,
            packets,
            next: 0,
            msn,
            value: source.length.into(),
            source,
            owes_ack,
        };
        self.remember(Fetch::Read, entry);
        self.show_slots();
        Ok(packets)
    }

    pub(super) fn remember_atomic(&mut self, psn: Psn, original: u64, msn: u32) {
        let entry = Entry {
            first_psn: psn,
            packets: 1,
            msn,
            value: original,
            ..Entry::default()
        };
        self.remember(Fetch::Atomic, entry);
    }

    fn remember(&mut self, kind: Fetch, entry: Entry) {
        (self.responder.answers).add((kind, entry), self.config.max_reads, &mut self.registers);
    }

    /// Schedules an answer from a duplicate's PSN on.
    pub(super) fn answer_again(&mut self, kind: Fetch, psn: Psn) -> Result<(), Discard> {
        let answers = &mut self.responder.answers;
        let forgotten = Discard::Other("it repeats a request that no slot remembers");
        let (index, from) = answers.find(kind, psn).ok_or(forgotten)?;
        answers.restart(index, from);
        self.show_slots();
        Ok(())
    }

    fn show_slots(&mut self) {
        (self.responder.answers).fill_slots(self.responder.expected, &mut self.registers);
    }

    pub(crate) fn stop_responding(&mut self) {
        let responder = &mut self.responder;
        (
            responder.answers.due,
            responder.acknowledge,
            responder.failing,
        ) = (0, None, None);
        self.show_slots();
    }

    /// Whether `hold_reads` is set.
    pub fn holds_reads(&self) -> bool {
        qpedx_hcr::HOLD_READS.is_set(self.registers.qpedx_hcr.get())
    }

    /// The read that is next to be answered, if `hold_reads` keeps it waiting.
    #[inline(never)]
    pub(crate) fn held_read(&self) -> Option<usize> {
        let responder = &self.responder;
        (self.holds_reads())
            .then(|| responder.answers.first_due(responder.expected))?
            .filter(|&index| responder.answers.is_read(index))
    }

    #[inline]
    pub(crate) fn has_response(&self) -> bool {
        if self.responder.answers.due == 0 {
            self.responder.acknowledge.is_some()
        } else {
            (self.held_read()).is_none_or(|index| self.responder.answers.entries[index].owes_ack)
        }
    }

    /// Puts the next response in an empty batch, when [`Self::has_response`] holds.
    #[inline]
    pub(crate) fn transmit_response(&mut self, batch: &mut Batch, host: &mut impl Host) {
        batch.header = self.header_to_peer(host);
        let burst = match self.responder.answers.due {
            0 => self.next_acknowledge(host),
            _ => self.next_answer(&mut batch.spans, host),
        };
        if let Some(burst) = burst {
            batch.push(burst);
        }
    }

    #[inline]
    fn next_acknowledge(&mut self, host: &mut impl Host) -> Option<Burst> {
        let (psn, syndrome) = self.responder.acknowledge.take()?;
        if let Some(fatal) = self.responder.failing {
            self.enter_error(fatal.cause, fatal.status, host);
        }
        Some(response(
            psn,
            Answer::Acknowledge,
            syndrome,
            self.responder.msn,
        ))
    }

    /// The next part of the oldest answer that is due.
    #[inline(never)]
    fn next_answer(&mut self, spans: &mut Vec<Span>, host: &mut impl Host) -> Option<Burst> {
        let answers = &mut self.responder.answers;
        let index = answers.first_due(self.responder.expected)?;
        answers.entries[index].owes_ack = false;
        let (entry, is_starting) = (answers.entries[index], answers.starting & 1 << index != 0);
        if self.held_read().is_some() {
            // The requests before a held read must not wait for it, so they get an ACK of their own.
            let (psn, msn) = (
                entry.first_psn.previous(),
                entry.msn.wrapping_sub(1) & 0xff_ffff,
            );
            return Some(response(psn, Answer::Acknowledge, Syndrome::Ack, msn));
        }
        let count = (entry.packets - entry.next).min(MAX_BURST);
        let whole = |answer| response(entry.first_psn, answer, Syndrome::Ack, entry.msn);
        let mut burst = if !self.responder.answers.is_read(index) {
            let original = entry.value;
            whole(Answer::Atomic { original })
        } else {
            let mut read = whole(Answer::Read);
            (read.packets, read.mtu) = (entry.packets, self.mtu);
            read.payload.length = entry.value as u32;
            let mut burst = read.part(entry.next, count);
            match self.gather_slot(index, burst.payload, spans, host) {
                Ok(payload) => burst.payload = payload,
                Err(fatal) => {
                    host.refused(fatal.reason);
                    return self.refuse_answer(index, burst.psn, fatal);
                }
            }
            burst
        };
        burst.first = is_starting;
        let answers = &mut self.responder.answers;
        answers.entries[index].next += count;
        answers.starting &= !(1 << index);
        if burst.last {
            answers.due &= !(1 << index);
            answers.unanswered &= !(1 << index);
            self.show_slots();
        }
        Some(burst)
    }

    /// Gives up a read from `psn` on, and gives the NAK for it if the connection can go on.
    ///
    /// A requester that has had the whole answer may rightly have had the key invalidated since. So a
    /// duplicate that comes too late for its key is refused alone: only a requester that waits for it fails.
    #[cold]
    fn refuse_answer(&mut self, index: usize, psn: Psn, fatal: Fatal) -> Option<Burst> {
        let may_be_stale = self.has(Features::FAST_REGISTRATION)
            && fatal.syndrome == Syndrome::AccessError
            && self.responder.answers.unanswered & 1 << index == 0;
        if !may_be_stale {
            self.abandon_answers(psn, fatal);
            return None;
        }
        self.responder.answers.due &= !(1 << index);
        self.show_slots();
        let msn = self.responder.answers.entries[index].msn;
        Some(response(psn, Answer::Acknowledge, fatal.syndrome, msn))
    }

    /// Finds part of what a slot's registers point to now. They may have been poked, so all is checked.
    fn gather_slot(
        &mut self,
        index: usize,
        part: Payload,
        spans: &mut Vec<Span>,
        host: &mut impl Host,
    ) -> Result<Payload, Fatal> {
        let range = load_slot(&mut self.registers, index);
        if range.length > 0 {
            (host.check(range, Access::RemoteRead)).map_err(Fatal::access)?;
        }
        if u64::from(range.length) != self.responder.answers.entries[index].value {
            return Err(Fatal::OPERATION);
        }
        (host.gather(
            &[range],
            Access::RemoteRead,
            part.start as u32,
            part.length,
            spans,
        ))
        .map_err(|error| Fatal::access(host.report(error)))
    }

    pub(crate) fn response_unreadable(&mut self, psn: Psn, host: &mut impl Host) {
        let fatal = Fatal::access(Denied("its memory is out of reach"));
        host.refused(fatal.reason);
        self.abandon_answers(psn, fatal);
    }

    /// Sends a NAK for `psn` in place of everything that is due.
    fn abandon_answers(&mut self, psn: Psn, fatal: Fatal) {
        self.stop_responding();
        (self.responder.acknowledge, self.responder.failing) =
            (Some((psn, fatal.syndrome)), Some(fatal));
    }
}
