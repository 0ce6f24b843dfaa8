//! What send and receive entries have in common: their first bytes, and a scatter list.

use ehca_mmio::work;
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::{ENTRY_PIECE, Host, Sge};

pub(super) const SGE_SIZE: usize = size_of::<work::Sge>();

/// A copy of the start of an entry: as much as the smallest entry has.
#[derive(Clone, Debug)]
pub(super) struct Head([u8; ENTRY_PIECE]);

impl Head {
    #[inline]
    pub(super) fn new() -> Self {
        Self([0; ENTRY_PIECE])
    }

    #[inline(always)]
    pub(super) fn read<H: Host>(&mut self, address: u64, host: &H) -> Result<(), H::Error> {
        host.read_entry(address, &mut self.0)
    }

    /// The structure at an offset.
    #[inline]
    pub(super) fn at<T: FromBytes + KnownLayout + Immutable + Unaligned>(&self, at: usize) -> &T {
        let (part, _) = T::ref_from_prefix(&self.0[at..]).expect("every part fits in the head");
        part
    }

    #[inline]
    pub(super) fn sge(&self, at: usize) -> Sge {
        let sge: &work::Sge = self.at(at);
        Sge {
            address: sge.vaddr.get(),
            key: sge.lkey.get(),
            length: sge.length.get(),
        }
    }
}

/// A copy of a scatter list. Most have one entry, which is kept apart to save a cache miss.
#[derive(Clone, Debug)]
pub(crate) struct ScatterList {
    pub(super) only: Option<Sge>,
    pub(super) several: Vec<Sge>,
}

impl ScatterList {
    pub(crate) fn with_capacity(sges: usize) -> Self {
        Self {
            only: None,
            several: Vec::with_capacity(sges),
        }
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[Sge] {
        (self.only.as_ref()).map_or(&self.several, std::slice::from_ref)
    }

    pub(super) fn total(&self) -> u64 {
        self.as_slice()
            .iter()
            .map(|sge| u64::from(sge.length))
            .sum()
    }

    /// Copies `count` entries from `start` of the entry at `address`, and gives their total length.
    #[inline(always)]
    pub(super) fn read<H: Host>(
        &mut self,
        (head, address): (&Head, u64),
        start: usize,
        count: usize,
        host: &H,
    ) -> Result<u64, H::Error> {
        if count == 1 {
            return Ok(self.only.insert(head.sge(start)).length.into());
        }
        self.read_several(address, start, count, host)
    }

    #[inline(never)]
    fn read_several<H: Host>(
        &mut self,
        address: u64,
        start: usize,
        count: usize,
        host: &H,
    ) -> Result<u64, H::Error> {
        self.only = None;
        self.several.clear();
        let mut piece = Head::new();
        for offset in (start..).step_by(SGE_SIZE).take(count) {
            let within = offset % ENTRY_PIECE;
            if within == 0 || offset == start {
                piece.read(address + (offset - within) as u64, host)?;
            }
            self.several.push(piece.sge(within));
        }
        Ok(self.total())
    }
}
