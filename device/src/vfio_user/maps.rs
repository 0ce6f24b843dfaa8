//! One client's DMA maps: their limits, and the checks before the server touches a process.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;

use rustix::fs::{PROC_SUPER_MAGIC, fstatfs};
use rustix::io::Errno;
use rustix::net::UCred;
use rustix::process::{PidfdFlags, geteuid, pidfd_open};
use vfio_bindings::bindings::vfio::{
    VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE, VFIO_DMA_UNMAP_FLAG_ALL,
};

use super::protocol::{MAP_BY_MMAP, Map, ProcessMap, Refusal, Unmap};
use super::sharing::SharingCheck;
use super::windows::{Place, Windows};
use crate::lock;
use crate::memory::read_process_word;
use crate::{Adapter, Backing, Error};

/// The protocol's default.
pub(super) const MAX_MAPS: usize = 65535;
/// Once a client has so many mappings, its small maps share [`Windows`].
const OWN_MAPPINGS: u64 = 1024;

/// What maps take from the server's process.
#[derive(Clone, Copy, Default)]
struct Usage {
    mappings: u64,
    bytes: u64,
    descriptors: u64,
}

const CLIENT_LIMIT: Usage = Usage {
    mappings: 4096,
    bytes: 4 << 40,
    descriptors: 16,
};

/// Half of Linux's default `vm.max_map_count` and a quarter of the address space, so that the
/// server can always allocate.
const PROCESS_LIMIT: Usage = Usage {
    mappings: 32768,
    bytes: 32 << 40,
    descriptors: u64::MAX,
};

static PROCESS_USAGE: Mutex<Usage> = Mutex::new(Usage {
    mappings: 0,
    bytes: 0,
    descriptors: 0,
});

impl Usage {
    fn plus(self, cost: Self, limit: Self, whose: &str) -> Result<Self, Refusal> {
        let add = |used: u64, more, limit, what| {
            let sum = used.checked_add(more).filter(|&sum| sum <= limit);
            sum.ok_or_else(|| {
                Refusal::new(Errno::NOSPC, format!("{whose} may have {limit} {what}"))
            })
        };
        Ok(Self {
            mappings: add(self.mappings, cost.mappings, limit.mappings, "mapped files")?,
            bytes: add(self.bytes, cost.bytes, limit.bytes, "bytes of mapped files")?,
            descriptors: add(
                self.descriptors,
                cost.descriptors,
                limit.descriptors,
                "maps of /proc/PID/mem",
            )?,
        })
    }

    fn of_mapping(bytes: u64) -> Self {
        Self {
            mappings: 1,
            bytes,
            descriptors: 0,
        }
    }

    fn release(&mut self, cost: Self) {
        self.mappings -= cost.mappings;
        self.bytes -= cost.bytes;
        self.descriptors -= cost.descriptors;
    }
}

struct Entry {
    last: u64,
    cost: Usage,
    window: Option<Place>,
}

pub(super) struct Maps {
    adapter: Adapter,
    /// By first address.
    entries: BTreeMap<u64, Entry>,
    windows: Windows,
    pub(super) sharing: SharingCheck,
    usage: Usage,
    /// Readable once the process that is mapped by its pid has ended, and the pid may be reused.
    pub(super) process: Option<OwnedFd>,
    has_had_copier: bool,
}

impl Maps {
    pub(super) fn new(adapter: Adapter) -> Self {
        Self {
            adapter,
            entries: BTreeMap::new(),
            windows: Windows::default(),
            sharing: SharingCheck::default(),
            usage: Usage::default(),
            process: None,
            has_had_copier: false,
        }
    }

    pub(super) fn map(&mut self, map: Map, file: Option<File>) -> Result<(), Refusal> {
        if map.flags & !(VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE | MAP_BY_MMAP) != 0 {
            return Err(Refusal::new(Errno::NOTSUP, "unknown map flags"));
        }
        let Some(file) = file else {
            if map.flags & MAP_BY_MMAP != 0 {
                return Err(Refusal::invalid("the mmap flag needs a descriptor"));
            }
            return self.insert(map.address, map.size, Backing::Absent, Usage::default());
        };
        self.sharing.note_map(&file, map);
        let writable = map.flags & VFIO_DMA_MAP_FLAG_WRITE != 0;
        if self.usage.mappings >= OWN_MAPPINGS
            && let Some(place) = self.windows.place(&file, map, writable)
        {
            return self.map_in_window(map, &file, place);
        }
        let backing = Backing::File {
            file,
            offset: map.offset,
            writable,
        };
        self.insert(map.address, map.size, backing, Usage::of_mapping(map.size))
    }

    fn map_in_window(&mut self, map: Map, file: &File, place: Place) -> Result<(), Refusal> {
        let is_new = !self.windows.is_open(place);
        let cost = match is_new {
            true => Usage::of_mapping(Windows::SIZE),
            false => Usage::default(),
        };
        let window = self.windows.find_or_map(file, place).map_err(refusal)?;
        let backing = Backing::Window(window.clone(), map.offset);
        self.insert(map.address, map.size, backing, cost)?;
        self.windows.enter(place, window);
        // Whichever map leaves the window last gives its cost back.
        (self.entries.entry(map.address))
            .and_modify(|entry| (entry.cost, entry.window) = (Usage::default(), Some(place)));
        Ok(())
    }

    /// Maps memory through the client's own `/proc/PID/mem`, which grants only what the client has.
    pub(super) fn map_process_file(&mut self, map: ProcessMap, file: File) -> Result<(), Refusal> {
        // Other files under /proc can block, or act with the rights of whoever writes.
        let name = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
        if !name.is_ok_and(|name| name.ends_with("mem"))
            || !fstatfs(&file).is_ok_and(|system| system.f_type == PROC_SUPER_MAGIC)
        {
            return Err(Refusal::invalid("the descriptor is not a /proc/PID/mem"));
        }
        let address = map.own_address;
        let cost = Usage {
            descriptors: 1,
            ..Usage::default()
        };
        self.insert(
            map.address,
            map.size,
            Backing::ProcessFile { file, address },
            cost,
        )
    }

