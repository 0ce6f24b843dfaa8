//! One adapter as a script sees it: registers, hypercalls and memory, by whichever way it is reached.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use ehca_driver::device::{self, RingDump, RingKind, control};
use ehca_driver::{Bar, Context, Dma, Link, Pd};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::{PAGE_SIZE, bar0};

use crate::closable_link::ClosableLink;
use crate::error::{Failure, Outcome, fail};
use crate::memory::{Store, View};
use crate::pci::PciLink;

const PAGE: usize = PAGE_SIZE as usize;
/// A link's allocations are few and large, so small ones share a chunk.
const CHUNK: usize = 2 << 20;

pub(crate) enum Access {
    Local(device::Adapter),
    Served(Rc<RefCell<control::Client>>, usize),
    Pci(PciLink),
}

pub(crate) struct Adapter {
    access: Access,
    /// Only an adapter that the script made has one.
    link: Option<Arc<ClosableLink>>,
    /// Our driver, if `adapter()` has opened one on it.
    pub(crate) context: OnceCell<Context>,
    domains: RefCell<HashMap<u64, Pd>>,
    /// What is left of the newest chunk.
    unused_memory: RefCell<View>,
    control_block: OnceCell<View>,
}

impl Adapter {
    pub(crate) fn new(access: Access, link: Option<Arc<ClosableLink>>) -> Rc<Self> {
        Rc::new(Self {
            access,
            link,
            context: OnceCell::new(),
            domains: RefCell::default(),
            unused_memory: View::constant(&[]).into(),
            control_block: OnceCell::new(),
        })
    }

    pub(crate) fn index(&self) -> Outcome<usize> {
        match &self.access {
            Access::Local(adapter) => Ok(adapter.index()),
            Access::Served(_, index) => Ok(*index),
            Access::Pci(_) => fail!("a guest cannot see its adapter's index"),
        }
    }

    pub(crate) fn link(&self) -> Outcome<&Arc<ClosableLink>> {
        let rule =
            "a script has no memory on an adapter that it did not make; peek() reads the guest's";
        self.link.as_ref().ok_or_else(|| Failure(rule.into()))
    }

    /// Ends the adapter's work, so that what it was given can be dropped in any order.
    pub(crate) fn close(&self) {
        self.link.iter().for_each(|link| link.close());
        if let Access::Pci(link) = &self.access
            && let Err(error) = link.reset()
        {
            log::warn!("{error}");
        }
    }

    /// Undoes [`Self::close`] for an adapter in this process.
    pub(crate) fn reopen(&self) {
        self.link.iter().for_each(|link| link.reopen());
    }

    pub(crate) fn driver(&self) -> &Context {
        self.context
            .get()
            .expect("the checker knows which adapters have one")
    }

    /// The protection domain that the script calls `label`.
    pub(crate) fn domain(&self, label: u64) -> Pd {
        let mut domains = self.domains.borrow_mut();
        (domains
            .entry(label)
            .or_insert_with(|| self.driver().create_pd()))
        .clone()
    }

    pub(crate) fn control(self: &Rc<Self>) -> Page {
        Page {
            adapter: Rc::clone(self),
            bar: Bar::Control,
            offset: 0,
        }
    }

    pub(crate) fn page(self: &Rc<Self>, offset: u64) -> Page {
        Page {
            adapter: Rc::clone(self),
            bar: Bar::Pages,
            offset,
        }
    }

    pub(crate) fn handle(self: &Rc<Self>) -> Outcome<u64> {
        self.control().load(bar0::adapter_handle::OFFSET, 8)
    }

    pub(crate) fn hypercall(
        &self,
        opcode: Opcode,
        args: [u64; 9],
    ) -> Outcome<(ReturnCode, [u64; 9])> {
        let reply = match &self.access {
            Access::Local(adapter) => adapter.hypercall(opcode, args),
            Access::Served(server, index) => server.borrow_mut().hypercall(*index, opcode, args)?,
            Access::Pci(link) => return Ok(link.hypercall(opcode, args)?),
        };
        Ok((reply.code, reply.outputs))
    }

