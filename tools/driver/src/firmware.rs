//! Hypercalls, the resources that they make, and register pages.

use std::sync::{Arc, Mutex};

use ehca_device::Bar;
use ehca_mmio::hypercall::{Opcode, PageSize, QueueType, ReturnCode, rpages_controls};
use ehca_mmio::{Block, bar0};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::dma::{PAGE, Pool, RawDma};
use crate::error::require;
use crate::{Error, Link, Page, Result, lock};

/// r4 to r12 after a hypercall.
pub(crate) struct Outputs([u64; 9]);

impl Outputs {
    pub(crate) fn r(&self, register: usize) -> u64 {
        self.0[register - 4]
    }
}

/// The adapter's hypercall interface.
pub(crate) struct Firmware {
    pub(crate) link: Arc<dyn Link>,
    pub(crate) handle: u64,
    pool: Arc<Pool>,
    mailbox: Mutex<()>,
    control_block: Mutex<RawDma>,
}

impl Firmware {
    pub(crate) fn new(link: Arc<dyn Link>) -> Result<Arc<Self>> {
        let magic = link.load(Bar::Control, bar0::magic::OFFSET)?;
        require(magic == bar0::MAGIC, "the device is not an emulated eHCA")?;
        let pool = Arc::new(Pool::default());
        Ok(Arc::new(Self {
            handle: link.load(Bar::Control, bar0::adapter_handle::OFFSET)?,
            control_block: Mutex::new(pool.allocate(&*link, PAGE)?),
            mailbox: Mutex::default(),
            link,
            pool,
        }))
    }

    pub(crate) fn allocate(&self, length: usize) -> Result<RawDma> {
        Ok(self.pool.allocate(&*self.link, length)?)
    }

    pub(crate) fn raw(&self, opcode: Opcode, args: [u64; 9]) -> Result<(ReturnCode, [u64; 9])> {
        let _turn = lock(&self.mailbox);
        Ok(self.link.hypercall(opcode, args)?)
    }

    /// `args` start at r5.
    pub(crate) fn call(&self, opcode: Opcode, args: &[u64]) -> Result<Outputs> {
        let mut registers = [0; 9];
        registers[0] = self.handle;
        registers[1..=args.len()].copy_from_slice(args);
        match self.raw(opcode, registers)? {
            (ReturnCode::H_SUCCESS, outputs) => Ok(Outputs(outputs)),
            (ReturnCode::H_PAGE_REGISTERED, outputs) if opcode == Opcode::H_REGISTER_RPAGES => {
                Ok(Outputs(outputs))
            }
            (code, _) => Err(Error::Hypercall { opcode, code }),
        }
    }

    /// A call whose next argument after `args` is a block that it fills.
    pub(crate) fn query<T: FromBytes + IntoBytes>(
        &self,
        opcode: Opcode,
        args: &[u64],
    ) -> Result<T> {
        let block = lock(&self.control_block);
        self.call(opcode, &[args, &[block.address(0)]].concat())?;
        Ok(block.get(0))
    }

    /// Runs `call` with the address of a block that holds `contents`.
    pub(crate) fn with_block<T>(
        &self,
        contents: &(impl IntoBytes + Immutable + ?Sized),
        call: impl FnOnce(u64) -> T,
    ) -> T {
        let block = lock(&self.control_block);
        block.write(0, contents.as_bytes());
        call(block.address(0))
    }

    /// Makes a call that returns a new handle in r4.
    pub(crate) fn create(
        self: &Arc<Self>,
        opcode: Opcode,
        args: &[u64],
    ) -> Result<(Resource, Outputs)> {
        let outputs = self.call(opcode, args)?;
        let resource = Resource {
            firmware: Arc::clone(self),
            handle: outputs.r(4),
            force: false,
        };
        Ok((resource, outputs))
    }

    pub(crate) fn page(&self, offset: u64, blocks: &'static [Block]) -> Page {
        let link = Arc::clone(&self.link);
        Page {
            link,
            offset,
            blocks,
        }
    }
}

/// A handle that is freed on drop. Declare it before the memory that the adapter holds through it.
pub(crate) struct Resource {
    pub(crate) firmware: Arc<Firmware>,
    pub(crate) handle: u64,
    /// Free a completion queue even if it has failed.
    pub(crate) force: bool,
}

impl Resource {
    pub(crate) fn register(
        &self,
        queue: QueueType,
        size: PageSize,
        address: u64,
        count: usize,
    ) -> Result<()> {
        let controls = rpages_controls::PAGE_SIZE.put(size.0.into())
            | rpages_controls::QUEUE_TYPE.put(queue.0.into());
        let args = [controls, self.handle, address, count as u64];
        (self.firmware.call(Opcode::H_REGISTER_RPAGES, &args)).map(drop)
    }

    /// Allocates and registers a ring or a shadow.
    pub(crate) fn supply(&self, queue: QueueType, length: usize) -> Result<RawDma> {
        let memory = self.firmware.allocate(length)?;
        for page in memory.pages() {
            self.register(queue, PageSize::SIZE_4K, page, 1)?;
        }
        Ok(memory)
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        let args = [self.handle, self.force.into()];
        if let Err(error) = self.firmware.call(Opcode::H_FREE_RESOURCE, &args) {
            self.firmware.pool.stop_reuse();
            // A link that is gone took the resource with it.
            if !matches!(error, Error::Link(_)) {
                log::warn!("resource {:#x} is leaked: {error}", self.handle);
            }
        }
    }
}
