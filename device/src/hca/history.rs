//! What an adapter remembers of its queue pairs only to explain them. No guest can see any of it.

use std::collections::{BTreeMap, VecDeque};

use ehca_mmio::work::{Header, UD_SGE_OFFSET, WorkFlags};
use ehca_qp::{ENTRY_PIECE, FailedRequest};
use zerocopy::FromBytes;

use super::ring::Ring;
use crate::dump::RingKind;
use crate::memory::{Memory, Unreachable};

pub(super) const WRITE_FIRST: &str = "write the whole entry, make a write barrier, ring, and leave the entry alone until it completes";

const PAST_FAILURES: usize = 16;
/// The most slots of all work queues whose contents are remembered.
const MAX_ANNOUNCED: usize = 1 << 18;

/// What has gone wrong with a queue pair since RESET. A sound one has none.
#[derive(Clone, Default)]
pub(super) struct History {
    /// The rule by which a peer's key last gave no access, and the same with the details.
    pub(super) denial: Option<(&'static str, String)>,
    pub(super) request: Option<FailedRequest>,
    /// What the peer had to do with that request's failure, as things stood then.
    pub(super) obstacle: Option<String>,
    /// The whole failure in one line, which outlives the queue pair.
    pub(super) summary: Option<String>,
}

/// A question about a queue pair that needs a look at its peer.
#[derive(Clone, Copy)]
pub(crate) enum PeerQuestion {
    /// Why has it failed?
    Failure,
    /// Do its settings agree with the peer's?
    Settings,
}

/// What a work queue entry held at its doorbell.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Digest {
    checksum: u32,
    pub(super) is_blank: bool,
}

impl Digest {
    pub(super) fn of(entry: &[u8]) -> Self {
        Self {
            checksum: crc32fast::hash(entry),
            is_blank: is_blank(entry),
        }
    }

    /// The rule that is broken if the entry holds anything else later.
    pub(super) fn describe_change(self, ring: &str, slot: u64) -> String {
        match self.is_blank {
            true => format!("the doorbell was rung before slot {slot} of {ring} was written"),
            false => format!("slot {slot} of {ring} has changed after its doorbell"),
        }
    }
}

/// A replay learns what an entry holds only when the adapter reads it, so it cannot tell when that changed.
pub(super) fn shows_changes(memory: &Memory) -> bool {
    memory.tap().is_none_or(|tap| !tap.borrow().is_replaying())
}

pub(super) fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

pub(super) fn header_of(entry: &[u8]) -> Header {
    Header::read_from_prefix(entry).map_or_else(|_| Header::default(), |(header, _)| header)
}

/// Copies a work queue entry, as far as it is in use. The read is not recorded.
pub(super) fn copy_entry(ring: &Ring, entry: u64, memory: &Memory) -> Result<Vec<u8>, Unreachable> {
    let (address, mut bytes) = (ring.address(entry), vec![0; ENTRY_PIECE]);
    memory.peek(address, &mut bytes)?;
    let header = header_of(&bytes);
    let data = match header.wr_flag & WorkFlags::INLINE.bits() {
        0 => usize::from(header.nr_of_data_seg) * size_of::<ehca_mmio::work::Sge>(),
        _ => header.resync_psn_sqp.get() as usize,
    };
    let length = (UD_SGE_OFFSET.saturating_add(data)).min(ring.entry_size() as usize);
    if length > ENTRY_PIECE {
        bytes.resize(length, 0);
        memory.peek(address + ENTRY_PIECE as u64, &mut bytes[ENTRY_PIECE..])?;
    }
    Ok(bytes)
}

/// A queue pair, one of its rings, and a place in that.
type Slot = (u32, RingKind, u64);

#[derive(Clone, Default)]
pub(super) struct Histories {
    by_number: BTreeMap<u32, History>,
    /// The latest entry that was announced in each slot while events were followed.
    announced: BTreeMap<Slot, (u64, Digest)>,
    /// The latest failures of queue pairs that have since been reset or freed.
    pub(super) past_failures: VecDeque<String>,
    /// What the subnet has to answer before the present call or step ends.
    pub(super) peer_questions: Vec<(u32, PeerQuestion)>,
}

impl Histories {
    pub(super) fn get(&self, number: u32) -> Option<&History> {
        self.by_number.get(&number)
    }

    /// That of a queue pair that exists.
    pub(super) fn of(&mut self, number: u32) -> &mut History {
        self.by_number.entry(number).or_default()
    }

    /// Forgets all but the failure of a queue pair that is reset or freed.
    pub(super) fn end(&mut self, number: u32) {
        if let Some(failure) = self.by_number.remove(&number).and_then(|it| it.summary) {
            if self.past_failures.len() == PAST_FAILURES {
                self.past_failures.pop_front();
            }
            (self.past_failures).push_back(failure);
        }
        self.peer_questions.retain(|&(other, _)| other != number);
        self.forget_entries(number);
    }

    pub(super) fn forget_entries(&mut self, number: u32) {
        let slots = (number, RingKind::Send, 0)..(number, RingKind::Completion, 0);
        (self.announced.extract_if(slots, |_, _| true)).for_each(drop);
    }

    pub(super) fn end_all(&mut self) {
        self.announced.clear();
        self.peer_questions.clear();
        while let Some(&number) = self.by_number.keys().next() {
            self.end(number);
        }
    }

    pub(super) fn forget_all_entries(&mut self) {
        self.announced.clear();
    }

    pub(super) fn announce(&mut self, slot: Slot, entry: u64, digest: Digest) {
        if self.announced.len() < MAX_ANNOUNCED || self.announced.contains_key(&slot) {
            self.announced.insert(slot, (entry, digest));
        }
    }

    pub(super) fn announced(&self, slot: Slot, entry: u64) -> Option<Digest> {
        (self.announced.get(&slot)).and_then(|&(own, digest)| (own == entry).then_some(digest))
    }
}
