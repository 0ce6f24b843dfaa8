//! Completion queues.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use ehca_driver::{Completion, CompletionFlags, Event, Notify, Operation, Status};

use crate::abi::*;
use crate::context::{Context, Opened};
use crate::error::{Result, errno, or_null, quick_errno, unshielded_or_minus_one, within};
use crate::events::Channel;
use crate::handle::{Body, Handle, Key, Owned};
use crate::shield::TsanIgnore;

/// All vectors share one event queue: one thread reads the events anyway, and each further queue would
/// cost the server a descriptor.
pub(crate) const COMPLETION_VECTORS: u8 = 8;
/// The adapter is a thread, which may be waiting for the core on which a program spins.
const EMPTY_POLLS_BEFORE_YIELD: u32 = 4;

pub(crate) type Cq = Handle<Completions>;

pub(crate) struct Completions {
    pub(crate) driver: ehca_driver::Cq,
    pub(crate) channel: Option<Arc<Channel>>,
    /// What the `ibv_wc_read_*` functions read.
    pub(crate) current: Mutex<ibv_wc>,
    empty_polls: AtomicU32,
}

impl Body for Completions {
    type Public = ibv_cq_ex;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_cq_ex, handle));

    fn key(&self) -> Option<Key> {
        Some(Key::Cq(self.driver.id()))
    }

    fn notify(cq: &Cq, event: Event) {
        match (event, &cq.channel) {
            (Event::Completion { .. }, Some(channel)) => channel.push(ibv_async_event {
                element: cq.address(),
                event_type: 0,
            }),
            (Event::CqError { .. }, _) => cq.raise(IBV_EVENT_CQ_ERR),
            _ => {}
        }
    }

    fn retire(cq: &Cq) {
        if let Some(channel) = &cq.channel {
            channel.retire(cq.address());
        }
    }
}

impl Cq {
    /// `public` brings `cq_context`, and the functions of an extended queue.
    pub(crate) fn new(
        context: &Context,
        entries: u32,
        channel: Option<&Channel>,
        vector: u32,
        public: ibv_cq_ex,
    ) -> Result<*const Self> {
        within("comp_vector", vector, 0..=u32::from(COMPLETION_VECTORS) - 1)?;
        within("cqe", entries, 1..=context.adapter.limits.max_cqe.get())?;
        let body = Completions {
            channel: channel.map(|it| it.share_with(context)).transpose()?,
            driver: context.driver()?.create_cq(entries)?,
            current: Mutex::default(),
            empty_polls: 0.into(),
        };
        let public = ibv_cq_ex {
            context: context.pointer(),
            channel: channel.map(Handle::pointer).unwrap_or_default(),
            handle: body.driver.id(),
            cqe: body.driver.capacity() as c_int,
            ..public
        };
        Ok(Handle::create(context, public, body))
    }

    /// Once the adapter is lost, it gives what is left and then fails.
    #[inline]
    pub(crate) fn poll(&self, most: usize, mut each: impl FnMut(ibv_wc)) -> Result<usize> {
        self.context.adapter.require_own()?;
        let _tsan = TsanIgnore::new();
        let mut failure = None;
        let count = self.driver.poll_each(most, |completion| {
            let wc = translate(&completion);
            if !matches!(wc.status, IBV_WC_SUCCESS | IBV_WC_WR_FLUSH_ERR) {
                failure.get_or_insert(wc);
            }
            each(wc);
        })?;
        if let Some(wc) = failure {
            crate::explain::failed_completion(self.context.adapter, wc);
        }
        let mut empty_polls = 0;
        if count == 0 {
            self.context.adapter.require_alive()?;
            empty_polls = self.empty_polls.load(Ordering::Relaxed) + 1;
            if empty_polls == EMPTY_POLLS_BEFORE_YIELD {
                empty_polls = 0;
                std::thread::yield_now();
            }
        }
        self.empty_polls.store(empty_polls, Ordering::Relaxed);
        Ok(count)
    }
}

