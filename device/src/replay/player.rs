//! Giving a recording's events to a subnet.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::sync::{Arc, Mutex};

use ehca_mmio::hypercall::{Opcode, ReturnCode};

use super::describe::Words;
use super::effects::Effects;
use super::error::ReplayError;
use super::guest::{Guest, Guests};
use super::played::Played;
use super::reader::{Reader, Recorded};
use crate::memory::tap::Tap;
use crate::record::Input;
use crate::trace::Registers;
use crate::{Adapter, Error, Memory, Subnet, lock};

/// The most turns that are added to a step. No recorded step has had more.
const MAX_EXTRA_TURNS: u32 = 512;
/// For how many events, and with how many bytes written, the adapters may be ahead of the recording.
const MAX_LEAD_EVENTS: u32 = 64;
const MAX_LEAD_SIZE: usize = 16 << 20;

/// A recording that is being run again, one event at a time.
///
/// The adapters offer what the recorded ones did. It compares loads, hypercall replies, the bytes written
/// to guest memory and interrupts: not packets, nor the order and size of DMA, nor where steps end.
pub struct Replay {
    pub(super) reader: Reader,
    subnet: Subnet,
    pub(super) adapters: BTreeMap<usize, Adapter>,
    pub(super) guests: Arc<Mutex<Guests>>,
    pub(super) progress: Progress,
}

/// How far the comparison has come.
#[derive(Clone, Default)]
pub(super) struct Progress {
    recorded: Effects,
    replayed: Effects,
    /// The last recorded step left work to do, which these adapters may have done already.
    is_midway: bool,
    /// For how many events they have been ahead.
    lead: u32,
    pub(super) events: u64,
}

impl Progress {
    fn compare_effects(&mut self) -> Option<String> {
        let difference = self.recorded.difference(&self.replayed);
        let may_lead =
            self.is_midway && self.lead < MAX_LEAD_EVENTS && self.replayed.size < MAX_LEAD_SIZE;
        if may_lead && difference.as_ref().is_some_and(|it| it.is_surplus) {
            self.lead += 1;
            return None;
        }
        (self.recorded, self.replayed, self.lead) = Default::default();
        difference.map(|it| it.description)
    }
}

impl Replay {
    /// Reads the header.
    pub fn open(source: impl Read + Send + 'static) -> Result<Self, ReplayError> {
        Ok(Self {
            reader: Reader::new(Box::new(source))?,
            subnet: Subnet::new(),
            adapters: BTreeMap::new(),
            guests: Arc::default(),
            progress: Progress::default(),
        })
    }

    /// The subnet, as the events so far have left it. Its memory holds what the adapters have read and
    /// written lately, and 0 elsewhere.
    pub fn subnet(&self) -> &Subnet {
        &self.subnet
    }

    /// How many events have run.
    pub fn events(&self) -> u64 {
        self.progress.events
    }

    /// Whether the file has ended without its end mark, as after a crash.
    pub fn was_cut_short(&self) -> bool {
        self.reader.place.was_cut == Some(true)
    }

    /// Runs and checks all the remaining events.
    pub fn finish(&mut self) -> Result<(), ReplayError> {
        while self.next_event()?.is_some() {}
        Ok(())
    }

    /// Runs and checks one event, and describes it. Gives `None` at the end.
    pub fn next_event(&mut self) -> Result<Option<impl fmt::Display + use<>>, ReplayError> {
        self.play_event()
    }

    /// The same as [`next_event`](Self::next_event), for a debugger.
    #[doc(hidden)]
    pub fn play_event(&mut self) -> Result<Option<Played>, ReplayError> {
        let Some(Recorded { wait, input, logs }) = self.reader.next()? else {
            return Ok(None);
        };
        if self.adapters.is_empty() {
            self.subnet.lock().fabric.offer = self.reader.place.offer;
        }
        self.wait(wait);
        for (&adapter, log) in &logs {
            self.adapter(adapter)?;
            lock(&self.guests).expect(adapter, log);
            self.progress.recorded.add(adapter, log);
        }
        self.progress.events += 1;
        let difference = self.give(&input)?;
        self.collect_effects();
        lock(&self.guests).end_event();
        match difference.or_else(|| self.progress.compare_effects()) {
            Some(difference) => Err(ReplayError::Mismatch {
                event: self.progress.events,
                input: input.to_string(),
                difference,
            }),
            None => Ok(Some(Played { input, logs })),
        }
    }

