//! Protection domains, memory regions and memory windows.

mod buffer;
mod pinning;

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use ehca_driver::{Region, Rights, Window, Work};

use crate::abi::*;
use crate::context::Opened;
use crate::error::{Error, Result, errno, or_null, require, supported};
use crate::handle::{Body, Handle, Owned};
use crate::lock;
use crate::qp::Qp;

pub(crate) type Pd = Handle<ehca_driver::Pd>;
pub(crate) type Mr = Handle<Registered>;
type Mw = Handle<Bindable>;

impl Body for ehca_driver::Pd {
    type Public = ibv_pd;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_pd, handle));
}

pub(crate) struct Registered {
    region: Region,
    _pd: Arc<Pd>,
}

impl Body for Registered {
    type Public = ibv_mr;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_mr, handle));
}

pub(crate) struct Bindable {
    window: Window,
    /// The region of the latest bind.
    bound: Mutex<Option<Arc<Mr>>>,
    /// The adapter wants a region even to unbind, and a program need not give one.
    placeholder: Region,
    _pd: Arc<Pd>,
}

impl Body for Bindable {
    type Public = ibv_mw;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_mw, handle));
}

const RIGHTS: [(u32, Rights); 5] = [
    (IBV_ACCESS_LOCAL_WRITE, Rights::LOCAL_WRITE),
    (IBV_ACCESS_REMOTE_WRITE, Rights::REMOTE_WRITE),
    (IBV_ACCESS_REMOTE_READ, Rights::REMOTE_READ),
    (IBV_ACCESS_REMOTE_ATOMIC, Rights::REMOTE_ATOMIC),
    (IBV_ACCESS_MW_BIND, Rights::BIND),
];

pub(crate) fn rights(access: u32) -> Rights {
    let granted = RIGHTS.into_iter().filter(|(flag, _)| access & flag != 0);
    granted.map(|(_, right)| right).collect()
}

pub(crate) fn access_flags(rights: Rights) -> u32 {
    let granted = RIGHTS.into_iter().filter(|(_, r)| rights.contains(*r));
    granted.map(|(flag, _)| flag).sum()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: Opened) -> *const Pd {
    or_null("ibv_alloc_pd", || {
        let pd = context.driver()?.create_pd();
        let public = ibv_pd {
            context: context.pointer(),
            handle: pd.number(),
        };
        Ok(Handle::create(&context, public, pd))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Owned<ehca_driver::Pd>) -> c_int {
    Handle::destroy("ibv_dealloc_pd", pd)
}

/// The checks are those of Linux's `ib_uverbs_reg_mr`, in its order.
///
/// # Safety
/// The program must have asked for the adapter to reach this memory.
unsafe fn register(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<*const Mr> {
    pd.context.adapter.require_alive()?;
    let offset_mask = rustix::param::page_size() as u64 - 1;
    let agree = (addr.addr() as u64 ^ iova) & offset_mask == 0;
    require(
        agree,
        "iova and addr must have the same offset in their pages",
    )?;
    supported(access & IBV_ACCESS_ON_DEMAND == 0, "on-demand paging")?;
    let hints = IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    let known = access_flags(Rights::all()) | IBV_ACCESS_ZERO_BASED | hints;
    require(access & !known == 0, "an access flag is unknown")?;
    require(
        access & IBV_ACCESS_LOCAL_WRITE != 0
            || access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) == 0,
        "IBV_ACCESS_REMOTE_WRITE and IBV_ACCESS_REMOTE_ATOMIC need IBV_ACCESS_LOCAL_WRITE",
    )?;
    pd.check_handle()?;
    require(
        length > 0,
        "length is 0, and a region needs at least one byte",
    )?;
    // Linux pins for writing if a window could later grant that.
    let is_written = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND) != 0;
    pinning::check(addr, length, is_written)?;
    let iova = if access & IBV_ACCESS_ZERO_BASED != 0 {
        0
    } else {
        iova
    };
    let fits = iova.checked_add(length as u64 - 1).is_some();
    require(fits, "the range from iova wraps around")?;
    // SAFETY: as the caller promises.
    let region = unsafe { pd.register(addr.cast(), length, iova, rights(access)) }?;
    let public = ibv_mr {
        context: pd.context.pointer(),
        pd: pd.pointer(),
        addr,
        length,
        handle: region.lkey(),
        lkey: region.lkey(),
        rkey: region.rkey(),
    };
    let _pd = pd.share();
    Ok(Handle::create(
        &pd.context,
        public,
        Registered { region, _pd },
    ))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *const Mr {
    // SAFETY: the memory is the program's, which asks for just this.
    or_null("ibv_reg_mr", || unsafe {
        register(pd, addr, length, iova, access)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *const Mr {
    // SAFETY: the contract is the same.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *const Mr {
    // SAFETY: the contract is the same.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, access) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Owned<Registered>) -> c_int {
    Handle::destroy("ibv_dereg_mr", mr)
}

pub(crate) extern "C" fn alloc_mw(pd: &Pd, r#type: u32) -> *const Mw {
    static NOTHING: u8 = 0;
    or_null("ibv_alloc_mw", || {
        pd.require_usable()?;
        supported(r#type != IBV_MW_TYPE_2, "type 2 windows")?;
        require(r#type == IBV_MW_TYPE_1, "there is no such type of window")?;
        let nothing = (&raw const NOTHING).cast_mut();
        let body = Bindable {
            window: pd.create_window()?,
            bound: Mutex::default(),
            // SAFETY: the adapter gets no right to write it.
            placeholder: unsafe { pd.register(nothing, 1, 0, Rights::BIND) }?,
            _pd: pd.share(),
        };
        let public = ibv_mw {
            context: pd.context.pointer(),
            pd: pd.pointer(),
            rkey: body.window.key(),
            handle: body.window.key(),
            r#type,
        };
        Ok(Handle::create(&pd.context, public, body))
    })
}

pub(crate) extern "C" fn bind_mw(qp: &Qp, mw: &Mw, bind: &ibv_mw_bind) -> c_int {
    errno("ibv_bind_mw", || {
        qp.context.adapter.require_alive()?;
        let info = &bind.bind_info;
        let zero_based = info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0;
        require(!zero_based, "a type 1 window cannot be zero-based")?;
        let length =
            u32::try_from(info.length).map_err(|_| Error::unsupported("windows of 4 GiB"))?;
        let mr = info.mr.filter(|_| length > 0);
        let region = mr.map_or(&mw.placeholder, |mr| &mr.region);
        let address = mr.map_or(0, |_| info.addr);
        let work = Work::bind(
            &mw.window,
            region,
            address,
            length,
            rights(info.mw_access_flags),
        );
        let mut bound = lock(&mw.bound);
        (qp.driver).post(qp.with_flags(work.id(bind.wr_id), bind.send_flags))?;
        *bound = mr.map(Handle::share);
        // SAFETY: the program reads the key after this call, and `bound` keeps other binds out.
        unsafe { (*mw.public()).rkey = mw.window.key() };
        Ok(())
    })
}

pub(crate) extern "C" fn dealloc_mw(mw: Owned<Bindable>) -> c_int {
    Handle::destroy("ibv_dealloc_mw", mw)
}
