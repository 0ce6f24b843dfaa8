//! The handle to a subnet: its adapters, its time, and everything done to it from outside.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use ehca_qp::Nanos;
use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::capture::Capture;
use crate::conformance::Conformance;
use crate::error::{Error, require};
use crate::fabric::{Fabric, Step};
use crate::fault::{Fault, FaultId};
use crate::interface::InterruptSink;
use crate::memory::Memory;
use crate::memory::tap::Tap;
use crate::offer::Offer;
use crate::record::{Input, Recorder};
use crate::status::Status;
use crate::time::{NEVER, nanos};
use crate::trace::Trace;
use crate::udp::Receiver;

/// The most steps in one `advance`: enough for hundreds of 2 GiB messages. Without it, a guest whose writes
/// post more work could keep the call from returning.
const MAX_STEPS: u32 = 1 << 22;
/// How often a step lets other threads go first, since the mutex alone would starve them.
const MAX_YIELDS: u32 = 256;
/// A step takes no more from the network once it has so many datagrams, and then acknowledges them.
const MAX_DATAGRAMS: usize = 128;

/// Adapters, the switches between them and a subnet manager. Clones are the same subnet.
///
/// Nothing moves until it is stepped, and it has no time but what [`step`](Self::step) is told.
#[derive(Clone, Default)]
pub struct Subnet(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    waiters: AtomicU32,
    wake: OnceLock<OwnedFd>,
    /// With RoCE, an epoll descriptor for both `wake` and the socket.
    wake_or_datagram: OnceLock<OwnedFd>,
}

/// The core, and the I/O state that is kept under the same lock.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) fabric: Fabric,
    recorder: Option<Recorder>,
    receiver: Option<Box<Receiver>>,
    /// By adapter index.
    members: Vec<Weak<Membership>>,
    /// What the last step returned, if its caller may be asleep on it and has not been woken since.
    asleep_on: Option<Step>,
    /// The wake descriptor has been signalled.
    woken: bool,
}

impl State {
    #[inline]
    fn outlook(&self) -> Step {
        let flush = self.recorder.as_ref().and_then(Recorder::flush_time);
        self.fabric.outlook(flush.unwrap_or(NEVER))
    }

    /// Hands the recorder what the adapters have read and done, and the input that caused it.
    fn record(&mut self, input: Option<Input>) {
        if let Some(recorder) = &mut self.recorder {
            recorder.add(self.fabric.now(), self.fabric.taps(), input);
            if recorder.has_failed() {
                self.remove_taps();
            }
        }
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.recorder.is_some()
    }

    fn remove_taps(&mut self) {
        self.fabric.with_each(|hca, _| hca.memory.set_tap(None));
    }

    /// Gives the core what has come from the network. That comes before the step, and so before any timer.
    #[inline(never)]
    fn receive(&mut self, now: Nanos) {
        let Some(mut receiver) = self.receiver.take() else {
            return;
        };
        self.fabric.advance_clock(now);
        // A datagram may be what has woken the stepper.
        let (mut count, has_slept) = (0, self.asleep_on.is_some());
        if has_slept {
            receiver.look_at_once();
        }
        while count < MAX_DATAGRAMS
            && let Some((arrival, datagrams)) = receiver.next(now)
        {
            count += self.fabric.arrive(&arrival, datagrams);
            self.fabric.notify();
            if self.recorder.is_some() {
                self.record(Some(Input::Datagrams(arrival, datagrams.into())));
            }
        }
        self.receiver = Some(receiver);
    }

    #[inline]
    fn step(&mut self, now: Duration) -> Step {
        if self.receiver.is_some() {
            self.receive(nanos(now));
        }
        let has_changed = self.fabric.step(nanos(now));
        if self.recorder.is_some() {
            let busy = self.fabric.has_turns();
            self.record(has_changed.then_some(Input::Step { busy }));
        }
        let step = self.outlook();
        self.asleep_on = (!step.busy && !step.polling).then_some(step);
        step
    }
}

/// An adapter's place in a subnet, which it leaves when this is dropped.
pub(crate) struct Membership {
    pub(crate) subnet: Subnet,
    pub(crate) index: usize,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let adapter = self.index;
        // The embedder's sink and memory are dropped once the subnet is unlocked.
        let _remains = (self.subnet).apply(
            |fabric| fabric.detach(adapter),
            |_| Input::Detach { adapter },
        );
    }
}

impl Subnet {
    /// An empty subnet at time 0.
    pub fn new() -> Self {
        Self::default()
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.try_lock().unwrap_or_else(|_| {
            self.0.waiters.fetch_add(1, Ordering::Relaxed);
            let state = crate::sync::lock(&self.0.state);
            self.0.waiters.fetch_sub(1, Ordering::Relaxed);
            state
        })
    }

