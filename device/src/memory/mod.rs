//! The one seam between an adapter and its guest's memory.
//!
//! This file knows which DMA address is where. `direct` touches memory that is in our address space,
//! `mapping` maps a client's files and survives their shrinking, `process` reaches other processes,
//! `transfer` moves a payload between two guests, and `cache` fetches ahead. All of the crate's raw pointers are in here.

mod cache;
mod direct;
mod mapping;
mod process;
pub(crate) mod tap;
mod transfer;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use vm_memory::{GuestAddressSpace, GuestMemoryBackend, MmapRegion};

use crate::Error;
use crate::error::require;
pub(crate) use cache::{Intent, warm};
use direct::Direct;
use process::Process;
use tap::Tap;
pub(crate) use transfer::{CopyFailure, Span, Spans, copy, copy_at_hand};

/// What stands behind a range of DMA addresses.
#[derive(Debug)]
#[non_exhaustive]
pub enum Backing {
    /// Part of a file, which is mapped and closed. If it shrinks, DMA to the range fails.
    File {
        /// The file.
        file: File,
        /// Where the range starts in it, at a page boundary.
        offset: u64,
        /// Whether the adapter may write.
        writable: bool,
    },
    /// A process's memory, reached by `process_vm_readv` and `process_vm_writev`.
    #[deprecated(note = "it lets safe code write anywhere in the process; call `Backing::process`")]
    Process {
        /// The process. If it is this one, the guest can write anywhere in the range, safe Rust or not.
        pid: i32,
        /// Where the range starts in it.
        address: u64,
    },
    /// A process's memory, reached through its `/proc/PID/mem`.
    ProcessFile {
        /// That file, open to read and write.
        file: File,
        /// Where the range starts in the process.
        address: u64,
    },
    /// Writable memory that this process has mapped already, and that cannot shrink.
    #[doc(hidden)]
    Mapped(Arc<MmapRegion>),
    /// Memory that the VMM has not shared. DMA to it fails with a message that says so.
    Absent,
}

impl Backing {
    /// The memory of process `pid` from `address`, reached by `process_vm_readv` and `process_vm_writev`.
    ///
    /// # Safety
    /// Until the range is unmapped, the adapter reads and writes whatever part of it the guest points it
    /// at. If the process is this one, no Rust reference may forbid those accesses.
    pub unsafe fn process(pid: i32, address: u64) -> Self {
        #[expect(deprecated, reason = "only making it in safe code is")]
        Self::Process { pid, address }
    }
}

/// A DMA that failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unreachable {
    pub(crate) address: u64,
    pub(crate) why: Why,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    Unmapped,
    Unshared,
    ReadOnly,
    Gone,
    /// The process has exited or been killed, and the server has yet to hear of it.
    Ended,
}

impl Why {
    pub(crate) fn at(self, address: u64) -> Unreachable {
        Unreachable { address, why: self }
    }

    pub(crate) fn cure(self) -> &'static str {
        match self {
            Self::Unmapped => "pass a DMA address, and keep it mapped while the adapter has it",
            Self::Unshared => "give QEMU a memory-backend-memfd with share=on",
            Self::ReadOnly => "map it writable",
            Self::Gone => "keep memory in place until its region or queue is freed",
            Self::Ended => "detach the adapter when its process ends",
        }
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self.why {
            Why::Unmapped => "is not mapped",
            Why::Unshared => "is in memory that was mapped without share=on",
            Why::ReadOnly => "is mapped read-only",
            Why::Gone => "is in a file that has shrunk, or is out of reach in its process",
            Why::Ended => "is in a process that has ended",
        };
        write!(f, "DMA address {:#x} {why}", self.address)
    }
}

enum Place {
    Direct(Direct),
    Process(Process),
    Absent,
}

struct Map {
    first: u64,
    last: u64,
    writable: bool,
    place: Place,
}

/// Gives the ranges that a VMM's address space has now.
type Survey = Box<dyn Fn() -> Vec<Map> + Send>;

/// The memory that one adapter can reach.
#[derive(Default)]
pub struct Memory {
    /// By ascending address, and disjoint.
    maps: Vec<Map>,
    /// The index of the mapped file or region that was last found. It is only a guess.
    recent: Cell<usize>,
    /// What turned a DMA address in that one into a host address. It serves only for prefetching.
    recent_bias: Cell<usize>,
    survey: Option<Survey>,
    pub(crate) tap: Option<Box<RefCell<Tap>>>,
}

impl Memory {
    /// No memory yet: [`Adapter::map`](crate::Adapter::map) adds some.
    pub fn new() -> Self {
        Self::default()
    }

