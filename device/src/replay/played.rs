//! An event that has been replayed, and what it touched.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use crate::hca::place_name;
use crate::memory::tap::{Event, Log};
use crate::record::Input;

/// What a debugger's breakpoints look at. It displays as the event's description.
pub struct Played {
    pub(super) input: Input,
    /// By adapter index.
    pub(super) logs: BTreeMap<usize, Log>,
}

impl Played {
    /// Whether it was a load or a store of the register with this name, on any page.
    pub fn touches_register(&self, name: &str) -> bool {
        let (Input::Load {
            bar, offset, data, ..
        }
        | Input::Store {
            bar, offset, data, ..
        }) = &self.input
        else {
            return false;
        };
        (0..data.len().div_ceil(8) as u64).any(|word| {
            let place = place_name(*bar, (offset & !7).wrapping_add(8 * word));
            place.split(' ').next() == Some(name)
        })
    }

    /// Whether `adapter`, or with `None` any adapter, read or wrote at one of these DMA addresses.
    pub fn touches_memory(&self, adapter: Option<usize>, addresses: &RangeInclusive<u64>) -> bool {
        let overlaps = |(event, bytes): (Event, &[u8])| {
            let (address, length) = match event {
                Event::Read { address } | Event::Write { address } => (address, bytes.len()),
                Event::Failure {
                    address, length, ..
                } => (address, length),
                Event::Interrupt { .. } => return false,
            };
            address <= *addresses.end() && addresses.start().saturating_sub(address) < length as u64
        };
        (self.logs.iter())
            .filter(|&(&index, _)| adapter.is_none_or(|wanted| wanted == index))
            .any(|(_, log)| log.iter().any(overlaps))
    }
}

impl fmt::Display for Played {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.input.fmt(f)
    }
}
