//! Hypercalls, and the resources that they make.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use ehca_device::Bar;
use ehca_mmio::hypercall::{Opcode, PageSize, QueueType, ReturnCode, rpages_controls};
use ehca_mmio::{Block, bar0};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::dma::{PAGE, Pool, RawDma};
use crate::error::require;
use crate::roster::{Roster, Stateful};
use crate::{Error, Features, Link, Page, Result, lock, notes};

/// A list of page addresses fills at most one page.
pub(crate) const PAGES_PER_LIST: usize = PAGE / size_of::<u64>();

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
    pub(crate) pool: Arc<Pool>,
    /// Every live [`Resource`], with the object that holds it if that has state for a snapshot to save.
    pub(crate) resources: Roster<Option<Weak<dyn Stateful>>>,
    /// The extensions in use, once they have been chosen.
    pub(crate) features: OnceLock<Features>,
    /// Locked for each hypercall, so that they go one at a time. It holds the page lists of queued
    /// hypercalls, which the adapter may read until a later call has been answered.
    mailbox: Mutex<Vec<RawDma>>,
    control_block: Mutex<RawDma>,
}

impl Firmware {
    pub(crate) fn new(link: Arc<dyn Link>) -> Result<Arc<Self>> {
        let magic = link.load(Bar::Control, bar0::magic::OFFSET)?;
        require(magic == bar0::MAGIC, "the device is not an emulated eHCA")?;
        notes::forget_shown();
        let pool = Arc::new(Pool::default());
        Ok(Arc::new(Self {
            handle: link.load(Bar::Control, bar0::adapter_handle::OFFSET)?,
            control_block: Mutex::new(pool.allocate(&*link, PAGE)?),
            features: OnceLock::new(),
            mailbox: Mutex::default(),
            resources: Roster::default(),
            link,
            pool,
        }))
    }

    pub(crate) fn allocate(&self, length: usize) -> Result<RawDma> {
        Ok(self.pool.allocate(&*self.link, length)?)
    }

    pub(crate) fn raw(&self, opcode: Opcode, args: [u64; 9]) -> Result<(ReturnCode, [u64; 9])> {
        notes::print_if_panicking(&*self.link);
        let mut lists = lock(&self.mailbox);
        let reply = self.link.hypercall(opcode, args)?;
        lists.clear();
        Ok(reply)
    }

    fn registers(&self, from_r5: &[u64]) -> [u64; 9] {
        let mut registers = [0; 9];
        registers[0] = self.handle;
        registers[1..=from_r5.len()].copy_from_slice(from_r5);
        registers
    }

    /// `args` start at r5.
    pub(crate) fn call(&self, opcode: Opcode, args: &[u64]) -> Result<Outputs> {
        match self.raw(opcode, self.registers(args))? {
            (ReturnCode::H_SUCCESS, outputs) => Ok(Outputs(outputs)),
            (ReturnCode::H_PAGE_REGISTERED, outputs) if opcode == Opcode::H_REGISTER_RPAGES => {
                Ok(Outputs(outputs))
            }
            (code, _) => {
                let error = Error::Hypercall { opcode, code };
                notes::attach(&error, notes::of_hypercall(&*self.link, opcode));
                Err(error)
            }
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
            frees_by_force: false,
            serial: self.resources.enter(None),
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
    pub(crate) frees_by_force: bool,
    /// Its entry in [`Firmware::resources`].
    serial: u64,
}

impl Resource {
    /// Lets snapshots find the state of the object that holds it.
    pub(crate) fn set_owner(&self, owner: &Arc<impl Stateful + 'static>) {
        let owner: Weak<dyn Stateful> = Arc::downgrade(owner) as _;
        self.firmware.resources.replace(self.serial, Some(owner));
    }

    /// Gives it a new serial number after a change that a restore cannot undo, so that older snapshots
    /// are refused.
    pub(crate) fn renew(&mut self) {
        self.firmware.resources.leave(self.serial);
        self.serial = self.firmware.resources.enter(None);
    }

    pub(crate) fn register(
        &self,
        queue: QueueType,
        size: PageSize,
        address: u64,
        count: usize,
    ) -> Result<()> {
        let args = self.page_arguments(queue, size, address, count);
        (self.firmware.call(Opcode::H_REGISTER_RPAGES, &args)).map(drop)
    }

    fn page_arguments(
        &self,
        queue: QueueType,
        size: PageSize,
        address: u64,
        count: usize,
    ) -> [u64; 4] {
        let controls = rpages_controls::PAGE_SIZE.put(size.0.into())
            | rpages_controls::QUEUE_TYPE.put(queue.0.into());
        [controls, self.handle, address, count as u64]
    }

    /// Allocates and registers a ring or a shadow.
    pub(crate) fn supply(&self, queue: QueueType, length: usize) -> Result<RawDma> {
        self.supply_ring(queue, length, false)
    }

    /// Allocates and registers a ring. With `DIRECT_REGIONS`, only the last hypercall waits for its answer.
    /// If the caller supplies a shadow next, not even that one waits: the adapter refuses the shadow unless
    /// it has taken every page, so a failure still shows.
    pub(crate) fn supply_ring(
        &self,
        queue: QueueType,
        length: usize,
        shadow_follows: bool,
    ) -> Result<RawDma> {
        let firmware = &self.firmware;
        let memory = firmware.allocate(length)?;
        let has_lists =
            (firmware.features.get()).is_some_and(|it| it.contains(Features::DIRECT_REGIONS));
        let pages: Vec<_> = memory.pages().collect();
        let mut calls = pages.chunks(if has_lists { PAGES_PER_LIST } else { 1 });
        while let Some(pages) = calls.next() {
            let list = (pages.len() > 1)
                .then(|| firmware.allocate(PAGE))
                .transpose()?;
            if let Some(list) = &list {
                (pages.iter().enumerate()).for_each(|(at, page)| list.put(8 * at, &page.to_be()));
            }
            let address = list.as_ref().map_or(pages[0], |list| list.address(0));
            if has_lists && (shadow_follows || calls.len() > 0) {
                self.queue_pages(
                    self.page_arguments(queue, PageSize::SIZE_4K, address, pages.len()),
                    list,
                )?;
            } else {
                self.register(queue, PageSize::SIZE_4K, address, pages.len())?;
            }
        }
        Ok(memory)
    }

    fn queue_pages(&self, args: [u64; 4], list: Option<RawDma>) -> Result<()> {
        let (firmware, opcode) = (&self.firmware, Opcode::H_REGISTER_RPAGES);
        let mut lists = lock(&firmware.mailbox);
        lists.extend(list);
        match (firmware.link).queue_hypercall(opcode, firmware.registers(&args))? {
            None | Some(ReturnCode::H_SUCCESS | ReturnCode::H_PAGE_REGISTERED) => Ok(()),
            Some(code) => Err(Error::Hypercall { opcode, code }),
        }
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        self.firmware.resources.leave(self.serial);
        let args = [self.handle, self.frees_by_force.into()];
        if let Err(error) = self.firmware.call(Opcode::H_FREE_RESOURCE, &args) {
            self.firmware.pool.stop_reuse();
            // A link that is gone took the resource with it.
            if !matches!(error, Error::Link(_)) {
                log::warn!("resource {:#x} is leaked: {error}", self.handle);
            }
        }
    }
}
