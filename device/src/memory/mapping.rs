//! A client's file in our address space, and the handler that survives its shrinking.
//!
//! Touching a page beyond a file's end raises SIGBUS. The handler puts anonymous memory in the place of
//! that page, so that the access can finish, and marks the mapping as gone.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::{mem, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::error::{Error, require};
use crate::sync::lock;

const USABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapped file. `vm-memory`'s own would keep the file open, and a client may have thousands of maps.
#[derive(Debug)]
pub(super) struct Mapping(Extent);

/// Part of a file, which is mapped once for many small maps. Linux allows a process fewer mappings than
/// the protocol allows a client maps.
#[derive(Clone, Debug)]
pub struct FileWindow {
    pub(super) mapping: Arc<Mapping>,
    pub(super) writable: bool,
    offsets: Range<u64>,
}

#[derive(Clone, Debug)]
struct Extent {
    /// The address, whose provenance is exposed.
    start: usize,
    size: usize,
    page_size: usize,
    gone: Arc<AtomicBool>,
}

/// Every mapping of the process, by its start. The handler may lock it, since a thread that has it locked
/// touches no guest memory, and so meets no bus error. An access itself needs no guard.
static EXTENTS: Mutex<BTreeMap<usize, Extent>> = Mutex::new(BTreeMap::new());
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

impl Mapping {
    pub(super) fn new(file: &File, offset: u64, size: u64, writable: bool) -> Result<Self, Error> {
        let metadata = file.metadata().map_err(Error::Map)?;
        let fits = |end| !metadata.is_file() || end <= metadata.len();
        require(
            offset.checked_add(size).is_some_and(fits),
            "the range goes beyond the end of the file",
        )?;
        let size =
            usize::try_from(size).map_err(|_| Error::Invalid("the range is too large".into()))?;
        install_handler();
        let mut protection = ProtFlags::READ;
        protection.set(ProtFlags::WRITE, writable);
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses an address that nothing uses.
        let start = unsafe { mmap(ptr::null_mut(), size, protection, flags, file, offset) };
        let start = start.map_err(|error| Error::Map(error.into()))?;
        // The kernel maps whole huge pages, and unmaps nothing less.
        let page_size = page_size(file);
        let extent = Extent {
            start: start.expose_provenance(),
            size: size.next_multiple_of(page_size),
            page_size,
            gone: Arc::default(),
        };
        lock(&EXTENTS).insert(extent.start, extent.clone());
        Ok(Self(extent))
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.0.pointer(0).cast()
    }

    /// It is set once an access has met a page that the file no longer has.
    pub(super) fn gone(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.0.gone)
    }

    /// Makes a patched mapping one piece again, since Linux limits their number. Nothing may touch it after.
    pub(super) fn abandon(&self) {
        (self.0).replace(0, self.0.size, ProtFlags::empty(), MapFlags::PRIVATE);
    }
}

impl FileWindow {
    pub(crate) fn new(file: &File, offsets: Range<u64>, writable: bool) -> Result<Self, Error> {
        let size = offsets.end.saturating_sub(offsets.start);
        Ok(Self {
            mapping: Arc::new(Mapping::new(file, offsets.start, size, writable)?),
            writable,
            offsets,
        })
    }

    /// Whether a range of the file is in the window, and the file has not been seen to shrink.
    pub(crate) fn holds(&self, offset: u64, size: u64) -> bool {
        self.offsets.contains(&offset)
            && size <= self.offsets.end - offset
            && !self.mapping.0.gone.load(Ordering::Relaxed)
    }

    pub(super) fn address_of(&self, offset: u64) -> *mut u8 {
        (self.mapping.start()).wrapping_add((offset - self.offsets.start) as usize)
    }

    /// Makes a patched window one piece again. Each of its other maps may touch it once more, so it stays
    /// usable. Shared memory does not count against a limit on the heap.
    pub(super) fn abandon(&self) {
        let extent = &self.mapping.0;
        extent.replace(0, extent.size, USABLE, MapFlags::SHARED);
    }
}

impl Extent {
    fn pointer(&self, offset: usize) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    /// Runs in the signal handler. More than a page of writable memory could pass a limit on the heap.
    fn patch(&self, offset: usize) -> bool {
        self.gone.store(true, Ordering::Relaxed);
        let page = offset - offset % self.page_size;
        // A device's mapping may refuse to be split.
        self.replace(page, self.page_size, USABLE, MapFlags::PRIVATE)
            || self.replace(0, self.size, USABLE, MapFlags::PRIVATE)
    }

    fn replace(
        &self,
        offset: usize,
        size: usize,
        protection: ProtFlags,
        sharing: MapFlags,
    ) -> bool {
        let flags = sharing | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: all callers stay within this mapping. Its bytes are reached only by volatile and atomic
        // accesses, so they may change at any time.
        unsafe { mmap_anonymous(self.pointer(offset), size, protection, flags) }.is_ok()
    }
}

fn page_size(file: &File) -> usize {
    const HUGETLBFS_MAGIC: u32 = 0x9584_58f6;
    match rustix::fs::fstatfs(file) {
        Ok(system) if system.f_type as u32 == HUGETLBFS_MAGIC => system.f_bsize as usize,
        // SAFETY: it has no preconditions. rustix would ask the kernel, which a filter may forbid.
        _ => unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize },
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        lock(&EXTENTS).remove(&self.0.start);
        // SAFETY: the range is ours, and no pointer into it outlives the `Direct` or `Copier` that holds it.
        _ = unsafe { munmap(self.0.pointer(0), self.0.size) };
    }
}

/// Patches the page at `address`, if that is in one of our mappings.
fn patch(address: usize) -> bool {
    let extents = lock(&EXTENTS);
    (extents.range(..=address).next_back()).is_some_and(|(start, extent)| {
        address - start < extent.size && extent.patch(address - start)
    })
}

fn install_handler() {
    static INSTALL: Once = Once::new();
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that SA_SIGINFO asks.
    INSTALL.call_once(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &raw mut action);
        EARLIER_HANDLER.get_or_init(|| action);
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const action, ptr::null_mut());
    });
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. The earlier handler is called as its own flags ask.
    unsafe {
        // Only a fault has these codes. A signal that was sent could interrupt the holder of the lock.
        if matches!(
            (*info).si_code,
            libc::BUS_ADRERR | libc::BUS_OBJERR | libc::BUS_MCEERR_AR
        ) && patch((*info).si_addr().addr())
        {
            return;
        }
        match EARLIER_HANDLER.get() {
            // The flag can be left set beside SIG_DFL or SIG_IGN, which are not functions.
            Some(earlier)
                if earlier.sa_flags & libc::SA_SIGINFO != 0
                    && !matches!(earlier.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) =>
            {
                type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                mem::transmute::<usize, Handler>(earlier.sa_sigaction)(signal, info, context);
            }
            // The access runs again, and meets the earlier disposition.
            Some(earlier) => _ = libc::sigaction(signal, earlier, ptr::null_mut()),
            None => libc::abort(),
        }
    }
}
