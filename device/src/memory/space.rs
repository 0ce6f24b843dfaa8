//! Reads, writes and atomics at DMA addresses.
//!
//! Most fall in the same map as the one before, and go straight there. The rest, and all that a recording
//! has to see, take the long way.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::sync::Arc;

use vm_memory::{GuestAddressSpace, GuestMemoryBackend};
use zerocopy::IntoBytes;

use super::access::{Unreachable, Why};
use super::cache::{Intent, prefetch_lines};
use super::copier::Copier;
use super::direct::{Readable, Writable};
use super::dirty::DirtyLog;
use super::held::Held;
use super::maps::{Backing, Maps, Place};
use super::tap::Tap;
use crate::error::Error;

/// The memory that one adapter can reach.
#[derive(Default)]
pub struct Memory {
    pub(super) maps: Maps,
    /// Where the last payload went, and how far that was from the one before.
    stride: Cell<(u64, u64)>,
    pub(super) held: Held,
    pub(super) tap: Option<Box<RefCell<Tap>>>,
}

impl Memory {
    /// No memory yet: [`Adapter::map`](crate::Adapter::map) adds some.
    pub fn new() -> Self {
        Self::default()
    }

    /// A VMM's own address space, in which DMA addresses are guest addresses.
    ///
    /// The adapter looks at its regions again at each hypercall, reset and resume, and keeps them alive
    /// in between. All must be writable. Each write is marked in its region's dirty bitmap.
    pub fn from_address_space<S>(space: S) -> Self
    where
        S: GuestAddressSpace + Send + 'static,
        S::M: GuestMemoryBackend,
        S::T: Send,
    {
        Self {
            maps: Maps::of_address_space(space),
            ..Self::default()
        }
    }

    pub(crate) fn tap(&self) -> Option<&RefCell<Tap>> {
        self.tap.as_deref()
    }

    pub(crate) fn set_tap(&mut self, tap: Option<Box<RefCell<Tap>>>) {
        self.maps.set_bypasses_recent(tap.is_some());
        self.tap = tap;
    }

    /// Looks at a VMM's address space again.
    pub(crate) fn refresh(&mut self) {
        self.maps.refresh();
    }

    pub(crate) fn map(&mut self, first: u64, size: u64, backing: Backing) -> Result<(), Error> {
        self.maps.map(first, size, backing)
    }

    pub(crate) fn unmap(&mut self, first: u64, size: u64) -> Result<(), Error> {
        self.maps.unmap(first, size)
    }

    pub(crate) fn unmap_all(&mut self) {
        self.maps.unmap_all();
    }

    /// Has a thread of process `pid` fetch long payloads for it, and says whether that can help.
    pub(crate) fn attach_copier(&mut self, pid: i32, desk: &File) -> bool {
        self.maps.copier = Copier::new(pid, desk);
        self.maps.copier.is_some()
    }

    /// Starts or stops marking each write in a log.
    pub(crate) fn set_log(&mut self, log: Option<Arc<DirtyLog>>) {
        self.maps.set_log(log);
    }

