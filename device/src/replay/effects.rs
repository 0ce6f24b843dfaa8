//! What a guest is left with after some events: the bytes written, and the vectors raised.

use std::collections::{BTreeMap, BTreeSet};

use super::image::Image;
use crate::memory::tap::{Event, Log};

/// Writes and interrupts that have not been compared yet.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Effects {
    /// By adapter index.
    logs: BTreeMap<usize, Log>,
    /// How many bytes were written, and how many interrupts raised.
    pub(super) size: usize,
}

/// How a replay's effects differ from the recorded ones.
pub(super) struct Difference {
    pub(super) description: String,
    /// Everything recorded has happened, and so has something else.
    pub(super) is_surplus: bool,
}

impl Effects {
    pub(super) fn add(&mut self, adapter: usize, log: &Log) {
        for (event, bytes) in log.iter() {
            if let Event::Write { .. } | Event::Interrupt { .. } = event {
                self.size += bytes.len().max(1);
                self.logs.entry(adapter).or_default().push(event, bytes);
            }
        }
    }

    /// The order and the size of the writes do not show in this.
    fn outcome(&self) -> (Image, BTreeSet<(usize, u16)>) {
        let (mut image, mut interrupts) = (Image::default(), BTreeSet::new());
        for (&adapter, log) in &self.logs {
            for (event, bytes) in log.iter() {
                match event {
                    Event::Write { address } => image.write(adapter, address, bytes),
                    Event::Interrupt { vector } => _ = interrupts.insert((adapter, vector)),
                    Event::Read { .. } | Event::Failure { .. } => {}
                }
            }
        }
        (image, interrupts)
    }

    pub(super) fn difference(&self, replayed: &Self) -> Option<Difference> {
        if self == replayed {
            return None;
        }
        let ((memory, interrupts), (new_memory, new_interrupts)) =
            (self.outcome(), replayed.outcome());
        let description = if let Some((adapter, address, bytes)) =
            memory.first_difference(&new_memory)
        {
            let [old, new] =
                bytes.map(|byte| byte.map_or("nothing".into(), |byte| format!("{byte:#04x}")));
            format!("at {address:#x} adapter {adapter} wrote {old} in the recording, and now {new}")
        } else if interrupts != new_interrupts {
            let [old, new] = [&interrupts, &new_interrupts].map(Vec::from_iter);
            format!(
                "the interrupts, as (adapter, vector), were {old:?} in the recording, and now {new:?}"
            )
        } else {
            return None;
        };
        Some(Difference {
            description,
            is_surplus: memory.is_part_of(&new_memory) && interrupts.is_subset(&new_interrupts),
        })
    }
}
