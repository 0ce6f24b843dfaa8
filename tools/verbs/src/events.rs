//! Completion channels and asynchronous events.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::with_exposed_provenance;

use crate::abi::*;
use crate::context::Opened;
use crate::cq::Cq;
use crate::error::{or_null, unshielded_or_minus_one};
use crate::handle::{Body, Handle, Owned};
use crate::notices::Notices;

pub(crate) type Channel = Handle<Notices>;

impl Body for Notices {
    type Public = ibv_comp_channel;
    const HANDLE: Option<usize> = None;

    fn fail(&self) {
        self.end();
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: Opened) -> *const Channel {
    or_null("ibv_create_comp_channel", || {
        context.adapter.require_alive()?;
        let notices = Notices::new()?;
        let public = ibv_comp_channel {
            context: context.pointer(),
            fd: notices.descriptor(),
            refcnt: 0,
        };
        Ok(Handle::create(&context, public, notices))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Owned<Notices>) -> c_int {
    Handle::destroy("ibv_destroy_comp_channel", channel)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: &Channel,
    cq: &mut MaybeUninit<*const Cq>,
    cq_context: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    unshielded_or_minus_one("ibv_get_cq_event", || {
        channel.context.adapter.require_own()?;
        let found = *cq.write(with_exposed_provenance(channel.next()?.element));
        // SAFETY: a queue outlives its unacknowledged events.
        cq_context.write(unsafe { (*(*found).public()).cq_context });
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: &Cq, events: u32) {
    if let (Some(channel), Ok(())) = (&cq.channel, cq.context.adapter.require_own()) {
        channel.acknowledge(cq.address(), events);
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(
    context: Opened,
    event: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    unshielded_or_minus_one("ibv_get_async_event", || {
        context.adapter.require_own()?;
        event.write(context.events.next()?);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    let of_an_object = matches!(
        event.event_type,
        IBV_EVENT_CQ_ERR..=IBV_EVENT_PATH_MIG | IBV_EVENT_SRQ_ERR..=IBV_EVENT_QP_LAST_WQE_REACHED
    );
    if of_an_object {
        // SAFETY: an object outlives its unacknowledged events, and starts with its context.
        let context = unsafe { *with_exposed_provenance::<Opened>(event.element) };
        if context.adapter.require_own().is_ok() {
            context.events.acknowledge(event.element, 1);
        }
    }
}