    /// A VMM's own address space, in which DMA addresses are guest addresses.
    ///
    /// The adapter looks at its regions again at each hypercall, reset and resume, and keeps them alive
    /// in between. All must be writable. Writes are not marked in a dirty bitmap.
    pub fn from_address_space<S>(space: S) -> Self
    where
        S: GuestAddressSpace + Send + 'static,
        S::M: GuestMemoryBackend,
        S::T: Send,
    {
        let survey = move || {
            let map = |(first, direct): (u64, Direct)| {
                Some(Map {
                    first,
                    last: first.checked_add(direct.size().checked_sub(1)?)?,
                    writable: true,
                    place: Place::Direct(direct),
                })
            };
            let regions = Direct::of_regions(&space.memory());
            let mut maps: Vec<_> = regions.into_iter().filter_map(map).collect();
            maps.sort_by_key(|map| map.first);
            maps
        };
        Self {
            maps: survey(),
            survey: Some(Box::new(survey)),
            ..Self::default()
        }
    }

    pub(crate) fn refresh(&mut self) {
        if let Some(survey) = &self.survey {
            self.maps = survey();
        }
    }

    /// The last address of a range to map or unmap, and the maps that it touches.
    fn overlapping(&self, first: u64, size: u64) -> Result<(u64, Range<usize>), Error> {
        require(
            self.survey.is_none(),
            "the adapter uses a VMM's address space, and has no maps",
        )?;
        let last = size.checked_sub(1).and_then(|rest| first.checked_add(rest));
        let last =
            last.ok_or_else(|| Error::Invalid("the range is empty or wraps around".into()))?;
        let start = self.maps.partition_point(|map| map.last < first);
        Ok((
            last,
            start..self.maps.partition_point(|map| map.first <= last),
        ))
    }

    pub(crate) fn map(&mut self, first: u64, size: u64, backing: Backing) -> Result<(), Error> {
        let (last, touched) = self.overlapping(first, size)?;
        require(touched.is_empty(), "the range overlaps one that is mapped")?;
        let (place, writable) = match backing {
            Backing::File {
                file,
                offset,
                writable,
            } => (
                Place::Direct(Direct::of_file(&file, offset, size, writable)?),
                writable,
            ),
            #[expect(deprecated, reason = "only making it in safe code is")]
            Backing::Process { pid, address } => {
                (Place::Process(Process::by_pid(pid, address, size)?), true)
            }
            Backing::ProcessFile { file, address } => {
                (Place::Process(Process::by_file(file, address, size)?), true)
            }
            Backing::Mapped(region) => (Place::Direct(Direct::of_mapped(region, size)?), true),
            Backing::Absent => (Place::Absent, true),
        };
        let map = Map {
            first,
            last,
            writable,
            place,
        };
        self.maps.insert(touched.start, map);
        Ok(())
    }

    pub(crate) fn unmap(&mut self, first: u64, size: u64) -> Result<(), Error> {
        let (last, touched) = self.overlapping(first, size)?;
        let is_whole = |map: &Map| first <= map.first && map.last <= last;
        let are_whole = self.maps[touched.clone()].iter().all(is_whole);
        require(are_whole, "the range covers only part of a map")?;
        self.maps.drain(touched);
        Ok(())
    }

    pub(crate) fn unmap_all(&mut self) {
        if self.survey.is_none() {
            self.maps.clear();
        }
    }

    /// The map that holds `address`, and how many of the `length` bytes from there are in it.
    #[inline]
    fn find(&self, address: u64, length: usize) -> Result<(&Map, usize), Unreachable> {
        let index = self.maps.partition_point(|map| map.last < address);
        let map = self.maps.get(index).filter(|map| map.first <= address);
        let map = map.ok_or(Why::Unmapped.at(address))?;
        if let Place::Direct(direct) = &map.place {
            self.recent.set(index);
            (self.recent_bias).set(direct.host_address().wrapping_sub(map.first as usize));
        }
        let room = (map.last - address).saturating_add(1);
        Ok((map, room.min(length as u64) as usize))
    }

    /// The short way to a range: it is in the recent map, and no recording has to see it.
    #[inline(always)]
    fn at_hand(&self, address: u64, length: usize, intent: Intent) -> Option<(&Direct, u64)> {
        let map = self.maps.get(self.recent.get())?;
        let (Place::Direct(direct), offset) = (&map.place, address.wrapping_sub(map.first)) else {
            return None;
        };
        let is_allowed = map.writable || matches!(intent, Intent::Read);
        (is_allowed && self.tap.is_none() && direct.holds(offset, length))
            .then_some((direct, offset))
    }

    /// Starts to fetch `lines` cache lines from `address`, on the guess that the recent map has them.
    #[inline(always)]
    pub(crate) fn prefetch(&self, address: u64, lines: usize, intent: Intent) {
        let start = (address as usize).wrapping_add(self.recent_bias.get());
        cache::prefetch_lines(start, lines, intent);
    }