    /// Maps the memory of the process that connected, if it runs as our user.
    ///
    /// The kernel's record of the peer may be stale, so the process with that pid must also hold
    /// the challenge, which went only down this connection.
    pub(super) fn map_process(
        &mut self,
        map: ProcessMap,
        peer: Option<UCred>,
        challenge: u64,
    ) -> Result<(), Refusal> {
        let denied = |reason: &str| Refusal::new(Errno::PERM, reason);
        let peer = peer
            .filter(|peer| peer.uid == geteuid())
            .ok_or_else(|| denied("only a process of the server's user can be mapped by pid"))?;
        let pid = peer.pid.as_raw_pid();
        if self.process.is_none() {
            let process = pidfd_open(peer.pid, PidfdFlags::empty())
                .map_err(|_| denied("the server cannot watch the client's process"))?;
            if read_process_word(pid, map.proof_address) != Some(challenge) {
                return Err(denied(
                    "the server cannot read the challenge from the client",
                ));
            }
            self.process = Some(process);
        }
        let address = map.own_address;
        self.insert(
            map.address,
            map.size,
            // SAFETY: the client has asked for this, under the contract of `Client::expose_process`. The
            // challenge has shown that the pid is its own.
            unsafe { Backing::process(pid, address) },
            Usage::default(),
        )
    }

    /// Says whether the thread at `desk` will be used.
    pub(super) fn attach_copier(
        &mut self,
        peer: Option<UCred>,
        desk: Option<File>,
    ) -> Result<bool, Refusal> {
        let desk = desk.ok_or_else(|| Refusal::invalid("a copier needs a descriptor"))?;
        let peer = peer.filter(|_| self.process.is_some() && !self.has_had_copier);
        let rule = "only a process that is mapped by its pid may have a copier, and only one";
        let pid = peer.ok_or_else(|| Refusal::invalid(rule))?.pid.as_raw_pid();
        self.has_had_copier = true;
        let fabric = &mut self.adapter.subnet().lock().fabric;
        Ok(fabric.with(self.adapter.index(), |hca, _| {
            hca.memory.attach_copier(pid, &desk)
        }))
    }

    fn insert(
        &mut self,
        address: u64,
        size: u64,
        backing: Backing,
        cost: Usage,
    ) -> Result<(), Refusal> {
        let last = size
            .checked_sub(1)
            .and_then(|rest| address.checked_add(rest));
        let last = last.ok_or_else(|| Refusal::invalid("the range is empty or wraps around"))?;
        if self.overlaps(address, last) {
            let reason = "the range overlaps one that is mapped";
            return Err(Refusal::new(Errno::EXIST, reason));
        }
        if self.entries.len() == MAX_MAPS {
            let reason = format!("a client may have {MAX_MAPS} maps");
            return Err(Refusal::new(Errno::NOSPC, reason));
        }
        let usage = self.usage.plus(cost, CLIENT_LIMIT, "a client")?;
        let mut shared = lock(&PROCESS_USAGE);
        let total = shared.plus(cost, PROCESS_LIMIT, "all clients together")?;
        self.adapter.map(address, size, backing).map_err(refusal)?;
        (self.usage, *shared) = (usage, total);
        let window = None;
        self.entries.insert(address, Entry { last, cost, window });
        Ok(())
    }

    fn overlaps(&self, first: u64, last: u64) -> bool {
        (self.entries.range(..=last).next_back()).is_some_and(|(_, entry)| entry.last >= first)
    }

    pub(super) fn unmap(&mut self, unmap: Unmap) -> Result<(), Refusal> {
        match (unmap.flags, unmap.address, unmap.size) {
            // The specification wants an exact match. But behind a virtual IOMMU, QEMU unmaps whole
            // address spaces, mapped or not, as the kernel's VFIO lets it.
            (0, address, size @ 1..) => {
                if !self.overlaps(address, address.saturating_add(size - 1)) {
                    log::debug!("nothing is mapped in {size:#x} bytes at {address:#x}");
                }
                self.adapter
                    .unmap(address, size)
                    .map_err(Refusal::invalid)?;
                self.forget(address, address.saturating_add(size - 1));
            }
            (VFIO_DMA_UNMAP_FLAG_ALL, 0, 0) => self.unmap_all(),
            _ => {
                return Err(Refusal::invalid(
                    "unknown unmap flags, or a bad range for them",
                ));
            }
        }
        Ok(())
    }

    fn unmap_all(&mut self) {
        self.adapter.unmap_all();
        self.forget(0, u64::MAX);
    }

    fn forget(&mut self, first: u64, last: u64) {
        for (_, entry) in self.entries.extract_if(first..=last, |_, _| true) {
            let cost = match entry.window.is_some_and(|place| self.windows.leave(place)) {
                true => Usage::of_mapping(Windows::SIZE),
                false => entry.cost,
            };
            self.usage.release(cost);
            lock(&PROCESS_USAGE).release(cost);
        }
    }
}

impl Drop for Maps {
    fn drop(&mut self) {
        self.unmap_all();
    }
}

fn refusal(error: Error) -> Refusal {
    match &error {
        Error::Map(cause) if Errno::from_io_error(cause) == Some(Errno::NOMEM) => Refusal::new(
            Errno::NOMEM,
            "the server has reached its limit on memory (ulimit -v)",
        ),
        _ => Refusal::invalid(error),
    }
}
