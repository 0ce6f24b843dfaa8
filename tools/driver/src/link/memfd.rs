//! DMA memory in anonymous shared files.

use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Resource, getrlimit};
use vm_memory::mmap::MmapRegionError;
use vm_memory::{FileOffset, MmapRegion};

use crate::{DmaAddresses, DmaMemory};

/// Untouched pages cost nothing, so few and large maps are best. It is a multiple of every page size.
const GRANULE: usize = 64 << 20;
/// Under a limit on address space, which the server probably shares, untouched pages do cost.
const SMALL_GRANULE: usize = 2 << 20;

/// Hands out DMA addresses, never the same twice, so that a stale one faults.
#[derive(Default)]
pub(super) struct Memfds {
    used: AtomicU64,
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Memfds {
    /// `map` and `unmap` take a DMA address and a size.
    pub(super) fn allocate(
        &self,
        length: usize,
        map: impl FnOnce(u64, u64, &File, &Arc<MmapRegion>) -> io::Result<()>,
        unmap: impl Fn(u64, u64) + Send + Sync + 'static,
    ) -> io::Result<DmaMemory> {
        let length = file_size(length)?;
        let size = length as u64;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("ehca-dma", flags)?);
        file.set_len(size)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let mapping = MmapRegion::<()>::from_file(FileOffset::new(file.try_clone()?, 0), length)
            .map(Arc::new)
            .map_err(|error| match error {
                MmapRegionError::Mmap(error) => error,
                error => io::Error::other(error),
            })?;
        let start = NonNull::new(mapping.as_ptr()).ok_or(io::ErrorKind::OutOfMemory)?;

        let span = size.next_multiple_of(GRANULE as u64);
        let address = GRANULE as u64 + self.used.fetch_add(span, Ordering::Relaxed);
        map(address, size, &file, &mapping)?;
        let owner = (OnDrop(move || unmap(address, size)), mapping);
        // SAFETY: the mapping is fresh, page-aligned and sealed at this length, and `owner` holds it.
        Ok(unsafe { DmaMemory::new(start, length, DmaAddresses::Run(address), owner) }.in_memfd())
    }
}

/// `length` rounded up to the largest granule that the process's limits allow. Growing a file past
/// `ulimit -f` would raise SIGXFSZ, so that is refused here.
fn file_size(length: usize) -> io::Result<usize> {
    let [space, largest] = [Resource::As, Resource::Fsize].map(|limit| getrlimit(limit).current);
    let granules = [GRANULE, SMALL_GRANULE, rustix::param::page_size()];
    let mut sizes = (granules.into_iter().skip(space.is_some().into()))
        .map(|granule| length.checked_next_multiple_of(granule));
    let fits = |size: &Option<usize>| {
        size.zip(largest)
            .is_none_or(|(size, largest)| size as u64 <= largest)
    };
    match sizes.find(fits) {
        Some(size) => Ok(size.ok_or(io::ErrorKind::OutOfMemory)?),
        None => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("{length} bytes of DMA memory are over the limit on a file's size (ulimit -f)"),
        )),
    }
}
