//! Queue pairs: making them, multicast, and their events.

mod attributes;
mod builder;
mod post;
mod transitions;
mod values;

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use ehca_driver::mmio::query::ErrorCause;
use ehca_driver::{Event, Gid, QpOptions, Transport};

pub(crate) use post::{post_receives, post_recv, post_send};

use crate::abi::*;
use crate::context::Opened;
use crate::cq::Cq;
use crate::error::{Error, Result, errno, or_null, require, supported, within};
use crate::handle::{Body, Handle, Key, Owned};
use crate::lock;
use crate::memory::Pd;
use crate::query::MAX_SGES;
use crate::srq::Srq;

pub(crate) type Qp = Handle<Pair>;

pub(crate) struct Pair {
    pub(crate) driver: ehca_driver::Qp,
    capacity: ibv_qp_cap,
    signal_all: bool,
    /// Only an extended queue pair has one.
    draft: Option<Mutex<builder::Draft>>,
    /// Held throughout a change of state, so that the change's own events wait for it.
    drain: Mutex<Drain>,
    setup: Mutex<Setup>,
    groups: Mutex<Vec<(Gid, u16)>>,
    send_cq: Arc<Cq>,
    receive_cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
    _pd: Arc<Pd>,
}

/// What the program last set, which saves asking the adapter while it connects.
#[derive(Default)]
struct Setup {
    state: u32,
    port: u8,
}

#[derive(Default)]
struct Drain {
    under_way: bool,
    to_be_reported: bool,
}

impl Body for Pair {
    type Public = GrowingQp;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_qp, handle));

    fn key(&self) -> Option<Key> {
        Some(Key::Queue(self.driver.number()))
    }

    fn notify(qp: &Qp, event: Event) {
        match event {
            Event::PathMigrated { .. } => qp.raise(IBV_EVENT_PATH_MIG),
            Event::CommunicationEstablished { .. } => qp.raise(IBV_EVENT_COMM_EST),
            Event::SendQueueDrained { .. }
                if std::mem::take(&mut *lock(&qp.drain)).to_be_reported =>
            {
                qp.raise(IBV_EVENT_SQ_DRAINED);
            }
            Event::QpError { .. } => qp.raise(match qp.driver.error_cause() {
                Ok(ErrorCause::INVALID_REQUEST) => IBV_EVENT_QP_REQ_ERR,
                Ok(ErrorCause::ACCESS_VIOLATION) => IBV_EVENT_QP_ACCESS_ERR,
                _ => IBV_EVENT_QP_FATAL,
            }),
            _ => {}
        }
        if matches!(event, Event::QpError { .. } | Event::LastWqeReached { .. }) && qp.srq.is_some()
        {
            qp.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }
}

