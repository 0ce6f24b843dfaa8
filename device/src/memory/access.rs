//! What holds for every kind of guest memory: how a DMA fails, and how a write ends.

use std::fmt;

/// A DMA that failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unreachable {
    pub(crate) address: u64,
    pub(crate) why: Why,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    Unmapped,
    Unshared,
    ReadOnly,
    Gone,
    /// The process has exited or been killed, and the server has yet to hear of it.
    Ended,
    /// A CPU kept changing the target of an atomic, which has stored nothing.
    Contended,
    /// In a replay, someone has asked for bytes that the adapter has not read or written lately.
    NotRecorded,
}

impl Why {
    pub(crate) fn at(self, address: u64) -> Unreachable {
        Unreachable { address, why: self }
    }

    pub(crate) fn cure(self) -> &'static str {
        match self {
            Self::Unmapped => "pass a DMA address, and keep it mapped while the adapter has it",
            Self::Unshared => "give QEMU a memory-backend-memfd with share=on",
            Self::ReadOnly => "map it writable",
            Self::Gone => "keep memory in place until its region or queue is freed",
            Self::Ended => "detach the adapter when its process ends",
            Self::NotRecorded => "look just after the adapter has used it",
            Self::Contended => "let the atomic be sent again",
        }
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self.why {
            Why::Unmapped => "is not mapped",
            Why::Unshared => "is in memory that was mapped without share=on",
            Why::ReadOnly => "is mapped read-only",
            Why::Gone => "is in a file that has shrunk, or is out of reach in its process",
            Why::Ended => "is in a process that has ended",
            Why::NotRecorded => {
                "is not in the recording, which holds only what the adapter read or wrote"
            }
            Why::Contended => "is being changed by a CPU all the time",
        };
        write!(f, "DMA address {:#x} {why}", self.address)
    }
}

/// How many bytes at the end of a write land together.
#[inline]
pub(super) fn tail_length(address: u64, length: usize) -> usize {
    match (address.wrapping_add(length as u64), length) {
        (end, 8..) if end % 8 == 0 => 8,
        (end, 4..) if end % 4 == 0 => 4,
        _ => length.min(1),
    }
}
