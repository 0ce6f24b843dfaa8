//! What send and receive entries have in common: their first bytes, and a scatter list.

use ehca_mmio::work;
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::{Host, Sge};

const HEAD: usize = 128;
pub(super) const SGE_SIZE: usize = size_of::<work::Sge>();

/// A copy of the start of an entry: as much as the smallest entry has.
#[derive(Clone, Debug)]
pub(super) struct Head([u8; HEAD]);

impl Head {
    #[inline]
    pub(super) fn new() -> Self {
        Self([0; HEAD])
    }

    #[inline]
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
    fn sge(&self, at: usize) -> Sge {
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
    only: Option<Sge>,
    several: Vec<Sge>,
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
    #[inline]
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
        self.read_several((head, address), start, count, host)
    }

    #[inline(never)]
    fn read_several<H: Host>(
        &mut self,
        (head, address): (&Head, u64),
        start: usize,
        count: usize,
        host: &H,
    ) -> Result<u64, H::Error> {
        self.only = None;
        self.several.clear();
        let mut more = Head::new();
        for offset in (start..).step_by(SGE_SIZE).take(count) {
            if offset % HEAD == 0 {
                more.read(address + offset as u64, host)?;
            }
            let piece = if offset < HEAD { head } else { &more };
            self.several.push(piece.sge(offset % HEAD));
        }
        Ok(self.total())
    }
}
