//! The pages that an adapter has written, for a VMM in another process that is copying its guest.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::sync::lock;

/// The most words that a log keeps: enough for 256 GiB of neighbouring pages.
const MAX_WORDS: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct DirtyLog(Mutex<Pages>);

#[derive(Default)]
struct Pages {
    /// One bit for each page, by the page's number divided by 64. No word is 0.
    words: BTreeMap<u64, u64>,
    /// A write did not fit, so every page counts as written from then on.
    has_overflowed: bool,
}

impl DirtyLog {
    pub(crate) const PAGE_SIZE: u64 = 4096;

    /// Notes a write that has been made.
    pub(super) fn mark(&self, address: u64, length: usize) {
        let Some(rest) = (length as u64).checked_sub(1) else {
            return;
        };
        let pages = &mut *lock(&self.0);
        for page in address / Self::PAGE_SIZE..=address.saturating_add(rest) / Self::PAGE_SIZE {
            if pages.words.len() == MAX_WORDS {
                pages.has_overflowed = true;
                return;
            }
            *pages.words.entry(page / 64).or_default() |= 1 << (page % 64);
        }
    }

    /// Gives one bit for each `unit` bytes from `first` to `last`, and forgets the pages that lie wholly
    /// between them. The caller has bounded the number of bits.
    pub(crate) fn take(&self, first: u64, last: u64, unit: u64) -> Vec<u64> {
        let mut bitmap = vec![0; ((last - first) / unit / 64 + 1) as usize];
        let mut report = |from: u64, to: u64| {
            for bit in (from - first) / unit..=(to - first) / unit {
                bitmap[(bit / 64) as usize] |= 1 << (bit % 64);
            }
        };
        let pages = &mut *lock(&self.0);
        if pages.has_overflowed {
            report(first, last);
            return bitmap;
        }
        let span = 64 * Self::PAGE_SIZE;
        let take_word = |&index: &u64, word: &mut u64| {
            let written = *word;
            for bit in (0..64).filter(|bit| written >> bit & 1 != 0) {
                let start = index * span + bit * Self::PAGE_SIZE;
                let end = start + (Self::PAGE_SIZE - 1);
                if start <= last && first <= end {
                    report(start.max(first), end.min(last));
                }
                if first <= start && end <= last {
                    *word &= !(1 << bit);
                }
            }
            *word == 0
        };
        (pages.words)
            .extract_if(first / span..=last / span, take_word)
            .for_each(drop);
        bitmap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_has_the_unit_that_is_asked_for_and_clears_whole_pages() {
        let log = DirtyLog::default();
        log.mark(0x1fff, 2);
        log.mark(0x4_1000, 0);
        log.mark(u64::MAX, 1);
        assert_eq!(log.take(0x1800, 0x1fff, 0x400), [0b11]);
        assert_eq!(log.take(0x2000, 0x5fff, 0x2000), [0b01]);
        assert_eq!(log.take(0, 0x7_ffff, 0x1000), [0b10, 0]);
        assert_eq!(log.take(0, u64::MAX, 1 << 62), [0b1000]);
        assert_eq!(log.take(0, u64::MAX, 1 << 62), [0]);
    }

    #[test]
    fn a_full_log_names_every_page() {
        let log = DirtyLog::default();
        lock(&log.0).words = (0..MAX_WORDS as u64).map(|index| (index, 1)).collect();
        log.mark(1 << 60, 1);
        assert_eq!(log.take(1 << 60, (1 << 60) + 0x2fff, 0x1000), [0b111]);
    }
}
