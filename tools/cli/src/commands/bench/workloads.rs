//! The work that is timed. One thread drives both ends.

use std::cell::Cell;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ehca_driver::{Bench, BenchBuilder, Connection, Data, Qp, QpOptions, Side, Work};
use ehca_mmio::qpedmm::qpedx_phh;

use super::rig::Rig;

/// Calls `work` in runs of `run` until `length` has passed, and gives the nanoseconds of one call.
#[inline]
pub(super) fn time(
    length: Duration,
    run: usize,
    mut work: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let (start, mut calls) = (Instant::now(), 0);
    loop {
        (0..run).try_for_each(|_| work())?;
        calls += run;
        let elapsed = start.elapsed();
        if elapsed >= length {
            return Ok(elapsed.as_nanos() as f64 / calls as f64);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Write,
    Read,
    Send,
}

/// Messages that each fill a buffer.
pub(super) struct Bulk {
    a: Side,
    b: Side,
    rig: Rig,
    samples: Cell<u32>,
}

impl Bulk {
    pub(super) fn new(rig: Rig, builder: &BenchBuilder, size: usize) -> Result<Self> {
        let (a, b) = rig.pair(&builder.clone().buffer_size(size))?;
        Ok(Self {
            a,
            b,
            rig,
            samples: Cell::new(0),
        })
    }

    /// Puts new bytes in the source, and checks that `sample` brings them to the destination.
    fn checked(&self, verb: Verb, sample: impl FnOnce(&Side, &Side) -> Result<f64>) -> Result<f64> {
        let (from, to) = match verb {
            Verb::Read => (&self.b, &self.a),
            _ => (&self.a, &self.b),
        };
        self.samples.update(|samples| samples + 1);
        let word = |index: u32| (index ^ self.samples.get() << 24).to_le_bytes();
        let data: Vec<_> = (0..from.buffer.size() as u32 / 4).map(word).collect();
        from.buffer.write(0, data.as_flattened());
        let figure = sample(from, to)?;
        ensure!(
            to.buffer.to_vec(..) == data.as_flattened(),
            "the data that arrived is wrong"
        );
        Ok(figure)
    }

    /// Enough calls that reading the clock costs nothing beside them.
    fn run(&self) -> usize {
        (256_usize << 10).div_ceil(self.a.buffer.size()).min(256)
    }

    /// The time of one message, with up to `window` outstanding.
    pub(super) fn nanoseconds(&self, verb: Verb, window: usize, length: Duration) -> Result<f64> {
        let Self { a, b, rig, .. } = self;
        let (local, remote) = (a.buffer.sge(..), b.buffer.remote(0));
        let work = match verb {
            Verb::Write => Work::write(local, remote),
            Verb::Read => Work::read(local, remote),
            Verb::Send => Work::send(local),
        };
        // Sends that are outstanding, then receives.
        let mut outstanding = [0, 0];
        let drain_below = |outstanding: &mut [usize; 2], limit| {
            for (side, count) in [a, b].into_iter().zip(outstanding) {
                while *count >= limit {
                    rig.complete(&side.cq, |_| *count -= 1)?;
                }
            }
            anyhow::Ok(())
        };
        self.checked(verb, |_, _| {
            let (start, mut messages) = (Instant::now(), 0);
            time(length, self.run(), || {
                if verb == Verb::Send {
                    b.qp.post_receive(0, &[b.buffer.sge(..)])?;
                    outstanding[1] += 1;
                }
                a.qp.post(work)?;
                outstanding[0] += 1;
                messages += 1;
                drain_below(&mut outstanding, window)
            })?;
            drain_below(&mut outstanding, 1)?;
            Ok(start.elapsed().as_nanos() as f64 / f64::from(messages))
        })
    }

    /// The time to copy the same pages in the same direction.
    pub(super) fn memcpy_nanoseconds(&self, verb: Verb, length: Duration) -> Result<f64> {
        self.checked(verb, |from, to| {
            time(length, self.run(), || {
                black_box(&to.buffer).copy_from(&from.buffer, ..);
                Ok(())
            })
        })
    }
}

/// Another connection between two sides, on their completion queues.
pub(super) fn connect(a: &Side, b: &Side, options: &QpOptions) -> Result<[Qp; 2]> {
    let [near, far] = [a, b].map(|side| side.pd.create_qp(&side.cq, &side.cq, options));
    let (near, far) = (near?, far?);
    near.connect(&far.endpoint()?, &Connection::default())?;
    far.connect(&near.endpoint()?, &Connection::default())?;
    Ok([near, far])
}

const MESSAGE: usize = 64;
/// Sends that share a doorbell and a completion.
const BURST: usize = 16;
/// Bursts in flight.
const WINDOW: usize = 16;

/// A stream of inline 64-byte sends, in bursts that go to each active connection in turn.
pub(super) struct Messages {
    active: Vec<[Qp; 2]>,
    _idle: Vec<[Qp; 2]>,
    a: Side,
    b: Side,
    rig: Rig,
    bursts: Cell<usize>,
}

impl Messages {
    /// Makes `active` connections, and `idle` more queue pairs that are connected but unused.
    pub(super) fn new(rig: Rig, active: usize, idle: usize) -> Result<Self> {
        let depth = |bursts: usize| {
            let depth = (bursts * BURST) as u32;
            QpOptions::default().send_depth(depth).receive_depth(depth)
        };
        let builder = Bench::builder().queues(depth(WINDOW));
        let (a, b) = rig.pair(&builder.buffer_size(WINDOW * BURST * MESSAGE))?;
        let (share, least) = (depth(WINDOW.div_ceil(active)), depth(1));
        Ok(Self {
            active: (0..active)
                .map(|_| connect(&a, &b, &share))
                .collect::<Result<_>>()?,
            _idle: (0..idle / 2)
                .map(|_| connect(&a, &b, &least))
                .collect::<Result<_>>()?,
            a,
            b,
            rig,
            bursts: Cell::new(0),
        })
    }

    pub(super) fn sent(&self) -> usize {
        self.bursts.get() * BURST
    }

    /// Message `number` starts with its number, which is its receive's id too.
    #[inline]
    fn offset(number: u64) -> usize {
        number as usize % (WINDOW * BURST) * MESSAGE
    }

    fn post_burst(&self) -> Result<()> {
        let burst = self.bursts.replace(self.bursts.get() + 1);
        let [sender, receiver] = &self.active[burst % self.active.len()];
        let numbers = (burst * BURST) as u64..((burst + 1) * BURST) as u64;
        let mut receives = receiver.receives()?;
        for number in numbers.clone() {
            let at = Self::offset(number);
            receives.push(number, &[self.b.buffer.sge(at..at + MESSAGE)])?;
        }
        receives.submit()?;
        let (mut sends, mut message) = (sender.sends()?, [0x5a; MESSAGE]);
        for number in numbers.clone() {
            message[..8].copy_from_slice(&number.to_le_bytes());
            let work = Work::send(Data::Inline(&message)).id(number);
            sends.push(work.signalled(number + 1 == numbers.end))?;
        }
        Ok(sends.submit()?)
    }

    pub(super) fn millions_a_second(&self, length: Duration) -> Result<f64> {
        // For each place in the window, the completions that its burst still owes.
        let mut owed = [[0; WINDOW]; 2];
        let place = |number: u64| number as usize / BURST % WINDOW;
        let mut wrong = 0;
        let mut free = |[sends, receives]: &mut [[usize; WINDOW]; 2], next: usize| {
            while sends[next] > 0 {
                (self.rig).complete(&self.a.cq, |completion| sends[place(completion.id)] -= 1)?;
            }
            while receives[next] > 0 {
                self.rig.complete(&self.b.cq, |completion| {
                    let mut start = [0; 8];
                    self.b.buffer.read(Self::offset(completion.id), &mut start);
                    let found = (u64::from_le_bytes(start), completion.length as usize);
                    wrong += usize::from(found != (completion.id, MESSAGE));
                    receives[place(completion.id)] -= 1;
                })?;
            }
            anyhow::Ok(())
        };
        let (start, first) = (Instant::now(), self.bursts.get());
        time(length, WINDOW, || {
            let next = self.bursts.get() % WINDOW;
            free(&mut owed, next)?;
            (owed[0][next], owed[1][next]) = (1, BURST);
            self.post_burst()
        })?;
        (0..WINDOW).try_for_each(|next| free(&mut owed, next))?;
        let microseconds = start.elapsed().as_secs_f64() * 1e6;
        ensure!(wrong == 0, "{wrong} messages arrived with the wrong data");
        Ok(((self.bursts.get() - first) * BURST) as f64 / microseconds)
    }
}

/// A 2-byte send that goes back and forth.
pub(super) struct PingPong {
    sides: [Side; 2],
    rig: Rig,
    trips: Cell<u16>,
}

impl PingPong {
    const RECEIVES: usize = 64;
    const SIGNAL_EVERY: u16 = 32;

    pub(super) fn new(rig: Rig) -> Result<Self> {
        let sides: [Side; 2] = rig.pair(&Bench::builder())?.into();
        for side in &sides {
            (0..Self::RECEIVES)
                .try_for_each(|_| side.qp.post_receive(0, &[side.buffer.sge(..2)]))?;
        }
        Ok(Self {
            sides,
            rig,
            trips: Cell::new(0),
        })
    }

    pub(super) fn one_way_microseconds(&self, length: Duration) -> Result<f64> {
        let [a, b] = &self.sides;
        let round_trip = time(length, 32, || {
            let trip = self.trips.replace(self.trips.get().wrapping_add(1));
            let message = trip.to_le_bytes();
            let work = Work::send(Data::Inline(&message));
            for (from, to) in [(a, b), (b, a)] {
                from.qp
                    .post(work.signalled(trip.is_multiple_of(Self::SIGNAL_EVERY)))?;
                let mut arrived = false;
                while !arrived {
                    (self.rig).complete(&to.cq, |completion| arrived |= completion.is_receive())?;
                }
                let mut found = [0; 2];
                to.buffer.read(0, &mut found);
                ensure!(found == message, "the data that arrived is wrong");
                to.qp.post_receive(0, &[to.buffer.sge(..2)])?;
            }
            Ok(())
        })?;
        Ok(round_trip / 2e3)
    }
}

/// The nanoseconds of a load from a queue pair's page, through the driver.
pub(super) fn register_load(qp: &Qp, length: Duration) -> Result<f64> {
    const HOP_LIMIT: u64 = 77;
    qp.page().store(qpedx_phh::OFFSET, HOP_LIMIT)?;
    time(length, 1000, || {
        let value = qp.page().load(black_box(qpedx_phh::OFFSET))?;
        ensure!(value == HOP_LIMIT, "the register reads {value:#x}");
        Ok(())
    })
}
