//! Saving and restoring the responder.

use ehca_mmio::completion::Status;
use ehca_mmio::control::QpState;
use ehca_mmio::query::ErrorCause;

use super::slots::{Answers, Entry, Fetch};
use super::{Fatal, Incoming, Responder};
use crate::saved::{Inconsistency, List, check, format};
use crate::work::Receive;
use crate::{MAX_MESSAGE, Psn, QueuePair, READ_SLOTS, Syndrome, Transport};

const MSN_MASK: u32 = 0xff_ffff;

impl From<Syndrome> for format::Syndrome {
    fn from(syndrome: Syndrome) -> Self {
        match syndrome {
            Syndrome::Ack => Self::Ack,
            Syndrome::Rnr(timer) => Self::Rnr(timer),
            Syndrome::SequenceError => Self::SequenceError,
            Syndrome::InvalidRequest => Self::InvalidRequest,
            Syndrome::AccessError => Self::AccessError,
            Syndrome::OperationError => Self::OperationError,
        }
    }
}

impl From<format::Syndrome> for Syndrome {
    fn from(syndrome: format::Syndrome) -> Self {
        match syndrome {
            format::Syndrome::Ack => Self::Ack,
            format::Syndrome::Rnr(timer) => Self::Rnr(timer & 31),
            format::Syndrome::SequenceError => Self::SequenceError,
            format::Syndrome::InvalidRequest => Self::InvalidRequest,
            format::Syndrome::AccessError => Self::AccessError,
            format::Syndrome::OperationError => Self::OperationError,
        }
    }
}

impl Answers {
    /// The entries of one ring that have been used.
    fn save(&self, ring: Fetch) -> List<format::Answer, 64> {
        let Self {
            entries,
            due,
            starting,
            unanswered,
            oldest: _,
            in_slot: _,
        } = self;
        let size = entries.len() / 2;
        let save = |place: usize| {
            let index = ring as usize * size + place;
            let Entry {
                first_psn,
                packets,
                next,
                msn,
                value,
                source,
                owes_ack,
            } = entries[index];
            (packets > 0).then(|| format::Answer {
                place: place as u8,
                first_psn: first_psn.get(),
                next,
                msn,
                value,
                source: source.into(),
                owes_ack,
                due: due >> index & 1 != 0,
                starting: starting >> index & 1 != 0,
                unanswered: unanswered >> index & 1 != 0,
            })
        };
        (0..size).filter_map(save).collect()
    }

    fn restore(
        &mut self,
        ring: Fetch,
        saved: &format::Answer,
        packets: u32,
    ) -> Result<(), Inconsistency> {
        let (size, place) = (self.entries.len() / 2, usize::from(saved.place));
        let index = ring as usize * size + place;
        check(
            place < size && self.entries[index].packets == 0,
            "an answer is in a place that is taken, or that does not exist",
        )?;
        check(
            saved.next <= packets - u32::from(saved.due),
            "an answer has gone beyond its end",
        )?;
        self.entries[index] = Entry {
            first_psn: Psn::new(saved.first_psn),
            packets,
            next: saved.next,
            msn: saved.msn & MSN_MASK,
            value: saved.value,
            source: saved.source.into(),
            owes_ack: saved.owes_ack,
        };
        self.due |= u32::from(saved.due) << index;
        self.starting |= u32::from(saved.starting) << index;
        self.unanswered |= u32::from(saved.unanswered) << index;
        Ok(())
    }
}

impl Responder {
    pub(crate) fn save(&self) -> format::Responder {
        let Self {
            expected,
            msn,
            incoming,
            ref receive,
            acknowledge,
            nak_sent,
            failing,
            established,
            must_flush,
            depth,
            rnr_timer,
            access,
            ref answers,
        } = *self;
        let (receive, receive_fault) = receive.save();
        let save_failure = |fatal| {
            let Fatal {
                syndrome,
                cause,
                status,
                // It has been reported already.
                reason: _,
            } = fatal;
            format::Fatal {
                syndrome: syndrome.into(),
                cause: cause.0,
                status: status.0,
            }
        };
        format::Responder {
            expected: expected.get(),
            msn,
            incoming: match incoming {
                Incoming::Nothing => format::Incoming::Nothing,
                Incoming::Send { received } => format::Incoming::Send { received },
                Incoming::Write { target, received } => format::Incoming::Write {
                    target: target.into(),
                    received,
                },
            },
            receive,
            receive_fault,
            acknowledge: acknowledge.map(|(psn, syndrome)| (psn.get(), syndrome.into())),
            nak_sent,
            failing: failing.map(save_failure),
            established,
            must_flush,
            depth,
            rnr_timer,
            access,
            reads: answers.save(Fetch::Read),
            atomics: answers.save(Fetch::Atomic),
            oldest: answers.oldest,
            in_slot: answers.in_slot,
        }
    }
}

