//! Random numbers for a table's slots, so that a stranger on the network has to guess them.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use crate::network::{Draws, Numbering};
use crate::offer::FIRST_QP;

/// The numbers that a table may draw. All have 24 bits.
#[derive(Clone, Copy)]
pub(super) enum Space {
    /// Those of the adapter with this index.
    QueuePairs(Numbering, usize),
    /// The odd ones, so that no key names both a region and a window.
    Regions,
    Windows,
}

/// The numbers are ours and random, so one multiplication spreads them.
#[derive(Default)]
struct MultiplyHasher(u64);

impl Hasher for MultiplyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    #[inline]
    fn write_u32(&mut self, word: u32) {
        self.0 = (self.0 ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(24)
    }
}

pub(super) struct RandomNumbers {
    space: Space,
    draws: Draws,
    /// Each slot's number. A free slot keeps its last.
    numbers: Vec<u32>,
    positions: HashMap<u32, usize, BuildHasherDefault<MultiplyHasher>>,
}

impl RandomNumbers {
    pub(super) fn new(space: Space, draws: Draws) -> Self {
        Self {
            space,
            draws,
            numbers: Vec::new(),
            positions: HashMap::default(),
        }
    }

    pub(super) fn position(&self, number: u32) -> Option<usize> {
        self.positions.get(&number).copied()
    }

    pub(super) fn number(&self, position: usize) -> u32 {
        self.numbers[position]
    }

    /// Gives a slot, or the one after the last, a new number. It returns a byte for the rest of a key.
    pub(super) fn draw(&mut self, position: usize) -> u8 {
        // No table is more than half as large as its space.
        let (number, byte) = loop {
            let bits = self.draws.next();
            let number = match self.space {
                Space::QueuePairs(numbering, adapter) => numbering.number(adapter, bits as u16),
                Space::Regions => bits as u32 & 0xff_ffff | 1,
                Space::Windows => bits as u32 & 0xff_fffe,
            };
            if (FIRST_QP..0xff_ffff).contains(&number) && !self.positions.contains_key(&number) {
                break (number, (bits >> 56) as u8);
            }
        };
        match self.numbers.get_mut(position) {
            Some(old) => _ = self.positions.remove(&std::mem::replace(old, number)),
            None => self.numbers.push(number),
        }
        self.positions.insert(number, position);
        byte
    }
}
