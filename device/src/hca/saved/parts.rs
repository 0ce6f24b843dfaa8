//! Tables, rings and lists of pages.

use std::collections::BTreeSet;

use ehca_mmio::PAGE_SIZE;

use crate::hca::ring::Ring;
use crate::hca::table::{Slot, Table};
use crate::saved::{Inconsistency, adapter as format, check};

pub(super) type Restored<T> = Result<T, Inconsistency>;

impl<T> Table<T> {
    pub(super) fn save<S, const N: usize>(&self, save: impl FnMut(&T) -> S) -> format::Table<S, N> {
        let Self {
            kind: _,
            numbers: _,
            first: _,
            // An Ethernet adapter is never saved.
            random: _,
            slots,
            free,
        } = self;
        let mut values = Vec::with_capacity(self.len());
        values.extend(self.iter().map(|(_, value)| value).map(save));
        format::Table {
            generations: slots.iter().map(|slot| slot.generation).collect(),
            free: free.iter().copied().collect(),
            values: values.into_iter().collect(),
        }
    }

    /// Fills a new table. `restore` is given each number that is in use.
    pub(super) fn restore<'a, S, const N: usize>(
        &mut self,
        saved: &'a format::Table<S, N>,
        mut restore: impl FnMut(u32, &'a S) -> Restored<T>,
    ) -> Restored<()> {
        const MISCOUNTED: Inconsistency = "a table's numbers do not add up";
        let first = *self.numbers.start();
        let used = first..first + saved.generations.len() as u32;
        check(
            used.end <= self.numbers.end() + 1,
            "it has more resources than its driver was offered",
        )?;
        let free: BTreeSet<_> = saved.free.iter().copied().collect();
        check(
            free.len() == saved.free.len()
                && free.iter().all(|number| used.contains(number))
                && free.len() + saved.values.len() == used.len(),
            MISCOUNTED,
        )?;
        let mut values = saved.values.iter();
        self.slots.reserve_exact(used.len());
        for (number, &generation) in used.zip(&*saved.generations) {
            let value = match free.contains(&number) {
                true => None,
                false => Some(restore(number, values.next().ok_or(MISCOUNTED)?)?),
            };
            self.slots.push(Slot { generation, value });
        }
        self.free = saved.free.iter().copied().collect();
        Ok(())
    }
}

pub(super) fn save_addresses(addresses: &[u64]) -> format::Addresses {
    let words: Vec<_> = addresses.iter().map(|it| it.to_be_bytes()).collect();
    words.into_flattened().into()
}

/// At most `most` addresses, each a multiple of `alignment`.
pub(super) fn restore_addresses(
    saved: &format::Addresses,
    most: u64,
    alignment: u64,
) -> Restored<impl Iterator<Item = u64>> {
    let (words, rest) = saved.as_chunks();
    let addresses = words.iter().map(|&word| u64::from_be_bytes(word));
    check(
        rest.is_empty() && words.len() as u64 <= most,
        "a ring or region has more pages than it needs",
    )?;
    check(
        (addresses.clone()).all(|address| address.is_multiple_of(alignment)),
        "a page is not aligned",
    )?;
    Ok(addresses)
}

impl Ring {
    pub(super) fn save(&self) -> format::Ring {
        let Self {
            pages,
            size,
            // These follow from the sizes and the pages.
            is_one_run: _,
            entry_size_log: _,
            slots: _,
            recent: _,
        } = self;
        format::Ring {
            size: *size,
            entry_size: self.entry_size(),
            pages: save_addresses(pages),
        }
    }

    /// A ring that was asked to hold at most `entries`, whose size is among `entry_sizes`.
    pub(super) fn restore(
        saved: &format::Ring,
        entries: u32,
        entry_sizes: std::ops::RangeInclusive<usize>,
    ) -> Restored<Self> {
        let (size, entry_size) = (saved.size, saved.entry_size);
        check(
            entry_size.is_power_of_two()
                && entry_sizes.contains(&(entry_size as usize))
                && (entry_size..=Self::of_pages(entries, entry_size).size).contains(&size)
                && (size.is_multiple_of(PAGE_SIZE as u32) || matches!(size, 512 | 1024)),
            "a ring has a size that is not offered",
        )?;
        let mut ring = Self::of_size(size, entry_size);
        restore_addresses(&saved.pages, ring.page_count().into(), ring.piece_size())?
            .for_each(|address| ring.add_page(address));
        Ok(ring)
    }
}

pub(super) fn restore_shadow(address: Option<u64>, size: usize) -> Restored<Option<u64>> {
    let fits =
        |address: u64| address.is_multiple_of(64) && address.checked_add(size as u64).is_some();
    check(address.is_none_or(fits), "a shadow is out of place")?;
    Ok(address)
}
