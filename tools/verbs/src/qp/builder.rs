//! The `ibv_wr_*` way of posting. Requests collect in a draft, and are posted all or none.

use std::ffi::c_int;
use std::ops::Range;

use ehca_driver::{Address, Data, Grant, Remote, Sge, Transport};

use super::Qp;
use super::post::{Request, scatter_list};
use crate::abi::*;
use crate::address::Ah;
use crate::error::{Error, Result, quick_errno, require};
use crate::lock;
use crate::memory::Mw;

/// Its vectors are reused, so a steady stream of requests allocates nothing.
#[derive(Default)]
pub(super) struct Draft {
    requests: Vec<(Request<Address>, Payload)>,
    sges: Vec<Sge>,
    bytes: Vec<u8>,
    /// One for each request that binds a window.
    grants: Vec<Grant>,
    /// The first, which `ibv_wr_complete` reports.
    failure: Option<Error>,
}

enum Payload {
    Sges(Range<usize>),
    Bytes(Range<usize>),
}

impl Draft {
    fn last(&mut self) -> Result<&mut (Request<Address>, Payload)> {
        (self.requests.last_mut()).ok_or(Error::invalid("a setter came before any operation"))
    }
}

pub(super) fn operations(transport: Transport) -> u64 {
    const SENDS: u64 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const WRITES: u64 = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    const ATOMICS: u64 = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    const KEYS: u64 = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    const ONLY_RC: u64 = IBV_QP_EX_WITH_RDMA_READ | ATOMICS | IBV_QP_EX_WITH_SEND_WITH_INV;
    match transport {
        Transport::Rc => SENDS | WRITES | KEYS | ONLY_RC,
        Transport::Uc => SENDS | WRITES | KEYS,
        Transport::Ud => SENDS,
    }
}

