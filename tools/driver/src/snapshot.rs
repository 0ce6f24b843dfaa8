//! Saving a subnet together with its drivers and their memory.

use std::collections::BTreeMap;
use std::io;
use std::sync::Weak;

use ehca_device::Subnet;

use crate::error::require;
use crate::event::EventMarks;
use crate::roster::Rewind;
use crate::{Bench, Context, Result};

/// A subnet in this process at one moment, with its drivers' queues and DMA memory.
///
/// The objects that existed then stay usable after each [`restore`](Self::restore). Ordinary memory from
/// [`Pd::register`](crate::Pd::register) and the adapters' lists of mistakes are left out. No other thread
/// may use or step the subnet during a save or a restore.
///
/// ```
/// use ehca_driver::{Bench, Work};
///
/// let bench = Bench::new()?;
/// let Bench { a, b, .. } = &bench;
/// a.qp.post(Work::fetch_add(a.buffer.sge(..8), b.buffer.remote(0), 5))?;
/// let posted = bench.save()?;
/// for _ in 0..3 {
///     a.cq.wait()?.ok()?;
///     assert_eq!(b.buffer.to_vec(..8), 5_u64.to_ne_bytes());
///     posted.restore()?;
/// }
/// # Ok::<(), ehca_driver::Error>(())
/// ```
pub struct Snapshot {
    subnet: Subnet,
    state: Vec<u8>,
    drivers: Vec<Driver>,
}

/// What one open adapter's driver had. Resources and memory go by their serial numbers.
struct Driver {
    context: Context,
    resources: BTreeMap<u64, Option<Rewind>>,
    memory: BTreeMap<u64, Vec<u8>>,
    events: EventMarks,
}

impl Bench {
    /// Saves the subnet and both sides, with whatever else has been made on their adapters.
    pub fn save(&self) -> Result<Snapshot> {
        Snapshot::new(&self.subnet, [&self.a.context, &self.b.context])
    }
}

impl Snapshot {
    /// Saves `subnet`, and the drivers that are open on it.
    pub fn new<'a>(
        subnet: &Subnet,
        contexts: impl IntoIterator<Item = &'a Context>,
    ) -> Result<Self> {
        let mut drivers: Vec<Driver> = Vec::new();
        for context in contexts {
            if (drivers.iter()).all(|known| known.context.require_same(context).is_err()) {
                drivers.push(Driver::save(context)?);
            }
        }
        Ok(Self {
            subnet: subnet.clone(),
            state: subnet.save().map_err(io::Error::other)?,
            drivers,
        })
    }

    /// Returns to that moment, time and faults included.
    ///
    /// The same adapters, queues, regions and windows must exist as then, so first drop any that are newer.
    /// It also fails if a completion queue has since been resized, or a region re-registered. After an error,
    /// nothing has changed.
    ///
    /// It overwrites every [`Buffer`](crate::Buffer), so no reference into one may be live.
    pub fn restore(&self) -> Result<()> {
        self.drivers.iter().try_for_each(Driver::check)?;
        self.subnet.restore(&self.state).map_err(io::Error::other)?;
        self.drivers.iter().for_each(Driver::restore);
        Ok(())
    }

    /// The bytes of state and memory that it holds.
    pub fn size(&self) -> usize {
        let memory = (self.drivers.iter()).flat_map(|driver| driver.memory.values());
        self.state.len() + memory.map(Vec::len).sum::<usize>()
    }
}

impl Driver {
    fn save(context: &Context) -> Result<Self> {
        let firmware = context.firmware();
        let events = context.shared.events.save(firmware)?;
        let resources = firmware.resources.entries().into_iter();
        let blocks = firmware.pool.in_use.entries().into_iter();
        Ok(Self {
            context: context.clone(),
            resources: resources
                .map(|(serial, owner)| {
                    let owner = owner.as_ref().and_then(Weak::upgrade);
                    (serial, owner.map(|owner| owner.save()))
                })
                .collect(),
            memory: (blocks.map(|(serial, block)| (serial, block.contents()))).collect(),
            events,
        })
    }

    fn check(&self) -> Result<()> {
        let firmware = self.context.firmware();
        let (resources, blocks) = (firmware.resources.entries(), firmware.pool.in_use.entries());
        require(
            (self.resources.keys()).all(|serial| resources.contains_key(serial))
                && self.memory.keys().all(|serial| blocks.contains_key(serial)),
            "something in the snapshot has since been dropped, resized or re-registered",
        )?;
        require(
            resources.len() == self.resources.len(),
            "a queue, region or window that is newer than the snapshot must be dropped first",
        )
    }

    fn restore(&self) {
        for (serial, block) in self.context.firmware().pool.in_use.entries() {
            if let Some(contents) = self.memory.get(&serial) {
                block.set_contents(contents);
            }
        }
        self.context.shared.events.restore(&self.events);
        (self.resources.values().flatten()).for_each(|rewind| rewind());
    }
}
