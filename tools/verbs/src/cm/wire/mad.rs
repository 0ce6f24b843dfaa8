//! A management datagram: section 13.4 of the specification.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const BASE_VERSION: u8 = 1;
/// Communication management and subnet administration have the same version.
const CLASS_VERSION: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Mad {
    base_version: u8,
    class: u8,
    class_version: u8,
    pub(crate) method: u8,
    pub(crate) status: U16,
    class_specific: U16,
    pub(crate) transaction: U64,
    pub(crate) attribute: U16,
    reserved: U16,
    modifier: U32,
    pub(super) data: [u8; 232],
}

impl Mad {
    pub(super) fn new(class: u8, method: u8, attribute: u16, transaction: u64) -> Self {
        Self {
            base_version: BASE_VERSION,
            class,
            class_version: CLASS_VERSION,
            method,
            transaction: transaction.into(),
            attribute: attribute.into(),
            ..Self::new_zeroed()
        }
    }

    pub(super) fn is_of(&self, class: u8) -> bool {
        (self.base_version, self.class, self.class_version) == (BASE_VERSION, class, CLASS_VERSION)
    }
}