    /// Applies one input, which `describe` names for a recording.
    #[inline]
    pub(crate) fn apply<T>(
        &self,
        apply: impl FnOnce(&mut Fabric) -> T,
        describe: impl FnOnce(&T) -> Input,
    ) -> T {
        let mut state = self.lock();
        let outcome = apply(&mut state.fabric);
        state.fabric.notify();
        if state.recorder.is_some() {
            state.record(Some(describe(&outcome)));
        }
        self.wake_stepper(&mut state);
        outcome
    }

    /// Whoever steps the subnet may be asleep, and must be told of new work.
    #[inline]
    pub(crate) fn wake_stepper(&self, state: &mut State) {
        if let Some(wake) = self.0.wake.get()
            && state
                .asleep_on
                .is_some_and(|asleep_on| asleep_on != state.outlook())
        {
            (state.asleep_on, state.woken) = (None, true);
            // It fails only when the count is full, and then it is readable already.
            _ = rustix::io::write(wake, &1_u64.to_ne_bytes());
        }
    }

    /// After a refusal, the embedder's memory and sink are dropped with the subnet unlocked.
    pub(crate) fn add_member(
        &self,
        mut memory: Memory,
        sink: Box<dyn InterruptSink>,
    ) -> Result<Arc<Membership>, Error> {
        let mut state = self.lock();
        let index = state.fabric.free_index().ok_or(Error::SubnetFull)?;
        memory.set_tap(state.recorder.is_some().then(Tap::recording));
        state.fabric.attach(index, memory, sink);
        state.record(Some(Input::Attach));
        let subnet = self.clone();
        let member = Arc::new(Membership { subnet, index });
        if index == state.members.len() {
            state.members.push(Weak::new());
        }
        state.members[index] = Arc::downgrade(&member);
        Ok(member)
    }

    pub(crate) fn member(&self, index: usize) -> Option<Arc<Membership>> {
        self.lock().members.get(index)?.upgrade()
    }

