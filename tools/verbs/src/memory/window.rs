//! Memory windows.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use ehca_driver::{Grant, Region, Rights, Type2Window, Window, Work};

use super::{Mr, Pd, rights};
use crate::abi::*;
use crate::error::{Error, Result, errno, or_null, require};
use crate::handle::{Body, Handle, Owned};
use crate::lock;
use crate::qp::Qp;

pub(crate) type Mw = Handle<Bindable>;

pub(crate) struct Bindable {
    kind: Kind,
    _pd: Arc<Pd>,
}

enum Kind {
    Type1 {
        window: Window,
        /// The region of the latest bind.
        bound: Mutex<Option<Arc<Mr>>>,
        /// The adapter wants a region even to unbind, and a program need not give one.
        placeholder: Region,
    },
    Type2(Type2Window),
}

impl Body for Bindable {
    type Public = ibv_mw;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_mw, handle));
}

pub(crate) extern "C" fn alloc_mw(pd: &Pd, r#type: u32) -> *const Mw {
    static NOTHING: u8 = 0;
    or_null("ibv_alloc_mw", || {
        pd.require_usable()?;
        let kind = match r#type {
            IBV_MW_TYPE_1 => Kind::Type1 {
                window: pd.create_window()?,
                bound: Mutex::default(),
                // SAFETY: the adapter gets no right to write it.
                placeholder: unsafe {
                    pd.register((&raw const NOTHING).cast_mut(), 1, 0, Rights::BIND)
                }?,
            },
            IBV_MW_TYPE_2 => Kind::Type2(pd.create_type_2_window()?),
            _ => return Err(Error::invalid("there is no such type of window")),
        };
        let rkey = match &kind {
            Kind::Type1 { window, .. } => window.key(),
            Kind::Type2(window) => window.first_key(),
        };
        let public = ibv_mw {
            context: pd.context.pointer(),
            pd: pd.pointer(),
            rkey,
            handle: rkey,
            r#type,
        };
        let _pd = pd.share();
        Ok(Handle::create(&pd.context, public, Bindable { kind, _pd }))
    })
}

fn length_of(info: &ibv_mw_bind_info) -> Result<u32> {
    u32::try_from(info.length).map_err(|_| Error::unsupported("windows of 4 GiB"))
}

pub(crate) extern "C" fn bind_mw(qp: &Qp, mw: &Mw, bind: &ibv_mw_bind) -> c_int {
    errno("ibv_bind_mw", || {
        qp.context.adapter.require_alive()?;
        let Kind::Type1 {
            window,
            bound,
            placeholder,
        } = &mw.kind
        else {
            return Err(Error::invalid(
                "a type 2 window is bound by posting IBV_WR_BIND_MW",
            ));
        };
        let info = &bind.bind_info;
        let zero_based = info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0;
        require(!zero_based, "a type 1 window cannot be zero-based")?;
        let length = length_of(info)?;
        let mr = info.mr.filter(|_| length > 0);
        let mut bound = lock(bound);
        // Posting a type 2 bind locks the queue before the region, so the same order holds here.
        let mut batch = qp.driver.sends()?;
        let registration = mr.map(|mr| lock(&mr.0));
        let region = registration.as_ref().map_or(placeholder, |it| &it.region);
        let address = mr.map_or(0, |_| info.addr);
        let work = Work::bind(
            window,
            region,
            address,
            length,
            rights(info.mw_access_flags),
        );
        batch.push(qp.with_flags(work.id(bind.wr_id), bind.send_flags))?;
        drop(registration);
        batch.submit()?;
        *bound = mr.map(Handle::share);
        // SAFETY: the program reads the key after this call, and `bound` keeps other binds out.
        unsafe { (*mw.public()).rkey = window.key() };
        Ok(())
    })
}

impl Mw {
    /// What a posted bind asks of a type 2 window. Only the low byte of `rkey` counts.
    pub(crate) fn grant(&self, rkey: u32, info: &ibv_mw_bind_info) -> Result<Grant> {
        let Kind::Type2(window) = &self.kind else {
            return Err(Error::invalid("a type 1 window is bound by ibv_bind_mw"));
        };
        let registration = lock(&info.mr.ok_or(Error::invalid("the region is NULL"))?.0);
        let (region, access) = (&registration.region, info.mw_access_flags);
        let grant = window.grant(
            rkey as u8,
            region,
            info.addr,
            length_of(info)?,
            rights(access),
        )?;
        // SAFETY: a program has no use for two binds of one window at the same time.
        unsafe { (*self.public()).rkey = grant.key() };
        Ok(match access & IBV_ACCESS_ZERO_BASED {
            0 => grant,
            _ => grant.zero_based(),
        })
    }
}

pub(crate) extern "C" fn dealloc_mw(mw: Owned<Bindable>) -> c_int {
    Handle::destroy("ibv_dealloc_mw", mw)
}
