//! Shared receive queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ehca_driver::Event;

use crate::abi::*;
use crate::error::{errno, or_null, require, within};
use crate::handle::{Body, Handle, Key, Owned};
use crate::memory::Pd;
use crate::qp::post_receives;

pub(crate) type Srq = Handle<SharedReceives>;

pub(crate) struct SharedReceives {
    pub(crate) driver: ehca_driver::Srq,
    depth: u32,
    _pd: Arc<Pd>,
}

impl Body for SharedReceives {
    type Public = ibv_srq;
    const HANDLE: Option<usize> = Some(std::mem::offset_of!(ibv_srq, handle));

    fn key(&self) -> Option<Key> {
        Some(Key::Queue(self.driver.number()))
    }

    fn notify(srq: &Srq, event: Event) {
        match event {
            Event::SrqLimitReached { .. } => srq.raise(IBV_EVENT_SRQ_LIMIT_REACHED),
            Event::QpError { .. } => srq.raise(IBV_EVENT_SRQ_ERR),
            _ => {}
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: &Pd, init: &mut ibv_srq_init_attr) -> *const Srq {
    or_null("ibv_create_srq", || {
        pd.require_usable()?;
        let most = pd.context.adapter.limits.max_wqes_wq.get();
        within("max_wr", init.attr.max_wr, 0..=most)?;
        within("max_sge", init.attr.max_sge, 0..=ehca_driver::Srq::MAX_SGES)?;
        let driver = pd.create_srq(init.attr.max_wr, init.attr.max_sge)?;
        let depth = driver.depth().min(most);
        (init.attr.max_wr, init.attr.max_sge) = (depth, driver.sges());
        let public = ibv_srq {
            context: pd.context.pointer(),
            srq_context: init.srq_context,
            pd: pd.pointer(),
            handle: driver.number(),
            ..Default::default()
        };
        let _pd = pd.share();
        Ok(Handle::create(
            &pd.context,
            public,
            SharedReceives { driver, depth, _pd },
        ))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: &Srq, attr: &ibv_srq_attr, mask: u32) -> c_int {
    errno("ibv_modify_srq", || {
        srq.require_usable()?;
        require(mask & !IBV_SRQ_LIMIT == 0, "only the limit can be changed")?;
        if mask != 0 {
            srq.driver.arm(attr.srq_limit)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: &Srq, attr: &mut MaybeUninit<ibv_srq_attr>) -> c_int {
    errno("ibv_query_srq", || {
        srq.require_usable()?;
        attr.write(ibv_srq_attr {
            max_wr: srq.depth,
            max_sge: srq.driver.sges(),
            srq_limit: srq.driver.limit()?,
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Owned<SharedReceives>) -> c_int {
    Handle::destroy("ibv_destroy_srq", srq)
}

pub(crate) extern "C" fn post_srq_recv<'a>(
    srq: &Srq,
    first: Option<&'a ibv_recv_wr<'a>>,
    bad: Option<&mut MaybeUninit<Option<&'a ibv_recv_wr<'a>>>>,
) -> c_int {
    post_receives("ibv_post_srq_recv", first, bad, || {
        srq.context.adapter.require_alive()?;
        Ok(srq.driver.receives()?)
    })
}
