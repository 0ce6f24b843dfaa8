//! The handle to a subnet: its adapters, its time, and everything done to it from outside.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use ehca_qp::Nanos;
use rustix::event::{EventfdFlags, eventfd};

use crate::adapter::Membership;
use crate::capture::Capture;
use crate::error::require;
use crate::fabric::Fabric;
use crate::record::{Input, Recorder};
use crate::{Adapter, Error, Fault, FaultId, InterruptSink, Memory, Status, Trace};

/// Enough for hundreds of 2 GiB messages. It ends a guest that writes its own work for ever.
const MOST_STEPS: u32 = 1 << 22;
/// How often a step lets other threads go first, since the mutex alone would starve them.
const MOST_YIELDS: u32 = 256;

/// Adapters on one switch, with a subnet manager. Clones are the same subnet.
///
/// Nothing moves until it is stepped, and it has no time but what [`step`](Self::step) is told.
#[derive(Clone, Default)]
pub struct Subnet(Arc<Shared>);

#[derive(Default)]
struct Shared {
    fabric: Mutex<Fabric>,
    waiters: AtomicU32,
    wake: OnceLock<OwnedFd>,
}

/// What a step leaves to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// Work is waiting.
    pub busy: bool,
    /// A shadow doorbell is being watched, so work can appear with no wake-up.
    pub polling: bool,
    /// When a timer may next be due.
    pub timer: Option<Duration>,
}

impl Step {
    /// When to step again on real time, unless [`Subnet::wake_fd`] becomes readable first.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        match self.busy || self.polling {
            true => Some(now),
            false => self.timer,
        }
    }
}

/// A time as the core keeps it. The last value is left to mean "never".
pub(crate) fn nanos(time: Duration) -> Nanos {
    time.as_nanos().min((Nanos::MAX / 2).into()) as Nanos
}

impl Subnet {
    /// An empty subnet at time 0.
    pub fn new() -> Self {
        Self::default()
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Fabric> {
        self.0.fabric.try_lock().unwrap_or_else(|_| {
            self.0.waiters.fetch_add(1, Ordering::Relaxed);
            let fabric = crate::lock(&self.0.fabric);
            self.0.waiters.fetch_sub(1, Ordering::Relaxed);
            fabric
        })
    }

    /// Gives the subnet one input, which `describe` puts into words for a recording.
    #[inline]
    pub(crate) fn give<T>(
        &self,
        apply: impl FnOnce(&mut Fabric) -> T,
        describe: impl FnOnce(&T) -> Input,
    ) -> T {
        let mut fabric = self.lock();
        let outcome = apply(&mut fabric);
        fabric.notify();
        if fabric.recorder.is_some() {
            fabric.record(Some(describe(&outcome)));
        }
        if let Some(wake) = self.0.wake.get()
            && fabric.must_wake()
        {
            // It fails only when the count is full, and then it is readable already.
            _ = rustix::io::write(wake, &1_u64.to_ne_bytes());
        }
        outcome
    }

    /// Adds an adapter at the lowest free index. It reaches `memory` and interrupts through `sink`.
    pub fn attach(&self, memory: Memory, sink: impl InterruptSink) -> Result<Adapter, Error> {
        let mut parts = Some((memory, Box::new(sink) as Box<dyn InterruptSink>));
        let attach = |fabric: &mut Fabric| {
            let index = fabric.free_index().ok_or(Error::SubnetFull)?;
            let subnet = self.clone();
            let membership = Arc::new(Membership { subnet, index });
            // Taken only now, so that after a refusal they are dropped with the subnet unlocked.
            let (memory, sink) = parts.take().expect("this runs once");
            fabric.attach(index, memory, sink, Arc::downgrade(&membership));
            Ok(Adapter(membership))
        };
        self.give(attach, |_| Input::Attach)
    }

    /// The adapter at `index`.
    pub fn adapter(&self, index: usize) -> Option<Adapter> {
        self.lock().membership(index).map(Adapter)
    }

    /// The latest time that a step was given.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.lock().bus.now)
    }

    /// Does a bounded amount of work at time `now`, counted from any fixed origin.
    pub fn step(&self, now: Duration) -> Step {
        self.lock_to_step().step(nanos(now))
    }

    /// A step that also says whether any work was done.
    #[inline]
    pub(crate) fn step_and_tell(&self, now: Duration) -> (Step, bool) {
        let mut fabric = self.lock_to_step();
        (fabric.step(nanos(now)), fabric.has_worked())
    }

