//! Where the entries of a queue are in guest memory.

use std::cell::Cell;

use ehca_mmio::PAGE_SIZE;

/// A ring is all of its pages, or one block that is smaller than a page.
pub(super) struct Ring {
    pages: Vec<u64>,
    /// The first address, while each page starts where the one before it ends.
    run: Option<u64>,
    size: u32,
    entry_size_log: u32,
    slots: u32,
    /// The first entry and the number of the lap last asked about, which save a division.
    lap: Cell<(u64, u64)>,
}

impl Ring {
    /// Whole pages that hold at least `entries`. The size of an entry is a power of two.
    pub(super) fn of_pages(entries: u32, entry_size: u32) -> Self {
        Self::of_size(
            (entries * entry_size).next_multiple_of(PAGE_SIZE as u32),
            entry_size,
        )
    }

    pub(super) fn of_size(size: u32, entry_size: u32) -> Self {
        Self {
            pages: Vec::new(),
            run: None,
            size,
            entry_size_log: entry_size.ilog2(),
            slots: size / entry_size,
            lap: Cell::default(),
        }
    }

    #[inline]
    pub(super) fn slots(&self) -> u32 {
        self.slots
    }

    pub(super) fn entry_size(&self) -> u32 {
        1 << self.entry_size_log
    }

    /// The size and alignment of each piece of memory that is registered.
    pub(super) fn piece_size(&self) -> u64 {
        PAGE_SIZE.min(self.size.into())
    }

    pub(super) fn is_small(&self) -> bool {
        self.piece_size() < PAGE_SIZE
    }

    #[inline]
    pub(super) fn page_count(&self) -> u32 {
        self.size.div_ceil(PAGE_SIZE as u32)
    }

    #[inline]
    pub(super) fn missing_pages(&self) -> u32 {
        self.page_count() - self.pages.len() as u32
    }

    pub(super) fn add_page(&mut self, address: u64) {
        self.run = match self.pages.last() {
            None => Some(address),
            Some(last) => (self.run).filter(|_| last.checked_add(PAGE_SIZE) == Some(address)),
        };
        self.pages.push(address);
    }

    /// An entry's lap and slot.
    #[inline]
    fn place(&self, entry: u64) -> (u64, u64) {
        let (slots, (first, lap)) = (u64::from(self.slots), self.lap.get());
        if entry.wrapping_sub(first) < slots {
            return (lap, entry - first);
        }
        std::hint::cold_path();
        self.lap.set((entry - entry % slots, entry / slots));
        (entry / slots, entry % slots)
    }

    #[inline]
    pub(super) fn slot(&self, entry: u64) -> u64 {
        self.place(entry).1
    }

    /// The DMA address of an entry, counted from the ring's first use. All pages must be registered.
    #[inline]
    pub(super) fn address(&self, entry: u64) -> u64 {
        self.locate(entry).0
    }

    /// The same, and its valid bit: set on the first lap, and inverted on each later one.
    #[inline]
    pub(super) fn locate(&self, entry: u64) -> (u64, bool) {
        let (lap, slot) = self.place(entry);
        let offset = slot << self.entry_size_log;
        let address = match self.run {
            Some(start) => start + offset,
            None => self.pages[(offset / PAGE_SIZE) as usize] + offset % PAGE_SIZE,
        };
        (address, lap.is_multiple_of(2))
    }
}
