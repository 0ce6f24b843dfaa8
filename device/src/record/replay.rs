//! Running a recording again, with no guest, and comparing what a guest could see.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use ehca_mmio::bar0;
use ehca_mmio::hypercall::{Opcode, ReturnCode};

use super::Tap;
use super::format::{Access, Input, Item, Reader, VERSION};
use super::image::Image;
use crate::hca::place_name;
use crate::trace::Registers;
use crate::{Adapter, Bar, Memory, Subnet, lock};

/// The most memory that one event's accesses may take. A step needs a few MiB.
const MAX_EVENT_SIZE: usize = 512 << 20;
/// How much that is written may be out of step before it counts as different.
const MAX_LAG: usize = 16 << 20;

/// Why a replay has stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The file does not start with a whole header.
    #[error("it is not a recording: it has no whole header")]
    NotARecording,
    /// The file is of a version that this one cannot read.
    #[error("it is a recording of version {0}, and this ehca reads up to version {VERSION}")]
    Version(u32),
    /// The file has been changed.
    #[error("the recording is damaged near byte {offset}: {reason}")]
    Damaged {
        /// Where in the file.
        offset: u64,
        /// How it shows.
        reason: &'static str,
    },
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The device did not do what was recorded.
    #[error("event {event} ({input}) differs: {difference}")]
    Mismatch {
        /// The event's number, from 1.
        event: u64,
        /// What the device was given.
        input: String,
        /// What was recorded, and what happened.
        difference: String,
    },
}

/// Writes and interrupts that have not been compared yet.
#[derive(Default, PartialEq)]
struct Effects {
    list: Vec<(usize, Access)>,
    size: usize,
}

fn size_of_access(access: &Access) -> usize {
    match access {
        Access::Read { bytes, .. } | Access::Write { bytes, .. } => 64 + bytes.len(),
        _ => 64,
    }
}

impl Effects {
    fn push(&mut self, adapter: usize, access: Access) {
        self.size += size_of_access(&access);
        self.list.push((adapter, access));
    }

    /// What a guest is left with: the bytes written, and the vectors raised. Order and size don't show.
    fn outcome(&self) -> (Image, Vec<(usize, u16)>) {
        let (mut image, mut interrupts) = (Image::default(), Vec::new());
        for (adapter, access) in &self.list {
            match access {
                Access::Write { address, bytes } => image.write(*adapter, *address, bytes),
                Access::Interrupt { vector } => interrupts.push((*adapter, *vector)),
                _ => {}
            }
        }
        interrupts.sort_unstable();
        interrupts.dedup();
        (image, interrupts)
    }

    fn difference(&self, replayed: &Self) -> Option<String> {
        if self == replayed {
            return None;
        }
        let ((memory, interrupts), (new_memory, new_interrupts)) =
            (self.outcome(), replayed.outcome());
        if let Some((adapter, address, bytes)) = memory.first_difference(&new_memory) {
            let [old, new] =
                bytes.map(|byte| byte.map_or("nothing".into(), |byte| format!("{byte:#04x}")));
            return Some(format!(
                "at {address:#x} adapter {adapter} wrote {old} in the recording, and now {new}"
            ));
        }
        (interrupts != new_interrupts).then(|| {
            format!("the interrupts, as (adapter, vector), were {interrupts:?} in the recording, and now {new_interrupts:?}")
        })
    }
}

/// A recording that is being run again, one event at a time.
///
/// It compares loads, hypercall replies, the bytes written to guest memory and interrupts: not packets,
/// nor the order and size of DMA.
pub struct Replay {
    reader: Reader,
    subnet: Subnet,
    adapters: BTreeMap<usize, Adapter>,
    image: Arc<Mutex<Image>>,
    recorded: Effects,
    replayed: Effects,
    /// The last recorded step left work to do, which this device may divide differently.
    is_midway: bool,
    events: u64,
    /// Set at the end of the file.
    was_cut: Option<bool>,
}

impl Replay {
    /// Reads the header.
    pub fn open(source: impl Read + Send + 'static) -> Result<Self, ReplayError> {
        Ok(Self {
            reader: Reader::new(Box::new(source))?,
            subnet: Subnet::new(),
            adapters: BTreeMap::new(),
            image: Arc::default(),
            recorded: Effects::default(),
            replayed: Effects::default(),
            is_midway: false,
            events: 0,
            was_cut: None,
        })
    }