    /// How many of the first `words`, each an address and a value, are sure to be as given.
    /// A recording needs real reads, so then none is.
    #[inline(always)]
    pub(crate) fn count_unchanged(&self, mut words: impl Iterator<Item = (u64, u32)>) -> usize {
        let is_unchanged = |&(address, value): &(u64, u32)| {
            self.tap.is_none() && self.read_u32(address).is_ok_and(|found| found == value)
        };
        if words.next().filter(is_unchanged).is_none() {
            return 0;
        }
        let Some(Map {
            first,
            place: Place::Direct(direct),
            ..
        }) = self.maps.get(self.recent.get())
        else {
            return 1;
        };
        1 + direct
            .count_unchanged(words.map(|(address, value)| (address.wrapping_sub(*first), value)))
    }

    /// Visits each map of a range, with the offset in the map and the part of the range.
    #[inline]
    fn walk(
        &self,
        address: u64,
        length: usize,
        mut visit: impl FnMut(&Map, u64, Range<usize>) -> Result<(), Why>,
    ) -> Result<(), Unreachable> {
        let mut done = 0;
        while done < length {
            let next = (address.checked_add(done as u64)).ok_or(Why::Unmapped.at(address))?;
            let (map, count) = self.find(next, length - done)?;
            visit(map, next - map.first, done..done + count).map_err(|why| why.at(next))?;
            done += count;
        }
        Ok(())
    }

    /// Checks that a range is mapped, without touching it.
    pub(crate) fn probe(&self, address: u64, length: usize) -> Result<(), Unreachable> {
        let probe = || {
            self.walk(address, length, |map, _, _| match map.place {
                Place::Absent => Err(Why::Unshared),
                _ => Ok(()),
            })
        };
        match &self.tap {
            None => probe(),
            Some(tap) => tap.borrow_mut().probe(address, length, probe),
        }
    }

    /// An aligned read of 4 or 8 bytes is atomic, and later reads stay behind it.
    #[inline(always)]
    pub(crate) fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        match self.at_hand(address, into.len(), Intent::Read) {
            Some((direct, offset)) => direct.read(offset, into).map_err(|why| why.at(address)),
            None => self.read_anywhere(address, into),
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
        match self
            .tap
            .as_ref()
            .and_then(|tap| tap.borrow().recall(address, into))
        {
            Some(outcome) => outcome,
            None => self.read_maps(address, into),
        }
    }

    #[inline]
    fn read_maps(&self, address: u64, into: &mut [u8]) -> Result<(), Unreachable> {
        self.walk(address, into.len(), |map, offset, part| match &map.place {
            Place::Direct(direct) => direct.read(offset, &mut into[part]),
            Place::Process(process) => process.read(offset, &mut into[part]),
            Place::Absent => Err(Why::Unshared),
        })
    }

    #[inline(always)]
    pub(crate) fn read_u32(&self, address: u64) -> Result<u32, Unreachable> {
        let mut bytes = [0; 4];
        self.read(address, &mut bytes)?;
        Ok(u32::from_be_bytes(bytes))
    }

    /// The end lands last and at once: 8 or 4 bytes if they are aligned, or else 1.
    #[inline(always)]
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Unreachable> {
        match self.at_hand(address, bytes.len(), Intent::Write) {
            Some((direct, offset)) => direct.write(offset, bytes).map_err(|why| why.at(address)),
            None => self.write_anywhere(address, bytes),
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
        let quickly = (self.at_hand(address, 8 * N, Intent::Write))
            .and_then(|(direct, offset)| direct.write_words(offset, words));
        match quickly {
            Some(outcome) => outcome.map_err(|why| why.at(address)),
            None => self.write_anywhere(address, words.map(u64::to_ne_bytes).as_flattened()),
        }
    }

    #[cold]
    fn write_anywhere(&self, address: u64, bytes: &[u8]) -> Result<(), Unreachable> {
        match &self.tap {
            None => self.write_maps(address, bytes),
            Some(tap) => {
                (tap.borrow_mut()).write(address, bytes, &|| self.write_maps(address, bytes))
            }
        }
    }

    #[inline]
    fn write_maps(&self, address: u64, bytes: &[u8]) -> Result<(), Unreachable> {
        self.walk(address, bytes.len(), |map, offset, part| match &map.place {
            _ if !map.writable => Err(Why::ReadOnly),
            Place::Direct(direct) => direct.write(offset, &bytes[part]),
            Place::Process(process) => process.write(offset, &bytes[part]),
            Place::Absent => Err(Why::Unshared),
        })
    }
}

/// How many bytes at the end of a write land together.
#[inline]
fn tail_length(address: u64, length: usize) -> usize {
    match (address.wrapping_add(length as u64), length) {
        (end, 8..) if end % 8 == 0 => 8,
        (end, 4..) if end % 4 == 0 => 4,
        _ => length.min(1),
    }
}
