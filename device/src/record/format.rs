//! The file of a recording.
//!
//! It starts with [`SIGNATURE`] and a 32-bit version. Frames follow, each with its length, the CRC-32 of
//! that length, the CRC-32 of its body, and the body: [`Item`]s in postcard's encoding, compressed.
//! Integers outside the items are big-endian.
//!
//! | Version | A body is | Its adapters offer |
//! |---|---|---|
//! | 1 | Deflated | [`VERSION_1`](super::offers::VERSION_1) |
//! | 2 | The items' length in 32 bits, and one LZ4 block | What its first item names |
//!
//! Postcard names variants and members by position, so variants may only be added at the end, here and
//! in [`Fault`] and what it holds.

use serde::{Deserialize, Serialize};

use crate::network::{Arrival, Network};
use crate::{Bar, Fault};

pub(crate) const SIGNATURE: [u8; 8] = *b"EHCAREC\0";
pub(crate) const VERSION: u32 = 2;
/// The most bytes of items in a frame.
pub(crate) const MAX_FRAME: usize = 4 << 20;
/// The fewest bytes that an access must move to be repeated by reference.
pub(crate) const MIN_REPEATED: usize = 256;

/// A frame's length, the CRC of that, and the CRC of its body.
pub(crate) type FrameHeader = [[u8; 4]; 3];

pub(crate) fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(bytes).to_be_bytes()
}

/// Something that a subnet was given, with its answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Input {
    Attach,
    Detach {
        adapter: usize,
    },
    Reset {
        adapter: usize,
    },
    Pause {
        adapter: usize,
        paused: bool,
    },
    Load {
        adapter: usize,
        bar: Bar,
        offset: u64,
        data: Vec<u8>,
    },
    Store {
        adapter: usize,
        bar: Bar,
        offset: u64,
        data: Vec<u8>,
    },
    Hypercall {
        adapter: usize,
        opcode: u64,
        args: [u64; 9],
        code: i64,
        outputs: [u64; 9],
    },
    /// `busy` says that it left work for the next.
    Step {
        busy: bool,
    },
    Inject(Fault),
    ClearFaults,
    Link {
        adapter: usize,
        port: u8,
        up: bool,
    },
    Pkeys {
        adapter: usize,
        port: u8,
        table: [u16; 16],
    },
    Packet(Vec<u8>),
    Strict(bool),
    Stop {
        adapter: usize,
        stopped: bool,
    },
    Network(Network),
    OfferRoce {
        adapter: usize,
        offered: bool,
    },
    Datagrams(Arrival, #[serde(with = "serde_bytes")] Vec<u8>),
    ExternalManager,
}

/// Something that passed between an adapter and its guest because of an input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Access<'a> {
    Read {
        address: u64,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    Write {
        address: u64,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    /// A read, a write or a check found the memory out of reach.
    Failure {
        address: u64,
        length: usize,
    },
    Interrupt {
        vector: u16,
    },
    /// The same as `Failure`, because the memory's process had ended.
    Ended {
        address: u64,
        length: usize,
    },
    /// A read or write of the same bytes as an earlier one of this input, so that a payload is stored once.
    ///
    /// `original` counts that input's `Read`s and `Write`s of at least [`MIN_REPEATED`] bytes, from 0.
    /// Each may be repeated only once, which bounds what a small file can stand for.
    Repeat {
        is_write: bool,
        address: u64,
        original: usize,
    },
    /// An atomic stored nothing, because a CPU kept changing its 8 bytes.
    Contended {
        address: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Item<'a> {
    /// By the adapter with this index, during the next input.
    Access(usize, #[serde(borrow)] Access<'a>),
    /// So many nanoseconds pass before the next input.
    Wait(u64),
    Input(Input),
    /// The recording was ended, and not cut short.
    End,
    /// What the adapters offer, as names and values. Whatever it leaves out is as in version 1.
    Offer(#[serde(borrow)] Vec<(&'a str, u64)>),
}
