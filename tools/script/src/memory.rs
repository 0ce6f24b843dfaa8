//! Runs of bytes, wherever they are.

use std::rc::Rc;

use ehca_driver::{Buffer, Dma};

use crate::adapter::Adapter;
use crate::error::{Outcome, fail};

pub(crate) enum Store {
    /// Text, or a copy of something.
    Constant(Box<[u8]>),
    /// Memory that an adapter reaches, and that is not registered.
    Dma(Dma),
    Buffer(Buffer, Rc<Adapter>),
    /// What an adapter finds from a DMA address on.
    Guest(Rc<Adapter>, u64),
}

#[derive(Clone)]
pub(crate) struct View {
    pub(crate) store: Rc<Store>,
    pub(crate) start: usize,
    pub(crate) length: usize,
}

impl View {
    pub(crate) fn new(store: Store, length: usize) -> Self {
        Self {
            store: store.into(),
            start: 0,
            length,
        }
    }

    pub(crate) fn constant(bytes: &[u8]) -> Self {
        Self::new(Store::Constant(bytes.into()), bytes.len())
    }

    pub(crate) fn slice(&self, start: u64, end: u64) -> Outcome<Self> {
        if start > end || end > self.length as u64 {
            fail!("{start}..{end} is not within these {} bytes", self.length);
        }
        Ok(Self {
            store: Rc::clone(&self.store),
            start: self.start + start as usize,
            length: (end - start) as usize,
        })
    }

    pub(crate) fn element(&self, index: u64, size: usize) -> Outcome<Self> {
        let (count, size) = (self.length / size, size as u64);
        if index >= count as u64 {
            fail!("index {index} is beyond these {count} elements");
        }
        self.slice(index * size, (index + 1) * size)
    }

    pub(crate) fn read(&self) -> Outcome<Vec<u8>> {
        let mut data = vec![0; self.length];
        match &*self.store {
            Store::Constant(bytes) => data.copy_from_slice(&bytes[self.start..][..self.length]),
            Store::Dma(memory) => memory.read(self.start, &mut data),
            Store::Buffer(buffer, _) => buffer.read(self.start, &mut data),
            Store::Guest(adapter, _) => adapter.read_memory(self.address()?, &mut data)?,
        }
        Ok(data)
    }

    /// Stores `data` at the start.
    pub(crate) fn write(&self, data: &[u8]) -> Outcome<()> {
        if data.len() > self.length {
            fail!("{} bytes do not fit in {}", data.len(), self.length);
        }
        match &*self.store {
            Store::Dma(memory) => memory.write(self.start, data),
            Store::Buffer(buffer, _) => buffer.write(self.start, data),
            _ => fail!("only what memory() or buffer() gave can be stored to"),
        }
        Ok(())
    }

    pub(crate) fn text(&self) -> Outcome<String> {
        Ok(String::from_utf8_lossy(&self.read()?).into_owned())
    }

    /// The bytes as one big-endian number.
    pub(crate) fn number(&self) -> Outcome<u64> {
        if self.length > 8 {
            fail!(
                "a number has at most 8 bytes, and this memory has {}",
                self.length
            );
        }
        Ok((self.read()?.iter()).fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Stores a number that is known to fit.
    pub(crate) fn set_number(&self, number: u64) -> Outcome<()> {
        self.write(&number.to_be_bytes()[8 - self.length..])
    }

    /// A buffer's virtual address, and otherwise the DMA address.
    pub(crate) fn address(&self) -> Outcome<u64> {
        Ok(match &*self.store {
            Store::Constant(_) => fail!("these bytes are not in an adapter's memory"),
            Store::Dma(memory) => memory.address(self.start),
            Store::Buffer(buffer, _) => buffer.address() + self.start as u64,
            Store::Guest(_, address) => address.wrapping_add(self.start as u64),
        })
    }

    /// Whether it is a buffer of another adapter. That one may well use the same keys and addresses, so
    /// the adapters would not notice a mix-up.
    pub(crate) fn is_buffer_elsewhere(&self, adapter: &Rc<Adapter>) -> bool {
        matches!(&*self.store, Store::Buffer(_, own) if !Rc::ptr_eq(own, adapter))
    }

    pub(crate) fn buffer(&self) -> Outcome<&Buffer> {
        match &*self.store {
            Store::Buffer(buffer, _) => Ok(buffer),
            _ => fail!("this memory has no keys: only buffer() registers it"),
        }
    }
}