/// `operations` are those of an extended queue pair.
fn create(pd: &Pd, init: &mut ibv_qp_init_attr, operations: Option<u64>) -> Result<*const Qp> {
    let context = &*pd.context;
    pd.require_usable()?;
    let transport = match init.qp_type {
        IBV_QPT_RC => Transport::Rc,
        IBV_QPT_UC => Transport::Uc,
        IBV_QPT_UD => Transport::Ud,
        IBV_QPT_RAW_PACKET..=IBV_QPT_XRC_RECV | IBV_QPT_DRIVER => {
            return Err(Error::unsupported("types other than RC, UC and UD"));
        }
        _ => return Err(Error::invalid("there is no such qp_type")),
    };
    let known = operations.is_none_or(|wanted| wanted & !builder::operations(transport) == 0);
    supported(known, "one of the send operations")?;
    let (Some(send_cq), Some(receive_cq)) = (init.send_cq, init.recv_cq) else {
        return Err(Error::invalid("a completion queue is NULL"));
    };
    let (send_cq, receive_cq) = (
        send_cq.share_with(context)?,
        receive_cq.share_with(context)?,
    );
    let srq = init.srq.map(|srq| srq.share_with(context)).transpose()?;

    let wanted = init.cap;
    let deepest = context.adapter.limits.max_wqes_wq.get();
    within("cap.max_send_wr", wanted.max_send_wr, 0..=deepest)?;
    within("cap.max_send_sge", wanted.max_send_sge, 0..=MAX_SGES)?;
    if srq.is_none() {
        within("cap.max_recv_wr", wanted.max_recv_wr, 0..=deepest)?;
        within("cap.max_recv_sge", wanted.max_recv_sge, 0..=MAX_SGES)?;
    }
    let can_share = srq.is_none() || transport != Transport::Uc;
    require(
        can_share,
        "a UC queue pair cannot use a shared receive queue",
    )?;
    let mut options = QpOptions::default()
        .transport(transport)
        .send_depth(wanted.max_send_wr)
        .receive_depth(wanted.max_recv_wr)
        .send_sges(wanted.max_send_sge)
        .receive_sges(wanted.max_recv_sge)
        .inline(wanted.max_inline_data);
    if let Some(srq) = &srq {
        options = options.srq(&srq.driver);
    }
    let driver = pd.create_qp(&send_cq.driver, &receive_cq.driver, &options)?;
    let granted = driver.capacity();
    // Programs make their next queue pair from this same structure, so it must stay acceptable.
    init.cap = ibv_qp_cap {
        max_send_wr: granted.send_depth.min(deepest),
        max_recv_wr: granted.receive_depth.min(deepest),
        max_send_sge: granted.send_sges.min(MAX_SGES),
        max_recv_sge: granted.receive_sges.min(MAX_SGES),
        max_inline_data: granted.inline,
    };

    let qp_base = ibv_qp {
        context: context.pointer(),
        qp_context: init.qp_context,
        pd: pd.pointer(),
        send_cq: send_cq.pointer(),
        recv_cq: receive_cq.pointer(),
        srq: init.srq.map(Handle::pointer).unwrap_or_default(),
        handle: driver.number(),
        qp_num: driver.number(),
        state: IBV_QPS_RESET,
        qp_type: init.qp_type,
        ..Default::default()
    };
    let body = Pair {
        driver,
        capacity: init.cap,
        signal_all: init.sq_sig_all != 0,
        draft: operations.map(|_| Mutex::default()),
        drain: Mutex::default(),
        setup: Mutex::default(),
        groups: Mutex::default(),
        send_cq,
        receive_cq,
        srq,
        _pd: pd.share(),
    };
    Ok(Handle::create(context, builder::extend(qp_base), body))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: &Pd, init: &mut ibv_qp_init_attr) -> *const Qp {
    or_null("ibv_create_qp", || create(pd, init, None))
}

/// It reads only members that the mask names, since an older program's structure is shorter.
pub(crate) unsafe extern "C" fn create_qp_ex(
    _: Opened,
    init: *mut ibv_qp_init_attr_ex,
) -> *const Qp {
    const KNOWN: u32 =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the program has set each member that the mask names, and those of the plain structure.
    or_null("ibv_create_qp_ex", || unsafe {
        let mask = (*init).comp_mask;
        let has = |bit| mask & bit != 0;
        supported(mask & !KNOWN == 0, "XRC, TSO and receive-side scaling")?;
        let no_flags = !has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || (*init).create_flags == 0;
        supported(no_flags, "creation flags")?;
        let pd = has(IBV_QP_INIT_ATTR_PD).then(|| (*init).pd).flatten();
        let pd = pd.ok_or(Error::invalid("there is no protection domain"))?;
        let operations = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*init).send_ops_flags);
        create(pd, &mut *init.cast(), operations)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(qp: Owned<Pair>) -> c_int {
    if qp.get().require_usable().is_ok() && !lock(&qp.get().groups).is_empty() {
        return Error::new(libc::EBUSY, "it is attached to a multicast group")
            .report("ibv_destroy_qp");
    }
    Handle::destroy("ibv_destroy_qp", qp)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: &Qp, gid: &Gid, lid: u16) -> c_int {
    errno("ibv_attach_mcast", || {
        qp.require_usable()?;
        let is_ud = qp.driver.transport() == Transport::Ud;
        require(is_ud, "only a UD queue pair can join a multicast group")?;
        require(gid[0] == 0xff, "a multicast GID starts with 0xff")?;
        within("lid", lid, 0xc000..=0xfffe)?;
        let mut groups = lock(&qp.groups);
        qp.driver.attach(*gid, lid)?;
        if !groups.contains(&(*gid, lid)) {
            groups.push((*gid, lid));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: &Qp, gid: &Gid, lid: u16) -> c_int {
    errno("ibv_detach_mcast", || {
        qp.require_usable()?;
        let mut groups = lock(&qp.groups);
        qp.driver.detach(*gid, lid)?;
        groups.retain(|group| *group != (*gid, lid));
        Ok(())
    })
}

/// Answers no: a write's last byte lands last, but the others may land in any order.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: &Qp, _opcode: u32, _flags: u32) -> c_int {
    0
}
