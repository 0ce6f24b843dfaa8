//! An adapter in this process.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use ehca_device::{Adapter, Backing, Bar, Memory, Subnet};
use ehca_mmio::hypercall::{Opcode, ReturnCode};

use super::memfd::Memfds;
use super::{Link, PROCESS_BASE, PROCESS_SIZE};
use crate::{DmaMemory, lock};

/// What moves an in-process subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clock {
    /// Waiting steps the subnet and jumps to its next timer. Runs repeat exactly, and a timeout
    /// costs no real time. A wait that only another thread could end times out at once.
    Virtual,
    /// Something else steps it, such as a [`Runner`](ehca_device::Runner).
    Real,
}

/// A link to a new adapter on a subnet in this process.
pub struct LocalLink {
    adapter: Adapter,
    clock: Clock,
    memory: Memfds,
    eventfd: Arc<Mutex<Option<OwnedFd>>>,
}

impl LocalLink {
    /// Attaches an adapter to `subnet`.
    pub fn new(subnet: &Subnet, clock: Clock) -> io::Result<Self> {
        let eventfd = Arc::new(Mutex::new(None));
        let signalled = Arc::clone(&eventfd);
        let raise = move |_vector: u16| {
            if let Some(eventfd) = &*lock(&signalled) {
                // It fails only when the count is full, and then it is readable already.
                let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
            }
        };
        let adapter = subnet.attach(Memory::new(), raise);
        Ok(Self {
            adapter: adapter.map_err(io::Error::other)?,
            clock,
            memory: Memfds::default(),
            eventfd,
        })
    }

    fn map(&self, address: u64, size: u64, backing: Backing) -> io::Result<()> {
        (self.adapter.map(address, size, backing)).map_err(io::Error::other)
    }
}

impl Link for LocalLink {
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64> {
        Ok(self.adapter.load(bar, offset))
    }

    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        self.adapter.store(bar, offset, value);
        Ok(())
    }

    fn allocate(&self, length: usize) -> io::Result<DmaMemory> {
        let adapter = self.adapter.clone();
        self.memory.allocate(
            length,
            // A second mapping would double the page faults and the TLB misses.
            |address, size, _, mapping| {
                self.map(address, size, Backing::Mapped(Arc::clone(mapping)))
            },
            move |address, size| drop(adapter.unmap(address, size)),
        )
    }

    fn route_interrupts(&self, _vectors: u16, eventfd: BorrowedFd<'_>) -> io::Result<()> {
        *lock(&self.eventfd) = Some(eventfd.try_clone_to_owned()?);
        Ok(())
    }

    fn hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<(ReturnCode, [u64; 9])> {
        let reply = self.adapter.hypercall(opcode, args);
        Ok((reply.code, reply.outputs))
    }

    fn map_process(&self) -> io::Result<u64> {
        let pid = std::process::id().cast_signed();
        // SAFETY: the caller of `Link::expose_process` promises it. Calling this method directly skips that
        // promise, which is why it is deprecated.
        let backing = unsafe { Backing::process(pid, 0) };
        self.map(PROCESS_BASE, PROCESS_SIZE, backing)?;
        Ok(PROCESS_BASE)
    }

    fn adapter(&self) -> Option<&Adapter> {
        Some(&self.adapter)
    }

    fn virtual_time(&self) -> Option<&Subnet> {
        (self.clock == Clock::Virtual).then(|| self.adapter.subnet())
    }
}
