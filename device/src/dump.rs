//! The entries of a ring, decoded.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

/// The kinds of ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RingKind {
    /// A queue pair's sends.
    Send,
    /// A queue pair's or a shared receive queue's receives.
    Receive,
    /// A completion queue.
    Completion,
    /// An event queue, or the notification queue.
    Event,
}

impl RingKind {
    /// What the ring of the queue with this number is called.
    pub(crate) fn name(self, number: u32) -> String {
        match self {
            Self::Send => format!("the send ring of QP {number}"),
            Self::Receive => format!("the receive ring of QP {number}"),
            Self::Completion => format!("the ring of CQ {number}"),
            Self::Event => format!("the ring of EQ {number}"),
        }
    }
}

/// What [`Adapter::dump`](crate::Adapter::dump) gives.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RingDump {
    /// Which ring it is.
    pub name: String,
    /// How many slots it has.
    pub slots: u32,
    /// The bytes in each.
    pub entry_size: u32,
    /// The slot of the next entry.
    pub next: u32,
    /// The slots that are outstanding, or are not all zeros.
    pub entries: Vec<RingEntry>,
    /// Which slots have been left out, and why.
    pub notes: Vec<String>,
}

/// One slot of a ring.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RingEntry {
    /// Its place in the ring.
    pub slot: u32,
    /// Its DMA address.
    pub address: u64,
    /// `outstanding` or `done` in a work queue, `unread` or `done` in a completion queue, and `written` in an
    /// event queue. It is `unannounced` if the adapter has not reached the slot yet.
    pub state: String,
    /// Its members that are not 0.
    pub contents: String,
}

impl Display for RingDump {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (name, slots, size, next) = (&self.name, self.slots, self.entry_size, self.next);
        writeln!(
            f,
            "In {name}, with {slots} slots of {size} bytes, slot {next} is next"
        )?;
        for entry in &self.entries {
            let (slot, address, state) = (entry.slot, entry.address, &entry.state);
            writeln!(f, "  {slot} at {address:#x}, {state}: {}", entry.contents)?;
        }
        (self.notes.iter()).try_for_each(|note| writeln!(f, "  {note}"))
    }
}
