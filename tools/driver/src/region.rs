//! Memory regions.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Mutex, Weak};

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::hypercall::{Opcode, PageSize, QueueType, ResourceType, region_controls};
use zerocopy::big_endian::U64;

use crate::error::require;
use crate::firmware::{Outputs, PAGES_PER_LIST, Resource};
use crate::window::Bindings;
use crate::{Dma, Error, Features, Pd, Result, Rights, lock};

/// A piece of registered memory, as a local work request names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    /// The virtual address.
    pub address: u64,
    /// The length in bytes.
    pub length: u32,
    /// The L_Key.
    pub key: u32,
}

/// A place in registered memory, as a peer names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The virtual address.
    pub address: u64,
    /// The R_Key.
    pub key: u32,
}

impl Remote {
    /// The place `offset` bytes further on.
    #[inline]
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        let address = self.address.wrapping_add(offset as u64);
        Self { address, ..self }
    }
}

/// How a [`Buffer`](crate::Buffer) is described to the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Paging {
    /// As a list of pages of this size. The default is 4 KiB.
    Pages(PageSize),
    /// As 4 KiB pages in a random order from this seed, as a guest's memory lies.
    Shuffled(u64),
    /// As one run of DMA addresses, with the `DIRECT_REGIONS` extension.
    Direct,
}

impl Default for Paging {
    fn default() -> Self {
        Self::Pages(PageSize::SIZE_4K)
    }
}

/// What a region is, apart from where its bytes are.
pub(crate) struct Shape {
    pub(crate) address: u64,
    pub(crate) length: usize,
    pub(crate) rights: Rights,
    pub(crate) page_size: PageSize,
}

/// Registered memory.
pub struct Region {
    pub(crate) registration: Arc<Registration>,
    /// The windows that were ever bound to it.
    pub(crate) windows: Mutex<Vec<Weak<Bindings>>>,
    address: u64,
    length: usize,
    lkey: u32,
    rkey: u32,
}

/// The adapter's side of a region. Bound windows and shared regions keep it after the [`Region`] is dropped.
pub(crate) struct Registration {
    resource: Resource,
    _memory: Option<Arc<Dma>>,
    _parent: Option<Arc<Registration>>,
    /// True for the driver's own memory, and for a caller's that was registered with local write.
    may_be_written: bool,
    pub(crate) pd: Pd,
}

impl Registration {
    /// Whether a window is bound to it. The adapter says so only with `FAST_REGISTRATION`.
    pub(crate) fn has_windows(&self) -> bool {
        let Resource {
            firmware, handle, ..
        } = &self.resource;
        (firmware.call(Opcode::H_QUERY_MR, &[*handle])).is_ok_and(|outputs| outputs.r(10) > 0)
    }
}

pub(crate) fn access_word(rights: Rights, page_size: PageSize) -> Result<u64> {
    require(
        rights.contains(Rights::LOCAL_WRITE)
            || !rights.intersects(Rights::REMOTE_WRITE | Rights::REMOTE_ATOMIC),
        "remote write and atomic rights need local write",
    )?;
    Ok(region_controls::ACCESS_WORD.put(rights.bits().into())
        | region_controls::PAGE_SIZE.put(page_size.0.into()))
}

impl Region {
    /// `locate` gives the DMA address of the byte at an offset. With pages, that address and the
    /// virtual one must agree modulo the page size.
    pub(crate) fn new(
        pd: &Pd,
        shape: &Shape,
        memory: Option<Arc<Dma>>,
        locate: impl Fn(usize) -> u64,
    ) -> Result<Self> {
        require(
            shape.length > 0 || pd.context().has(Features::EMPTY_REGIONS),
            "a region cannot be empty",
        )?;
        let direct = shape.page_size == PageSize::DIRECT;
        let args = [
            ResourceType::MR.0.into(),
            shape.address,
            shape.length as u64,
            access_word(shape.rights, shape.page_size)?,
            pd.number().into(),
            if direct { locate(0) } else { 0 },
        ];
        let (resource, outputs) =
            (pd.context().firmware()).create(Opcode::H_ALLOC_RESOURCE, &args)?;
        if let Some(size) = shape.page_size.bytes().filter(|_| shape.length > 0) {
            let second = (size - shape.address % size) as usize;
            let starts = std::iter::once(0).chain((second..shape.length).step_by(size as usize));
            let pages = starts.map(|offset| U64::new(locate(offset) & !(size - 1)));
            register_pages(&resource, shape.page_size, pages)?;
        }
        let registration = Registration {
            resource,
            may_be_written: memory.is_some() || shape.rights.contains(Rights::LOCAL_WRITE),
            _memory: memory,
            _parent: None,
            pd: pd.clone(),
        };
        Ok(Self::wrap(
            registration,
            shape.address,
            shape.length,
            &outputs,
        ))
    }

    fn wrap(registration: Registration, address: u64, length: usize, outputs: &Outputs) -> Self {
        Self {
            registration: Arc::new(registration),
            windows: Mutex::default(),
            address,
            length,
            lkey: outputs.r(6) as u32,
            rkey: outputs.r(7) as u32,
        }
    }