impl QueuePair {
    pub(crate) fn restore_responder(
        &mut self,
        saved: &format::Responder,
    ) -> Result<(), Inconsistency> {
        check(
            u32::from(saved.depth) <= self.config.max_reads && saved.rnr_timer <= 31,
            "a responder has an attribute out of range",
        )?;
        let is_connected = self.config.transport == Transport::Rc
            && self.mtu > 0
            && !matches!(self.state, QpState::RESET | QpState::INIT);
        let has_answers =
            saved.acknowledge.is_some() || !saved.reads.is_empty() || !saved.atomics.is_empty();
        check(
            is_connected || !has_answers,
            "a queue pair has answers, and no reliable connection",
        )?;
        let held = saved.receive.as_ref();
        let restore_failure = |fatal: format::Fatal| Fatal {
            syndrome: fatal.syndrome.into(),
            cause: ErrorCause(fatal.cause),
            status: Status(fatal.status),
            ..Fatal::INVALID
        };
        self.responder = Responder {
            expected: Psn::new(saved.expected),
            msn: saved.msn & MSN_MASK,
            incoming: self.restore_incoming(saved)?,
            receive: Receive::restore(self.config.receive_sges, held, saved.receive_fault)?,
            acknowledge: (saved.acknowledge).map(|(psn, it)| (Psn::new(psn), it.into())),
            nak_sent: saved.nak_sent,
            failing: saved.failing.map(restore_failure),
            established: saved.established,
            must_flush: saved.must_flush,
            depth: saved.depth,
            rnr_timer: saved.rnr_timer,
            access: saved.access,
            answers: self.restore_answers(saved)?,
        };
        Ok(())
    }

    fn restore_incoming(&self, saved: &format::Responder) -> Result<Incoming, Inconsistency> {
        let (incoming, fits) = match saved.incoming {
            format::Incoming::Nothing => return Ok(Incoming::Nothing),
            format::Incoming::Send { received } => (
                Incoming::Send { received },
                (saved.receive.as_ref()).is_some_and(|receive| received <= receive.capacity),
            ),
            format::Incoming::Write { target, received } => {
                let target = crate::Sge::from(target);
                (
                    Incoming::Write { target, received },
                    received <= target.length,
                )
            }
        };
        // The error state takes no more of the message, and may have flushed its receive.
        check(
            self.state == QpState::ERR || (self.is_live() && fits),
            "a message has arrived further than its buffer reaches",
        )?;
        Ok(incoming)
    }

    fn restore_answers(&self, saved: &format::Responder) -> Result<Answers, Inconsistency> {
        let size = (self.config.max_reads as usize).next_multiple_of(READ_SLOTS);
        let is_in_ring = |&place: &u8| usize::from(place) < size;
        let is_its_own = |(slot, &place): (usize, &u8)| usize::from(place) % READ_SLOTS == slot;
        check(
            saved.oldest.iter().chain(&saved.in_slot).all(is_in_ring)
                && saved.in_slot.iter().enumerate().all(is_its_own),
            "the answers are out of order",
        )?;
        let mut answers = Answers {
            oldest: saved.oldest,
            in_slot: saved.in_slot,
            ..Answers::default()
        };
        if !saved.reads.is_empty() || !saved.atomics.is_empty() {
            answers.entries = vec![Entry::default(); 2 * size];
        }
        for read in &*saved.reads {
            check(read.value <= MAX_MESSAGE.into(), "a read is too long")?;
            let packets = (read.value as u32).div_ceil(self.mtu).max(1);
            answers.restore(Fetch::Read, read, packets)?;
        }
        for atomic in &*saved.atomics {
            answers.restore(Fetch::Atomic, atomic, 1)?;
        }
        Ok(answers)
    }
}
