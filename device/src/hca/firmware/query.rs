//! H_QUERY_HCA, H_QUERY_PORT and H_ERROR_DATA.

use std::mem::offset_of;

use ehca_mmio::bar0::{DEVICE_ID, MSIX_VECTORS};
use ehca_mmio::control::QpState;
use ehca_mmio::extension::Features;
use ehca_mmio::hypercall::{ResourceType, ReturnCode};
use ehca_mmio::query::{ErrorBlock, ErrorCause, HcaBlock, PortBlock, PortState, error_type};
use ehca_qp::{MAX_MESSAGE, PKEYS};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U32;

use super::call::{Args, Outcome, bare, ensure, find_any, success, write_block};
use super::ports::find_port;
use crate::agent::attributes::VENDOR;
use crate::hca::adapter::Hca;
use crate::hca::agents::HARDWARE_VERSION;

/// What IBM's driver adds to a consumer's request.
const SPARE_CQ_ENTRIES: u32 = 20;
const SPARE_WORK_SLOTS: u32 = 2;
const SPARE_DATAGRAM_SGES: u32 = 2;
/// The stride at which IBM's driver looks a P_Key up, by mistake.
const PKEY_LOOKUP_STRIDE: usize = 32;

fn count(value: usize) -> U32 {
    U32::new(value as u32)
}

pub(super) fn query_hca(hca: &mut Hca, args: Args) -> Outcome {
    let (offer, reads) = (&hca.offer, hca.offer.reads_with(hca.setup.features));
    let groups = if hca.is_ethernet() {
        0
    } else {
        offer.multicast_groups
    };
    let block = HcaBlock {
        cur_qp: count(hca.qps.len()),
        cur_cq: count(hca.completions.queues.len()),
        cur_eq: count(hca.events.queues.len()),
        cur_mr: count(hca.keys.regions.len()),
        cur_mw: count(hca.keys.windows.len()),
        cur_mcast_grp: count(hca.ports.groups.len()),
        cur_qp_attached_mcast_grp: count(hca.ports.groups.values().map(Vec::len).sum()),
        max_qp: offer.queue_pairs.into(),
        max_shared_rq: offer.queue_pairs.into(),
        max_cq: offer.completion_queues.into(),
        max_eq: count(MSIX_VECTORS.into()),
        max_isns_eq: count(MSIX_VECTORS.into()),
        max_neq: 1.into(),
        max_mr: offer.regions.into(),
        max_mw: offer.windows.into(),
        max_mrwpte: offer.pages.into(),
        max_mr_size: (u64::from(offer.pages) << 20).into(),
        max_mcast_grp: groups.into(),
        max_mcast_qp_attach: offer.group_members.into(),
        max_total_mcast_qp_attach: (groups * offer.group_members).into(),
        // The adapter keeps nothing for either.
        max_pd: (1 << 24).into(),
        max_ah: (1 << 24).into(),
        max_cqe: offer.cq_entries.saturating_sub(SPARE_CQ_ENTRIES).into(),
        max_wqes_wq: offer.work_slots.saturating_sub(SPARE_WORK_SLOTS).into(),
        max_sge: offer.sges.saturating_sub(SPARE_DATAGRAM_SGES).into(),
        max_sge_rd: offer.sges.saturating_sub(SPARE_DATAGRAM_SGES).into(),
        max_partitions: count(PKEYS),
        max_rr_qp: reads.into(),
        max_act_wqs_qp: reads.into(),
        max_rr_hca: (reads * offer.queue_pairs).into(),
        memory_page_size_supported: offer.page_sizes.bits().into(),
        local_ca_ack_delay: 15.into(),
        num_ports: count(hca.port_count()),
        vendor_id: (VENDOR << 8).into(),
        vendor_part_id: (u32::from(DEVICE_ID) << 16).into(),
        hw_ver: HARDWARE_VERSION.into(),
        node_guid: hca.identity.node_guid.into(),
        hca_cap_indicators: offer.capabilities.bits().into(),
        ..HcaBlock::default()
    };
    write_block(hca, args.r(5), &block)
}