#[inline]
fn translate(completion: &Completion) -> ibv_wc {
    let flag = |ours, theirs| {
        if completion.flags.contains(ours) {
            theirs
        } else {
            0
        }
    };
    ibv_wc {
        wr_id: completion.id,
        status: match completion.status {
            Status::SUCCESS => IBV_WC_SUCCESS,
            Status::LOCAL_LENGTH | Status::RECEIVE_LENGTH => IBV_WC_LOC_LEN_ERR,
            Status::LOCAL_OPERATION | Status::RECEIVE_OPERATION => IBV_WC_LOC_QP_OP_ERR,
            Status::LOCAL_PROTECTION | Status::RECEIVE_PROTECTION => IBV_WC_LOC_PROT_ERR,
            Status::RECEIVE_ACCESS => IBV_WC_LOC_ACCESS_ERR,
            Status::FLUSHED | Status::RECEIVE_FLUSHED | Status::PURGED => IBV_WC_WR_FLUSH_ERR,
            Status::BIND_ERROR => IBV_WC_MW_BIND_ERR,
            Status::REMOTE_INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
            Status::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
            Status::REMOTE_OPERATION => IBV_WC_REM_OP_ERR,
            Status::RETRY_EXCEEDED => IBV_WC_RETRY_EXC_ERR,
            Status::RNR_RETRY_EXCEEDED => IBV_WC_RNR_RETRY_EXC_ERR,
            Status::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
            _ => IBV_WC_GENERAL_ERR,
        },
        opcode: match completion.operation {
            Operation::RECV => IBV_WC_RECV,
            Operation::RECV_RDMA_WITH_IMM => IBV_WC_RECV_RDMA_WITH_IMM,
            Operation::BIND_MW | Operation::BIND_TYPE_2 => IBV_WC_BIND_MW,
            Operation::LOCAL_INVALIDATE => IBV_WC_LOCAL_INV,
            Operation::FETCH_ADD => IBV_WC_FETCH_ADD,
            Operation::COMP_SWAP => IBV_WC_COMP_SWAP,
            Operation::RDMA_WRITE => IBV_WC_RDMA_WRITE,
            Operation::RDMA_READ => IBV_WC_RDMA_READ,
            _ => IBV_WC_SEND,
        },
        vendor_err: completion.status.0,
        byte_len: completion.length,
        // This is a union with `invalidated_rkey`, which is in the host's byte order.
        imm_data: (completion
            .immediate
            .map(u32::to_be)
            .or(completion.invalidated))
        .unwrap_or(0),
        qp_num: completion.qp,
        src_qp: completion.source_qp,
        wc_flags: flag(CompletionFlags::GRH, IBV_WC_GRH)
            | flag(CompletionFlags::IMMEDIATE, IBV_WC_WITH_IMM)
            | flag(CompletionFlags::INVALIDATED, IBV_WC_WITH_INV),
        pkey_index: completion.pkey_index,
        slid: completion.source_lid,
        sl: completion.service_level,
        dlid_path_bits: completion.path_bits,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: Opened,
    entries: u32,
    cq_context: *mut c_void,
    channel: Option<&Channel>,
    vector: u32,
) -> *const Cq {
    let public = ibv_cq_ex {
        cq_context,
        ..Default::default()
    };
    or_null("ibv_create_cq", || {
        Cq::new(&context, entries, channel, vector, public)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: &Cq, entries: u32) -> c_int {
    errno("ibv_resize_cq", || {
        cq.require_usable()?;
        within("cqe", entries, 1..=cq.context.adapter.limits.max_cqe.get())?;
        cq.driver.resize(entries)?;
        // This is the size asked for, not the larger real one: rdma-core's tests post `cqe` requests to a
        // short send queue.
        // SAFETY: the program reads the member after this call.
        unsafe { (*cq.public()).cqe = entries as c_int };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Owned<Completions>) -> c_int {
    Handle::destroy("ibv_destroy_cq", cq)
}

pub(crate) unsafe extern "C" fn poll_cq(
    cq: &Cq,
    room: c_int,
    mut next: *mut MaybeUninit<ibv_wc>,
) -> c_int {
    unshielded_or_minus_one("ibv_poll_cq", || {
        // SAFETY: the program has `room` entries, and `poll` calls this at most that often.
        let store = |wc| unsafe {
            (*next).write(wc);
            next = next.add(1);
        };
        Ok(cq.poll(room.max(0) as usize, store)? as c_int)
    })
}

pub(crate) extern "C" fn req_notify_cq(cq: &Cq, solicited_only: c_int) -> c_int {
    quick_errno("ibv_req_notify_cq", || {
        cq.context.adapter.require_alive()?;
        Ok(cq.driver.arm(match solicited_only {
            0 => Notify::Any,
            _ => Notify::Solicited,
        })?)
    })
}
