//! A link that can be closed while the driver still holds it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ehca_driver::{Bar, DmaMemory, Link};
use ehca_mmio::hypercall::{Opcode, ReturnCode};

/// A script may have freed, broken or halted anything behind the driver's back, so the driver's own
/// tidying up could be reported as mistakes. Once this is closed, the driver finds the adapter gone instead.
pub(crate) struct ClosableLink {
    link: Box<dyn Link>,
    closed: AtomicBool,
}

impl ClosableLink {
    pub(crate) fn new(link: impl Link) -> Arc<Self> {
        Arc::new(Self {
            link: Box::new(link),
            closed: false.into(),
        })
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn reopen(&self) {
        self.closed.store(false, Ordering::Relaxed);
    }

    fn link(&self) -> io::Result<&dyn Link> {
        match self.closed.load(Ordering::Relaxed) {
            true => Err(io::ErrorKind::NotConnected.into()),
            false => Ok(&*self.link),
        }
    }
}

impl Link for ClosableLink {
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64> {
        self.link()?.load(bar, offset)
    }

    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()> {
        self.link()?.store(bar, offset, value)
    }

    fn allocate(&self, length: usize) -> io::Result<DmaMemory> {
        self.link()?.allocate(length)
    }

    fn route_interrupts(&self, vectors: u16, eventfd: BorrowedFd<'_>) -> io::Result<()> {
        self.link()?.route_interrupts(vectors, eventfd)
    }

    fn hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<(ReturnCode, [u64; 9])> {
        self.link()?.hypercall(opcode, args)
    }
}
