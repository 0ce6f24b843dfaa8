//! Guest memory that is in our own address space.
//!
//! The guest may change it at any moment, so it is reached only through `vm-memory`'s volatile slices:
//! bytes are copied in and out, and only the copies are looked at.

use std::cell::Cell;
use std::fs::File;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering, compiler_fence};

use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, MmapRegion, VolatileMemory, VolatileSlice};

use super::access::{Why, tail_length};
use super::dirty::DirtyLog;
use super::mapping::{FileWindow, Mapping};
use crate::error::{Error, require};

/// How often an atomic tries. A guest that keeps winning the race must not keep the subnet waiting.
const ATOMIC_ATTEMPTS: usize = 1000;

/// For `vm-memory`'s results, where the range and its alignment have been checked.
trait InRange<T> {
    fn in_range(self) -> T;
}

impl<T> InRange<T> for Result<T, vm_memory::VolatileMemoryError> {
    /// Unlike `expect`, this lets the compiler drop the checks that it can see through.
    #[inline(always)]
    fn in_range(self) -> T {
        self.unwrap_or_else(|_| unreachable!("an access is beyond its range"))
    }
}

/// What keeps the memory alive.
enum Owner {
    /// A client's file, which may shrink under us.
    File(Mapping),
    /// Part of such a file, which other maps share.
    Window(FileWindow),
    /// A mapping of this process.
    Region { _region: Arc<MmapRegion> },
    /// A VMM's address space, which is inside the function that marks its dirty bitmap.
    AddressSpace,
}

/// Is given the offset and length of each write.
type MarkDirty = Box<dyn Fn(usize, usize) + Send>;

pub(super) struct Direct {
    start: *mut u8,
    /// How many bytes may be read, and written. Both become 0 when the memory has gone.
    readable: Cell<usize>,
    writable: Cell<usize>,
    gone: Arc<AtomicBool>,
    mark_dirty: Option<MarkDirty>,
    owner: Owner,
}

// SAFETY: the pointer is to shared memory that `owner`, which is `Send`, keeps alive.
unsafe impl Send for Direct {}

impl Direct {
    fn new(start: *mut u8, size: usize, owner: Owner) -> Self {
        Self {
            start,
            readable: size.into(),
            writable: size.into(),
            gone: Arc::default(),
            mark_dirty: None,
            owner,
        }
    }

    pub(super) fn of_file(
        file: &File,
        offset: u64,
        size: u64,
        writable: bool,
    ) -> Result<Self, Error> {
        let mapping = Mapping::new(file, offset, size, writable)?;
        Ok(Self {
            writable: Cell::new(if writable { size as usize } else { 0 }),
            gone: mapping.gone(),
            ..Self::new(mapping.start(), size as usize, Owner::File(mapping))
        })
    }

    pub(super) fn of_window(window: FileWindow, offset: u64, size: u64) -> Result<Self, Error> {
        require(
            window.holds(offset, size),
            "the range is not within its window",
        )?;
        let start = window.address_of(offset);
        Ok(Self {
            writable: Cell::new(if window.writable { size as usize } else { 0 }),
            gone: window.mapping.gone(),
            ..Self::new(start, size as usize, Owner::Window(window))
        })
    }

