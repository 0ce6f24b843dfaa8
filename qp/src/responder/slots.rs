//! The reads and atomics that an RC responder has accepted, and the slot registers that show the reads.
//!
//! The latest of each kind are remembered in a ring, so that a duplicate can be answered again. Read
//! number `n` uses slot `n % 4`, which holds the oldest of its reads that has packets to send.

use ehca_mmio::qpedmm::{HipzQpedmm, qpedx_hcr};
use zerocopy::big_endian::U64;

use crate::{Psn, READ_SLOTS, Sge};

/// One of the two rings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fetch {
    Read,
    Atomic,
}

/// What the wire needs to know of an accepted read or atomic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry {
    pub(crate) first_psn: Psn,
    /// 0 in an entry that was never used.
    pub(crate) packets: u32,
    /// The next packet to send, counted from the first.
    pub(crate) next: u32,
    pub(crate) msn: u32,
    /// A read's requested length, or an atomic's original value.
    pub(crate) value: u64,
    /// A read's target, while that is not in the registers.
    pub(crate) source: Sge,
    /// The requests before it have had no ACK, since its first packet stands for one.
    pub(crate) owes_ack: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Answers {
    /// The ring of reads, and then that of atomics. It is empty until the first of either.
    pub(crate) entries: Vec<Entry>,
    /// One bit for each entry that has packets to send.
    pub(crate) due: u32,
    /// One bit for each entry whose next packet starts a response.
    pub(crate) starting: u32,
    /// One bit for each entry whose last packet has never been sent.
    pub(crate) unanswered: u32,
    /// For each ring, the place of its oldest entry.
    pub(crate) oldest: [u8; 2],
    /// For each slot, the read whose target its registers hold.
    pub(crate) in_slot: [u8; READ_SLOTS],
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            due: 0,
            starting: 0,
            unanswered: 0,
            oldest: [0; 2],
            in_slot: std::array::from_fn(|slot| slot as u8),
        }
    }
}

/// The length, key and address registers of a read slot.
fn registers_of(r: &mut HipzQpedmm, slot: usize) -> [&mut U64; 3] {
    match slot {
        0 => [&mut r.qpedx_rrl0, &mut r.qpedx_rrrkey0, &mut r.qpedx_rrva0],
        1 => [&mut r.qpedx_rrl1, &mut r.qpedx_rrrkey1, &mut r.qpedx_rrva1],
        2 => [&mut r.qpedx_rrl2, &mut r.qpedx_rrrkey2, &mut r.qpedx_rrva2],
        _ => [&mut r.qpedx_rrl3, &mut r.qpedx_rrrkey3, &mut r.qpedx_rrva3],
    }
}

/// What the slot of read `index` points to now. It may have been poked.
pub(super) fn load_slot(registers: &mut HipzQpedmm, index: usize) -> Sge {
    let [length, key, address] = registers_of(registers, index % READ_SLOTS).map(|it| it.get());
    Sge {
        address,
        key: key as u32,
        length: length as u32,
    }
}

fn store_slot(registers: &mut HipzQpedmm, index: usize, source: Sge) {
    let [length, key, address] = registers_of(registers, index % READ_SLOTS);
    length.set(source.length.into());
    key.set(source.key.into());
    address.set(source.address);
}

/// The numbers of the bits that are set, from the lowest.
fn ones(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

impl Answers {
    fn ring_size(&self) -> usize {
        self.entries.len() / 2
    }

    pub(super) fn is_read(&self, index: usize) -> bool {
        index < self.ring_size()
    }

    /// Puts an entry in place of the oldest of its kind. The queue pair allows at most `max_reads`.
    pub(super) fn add(
        &mut self,
        (kind, entry): (Fetch, Entry),
        max_reads: u32,
        registers: &mut HipzQpedmm,
    ) {
        if self.entries.is_empty() {
            let ring_size = (max_reads as usize).next_multiple_of(READ_SLOTS);
            self.entries = vec![Entry::default(); 2 * ring_size];
        }
        let (size, place) = (self.ring_size(), usize::from(self.oldest[kind as usize]));
        self.oldest[kind as usize] = if place + 1 == size {
            0
        } else {
            place as u8 + 1
        };
        let index = kind as usize * size + place;
        self.entries[index] = entry;
        self.unanswered |= 1 << index;
        self.restart(index, 0);
        if usize::from(self.in_slot[index % READ_SLOTS]) == index {
            store_slot(registers, index, entry.source);
        }
    }

    pub(super) fn restart(&mut self, index: usize, from: u32) {
        self.entries[index].next = from;
        self.due |= 1 << index;
        self.starting |= 1 << index;
    }

    /// The entry of this kind that `psn` belongs to, and how many of its packets come before that.
    pub(super) fn find(&self, kind: Fetch, psn: Psn) -> Option<(usize, u32)> {
        let (size, oldest) = (self.ring_size(), usize::from(self.oldest[kind as usize]));
        // Newest first, since an old entry may cover the same numbers from before a wrap.
        (0..size)
            .rev()
            .map(|age| kind as usize * size + (oldest + age) % size)
            .map(|index| (index, psn.since(self.entries[index].first_psn)))
            .find(|&(index, from)| from < self.entries[index].packets)
    }

    /// The due entry that is furthest behind `expected`.
    pub(super) fn first_due(&self, expected: Psn) -> Option<usize> {
        self.furthest_behind(self.due, expected)
    }

    fn furthest_behind(&self, among: u32, expected: Psn) -> Option<usize> {
        ones(among).max_by_key(|&index| expected.since(self.entries[index].first_psn))
    }

    /// Gives each slot to the read that is due first there, and updates the slot bits of `qpedx_hcr`.
    /// `expected` is not before any entry.
    pub(super) fn fill_slots(&mut self, expected: Psn, registers: &mut HipzQpedmm) {
        const OF_SLOT_0: u32 = 0x1111_1111;
        let due_reads = self.due & ((1 << self.ring_size()) - 1);
        let (mut valid, mut waiting) = (0, 0);
        for slot in 0..READ_SLOTS {
            let mut held = usize::from(self.in_slot[slot]);
            let due = self.furthest_behind(due_reads & OF_SLOT_0 << slot, expected);
            if let Some(due) = due.filter(|&due| due != held) {
                self.entries[held].source = load_slot(registers, held);
                store_slot(registers, due, self.entries[due].source);
                (self.in_slot[slot], held) = (due as u8, due);
            }
            // Slot 0 is the most significant bit.
            let is_used = self.entries.get(held).is_some_and(|it| it.packets > 0);
            valid = valid << 1 | u64::from(is_used);
            waiting = waiting << 1 | u64::from(due.is_some());
        }
        let control = qpedx_hcr::SLOTS_VALID.with(registers.qpedx_hcr.get(), valid);
        (registers.qpedx_hcr).set(qpedx_hcr::SLOTS_WAITING.with(control, waiting));
    }
}
