//! A user-space driver for the emulated eHCA, with a typed verbs API and a test bench.
//!
//! The driver reaches an adapter only as a guest can: by hypercalls, registers, rings in DMA memory
//! and interrupts. A [`Link`] carries those, in process, over a socket or over PCI.
//!
//! | Type | Is | Made by |
//! |---|---|---|
//! | [`Context`] | An open adapter, its ports and its [`Event`]s | [`Context::attach`], [`Context::connect`], [`Context::open`] |
//! | [`Pd`], [`Cq`] | A protection domain, a completion queue | [`Context::create_pd`], [`Context::create_cq`] |
//! | [`Buffer`], [`Region`], [`Window`] | Registered memory | [`Pd::allocate`], [`Pd::register`], [`Pd::create_window`] |
//! | [`FastRegion`], [`Type2Window`] | Keys that work requests grant and peers invalidate | [`Pd::create_fast_region`], [`Pd::create_type_2_window`] |
//! | [`Qp`], [`Srq`] | Work queues, which take [`Work`] and receives | [`Pd::create_qp`], [`Pd::create_srq`] |
//! | [`Bench`] | Two connected queue pairs with buffers, on virtual time | [`Bench::new`], [`Bench::builder`] |
//! | [`Snapshot`] | A subnet and its drivers at one moment, to go back to | [`Bench::save`], [`Snapshot::new`] |
//!
//! Every object is `Send + Sync` and keeps alive what it depends on, so they can be dropped in any
//! order. Posting and polling allocate nothing, except for a bind.
//!
//! ```
//! use ehca_driver::{Bench, Work};
//!
//! let Bench { a, b, .. } = Bench::new()?;
//! a.buffer.write(0, b"hello");
//! b.qp.post_receive(1, &[b.buffer.sge(..)])?;
//! a.qp.post(Work::send(a.buffer.sge(..5)))?;
//! assert_eq!(b.cq.wait()?.ok()?.length, 5);
//! assert_eq!(b.buffer.to_vec(..5), b"hello");
//! # Ok::<(), ehca_driver::Error>(())
//! ```

/// Builder methods that each replace the member of the same name.
macro_rules! setters {
    ($($(#[$meta:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$meta])*
        #[must_use]
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name;
            self
        }
    )*};
}

mod bench;
mod buffer;
mod context;
mod cq;
mod dma;
mod error;
mod event;
mod fast_region;
mod firmware;
mod link;
mod notes;
mod page;
mod path;
mod pd;
mod qp;
mod region;
mod roster;
mod snapshot;
mod srq;
mod type_2_window;
mod wait;
mod window;
mod work;
mod work_queue;

pub use bench::{Bench, BenchBuilder, Side};
pub use buffer::Buffer;
pub use context::{Context, Options};
pub use cq::{Completion, Cq, Notify};
pub use dma::{Dma, DmaAddresses, DmaMemory};
pub use error::{Error, Result};
pub use event::Event;
pub use fast_region::{FastRegion, Mapping};
pub use link::{Clock, Link, LocalLink, SocketLink};
pub use page::Page;
pub use path::{Address, Gid, GlobalRoute, Path};
pub use pd::Pd;
pub use qp::{Capacity, Connection, Endpoint, Modify, Qp, QpAttributes, QpOptions, SendBatch};
pub use region::{Paging, Region, Remote, Sge};
pub use snapshot::Snapshot;
pub use srq::Srq;
pub use type_2_window::{Grant, Type2Window};
pub use window::Window;
pub use work::{Data, Work};
pub use work_queue::ReceiveBatch;

pub use ehca_device::{Bar, Subnet, Transport};
pub use ehca_mmio::completion::{CompletionFlags, Status};
pub use ehca_mmio::control::{MigrationState, Mtu, QpState};
pub use ehca_mmio::extension::Features;
pub use ehca_mmio::hypercall::Rights;
pub use ehca_mmio::work::Operation;
pub use {ehca_device as device, ehca_mmio as mmio};

/// The Q_Key of QP1.
pub const QP1_QKEY: u32 = 0x8001_0000;

/// The bytes at the start of every datagram receive that are kept for a global route header.
pub const GRH_SPACE: usize = 40;

/// A panic in a caller's closure leaves the driver's own state whole, so poison is ignored.
#[inline]
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}