    pub(super) fn of_mapped(region: Arc<MmapRegion>, size: u64) -> Result<Self, Error> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        require(
            size == region.size() as u64 && region.prot() & access == access,
            "the range must be the whole of a writable mapping",
        )?;
        let (start, size) = (region.as_ptr(), region.size());
        Ok(Self::new(start, size, Owner::Region { _region: region }))
    }

    /// Each region that has a host address, with its guest address.
    pub(super) fn of_regions<T>(memory: &T) -> Vec<(u64, Self)>
    where
        T: Clone + Deref<Target: GuestMemoryBackend> + Send + 'static,
    {
        let region = |index| {
            // The pointer comes from the very clone that is kept, and the box stops it from moving.
            let space = Box::new(memory.clone());
            let region = space.iter().nth(index)?;
            let address = region.start_addr();
            let (start, size) = (region.as_volatile_slice().ok())
                .map(|slice| (slice.ptr_guard_mut().as_ptr(), slice.len()))?;
            let mark_dirty = move |offset, length| {
                if let Some(region) = space.find_region(address) {
                    region.bitmap().mark_dirty(offset, length);
                }
            };
            let direct = Self {
                mark_dirty: Some(Box::new(mark_dirty)),
                ..Self::new(start, size, Owner::AddressSpace)
            };
            Some((address.0, direct))
        };
        (0..memory.num_regions()).filter_map(region).collect()
    }

    /// Has writes marked in `log`, for memory that starts at DMA address `first`. A VMM's address space
    /// keeps to its own bitmap.
    pub(super) fn set_log(&mut self, first: u64, log: Option<Arc<DirtyLog>>) {
        if !matches!(self.owner, Owner::AddressSpace) {
            self.mark_dirty = log.map(|log| -> MarkDirty {
                Box::new(move |offset, length| log.mark(first + offset as u64, length))
            });
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.readable.get() as u64
    }

    pub(super) fn host_address(&self) -> usize {
        self.start.addr()
    }

    #[inline]
    fn slice(&self, offset: u64, length: usize, size: usize) -> Option<VolatileSlice<'_>> {
        let offset = usize::try_from(offset).ok()?;
        (offset.checked_add(length)? <= size)
            // SAFETY: the range is within the memory, which lives as long as `self`. Once it has gone, and may
            // not be touched, `size` is 0. Its bytes are reached only by volatile and atomic accesses.
            .then(|| unsafe { VolatileSlice::new(self.start.add(offset), length) })
    }

    /// A range, if it may be read.
    #[inline]
    pub(super) fn readable(&self, offset: u64, length: usize) -> Option<Readable<'_>> {
        let bytes = self.slice(offset, length, self.readable.get())?;
        Some(Readable { bytes, home: self })
    }

    /// A range, if it may be written.
    #[inline]
    pub(super) fn writable(&self, offset: u64, length: usize) -> Option<Writable<'_>> {
        let bytes = self.slice(offset, length, self.writable.get())?;
        Some(Writable {
            bytes,
            offset: offset as usize,
            home: self,
        })
    }

    /// Why a range within the map is not readable or not writable.
    pub(super) fn refusal(&self) -> Why {
        if self.is_gone() {
            Why::Gone
        } else {
            Why::ReadOnly
        }
    }

    /// Whether an access so far has met a page that the file no longer has.
    #[inline]
    fn is_gone(&self) -> bool {
        compiler_fence(Ordering::SeqCst);
        self.gone.load(Ordering::Relaxed)
    }

    /// Ends an access, whose result counts only if the memory was there throughout.
    #[inline]
    fn confirm(&self) -> Result<(), Why> {
        match self.is_gone() {
            true => Err(self.abandon()),
            false => Ok(()),
        }
    }

    #[cold]
    fn abandon(&self) -> Why {
        self.readable.set(0);
        self.writable.set(0);
        match &self.owner {
            Owner::File(mapping) => mapping.abandon(),
            Owner::Window(window) => window.abandon(),
            Owner::Region { .. } | Owner::AddressSpace => {}
        }
        Why::Gone
    }
}

pub(super) struct Readable<'a> {
    bytes: VolatileSlice<'a>,
    home: &'a Direct,
}

impl Readable<'_> {
    /// An aligned read of 4 or 8 bytes is atomic, and later reads stay behind it.
    #[inline(always)]
    pub(super) fn read(self, into: &mut [u8]) -> Result<(), Why> {
        let bytes = &self.bytes;
        if into.len() == 4
            && let Ok(word) = bytes.get_atomic_ref::<AtomicU32>(0)
        {
            into.copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes());
        } else if into.len() == 8
            && let Ok(word) = bytes.get_atomic_ref::<AtomicU64>(0)
        {
            into.copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes());
        } else {
            bytes.copy_to_volatile_slice(VolatileSlice::from(into));
        }
        self.home.confirm()
    }
}

/// Which side of a copy has gone.
pub(super) enum Gone {
    Source,
    Target,
}

