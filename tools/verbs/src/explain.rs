//! Saying why a work request failed, in the terms of the program's author.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use ehca_driver::Remote;
use ehca_driver::device::{AdapterStatus, QpStatus, Status, control};
use log::Level;

use crate::DIRECTORY_VARIABLE;
use crate::abi::*;
use crate::adapter::Adapter;
use crate::shield::shielded;

/// A program that provokes failures on purpose should not be drowned in them.
const MAX_MESSAGES: u32 = 10;

/// The status's name, and what to look at.
fn advice(status: u32) -> Option<(&'static str, &'static str)> {
    macro_rules! table {
        ($($name:ident => $advice:literal,)*) => {
            match status {
                $($name => Some((stringify!($name), $advice)),)*
                _ => None,
            }
        };
    }
    table! {
        IBV_WC_LOC_PROT_ERR => "Each ibv_sge needs the lkey of a region that is still registered and \
            mapped, is in the queue pair's protection domain, and covers the whole entry. \
            Receives, reads and atomics also need IBV_ACCESS_LOCAL_WRITE",
        IBV_WC_LOC_LEN_ERR => "A receive must hold the whole message, a datagram must fit the MTU, \
            and an atomic needs 8 bytes",
        IBV_WC_LOC_QP_OP_ERR => "The queue pair cannot do this operation with these entries. \
            Reads and atomics need a max_rd_atomic above 0",
        IBV_WC_LOC_ACCESS_ERR => "The peer's write with immediate data had a wrong rkey or range, \
            or its send named a key that it cannot invalidate",
        IBV_WC_MW_BIND_ERR => "The region needs IBV_ACCESS_MW_BIND, must cover the window, \
            and must be in the queue pair's protection domain. A type 2 window must be invalidated \
            before it is bound again, with its latest rkey and on the queue pair that bound it",
        IBV_WC_REM_ACCESS_ERR => "The rkey must name a region of the peer's that is still registered \
            and mapped, covers the whole range, and has the IBV_ACCESS_REMOTE flag for this operation",
        IBV_WC_REM_INV_REQ_ERR => "Check the peer's qp_access_flags and max_dest_rd_atomic, \
            the size of its receive, that both sides have one path_mtu, and that an atomic is aligned",
        IBV_WC_REM_OP_ERR => "The peer's receive has a wrong lkey or range",
        IBV_WC_RETRY_EXC_ERR => "The peer never answered. It may have ended, or not be in RTR yet. \
            Otherwise check ah_attr.dlid, dest_qp_num, and that sq_psn is the peer's rq_psn",
        IBV_WC_RNR_RETRY_EXC_ERR => "The peer had no receive posted. Post it earlier, or raise rnr_retry",
    }
}

#[cold]
#[inline(never)]
pub(crate) fn failed_completion(adapter: &Adapter, wc: ibv_wc) {
    static MESSAGES: AtomicU32 = AtomicU32::new(0);
    // Running out of retries is also how a correct program learns that its peer has gone.
    let level = match wc.status {
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR => Level::Info,
        _ => Level::Warn,
    };
    let Some((status, advice)) = advice(wc.status).filter(|_| log::log_enabled!(level)) else {
        return;
    };
    let add_one = |count| (count < MAX_MESSAGES).then_some(count + 1);
    if (MESSAGES.try_update(Ordering::Relaxed, Ordering::Relaxed, add_one)).is_err() {
        return;
    }
    let finding = shielded(|| finding(adapter, &wc)).map_or(String::new(), |it| format!(": {it}"));
    let (id, qp) = (wc.wr_id, wc.qp_num);
    log::log!(
        level,
        "wr_id {id:#x} on QP {qp} failed with {status}{finding}. {advice}"
    );
}

/// The target of the RDMA read that UCX 1.22 posts for a strong fence on any adapter but Mellanox's.
/// 0xff is UCX's value for "no key", so the read fails. UCX then waits for ever without polling, so the
/// warning has to be given when the read is posted.
pub(crate) const UCX_FLUSH: Remote = Remote {
    address: 0,
    key: 0xff,
};

#[cold]
pub(crate) fn ucx_flush() {
    static IS_EXPLAINED: AtomicBool = AtomicBool::new(false);
    if !IS_EXPLAINED.swap(true, Ordering::Relaxed) {
        log::warn!(
            "a read of address 0 with rkey 0xff is about to fail. If this is UCX, \
             its strong fence needs a Mellanox adapter: set UCX_FENCE_MODE=weak"
        );
    }
}

/// What the subnet saw, if this process may ask it.
fn finding(adapter: &Adapter, wc: &ibv_wc) -> Option<String> {
    let directory = std::env::var_os(DIRECTORY_VARIABLE)?;
    let subnet = control::Client::connect(directory).ok()?.status().ok()?;
    let (own, qp) = locate(&subnet, adapter.driver.lid(1).ok()?, wc.qp_num)?;
    match wc.status {
        IBV_WC_LOC_PROT_ERR => {
            let resource = format!("QP {}", wc.qp_num);
            let mistake = own.mistakes.iter().rfind(|it| it.resource == resource)?;
            (mistake.rule.contains("L_Key")).then(|| mistake.rule.clone())
        }
        IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_RETRY_EXC_ERR => {
            let (lid, number) = qp.peer?;
            Some(match locate(&subnet, lid, number) {
                Some((_, peer)) => format!("the peer refused it: {}", peer.last_refusal.as_ref()?),
                None => format!("there is no QP {number} at LID {lid}"),
            })
        }
        _ => None,
    }
}

fn locate(subnet: &Status, lid: u16, number: u32) -> Option<(&AdapterStatus, &QpStatus)> {
    let has_lid = |adapter: &&AdapterStatus| adapter.ports.iter().any(|port| port.lid == lid);
    let adapter = subnet.adapters.iter().find(has_lid)?;
    let qp = adapter.queue_pairs.iter().find(|qp| qp.number == number)?;
    Some((adapter, qp))
}
