//! The ways to allocate and register memory that came after rdma-core 58.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use super::{Mr, Pd, register};
use crate::abi::newer::*;
use crate::error::{Error, or_minus_one, or_null, require, supported};

/// `struct ibv_buf`, which is opaque to the program. The adapter needs no special memory.
struct Buffer {
    start: *mut c_void,
    size: usize,
    pd: *const Pd,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_buf(
    pd: &Pd,
    size: usize,
    buffer: &mut MaybeUninit<Box<Buffer>>,
) -> *const c_void {
    or_null("ibv_alloc_buf", || {
        let mut start = std::ptr::null_mut();
        // SAFETY: it writes one pointer.
        let errno = unsafe { libc::posix_memalign(&mut start, rustix::param::page_size(), size) };
        if errno != 0 {
            return Err(std::io::Error::from_raw_os_error(errno).into());
        }
        let pd = pd.pointer();
        buffer.write(Box::new(Buffer { start, size, pd }));
        Ok(start)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_buf(buffer: Box<Buffer>) {
    // SAFETY: it came from `posix_memalign`, and goes with its one owner.
    unsafe { libc::free(buffer.start) };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_export_buf_dmabuf_fd(_: &Buffer) -> c_int {
    or_minus_one("ibv_export_buf_dmabuf_fd", || {
        Err(Error::new(libc::ENODATA, "the buffer is no dma-buf"))
    })
}

impl Buffer {
    fn check(&self, pd: &Pd, addr: *mut c_void, length: usize) -> crate::error::Result<()> {
        let is_own = self.pd == pd.pointer();
        require(is_own, "the buffer belongs to another protection domain")?;
        let offset = addr.addr().checked_sub(self.start.addr());
        let room = offset.and_then(|offset| self.size.checked_sub(offset));
        let fits = room.is_some_and(|room| length <= room);
        require(fits, "the range is not within the buffer")
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: &Pd,
    buffer: &Buffer,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *const Mr {
    or_null("ibv_reg_buf_mr", || {
        buffer.check(pd, addr, length)?;
        // SAFETY: the contract is the same.
        unsafe { register(pd, addr, length, addr.addr() as u64, access) }
    })
}

/// It reads only members that the mask names, since an older program's structure is shorter.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: &Pd, init: *const ibv_mr_init_attr) -> *const Mr {
    const KNOWN: u64 = IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF;
    // SAFETY: the program has set each member that the mask names, and those before the mask.
    or_null("ibv_reg_mr_ex", || unsafe {
        let (length, mask) = ((*init).length, (*init).comp_mask);
        let has = |bit| mask & bit != 0;
        supported(mask & !KNOWN == 0, "dma-buf and DMA handles")?;
        require(has(IBV_REG_MR_MASK_ADDR), "comp_mask names no address")?;
        let addr = (*init).addr;
        if has(IBV_REG_MR_MASK_BUF) {
            let buffer = (*init).buf.cast::<Buffer>().as_ref();
            (buffer.ok_or(Error::invalid("the buffer is NULL"))?).check(pd, addr, length)?;
        }
        let iova = match has(IBV_REG_MR_MASK_IOVA) {
            true => (*init).iova,
            false => addr.addr() as u64,
        };
        register(pd, addr, length, iova, (*init).access)
    })
}
