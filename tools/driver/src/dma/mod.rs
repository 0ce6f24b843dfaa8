//! Memory that both the driver and the adapter reach. All pointer arithmetic is here.
//!
//! `raw` divides a link's memory up, for the driver's own rings. `shared` is what callers get of it, and
//! `racy` has the copies that let any of their threads use it at any time.

mod racy;
mod raw;
mod shared;

pub use raw::{DmaAddresses, DmaMemory};
pub(crate) use raw::{PAGE, Pool, RawDma};
pub use shared::Dma;
