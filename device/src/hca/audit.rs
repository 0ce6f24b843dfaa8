//! What an adapter keeps in conformance mode.

use std::collections::{BTreeMap, BTreeSet};

use crate::conformance::Conformance;

#[derive(Clone, Default)]
pub(super) struct Audit {
    pub(super) report: Conformance,
    pub(super) claims: Claims,
    /// The queue pairs that have started a request since RESET.
    pub(super) started: BTreeSet<u32>,
    /// The driver has freed its last event queue, and has allocated nothing since.
    pub(super) is_unloading: bool,
}

/// What a piece of memory has been registered as.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) handle: u64,
    /// The queue type of H_REGISTER_RPAGES.
    pub(super) queue_type: u8,
}

/// The memory of all rings and shadows. No two pieces overlap.
#[derive(Clone, Default)]
pub(super) struct Claims {
    /// By first address, with the last.
    pieces: BTreeMap<u64, (u64, Claim)>,
    /// The first addresses of each resource.
    by_handle: BTreeMap<u64, Vec<u64>>,
}

impl Claims {
    /// Adds a piece, or gives the claim that it overlaps.
    pub(super) fn add(&mut self, first: u64, length: u64, claim: Claim) -> Result<(), Claim> {
        let last = first.saturating_add(length - 1);
        if let Some((_, &(end, other))) = self.pieces.range(..=last).next_back()
            && end >= first
        {
            return Err(other);
        }
        self.pieces.insert(first, (last, claim));
        self.by_handle.entry(claim.handle).or_default().push(first);
        Ok(())
    }

    pub(super) fn release(&mut self, handle: u64) {
        for first in self.by_handle.remove(&handle).unwrap_or_default() {
            self.pieces.remove(&first);
        }
    }
}
