//! An open device, which owns its objects and has its own asynchronous events.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::{Arc, Mutex, Weak};

use ehca_driver::Event;

use crate::abi::*;
use crate::adapter::Adapter;
use crate::cq::COMPLETION_VECTORS;
use crate::device::{self, Device};
use crate::error::{Result, or_minus_one, or_null};
use crate::handle::{Key, Object};
use crate::notices::Notices;
use crate::{cq, cq_ex, lock, memory, qp, query, srq};

#[repr(C)]
pub(crate) struct Context {
    public: UnsafeCell<verbs_context>,
    pub(crate) adapter: &'static Adapter,
    pub(crate) events: Notices,
    /// It stays locked while an object is told of an event.
    pub(crate) objects: Mutex<HashMap<Key, Arc<dyn Object>>>,
    pub(crate) on_demand: memory::OnDemandRegions,
    this: Weak<Self>,
}

// SAFETY: `public` is never touched here once it is filled.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// An `ibv_context *` from the program.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Opened<'a>(*const ibv_context, std::marker::PhantomData<&'a Context>);

impl std::ops::Deref for Opened<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        // SAFETY: only C makes this type, from what `ibv_open_device` gave it.
        unsafe { &*self.0.byte_sub(offset_of!(verbs_context, context)).cast() }
    }
}

impl Context {
    /// What the program knows it by.
    pub(crate) fn pointer(&self) -> *const ibv_context {
        (self
            .this
            .as_ptr()
            .wrapping_byte_add(offset_of!(verbs_context, context)))
        .cast()
    }

    pub(crate) fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("it is borrowed")
    }

    /// The driver, if the adapter can be used.
    pub(crate) fn driver(&self) -> Result<&'static ehca_driver::Context> {
        self.adapter.require_alive()?;
        Ok(&self.adapter.driver)
    }

    pub(crate) fn dispatch(&self, event: Event) {
        let key = match event {
            Event::Completion { cq } | Event::CqError { cq } => Key::Cq(cq),
            Event::PathMigrated { qp }
            | Event::CommunicationEstablished { qp }
            | Event::SendQueueDrained { qp }
            | Event::QpError { qp }
            | Event::LastWqeReached { qp }
            | Event::SrqLimitReached { srq: qp } => Key::Queue(qp),
            Event::PortActive { port } => return self.raise(IBV_EVENT_PORT_ACTIVE, port.into()),
            Event::PortDown { port } => return self.raise(IBV_EVENT_PORT_ERR, port.into()),
            _ => return log::warn!("unknown event {event:?}"),
        };
        if let Some(object) = lock(&self.objects).get(&key) {
            object.notify(event);
        }
    }

    pub(crate) fn raise(&self, event_type: u32, element: usize) {
        self.events.push(ibv_async_event {
            element,
            event_type,
        });
    }

    /// Tells the program that the adapter is lost, and wakes every thread that waits for it.
    pub(crate) fn fail(&self) {
        self.raise(IBV_EVENT_DEVICE_FATAL, 0);
        self.events.end();
        lock(&self.objects).values().for_each(|o| o.fail());
    }
}

fn public(events: &Notices) -> verbs_context {
    let ops = ibv_context_ops {
        _compat_query_device: query::ibv_query_device as _,
        _compat_query_port: query::ibv_query_port as _,
        alloc_mw: memory::alloc_mw as _,
        bind_mw: memory::bind_mw as _,
        dealloc_mw: memory::dealloc_mw as _,
        poll_cq: cq::poll_cq as _,
        req_notify_cq: cq::req_notify_cq as _,
        post_srq_recv: srq::post_srq_recv as _,
        post_send: qp::post_send as _,
        post_recv: qp::post_recv as _,
        ..Default::default()
    };
    verbs_context {
        query_port: query::query_port as _,
        advise_mr: memory::advise_mr as _,
        query_device_ex: query::query_device_ex as _,
        create_cq_ex: cq_ex::create_cq_ex as _,
        create_qp_ex: qp::create_qp_ex as _,
        r#priv: crate::loader::refusing_provider(),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device: std::ptr::from_ref(device::current()).cast(),
            ops,
            // Some programs duplicate it before they learn that importing is not supported.
            cmd_fd: events.descriptor(),
            async_fd: events.descriptor(),
            num_comp_vectors: COMPLETION_VECTORS.into(),
            abi_compat: usize::MAX,
            ..Default::default()
        },
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(_: *const Device) -> *const ibv_context {
    or_null("ibv_open_device", || {
        let (adapter, events) = (Adapter::get()?, Notices::new()?);
        let context = Arc::new_cyclic(|this| Context {
            public: public(&events).into(),
            adapter,
            events,
            objects: Mutex::default(),
            on_demand: Arc::default(),
            this: this.clone(),
        });
        let mut contexts = lock(&adapter.contexts);
        adapter.require_alive()?;
        Ok(contexts.push_mut(context).pointer())
    })
}

/// Frees whatever the program has left in the context, as the kernel does.
#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Opened) -> c_int {
    or_minus_one("ibv_close_device", || {
        let context = context.share();
        if context.adapter.require_own().is_ok() {
            lock(&context.adapter.contexts).retain(|open| !Arc::ptr_eq(open, &context));
            drop(std::mem::take(&mut *lock(&context.objects)));
        }
        Ok(0)
    })
}
