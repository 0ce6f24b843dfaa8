//! H_REGISTER_RPAGES for rings and shadows. A region's pages are in `regions`.

use ehca_mmio::control::QpState;
use ehca_mmio::extension::{CqShadow, Features, QpShadow};
use ehca_mmio::hypercall::{PageSize, QueueType, ResourceType, ReturnCode, rpages_controls};

use super::call::{
    Args, Outcome, REGISTER_ALL, ensure, find_any, progress, read_page_list, refusal, success,
    unreachable,
};
use super::regions::{LIST_LENGTH, add_region_pages};
use crate::hca::adapter::Hca;
use crate::hca::doorbells;
use crate::hca::ring::Ring;
use crate::hca::table::Handle;

const SHADOW_ALIGNMENT: u64 = 64;

pub(super) fn register_pages(hca: &mut Hca, args: Args) -> Outcome {
    let (handle, address, count) = (find_any(hca, args.r(6))?, args.r(7), args.r(8));
    let size = PageSize(rpages_controls::PAGE_SIZE.get(args.r(5)) as u8);
    let queue = QueueType(rpages_controls::QUEUE_TYPE.get(args.r(5)) as u8);
    match (handle.kind, queue) {
        (ResourceType::MR, QueueType::PRIMARY) => {
            return add_region_pages(hca, handle, size, address, count);
        }
        (ResourceType::QP | ResourceType::CQ, QueueType::SHADOW) => {
            return add_shadow(hca, handle, address);
        }
        _ => {}
    }
    let is_list =
        hca.setup.features.contains(Features::DIRECT_REGIONS) && (2..=LIST_LENGTH).contains(&count);
    let addresses = match is_list {
        true => read_page_list(hca, address, count)?,
        false => vec![address],
    };
    let Some(ring) = ring_mut(hca, handle, queue) else {
        let rule = format_args!("it has no ring of queue type {queue}");
        return Err(refusal(
            ReturnCode::H_PARAMETER,
            handle,
            rule,
            "use type 1 for a receive queue, and 0 for all else",
        ));
    };
    let lacking = ring.missing_pages();
    let (pages, piece, wanted) = (
        ring.page_count(),
        ring.piece_size(),
        u64::from(!ring.is_small()),
    );
    let cure = "register as many pages as H_ALLOC_RESOURCE asked for, the send queue's as type 0 and the receive queue's as 1";
    ensure!(
        lacking > 0,
        H_TABLE_FULL,
        handle,
        "all {pages} pages of that ring are registered already",
        cure
    );
    ensure!(
        size == PageSize::SIZE_4K,
        H_PARAMETER,
        handle,
        "a ring's page size code is 0, not {size}",
        "clear bits 48 to 55 of r5"
    );
    ensure!(
        addresses.len() <= lacking as usize,
        H_PARAMETER,
        handle,
        "{count} pages are more than that ring lacks",
        cure
    );
    let cure = "register a ring one page at a time, and a small queue with count 0";
    ensure!(
        count == wanted || is_list,
        H_PARAMETER,
        handle,
        "the count must be {wanted}, not {count}",
        cure
    );
    for &address in &addresses {
        ensure!(
            address.is_multiple_of(piece),
            H_PARAMETER,
            handle,
            "{address:#x} is not aligned to {piece} bytes",
            "align each page, or small queue, to its size"
        );
        hca.memory
            .probe(address, piece as usize)
            .map_err(|failure| unreachable(handle, failure))?;
    }
    let missing = lacking - addresses.len() as u32;
    if let Some(ring) = ring_mut(hca, handle, queue) {
        addresses
            .into_iter()
            .for_each(|address| ring.add_page(address));
    }
    progress(match handle.kind {
        ResourceType::QP => hca.qps[handle.number].queues.missing_pages().into(),
        _ => missing.into(),
    })
}

fn ring_mut(hca: &mut Hca, handle: Handle, queue: QueueType) -> Option<&mut Ring> {
    match (handle.kind, queue) {
        (ResourceType::EQ, QueueType::PRIMARY) => Some(&mut hca.events.queues[handle.number].ring),
        (ResourceType::CQ, QueueType::PRIMARY) => {
            Some(&mut hca.completions.queues[handle.number].ring)
        }
        (ResourceType::QP, QueueType::PRIMARY) => hca.qps[handle.number].queues.send.as_mut(),
        (ResourceType::QP, QueueType::RECEIVE) => {
            Some(&mut hca.qps[handle.number].queues.receive.as_mut()?.ring)
        }
        _ => None,
    }
}

fn add_shadow(hca: &mut Hca, handle: Handle, address: u64) -> Outcome {
    let is_accepted = hca.setup.features.contains(Features::SHADOW_DOORBELLS);
    ensure!(
        is_accepted,
        H_PARAMETER,
        handle,
        "shadow doorbells have not been accepted",
        "set their bit in features_on"
    );
    let (number, is_qp) = (handle.number, handle.kind == ResourceType::QP);
    let (size, missing, is_unused) = if is_qp {
        let qp = &hca.qps[number];
        (
            size_of::<QpShadow>(),
            qp.queues.missing_pages(),
            qp.queues.shadow.is_none() && qp.state() == QpState::RESET,
        )
    } else {
        let cq = &hca.completions.queues[number];
        (
            size_of::<CqShadow>(),
            cq.ring.missing_pages(),
            cq.shadow.is_none() && cq.users == 0,
        )
    };
    ensure!(
        missing == 0,
        H_PARAMETER,
        handle,
        "its rings are half-registered",
        REGISTER_ALL
    );
    ensure!(
        is_unused,
        H_R_STATE,
        handle,
        "it has a shadow already, or is in use",
        "register one shadow, right after the rings"
    );
    ensure!(
        address.is_multiple_of(SHADOW_ALIGNMENT),
        H_PARAMETER,
        handle,
        "the shadow at {address:#x} is not aligned",
        "align it to 64 bytes"
    );
    ensure!(
        address.checked_add(size as u64).is_some(),
        H_PARAMETER,
        handle,
        "the shadow at {address:#x} wraps around",
        "move it"
    );
    (hca.memory.probe(address, size)).map_err(|failure| unreachable(handle, failure))?;
    match is_qp {
        true => doorbells::adopt_shadow(hca, number, address),
        false => hca.completions.queues[number].shadow = Some(address),
    }
    success([])
}
