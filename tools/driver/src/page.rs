//! Register pages.

use std::sync::Arc;

use ehca_device::Bar;
use ehca_mmio::{Block, Field, FieldOf, PAGE_SIZE, RegisterValue, cqtemm, qpedmm, qptemm};

use crate::error::require;
use crate::{Link, Result};

/// The registers of a queue pair or shared receive queue.
pub(crate) const QP_BLOCKS: &[Block] = &[qptemm::BLOCK, qpedmm::BLOCK];
/// The registers of a completion queue.
pub(crate) const CQ_BLOCKS: &[Block] = &[cqtemm::BLOCK];

/// The register page of a queue pair, shared receive queue or completion queue.
///
/// Registers and fields come from [`ehca_mmio`]. A typed field names its own register:
///
/// ```
/// use ehca_driver::mmio::qpedmm::qpedx_hcr::Value as Hcr;
///
/// let bench = ehca_driver::Bench::new()?;
/// bench.a.qp.page().set_field(Hcr::HOLD_READS, 1)?;
/// assert_eq!(bench.a.qp.page().field(Hcr::HOLD_READS)?, 1);
/// # Ok::<(), ehca_driver::Error>(())
/// ```
pub struct Page {
    pub(crate) link: Arc<dyn Link>,
    pub(crate) offset: u64,
    pub(crate) blocks: &'static [Block],
}

impl Page {
    /// Where the page starts in BAR2.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Loads the register at any offset.
    pub fn load(&self, register: u64) -> Result<u64> {
        Ok(self.link.load(Bar::Pages, self.locate(register)?)?)
    }

    /// Stores to the register at any offset.
    pub fn store(&self, register: u64, value: u64) -> Result<()> {
        Ok(self.link.store(Bar::Pages, self.locate(register)?, value)?)
    }

    /// Loads a whole register, which this kind of page must have.
    pub fn read<R: RegisterValue>(&self) -> Result<R> {
        Ok(self.load(self.offset_of::<R>()?)?.into())
    }

    /// Stores a whole register, which this kind of page must have.
    pub fn write<R: RegisterValue>(&self, value: R) -> Result<()> {
        self.store(self.offset_of::<R>()?, value.into())
    }

    /// Loads one field.
    pub fn field<R: RegisterValue>(&self, field: FieldOf<R>) -> Result<u64> {
        Ok(self.read::<R>()?.get(field))
    }

    /// Changes one field, by a load and a store.
    pub fn set_field<R: RegisterValue>(&self, field: FieldOf<R>, value: u64) -> Result<()> {
        self.set(self.offset_of::<R>()?, field.untyped(), value)
    }

    /// [`Self::field`] for a register that is chosen at run time. It must have that field.
    pub fn get(&self, register: u64, field: Field) -> Result<u64> {
        self.require_field(register, field)?;
        Ok(field.get(self.load(register)?))
    }

    /// [`Self::set_field`] for a register that is chosen at run time. It must have that field.
    pub fn set(&self, register: u64, field: Field, value: u64) -> Result<()> {
        self.require_field(register, field)?;
        let fits = field.get(field.put(value)) == value;
        require(fits, "the value is too wide for the field")?;
        self.store(register, field.with(self.load(register)?, value))
    }

    fn offset_of<R: RegisterValue>(&self) -> Result<u64> {
        let is_here = self.blocks.iter().any(|block| block.name == R::BLOCK);
        require(is_here, "the register is not on this kind of page")?;
        Ok(R::OFFSET)
    }

    /// Registers of one shape, such as those of the read slots, may use each other's fields.
    fn require_field(&self, register: u64, field: Field) -> Result<()> {
        let registers = self.blocks.iter().filter_map(|block| block.at(register));
        let is_its_own = (registers.flat_map(|register| register.fields))
            .any(|own| (own.name, own.mask()) == (field.name, field.mask()));
        require(is_its_own, "the register at that offset has no such field")
    }

    fn locate(&self, register: u64) -> Result<u64> {
        require(register < PAGE_SIZE, "the offset is beyond the page")?;
        Ok(self.offset + register)
    }
}
