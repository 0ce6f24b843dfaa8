//! The one seam between an adapter and its guest's memory.
//!
//! `space` is what the adapter calls, `transfer` moves a payload between two guests, and `tap` shows both
//! to a recording. Below them, `maps` knows which DMA address is where, `direct` touches memory that is
//! in our address space, `mapping` maps a client's files, `process` reaches other processes, and `dirty`
//! logs the pages that are written. `held` makes short copies between processes cheaper, and `copier` and
//! `desk` long ones.

mod access;
mod cache;
mod copier;
mod desk;
mod direct;
mod dirty;
mod held;
mod mapping;
mod maps;
mod process;
mod space;
pub(crate) mod tap;
#[cfg(test)]
mod tests;
mod transfer;

pub(crate) use access::{Unreachable, Why};
pub(crate) use cache::{Intent, prefetch_value};
pub use desk::CopyingThread;
pub(crate) use dirty::DirtyLog;
pub(crate) use mapping::FileWindow;
pub use maps::Backing;
pub(crate) use process::read_process_word;
pub use space::Memory;
pub(crate) use transfer::{CopyFailure, Source, Staging};
