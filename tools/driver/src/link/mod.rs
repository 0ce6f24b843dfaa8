//! The ways to reach an adapter.

mod local;
mod memfd;
mod socket;

use std::io;
use std::os::fd::BorrowedFd;

use ehca_device::{Adapter, Bar, Subnet};
use ehca_mmio::bar0::{r3, r4};
use ehca_mmio::hypercall::{Opcode, ReturnCode};

pub use local::{Clock, LocalLink};
pub use socket::SocketLink;

use crate::DmaMemory;

/// Where a process's ordinary memory appears among DMA addresses, and how much of it.
const PROCESS_BASE: u64 = 1 << 56;
pub(crate) const PROCESS_SIZE: u64 = 1 << 48;

/// What a guest can do to one adapter. A link starts with its adapter freshly reset.
pub trait Link: Send + Sync + 'static {
    /// Loads a register. The value is in the CPU's byte order.
    fn load(&self, bar: Bar, offset: u64) -> io::Result<u64>;

    /// Stores to a register.
    fn store(&self, bar: Bar, offset: u64, value: u64) -> io::Result<()>;

    /// Gives at least `length` bytes of zeroed memory that the adapter can reach. `length` is a
    /// multiple of 4096. The driver divides it up, and makes use of any excess.
    fn allocate(&self, length: usize) -> io::Result<DmaMemory>;

    /// Makes the first `vectors` interrupt vectors signal `eventfd`. If this fails with
    /// [`io::ErrorKind::Unsupported`], as it does by default, the driver polls for events.
    fn route_interrupts(&self, vectors: u16, eventfd: BorrowedFd<'_>) -> io::Result<()> {
        let _ = (vectors, eventfd);
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes a hypercall with r4 to r12, by default through BAR0's mailbox. The driver makes one at a time.
    fn hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<(ReturnCode, [u64; 9])> {
        let registers = || (r4::OFFSET..).step_by(8);
        for (value, offset) in args.into_iter().zip(registers()) {
            self.store(Bar::Control, offset, value)?;
        }
        self.store(Bar::Control, r3::OFFSET, opcode.0)?;
        let code = ReturnCode(self.load(Bar::Control, r3::OFFSET)?.cast_signed());
        let mut outputs = [0; 9];
        for (output, offset) in outputs.iter_mut().zip(registers()) {
            *output = self.load(Bar::Control, offset)?;
        }
        Ok((code, outputs))
    }

    /// Makes a hypercall that need only take effect before the next one. A link that does not wait for
    /// the answer gives `None`.
    #[doc(hidden)]
    fn queue_hypercall(&self, opcode: Opcode, args: [u64; 9]) -> io::Result<Option<ReturnCode>> {
        Ok(Some(self.hypercall(opcode, args)?.0))
    }

    /// Lets the adapter reach this process's ordinary memory, and gives the DMA address of the
    /// process's address 0. After one success the driver does not call it again.
    ///
    /// # Safety
    /// The adapter can then write to any byte of the process. For as long as the link lasts, whatever is
    /// given to the adapter must name ordinary memory only where no Rust reference forbids that access. This
    /// covers hypercalls, registers and queue entries, though the functions that pass them are safe.
    unsafe fn expose_process(&self) -> io::Result<u64> {
        #[expect(
            deprecated,
            reason = "links that were written for it implement only that"
        )]
        self.map_process()
    }

    /// The same as [`Self::expose_process`], which calls it by default.
    #[deprecated(note = "it lets safe code write anywhere in the process; call `expose_process`")]
    fn map_process(&self) -> io::Result<u64> {
        let message = "this link cannot reach ordinary memory";
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

    /// The adapter, if it is in this process.
    fn adapter(&self) -> Option<&Adapter> {
        None
    }

    /// The subnet, if nothing moves unless the driver steps it while it waits.
    fn virtual_time(&self) -> Option<&Subnet> {
        None
    }
}
