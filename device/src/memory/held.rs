//! Small payloads to and from processes, at a few system calls for a whole batch.
//!
//! A source is read a page at a time. The first payload for each page of a target is written at once, so
//! that a fault is that message's own error. Those that follow it are held, and so are their completions.
//! Any other access to the target releases them first, so the guest sees everything in order.

use std::cell::{Cell, RefCell};
use std::io::IoSlice;
use std::ops::Range;

use ehca_mmio::completion::{Cqe, Status};
use zerocopy::IntoBytes;

use super::access::{Unreachable, tail_length};
use super::maps::{Maps, Place};
use super::process::MAX_RANGES;

/// The smallest page size of any host. If one byte of such a page can be reached, all can.
const PAGE: u64 = 4096;
/// The longest payload that is held. Too few longer ones fit in a page to be worth the extra copy.
pub(super) const LONGEST: usize = 1024;
const MAX_PAYLOADS: usize = MAX_RANGES;

/// The page that holds all of a range, if one does.
fn page_of(address: u64, length: usize) -> Option<u64> {
    (address % PAGE + length as u64 <= PAGE).then_some(address - address % PAGE)
}

/// What the adapter that receives a batch remembers until the batch ends.
#[derive(Default)]
pub(super) struct Held {
    is_open: Cell<bool>,
    is_used: Cell<bool>,
    is_holding: Cell<bool>,
    failure: Cell<Option<Unreachable>>,
    /// The page of the source that was last read, and its bytes.
    source: RefCell<(Option<u64>, Vec<u8>)>,
    /// The page of the target that was last written with success. Only payloads for it are held.
    proven: Cell<Option<u64>>,
    run: RefCell<Run>,
}

/// Payloads for one page, and the completions that came after the first.
#[derive(Default)]
struct Run {
    bytes: Vec<u8>,
    /// Where each goes, and where it is in `bytes`.
    payloads: Vec<(u64, Range<usize>)>,
    completions: Vec<(u64, [u64; 8])>,
}

impl Held {
    #[inline]
    pub(super) fn open(&self) {
        self.is_open.set(true);
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.get()
    }

    /// Writes out what is held, and gives the first failure. There is one only if the program has unmapped or
    /// protected a page during the batch.
    #[inline]
    pub(super) fn close(&self, maps: &Maps) -> Option<Unreachable> {
        self.is_open.set(false);
        if !self.is_used.replace(false) {
            return None;
        }
        self.release(maps);
        self.source.borrow_mut().0 = None;
        self.proven.set(None);
        self.failure.take()
    }

    /// Fills `into` from the source's page, which `read` fetches. Says whether it could.
    pub(super) fn read_ahead(
        &self,
        address: u64,
        into: &mut [u8],
        read: impl FnOnce(u64, &mut [u8]) -> bool,
    ) -> bool {
        let Some(page) = page_of(address, into.len()) else {
            return false;
        };
        self.is_used.set(true);
        let (known, bytes) = &mut *self.source.borrow_mut();
        if *known != Some(page) {
            bytes.resize(PAGE as usize, 0);
            *known = read(page, bytes).then_some(page);
        }
        into.copy_from_slice(&bytes[(address - page) as usize..][..into.len()]);
        known.is_some()
    }

    /// Notes that a process has just taken a write that ends with the byte at `address`.
    pub(super) fn prove(&self, address: u64) {
        self.is_used.set(true);
        self.proven.set(page_of(address, 1));
    }

    /// Takes a payload that is in the page last read, if it can wait.
    #[inline]
    pub(super) fn hold_from_last_page(
        &self,
        maps: &Maps,
        from: u64,
        to: u64,
        length: usize,
    ) -> bool {
        let (known, bytes) = &*self.source.borrow();
        known.is_some()
            && *known == page_of(from, length)
            && self.hold_payload(maps, to, &bytes[(from % PAGE) as usize..][..length])
    }

