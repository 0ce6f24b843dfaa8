//! What rdma-core 65 declares and 44 does not. `layout_test` uses 44's header, so it skips these.

use std::ffi::{c_int, c_void};

pub(crate) const IBV_REG_MR_MASK_IOVA: u64 = 1 << 0;
pub(crate) const IBV_REG_MR_MASK_ADDR: u64 = 1 << 1;
pub(crate) const IBV_REG_MR_MASK_BUF: u64 = 1 << 5;

#[repr(C)]
pub(crate) struct ibv_mr_init_attr {
    pub(crate) length: usize,
    pub(crate) access: u32,
    pub(crate) comp_mask: u64,
    pub(crate) iova: u64,
    pub(crate) addr: *mut c_void,
    fd: c_int,
    fd_offset: u64,
    dmah: *const c_void,
    pub(crate) buf: *const c_void,
}
