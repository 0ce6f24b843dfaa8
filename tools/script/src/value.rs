//! What a running script holds. The checker has made sure which kind each is.

use std::rc::Rc;

use ehca_driver::device::FaultId;

use crate::adapter::{Adapter, Page};
use crate::functions::{Cq, Qp};
use crate::memory::View;
use crate::world::Snapshot;

#[derive(Clone)]
pub(crate) enum Value {
    Nothing,
    /// Also a time in nanoseconds, and the bits of a fraction.
    Number(u64),
    /// Also text, structures and arrays.
    Memory(View),
    Record(Rc<[Value]>),
    Adapter(Rc<Adapter>),
    Page(Page),
    Qp(Rc<Qp>),
    Cq(Rc<Cq>),
    Fault(FaultId),
    Snapshot(Rc<Snapshot>),
    /// Only in a variable: what it named is not in the snapshot that was restored.
    Gone,
}

macro_rules! kinds {
    ($($method:ident: $variant:ident($type:ty),)*) => {$(
        impl Value {
            pub(crate) fn $method(&self) -> $type {
                match self {
                    Self::$variant(inner) => Clone::clone(inner),
                    _ => unreachable!("the checker lets only one kind through"),
                }
            }
        }

        impl From<$type> for Value {
            fn from(inner: $type) -> Self {
                Self::$variant(inner)
            }
        }
    )*};
}

kinds! {
    number: Number(u64),
    memory: Memory(View),
    record: Record(Rc<[Value]>),
    adapter: Adapter(Rc<Adapter>),
    qp: Qp(Rc<Qp>),
    fault: Fault(FaultId),
    snapshot: Snapshot(Rc<Snapshot>),
}

impl Value {
    pub(crate) fn cq(&self) -> Rc<Cq> {
        match self {
            Self::Cq(cq) => Rc::clone(cq),
            _ => Rc::clone(&self.qp().cq),
        }
    }

    /// The registers of an adapter or a queue.
    pub(crate) fn page(&self) -> Page {
        match self {
            Self::Page(page) => page.clone(),
            Self::Qp(qp) => qp.page.clone(),
            Self::Cq(cq) => cq.page.clone(),
            _ => self.adapter().control(),
        }
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self::Number(number.into())
            }
        }
    )*};
}

numbers!(bool, u8, u16, u32);

impl From<()> for Value {
    fn from((): ()) -> Self {
        Self::Nothing
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        View::constant(text.as_bytes()).into()
    }
}
