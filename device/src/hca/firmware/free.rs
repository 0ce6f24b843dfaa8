//! H_FREE_RESOURCE. Once it succeeds, nothing touches the resource's memory again.

use std::sync::Arc;

use ehca_mmio::hypercall::{ResourceType, ReturnCode};
use ehca_mmio::query::ErrorCause;

use super::allocate::count_uses;
use super::call::{Args, Outcome, bare, ensure, find_any, success};
use crate::hca::adapter::Hca;
use crate::hca::queue_pairs::Watch;

pub(super) fn free(hca: &mut Hca, args: Args) -> Outcome {
    let handle = find_any(hca, args.r(5))?;
    let number = handle.number;
    let (users, who) = match handle.kind {
        ResourceType::EQ => (
            hca.events.queues[number].users,
            "queues send their events to it",
        ),
        ResourceType::CQ => (
            hca.completions.queues[number].users,
            "work queues complete to it",
        ),
        ResourceType::QP => (hca.qps[number].users, "queue pairs take receives from it"),
        ResourceType::MR => (
            hca.keys.regions[number].bound_windows,
            "windows are bound to it",
        ),
        _ => (0, ""),
    };
    ensure!(
        users == 0,
        H_RESOURCE,
        handle,
        "it is still in use: {users} {who}",
        "free those first"
    );
    hca.promised_pages -= match handle.kind {
        ResourceType::EQ => hca.events.queues.remove(number).ring.page_count().into(),
        ResourceType::CQ => {
            // The driver is made to ask for the error data first.
            if hca.completions.queues[number].cause != ErrorCause::NONE && args.r(6) == 0 {
                return Ok(bare(ReturnCode::H_R_STATE));
            }
            let cq = hca.completions.remove(number);
            hca.events.queues[cq.affiliation.eq].users -= 1;
            cq.ring.page_count().into()
        }
        ResourceType::QP => free_qp(hca, number),
        ResourceType::MR => {
            let region = hca
                .keys
                .regions
                .remove_keyed(hca.keys.regions[number].grant.key);
            Arc::into_inner(region.pages).map_or(0, |list| list.promised)
        }
        _ => {
            hca.keys.set_window_region(number, None);
            hca.keys
                .windows
                .remove_keyed(hca.keys.windows[number].grant.key);
            0
        }
    };
    success([])
}

/// Gives the number of pages that it had been promised.
fn free_qp(hca: &mut Hca, number: u32) -> u64 {
    count_uses(hca, number, -1);
    let qp = hca.qps.remove(number);
    hca.monitor.forget_qp(number);
    hca.keys.forget_queue_pair(number);
    if qp.is_ready {
        hca.schedule.ready.retain(|&other| other != number);
    }
    if qp.watch != Watch::Off {
        hca.schedule.stop_watching(number);
    }
    if let Some(port) = qp.transport.alias_port() {
        hca.change_link(port, |link| match qp.transport.is_qp0() {
            true => link.qp0 = None,
            false => link.qp1 = None,
        });
    }
    hca.ports.groups.retain(|_, members| {
        members.retain(|&member| member != number);
        !members.is_empty()
    });
    qp.queues
        .rings()
        .map(|ring| u64::from(ring.page_count()))
        .sum()
}
