//! On-demand paging. The adapter goes by virtual address anyway, so such a region only skips the check
//! that its pages are there.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use ehca_driver::Region;

use super::region::Request;
use super::{Pd, pinning};
use crate::abi::*;
use crate::error::{Error, Result, errno, require, supported};
use crate::lock;

pub(crate) fn capabilities() -> ibv_odp_caps {
    const MESSAGES: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV;
    let rc = IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    ibv_odp_caps {
        general_caps: IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
        // RC, UC and UD.
        per_transport_caps: [
            MESSAGES | IBV_ODP_SUPPORT_SRQ_RECV | rc,
            MESSAGES | IBV_ODP_SUPPORT_WRITE,
            MESSAGES | IBV_ODP_SUPPORT_SRQ_RECV,
        ],
    }
}

/// The length to register. An implicit region, from NULL for `SIZE_MAX` bytes, is the whole address space.
pub(super) fn reachable_length(request: &Request) -> Result<usize> {
    let whole = usize::try_from(ehca_driver::Pd::ADDRESS_SPACE).unwrap_or(usize::MAX);
    if (request.start, request.length) == (0, usize::MAX) {
        require(request.iova == 0, "an implicit region needs iova 0")?;
        return Ok(whole);
    }
    let end = request.start.checked_add(request.length);
    let fits = end.is_some_and(|end| end <= whole);
    require(fits, "the range is beyond the address space").map(|()| request.length)
}

/// A context's on-demand regions by their L_Keys.
pub(crate) type OnDemandRegions = Arc<Mutex<HashMap<u32, Listed>>>;

#[derive(Clone, Copy)]
pub(crate) struct Listed {
    pd: u32,
    /// What a scatter entry calls its first byte.
    address: u64,
    request: Request,
}

/// Keeps a region in its context's list.
pub(super) struct OnDemand {
    regions: OnDemandRegions,
    key: u32,
}

impl OnDemand {
    /// Lists the region, if it is paged on demand.
    pub(super) fn list(pd: &Pd, region: &Region, request: Request) -> Option<Self> {
        request.has(IBV_ACCESS_ON_DEMAND).then(|| {
            let (regions, key) = (Arc::clone(&pd.context.on_demand), region.lkey());
            let (pd, address) = (pd.number(), region.address());
            lock(&regions).insert(
                key,
                Listed {
                    pd,
                    address,
                    request,
                },
            );
            Self { regions, key }
        })
    }
}

impl Drop for OnDemand {
    fn drop(&mut self) {
        lock(&self.regions).remove(&self.key);
    }
}

/// The errors are those of Linux's `mlx5_ib_advise_mr_prefetch`.
fn prefetch(pd: &Pd, sge: &ibv_sge, advice: u32, must_succeed: bool) -> Result<()> {
    let listed = lock(&pd.context.on_demand).get(&sge.lkey).copied();
    let listed = listed.ok_or(Error::invalid("an lkey names no on-demand region"))?;
    let is_written = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
    if listed.pd != pd.number() || (is_written && !listed.request.is_written()) {
        let reason = "a region is in another protection domain, or cannot be written";
        return Err(Error::new(libc::EPERM, reason));
    }
    let (length, whole) = (sge.length as usize, listed.request.length);
    let offset = (sge.addr.checked_sub(listed.address)).and_then(|it| usize::try_from(it).ok());
    let offset = offset.filter(|&offset| offset <= whole && length <= whole - offset);
    let outcome = match offset {
        None => Err(Error::new(libc::EFAULT, "a range is not within its region")),
        Some(_) if length == 0 || advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Ok(()),
        Some(offset) => pinning::populate(listed.request.start + offset, length, is_written),
    };
    outcome.or_else(|error| if must_succeed { Err(error) } else { Ok(()) })
}

pub(crate) unsafe extern "C" fn advise_mr(
    pd: &Pd,
    advice: u32,
    flags: u32,
    first: *const ibv_sge,
    count: u32,
) -> c_int {
    errno("ibv_advise_mr", || {
        pd.require_usable()?;
        supported(
            advice <= IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
            "this advice",
        )?;
        require(flags & !IBV_ADVISE_MR_FLAG_FLUSH == 0, "a flag is unknown")?;
        require(count > 0, "the list is empty")?;
        // SAFETY: the program's list has that many entries.
        let list = unsafe { array(first, count) }?;
        (list.iter()).try_for_each(|sge| prefetch(pd, sge, advice, flags != 0))
    })
}
