//! What an RC responder sends: read responses from the slot registers, atomic results, ACKs and NAKs.

use ehca_mmio::qpedmm::{HipzQpedmm, qpedx_hcr};
use zerocopy::big_endian::U64;

use super::Fatal;
use crate::{
    Access, Answer, Batch, Body, Burst, Denied, Discard, Host, MAX_BURST, MAX_MESSAGE, Payload,
    Psn, QueuePair, READ_SLOTS, Response, Sge, Span, Syndrome,
};

/// Entries below [`READ_SLOTS`] go with the read slots; the rest remember atomics.
const ENTRIES: usize = 2 * READ_SLOTS;

/// What the wire needs to know of an accepted read or atomic. A read's target is in its registers.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    first_psn: Psn,
    /// 0 in an entry that was never used.
    packets: u32,
    /// The next packet to send, counted from the first.
    next: u32,
    msn: u32,
    /// A read's requested length, or an atomic's original value.
    value: u64,
    /// The requests before it have had no ACK, since its first packet stands for one.
    owes_ack: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Answers {
    /// They are kept apart, since most queue pairs never look at them.
    entries: Box<[Entry; ENTRIES]>,
    /// One bit for each entry that has packets to send.
    due: u8,
    /// One bit for each entry whose next packet starts a response.
    starting: u8,
    /// One bit for each entry whose last packet has never been sent.
    unanswered: u8,
    next_read: u8,
    next_atomic: u8,
}

impl Answers {
    fn add(&mut self, index: usize, entry: Entry) {
        self.entries[index] = entry;
        self.unanswered |= 1 << index;
        self.restart(index, 0);
    }

    fn restart(&mut self, index: usize, from: u32) {
        self.entries[index].next = from;
        self.due |= 1 << index;
        self.starting |= 1 << index;
    }

    /// The due entry that is furthest behind `expected`.
    fn oldest(&self, expected: Psn) -> Option<usize> {
        let due = (0..ENTRIES).filter(|index| self.due & (1 << index) != 0);
        due.max_by_key(|&index| expected.since(self.entries[index].first_psn))
    }
}

