//! Protection domains, and the objects that are made in one.

use crate::{
    Buffer, Context, Cq, FastRegion, Paging, Qp, QpOptions, Region, Result, Rights, Srq,
    Type2Window, Window,
};

/// A protection domain. To an eHCA it is only a number that regions and queues must agree on.
#[derive(Clone)]
pub struct Pd {
    context: Context,
    number: u32,
}

impl Pd {
    pub(crate) fn new(context: Context, number: u32) -> Self {
        Self { context, number }
    }

    /// Allocates and registers zeroed memory, with every right, in 4 KiB pages.
    pub fn allocate(&self, length: usize) -> Result<Buffer> {
        self.allocate_with(length, Rights::all(), Paging::default())
    }

    /// Allocates and registers zeroed memory.
    pub fn allocate_with(&self, length: usize, rights: Rights, paging: Paging) -> Result<Buffer> {
        Buffer::new(self, length, rights, paging)
    }

    /// Registers this process's ordinary memory. Work requests name its first byte `address`,
    /// which is usually `start` again. The adapter reaches such memory by system calls, so it is
    /// slower than a [`Buffer`].
    ///
    /// # Safety
    /// Until the region, and any window or region made from it, is dropped, the adapter may read
    /// these bytes at any time. It may write them if `rights` allow, or those given to the deprecated
    /// [`Region::share`] do. No Rust reference to them may be live while it can write.
    ///
    /// The first call also [exposes the whole process](crate::Link::expose_process) to the adapter. The
    /// typed calls keep to what is registered, so that contract binds only raw hypercalls and stores, and
    /// the restoring of saved state that has a region which has since been dropped.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        rights: Rights,
    ) -> Result<Region> {
        // SAFETY: the caller promises it.
        let base = unsafe { self.context.process_base() }?;
        let start = start.expose_provenance() as u64;
        Region::over_process(self, (base, start), length, address, rights)
    }

    /// How many bytes from address 0 [`Self::register`] can reach.
    #[doc(hidden)]
    pub const ADDRESS_SPACE: u64 = crate::link::PROCESS_SIZE;

    /// Makes an unbound memory window.
    pub fn create_window(&self) -> Result<Window> {
        Window::new(self)
    }

    /// Makes an unbound type 2 window, with the `FAST_REGISTRATION` extension.
    pub fn create_type_2_window(&self) -> Result<Type2Window> {
        Type2Window::new(self)
    }

    /// Makes a fast region for parts of `buffer`, with the `FAST_REGISTRATION` extension. Unless the
    /// buffer is [direct](Paging::Direct), it has at most 2 MiB.
    pub fn create_fast_region(&self, buffer: &Buffer) -> Result<FastRegion> {
        FastRegion::new(self, buffer)
    }

    /// Makes a queue pair, in the RESET state.
    pub fn create_qp(&self, send_cq: &Cq, receive_cq: &Cq, options: &QpOptions) -> Result<Qp> {
        Qp::new(self, send_cq, receive_cq, options)
    }

    /// Makes a shared receive queue for at least `depth` receives of `sges` scatter entries.
    pub fn create_srq(&self, depth: u32, sges: u32) -> Result<Srq> {
        Srq::new(self, depth, sges)
    }

    /// Its number, as hypercalls and `qpx_pd` have it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its adapter.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }
}