    /// The latest time that a step was given.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.lock().fabric.now())
    }

    /// Does a bounded amount of work at time `now`, counted from any fixed origin.
    pub fn step(&self, now: Duration) -> Step {
        self.step_and_report_work(now).0
    }

    /// A step that also says whether any work was done.
    pub(crate) fn step_and_report_work(&self, now: Duration) -> (Step, bool) {
        for _ in 0..MAX_YIELDS {
            if self.0.waiters.load(Ordering::Relaxed) == 0 {
                break;
            }
            std::thread::yield_now();
        }
        let mut state = self.lock();
        if std::mem::take(&mut state.woken)
            && let Some(wake) = self.0.wake.get()
        {
            _ = rustix::io::read(wake, &mut [0; 8]);
        }
        (state.step(now), state.fabric.has_worked())
    }

    /// Sends at most so many messages in one batch. It changes no result, which tests use it to show.
    #[doc(hidden)]
    pub fn limit_batches(&self, messages: NonZeroUsize) {
        self.lock().fabric.batch_limit = Some(messages);
    }

    /// Steps until no work is waiting, and leaves the time as it is.
    pub fn settle(&self) {
        self.advance(Duration::ZERO);
    }

    /// Lets virtual time pass, with each timer firing at its own moment.
    pub fn advance(&self, time: Duration) {
        let mut now = self.now();
        let end = Duration::from_nanos(nanos(now.saturating_add(time)));
        for _ in 0..MAX_STEPS {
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

    /// Lets steps take datagrams from `receiver`, if `join` succeeds.
    pub(crate) fn listen(
        &self,
        receiver: Receiver,
        join: impl FnOnce() -> Result<(), Error>,
    ) -> io::Result<()> {
        let rule = "a subnet gets one RoCE address, before any server or runner";
        require(self.0.wake.get().is_none(), rule).map_err(io::Error::other)?;
        let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in [self.wake_fd()?, receiver.socket()] {
            epoll::add(
                &either,
                source,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )?;
        }
        join().map_err(io::Error::other)?;
        self.0.wake_or_datagram.get_or_init(|| either);
        self.lock().receiver = Some(Box::new(receiver));
        Ok(())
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
        Ok(self.0.wake_or_datagram.get().unwrap_or(wake).as_fd())
    }

    /// Adds a fault rule.
    pub fn inject(&self, fault: Fault) -> Result<FaultId, Error> {
        self.apply(
            |fabric| fabric.inject(fault.clone()),
            |_| Input::Inject(fault.clone()),
        )
    }

    /// How often a fault has fired; 0 once it has been cleared.
    pub fn fired(&self, fault: FaultId) -> u64 {
        self.lock().fabric.faults().fired(fault)
    }

    pub(crate) fn has_faults(&self) -> bool {
        !self.lock().fabric.faults().is_empty()
    }

    /// Ends all faults, and brings every link up.
    pub fn clear_faults(&self) {
        self.apply(Fabric::clear_faults, |()| Input::ClearFaults);
    }

    /// Takes a port's link down, or brings it up.
    pub fn set_link(&self, adapter: usize, port: u8, up: bool) -> Result<(), Error> {
        self.apply(
            |fabric| fabric.with_port(adapter, port, |hca| hca.set_link(port, up)),
            |_| Input::Link { adapter, port, up },
        )
    }

    /// Replaces a port's P_Key table, as a subnet manager would. At first it holds only 0xffff.
    pub fn set_pkeys(&self, adapter: usize, port: u8, pkeys: &[u16]) -> Result<(), Error> {
        let mut table = [0; ehca_qp::PKEYS];
        require(pkeys.len() <= table.len(), "a port has at most 16 P_Keys")?;
        table[..pkeys.len()].copy_from_slice(pkeys);
        self.apply(
            |fabric| fabric.with_port(adapter, port, |hca| hca.set_pkeys(port, table)),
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
            self.apply(
                |fabric| fabric.originate(&packet, payload),
                |()| Input::Packet(bytes.to_vec()),
            );
        }
    }

    /// In strict mode a driver mistake halts its adapter: until a reset it moves no data, and its
    /// hypercalls return H_HARDWARE.
    pub fn set_strict(&self, strict: bool) {
        self.apply(
            |fabric| fabric.set_strict(strict),
            |()| Input::Strict(strict),
        );
    }

    /// Conformance mode is strict mode, and also reports what hardware would tolerate or punish only
    /// sometimes. Those reports halt nothing. Ending it ends strict mode, and forgets the report.
    pub fn set_conformance(&self, is_on: bool) {
        self.set_strict(is_on);
        self.lock().fabric.set_conformance(is_on);
    }

    /// What conformance mode has found, and what the drivers have used, on the adapters that have left too.
    pub fn conformance(&self) -> Conformance {
        self.lock().fabric.conformance()
    }

    /// Makes BAR2 2 MiB in place of 1 GiB, so that it fits a hot-plug port's default window. Each adapter then
    /// has 252 queue pairs and 255 completion queues. Call it before any adapter, fault or recording.
    pub fn use_small_bar(&self) -> Result<(), Error> {
        let mut state = self.lock();
        require(
            state.fabric.is_unused() && !state.is_recording(),
            "the size of BAR2 must be chosen before any adapter, fault or recording",
        )?;
        require(
            state.fabric.network().is_none(),
            "RoCE needs the large BAR2",
        )?;
        state.fabric.offer = Offer::SMALL_BAR;
        Ok(())
    }

    /// Takes the built-in subnet manager and administrator away. Ports then have no LID and wait in INIT, until a
    /// manager such as OpenSM sets them up through some adapter's QP0. Any driver with a QP0 can do so.
    ///
    /// Call it before any adapter or fault. It cannot be combined with [`use_roce`](Self::use_roce).
    pub fn use_external_manager(&self) -> Result<(), Error> {
        self.apply(Fabric::use_external_manager, |_| Input::ExternalManager)
    }

    /// Adapters, ports, queues, regions, counters, mistakes and faults.
    pub fn status(&self) -> Status {
        self.lock().fabric.status()
    }

    /// Follows what happens from now on, until the result is dropped.
    pub fn trace(&self) -> Trace {
        self.lock().fabric.trace()
    }

    /// Writes every packet to `out` in pcap format, as its sender puts it on the wire.
    ///
    /// If a write fails, the error is logged and the capture stops; the subnet carries on.
    pub fn capture(&self, out: impl Write + Send + 'static) {
        let capture = Capture::new(Box::new(out));
        self.lock().fabric.replace_capture(Some(capture));
    }

    /// Ends the capture, and gives its first error.
    pub fn end_capture(&self) -> io::Result<()> {
        let capture = self.lock().fabric.replace_capture(None);
        capture.map_or(Ok(()), Capture::finish)
    }

    /// Writes everything that the subnet is given to `out`, for [`Replay`](crate::Replay). It must be
    /// called before the first adapter or fault is added.
    ///
    /// A thread of its own compresses and writes. The subnet waits only when that is 16 MiB behind.
    /// If a write fails, the error is logged and the recording stops; the subnet carries on.
    pub fn record(&self, out: impl Write + Send + 'static) -> Result<(), Error> {
        let mut state = self.lock();
        require(
            state.fabric.is_unused() && state.recorder.is_none(),
            "a recording must start before the first adapter or fault is added",
        )?;
        state.recorder = Some(Recorder::new(Box::new(out), &state.fabric.offer));
        let strict = state.fabric.is_strict();
        state.record(Some(Input::Strict(strict)));
        if state.fabric.has_external_manager() {
            state.record(Some(Input::ExternalManager));
        }
        if let Some(network) = state.fabric.network().cloned() {
            state.record(Some(Input::Network(network)));
        }
        Ok(())
    }

    /// Ends the recording, waits until all of it is written, and gives its first error.
    pub fn end_recording(&self) -> io::Result<()> {
        let mut state = self.lock();
        let Some(recorder) = state.recorder.take() else {
            return Ok(());
        };
        state.remove_taps();
        drop(state);
        recorder.finish()
    }
}
