//! A link's memory, divided into blocks.

use std::any::Any;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use rustix::mm::{Advice, madvise};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::racy;
use crate::roster::Roster;
use crate::{Link, lock};

pub(crate) const PAGE: usize = ehca_mmio::PAGE_SIZE as usize;
const SMALLEST: usize = 64;
/// Anything larger gets memory of its own, which goes back to the link when dropped.
const LARGEST_POOLED: usize = 8 << 20;
/// A smaller block is cheaper to clear than to give back.
const SMALLEST_DISCARDED: usize = 16 << 10;
const SMALLEST_CHUNK: usize = 256 << 10;

/// Where the adapter sees the bytes of a [`DmaMemory`].
#[derive(Debug)]
#[non_exhaustive]
pub enum DmaAddresses {
    /// At consecutive addresses from this one, which is a multiple of 4096.
    Run(u64),
    /// At one address for each 4096 bytes.
    Pages(Vec<u64>),
}

/// Memory that a [`Link`] supplies.
pub struct DmaMemory {
    start: NonNull<u8>,
    length: usize,
    addresses: DmaAddresses,
    /// It is a shared mapping of an anonymous file, whose pages can be given back.
    is_memfd: bool,
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the bytes belong to `_owner`, which is Send, and to no thread.
unsafe impl Send for DmaMemory {}
// SAFETY: the bytes are reached only by copies and atomics, never by reference.
unsafe impl Sync for DmaMemory {}

impl DmaMemory {
    /// Describes `length` bytes at `start`. `owner` is dropped when the driver has finished with them.
    ///
    /// # Safety
    /// `start` must be aligned to 4096 bytes. The bytes must be readable and writable until `owner`
    /// is dropped, and used by nothing but the driver and the adapter.
    pub unsafe fn new(
        start: NonNull<u8>,
        length: usize,
        addresses: DmaAddresses,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            start,
            length,
            addresses,
            is_memfd: false,
            _owner: Box::new(owner),
        }
    }

    pub(crate) fn in_memfd(self) -> Self {
        Self {
            is_memfd: true,
            ..self
        }
    }
}

#[derive(Clone)]
struct Block {
    memory: Arc<DmaMemory>,
    offset: usize,
}

/// The bytes of a [`RawDma`], as a snapshot reaches them.
#[derive(Clone)]
pub(crate) struct Extent {
    block: Block,
    length: usize,
}

impl Extent {
    pub(crate) fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        // SAFETY: `Pool::allocate` checked the range, and `block` keeps the memory.
        unsafe { racy::copy(self.start(), bytes.as_mut_ptr(), self.length) };
        bytes
    }

    pub(crate) fn set_contents(&self, bytes: &[u8]) {
        // SAFETY: as in `contents`. `Snapshot` asks that no other thread uses the block meanwhile.
        unsafe { racy::copy(bytes[..self.length].as_ptr(), self.start(), self.length) }
    }

    fn start(&self) -> *mut u8 {
        (self.block.memory.start.as_ptr()).wrapping_add(self.block.offset)
    }
}

/// Divides a link's memory into blocks whose sizes are powers of two.
#[derive(Default)]
pub(crate) struct Pool {
    state: Mutex<PoolState>,
    pub(crate) in_use: Roster<Extent>,
}

#[derive(Default)]
struct PoolState {
    /// Zeroed blocks, by the logarithm of their size.
    free: [Vec<Block>; LARGEST_POOLED.ilog2() as usize + 1],
    /// What is left of the newest chunk.
    rest: Option<Block>,
    /// See [`Pool::stop_reuse`].
    reuse_is_unsafe: bool,
}

fn block_size(length: usize) -> usize {
    length.next_power_of_two().max(SMALLEST)
}

impl Pool {
    /// Zeroed bytes, aligned to their size or to a page, whichever is less.
    pub(crate) fn allocate(self: &Arc<Self>, link: &dyn Link, length: usize) -> io::Result<RawDma> {
        let block = if length > LARGEST_POOLED {
            chunk(link, length)?
        } else {
            lock(&self.state).take(link, block_size(length))?
        };
        assert!(block.offset + length <= block.memory.length);
        Ok(RawDma {
            // SAFETY: the offset was just checked to lie within the memory.
            start: unsafe { block.memory.start.add(block.offset) },
            length,
            serial: self.in_use.enter(Extent {
                block: block.clone(),
                length,
            }),
            block,
            pool: Arc::clone(self),
        })
    }

    /// For when the adapter has refused to let go of something, and may still write to it.
    pub(crate) fn stop_reuse(&self) {
        lock(&self.state).reuse_is_unsafe = true;
    }
}

fn chunk(link: &dyn Link, length: usize) -> io::Result<Block> {
    let length = (length.checked_next_multiple_of(PAGE)).ok_or(io::ErrorKind::OutOfMemory)?;
    let memory = Arc::new(link.allocate(length)?);
    Ok(Block { memory, offset: 0 })
}

