//! The guest's side of an adapter: its address ranges, the replies to hypercalls, and interrupts.

use ehca_mmio::hypercall::ReturnCode;
use serde::{Deserialize, Serialize};

/// One of the PCI function's two address ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bar {
    /// BAR0: identification, extensions and the hypercall mailbox.
    Control,
    /// BAR2: the register pages of queue pairs and completion queues.
    Pages,
}

/// What a hypercall gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply {
    /// r3.
    pub code: ReturnCode,
    /// r4 to r12.
    pub outputs: [u64; 9],
}

/// Where an adapter's interrupts go. Any `FnMut(u16)` is one.
pub trait InterruptSink: Send + 'static {
    /// Signals an edge on a vector. The subnet is locked, so this must not block or call back.
    fn raise(&mut self, vector: u16);
}

impl<F: FnMut(u16) + Send + 'static> InterruptSink for F {
    fn raise(&mut self, vector: u16) {
        self(vector);
    }
}
