//! DMA memory in a caller's hands.

use std::io;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::racy;
use super::raw::{Pool, RawDma};
use crate::Link;

/// Unregistered DMA memory, for rings and for the blocks of raw hypercalls.
///
/// Any thread may copy at any time, as may the adapter. Copies that overlap give a mixture of their bytes.
/// Its methods panic on an offset out of range, as slices do.
pub struct Dma(pub(crate) RawDma);

impl Dma {
    /// Zeroed memory straight from a link, for a caller that is its own driver.
    pub fn new(link: &dyn Link, length: usize) -> io::Result<Self> {
        Arc::<Pool>::default().allocate(link, length).map(Self)
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The DMA address of the byte at `offset`.
    pub fn address(&self, offset: usize) -> u64 {
        self.0.address(offset)
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, offset: usize, data: &mut [u8]) {
        let from = self.0.pointer(offset, data.len());
        // SAFETY: `pointer` checked the range.
        unsafe { racy::copy(from, data.as_mut_ptr(), data.len()) }
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) {
        let to = self.0.pointer(offset, data.len());
        // SAFETY: `pointer` checked the range.
        unsafe { racy::copy(data.as_ptr(), to, data.len()) }
    }

    /// Copies out a structure, such as one of `ehca-mmio`'s.
    #[inline]
    pub fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    /// Copies in a structure.
    #[inline]
    pub fn put<T: IntoBytes + Immutable>(&self, offset: usize, value: &T) {
        self.write(offset, value.as_bytes());
    }

    pub(crate) fn copy_from(&self, to: usize, source: &Self, from: usize, length: usize) {
        let (to, from) = (self.0.pointer(to, length), source.0.pointer(from, length));
        // SAFETY: `pointer` checked both ranges.
        unsafe { racy::copy(from, to, length) }
    }
}