    fn adapter(&self, index: usize) -> Result<&Adapter, ReplayError> {
        (self.adapters.get(&index)).ok_or_else(|| {
            self.reader
                .damage("an event names an adapter that is not attached")
        })
    }

    /// Gives the input, and says how the answer differs. Errors are dropped, since the recorded call met them
    /// too.
    fn give(&mut self, input: &Input) -> Result<Option<String>, ReplayError> {
        let subnet = &self.subnet;
        match *input {
            Input::Attach => drop(self.attach()),
            Input::Detach { adapter } => drop(self.adapters.remove(&adapter)),
            Input::Reset { adapter } => self.adapter(adapter)?.reset(),
            Input::Pause { adapter, paused } => self.adapter(adapter)?.set_paused(paused),
            Input::Stop { adapter, stopped } => match stopped {
                true => self.adapter(adapter)?.stop(),
                false => drop(self.adapter(adapter)?.start()),
            },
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
            Input::Step { busy } => self.step(busy),
            Input::Inject(ref fault) => drop(subnet.inject(fault.clone())),
            Input::ClearFaults => subnet.clear_faults(),
            Input::Link { adapter, port, up } => drop(subnet.set_link(adapter, port, up)),
            Input::Pkeys {
                adapter,
                port,
                table,
            } => drop(subnet.set_pkeys(adapter, port, &table)),
            Input::Packet(ref bytes) => subnet.inject_packet(bytes),
            Input::ExternalManager => drop(subnet.use_external_manager()),
            Input::Strict(strict) => subnet.set_strict(strict),
            Input::Network(ref network) => drop(subnet.join_network(network.clone(), None)),
            Input::OfferRoce { adapter, offered } => self.adapter(adapter)?.offer_roce(offered),
            Input::Datagrams(arrival, ref datagrams) => subnet.arrive(arrival, datagrams),
        }
        Ok(None)
    }

    /// Does the work of a recorded step, which left more to do if it was `busy`.
    ///
    /// At the recorded pace one step does just that. If this device's step ends sooner, it is given more
    /// turns until it has written as much, so that the guest's next input meets the state that it met then.
    fn step(&mut self, busy: bool) {
        self.progress.is_midway = busy;
        self.subnet.lock().fabric.step(0);
        self.collect_effects();
        let is_behind = self.progress.replayed.size < self.progress.recorded.size
            && self
                .progress
                .recorded
                .difference(&self.progress.replayed)
                .is_some();
        for _ in 0..MAX_EXTRA_TURNS {
            let has_more_to_write =
                is_behind && self.progress.replayed.size < self.progress.recorded.size;
            let must_go_on = has_more_to_write || (!busy && self.subnet.lock().fabric.has_turns());
            if !(must_go_on && self.subnet.lock().fabric.carry_on()) {
                break;
            }
            self.collect_effects();
        }
    }

    /// Moves the subnet's time on, with no step.
    fn wait(&self, time: u64) {
        let fabric = &mut self.subnet.lock().fabric;
        fabric.advance_clock(fabric.now().saturating_add(time));
    }

    /// Adds an adapter whose memory is the recording.
    pub(super) fn attach(&mut self) -> Result<(), Error> {
        let handle = self.subnet.attach(Memory::new(), |_: u16| {})?;
        let (adapter, all) = (handle.index(), Arc::clone(&self.guests));
        let tap = Some(Tap::replaying(Guest { adapter, all }));
        (self.subnet.lock().fabric).with(adapter, |hca, _| hca.memory.set_tap(tap));
        self.adapters.insert(adapter, handle);
        Ok(())
    }

    /// Empties the adapters' taps.
    pub(super) fn collect_effects(&mut self) {
        for (adapter, tap) in self.subnet.lock().fabric.taps() {
            let log = &mut tap.borrow_mut().log;
            self.progress.replayed.add(adapter, log);
            log.clear();
        }
    }
}
