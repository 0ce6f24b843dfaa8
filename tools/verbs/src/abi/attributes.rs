//! The structures that a program passes in, or has filled.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::address::Ah;
use crate::cq::Cq;
use crate::events::Channel;
use crate::memory::{Mr, Mw, Pd};
use crate::srq::Srq;

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub(crate) struct ibv_gid(pub(crate) ehca_driver::Gid);

structures! {
    #[derive(Default)]
    ibv_device_attr {
        fw_ver: [[u8; 32]; 2], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, unused_1: [u32; 2],
        max_mw: u32, unused_2: [u32; 2], max_mcast_grp: u32, max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32, max_ah: u32, unused_3: [u32; 2],
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    #[derive(Default)]
    ibv_odp_caps { general_caps: u64, per_transport_caps: [u32; 3] }
    #[derive(Default)]
    ibv_device_attr_ex {
        orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: ibv_odp_caps, unused_1: [u64; 2], device_cap_flags_ex: u64,
        unused_2: [u32; 27], phys_port_cnt_ex: u32,
    }
    #[derive(Default)]
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32,
        max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        pkey_tbl_len: u16, lid: u16, sm_lid: u16, lmc: u8, max_vl_num: u8, sm_sl: u8,
        subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8,
        phys_state: u8, link_layer: u8, flags: u8, port_cap_flags2: u16, unused: u16,
    }
    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    #[derive(Clone, Copy)]
    ibv_async_event { element: usize, event_type: u32 }
    #[derive(Clone, Copy, Default)]
    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32,
        qp_num: u32, src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
    ibv_cq_init_attr_ex<'a> {
        cqe: u32, cq_context: *mut c_void, channel: Option<&'a Channel>, comp_vector: u32,
        wc_flags: u64, comp_mask: u32, flags: u32, parent_domain: *const Pd,
    }
    #[derive(Clone, Copy, Default)]
    ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    ibv_grh {
        version_tclass_flow: u32, paylen: u16, next_hdr: u8, hop_limit: u8, sgid: ibv_gid, dgid: ibv_gid,
    }
    #[derive(Clone, Copy, Default)]
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8,
        is_global: u8, port_num: u8,
    }
    ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    #[derive(Clone, Copy, Default)]
    ibv_qp_cap {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
    }
    ibv_qp_init_attr<'a> {
        qp_context: *mut c_void, send_cq: Option<&'a Cq>, recv_cq: Option<&'a Cq>,
        srq: Option<&'a Srq>, cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    /// It starts as `ibv_qp_init_attr`, in whose padding `comp_mask` lies.
    ibv_qp_init_attr_ex<'a> {
        unused_1: [usize; 4], cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
        comp_mask: u32, pd: Option<&'a Pd>, xrcd: usize, create_flags: u32,
        max_tso_header: u16, rwq_ind_tbl: usize, unused_2: [u64; 3], source_qpn: u32, send_ops_flags: u64,
    }
    #[derive(Default)]
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_data_buf { addr: *const u8, length: usize }
    ibv_send_wr<'a> {
        wr_id: u64, next: Option<&'a Self>, sg_list: *const ibv_sge, num_sge: c_int,
        opcode: u32, send_flags: u32, imm_data: u32, wr: Destination<'a>,
        qp_type: MaybeUninit<u32>, bind_mw: MaybeUninit<PostedBind<'a>>,
    }
    ibv_recv_wr<'a> { wr_id: u64, next: Option<&'a Self>, sg_list: *const ibv_sge, num_sge: c_int }
    ibv_mw_bind_info<'a> { mr: Option<&'a Mr>, addr: u64, length: u64, mw_access_flags: u32 }
    ibv_mw_bind<'a> { wr_id: u64, send_flags: u32, bind_info: ibv_mw_bind_info<'a> }
}

/// The `wr` of `ibv_send_wr`.
#[repr(C)]
pub(crate) union Destination<'a> {
    pub(crate) rdma: Rdma,
    pub(crate) atomic: Atomic,
    pub(crate) ud: Datagram<'a>,
}

/// The `bind_mw` of `ibv_send_wr`.
#[repr(C)]
pub(crate) struct PostedBind<'a> {
    pub(crate) mw: Option<&'a Mw>,
    pub(crate) rkey: u32,
    pub(crate) bind_info: ibv_mw_bind_info<'a>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Rdma {
    pub(crate) remote_addr: u64,
    pub(crate) rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Atomic {
    pub(crate) remote_addr: u64,
    pub(crate) compare_add: u64,
    pub(crate) swap: u64,
    pub(crate) rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Datagram<'a> {
    pub(crate) ah: Option<&'a Ah>,
    pub(crate) remote_qpn: u32,
    pub(crate) remote_qkey: u32,
}