pub(super) fn extend(qp_base: ibv_qp) -> GrowingQp {
    let known = ibv_qp_ex {
        qp_base,
        comp_mask: 0,
        wr_id: 0,
        wr_flags: 0,
        wr_atomic_cmp_swp: compare_swap as _,
        wr_atomic_fetch_add: fetch_add as _,
        wr_bind_mw: bind as _,
        wr_local_inv: invalidate as _,
        wr_rdma_read: read as _,
        wr_rdma_write: write as _,
        wr_rdma_write_imm: write_immediate as _,
        wr_send: send as _,
        wr_send_imm: send_immediate as _,
        wr_send_inv: send_invalidating as _,
        wr_send_tso: refuse as _,
        wr_set_ud_addr: set_address as _,
        wr_set_xrc_srqn: refuse as _,
        wr_set_inline_data: set_inline as _,
        wr_set_inline_data_list: set_inline_list as _,
        wr_set_sge: set_sge as _,
        wr_set_sge_list: set_sge_list as _,
        wr_start: start as _,
        wr_complete: complete as _,
        wr_abort: abort as _,
        wr_atomic_write: refuse as _,
    };
    GrowingQp {
        known,
        newer_operations: [refuse as _; _],
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: &Qp) -> Option<&Qp> {
    qp.draft.as_ref().map(|_| qp)
}

/// Other threads are kept out until `complete` or `abort`, since they share `wr_id` and `wr_flags`.
extern "C" fn start(qp: &Qp) {
    // SAFETY: the mutex is the library's own.
    unsafe { libc::pthread_mutex_lock(&raw mut (*qp.public()).known.qp_base.mutex) };
}

unsafe extern "C" fn abort(qp: &Qp) {
    if let Some(mut draft) = qp.draft.as_ref().map(lock) {
        draft.requests.clear();
        draft.sges.clear();
        draft.bytes.clear();
        draft.grants.clear();
        draft.failure = None;
    }
    // SAFETY: the caller holds it, from `start`.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*qp.public()).known.qp_base.mutex) };
}

unsafe extern "C" fn complete(qp: &Qp) -> c_int {
    let result = quick_errno("ibv_wr_complete", || post(qp));
    // SAFETY: the contract is the same.
    unsafe { abort(qp) };
    result
}

fn post(qp: &Qp) -> Result<()> {
    qp.context.adapter.require_alive()?;
    let draft = qp.draft.as_ref();
    let mut draft = lock(draft.ok_or(Error::invalid("the queue pair is not extended"))?);
    draft.failure.take().map_or(Ok(()), Err)?;
    let mut batch = qp.driver.sends()?;
    let mut grants = draft.grants.iter();
    for (request, payload) in &draft.requests {
        if request.opcode == IBV_WR_BIND_MW
            && let Some(grant) = grants.next()
        {
            qp.push_bind(&mut batch, grant, (request.id, request.flags))?;
            continue;
        }
        let data = match payload {
            Payload::Sges(range) => Data::List(&draft.sges[range.clone()]),
            Payload::Bytes(range) => Data::Inline(&draft.bytes[range.clone()]),
        };
        qp.push(&mut batch, request, data)?;
    }
    Ok(batch.submit()?)
}

#[inline]
fn edit(qp: &Qp, change: impl FnOnce(&mut Draft) -> Result<()>) {
    if let Some(mut draft) = qp.draft.as_ref().map(lock)
        && draft.failure.is_none()
    {
        draft.failure = change(&mut draft).err();
    }
}

#[inline]
fn add(qp: &Qp, opcode: u32, key: u32, address: u64, immediate: u32, operands: [u64; 2]) {
    edit(qp, |draft| {
        if draft.requests.len() == qp.capacity.max_send_wr as usize {
            return Err(ehca_driver::Error::QueueFull.into());
        }
        // SAFETY: only the thread that called `start` writes them.
        let (id, flags) = unsafe { ((*qp.public()).known.wr_id, (*qp.public()).known.wr_flags) };
        let request = Request {
            id,
            flags,
            opcode,
            immediate,
            remote: Remote { address, key },
            compare_or_add: operands[0],
            swap: operands[1],
            addressee: None,
        };
        draft.requests.push((request, Payload::Sges(0..0)));
        Ok(())
    });
}

extern "C" fn send(qp: &Qp) {
    add(qp, IBV_WR_SEND, 0, 0, 0, [0; 2]);
}

extern "C" fn send_immediate(qp: &Qp, immediate: u32) {
    add(qp, IBV_WR_SEND_WITH_IMM, 0, 0, immediate, [0; 2]);
}

extern "C" fn send_invalidating(qp: &Qp, key: u32) {
    add(qp, IBV_WR_SEND_WITH_INV, 0, 0, key, [0; 2]);
}

extern "C" fn invalidate(qp: &Qp, key: u32) {
    add(qp, IBV_WR_LOCAL_INV, 0, 0, key, [0; 2]);
}

extern "C" fn bind(qp: &Qp, mw: &Mw, key: u32, info: &ibv_mw_bind_info) {
    add(qp, IBV_WR_BIND_MW, 0, 0, 0, [0; 2]);
    edit(qp, |draft| {
        mw.grant(key, info).map(|it| draft.grants.push(it))
    });
}

extern "C" fn write(qp: &Qp, key: u32, address: u64) {
    add(qp, IBV_WR_RDMA_WRITE, key, address, 0, [0; 2]);
}

extern "C" fn write_immediate(qp: &Qp, key: u32, address: u64, immediate: u32) {
    add(
        qp,
        IBV_WR_RDMA_WRITE_WITH_IMM,
        key,
        address,
        immediate,
        [0; 2],
    );
}

extern "C" fn read(qp: &Qp, key: u32, address: u64) {
    add(qp, IBV_WR_RDMA_READ, key, address, 0, [0; 2]);
}

extern "C" fn fetch_add(qp: &Qp, key: u32, address: u64, addend: u64) {
    add(
        qp,
        IBV_WR_ATOMIC_FETCH_AND_ADD,
        key,
        address,
        0,
        [addend, 0],
    );
}

extern "C" fn compare_swap(qp: &Qp, key: u32, address: u64, compare: u64, swap: u64) {
    add(
        qp,
        IBV_WR_ATOMIC_CMP_AND_SWP,
        key,
        address,
        0,
        [compare, swap],
    );
}

extern "C" fn refuse(qp: &Qp) {
    edit(qp, |_| Err(Error::unsupported("this operation")));
}

extern "C" fn set_address(qp: &Qp, ah: Option<&Ah>, number: u32, qkey: u32) {
    edit(qp, |draft| {
        let ah = ah.ok_or(Error::invalid("the address handle is NULL"))?;
        draft.last()?.0.addressee = Some((ah.address, number, qkey));
        Ok(())
    });
}

extern "C" fn set_sge(qp: &Qp, lkey: u32, addr: u64, length: u32) {
    // SAFETY: there is one entry.
    unsafe { set_sge_list(qp, 1, &ibv_sge { addr, length, lkey }) }
}

unsafe extern "C" fn set_sge_list(qp: &Qp, count: usize, first: *const ibv_sge) {
    edit(qp, |draft| {
        let fits = count <= qp.capacity.max_send_sge as usize;
        require(fits, "more scatter entries than max_send_sge")?;
        let start = draft.sges.len();
        // SAFETY: the program's list has that many entries.
        (draft.sges).extend_from_slice(unsafe { scatter_list(first, count) }?);
        draft.last()?.1 = Payload::Sges(start..draft.sges.len());
        Ok(())
    });
}

unsafe extern "C" fn set_inline(qp: &Qp, addr: *const u8, length: usize) {
    // SAFETY: there is one piece, for which the contract is the same.
    unsafe { set_inline_list(qp, 1, &ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_list(qp: &Qp, count: usize, first: *const ibv_data_buf) {
    edit(qp, |draft| {
        let start = draft.bytes.len();
        // SAFETY: the program's list has that many entries.
        for piece in unsafe { array(first, count) }? {
            // SAFETY: each describes the program's own memory.
            let bytes = unsafe { qp.inline(draft.bytes.len() - start, piece.addr, piece.length) }?;
            draft.bytes.extend_from_slice(bytes);
        }
        draft.last()?.1 = Payload::Bytes(start..draft.bytes.len());
        Ok(())
    });
}
