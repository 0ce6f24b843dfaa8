//! From a file of any version to its events.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use miniz_oxide::inflate::decompress_to_vec_with_limit;

use super::error::ReplayError;
use crate::memory::Why;
use crate::memory::tap::{Event, Log};
use crate::offer::Offer;
use crate::record::format::{
    Access, FrameHeader, Input, Item, MAX_FRAME, MIN_REPEATED, SIGNATURE, checksum,
};
use crate::record::offers;

/// The most memory that one event's accesses may take. A step needs a few MiB.
const MAX_EVENT_SIZE: usize = 512 << 20;
/// What an access is counted as, beside its bytes.
const ACCESS_SIZE: usize = 256;

/// An input, with what came before it and of it.
pub(super) struct Recorded {
    /// The nanoseconds since the last input.
    pub(super) wait: u64,
    pub(super) input: Input,
    /// By adapter index.
    pub(super) logs: BTreeMap<usize, Log>,
}

/// Gives a frame's items, unless its body makes no sense or they would pass [`MAX_FRAME`].
type Decompress = fn(&[u8]) -> Option<Vec<u8>>;

fn inflate(body: &[u8]) -> Option<Vec<u8>> {
    decompress_to_vec_with_limit(body, MAX_FRAME).ok()
}

fn expand_lz4(body: &[u8]) -> Option<Vec<u8>> {
    let (&length, block) = body.split_first_chunk()?;
    let length = Some(u32::from_be_bytes(length) as usize).filter(|&length| length <= MAX_FRAME)?;
    let mut items = vec![0; length];
    (lz4_flex::block::decompress_into(block, &mut items).ok()? == length).then_some(items)
}

pub(super) struct Reader {
    source: Box<dyn Read + Send>,
    decompress: Decompress,
    pub(super) place: Place,
}

/// How far a file has been read.
#[derive(Clone)]
pub(super) struct Place {
    /// Where the next frame starts.
    pub(super) offset: u64,
    /// The present frame, and how much of it has been taken. Items are far larger once decoded.
    pub(super) frame: Arc<Vec<u8>>,
    taken: usize,
    /// What the adapters offered, as far as the file has been read.
    pub(super) offer: Offer,
    /// Set at the end of the file, to whether its end mark was missing.
    pub(super) was_cut: Option<bool>,
}

/// Fills `into`, and says whether the file was long enough.
fn fill(source: &mut dyn Read, into: &mut [u8]) -> Result<bool, ReplayError> {
    match source.read_exact(into) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}

impl Reader {
    pub(super) fn new(mut source: Box<dyn Read + Send>) -> Result<Self, ReplayError> {
        let mut header = [0; 12];
        let is_whole = fill(&mut source, &mut header)?;
        let [signature @ .., a, b, c, d] = header;
        let decompress = match u32::from_be_bytes([a, b, c, d]) {
            _ if !is_whole || signature != SIGNATURE => return Err(ReplayError::NotARecording),
            1 => inflate,
            2 => expand_lz4,
            version => return Err(ReplayError::Version(version)),
        };
        Ok(Self {
            source,
            decompress,
            place: Place {
                offset: header.len() as u64,
                frame: Arc::default(),
                taken: 0,
                offer: offers::VERSION_1,
                was_cut: None,
            },
        })
    }

    /// `rest` is the file from the place's offset on.
    pub(super) fn go_to(&mut self, place: Place, rest: Box<dyn Read + Send>) {
        (self.place, self.source) = (place, rest);
    }

    pub(super) fn damage(&self, reason: &'static str) -> ReplayError {
        ReplayError::Damaged {
            offset: self.place.offset,
            reason,
        }
    }