    /// `base` is the DMA address of the process's address 0.
    pub(crate) fn over_process(
        pd: &Pd,
        (base, start): (u64, u64),
        length: usize,
        address: u64,
        rights: Rights,
    ) -> Result<Self> {
        let page_size = if pd.context().has(Features::DIRECT_REGIONS) {
            PageSize::DIRECT
        } else {
            require(
                start % PAGE_SIZE == address % PAGE_SIZE,
                "the address must have the same offset in its page as the memory",
            )?;
            PageSize::SIZE_4K
        };
        let first = (base.checked_add(start))
            .filter(|first| first.checked_add(length as u64).is_some())
            .ok_or(Error::Invalid("the memory is beyond the address space"))?;
        let shape = Shape {
            address,
            length,
            rights,
            page_size,
        };
        Self::new(pd, &shape, None, |offset| first + offset as u64)
    }

    /// A second region over the same memory and addresses, with its own domain, rights and keys.
    ///
    /// Ordinary memory that [`Pd::register`] was given only to read cannot be made writable.
    pub fn try_share(&self, pd: &Pd, rights: Rights) -> Result<Self> {
        require(
            self.registration.may_be_written || !rights.contains(Rights::LOCAL_WRITE),
            "memory that was registered only for reading cannot be shared for writing",
        )?;
        self.register_shared(pd, rights)
    }

    /// The same as [`Self::try_share`], with no check of the rights.
    #[deprecated(note = "it can make read-only memory writable; call `try_share`")]
    pub fn share(&self, pd: &Pd, rights: Rights) -> Result<Self> {
        self.register_shared(pd, rights)
    }

    /// Changes its domain and its rights, and keeps its keys. It needs `DIRECT_REGIONS`, and nothing may
    /// be bound to or shared from the region. The rule of [`Self::try_share`] holds too.
    pub fn reregister(&mut self, pd: &Pd, rights: Rights) -> Result<()> {
        pd.context().require_same(self.pd().context())?;
        require(
            pd.context().has(Features::DIRECT_REGIONS),
            "the DIRECT_REGIONS extension is not in use",
        )?;
        require(
            self.registration.may_be_written || !rights.contains(Rights::LOCAL_WRITE),
            "memory that was registered only for reading cannot be made writable",
        )?;
        for window in lock(&self.windows).iter().filter_map(Weak::upgrade) {
            window.forget_replaced()?;
        }
        let registration = Arc::get_mut(&mut self.registration).ok_or(Error::Invalid(
            "a window or another region depends on the region",
        ))?;
        let controls =
            access_word(rights, PageSize::SIZE_4K)? | region_controls::PD.put(pd.number().into());
        let handle = registration.resource.handle;
        let args = [handle, self.address, self.length as u64, controls];
        (pd.context().firmware()).call(Opcode::H_REREGISTER_PMR, &args)?;
        registration.pd = pd.clone();
        registration.resource.renew();
        Ok(())
    }

    fn register_shared(&self, pd: &Pd, rights: Rights) -> Result<Self> {
        pd.context().require_same(self.pd().context())?;
        let access = access_word(rights, PageSize::SIZE_4K)?;
        let args = [self.handle(), self.address, access, pd.number().into()];
        let (resource, outputs) =
            (pd.context().firmware()).create(Opcode::H_REGISTER_SMR, &args)?;
        let registration = Registration {
            resource,
            may_be_written: self.registration.may_be_written,
            _memory: None,
            _parent: Some(Arc::clone(&self.registration)),
            pd: pd.clone(),
        };
        Ok(Self::wrap(
            registration,
            self.address,
            self.length,
            &outputs,
        ))
    }

    /// Part of the region, for a local work request.
    ///
    /// # Panics
    /// If the range is out of bounds or 4 GiB long. To name such a range on purpose, build an [`Sge`].
    #[inline]
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Sge {
        let range = self.resolve(range);
        Sge {
            address: self.address + range.start as u64,
            length: (range.len().try_into()).expect("a scatter entry is shorter than 4 GiB"),
            key: self.lkey,
        }
    }

    /// The byte at `offset`, for a peer's work request.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        let (address, key) = (self.address, self.rkey);
        Remote { address, key }.at(offset)
    }

    /// The virtual address of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.length
    }

    /// Its L_Key.
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// Its R_Key.
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// Its handle, for raw hypercalls.
    pub fn handle(&self) -> u64 {
        self.registration.resource.handle
    }

    /// Its protection domain.
    pub fn pd(&self) -> &Pd {
        &self.registration.pd
    }

    #[inline]
    pub(crate) fn resolve(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        resolve(range, self.length)
    }
}

#[inline]
pub(crate) fn resolve(range: impl RangeBounds<usize>, length: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last + 1,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => length,
    };
    assert!(
        start <= end && end <= length,
        "{start}..{end} is outside a region of {length} bytes"
    );
    start..end
}

impl Drop for Region {
    fn drop(&mut self) {
        // Only a window that is still bound may keep the registration alive.
        let windows = std::mem::take(&mut *lock(&self.windows));
        for window in windows.iter().filter_map(Weak::upgrade) {
            let _ = window.forget_replaced();
        }
        self.linger();
    }
}

fn register_pages(
    region: &Resource,
    size: PageSize,
    mut pages: impl Iterator<Item = U64>,
) -> Result<()> {
    let register = |address, count| region.register(QueueType::PRIMARY, size, address, count);
    loop {
        let list: Vec<_> = pages.by_ref().take(PAGES_PER_LIST).collect();
        match list[..] {
            [] => return Ok(()),
            [page] => register(page.get(), 1)?,
            _ => (region.firmware).with_block(&list[..], |block| register(block, list.len()))?,
        }
    }
}
