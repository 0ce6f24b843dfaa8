//! The structures that we hand to a program. Inline functions of the header call through them.

use std::ffi::{c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use crate::cq::Cq;
use crate::events::Channel;
use crate::memory::Pd;
use crate::srq::Srq;

/// A member that points to a function, or is NULL.
pub(crate) type Function = *const ();

structures! {
    ibv_device {
        _ops: [usize; 2], node_type: u32, transport_type: u32,
        name: [u8; 64], dev_name: [u8; 64], dev_path: [u8; 256], ibdev_path: [u8; 256],
    }
    ibv_context_ops {
        _compat_query_device: Function, _compat_query_port: Function, unused_1: [Function; 5],
        alloc_mw: Function, bind_mw: Function, dealloc_mw: Function, unused_2: Function,
        poll_cq: Function, req_notify_cq: Function, unused_3: [Function; 7],
        post_srq_recv: Function, unused_4: [Function; 4],
        post_send: Function, post_recv: Function, unused_5: [Function; 5],
    }
    ibv_context {
        device: *const ibv_device, ops: ibv_context_ops,
        cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: pthread_mutex_t, abi_compat: usize,
    }
    /// It grows at the front, and the header treats a NULL or missing function as unsupported.
    verbs_context {
        query_port: Function, advise_mr: Function, unused_1: [Function; 23],
        create_cq_ex: Function, r#priv: *const c_void, query_device_ex: Function, unused_3: [Function; 5],
        create_qp_ex: Function, unused_4: [Function; 4],
        _ABI_placeholder3: u64, sz: usize, context: ibv_context,
    }
    ibv_pd { context: *const ibv_context, handle: u32 }
    ibv_mr {
        context: *const ibv_context, pd: *const Pd, addr: *mut c_void, length: usize,
        handle: u32, lkey: u32, rkey: u32,
    }
    ibv_mw { context: *const ibv_context, pd: *const Pd, rkey: u32, handle: u32, r#type: u32 }
    ibv_ah { context: *const ibv_context, pd: *const Pd, handle: u32 }
    ibv_comp_channel { context: *const ibv_context, fd: c_int, refcnt: c_int }
    /// Its members up to `comp_mask` are those of `ibv_cq`.
    ibv_cq_ex {
        context: *const ibv_context, channel: *const Channel, cq_context: *mut c_void,
        handle: u32, cqe: c_int, mutex: pthread_mutex_t, cond: pthread_cond_t,
        comp_events_completed: u32, async_events_completed: u32,
        comp_mask: u32, status: u32, wr_id: u64,
        start_poll: Function, next_poll: Function, end_poll: Function,
        read_opcode: Function, read_vendor_err: Function, read_byte_len: Function,
        read_imm_data: Function, read_qp_num: Function, read_src_qp: Function,
        read_wc_flags: Function, read_slid: Function, read_sl: Function,
        read_dlid_path_bits: Function, unused: [Function; 5],
    }
    ibv_srq {
        context: *const ibv_context, srq_context: *mut c_void, pd: *const Pd, handle: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }
    ibv_qp {
        context: *const ibv_context, qp_context: *mut c_void, pd: *const Pd,
        send_cq: *const Cq, recv_cq: *const Cq, srq: *const Srq,
        handle: u32, qp_num: u32, state: u32, qp_type: u32,
        mutex: pthread_mutex_t, cond: pthread_cond_t, events_completed: u32,
    }
    ibv_qp_ex {
        qp_base: ibv_qp, comp_mask: u64, wr_id: u64, wr_flags: u32,
        wr_atomic_cmp_swp: Function, wr_atomic_fetch_add: Function,
        wr_bind_mw: Function, wr_local_inv: Function,
        wr_rdma_read: Function, wr_rdma_write: Function, wr_rdma_write_imm: Function,
        wr_send: Function, wr_send_imm: Function, wr_send_inv: Function, wr_send_tso: Function,
        wr_set_ud_addr: Function, wr_set_xrc_srqn: Function,
        wr_set_inline_data: Function, wr_set_inline_data_list: Function,
        wr_set_sge: Function, wr_set_sge_list: Function,
        wr_start: Function, wr_complete: Function, wr_abort: Function, wr_atomic_write: Function,
    }
}

/// Newer headers add operations at the end, and call them with no check.
#[repr(C)]
pub(crate) struct GrowingQp {
    pub(crate) known: ibv_qp_ex,
    pub(crate) newer_operations: [Function; 16],
}

/// Structures whose empty state is all zeros, as after `calloc`.
macro_rules! zeroed {
    ($($name:ident),*) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: it holds only integers, raw pointers and C's own mutex and condition.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

zeroed!(ibv_context_ops, ibv_context, verbs_context);
zeroed!(ibv_cq_ex, ibv_srq, ibv_qp);
