//! Saving and restoring a port's settings and counters.

use serde_bytes::ByteBuf;
use zerocopy::{FromBytes, IntoBytes};

use super::counters::Counts;
use super::port_info::PortInfo;
use crate::saved::{Inconsistency, management as format};

impl Counts {
    pub(crate) fn save(&self) -> format::Counts {
        let used = self
            .0
            .iter()
            .rposition(|&count| count != 0)
            .map_or(0, |last| last + 1);
        self.0[..used].iter().copied().collect()
    }

    pub(crate) fn restore(saved: &format::Counts) -> Self {
        Self(std::array::from_fn(|index| {
            saved.get(index).copied().unwrap_or(0)
        }))
    }
}

impl PortInfo {
    pub(crate) fn save(&self) -> ByteBuf {
        self.as_bytes().to_vec().into()
    }

    pub(crate) fn restore(saved: &ByteBuf) -> Result<Self, Inconsistency> {
        (Self::read_from_bytes(saved).ok().filter(Self::is_sound))
            .ok_or("a port has settings that no manager can give it")
    }
}