impl PoolState {
    fn take(&mut self, link: &dyn Link, size: usize) -> io::Result<Block> {
        let class = size.ilog2() as usize;
        if let Some(block) = self.free[class].pop() {
            return Ok(block);
        }
        let span = size.max(PAGE);
        let first = match self.rest.take() {
            Some(rest) if rest.offset + span <= rest.memory.length => rest,
            _ => chunk(link, span.max(SMALLEST_CHUNK))?,
        };
        let after = |bytes| Block {
            offset: first.offset + bytes,
            ..first.clone()
        };
        self.free[class].extend((size..span).step_by(size).rev().map(after));
        self.rest = Some(after(span));
        Ok(first)
    }
}

/// A block of DMA memory that no caller of the driver can reach.
///
/// For speed its copies are not atomic, so its holder must prevent races. A queue's lock keeps other threads
/// out, and a ring's valid bits and totals say when an entry is the adapter's. Its methods panic on an
/// offset out of range, as slices do.
pub(crate) struct RawDma {
    start: NonNull<u8>,
    length: usize,
    block: Block,
    /// Its entry in [`Pool::in_use`].
    serial: u64,
    pool: Arc<Pool>,
}

// SAFETY: `start` points into `block`, which is Send.
unsafe impl Send for RawDma {}
// SAFETY: `start` points into `block`, which is Sync.
unsafe impl Sync for RawDma {}

impl RawDma {
    /// The size in bytes.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.length
    }

    /// The DMA address of the byte at `offset`.
    pub(crate) fn address(&self, offset: usize) -> u64 {
        assert!(offset <= self.length, "offset {offset} is out of range");
        let offset = self.block.offset + offset;
        match &self.block.memory.addresses {
            DmaAddresses::Run(first) => first + offset as u64,
            DmaAddresses::Pages(pages) => pages[offset / PAGE] + (offset % PAGE) as u64,
        }
    }

    /// Copies bytes out.
    #[inline]
    pub(crate) fn read(&self, offset: usize, data: &mut [u8]) {
        let from = self.pointer(offset, data.len());
        // SAFETY: `pointer` checked the range, and the holder prevents races.
        unsafe { from.copy_to(data.as_mut_ptr(), data.len()) }
    }

    /// Copies bytes in.
    #[inline]
    pub(crate) fn write(&self, offset: usize, data: &[u8]) {
        let to = self.pointer(offset, data.len());
        // SAFETY: `pointer` checked the range, and the holder prevents races.
        unsafe { to.copy_from(data.as_ptr(), data.len()) }
    }

    /// Copies out a structure, such as one of `ehca-mmio`'s.
    #[inline]
    pub(crate) fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    /// Copies in a structure.
    #[inline]
    pub(crate) fn put<T: IntoBytes + Immutable>(&self, offset: usize, value: &T) {
        self.write(offset, value.as_bytes());
    }

    /// Starts to take the cache line at `offset` for writing. It need not be in range.
    #[inline(always)]
    pub(crate) fn prefetch(&self, offset: usize) {
        let _line = self.start.as_ptr().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults and changes nothing.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line.addr(), options(nomem, nostack));
        }
    }

    /// The same for a line that the adapter may be polling, and that should stay in its cache too.
    #[inline(always)]
    pub(crate) fn prefetch_to_read(&self, offset: usize) {
        let _line = self.start.as_ptr().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults and changes nothing.
        unsafe {
            std::arch::asm!("prefetcht0 [{}]", in(reg) _line.addr(), options(nomem, nostack));
        }
    }

    pub(crate) fn fill(&self, byte: u8) {
        // SAFETY: this is exactly the block's range.
        unsafe { racy::fill(self.start.as_ptr(), byte, self.length) }
    }

    pub(crate) fn is_one_run(&self) -> bool {
        matches!(self.block.memory.addresses, DmaAddresses::Run(_))
    }

    pub(crate) fn pages(&self) -> impl ExactSizeIterator<Item = u64> {
        (0..self.length).step_by(PAGE).map(|at| self.address(at))
    }

    #[inline]
    pub(crate) fn atomic32(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: it is in range and aligned, and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.pointer(offset, 4).cast()) }
    }

    #[inline]
    pub(crate) fn atomic64(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: it is in range and aligned, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, 8).cast()) }
    }

    #[inline]
    pub(crate) fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        let fits = offset <= self.length && length <= self.length - offset;
        assert!(fits, "access beyond the end of DMA memory");
        self.start.as_ptr().wrapping_add(offset)
    }

    /// Zeroes the block by giving its pages back, where clearing would first make them all resident.
    fn discard(&self) -> bool {
        let size = block_size(self.length);
        self.block.memory.is_memfd
            && size >= SMALLEST_DISCARDED.max(rustix::param::page_size())
            // SAFETY: the range is this block, in whole pages. The kernel refuses a start within a page.
            && unsafe { madvise(self.start.as_ptr().cast(), size, Advice::LinuxRemove) }.is_ok()
    }
}

impl Drop for RawDma {
    fn drop(&mut self) {
        self.pool.in_use.leave(self.serial);
        // Memory that the adapter may still read is not even cleared.
        if self.length <= LARGEST_POOLED && !lock(&self.pool.state).reuse_is_unsafe {
            if !self.discard() {
                self.fill(0);
            }
            let free = &mut lock(&self.pool.state).free;
            free[block_size(self.length).ilog2() as usize].push(self.block.clone());
        }
    }
}
