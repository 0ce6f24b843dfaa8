//! From inputs and the adapters' taps to frames. This is all that the stepping thread does for a recording.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Write};

use ehca_qp::Nanos;

use super::format::{Access, Input, Item, MAX_FRAME, MIN_REPEATED};
use super::offers;
use super::writer::{Writer, log_failure};
use crate::memory::Why;
use crate::memory::tap::{Event, Log, Tap};
use crate::offer::Offer;

/// How long an input may wait in a frame that is not full.
const FLUSH_INTERVAL: Nanos = 100_000_000;
/// A frame is sent once it has this much. With the largest item, it stays below [`MAX_FRAME`].
const FULL_FRAME: usize = 1 << 20;

pub(crate) struct Recorder {
    /// The file, or the error that ended it.
    frames: io::Result<Frames>,
    /// The time that the file has been told.
    now: Nanos,
    flush_time: Option<Nanos>,
}

impl Recorder {
    pub(crate) fn new(out: Box<dyn Write + Send>, offer: &Offer) -> Self {
        let start = || {
            let mut frames = Frames {
                writer: Writer::start(out)?,
                items: Vec::new(),
            };
            frames.push(&Item::Offer(offers::describe(offer)))?;
            Ok(frames)
        };
        Self {
            frames: start().inspect_err(log_failure),
            now: 0,
            flush_time: None,
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.frames.is_err()
    }

    pub(crate) fn flush_time(&self) -> Option<Nanos> {
        self.flush_time
    }

    /// Empties the taps, which come with their adapters' indices. With no input, what they hold had no
    /// effect, and is left out.
    pub(crate) fn add<'a>(
        &mut self,
        now: Nanos,
        taps: impl Iterator<Item = (usize, &'a RefCell<Tap>)>,
        input: Option<Input>,
    ) {
        let taps = taps.map(|(adapter, tap)| (adapter, tap.borrow_mut()));
        let mut used: Vec<_> = taps.filter(|(_, tap)| !tap.log.is_empty()).collect();
        let logs = used.iter().map(|(adapter, tap)| (*adapter, &tap.log));
        if let Err(error) = self.write(now, logs, input) {
            (self.frames, self.flush_time) = (Err(error), None);
        }
        used.iter_mut().for_each(|(_, tap)| tap.log.clear());
    }

    fn write<'a>(
        &mut self,
        now: Nanos,
        logs: impl Iterator<Item = (usize, &'a Log)>,
        input: Option<Input>,
    ) -> io::Result<()> {
        let Ok(frames) = &mut self.frames else {
            return Ok(());
        };
        if let Some(input) = input {
            let mut originals = Originals::default();
            for (adapter, log) in logs {
                for (event, bytes) in log.iter() {
                    frames.push(&Item::Access(adapter, originals.encode(event, bytes)))?;
                }
            }
            if now != self.now {
                frames.push(&Item::Wait(now - self.now))?;
                self.now = now;
            }
            frames.push(&Item::Input(input))?;
            self.flush_time.get_or_insert(now + FLUSH_INTERVAL);
        }
        match self.flush_time.take_if(|due| *due <= now) {
            Some(_) => frames.flush(),
            None => Ok(()),
        }
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        let mut frames = self.frames?;
        frames.push(&Item::End)?;
        frames.flush()?;
        frames.writer.close()
    }
}

/// The frame that is being filled, and where it goes.
struct Frames {
    writer: Writer,
    items: Vec<u8>,
}

impl Frames {
    fn push(&mut self, item: &Item) -> io::Result<()> {
        postcard::to_io(item, &mut self.items).map_err(io::Error::other)?;
        match self.items.len() {
            ..FULL_FRAME => Ok(()),
            FULL_FRAME..=MAX_FRAME => self.flush(),
            _ => Err(io::Error::other("an access is too large to record")).inspect_err(log_failure),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.send(&mut self.items)
    }
}

/// The long reads and writes of one input that a later one may repeat.
#[derive(Default)]
struct Originals<'a> {
    /// Their numbers and bytes, by a few of those bytes.
    unrepeated: HashMap<[&'a [u8]; 3], (usize, &'a [u8])>,
    count: usize,
}

impl<'a> Originals<'a> {
    fn encode(&mut self, event: Event, bytes: &'a [u8]) -> Access<'a> {
        let (is_write, address) = match event {
            Event::Read { address } => (false, address),
            Event::Write { address } => (true, address),
            Event::Failure {
                address,
                length,
                why: Why::Ended,
            } => return Access::Ended { address, length },
            Event::Failure {
                address,
                why: Why::Contended,
                ..
            } => return Access::Contended { address },
            Event::Failure {
                address, length, ..
            } => return Access::Failure { address, length },
            Event::Interrupt { vector } => return Access::Interrupt { vector },
        };
        match self.find_or_add(bytes) {
            Some(original) => Access::Repeat {
                is_write,
                address,
                original,
            },
            None if is_write => Access::Write { address, bytes },
            None => Access::Read { address, bytes },
        }
    }

    fn find_or_add(&mut self, bytes: &'a [u8]) -> Option<usize> {
        if bytes.len() < MIN_REPEATED {
            return None;
        }
        let sample = [0, bytes.len() / 2, bytes.len() - 16].map(|start| &bytes[start..][..16]);
        match self.unrepeated.remove(&sample) {
            Some((number, original)) if original == bytes => Some(number),
            _ => {
                self.unrepeated.insert(sample, (self.count, bytes));
                self.count += 1;
                None
            }
        }
    }
}
