//! Which DMA address is where.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use vm_memory::{GuestAddressSpace, GuestMemoryBackend, MmapRegion};

use super::access::{Unreachable, Why};
use super::copier::Copier;
use super::direct::{Direct, Writable};
use super::dirty::DirtyLog;
use super::mapping::FileWindow;
use super::process::Process;
use crate::error::{Error, require};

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
    /// Part of a file that is mapped already, from this offset of the file.
    #[doc(hidden)]
    Window(FileWindow, u64),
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

pub(super) enum Place {
    Direct(Direct),
    Process(Process),
    Absent,
}

pub(super) struct Map {
    pub(super) first: u64,
    last: u64,
    pub(super) place: Place,
}

/// Gives the ranges that a VMM's address space has now.
type Survey = Box<dyn Fn() -> Vec<Map> + Send>;

#[derive(Default)]
pub(super) struct Maps {
    /// By ascending address, and disjoint.
    maps: Vec<Map>,
    /// The direct map that was last found, or null. It points into `maps`, so a change there clears it.
    recent: AtomicPtr<Direct>,
    /// The same, but null while writes are held back that no other may pass.
    recent_to_write: AtomicPtr<Direct>,
    /// Its first DMA address, and what turns a DMA address in it into a host address.
    recent_first: Cell<u64>,
    recent_bias: Cell<usize>,
    /// `recent` stays null, so that every access takes the slow path, where a recording sees it.
    bypasses_recent: bool,
    is_holding: Cell<bool>,
    pub(super) copier: Option<Copier>,
    survey: Option<Survey>,
    pub(super) log: Option<Arc<DirtyLog>>,
}

impl Maps {
    pub(super) fn of_address_space<S>(space: S) -> Self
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

    /// The only way to change the maps.
    fn maps_mut(&mut self) -> &mut Vec<Map> {
        (self.recent, self.recent_to_write) = Default::default();
        &mut self.maps
    }

    pub(super) fn set_bypasses_recent(&mut self, bypasses_recent: bool) {
        self.bypasses_recent = bypasses_recent;
        (self.recent, self.recent_to_write) = Default::default();
    }

    #[inline]
    pub(super) fn set_holding(&self, is_holding: bool) {
        self.is_holding.set(is_holding);
        self.allow_writes();
    }

    #[inline]
    fn allow_writes(&self) {
        let direct = match self.is_holding.get() {
            true => std::ptr::null_mut(),
            false => self.recent.load(Ordering::Relaxed),
        };
        self.recent_to_write.store(direct, Ordering::Relaxed);
    }

    pub(super) fn refresh(&mut self) {
        if let Some(maps) = self.survey.as_ref().map(|survey| survey()) {
            *self.maps_mut() = maps;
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

    pub(super) fn map(&mut self, first: u64, size: u64, backing: Backing) -> Result<(), Error> {
        let (last, touched) = self.overlapping(first, size)?;
        require(touched.is_empty(), "the range overlaps one that is mapped")?;
        let mut place = match backing {
            Backing::File {
                file,
                offset,
                writable,
            } => Place::Direct(Direct::of_file(&file, offset, size, writable)?),
            #[expect(deprecated, reason = "only making it in safe code is")]
            Backing::Process { pid, address } => {
                Place::Process(Process::by_pid(pid, address, size)?)
            }
            Backing::ProcessFile { file, address } => {
                Place::Process(Process::by_file(file, address, size)?)
            }
            Backing::Mapped(region) => Place::Direct(Direct::of_mapped(region, size)?),
            Backing::Window(window, offset) => {
                Place::Direct(Direct::of_window(window, offset, size)?)
            }
            Backing::Absent => Place::Absent,
        };
        if let Place::Direct(direct) = &mut place {
            direct.set_log(first, self.log.clone());
        }
        let map = Map { first, last, place };
        self.maps_mut().insert(touched.start, map);
        Ok(())
    }

    pub(super) fn unmap(&mut self, first: u64, size: u64) -> Result<(), Error> {
        let (last, touched) = self.overlapping(first, size)?;
        let is_whole = |map: &Map| first <= map.first && map.last <= last;
        let are_whole = self.maps[touched.clone()].iter().all(is_whole);
        require(are_whole, "the range covers only part of a map")?;
        self.maps_mut().drain(touched);
        Ok(())
    }

    pub(super) fn set_log(&mut self, log: Option<Arc<DirtyLog>>) {
        for map in self.maps_mut() {
            if let Place::Direct(direct) = &mut map.place {
                direct.set_log(map.first, log.clone());
            }
        }
        self.log = log;
    }

    pub(super) fn unmap_all(&mut self) {
        self.copier = None;
        if self.survey.is_none() {
            self.maps_mut().clear();
        }
    }

    /// The map that holds `address`, and how many of the `length` bytes from there are in it.
    #[inline]
    pub(super) fn find(&self, address: u64, length: usize) -> Result<(&Map, usize), Unreachable> {
        let index = self.maps.partition_point(|map| map.last < address);
        let map = self.maps.get(index).filter(|map| map.first <= address);
        let map = map.ok_or(Why::Unmapped.at(address))?;
        if let (Place::Direct(direct), false) = (&map.place, self.bypasses_recent) {
            (self.recent).store(std::ptr::from_ref(direct).cast_mut(), Ordering::Relaxed);
            self.allow_writes();
            self.recent_first.set(map.first);
            (self.recent_bias).set(direct.host_address().wrapping_sub(map.first as usize));
        }
        let room = (map.last - address).saturating_add(1);
        Ok((map, room.min(length as u64) as usize))
    }

    /// The direct map that was last found, and the offset that `address` would have in it.
    #[inline]
    pub(super) fn recent(&self, address: u64) -> Option<(&Direct, u64)> {
        // SAFETY: `find` took the pointer from `maps`, which have not changed since, or it would be null.
        let direct = unsafe { self.recent.load(Ordering::Relaxed).as_ref() }?;
        Some((direct, address.wrapping_sub(self.recent_first.get())))
    }

    /// A range of that map, unless writes are held back.
    #[inline(always)]
    pub(super) fn recent_writable(&self, address: u64, length: usize) -> Option<Writable<'_>> {
        // SAFETY: the pointer is null or equal to `self.recent`, so the reasoning in `recent` holds.
        let direct = unsafe { self.recent_to_write.load(Ordering::Relaxed).as_ref() }?;
        direct.writable(address.wrapping_sub(self.recent_first.get()), length)
    }

    /// Where `address` is in our address space, if it is in the recent map. Otherwise it is nonsense.
    #[inline]
    pub(super) fn guess_host_address(&self, address: u64) -> usize {
        (address as usize).wrapping_add(self.recent_bias.get())
    }

    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Unreachable> {
        self.walk(address, bytes.len(), |map, offset, part| match &map.place {
            Place::Direct(direct) => match direct.writable(offset, part.len()) {
                Some(range) => range.write(&bytes[part]),
                None => Err(direct.refusal()),
            },
            Place::Process(process) => {
                let written = process.write(offset, &bytes[part.clone()]);
                if let Some(log) = &self.log {
                    log.mark(map.first + offset, part.len());
                }
                written
            }
            Place::Absent => Err(Why::Unshared),
        })
    }

    /// Visits each map of a range, with the offset in the map and the part of the range.
    #[inline]
    pub(super) fn walk(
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
}