/// The length, key and address registers of a read slot.
fn slot(r: &mut HipzQpedmm, index: usize) -> [&mut U64; 3] {
    match index {
        0 => [&mut r.qpedx_rrl0, &mut r.qpedx_rrrkey0, &mut r.qpedx_rrva0],
        1 => [&mut r.qpedx_rrl1, &mut r.qpedx_rrrkey1, &mut r.qpedx_rrva1],
        2 => [&mut r.qpedx_rrl2, &mut r.qpedx_rrrkey2, &mut r.qpedx_rrva2],
        _ => [&mut r.qpedx_rrl3, &mut r.qpedx_rrrkey3, &mut r.qpedx_rrva3],
    }
}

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
            Err(Fatal::INVALID)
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
            return Err(Fatal::INVALID);
        }
        self.allow(Access::RemoteRead)?;
        // Nothing after a bad read may be carried out. A held one can still be poked right.
        if source.length > 0 && !self.holds_reads() {
            (host.check(source, Access::RemoteRead)).map_err(Fatal::access)?;
        }
        let owes_ack = matches!(self.responder.acknowledge, Some((_, Syndrome::Ack)));
        let answers = &mut self.responder.answers;
        let index = usize::from(answers.next_read);
        answers.next_read = (answers.next_read + 1) % READ_SLOTS as u8;
        let packets = source.length.div_ceil(self.mtu).max(1);
        let value = source.length.into();
        answers.add(
            index,
            Entry {
                first_psn: psn,
                packets,
                next: 0,
                msn,
                value,
                owes_ack,
            },
        );
        let [length, key, address] = slot(&mut self.registers, index);
        length.set(value);
        key.set(source.key.into());
        address.set(source.address);
        self.show_slots();
        Ok(packets)
    }

    pub(super) fn remember_atomic(&mut self, psn: Psn, original: u64, msn: u32) {
        let answers = &mut self.responder.answers;
        let index = READ_SLOTS + usize::from(answers.next_atomic);
        answers.next_atomic = (answers.next_atomic + 1) % READ_SLOTS as u8;
        answers.add(
            index,
            Entry {
                first_psn: psn,
                packets: 1,
                next: 0,
                msn,
                value: original,
                owes_ack: false,
            },
        );
    }

    pub(super) fn read_again(&mut self, psn: Psn) -> Result<(), Discard> {
        self.answer_again(psn, 0, self.responder.answers.next_read)
    }

    pub(super) fn answer_atomic_again(&mut self, psn: Psn) -> Result<(), Discard> {
        self.answer_again(psn, READ_SLOTS, self.responder.answers.next_atomic)
    }

    /// Schedules an answer from a duplicate's PSN on. It is among the entries from `base`.
    fn answer_again(&mut self, psn: Psn, base: usize, oldest: u8) -> Result<(), Discard> {
        let answers = &mut self.responder.answers;
        // Newest first, since an old entry may cover the same numbers from before a wrap.
        let (index, from) = (0..READ_SLOTS)
            .rev()
            .map(|age| base + (usize::from(oldest) + age) % READ_SLOTS)
            .map(|index| (index, psn.since(answers.entries[index].first_psn)))
            .find(|&(index, from)| from < answers.entries[index].packets)
            .ok_or(Discard::Other(
                "it repeats a request that no slot remembers",
            ))?;
        answers.restart(index, from);
        self.show_slots();
        Ok(())
    }

    /// Updates the slot bits of `qpedx_hcr`, where slot 0 is the most significant.
    fn show_slots(&mut self) {
        let answers = &self.responder.answers;
        let bits = |is_set: &dyn Fn(usize) -> bool| {
            (0..READ_SLOTS).fold(0, |bits, index| bits << 1 | u64::from(is_set(index)))
        };
        let valid = bits(&|index| answers.entries[index].packets > 0);
        let waiting = bits(&|index| answers.due & (1 << index) != 0);
        self.set_control(qpedx_hcr::SLOTS_VALID, valid);
        self.set_control(qpedx_hcr::SLOTS_WAITING, waiting);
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

    /// The slot that is next to be answered, if `hold_reads` keeps it waiting.
    #[inline(never)]
    pub(crate) fn held_read(&self) -> Option<usize> {
        let responder = &self.responder;
        (self.holds_reads())
            .then(|| responder.answers.oldest(responder.expected))?
            .filter(|&index| index < READ_SLOTS)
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
        let index = answers.oldest(self.responder.expected)?;
        answers.entries[index].owes_ack = false;
        let (entry, is_starting) = (answers.entries[index], answers.starting & 1 << index != 0);
        if self.held_read().is_some() {
            // Only what follows a held read waits for it.
            let (psn, msn) = (
                entry.first_psn.previous(),
                entry.msn.wrapping_sub(1) & 0xff_ffff,
            );
            return Some(response(psn, Answer::Acknowledge, Syndrome::Ack, msn));
        }
        let count = (entry.packets - entry.next).min(MAX_BURST);
        let whole = |answer| response(entry.first_psn, answer, Syndrome::Ack, entry.msn);
        let mut burst = if index >= READ_SLOTS {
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
                    self.abandon_answers(burst.psn, fatal);
                    return None;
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

    /// Finds part of what a slot's registers point to now. They may have been poked, so all is checked.
    fn gather_slot(
        &mut self,
        index: usize,
        part: Payload,
        spans: &mut Vec<Span>,
        host: &mut impl Host,
    ) -> Result<Payload, Fatal> {
        let [slot_length, key, address] =
            slot(&mut self.registers, index).map(|register| register.get());
        let range = Sge {
            address,
            key: key as u32,
            length: slot_length as u32,
        };
        if range.length > 0 {
            (host.check(range, Access::RemoteRead)).map_err(Fatal::access)?;
        }
        if slot_length != self.responder.answers.entries[index].value {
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

    pub(crate) fn response_unreadable(&mut self, psn: Psn) {
        self.abandon_answers(psn, Fatal::access(Denied("its memory is out of reach")));
    }

    /// Sends a NAK for `psn` in place of everything that is due.
    fn abandon_answers(&mut self, psn: Psn, fatal: Fatal) {
        self.stop_responding();
        (self.responder.acknowledge, self.responder.failing) =
            (Some((psn, fatal.syndrome)), Some(fatal));
    }
}
