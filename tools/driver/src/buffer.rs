//! Registered memory that the driver allocates.

use std::ops::{Deref, Range, RangeBounds};
use std::sync::Arc;

use ehca_mmio::hypercall::PageSize;

use crate::dma::PAGE;
use crate::error::require;
use crate::region::Shape;
use crate::{Dma, Features, Paging, Pd, Region, Result, Rights};

/// DMA memory and the [`Region`] over it, to which it dereferences.
///
/// The adapter may change the bytes at any time, so they are copied in and out. Any thread may
/// do that at any time too. Copies that overlap give a mixture of their bytes, unless a completion or a
/// lock orders them. Offsets out of range panic, as with slices.
pub struct Buffer {
    region: Region,
    pub(crate) memory: Arc<Dma>,
    pub(crate) is_direct: bool,
    /// If the pages are shuffled, where each lies in `memory`.
    order: Option<Vec<usize>>,
}

impl Deref for Buffer {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}

fn place(order: Option<&[usize]>, offset: usize) -> usize {
    order.map_or(offset, |order| order[offset / PAGE] * PAGE + offset % PAGE)
}

impl Buffer {
    pub(crate) fn new(pd: &Pd, length: usize, rights: Rights, paging: Paging) -> Result<Self> {
        let context = pd.context();
        let allowed = 1..=context.shared.limits.max_mr_size.get().min(1 << 40);
        require(
            allowed.contains(&(length as u64)),
            "a buffer needs from 1 byte to 1 TiB, and at most max_mr_size",
        )?;
        let memory = Arc::new(context.allocate_dma(length.next_multiple_of(PAGE))?);
        let (page_size, order) = match paging {
            Paging::Pages(size) => (size, None),
            Paging::Direct => (PageSize::DIRECT, None),
            Paging::Shuffled(seed) => {
                let mut order: Vec<_> = (0..memory.size() / PAGE).collect();
                fastrand::Rng::with_seed(seed).shuffle(&mut order);
                (PageSize::SIZE_4K, Some(order))
            }
        };
        require(
            page_size == PageSize::SIZE_4K || memory.0.is_one_run(),
            "this link's memory comes only in 4 KiB pages",
        )?;
        require(
            page_size != PageSize::DIRECT || context.has(Features::DIRECT_REGIONS),
            "the DIRECT_REGIONS extension is not in use",
        )?;
        let shape = Shape {
            // Unlike the pointer, this is the same in every run, and suits every page size.
            address: memory.address(0),
            length,
            rights,
            page_size,
        };
        let region = Region::new(pd, &shape, Some(Arc::clone(&memory)), |offset| {
            memory.address(place(order.as_deref(), offset))
        })?;
        Ok(Self {
            region,
            memory,
            is_direct: page_size == PageSize::DIRECT,
            order,
        })
    }

    pub(crate) fn dma_address(&self, offset: usize) -> u64 {
        self.memory.address(place(self.order.as_deref(), offset))
    }

    /// Copies `data` in at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) {
        self.each_run(offset, data.len(), |at, part| {
            self.memory.write(at, &data[part]);
        });
    }

    /// Fills `data` from `offset`.
    #[inline]
    pub fn read(&self, offset: usize, data: &mut [u8]) {
        self.each_run(offset, data.len(), |at, part| {
            self.memory.read(at, &mut data[part]);
        });
    }

    /// A copy of some of the bytes.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Vec<u8> {
        let range = self.resolve(range);
        let mut data = vec![0; range.len()];
        self.read(range.start, &mut data);
        data
    }

    /// Sets every byte.
    pub fn fill(&self, byte: u8) {
        self.memory.0.fill(byte);
    }

    /// Copies a range of `source` to the same range here, with the CPU.
    pub fn copy_from(&self, source: &Self, range: impl RangeBounds<usize>) {
        let range = source.resolve(range);
        self.each_run(range.start, range.len(), |to, outer| {
            source.each_run(range.start + outer.start, outer.len(), |from, part| {
                (self.memory).copy_from(to + part.start, &source.memory, from, part.len());
            });
        });
    }

    /// Its first byte, which is aligned to 4096, or `None` if its pages are shuffled.
    pub fn as_ptr(&self) -> Option<*mut u8> {
        (self.order.is_none()).then(|| self.memory.0.pointer(0, self.size()))
    }

    /// Calls `each` with where a run lies in memory, and which of the `length` bytes it holds.
    #[inline(always)]
    fn each_run(&self, offset: usize, length: usize, mut each: impl FnMut(usize, Range<usize>)) {
        self.resolve(offset..offset.saturating_add(length));
        if self.order.is_none() {
            return each(offset, 0..length);
        }
        let mut done = 0;
        while done < length {
            let end = length.min(done + PAGE - (offset + done) % PAGE);
            each(place(self.order.as_deref(), offset + done), done..end);
            done = end;
        }
    }
}
