//! The structures and requests of `<rdma/ib_user_mad.h>`.

use std::ffi::c_ulong;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What goes before each message, in both directions.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub agent: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    /// From here on, it describes the other end.
    pub qp: U32,
    pub qkey: U32,
    pub lid: U16,
    pub service_level: u8,
    pub path_bits: u8,
    pub has_grh: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: U32,
    pub pkey_index: u16,
    pub reserved: [u8; 6],
}

/// The size of a header for a program that has not asked for `pkey_index`.
pub(super) const OLD_HEADER_SIZE: usize = std::mem::offset_of!(Header, pkey_index);

#[derive(FromBytes)]
#[repr(C)]
pub(super) struct OldRegistration {
    _id: u32,
    pub methods: [[u8; 8]; 2],
    pub qp: u8,
    pub class: u8,
    pub class_version: u8,
    pub oui: [u8; 3],
    pub rmpp_version: u8,
}

#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Registration {
    _id: u32,
    pub qp: u32,
    pub class: u8,
    pub class_version: u8,
    _reserved: u16,
    pub flags: u32,
    pub methods: [u64; 2],
    pub oui: u32,
    pub rmpp_version: u8,
}

/// The flag by which a program does its own segmentation.
pub(super) const USER_RMPP: u32 = 1;

const fn request(direction: u32, number: u32, size: usize) -> u32 {
    direction << 30 | (size as u32) << 16 | 0x1b << 8 | number
}

pub(super) const REGISTER_OLD: u32 = request(3, 1, size_of::<OldRegistration>());
pub(super) const UNREGISTER: u32 = request(1, 2, size_of::<u32>());
pub(super) const ENABLE_PKEY: u32 = request(0, 3, 0);
pub(super) const REGISTER: u32 = request(3, 4, size_of::<Registration>());

/// The size of the argument of an `ioctl` that is ours.
pub(super) fn argument_size(request: c_ulong) -> Option<usize> {
    matches!(
        request as u32,
        REGISTER_OLD | UNREGISTER | ENABLE_PKEY | REGISTER
    )
    .then_some((request >> 16 & 0x3fff) as usize)
}
