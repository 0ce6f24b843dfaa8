//! Memory regions.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use ehca_driver::{Region, Rights};

use super::on_demand::{self, OnDemand};
use super::{Pd, access_flags, pinning, rights};
use crate::abi::*;
use crate::error::{Error, Result, errno, or_null, require};
use crate::handle::{Body, Handle, Owned};
use crate::lock;

pub(crate) type Mr = Handle<Registered>;

/// Re-registration replaces all of it.
pub(crate) struct Registered(pub(super) Mutex<Registration>);

pub(super) struct Registration {
    /// Its place in the list that `ibv_advise_mr` searches.
    on_demand: Option<OnDemand>,
    pub(super) region: Region,
    request: Request,
    pd: Arc<Pd>,
}

/// What a program has asked to register.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) start: usize,
    pub(super) length: usize,
    pub(super) iova: u64,
    pub(super) access: u32,
}

impl Body for Registered {
    type Public = ibv_mr;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_mr, handle));

    fn is_busy(&self) -> bool {
        lock(&self.0).region.may_have_type_2_windows()
    }
}

impl Request {
    pub(super) fn has(&self, flags: u32) -> bool {
        self.access & flags != 0
    }

    /// Linux pins for writing if a window could later grant that.
    pub(super) fn is_written(&self) -> bool {
        self.has(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)
    }

    /// The checks are those of Linux's `ib_uverbs_reg_mr`, in its order.
    fn check(&self, pd: &Pd) -> Result<()> {
        pd.context.adapter.require_alive()?;
        let offset_mask = rustix::param::page_size() as u64 - 1;
        require(
            (self.start as u64 ^ self.iova) & offset_mask == 0,
            "iova and addr must have the same offset in their pages",
        )?;
        let hints = IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
        let kinds = IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND;
        let known = access_flags(Rights::all()) | kinds | hints;
        require(!self.has(!known), "an access flag is unknown")?;
        require(
            self.has(IBV_ACCESS_LOCAL_WRITE)
                || !self.has(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC),
            "IBV_ACCESS_REMOTE_WRITE and IBV_ACCESS_REMOTE_ATOMIC need IBV_ACCESS_LOCAL_WRITE",
        )?;
        pd.check_handle()
    }

    /// # Safety
    /// The program must have asked for the adapter to reach this memory.
    unsafe fn register(self, pd: &Pd) -> Result<Registration> {
        self.check(pd)?;
        let start = std::ptr::with_exposed_provenance_mut::<c_void>(self.start);
        let mut length = self.length;
        if self.has(IBV_ACCESS_ON_DEMAND) {
            length = on_demand::reachable_length(&self)?;
        } else if length > 0 {
            pinning::check(start, length, self.is_written())?;
        }
        let iova = match self.has(IBV_ACCESS_ZERO_BASED) {
            true => 0,
            false => self.iova,
        };
        let fits = iova.checked_add(length.saturating_sub(1) as u64).is_some();
        require(fits, "the range from iova wraps around")?;
        // SAFETY: as the caller promises.
        let region = unsafe { pd.register(start.cast(), length, iova, rights(self.access)) }?;
        if self.is_written() {
            super::copying::start_for(pd.context.adapter, length);
        }
        Ok(Registration {
            on_demand: OnDemand::list(pd, &region, self),
            region,
            request: self,
            pd: pd.share(),
        })
    }
}

/// # Safety
/// The program must have asked for the adapter to reach this memory.
pub(super) unsafe fn register(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<*const Mr> {
    let request = Request {
        start: addr.expose_provenance(),
        length,
        iova,
        access,
    };
    // SAFETY: as the caller promises.
    let registration = unsafe { request.register(pd) }?;
    let region = &registration.region;
    let public = ibv_mr {
        context: pd.context.pointer(),
        pd: pd.pointer(),
        addr,
        length,
        handle: region.lkey(),
        lkey: region.lkey(),
        rkey: region.rkey(),
    };
    let body = Registered(Mutex::new(registration));
    Ok(Handle::create(&pd.context, public, body))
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

/// Keeps the keys if the same memory will do, as the guest's driver does. A failure changes nothing.
///
/// # Safety
/// As for [`register`].
unsafe fn reregister(mr: &Mr, flags: u32, pd: Option<&Pd>, asked: Request) -> Result<()> {
    mr.require_usable()?;
    if mr.is_shared() || mr.is_busy() {
        return Err(Error::new(libc::EBUSY, "a window is bound to the region"));
    }
    let mut current = lock(&mr.0);
    let pd = match flags & IBV_REREG_MR_CHANGE_PD {
        0 => Arc::clone(&current.pd),
        _ => {
            (pd.ok_or(Error::invalid("the protection domain is NULL"))?).share_with(&mr.context)?
        }
    };
    let (old, is_moved) = (
        current.request,
        flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0,
    );
    let request = Request {
        access: match flags & IBV_REREG_MR_CHANGE_ACCESS {
            0 => old.access,
            _ => asked.access,
        },
        ..if is_moved { asked } else { old }
    };
    let gained = request.access & !old.access;
    let needs_other_pages = gained & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND) != 0
        || (request.access ^ old.access) & (IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND) != 0;
    if is_moved || needs_other_pages {
        // SAFETY: as the caller promises.
        *current = unsafe { request.register(&pd) }?;
    } else {
        request.check(&pd)?;
        current.region.reregister(&pd, rights(request.access))?;
        current.on_demand = None;
        current.on_demand = OnDemand::list(&pd, &current.region, request);
        (current.request, current.pd) = (request, pd);
    }
    // SAFETY: the program reads the structure after this call, and the lock keeps other calls out.
    let public = unsafe { &mut *mr.public() };
    (public.lkey, public.rkey) = (current.region.lkey(), current.region.rkey());
    public.addr = std::ptr::with_exposed_provenance_mut(request.start);
    (public.pd, public.length) = (current.pd.pointer(), request.length);
    Ok(())
}

/// The first checks are libibverbs' own, and the rest the kernel's.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: &Mr,
    flags: u32,
    pd: Option<&Pd>,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> c_int {
    let mut failure = IBV_REREG_MR_ERR_INPUT;
    let outcome = errno("ibv_rereg_mr", || {
        require(
            flags & !IBV_REREG_MR_FLAGS_SUPPORTED == 0,
            "a flag is unknown",
        )?;
        require(
            flags & IBV_REREG_MR_CHANGE_TRANSLATION == 0 || (length > 0 && !addr.is_null()),
            "a new translation needs an address and a length",
        )?;
        require(
            flags & IBV_REREG_MR_CHANGE_ACCESS != 0 || access == 0,
            "access flags need IBV_REREG_MR_CHANGE_ACCESS",
        )?;
        failure = IBV_REREG_MR_ERR_CMD;
        require(flags != 0, "no flag says what to change")?;
        let asked = Request {
            start: addr.expose_provenance(),
            length,
            iova: addr.addr() as u64,
            access,
        };
        // SAFETY: the memory is the program's, which asks for just this.
        unsafe { reregister(mr, flags, pd, asked) }
    });
    if outcome == 0 { 0 } else { failure }
}
