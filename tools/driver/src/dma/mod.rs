//! Memory that both the driver and the adapter reach. All pointer arithmetic is here.
//!
//! `raw` divides a link's memory into blocks, which the driver uses for its own rings. `shared` wraps a
//! block for callers, who may use it from any thread at any time. `racy` has the copies that allow that.

mod racy;
mod raw;
mod shared;

pub use raw::{DmaAddresses, DmaMemory};
pub(crate) use raw::{PAGE, Pool, RawDma};
pub use shared::Dma;