/// The one way to change direct memory. Each of its methods ends in [`Self::finish`].
pub(super) struct Writable<'a> {
    bytes: VolatileSlice<'a>,
    offset: usize,
    home: &'a Direct,
}

impl Writable<'_> {
    #[inline(always)]
    fn finish(self) -> Result<(), Why> {
        if let Some(mark_dirty) = &self.home.mark_dirty {
            mark_dirty(self.offset, self.bytes.len());
        }
        self.home.confirm()
    }

    #[inline]
    fn tail_length(&self) -> usize {
        tail_length(
            (self.home.start.addr() + self.offset) as u64,
            self.bytes.len(),
        )
    }

    /// Whether the range starts at a multiple of 8.
    #[inline]
    pub(super) fn is_aligned(&self) -> bool {
        (self.home.start.addr() + self.offset).is_multiple_of(8)
    }

    /// The end lands last and at once: 8 or 4 bytes if they are aligned, or else 1.
    pub(super) fn write(self, bytes: &[u8]) -> Result<(), Why> {
        let (body, tail) = bytes.split_at(bytes.len() - self.tail_length());
        self.bytes.copy_from(body);
        let (to, at, last) = (&self.bytes, body.len(), Ordering::Release);
        if let Ok(word) = tail.try_into() {
            (to.get_atomic_ref::<AtomicU64>(at).in_range()).store(u64::from_ne_bytes(word), last);
        } else if let Ok(word) = tail.try_into() {
            (to.get_atomic_ref::<AtomicU32>(at).in_range()).store(u32::from_ne_bytes(word), last);
        } else if let &[byte] = tail {
            (to.get_atomic_ref::<AtomicU8>(at).in_range()).store(byte, last);
        }
        self.finish()
    }

    /// [`Self::write`] for words that are aligned.
    #[inline(always)]
    pub(super) fn write_words<const N: usize>(self, words: [u64; N]) -> Result<(), Why> {
        for (index, word) in words.into_iter().enumerate() {
            let order = if index + 1 < N {
                Ordering::Relaxed
            } else {
                Ordering::Release
            };
            (self.bytes.get_atomic_ref::<AtomicU64>(8 * index).in_range()).store(word, order);
        }
        self.finish()
    }

    /// [`Self::write`] from as many bytes of guest memory.
    ///
    /// Files shrink from the end, so the end is read first, and nothing is written if it has gone.
    #[inline(always)]
    pub(super) fn copy_from(self, source: Readable) -> Result<(), Gone> {
        let (from, to) = (&source.bytes, &self.bytes);
        macro_rules! ending_in {
            ($atomic:ty, $word:ty) => {{
                let body = to.len() - size_of::<$word>();
                let tail = from.get_ref::<$word>(body).in_range().load();
                if !source.home.is_gone() {
                    (from.subslice(0, body).in_range())
                        .copy_to_volatile_slice(to.subslice(0, body).in_range());
                    if !source.home.is_gone() {
                        let end = to.get_atomic_ref::<$atomic>(body).in_range();
                        end.store(tail, Ordering::Release);
                        return self.finish().map_err(|_| Gone::Target);
                    }
                }
            }};
        }
        match self.tail_length() {
            8 => ending_in!(AtomicU64, u64),
            4 => ending_in!(AtomicU32, u32),
            1 => ending_in!(AtomicU8, u8),
            _ => {}
        }
        _ = self.finish();
        source.home.confirm().map_err(|_| Gone::Source)
    }

    /// Updates 8 aligned bytes atomically, even against the guest's CPUs, and gives what they were.
    pub(super) fn update(self, update: &dyn Fn([u8; 8]) -> [u8; 8]) -> Result<[u8; 8], Why> {
        let word = self.bytes.get_atomic_ref::<AtomicU64>(0).in_range();
        let mut attempts = 0..ATOMIC_ATTEMPTS;
        let apply = |old: u64| {
            attempts
                .next()
                .map(|_| u64::from_ne_bytes(update(old.to_ne_bytes())))
        };
        let old = word.try_update(Ordering::SeqCst, Ordering::SeqCst, apply);
        self.finish()?;
        old.map(u64::to_ne_bytes).map_err(|_| Why::Contended)
    }
}