    /// The next event, unless the file ends before its input.
    pub(super) fn next(&mut self) -> Result<Option<Recorded>, ReplayError> {
        let (mut wait, mut accesses) = (0_u64, Accesses::default());
        while self.place.was_cut.is_none() {
            if self.place.taken == self.place.frame.len() {
                self.place.was_cut = (!self.read_frame()?).then_some(true);
                continue;
            }
            let (item, rest) = postcard::take_from_bytes(&self.place.frame[self.place.taken..])
                .map_err(|_| self.damage("an item makes no sense"))?;
            self.place.taken = self.place.frame.len() - rest.len();
            match item {
                Item::Access(adapter, access) => {
                    (accesses.add(adapter, access)).map_err(|reason| self.damage(reason))?;
                }
                Item::Wait(time) => wait = wait.saturating_add(time),
                Item::Input(input) => {
                    let logs = accesses.logs;
                    return Ok(Some(Recorded { wait, input, logs }));
                }
                Item::End => self.place.was_cut = Some(false),
                Item::Offer(members) => {
                    for (name, value) in members {
                        offers::set(&mut self.place.offer, name, value).ok_or_else(|| {
                            let name = name.chars().take(64).collect();
                            ReplayError::Unsupported { name, value }
                        })?;
                    }
                }
            }
        }
        Ok(None)
    }

    /// Says whether the file had another whole frame.
    fn read_frame(&mut self) -> Result<bool, ReplayError> {
        let mut header = FrameHeader::default();
        if !fill(&mut self.source, header.as_flattened_mut())? {
            return Ok(false);
        }
        let [length_bytes, length_crc, body_crc] = header;
        let length = u32::from_be_bytes(length_bytes) as usize;
        if checksum(&length_bytes) != length_crc || length > 2 * MAX_FRAME {
            return Err(self.damage("a frame's length is wrong"));
        }
        let mut body = vec![0; length];
        if !fill(&mut self.source, &mut body)? {
            return Ok(false);
        }
        if checksum(&body) != body_crc {
            return Err(self.damage("a frame's checksum is wrong"));
        }
        let frame =
            (self.decompress)(&body).ok_or_else(|| self.damage("a frame does not inflate"))?;
        (self.place.frame, self.place.taken) = (frame.into(), 0);
        self.place.offset += (size_of_val(&header) + body.len()) as u64;
        Ok(true)
    }
}

/// The accesses of the event that is being read.
#[derive(Default)]
struct Accesses {
    logs: BTreeMap<usize, Log>,
    /// The bytes that [`Access::Repeat`] can name. Those that it has named are gone.
    originals: Vec<Option<Vec<u8>>>,
    size: usize,
}

impl Accesses {
    fn add(&mut self, adapter: usize, access: Access) -> Result<(), &'static str> {
        let failure = |address, length, why| {
            (
                Event::Failure {
                    address,
                    length,
                    why,
                },
                &[][..],
            )
        };
        let repeated;
        let (event, bytes) = match access {
            Access::Read { address, bytes } => (Event::Read { address }, bytes),
            Access::Write { address, bytes } => (Event::Write { address }, bytes),
            Access::Failure { address, length } => failure(address, length, Why::Unmapped),
            Access::Ended { address, length } => failure(address, length, Why::Ended),
            Access::Contended { address } => failure(address, 8, Why::Contended),
            Access::Interrupt { vector } => (Event::Interrupt { vector }, &[][..]),
            Access::Repeat {
                is_write,
                address,
                original,
            } => {
                repeated = (self.originals.get_mut(original).and_then(Option::take))
                    .ok_or("an access repeats one that is not there")?;
                match is_write {
                    true => (Event::Write { address }, &repeated[..]),
                    false => (Event::Read { address }, &repeated[..]),
                }
            }
        };
        // The bytes are held twice: here or by the guest, and in the log.
        self.size += ACCESS_SIZE + 2 * bytes.len();
        if self.size > MAX_EVENT_SIZE {
            return Err("one event has more than 512 MiB of accesses");
        }
        if bytes.len() >= MIN_REPEATED && !matches!(access, Access::Repeat { .. }) {
            self.originals.push(Some(bytes.to_vec()));
        }
        self.logs.entry(adapter).or_default().push(event, bytes);
        Ok(())
    }
}
