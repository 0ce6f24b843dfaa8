//! Small payloads to and from processes, at a few system calls for a whole batch.
//!
//! A source is read a page at a time. The first payload for each page of a target is written at once, so
//! that a fault is that message's own error. Those that follow it are held, and so are their completions.
//! Any other access to the target releases them first, so the guest sees everything in order.

use std::cell::{Cell, RefCell};
use std::io::IoSlice;
use std::ops::Range;

use ehca_mmio::completion::{Cqe, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::access::{Unreachable, tail_length};
use super::maps::{Maps, Place};

/// No host protects memory in smaller pieces.
const PAGE: u64 = 4096;
/// A page holds too few longer payloads to repay the extra copy.
pub(super) const LONGEST: usize = 1024;
const MOST_PAYLOADS: usize = 64;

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
    /// The page of the target that has last taken a write.
    proven: Cell<Option<u64>>,
    run: RefCell<Run>,
}

/// Payloads that lie side by side, and the completions that came after the first.
#[derive(Default)]
struct Run {
    address: u64,
    bytes: Vec<u8>,
    payloads: Vec<Range<usize>>,
    completions: Vec<(u64, Cqe)>,
}

impl Held {
    #[inline]
    pub(super) fn open(&self) {
        self.is_open.set(true);
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.get()
    }

    /// Says why payloads were lost, which takes a program that unmaps or protects a page in mid-batch.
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

    /// Takes a payload for a process, if it can wait.
    pub(super) fn hold_payload(&self, maps: &Maps, address: u64, bytes: &[u8]) -> bool {
        let page = page_of(address, bytes.len());
        if page.is_none() || page != self.proven.get() {
            return false;
        }
        let run = &mut *self.run.borrow_mut();
        let at = address.wrapping_sub(run.address) as usize;
        let place = at..at.wrapping_add(bytes.len());
        match run.payloads.last() {
            None => run.address = address,
            // Nothing promises that the one before is ever seen.
            Some(last) if *last == place => {
                run.bytes[place].copy_from_slice(bytes);
                return true;
            }
            Some(last) if last.end == at && run.payloads.len() < MOST_PAYLOADS => {}
            Some(_) => return false,
        }
        let start = run.bytes.len();
        run.payloads.push(start..start + bytes.len());
        run.bytes.extend_from_slice(bytes);
        self.is_holding.set(true);
        maps.set_holding(true);
        true
    }

    /// Takes a completion, if payloads are waiting.
    pub(super) fn hold_completion(&self, address: u64, bytes: &[u8]) -> bool {
        let cqe = (Cqe::read_from_bytes(bytes).ok()).filter(|_| self.is_holding.get());
        cqe.map(|cqe| self.run.borrow_mut().completions.push((address, cqe)))
            .is_some()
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
        for (address, mut cqe) in run.completions.drain(..) {
            if lost.is_some() && cqe.status == Status::SUCCESS.0 {
                cqe.status = Status::RECEIVE_PROTECTION.0.into();
            }
            let lost = maps.write(address, cqe.as_bytes()).err();
            self.failure.set(self.failure.get().or(lost));
        }
        run.bytes.clear();
        run.payloads.clear();
    }
}

impl Run {
    fn write_payloads(&self, maps: &Maps) -> Result<(), Unreachable> {
        // The kernel copies one part after the other, so each payload's end still lands last.
        let mut parts = [IoSlice::new(&[]); 2 * MOST_PAYLOADS];
        for (pair, payload) in parts.chunks_mut(2).zip(&self.payloads) {
            let tail = tail_length(self.address + payload.start as u64, payload.len());
            let (body, tail) = self.bytes[payload.clone()].split_at(payload.len() - tail);
            pair.copy_from_slice(&[IoSlice::new(body), IoSlice::new(tail)]);
        }
        let parts = &parts[..2 * self.payloads.len()];
        match maps.find(self.address, self.bytes.len())? {
            (map, length) if length == self.bytes.len() => match &map.place {
                Place::Process(process) => {
                    let written = process.write_parts(self.address - map.first, parts, length);
                    written.map_err(|why| why.at(self.address))
                }
                Place::Direct(_) | Place::Absent => maps.write(self.address, &self.bytes),
            },
            _ => maps.write(self.address, &self.bytes),
        }
    }
}
