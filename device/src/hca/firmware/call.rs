//! What all hypercalls share: arguments, replies, handles and control blocks.

use std::fmt::Display;

use ehca_mmio::PAGE_SIZE;
use ehca_mmio::hypercall::{ResourceType, ReturnCode};
use zerocopy::big_endian::U64;
use zerocopy::{Immutable, IntoBytes};

use crate::hca::adapter::Hca;
use crate::hca::table::Handle;
use crate::interface::Reply;
use crate::memory::Unreachable;
use crate::mistake::{Mistake, SWAP_BYTES};

/// r4 to r12.
#[derive(Clone, Copy)]
pub(super) struct Args(pub(super) [u64; 9]);

impl Args {
    pub(super) fn r(&self, register: usize) -> u64 {
        self.0[register - 4]
    }
}

/// H_SUCCESS, with values for these registers.
pub(super) fn success<const N: usize>(values: [(usize, u64); N]) -> Outcome {
    let mut outputs = [0; 9];
    for (register, value) in values {
        outputs[register - 4] = value;
    }
    Ok(Reply {
        code: ReturnCode::H_SUCCESS,
        outputs,
    })
}

pub(super) fn bare(code: ReturnCode) -> Reply {
    Reply {
        code,
        outputs: [0; 9],
    }
}

/// A call that failed by the driver's fault. One that fails otherwise is a [`bare`] reply.
pub(super) struct Refusal {
    pub(super) code: ReturnCode,
    /// Its `place` is empty until `hypercall` fills in the name of the call.
    pub(super) mistake: Box<Mistake>,
}

pub(super) type Outcome<T = Reply> = Result<T, Refusal>;

pub(super) fn refusal(
    code: ReturnCode,
    resource: impl Display,
    rule: impl Display,
    cure: &str,
) -> Refusal {
    Refusal {
        code,
        mistake: Mistake::new("", resource, rule, cure).into(),
    }
}

/// Refuses the call unless a condition holds. The rule is a format string.
macro_rules! ensure {
    ($holds:expr, $code:ident, $resource:expr, $rule:literal, $cure:expr) => {
        let holds: bool = $holds;
        if !holds {
            let code = ehca_mmio::hypercall::ReturnCode::$code;
            return Err($crate::hca::firmware::call::refusal(
                code,
                $resource,
                format_args!($rule),
                $cure,
            ));
        }
    };
}
pub(super) use ensure;

pub(super) const ADAPTER: &str = "the adapter";
pub(super) const REGISTER_ALL: &str = "call H_REGISTER_RPAGES until it returns H_SUCCESS";

fn holds(hca: &Hca, handle: Handle) -> bool {
    hca.qps.holds(handle)
        || hca.completions.queues.holds(handle)
        || hca.events.queues.holds(handle)
        || hca.keys.regions.holds(handle)
        || hca.keys.windows.holds(handle)
}

/// Checks a handle of any type.
pub(super) fn find_any(hca: &Hca, given: u64) -> Outcome<Handle> {
    let (handle, name) = (Handle::from(given), format_args!("handle {given:#x}"));
    if holds(hca, handle) {
        return Ok(handle);
    }
    ensure!(
        !holds(hca, given.swap_bytes().into()),
        H_RH_PARM,
        name,
        "the handle looks little-endian",
        SWAP_BYTES
    );
    let is_stale = hca.qps.once_held(handle)
        || hca.completions.queues.once_held(handle)
        || hca.events.queues.once_held(handle)
        || hca.keys.regions.once_held(handle)
        || hca.keys.windows.once_held(handle);
    let cure = "forget a handle once H_FREE_RESOURCE has succeeded";
    ensure!(
        !is_stale,
        H_RH_PARM,
        handle,
        "the handle is stale: its resource has been freed",
        cure
    );
    let cure = "pass r4 of H_ALLOC_RESOURCE, not a queue's number or a key";
    Err(refusal(
        ReturnCode::H_RH_PARM,
        name,
        "no resource has this handle",
        cure,
    ))
}

pub(super) fn find(hca: &Hca, given: u64, kind: ResourceType) -> Outcome<Handle> {
    let handle = find_any(hca, given)?;
    ensure!(
        handle.kind == kind,
        H_RH_PARM,
        handle,
        "the handle is of the wrong type: the call needs a {kind}",
        "check the order of the arguments"
    );
    Ok(handle)
}

pub(super) fn can_promise(hca: &Hca, pages: u64) -> bool {
    pages <= u64::from(hca.offer.pages) - hca.promised_pages
}

/// Running out is no mistake of the driver's, but the user should hear of it.
pub(super) fn exhausted(hca: &Hca, what: &str) -> Outcome {
    log::info!(
        "adapter {}: it has reached its limit of {what}",
        hca.monitor.index
    );
    Ok(bare(ReturnCode::H_NOT_ENOUGH_RESOURCES))
}

pub(super) fn read_block(hca: &Hca, address: u64, into: &mut [u8]) -> Outcome<()> {
    check_block(address)?;
    (hca.memory.read(address, into)).map_err(|failure| unreachable(ADAPTER, failure))
}

pub(super) fn write_block(
    hca: &Hca,
    address: u64,
    block: &(impl IntoBytes + Immutable),
) -> Outcome {
    check_block(address)?;
    let (memory, bytes) = (&hca.memory, block.as_bytes());
    let written = memory
        .probe(address, bytes.len())
        .and_then(|()| memory.write(address, bytes));
    written.map_err(|failure| unreachable(ADAPTER, failure))?;
    success([])
}

fn check_block(address: u64) -> Outcome<()> {
    let cure = "give each control block and page list a 4 KiB page of its own";
    ensure!(
        address.is_multiple_of(PAGE_SIZE),
        H_PARAMETER,
        ADAPTER,
        "the block at {address:#x} is not aligned to 4 KiB",
        cure
    );
    Ok(())
}

pub(super) fn unreachable(resource: impl Display, failure: Unreachable) -> Refusal {
    refusal(
        ReturnCode::H_PARAMETER,
        resource,
        failure,
        failure.why.cure(),
    )
}

pub(super) fn read_page_list(hca: &Hca, address: u64, count: u64) -> Outcome<Vec<u64>> {
    let mut list = vec![U64::ZERO; count as usize];
    read_block(hca, address, list.as_mut_bytes())?;
    Ok(list.into_iter().map(U64::get).collect())
}

/// The reply to H_REGISTER_RPAGES. The driver never marks its last call, so the count of missing pages decides.
pub(super) fn progress(missing: u64) -> Outcome {
    match missing {
        0 => success([]),
        _ => Ok(bare(ReturnCode::H_PAGE_REGISTERED)),
    }
}
