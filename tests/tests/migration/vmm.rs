//! A small VMM: one guest's memory, and a vfio-user connection that it can move elsewhere.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use ehca_device::vfio_user::{Server, ServerThread, adapter_socket};
use ehca_device::{Bar, Subnet};
use ehca_driver::{DmaAddresses, DmaMemory, Link};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use tempfile::TempDir;
use vm_memory::{FileOffset, MmapRegion};

use crate::raw::*;

pub(crate) const MEMORY: usize = 32 << 20;
pub(crate) const PAGE: usize = 4096;

pub(crate) const RESET: u16 = 13;
pub(crate) const FEATURE: u16 = 16;
pub(crate) const DATA_READ: u16 = 17;
pub(crate) const DATA_WRITE: u16 = 18;
pub(crate) const GET: u32 = 1 << 16;
pub(crate) const SET: u32 = 1 << 17;
pub(crate) const PROBE: u32 = 1 << 18;
pub(crate) const STATE: u32 = 2;
pub(crate) const STOP: u32 = 1;
pub(crate) const RUNNING: u32 = 2;
pub(crate) const STOP_COPY: u32 = 3;
pub(crate) const RESUMING: u32 = 4;

/// A server with three adapters.
pub(crate) struct Served {
    pub(crate) subnet: Subnet,
    _thread: ServerThread,
    directory: TempDir,
}

impl Served {
    pub(crate) fn new(subnet: Subnet) -> Self {
        let (directory, mut server) = (TempDir::new().unwrap(), Server::new(&subnet).unwrap());
        for index in 0..3 {
            server.serve(adapter_socket(&directory, index)).unwrap();
        }
        Self {
            subnet,
            _thread: server.spawn().unwrap(),
            directory,
        }
    }

    pub(crate) fn socket(&self, index: usize) -> PathBuf {
        adapter_socket(&self.directory, index)
    }
}

pub(crate) fn state_request(state: u32) -> Vec<u8> {
    words(&[16, SET | STATE, state, 0])
}

impl Raw {
    pub(crate) fn feature(&self, flags: u32, data: &[u8]) -> Result<Vec<u8>, i32> {
        let request = [&words(&[2 << 20, flags]), data].concat();
        Ok(self.call(FEATURE, &request, &[])?.split_off(8))
    }

    pub(crate) fn state(&self) -> u32 {
        let data = self.feature(GET | STATE, &[]).unwrap();
        u32::from_ne_bytes(data.as_chunks().0[0])
    }

    pub(crate) fn enter(&self, state: u32) -> Result<(), i32> {
        let request = state_request(state);
        assert_eq!(self.call(FEATURE, &request, &[])?, request);
        Ok(())
    }

    pub(crate) fn save(&self) -> Vec<u8> {
        self.enter(STOP_COPY).unwrap();
        let mut saved = Vec::new();
        loop {
            let reply = self.call(DATA_READ, &words(&[1008, 1000]), &[]).unwrap();
            let size = reply.len() as u32 - 8;
            assert_eq!(reply[..8], words(&[size + 8, size]));
            saved.extend(&reply[8..]);
            if size < 1000 {
                return saved;
            }
        }
    }

    pub(crate) fn write_state(&self, piece: &[u8]) -> Result<Vec<u8>, i32> {
        let request = [&words(&[8, piece.len() as u32]), piece].concat();
        self.call(DATA_WRITE, &request, &[])
    }

    pub(crate) fn restore(&self, saved: &[u8]) -> Result<(), i32> {
        self.enter(RESUMING)?;
        for piece in saved.chunks(777) {
            self.write_state(piece)?;
        }
        self.enter(STOP)
    }

    pub(crate) fn start_logging(&self) {
        let control = |page_size| longs(&[page_size, 0]);
        assert_eq!(self.feature(SET | 6, &control(1)), Ok(control(4096)));
    }

    /// The numbers of the pages that have been written since the last call.
    pub(crate) fn dirty_pages(&self) -> Vec<usize> {
        let range = longs(&[0, MEMORY as u64, PAGE as u64]);
        let reply = self.feature(GET | 8, &range).unwrap();
        let (echo, bitmap) = reply.split_at(range.len());
        assert_eq!((echo, bitmap.len()), (&range[..], MEMORY / PAGE / 8));
        let word = |page: usize| u64::from_ne_bytes(bitmap.as_chunks().0[page / 64]);
        ((0..MEMORY / PAGE).filter(|&page| word(page) >> (page % 64) & 1 != 0)).collect()
    }
}

/// Where a guest is.
pub(crate) struct Host {
    pub(crate) raw: Raw,
    memory: File,
}

impl Host {
    pub(crate) fn new(socket: &Path) -> Self {
        let (raw, memory) = (Raw::open(socket), memfd(MEMORY as u64));
        (raw.call(MAP, &map(0, MEMORY as u64, 0), &[memory.as_fd()])).unwrap();
        Self { raw, memory }
    }

    pub(crate) fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        (self.memory.read_exact_at(&mut bytes, offset as u64)).unwrap();
        bytes
    }

    pub(crate) fn copy_to(&self, target: &Self, offset: usize, length: usize) {
        let bytes = self.read(offset, length);
        (target.memory.write_all_at(&bytes, offset as u64)).unwrap();
    }
}

pub(crate) struct Machine {
    host: Mutex<Host>,
    /// The guest's view of its memory.
    view: Arc<MmapRegion>,
    used: AtomicUsize,
}

impl Machine {
    pub(crate) fn new(socket: &Path) -> Arc<Self> {
        let host = Host::new(socket);
        let file = FileOffset::new(host.memory.try_clone().unwrap(), 0);
        Arc::new(Self {
            host: Mutex::new(host),
            view: Arc::new(MmapRegion::from_file(file, MEMORY).unwrap()),
            used: AtomicUsize::new(PAGE),
        })
    }

    pub(crate) fn host(&self) -> MutexGuard<'_, Host> {
        self.host.lock().unwrap()
    }

    /// Lets the guest go on with another host's memory and adapter, and gives the host that it has left.
    pub(crate) fn move_to(&self, target: Host) -> Host {
        let (start, access) = (
            self.view.as_ptr().cast(),
            ProtFlags::READ | ProtFlags::WRITE,
        );
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the range is our own mapping, which the driver reaches only through pointers.
        unsafe { mmap(start, MEMORY, access, flags, &target.memory, 0) }.unwrap();
        std::mem::replace(&mut self.host(), target)
    }
}

fn region(bar: Bar, offset: u64) -> Vec<u8> {
    access(if bar == Bar::Control { 0 } else { 2 }, offset, 8)
}

impl Link for Machine {
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64> {
        let reply = self.host().raw.call(READ, &region(bar, offset), &[]);
        Ok(u64::from_be_bytes(reply.unwrap().as_chunks().0[2]))
    }

    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        let request = [&region(bar, offset), &value.to_be_bytes()[..]].concat();
        self.host().raw.call(WRITE, &request, &[]).unwrap();
        Ok(())
    }

    fn allocate(&self, length: usize) -> io::Result<DmaMemory> {
        let offset = self.used.fetch_add(length, Ordering::Relaxed);
        assert!(offset + length <= MEMORY);
        let start = NonNull::new(self.view.as_ptr().wrapping_add(offset)).unwrap();
        let addresses = DmaAddresses::Run(offset as u64);
        // SAFETY: these are whole pages of the view, which is kept, and each is given out once.
        Ok(unsafe { DmaMemory::new(start, length, addresses, Arc::clone(&self.view)) })
    }
}
