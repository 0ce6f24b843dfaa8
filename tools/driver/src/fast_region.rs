//! Fast regions, which work requests register and invalidate.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use ehca_mmio::extension::MAX_FAST_PAGES;
use ehca_mmio::hypercall::{Opcode, PageSize, ResourceType};
use ehca_mmio::work::FastRegister;
use zerocopy::big_endian::U64;

use crate::dma::{PAGE, RawDma};
use crate::error::require;
use crate::firmware::Resource;
use crate::region::{access_word, resolve};
use crate::{Buffer, Dma, Features, Pd, Remote, Result, Rights, Sge, lock};

/// A key for changing parts of one [`Buffer`], with no hypercall for each.
///
/// [`map`](Self::map) describes a part, [`Work::fast_register`](crate::Work::fast_register) makes its key
/// valid, and [`Work::invalidate`](crate::Work::invalidate) or a peer's
/// [`Work::invalidating`](crate::Work::invalidating) ends that.
pub struct FastRegion {
    resource: Resource,
    memory: Arc<Dma>,
    /// The address of each page of the buffer. A direct buffer needs none.
    page_list: Option<RawDma>,
    length: usize,
    first_key: u32,
    /// How many mappings have been made, modulo 256.
    mappings: AtomicU8,
    pd: Pd,
}

/// Part of a [`FastRegion`]'s buffer under a key of its own.
#[derive(Clone, Copy)]
pub struct Mapping<'a> {
    region: &'a FastRegion,
    pub(crate) request: FastRegister,
}

impl FastRegion {
    pub(crate) fn new(pd: &Pd, buffer: &Buffer) -> Result<Self> {
        let context = pd.context();
        context.require_same(buffer.pd().context())?;
        require(
            context.has(Features::FAST_REGISTRATION),
            "the FAST_REGISTRATION extension is not in use",
        )?;
        let pages = match buffer.is_direct {
            true => 1,
            false => buffer.size().div_ceil(PAGE),
        };
        require(
            pages <= MAX_FAST_PAGES as usize,
            "a fast region's buffer must be direct, or have at most 512 pages",
        )?;
        let controls = access_word(Rights::empty(), PageSize::FAST)?;
        let kind = ResourceType::MR.0.into();
        let args = [kind, 0, pages as u64, controls, pd.number().into()];
        let (resource, outputs) = (context.firmware()).create(Opcode::H_ALLOC_RESOURCE, &args)?;
        let mut page_list = None;
        if !buffer.is_direct {
            let spare = lock(&context.shared.spare_page_lists).pop();
            let list = spare.map_or_else(|| context.firmware().allocate(PAGE), Ok)?;
            for page in 0..pages {
                let address = U64::new(buffer.dma_address(page * PAGE));
                list.put(page * size_of::<U64>(), &address);
            }
            page_list = Some(list);
        }
        Ok(Self {
            resource,
            memory: Arc::clone(&buffer.memory),
            page_list,
            length: buffer.size(),
            first_key: outputs.r(6) as u32,
            mappings: AtomicU8::new(0),
            pd: pd.clone(),
        })
    }

    /// Describes part of the buffer under the region's next key. Work requests call its first byte
    /// `address`, which may be any number. Keys repeat after 256 mappings.
    ///
    /// # Panics
    /// If the range is out of bounds.
    pub fn map(
        &self,
        range: impl RangeBounds<usize>,
        address: u64,
        rights: Rights,
    ) -> Result<Mapping<'_>> {
        require(
            !rights.contains(Rights::BIND),
            "windows cannot be bound to a fast region",
        )?;
        let Range { start, end } = resolve(range, self.length);
        let (page_size, page_list, first_offset) = match &self.page_list {
            Some(list) => {
                let entry = list.address(0) + (start / PAGE * size_of::<U64>()) as u64;
                (PageSize::SIZE_4K, entry, start % PAGE)
            }
            None => (PageSize::DIRECT, self.memory.address(0) + start as u64, 0),
        };
        let access_word = (access_word(rights, page_size)? >> 32) as u32;
        let count = self.mappings.fetch_add(1, Ordering::Relaxed);
        let low_byte = (self.first_key as u8).wrapping_add(count).wrapping_add(1);
        Ok(Mapping {
            region: self,
            request: FastRegister {
                virtual_address: address.into(),
                length: ((end - start) as u64).into(),
                page_list: page_list.into(),
                key: (self.first_key & !0xff | u32::from(low_byte)).into(),
                access_word: access_word.into(),
                first_offset: (first_offset as u32).into(),
                reserved: 0.into(),
            },
        })
    }

    /// Its handle, for raw hypercalls.
    pub fn handle(&self) -> u64 {
        self.resource.handle
    }
}

impl Drop for FastRegion {
    fn drop(&mut self) {
        // A request that is still queued may point to the list, so its memory must never hold other data.
        let spare = &self.pd.context().shared.spare_page_lists;
        lock(spare).extend(self.page_list.take());
    }
}

impl Mapping<'_> {
    /// Its key, which is both an L_Key and an R_Key.
    pub fn key(&self) -> u32 {
        self.request.key.get()
    }

    /// Part of the mapping, for a local work request.
    ///
    /// # Panics
    /// If the range is out of bounds or 4 GiB long.
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Sge {
        let range = resolve(range, self.request.length.get() as usize);
        Sge {
            address: self.remote(range.start).address,
            length: (range.len().try_into()).expect("a scatter entry is shorter than 4 GiB"),
            key: self.key(),
        }
    }

    /// The byte at `offset`, for a peer's work request.
    pub fn remote(&self, offset: usize) -> Remote {
        let (address, key) = (self.request.virtual_address.get(), self.key());
        Remote { address, key }.at(offset)
    }

    pub(crate) fn pd(&self) -> &Pd {
        &self.region.pd
    }
}
