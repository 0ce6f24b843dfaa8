//! Extended completion queues: `ibv_start_poll` and the rest.

use std::ffi::c_int;

use crate::abi::*;
use crate::context::Opened;
use crate::cq::Cq;
use crate::error::{or_null, require, supported};
use crate::lock;

pub(crate) extern "C" fn create_cq_ex(context: Opened, attr: &ibv_cq_init_attr_ex) -> *const Cq {
    macro_rules! reader {
        ($member:ident: $type:ty) => {{
            extern "C" fn read(cq: &Cq) -> $type {
                lock(&cq.current).$member.into()
            }
            read as _
        }};
    }
    or_null("ibv_create_cq_ex", || {
        let only_standard = attr.wc_flags & !IBV_WC_STANDARD_FLAGS == 0;
        supported(only_standard, "timestamps, VLANs and tags in completions")?;
        supported(
            attr.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0,
            "parent domains",
        )?;
        let no_flags = attr.comp_mask == 0 || attr.flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0;
        supported(no_flags, "ignoring an overrun")?;
        let public = ibv_cq_ex {
            cq_context: attr.cq_context,
            start_poll: start_poll as _,
            next_poll: next_poll as _,
            end_poll: end_poll as _,
            read_opcode: reader!(opcode: u32),
            read_vendor_err: reader!(vendor_err: u32),
            read_byte_len: reader!(byte_len: u32),
            read_imm_data: reader!(imm_data: u32),
            read_qp_num: reader!(qp_num: u32),
            read_src_qp: reader!(src_qp: u32),
            read_wc_flags: reader!(wc_flags: u32),
            read_slid: reader!(slid: u32),
            read_sl: reader!(sl: u8),
            read_dlid_path_bits: reader!(dlid_path_bits: u8),
            ..Default::default()
        };
        Cq::new(&context, attr.cqe, attr.channel, attr.comp_vector, public)
    })
}

/// If it succeeds, other threads are kept out until `end_poll`.
unsafe extern "C" fn start_poll(cq: &Cq, comp_mask: Option<&u32>) -> c_int {
    let is_plain = comp_mask.is_none_or(|&mask| mask == 0);
    let checked = require(is_plain, "no bit of comp_mask is defined");
    if let Err(error) = checked.and(cq.context.adapter.require_own()) {
        return error.report("ibv_start_poll");
    }
    // SAFETY: the mutex is the library's own, and holding it is what the other two need.
    unsafe {
        libc::pthread_mutex_lock(&raw mut (*cq.public()).mutex);
        let result = next_poll(cq);
        if result != 0 {
            end_poll(cq);
        }
        result
    }
}

unsafe extern "C" fn next_poll(cq: &Cq) -> c_int {
    let show = |wc: ibv_wc| {
        *lock(&cq.current) = wc;
        // SAFETY: the caller holds the queue, from `start_poll`.
        unsafe { ((*cq.public()).wr_id, (*cq.public()).status) = (wc.wr_id, wc.status) };
    };
    match cq.poll(1, show) {
        Ok(0) => libc::ENOENT,
        Ok(_) => 0,
        Err(error) => error.report("ibv_next_poll"),
    }
}

unsafe extern "C" fn end_poll(cq: &Cq) {
    // SAFETY: the caller holds the queue, from `start_poll`.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq.public()).mutex) };
}
