//! Protection domains, memory regions and memory windows.

mod buffer;
mod copying;
mod on_demand;
mod pinning;
mod region;
mod window;

use std::ffi::c_int;

use ehca_driver::Rights;

use crate::abi::*;
use crate::context::Opened;
use crate::error::or_null;
use crate::handle::{Body, Handle, Owned};
pub(crate) use on_demand::{OnDemandRegions, advise_mr, capabilities as on_demand_capabilities};
pub(crate) use region::Mr;
use region::register;
pub(crate) use window::{Mw, alloc_mw, bind_mw, dealloc_mw};

pub(crate) type Pd = Handle<ehca_driver::Pd>;

impl Body for ehca_driver::Pd {
    type Public = ibv_pd;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_pd, handle));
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