    #[inline]
    fn lock_to_step(&self) -> MutexGuard<'_, Fabric> {
        for _ in 0..MOST_YIELDS {
            if self.0.waiters.load(Ordering::Relaxed) == 0 {
                break;
            }
            std::thread::yield_now();
        }
        let mut fabric = self.lock();
        if std::mem::take(&mut fabric.woken)
            && let Some(wake) = self.0.wake.get()
        {
            _ = rustix::io::read(wake, &mut [0; 8]);
        }
        fabric
    }

    /// Steps until no work is waiting, and leaves the time as it is.
    pub fn settle(&self) {
        self.advance(Duration::ZERO);
    }

    /// Lets virtual time pass, with each timer firing at its own moment.
    pub fn advance(&self, time: Duration) {
        let mut now = self.now();
        let end = Duration::from_nanos(nanos(now.saturating_add(time)));
        for _ in 0..MOST_STEPS {
            let step = self.step(now);
            if !step.busy {
                if now == end {
                    return;
                }
                now = step.timer.unwrap_or(end).clamp(now, end);
            }
        }
        self.step(end);
    }

    /// A descriptor that becomes readable when the last [`Step`] is out of date. A step drains it.
    pub fn wake_fd(&self) -> io::Result<BorrowedFd<'_>> {
        let wake = match self.0.wake.get() {
            Some(wake) => wake,
            None => {
                let new = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
                self.0.wake.get_or_init(|| new)
            }
        };
        Ok(wake.as_fd())
    }

    /// Adds a fault rule.
    pub fn inject(&self, fault: Fault) -> Result<FaultId, Error> {
        self.give(
            |fabric| fabric.inject(fault.clone()),
            |_| Input::Inject(fault.clone()),
        )
    }

    /// How often a fault has fired; 0 once it has been cleared.
    pub fn fired(&self, fault: FaultId) -> u64 {
        self.lock().bus.faults.fired(fault)
    }

    pub(crate) fn has_faults(&self) -> bool {
        !self.lock().bus.faults.is_empty()
    }

    /// Ends all faults, and brings every link up.
    pub fn clear_faults(&self) {
        self.give(Fabric::clear_faults, |()| Input::ClearFaults);
    }

    /// Takes a port's link down, or brings it up.
    pub fn set_link(&self, adapter: usize, port: u8, up: bool) -> Result<(), Error> {
        self.give(
            |fabric| fabric.with_port(adapter, port, |hca, bus| hca.set_link(bus, port, up)),
            |_| Input::Link { adapter, port, up },
        )
    }

    /// Replaces a port's P_Key table, as a subnet manager would. At first it holds only 0xffff.
    pub fn set_pkeys(&self, adapter: usize, port: u8, pkeys: &[u16]) -> Result<(), Error> {
        let mut table = [0; ehca_qp::PKEYS];
        require(pkeys.len() <= table.len(), "a port has at most 16 P_Keys")?;
        table[..pkeys.len()].copy_from_slice(pkeys);
        self.give(
            |fabric| fabric.with_port(adapter, port, |hca, bus| hca.set_pkeys(bus, port, table)),
            |_| Input::Pkeys {
                adapter,
                port,
                table,
            },
        )
    }

    /// Puts a packet, from LRH to VCRC, on the wire. Bytes that are no valid packet are lost.
    pub fn inject_packet(&self, bytes: &[u8]) {
        if let Ok((packet, payload)) = ehca_qp::wire::decode(bytes) {
            self.give(
                |fabric| fabric.originate(packet, payload),
                |()| Input::Packet(bytes.to_vec()),
            );
        }
    }

    /// In strict mode a driver mistake halts its adapter: until a reset it moves no data, and its
    /// hypercalls return H_HARDWARE.
    pub fn set_strict(&self, strict: bool) {
        self.give(
            |fabric| fabric.bus.strict = strict,
            |()| Input::Strict(strict),
        );
    }

    /// Adapters, ports, queue pairs, counters, mistakes and faults.
    pub fn status(&self) -> Status {
        self.lock().status()
    }

    /// Follows what happens from now on, until the result is dropped.
    pub fn trace(&self) -> Trace {
        self.lock().bus.tracer.follow()
    }

    /// Writes every packet to `out` in pcap format, as its sender puts it on the wire.
    ///
    /// If a write fails, the error is logged and the capture stops; the subnet carries on.
    pub fn capture(&self, out: impl Write + Send + 'static) {
        self.lock().switch.capture = Some(Capture::new(Box::new(out)));
    }

    /// Ends the capture, and gives its first error.
    pub fn end_capture(&self) -> io::Result<()> {
        let capture = self.lock().switch.capture.take();
        capture.map_or(Ok(()), Capture::finish)
    }

    /// Writes everything that the subnet is given to `out`, for [`Replay`](crate::Replay). It must be
    /// called before the first adapter or fault is added.
    ///
    /// A thread of its own compresses and writes. The subnet waits only when that is 16 MiB behind.
    /// If a write fails, the error is logged and the recording stops; the subnet carries on.
    pub fn record(&self, out: impl Write + Send + 'static) -> Result<(), Error> {
        let mut fabric = self.lock();
        require(
            fabric.is_unused(),
            "a recording must start before the first adapter or fault is added",
        )?;
        fabric.recorder = Some(Recorder::new(Box::new(out), &fabric.offer));
        let strict = fabric.bus.strict;
        fabric.record(Some(Input::Strict(strict)));
        Ok(())
    }

    /// Ends the recording, waits until all of it is written, and gives its first error.
    pub fn end_recording(&self) -> io::Result<()> {
        let recorder = self.lock().take_recorder();
        recorder.map_or(Ok(()), Recorder::finish)
    }
}