pub(super) fn query_port(hca: &mut Hca, args: Args) -> Outcome {
    const POLLING: u32 = 2;
    const LINK_UP: u32 = 5;
    // An eHCA has 4X or 12X ports, and pyverbs 44 calls 12X invalid.
    const WIDTH_4X: u32 = 2;
    const SPEED_DDR: u32 = 2;
    let index = find_port(hca, args.r(5))?;
    let (address, link) = (&hca.ports.addresses[index], &hca.ports.links[index]);
    let (state, gid) = (link.state(), u128::from_be_bytes(address.gid));
    let info = hca.port_info(index as u8 + 1);
    // Programs that were written for Linux's RoCE ports look for the address at index 1.
    let (gids, manager_lid) = match hca.is_ethernet() {
        true => (2, 0),
        false => (1, info.manager_lid.get()),
    };
    let mut block = PortBlock {
        state: state.0.into(),
        phys_state: state.0.into(),
        phys_pstate: if state == PortState::DOWN {
            POLLING
        } else {
            LINK_UP
        }
        .into(),
        phys_width: WIDTH_4X.into(),
        phys_speed: SPEED_DDR.into(),
        port_nr: count(index + 1),
        lid: count(address.lid.into()),
        sm_lid: count(manager_lid.into()),
        sm_sl: count(info.manager_level().into()),
        subnet_timeout: count(info.subnet_timeout().into()),
        capability_mask: link.capabilities.bits().into(),
        bad_pkey_cntr: link.pkey_violations.into(),
        qkey_viol_cntr: link.qkey_violations.into(),
        pkey_tbl_len: count(PKEYS),
        pkey_entries: address.pkeys.map(Into::into),
        gid_tbl_len: count(gids),
        gid_prefix: ((gid >> 64) as u64).into(),
        max_msg_sz: u64::from(MAX_MESSAGE).into(),
        max_mtu: count(hca.path_mtu().0.into()),
        vl_cap: 1.into(),
        ..PortBlock::default()
    };
    block.guid_entries[..gids].fill((gid as u64).into());
    let table = &mut block.as_mut_bytes()[offset_of!(PortBlock, pkey_entries)..];
    for (place, pkey) in table.chunks_mut(PKEY_LOOKUP_STRIDE).zip(address.pkeys) {
        place[..2].copy_from_slice(&pkey.to_be_bytes());
    }
    write_block(hca, args.r(6), &block)?;
    let is_told = hca.setup.features.contains(Features::SUBNET_MANAGEMENT);
    success([(4, (is_told && hca.ports.expects_manager).into())])
}

pub(super) fn error_data(hca: &mut Hca, args: Args) -> Outcome {
    let handle = find_any(hca, args.r(5))?;
    let is_qp = handle.kind == ResourceType::QP;
    ensure!(
        is_qp || handle.kind == ResourceType::CQ,
        H_RH_PARM,
        handle,
        "only a QP or a CQ has error data",
        "pass the handle that the event's token stands for"
    );
    let (kind, cause, has_failed) = if is_qp {
        let qp = &hca.qps[handle.number];
        (1, qp.transport.cause(), qp.state() == QpState::ERR)
    } else {
        let cause = hca.completions.queues[handle.number].cause;
        (4, cause, cause != ErrorCause::NONE)
    };
    if !has_failed {
        return Ok(bare(ReturnCode::H_R_STATE));
    }
    let block = ErrorBlock {
        length: (size_of::<ErrorBlock>() as u64).into(),
        resource: args.r(5).into(),
        kind: error_type::TYPE.put(kind).into(),
        aer: u64::from(cause.0).into(),
        ..ErrorBlock::default()
    };
    write_block(hca, args.r(6), &block)
}
