//! What the adapter and its ports say about themselves.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use ehca_driver::Srq;
use ehca_driver::mmio::query::PortBlock;

use crate::abi::*;
use crate::context::{Context, Opened};
use crate::error::{Error, Result, errno, or_minus_one, require};
use crate::ethernet::{self, is_ethernet};

/// The same limit as the guest driver's.
pub(crate) const MAX_SGES: u32 = 32;

fn device(context: &Context) -> Result<ibv_device_attr> {
    context.adapter.require_alive()?;
    let limits = &context.adapter.limits;
    let guid = limits.node_guid.get().to_be();
    Ok(ibv_device_attr {
        fw_ver: [text(ehca_sysfs::FIRMWARE_VERSION), [0; _]],
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: limits.max_mr_size.get(),
        page_size_cap: rustix::param::page_size() as u64,
        vendor_id: limits.vendor_id.get() >> 8,
        vendor_part_id: limits.vendor_part_id.get() >> 16,
        hw_ver: limits.hw_ver.get(),
        max_qp: limits.max_qp.get(),
        max_qp_wr: limits.max_wqes_wq.get(),
        device_cap_flags: IBV_DEVICE_AUTO_PATH_MIG
            | IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: MAX_SGES,
        max_sge_rd: MAX_SGES,
        max_cq: limits.max_cq.get(),
        max_cqe: limits.max_cqe.get(),
        max_mr: limits.max_mr.get(),
        max_pd: limits.max_pd.get(),
        max_qp_rd_atom: limits.max_rr_qp.get(),
        max_res_rd_atom: limits.max_rr_hca.get(),
        max_qp_init_rd_atom: limits.max_act_wqs_qp.get(),
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: limits.max_mw.get(),
        max_mcast_grp: limits.max_mcast_grp.get(),
        max_mcast_qp_attach: limits.max_mcast_qp_attach.get(),
        max_total_mcast_qp_attach: limits.max_total_mcast_qp_attach.get(),
        max_ah: limits.max_ah.get(),
        max_srq: limits.max_shared_rq.get(),
        max_srq_wr: limits.max_wqes_wq.get(),
        max_srq_sge: Srq::MAX_SGES,
        max_pkeys: PortBlock::default().pkey_entries.len() as u16,
        local_ca_ack_delay: limits.local_ca_ack_delay.get() as u8,
        phys_port_cnt: limits.num_ports.get() as u8,
        ..Default::default()
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ibv_query_device(
    context: Opened,
    attr: &mut MaybeUninit<ibv_device_attr>,
) -> c_int {
    errno("ibv_query_device", || {
        attr.write(device(&context)?);
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn query_device_ex(
    context: Opened,
    input_mask: Option<&u32>,
    attr: *mut u8,
    size: usize,
) -> c_int {
    errno("ibv_query_device_ex", || {
        let is_plain = input_mask.is_none_or(|&mask| mask == 0);
        require(is_plain, "no bit of the input's comp_mask is defined")?;
        let orig_attr = device(&context)?;
        let extended = ibv_device_attr_ex {
            odp_caps: crate::memory::on_demand_capabilities(),
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
            orig_attr,
            ..Default::default()
        };
        // SAFETY: the header passes the size of the program's structure.
        unsafe { fill(attr, size, &extended) };
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn query_port(
    context: Opened,
    port: u8,
    attr: *mut u8,
    size: usize,
) -> c_int {
    const LONGEST_MESSAGE: u64 = 1 << 31;
    errno("ibv_query_port", || {
        let block = context.driver()?.query_port(port)?;
        let mut port = ibv_port_attr {
            state: block.state.get(),
            max_mtu: block.max_mtu.get(),
            active_mtu: block.max_mtu.get(),
            gid_tbl_len: block.gid_tbl_len.get(),
            port_cap_flags: block.capability_mask.get(),
            max_msg_sz: block.max_msg_sz.get().min(LONGEST_MESSAGE) as u32,
            bad_pkey_cntr: block.bad_pkey_cntr.get(),
            qkey_viol_cntr: block.qkey_viol_cntr.get(),
            pkey_tbl_len: block.pkey_tbl_len.get() as u16,
            lid: block.lid.get() as u16,
            sm_lid: block.sm_lid.get() as u16,
            lmc: block.lmc.get() as u8,
            max_vl_num: block.vl_cap.get() as u8,
            sm_sl: block.sm_sl.get() as u8,
            subnet_timeout: block.subnet_timeout.get() as u8,
            init_type_reply: block.init_type_reply.get() as u8,
            active_width: block.phys_width.get() as u8,
            active_speed: block.phys_speed.get() as u8,
            phys_state: block.phys_pstate.get() as u8,
            link_layer: IBV_LINK_LAYER_INFINIBAND,
            ..Default::default()
        };
        if is_ethernet() {
            (port.link_layer, port.flags) = (IBV_LINK_LAYER_ETHERNET, IBV_QPF_GRH_REQUIRED);
            port.port_cap_flags |= IBV_PORT_IP_BASED_GIDS;
        }
        // SAFETY: the header passes the size of the program's structure.
        unsafe { fill(attr, size, &port) };
        Ok(())
    })
}

/// For programs built when the structure ended with `flags`.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_query_port(context: Opened, port: u8, attr: *mut u8) -> c_int {
    // SAFETY: every version of the structure is at least this long.
    unsafe {
        query_port(
            context,
            port,
            attr,
            offset_of!(ibv_port_attr, port_cap_flags2),
        )
    }
}

/// Gives the port's rate in units of 100 Mb/s.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_port_speed(
    context: Opened,
    port: u32,
    speed: &mut MaybeUninit<u64>,
) -> c_int {
    /// Both are indexed by the bit that the port has set.
    const LANES: [u64; 4] = [1, 4, 8, 12];
    const LANE_RATES: [u64; 3] = [25, 50, 100];
    errno("ibv_query_port_speed", || {
        let block = context.driver()?.query_port(port.try_into().unwrap_or(0))?;
        let pick = |table: &[u64], bits: u32| {
            table
                .get(bits.trailing_zeros() as usize)
                .map_or(0, |it| *it)
        };
        speed.write(
            pick(&LANES, block.phys_width.get()) * pick(&LANE_RATES, block.phys_speed.get()),
        );
        Ok(())
    })
}

fn gid_entry(context: &Context, port_num: u32, gid_index: u32) -> Result<ibv_gid_entry> {
    let (Ok(port), Ok(index)) = (port_num.try_into(), gid_index.try_into()) else {
        return Err(Error::invalid("there is no such GID"));
    };
    let (gid_type, ndev_ifindex) = match is_ethernet() {
        true => (IBV_GID_TYPE_ROCE_V2, ethernet::interface_index()),
        false => (IBV_GID_TYPE_IB, 0),
    };
    Ok(ibv_gid_entry {
        gid: ibv_gid(context.driver()?.gid(port, index)?),
        gid_index,
        port_num,
        gid_type,
        ndev_ifindex,
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: Opened,
    port: u8,
    index: u32,
    gid: &mut MaybeUninit<ehca_driver::Gid>,
) -> c_int {
    or_minus_one("ibv_query_gid", || {
        gid.write(gid_entry(&context, port.into(), index)?.gid.0);
        Ok(0)
    })
}

/// Private to rdma-core, whose own programs call it.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: Opened,
    port: u8,
    index: u32,
    gid_type: &mut MaybeUninit<u32>,
) -> c_int {
    or_minus_one("ibv_query_gid_type", || {
        // It has sysfs's two kinds: InfiniBand or RoCE v1, and RoCE v2.
        let entry = gid_entry(&context, port.into(), index)?;
        gid_type.write((entry.gid_type == IBV_GID_TYPE_ROCE_V2).into());
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: Opened,
    port: u32,
    index: u32,
    entry: *mut u8,
    flags: u32,
    size: usize,
) -> c_int {
    errno("ibv_query_gid_ex", || {
        require(flags == 0, "no flags are defined")?;
        // SAFETY: the header passes the size of the program's structure.
        unsafe { fill(entry, size, &gid_entry(&context, port, index)?) };
        Ok(())
    })
}

/// Gives the number of entries, or an errno negated.
#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Opened,
    entries: *mut u8,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let mut count = 0;
    let failure = errno("ibv_query_gid_table", || {
        require(flags == 0, "no flags are defined")?;
        let driver = context.driver()?;
        for port in 1..=driver.ports() {
            for index in 0..driver.query_port(port)?.gid_tbl_len.get() {
                require(count < room, "there is no room for every GID")?;
                let entry = gid_entry(&context, port.into(), index)?;
                // SAFETY: the program has `room` entries of this size.
                unsafe { fill(entries.add(count * size), size, &entry) };
                count += 1;
            }
        }
        Ok(())
    });
    match failure {
        0 => count as isize,
        errno => -(errno as isize),
    }
}

/// In network order, as verbs has them.
fn pkeys(context: &Context, port: u8) -> Result<impl Iterator<Item = u16>> {
    let block = context.driver()?.query_port(port)?;
    let table = (block.pkey_entries.into_iter()).take(block.pkey_tbl_len.get() as usize);
    Ok(table.map(|pkey| pkey.get().to_be()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    context: Opened,
    port: u8,
    index: u32,
    pkey: &mut MaybeUninit<u16>,
) -> c_int {
    or_minus_one("ibv_query_pkey", || {
        let found = pkeys(&context, port)?.nth(index as usize);
        pkey.write(found.ok_or(Error::invalid("there is no such P_Key index"))?);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(context: Opened, port: u8, pkey: u16) -> c_int {
    or_minus_one("ibv_get_pkey_index", || {
        let index = pkeys(&context, port)?.position(|entry| entry == pkey);
        Ok(index.ok_or(Error::new(libc::ENOENT, "the port has no such P_Key"))? as c_int)
    })
}