    /// The subnet, as the events so far have left it. Its memory holds what the adapters have read and
    /// written lately, and 0 elsewhere.
    pub fn subnet(&self) -> &Subnet {
        &self.subnet
    }

    /// How many events have run.
    pub fn events(&self) -> u64 {
        self.events
    }

    /// Whether the file has ended without its end mark, as after a crash.
    pub fn was_cut_short(&self) -> bool {
        self.was_cut == Some(true)
    }

    /// Runs and checks all the remaining events.
    pub fn finish(&mut self) -> Result<(), ReplayError> {
        while self.next_event()?.is_some() {}
        Ok(())
    }

    /// Runs and checks one event, and describes it. Gives `None` at the end.
    pub fn next_event(&mut self) -> Result<Option<impl fmt::Display + use<>>, ReplayError> {
        let Some(input) = self.read_event()? else {
            return Ok(None);
        };
        self.events += 1;
        let difference = self.give(&input)?;
        for (adapter, memory) in self.subnet.lock().bus.memories.iter().enumerate() {
            for access in memory.tap.iter().flat_map(|tap| tap.borrow_mut().take()) {
                self.replayed.push(adapter, access);
            }
        }
        match difference.or_else(|| self.compare_effects()) {
            Some(difference) => Err(ReplayError::Mismatch {
                event: self.events,
                input: input.to_string(),
                difference,
            }),
            None => Ok(Some(input)),
        }
    }

    /// Reads up to the next input, and lays out the memory that it will meet.
    fn read_event(&mut self) -> Result<Option<Input>, ReplayError> {
        let mut size = 0;
        while self.was_cut.is_none() {
            match self.reader.next()? {
                None => self.was_cut = Some(true),
                Some(Item::End) => self.was_cut = Some(false),
                Some(Item::Input(input)) => return Ok(Some(input)),
                Some(Item::Wait(time)) => {
                    let now = &mut self.subnet.lock().bus.now;
                    *now = now.saturating_add(time).min(u64::MAX / 2);
                }
                Some(Item::Access(adapter, access)) => {
                    size += size_of_access(&access);
                    if size > MAX_EVENT_SIZE {
                        return Err(self
                            .reader
                            .damage("one event has more than 512 MiB of accesses"));
                    }
                    self.adapter(adapter)?;
                    self.expect(adapter, access);
                }
            }
        }
        Ok(None)
    }

    fn expect(&mut self, adapter: usize, access: Access) {
        if let Access::Read { address, bytes } = &access {
            lock(&self.image).write(adapter, *address, bytes);
        }
        match (&access, &self.subnet.lock().bus.memories[adapter].tap) {
            (Access::Read { .. } | Access::Failure { .. } | Access::Ended { .. }, Some(tap)) => {
                tap.borrow_mut().expect(access)
            }
            _ => self.recorded.push(adapter, access),
        }
    }

    fn adapter(&self, index: usize) -> Result<&Adapter, ReplayError> {
        (self.adapters.get(&index)).ok_or_else(|| {
            self.reader
                .damage("an event names an adapter that is not attached")
        })
    }

