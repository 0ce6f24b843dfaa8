//! Numbered resources, and the handles that name them.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Index, IndexMut, RangeInclusive};

use ehca_mmio::hypercall::ResourceType;

use super::random_numbers::RandomNumbers;

/// A freed number is not used again until so many are free, so that a stale packet or key finds nothing.
const RESTING: usize = 64;

/// A handle, taken apart. IBM's driver shows the low 16 bits of a CQ's handle as its number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Handle {
    pub(super) kind: ResourceType,
    pub(super) generation: u32,
    pub(super) number: u32,
}

impl From<u64> for Handle {
    fn from(handle: u64) -> Self {
        Self {
            kind: ResourceType((handle >> 56) as u8),
            generation: (handle >> 24) as u32,
            number: handle as u32 & 0xff_ffff,
        }
    }
}

impl From<Handle> for u64 {
    fn from(handle: Handle) -> Self {
        u64::from(handle.kind.0) << 56
            | u64::from(handle.generation) << 24
            | u64::from(handle.number)
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.number)
    }
}

pub(super) struct Slot<T> {
    pub(super) generation: u32,
    pub(super) value: Option<T>,
}

pub(super) struct Table<T> {
    pub(super) kind: ResourceType,
    pub(super) numbers: RangeInclusive<u32>,
    pub(super) slots: Vec<Slot<T>>,
    pub(super) free: VecDeque<u32>,
    /// The number of the first slot. With random numbers it is above every `u32`, so the fast lookup always
    /// misses and falls back to `random`. So a hit among consecutive numbers pays nothing for that.
    pub(super) first: u64,
    /// The slots' numbers, if they are random. `numbers` then says only how many there may be.
    pub(super) random: Option<Box<RandomNumbers>>,
}

impl<T> Table<T> {
    pub(super) fn new(kind: ResourceType, numbers: RangeInclusive<u32>) -> Self {
        let (slots, free) = Default::default();
        Self {
            kind,
            first: (*numbers.start()).into(),
            random: None,
            numbers,
            slots,
            free,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Starts afresh, with random numbers or with consecutive ones. No number may be in use.
    pub(super) fn set_random(&mut self, random: Option<RandomNumbers>) {
        *self = Self::new(self.kind, self.numbers.clone());
        if let Some(random) = random {
            (self.first, self.random) = (1 << 32, Some(Box::new(random)));
        }
    }

    /// The slot of a number, or a place past the last.
    #[inline]
    fn position(&self, number: u32) -> usize {
        match u64::from(number).wrapping_sub(self.first) {
            position if position < self.slots.len() as u64 => position as usize,
            _ => self.random_position(number),
        }
    }

    #[cold]
    #[inline(never)]
    fn random_position(&self, number: u32) -> usize {
        (self.random.as_ref().and_then(|it| it.position(number))).unwrap_or(usize::MAX)
    }

    fn number(&self, position: usize) -> u32 {
        match &self.random {
            Some(random) => random.number(position),
            None => self.numbers.start() + position as u32,
        }
    }

    /// Adds what `make` makes of the next number, unless the table is full.
    pub(super) fn insert(&mut self, make: impl FnOnce(Handle) -> T) -> Option<Handle> {
        let unused = self.numbers.start() + self.slots.len() as u32;
        let position = if self.free.len() <= RESTING && self.numbers.contains(&unused) {
            self.slots.push(Slot {
                generation: 0,
                value: None,
            });
            self.slots.len() - 1
        } else {
            let number = self.free.pop_front()?;
            self.position(number)
        };
        if let Some(random) = &mut self.random {
            // The generation gives a key its low byte.
            let generation = &mut self.slots[position].generation;
            *generation = generation.wrapping_add(random.draw(position).into());
        }
        let handle = self.handle(self.number(position));
        self.slots[position].value = Some(make(handle));
        Some(handle)
    }

    pub(super) fn remove(&mut self, number: u32) -> T {
        let position = self.position(number);
        let slot = &mut self.slots[position];
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push_back(number);
        slot.value.take().expect("the number is in use")
    }

    /// Removes a region or window. The number's next key will have the low byte after that of `key`, which a
    /// bind or a fast registration may have changed.
    pub(super) fn remove_keyed(&mut self, key: u32) -> T {
        let position = self.position(key >> 8);
        let generation = &mut self.slots[position].generation;
        *generation = generation.wrapping_add(key.wrapping_sub(*generation) & 0xff);
        self.remove(key >> 8)
    }

    /// The handle of a number that is in use.
    pub(super) fn handle(&self, number: u32) -> Handle {
        let (kind, generation) = (self.kind, self.slots[self.position(number)].generation);
        Handle {
            kind,
            generation,
            number,
        }
    }

    pub(super) fn holds(&self, handle: Handle) -> bool {
        self.get(handle.number).is_some() && self.handle(handle.number) == handle
    }

    pub(super) fn once_held(&self, handle: Handle) -> bool {
        let slot = self.slots.get(self.position(handle.number));
        handle.kind == self.kind && slot.is_some_and(|slot| handle.generation < slot.generation)
    }

    #[inline]
    pub(super) fn get(&self, number: u32) -> Option<&T> {
        self.slots.get(self.position(number))?.value.as_ref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        // Each completion comes here, and going by `position` would check the bounds twice.
        let position = match u64::from(number).wrapping_sub(self.first) {
            position if position < self.slots.len() as u64 => position as usize,
            _ => return self.random_mut(number),
        };
        self.slots[position].value.as_mut()
    }

    #[cold]
    #[inline(never)]
    fn random_mut(&mut self, number: u32) -> Option<&mut T> {
        let position = self.random_position(number);
        self.slots.get_mut(position)?.value.as_mut()
    }

    /// The values of two different numbers that are in use.
    pub(super) fn pair_mut(&mut self, numbers: [u32; 2]) -> [&mut T; 2] {
        let positions = numbers.map(|number| self.position(number));
        let slots = self
            .slots
            .get_disjoint_mut(positions)
            .expect("the numbers differ");
        slots.map(|slot| slot.value.as_mut().expect("the number is in use"))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(position, slot)| Some((self.number(position), slot.value.as_ref()?)))
    }
}

/// For numbers that the device has itself kept or checked.
impl<T> Index<u32> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, number: u32) -> &T {
        self.get(number).expect("the number is in use")
    }
}

impl<T> IndexMut<u32> for Table<T> {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut T {
        self.get_mut(number).expect("the number is in use")
    }
}