    /// Makes a call whose last argument is a block that starts as `contents`, and gives what it then holds.
    pub(crate) fn call_with_block(
        self: &Rc<Self>,
        opcode: Opcode,
        args: &[u64],
        contents: &[u8],
    ) -> Outcome<View> {
        if self.control_block.get().is_none() {
            _ = self.control_block.set(self.allocate(PAGE)?);
        }
        let block = self.control_block.get().expect("it has just been set");
        block.write(contents)?;
        let given = [&[self.handle()?], args, &[block.address()?]].concat();
        let registers = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        match self.hypercall(opcode, registers)?.0 {
            ReturnCode::H_SUCCESS => Ok(View::constant(&block.read()?[..contents.len()])),
            code => fail!("{opcode} failed with {code}"),
        }
    }

    /// Zeroed DMA memory that starts on a page boundary.
    pub(crate) fn allocate(&self, length: usize) -> Outcome<View> {
        let pages = length.next_multiple_of(PAGE);
        let mut unused = self.unused_memory.borrow_mut();
        if unused.length < pages {
            let size = pages.max(CHUNK);
            *unused = View::new(Store::Dma(Dma::new(&**self.link()?, size)?), size);
        }
        let memory = unused.slice(0, length as u64)?;
        *unused = unused.slice(pages as u64, unused.length as u64)?;
        Ok(memory)
    }

    pub(crate) fn dump(&self, kind: RingKind, number: u32) -> Outcome<RingDump> {
        Ok(match &self.access {
            Access::Local(adapter) => adapter.dump(kind, number)?,
            Access::Served(server, index) => server.borrow_mut().dump(*index, kind, number)?,
            Access::Pci(_) => unreachable!("the checker knows what is within reach"),
        })
    }

    pub(crate) fn start_new_chunk(&self) {
        self.unused_memory.replace(View::constant(&[]));
    }

    pub(crate) fn read_memory(&self, address: u64, data: &mut [u8]) -> Outcome<()> {
        match &self.access {
            Access::Local(adapter) => adapter.read_memory(address, data)?,
            Access::Served(server, index) => {
                server.borrow_mut().read_memory(*index, address, data)?
            }
            Access::Pci(_) => fail!("a guest cannot read memory through its adapter"),
        }
        Ok(())
    }
}

/// BAR0, or a register page in BAR2.
#[derive(Clone)]
pub(crate) struct Page {
    pub(crate) adapter: Rc<Adapter>,
    bar: Bar,
    pub(crate) offset: u64,
}

impl Page {
    /// Loads `size` bytes, at most 8, as one big-endian number.
    pub(crate) fn load(&self, register: u64, size: usize) -> Outcome<u64> {
        let (offset, mut bytes) = (self.offset.wrapping_add(register), [0; 8]);
        let data = &mut bytes[8 - size..];
        match &self.adapter.access {
            Access::Local(adapter) => adapter.mmio_read(self.bar, offset, data),
            Access::Pci(link) => link.read(self.bar, offset, data)?,
            Access::Served(server, index) => {
                require_whole(size)?;
                return Ok(server.borrow_mut().load(*index, self.bar, offset)?);
            }
        }
        Ok(u64::from_be_bytes(bytes))
    }

    pub(crate) fn store(&self, register: u64, size: usize, value: u64) -> Outcome<()> {
        let (offset, bytes) = (self.offset.wrapping_add(register), value.to_be_bytes());
        let data = &bytes[8 - size..];
        match &self.adapter.access {
            Access::Local(adapter) => adapter.mmio_write(self.bar, offset, data),
            Access::Pci(link) => link.write(self.bar, offset, data)?,
            Access::Served(server, index) => {
                require_whole(size)?;
                server.borrow_mut().store(*index, self.bar, offset, value)?;
            }
        }
        Ok(())
    }
}

fn require_whole(size: usize) -> Outcome<()> {
    match size {
        8 => Ok(()),
        _ => fail!("a server's control socket carries only accesses of 8 bytes"),
    }
}