    /// A range of the recent map. There is none while a recording has to see each access.
    #[inline(always)]
    pub(super) fn recent_readable(&self, address: u64, length: usize) -> Option<Readable<'_>> {
        let (direct, offset) = self.maps.recent(address)?;
        direct.readable(offset, length)
    }

    /// Starts to fetch `lines` cache lines from `address`, on the guess that the recent map has them.
    #[inline]
    pub(crate) fn prefetch(&self, address: u64, lines: usize, intent: Intent) {
        prefetch_lines(self.maps.guess_host_address(address), lines, intent);
    }

    /// Notes where a payload goes. Evenly spaced buffers are a pool being filled, so a later one is fetched.
    #[inline(always)]
    pub(super) fn prefetch_next_buffer(&self, address: u64) {
        let (last, last_step) = self.stride.get();
        let step = address.wrapping_sub(last);
        self.stride.set((address, step));
        if step == last_step {
            self.prefetch(address.wrapping_add(step.wrapping_mul(4)), 1, Intent::Write);
        }
    }

    /// Checks that a range is mapped, without touching it.
    pub(crate) fn probe(&self, address: u64, length: usize) -> Result<(), Unreachable> {
        let probe = || {
            self.maps
                .walk(address, length, |map, _, _| match map.place {
                    Place::Direct(_) | Place::Process(_) => Ok(()),
                    Place::Absent => Err(Why::Unshared),
                })
        };
        match &self.tap {
            None => probe(),
            Some(tap) => tap.borrow_mut().probe(address, length, probe),
        }
    }

    /// An aligned read of 4 or 8 bytes is atomic, and later reads stay behind it.
    pub(crate) fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        match self.recent_readable(address, into.len()) {
            Some(range) => range.read(into).map_err(|why| why.at(address)),
            None => self.read_anywhere(address, into),
        }
    }

    /// [`Self::read`] of a size that is known, of which the compiler loads only the bytes that are used.
    #[inline(always)]
    pub(crate) fn read_array<const N: usize>(
        &self,
        address: u64,
        into: &mut [u8; N],
    ) -> Result<(), Unreachable> {
        if let Some(range) = self.recent_readable(address, N) {
            return range.read(into).map_err(|why| why.at(address));
        }
        let mut bytes = [0; N];
        self.read_anywhere(address, &mut bytes)?;
        *into = bytes;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn read_u32(&self, address: u64) -> Result<u32, Unreachable> {
        let mut bytes = [0; 4];
        self.read_array(address, &mut bytes)?;
        Ok(u32::from_be_bytes(bytes))
    }

    /// Visits the index of each word, an address and a value, that is missing or not sure to be as given.
    /// A recording needs real reads, so then none is sure.
    #[inline]
    pub(crate) fn find_changed(
        &self,
        words: impl Iterator<Item = Option<(u64, u32)>>,
        mut visit: impl FnMut(usize),
    ) {
        let is_tapped = self.tap.is_some();
        for (index, word) in words.enumerate() {
            let is_same = |(address, value)| {
                !is_tapped && self.read_u32(address).is_ok_and(|found| found == value)
            };
            if !word.is_some_and(is_same) {
                visit(index);
            }
        }
    }

    #[cold]
    fn read_anywhere(&self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        match &self.tap {
            None => self.read_maps(address, into),
            Some(tap) => {
                (tap.borrow_mut()).read(address, into, &|into| self.read_maps(address, into))
            }
        }
    }

    /// A read that is no input to the device: it is for a debugger or a trace.
    pub(crate) fn peek(&self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        let recalled = (self.tap.as_ref()).and_then(|tap| tap.borrow().recall(address, into));
        recalled.unwrap_or_else(|| self.read_maps(address, into))
    }

    fn read_maps(&self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        self.maps
            .walk(address, into.len(), |map, offset, part| match &map.place {
                Place::Direct(direct) => match direct.readable(offset, part.len()) {
                    Some(range) => range.read(&mut into[part]),
                    None => Err(direct.refusal()),
                },
                Place::Process(process) => {
                    self.held.release(&self.maps);
                    process.read(offset, &mut into[part])
                }
                Place::Absent => Err(Why::Unshared),
            })
    }

    /// The end lands last and at once: 8 or 4 bytes if they are aligned, or else 1.
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Unreachable> {
        match &self.tap {
            None => self.write_maps(address, bytes),
            Some(tap) => {
                (tap.borrow_mut()).write(address, bytes, &|| self.write_maps(address, bytes))
            }
        }
    }

    /// [`Self::write`] for a value that has just been put together.
    ///
    /// Whole words come straight from registers. Bytes would be loaded back from the stack, which has
    /// to wait for every earlier store, the payload's too.
    #[inline(always)]
    pub(crate) fn write_words<const N: usize>(
        &self,
        address: u64,
        words: [u64; N],
    ) -> Result<(), Unreachable> {
        match (self.maps.recent_writable(address, 8 * N)).filter(Writable::is_aligned) {
            Some(range) => range.write_words(words).map_err(|why| why.at(address)),
            None => {
                std::hint::cold_path();
                self.write_entry(address, &{ words })
            }
        }
    }

    fn write_entry(&self, address: u64, words: &[u64]) -> Result<(), Unreachable> {
        match self.held.hold_completion(address, words) {
            true => Ok(()),
            false => self.write(address, words.as_bytes()),
        }
    }

    fn write_maps(&self, address: u64, bytes: &[u8]) -> Result<(), Unreachable> {
        self.held.release(&self.maps);
        self.maps.write(address, bytes)
    }

    /// Lets the payloads that follow share system calls, until [`Self::end_batch`].
    #[inline]
    pub(crate) fn begin_batch(&self) {
        self.held.open();
    }

    /// Makes all of a batch visible, and says why part of it was lost.
    #[inline]
    pub(crate) fn end_batch(&self) -> Option<Unreachable> {
        self.held.close(&self.maps)
    }

    /// Replaces 8 bytes by `update` of them, and gives what they were.
    ///
    /// No other adapter of the subnet can come between. If they are aligned in mapped memory, no CPU
    /// can either.
    pub(crate) fn update(
        &self,
        address: u64,
        update: &dyn Fn([u8; 8]) -> [u8; 8],
    ) -> Result<[u8; 8], Unreachable> {
        self.held.release(&self.maps);
        let real = || {
            if let (map, 8) = self.maps.find(address, 8)?
                && let Place::Direct(direct) = &map.place
                && let Some(range) = direct.writable(address - map.first, 8)
                && range.is_aligned()
            {
                return range.update(update).map_err(|why| why.at(address));
            }
            let mut old = [0; 8];
            self.read_maps(address, &mut old)?;
            self.write_maps(address, &update(old)).map(|()| old)
        };
        match &self.tap {
            None => real(),
            Some(tap) => tap.borrow_mut().update(address, update, real),
        }
    }
}
