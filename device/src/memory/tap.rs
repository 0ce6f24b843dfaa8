//! What stands in an adapter's memory seam while it is recorded or replayed.

use std::cell::RefCell;

use super::access::{Unreachable, Why};

type Outcome = Result<(), Unreachable>;

/// One thing that passed between an adapter and its guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Read {
        address: u64,
    },
    Write {
        address: u64,
    },
    /// A read, a write or a check found the memory out of reach.
    Failure {
        address: u64,
        length: usize,
        why: Why,
    },
    Interrupt {
        vector: u16,
    },
}

/// Events in order, each with the bytes that it moved. Once it has grown, it allocates nothing.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Log {
    /// Each event and the number of its bytes.
    events: Vec<(Event, usize)>,
    bytes: Vec<u8>,
}

impl Log {
    pub(crate) fn push(&mut self, event: Event, bytes: &[u8]) {
        self.events.push((event, bytes.len()));
        self.bytes.extend_from_slice(bytes);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Event, &[u8])> {
        self.events.iter().scan(0, |end, &(event, length)| {
            *end += length;
            Some((event, &self.bytes[*end - length..*end]))
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(crate) fn clear(&mut self) {
        self.events.clear();
        self.bytes.clear();
    }
}

/// What answers in place of a guest's memory in a replay.
pub(crate) trait StandIn: Send {
    fn probe(&mut self, address: u64, length: usize) -> Outcome;
    fn read(&mut self, address: u64, into: &mut [u8]) -> Outcome;
    fn write(&mut self, address: u64, bytes: &[u8]) -> Outcome;
    /// Gives what a read would, and changes nothing.
    fn recall(&self, address: u64, into: &mut [u8]) -> Outcome;
}

pub(crate) struct Tap {
    /// What has happened since it was last cleared. A replay logs only writes and interrupts.
    pub(crate) log: Log,
    stand_in: Option<Box<dyn StandIn>>,
}

impl Tap {
    pub(crate) fn recording() -> Box<RefCell<Self>> {
        Self::with(None)
    }

    pub(crate) fn replaying(stand_in: impl StandIn + 'static) -> Box<RefCell<Self>> {
        Self::with(Some(Box::new(stand_in)))
    }

    fn with(stand_in: Option<Box<dyn StandIn>>) -> Box<RefCell<Self>> {
        let log = Log::default();
        Box::new(RefCell::new(Self { log, stand_in }))
    }

    fn log_failure(&mut self, address: u64, length: usize, outcome: Outcome) -> Outcome {
        outcome.inspect_err(|&Unreachable { why, .. }| {
            self.log.push(
                Event::Failure {
                    address,
                    length,
                    why,
                },
                &[],
            );
        })
    }

    pub(crate) fn probe(
        &mut self,
        address: u64,
        length: usize,
        real: impl FnOnce() -> Outcome,
    ) -> Outcome {
        match &mut self.stand_in {
            Some(stand_in) => stand_in.probe(address, length),
            None => self.log_failure(address, length, real()),
        }
    }

    pub(crate) fn read(
        &mut self,
        address: u64,
        into: &mut [u8],
        real: &dyn Fn(&mut [u8]) -> Outcome,
    ) -> Outcome {
        if let Some(stand_in) = &mut self.stand_in {
            return stand_in.read(address, into);
        }
        self.log_failure(address, into.len(), real(into))?;
        self.log.push(Event::Read { address }, into);
        Ok(())
    }

    /// An atomic shows as a read and then a write.
    pub(crate) fn update(
        &mut self,
        address: u64,
        update: &dyn Fn([u8; 8]) -> [u8; 8],
        real: impl FnOnce() -> Result<[u8; 8], Unreachable>,
    ) -> Result<[u8; 8], Unreachable> {
        let mut old = [0; 8];
        if self.stand_in.is_some() {
            self.read(address, &mut old, &|_| Ok(()))?;
        } else {
            self.log_failure(address, 8, real().map(|found| old = found))?;
            self.log.push(Event::Read { address }, &old);
        }
        self.write(address, &update(old), &|| Ok(()))?;
        Ok(old)
    }

    pub(crate) fn is_replaying(&self) -> bool {
        self.stand_in.is_some()
    }

    /// In a replay, what is known of the memory.
    pub(crate) fn recall(&self, address: u64, into: &mut [u8]) -> Option<Outcome> {
        Some(self.stand_in.as_ref()?.recall(address, into))
    }

    pub(crate) fn write(
        &mut self,
        address: u64,
        bytes: &[u8],
        real: &dyn Fn() -> Outcome,
    ) -> Outcome {
        match &mut self.stand_in {
            Some(stand_in) => stand_in.write(address, bytes)?,
            None => self.log_failure(address, bytes.len(), real())?,
        }
        self.log.push(Event::Write { address }, bytes);
        Ok(())
    }

    pub(crate) fn interrupt(&mut self, vector: u16) {
        self.log.push(Event::Interrupt { vector }, &[]);
    }
}