    /// Takes a payload for a process, if it can wait.
    #[inline]
    pub(super) fn hold_payload(&self, maps: &Maps, address: u64, bytes: &[u8]) -> bool {
        let page = page_of(address, bytes.len());
        if page.is_none() || page != self.proven.get() {
            return false;
        }
        let run = &mut *self.run.borrow_mut();
        if let Some((last, place)) = run.payloads.last()
            && (*last, place.len()) == (address, bytes.len())
        {
            // It overwrites the payload before it, which nothing promises that the guest ever sees.
            run.bytes[place.clone()].copy_from_slice(bytes);
            return true;
        }
        if run.payloads.len() == MAX_PAYLOADS {
            return false;
        }
        let start = run.bytes.len();
        run.payloads.push((address, start..start + bytes.len()));
        run.bytes.extend_from_slice(bytes);
        self.is_holding.set(true);
        maps.set_holding(true);
        true
    }

    /// Takes a completion, if payloads are waiting.
    #[inline]
    pub(super) fn hold_completion(&self, address: u64, words: &[u64]) -> bool {
        let entry = words.try_into().ok().filter(|_| self.is_holding.get());
        (entry.map(|entry| self.run.borrow_mut().completions.push((address, entry)))).is_some()
    }

    #[inline]
    pub(super) fn release(&self, maps: &Maps) {
        if self.is_holding.get() {
            self.write_out(maps);
        }
    }

    #[inline(never)]
    fn write_out(&self, maps: &Maps) {
        self.is_holding.set(false);
        maps.set_holding(false);
        let run = &mut *self.run.borrow_mut();
        let lost = run.write_payloads(maps).err();
        self.failure.set(self.failure.get().or(lost));
        for (address, entry) in &mut run.completions {
            let cqe: &mut Cqe = zerocopy::transmute_mut!(entry);
            if lost.is_some() && cqe.status == Status::SUCCESS.0 {
                cqe.status = Status::RECEIVE_PROTECTION.0.into();
            }
            let written = match maps.recent_writable(*address, size_of::<Cqe>()) {
                Some(range) if range.is_aligned() => {
                    range.write_words(*entry).map_err(|why| why.at(*address))
                }
                _ => maps.write(*address, entry.as_bytes()),
            };
            self.failure.set(self.failure.get().or(written.err()));
        }
        run.completions.clear();
        run.bytes.clear();
        run.payloads.clear();
    }
}

impl Run {
    fn write_payloads(&self, maps: &Maps) -> Result<(), Unreachable> {
        // The kernel copies one part after the other, so each payload's end still lands last.
        let mut parts = [IoSlice::new(&[]); 2 * MAX_PAYLOADS];
        let (mut ranges, mut count) = ([(0, 0); MAX_PAYLOADS], 0usize);
        let page = self.payloads[0].0 / PAGE * PAGE;
        for (pair, (address, place)) in parts.chunks_mut(2).zip(&self.payloads) {
            let (start, length) = ((address - page) as usize, place.len());
            let body = length - tail_length(*address, length);
            let (body, tail) = self.bytes[place.clone()].split_at(body);
            pair.copy_from_slice(&[IoSlice::new(body), IoSlice::new(tail)]);
            // The kernel pins the page again for each range, so neighbours are joined.
            match ranges[..count].last_mut() {
                Some((last, so_far)) if *last + *so_far == start => *so_far += length,
                _ => (ranges[count], count) = ((start, length), count + 1),
            }
        }
        if let Ok((map, room)) = maps.find(page, PAGE as usize)
            && let (Place::Process(process), true) = (&map.place, room == PAGE as usize)
        {
            let parts = &parts[..2 * self.payloads.len()];
            let written = process.scatter(page - map.first, &ranges[..count], parts);
            return written.map_err(|why| why.at(self.payloads[0].0));
        }
        (self.payloads.iter())
            .try_for_each(|(address, place)| maps.write(*address, &self.bytes[place.clone()]))
    }
}
