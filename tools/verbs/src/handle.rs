//! The life of an object that a program holds by pointer.
//!
//! Its context has one reference, and each object that depends on it has another. So it is busy
//! while it has more than one, and closing a context frees everything in a workable order.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use ehca_driver::Event;

use crate::context::Context;
use crate::error::{Error, Result, errno, require};
use crate::lock;

/// What a context finds an object by. Events name queues by number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Cq(u32),
    Queue(u32),
    Address(usize),
}

/// Our part of one kind of object.
pub(crate) trait Body: Sized + Send + Sync + 'static {
    /// The program's part.
    type Public;

    /// The offset of its `handle` member, if it has one.
    const HANDLE: Option<usize>;

    fn key(&self) -> Option<Key> {
        None
    }

    fn notify(_this: &Handle<Self>, _event: Event) {}

    /// Whether something uses it that holds no reference.
    fn is_busy(&self) -> bool {
        false
    }

    /// The adapter is lost.
    fn fail(&self) {}

    /// It is being destroyed, and no more events will come.
    fn retire(_this: &Handle<Self>) {}
}

#[repr(C)]
pub(crate) struct Handle<T: Body> {
    public: UnsafeCell<T::Public>,
    pub(crate) context: Arc<Context>,
    this: Weak<Self>,
    /// What the `handle` member held at first.
    handle: Option<u32>,
    body: T,
}

// SAFETY: `public` is reached only through a raw pointer, whose users justify each access.
unsafe impl<T: Body> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T: Body> Sync for Handle<T> {}

impl<T: Body> std::ops::Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.body
    }
}

/// A [`Handle`] of any kind.
pub(crate) trait Object: Send + Sync {
    fn notify(&self, event: Event);
    fn fail(&self);
}

impl<T: Body> Object for Handle<T> {
    fn notify(&self, event: Event) {
        T::notify(self, event);
    }

    fn fail(&self) {
        self.body.fail();
    }
}

impl<T: Body> Handle<T> {
    pub(crate) fn create(context: &Context, public: T::Public, body: T) -> *const Self {
        let handle = Arc::new_cyclic(|this| Self {
            // SAFETY: the structure is ours, and whole.
            handle: unsafe { Self::read_handle(&public) },
            public: public.into(),
            context: context.share(),
            this: this.clone(),
            body,
        });
        let pointer = handle.pointer();
        lock(&context.objects).insert(handle.key(), handle);
        pointer
    }

    /// # Safety
    /// `public` must point to a live structure.
    unsafe fn read_handle(public: *const T::Public) -> Option<u32> {
        // SAFETY: each kind gives the offset of a member of this type.
        T::HANDLE.map(|offset| unsafe { *public.byte_add(offset).cast::<u32>() })
    }

    /// Linux knows an object by its `handle` member alone, and so finds none if that was overwritten.
    pub(crate) fn check_handle(&self) -> Result<()> {
        // SAFETY: the object is live, and a correct program never writes the member.
        match unsafe { Self::read_handle(self.public()) } == self.handle {
            true => Ok(()),
            false => Err(Error::new(
                libc::ENOENT,
                "an object's handle member has been overwritten",
            )),
        }
    }

    /// The checks that Linux makes on a verb's object: the adapter is alive, and the handle is known.
    pub(crate) fn require_usable(&self) -> Result<()> {
        self.context.adapter.require_alive()?;
        self.check_handle()
    }

    /// Waits, as libibverbs does, until the program has acknowledged the object's events.
    pub(crate) fn destroy(verb: &str, object: Owned<T>) -> c_int {
        errno(verb, || {
            let object = object.get().share();
            let context = &object.context;
            context.adapter.require_own()?;
            object.check_handle()?;
            let is_busy = object.body.is_busy();
            let mut objects = lock(&context.objects);
            // One reference is the context's, and one is `object`.
            if is_busy || Arc::strong_count(&object) > 2 {
                return Err(Error::new(libc::EBUSY, "another object still uses it"));
            }
            objects.remove(&object.key());
            drop(objects);
            T::retire(&object);
            context.events.retire(object.address());
            Ok(())
        })
    }

    /// Whether another object has a reference to it.
    pub(crate) fn is_shared(&self) -> bool {
        self.this.strong_count() > 1
    }

    /// A reference that keeps it busy.
    pub(crate) fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("it is borrowed")
    }

    /// The same, if it belongs to `context` and its `handle` member is intact.
    pub(crate) fn share_with(&self, context: &Context) -> Result<Arc<Self>> {
        let same = std::ptr::eq(&*self.context, context);
        require(same, "the objects belong to different contexts")?;
        self.check_handle()?;
        Ok(self.share())
    }

    pub(crate) fn pointer(&self) -> *const Self {
        self.this.as_ptr()
    }

    /// Its address, which is the `element` of its events.
    pub(crate) fn address(&self) -> usize {
        self.pointer().expose_provenance()
    }

    #[inline]
    pub(crate) fn public(&self) -> *mut T::Public {
        self.public.get()
    }

    pub(crate) fn raise(&self, event_type: u32) {
        self.context.raise(event_type, self.address());
    }

    fn key(&self) -> Key {
        (self.body.key()).unwrap_or(Key::Address(self.address()))
    }
}

/// An object that is passed to the verb that frees it. A reference would have to outlive the call.
#[repr(transparent)]
pub(crate) struct Owned<T: Body>(NonNull<Handle<T>>);

impl<T: Body> Owned<T> {
    pub(crate) fn get(&self) -> &Handle<T> {
        // SAFETY: only C makes this type, from a live object, and `destroy` consumes it.
        unsafe { self.0.as_ref() }
    }
}
