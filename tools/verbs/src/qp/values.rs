//! The values that a queue pair's attributes may take.

use ehca_driver::mmio::query::{HcaBlock, PortBlock};
use rustix::thread::{CapabilitySet, capabilities};

use crate::abi::*;
use crate::error::{Error, Result, require, supported, within};

/// Every attribute up to `IBV_QP_DEST_QPN`, and the one after the kernel's private bits.
const KNOWN: u32 = (2 * IBV_QP_DEST_QPN - 1) | IBV_QP_RATE_LIMIT;
const CONTROLLED_QKEY: u32 = 1 << 31;

/// The checks of `modify_qp` in Linux's `uverbs_cmd.c`, which come before those of the transition.
/// `port` is the queue pair's. The result is the change's mask and port, as Linux completes them.
pub(super) fn check_as_uverbs(
    attr: &ibv_qp_attr,
    mask: u32,
    port: u8,
    limits: &HcaBlock,
) -> Result<(u32, u8)> {
    let has = |bit| mask & bit != 0;
    let ports = || 1..=limits.num_ports.get();
    supported(mask & !KNOWN == 0, "a bit of the attribute mask")?;
    let mut completed = (mask, attr.port_num);
    if has(IBV_QP_PORT) {
        within("port_num", attr.port_num, ports())?;
    }
    if has(IBV_QP_AV) {
        let named = attr.ah_attr.port_num;
        attr.ah_attr.check("ah_attr.", limits)?;
        let rule = "ah_attr.port_num is not the queue pair's port";
        if has(IBV_QP_STATE) && attr.qp_state == IBV_QPS_RTR {
            require(named == port, rule)?;
        } else {
            require(!has(IBV_QP_PORT) || named == attr.port_num, rule)?;
            completed = (mask | IBV_QP_PORT, named);
        }
    }
    if has(IBV_QP_ALT_PATH) {
        attr.alt_ah_attr.check("alt_ah_attr.", limits)?;
        let is_same = attr.alt_port_num == attr.alt_ah_attr.port_num;
        require(is_same, "alt_port_num is not alt_ah_attr.port_num")?;
    }
    if has(IBV_QP_QKEY) && attr.qkey & CONTROLLED_QKEY != 0 && !may_use_controlled_qkeys() {
        let reason = "a Q_Key with its top bit set needs CAP_NET_RAW";
        return Err(Error::new(libc::EPERM, reason));
    }
    Ok(completed)
}

fn may_use_controlled_qkeys() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_RAW))
}

/// The adapter checks these too, but cannot name them as the program does.
pub(super) fn check_ranges(attr: &ibv_qp_attr, mask: u32, limits: &HcaBlock) -> Result<()> {
    let last_pkey = PortBlock::default().pkey_entries.len() as u32 - 1;
    macro_rules! check {
        ($($bit:ident: $member:ident in $range:expr,)*) => {
            $(if mask & $bit != 0 { within(stringify!($member), attr.$member, $range)?; })*
        };
    }
    check! {
        IBV_QP_PKEY_INDEX: pkey_index in 0..=last_pkey,
        IBV_QP_ALT_PATH: alt_pkey_index in 0..=last_pkey,
        IBV_QP_PATH_MTU: path_mtu in 1..=5,
        IBV_QP_PATH_MIG_STATE: path_mig_state in 0..=2,
        IBV_QP_DEST_QPN: dest_qp_num in 0..=0xff_ffff,
        IBV_QP_TIMEOUT: timeout in 0..=31,
        IBV_QP_ALT_PATH: alt_timeout in 0..=31,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer in 0..=31,
        IBV_QP_RETRY_CNT: retry_cnt in 0..=7,
        IBV_QP_RNR_RETRY: rnr_retry in 0..=7,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic in 0..=limits.max_act_wqs_qp.get(),
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic in 0..=limits.max_rr_qp.get(),
    }
    Ok(())
}
