//! Running a recording again, with no guest, and comparing what a guest could see.
//!
//! `reader` decodes the file into events, and `player` gives them to a subnet. `guest` answers the
//! adapters' DMA from what was recorded, and `effects` compares what they write. `describe` puts events
//! into words. A debugger tests its breakpoints on `played`, and goes back to a `checkpoint`.

mod checkpoint;
mod describe;
mod effects;
mod error;
mod guest;
mod image;
mod played;
mod player;
mod reader;

pub use error::ReplayError;
pub use player::Replay;
pub use {checkpoint::Checkpoint, played::Played};
