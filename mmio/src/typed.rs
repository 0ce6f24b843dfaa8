//! Register values and fields that know their register, so that one cannot be used for another.

use core::marker::PhantomData;

use crate::Field;

/// What one register holds. Each register's module has such a type, named `Value`.
pub trait RegisterValue: Copy + From<u64> + Into<u64> {
    /// The name of the register's [`Block`](crate::Block).
    const BLOCK: &'static str;
    /// Bytes from the start of the page.
    const OFFSET: u64;

    /// The value of one of its fields.
    fn get(self, field: FieldOf<Self>) -> u64 {
        field.untyped().get(self.into())
    }

    /// The same with one field changed to `value`, which is cut to the field's width.
    ///
    /// ```
    /// use ehca_mmio::{RegisterValue, qpedmm::qpedx_phh::Value as Phh};
    ///
    /// assert_eq!(Phh(0).with(Phh::HOP_LIMIT, 64), Phh(0x40));
    /// ```
    ///
    /// A field of another register does not compile:
    ///
    /// ```compile_fail,E0308
    /// use ehca_mmio::{RegisterValue, qpedmm::{qpedx_hcr, qpedx_phh}};
    ///
    /// let _ = qpedx_phh::Value(0).with(qpedx_hcr::Value::HOLD_READS, 1);
    /// ```
    #[must_use]
    fn with(self, field: FieldOf<Self>, value: u64) -> Self {
        field.untyped().with(self.into(), value).into()
    }
}

/// A field of the register whose value is an `R`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FieldOf<R>(Field, PhantomData<R>);

impl<R> FieldOf<R> {
    pub(crate) const fn new(field: Field) -> Self {
        Self(field, PhantomData)
    }

    /// Its name and its bits.
    pub const fn untyped(self) -> Field {
        self.0
    }
}