    /// Gives the input, and says how the answer differs. What was refused then is refused now.
    fn give(&mut self, input: &Input) -> Result<Option<String>, ReplayError> {
        let subnet = &self.subnet;
        match *input {
            Input::Attach => {
                if let Ok(adapter) = subnet.attach(Memory::new(), |_: u16| {}) {
                    let index = adapter.index();
                    subnet.lock().bus.memories[index].tap =
                        Some(Tap::replaying(index, Arc::clone(&self.image)));
                    self.adapters.insert(index, adapter);
                }
            }
            Input::Detach { adapter } => drop(self.adapters.remove(&adapter)),
            Input::Reset { adapter } => self.adapter(adapter)?.reset(),
            Input::Pause { adapter, paused } => self.adapter(adapter)?.set_paused(paused),
            Input::Store {
                adapter,
                bar,
                offset,
                ref data,
            } => self.adapter(adapter)?.mmio_write(bar, offset, data),
            Input::Load {
                adapter,
                bar,
                offset,
                ref data,
            } => {
                let mut loaded = vec![0; data.len()];
                self.adapter(adapter)?.mmio_read(bar, offset, &mut loaded);
                let describe = || {
                    format!(
                        "it gave {} in the recording, and now {}",
                        Words(data),
                        Words(&loaded)
                    )
                };
                return Ok((loaded != *data).then(describe));
            }
            Input::Hypercall {
                adapter,
                opcode,
                args,
                code,
                outputs,
            } => {
                let (code, reply) = (
                    ReturnCode(code),
                    self.adapter(adapter)?.hypercall(Opcode(opcode), args),
                );
                let (old, new) = (Registers(&outputs), Registers(&reply.outputs));
                let describe = || {
                    format!(
                        "it gave {code}{old} in the recording, and now {}{new}",
                        reply.code
                    )
                };
                return Ok(((reply.code, reply.outputs) != (code, outputs)).then(describe));
            }
            Input::Step { busy } => {
                self.is_midway = busy;
                let mut fabric = subnet.lock();
                fabric.step(0);
                // A device that now does less in a step may catch up.
                for _ in 0..4096 {
                    if busy || !fabric.carry_on() {
                        break;
                    }
                }
            }
            Input::Inject(ref fault) => drop(subnet.inject(fault.clone())),
            Input::ClearFaults => subnet.clear_faults(),
            Input::Link { adapter, port, up } => drop(subnet.set_link(adapter, port, up)),
            Input::Pkeys {
                adapter,
                port,
                table,
            } => drop(subnet.set_pkeys(adapter, port, &table)),
            Input::Packet(ref bytes) => subnet.inject_packet(bytes),
            Input::Strict(strict) => subnet.set_strict(strict),
        }
        Ok(None)
    }

    fn compare_effects(&mut self) -> Option<String> {
        let may_lag = self.is_midway && self.recorded.size.max(self.replayed.size) < MAX_LAG;
        if may_lag && self.recorded != self.replayed {
            return None;
        }
        std::mem::take(&mut self.recorded).difference(&std::mem::take(&mut self.replayed))
    }
}

/// The bytes of an access, as registers in hexadecimal.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn values(&self) -> Vec<u64> {
        let value = |bytes: &[u8]| {
            bytes
                .iter()
                .fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        self.0.chunks(8).take(16).map(value).collect()
    }
}

impl fmt::Display for Words<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<_> = self
            .values()
            .iter()
            .map(|word| format!("{word:#x}"))
            .collect();
        f.write_str(&words.join(" "))
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attach => write!(f, "an adapter joins"),
            Self::Detach { adapter } => write!(f, "adapter {adapter} leaves"),
            Self::Reset { adapter } => write!(f, "adapter {adapter} is reset"),
            Self::Pause {
                adapter,
                paused: true,
            } => write!(f, "adapter {adapter} pauses"),
            Self::Pause { adapter, .. } => write!(f, "adapter {adapter} resumes"),
            Self::Load {
                adapter,
                bar,
                offset,
                ..
            } => write!(
                f,
                "adapter {adapter}: load from {}",
                place_name(*bar, *offset)
            ),
            Self::Store {
                adapter,
                bar,
                offset,
                data,
            } => {
                let ends_at_r3 = *bar == Bar::Control
                    && offset.wrapping_add(data.len() as u64) == bar0::r3::OFFSET + 8;
                match data.split_last_chunk().filter(|_| ends_at_r3) {
                    Some((args, &opcode)) => write!(
                        f,
                        "adapter {adapter}: {}{}",
                        Opcode(u64::from_be_bytes(opcode)),
                        Registers(&Words(args).values())
                    ),
                    None => write!(
                        f,
                        "adapter {adapter}: store {} to {}",
                        Words(data),
                        place_name(*bar, *offset)
                    ),
                }
            }
            Self::Hypercall {
                adapter,
                opcode,
                args,
                ..
            } => write!(
                f,
                "adapter {adapter}: {}{}",
                Opcode(*opcode),
                Registers(args)
            ),
            Self::Step { .. } => write!(f, "a step"),
            Self::Inject(fault) => write!(f, "fault: {fault}"),
            Self::ClearFaults => write!(f, "faults are cleared"),
            Self::Link { adapter, port, up } => write!(
                f,
                "adapter {adapter}: port {port} goes {}",
                if *up { "up" } else { "down" }
            ),
            Self::Pkeys { adapter, port, .. } => {
                write!(f, "adapter {adapter}: port {port} gets new P_Keys")
            }
            Self::Packet(bytes) => write!(f, "a packet of {} bytes is injected", bytes.len()),
            Self::Strict(strict) => {
                write!(f, "strict mode is {}", if *strict { "on" } else { "off" })
            }
        }
    }
}
