//! Where the entries of a queue are in guest memory.

use std::cell::Cell;

use ehca_mmio::PAGE_SIZE;

/// A ring is all of its pages, or one block that is smaller than a page.
pub(super) struct Ring {
    pub(super) pages: Vec<u64>,
    /// Each page starts where the one before it ends.
    pub(super) is_one_run: bool,
    pub(super) size: u32,
    pub(super) entry_size_log: u32,
    pub(super) slots: u32,
    /// The stretch that was last asked about, which saves a division.
    pub(super) recent: Cell<Stretch>,
}

/// Entries of one lap that lie side by side.
#[derive(Clone, Copy, Default)]
pub(super) struct Stretch {
    first: u64,
    count: u64,
    address: u64,
    /// The valid bit of their lap: set on the first, and inverted on each later one.
    valid: bool,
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
            is_one_run: true,
            size,
            entry_size_log: entry_size.ilog2(),
            slots: size / entry_size,
            recent: Cell::default(),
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
        let follows = |last: &u64| last.checked_add(PAGE_SIZE) == Some(address);
        self.is_one_run &= self.pages.last().is_none_or(follows);
        self.pages.push(address);
    }

    pub(super) fn slot(&self, entry: u64) -> u64 {
        entry % u64::from(self.slots)
    }

    /// The DMA address of an entry, counted from the ring's first use. All pages must be registered.
    #[inline]
    pub(super) fn address(&self, entry: u64) -> u64 {
        self.locate(entry).0
    }

    /// The same, and its valid bit.
    #[inline(always)]
    pub(super) fn locate(&self, entry: u64) -> (u64, bool) {
        let recent = self.recent.get();
        match entry.wrapping_sub(recent.first) {
            index if index < recent.count => (
                recent.address + (index << self.entry_size_log),
                recent.valid,
            ),
            _ => self.locate_afresh(entry),
        }
    }

    #[cold]
    fn locate_afresh(&self, entry: u64) -> (u64, bool) {
        let (slots, shift) = (u64::from(self.slots), self.entry_size_log);
        let (lap, slot) = (entry / slots, entry % slots);
        let (page, index, count) = match self.is_one_run {
            true => (0, slot, slots),
            false => {
                let offset = slot << shift;
                (
                    offset / PAGE_SIZE,
                    (offset % PAGE_SIZE) >> shift,
                    PAGE_SIZE >> shift,
                )
            }
        };
        let stretch = Stretch {
            first: entry - index,
            count,
            address: self.pages[page as usize],
            valid: lap.is_multiple_of(2),
        };
        self.recent.set(stretch);
        (stretch.address + (index << shift), stretch.valid)
    }
}
