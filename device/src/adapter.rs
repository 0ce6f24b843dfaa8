//! The handle by which a VMM or a test plays the guest's side of one adapter.

use std::sync::Arc;

use ehca_mmio::hypercall::Opcode;

use crate::dump::{RingDump, RingKind};
use crate::error::Error;
use crate::hca::Hca;
use crate::interface::{Bar, InterruptSink, Reply};
use crate::memory::{Backing, DirtyLog, Memory};
use crate::mistake::Mistake;
use crate::record::Input;
use crate::subnet::{Membership, Subnet};

/// One eHCA. Clones are the same adapter, which leaves its subnet when the last is dropped.
///
/// A call is complete when it returns. Work that a doorbell announces is done when the subnet is
/// next stepped.
#[derive(Clone)]
pub struct Adapter(Arc<Membership>);

impl Subnet {
    /// Adds an adapter at the lowest free index. It reaches `memory` and interrupts through `sink`.
    pub fn attach(&self, memory: Memory, sink: impl InterruptSink) -> Result<Adapter, Error> {
        self.add_member(memory, Box::new(sink)).map(Adapter)
    }

    /// The adapter at `index`.
    pub fn adapter(&self, index: usize) -> Option<Adapter> {
        self.member(index).map(Adapter)
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Adapter").field(&self.index()).finish()
    }
}

impl Adapter {
    /// Its place in the subnet. Its ports have the LIDs 2 × index + 2 and the next, unless a restore has
    /// moved those.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// The subnet that it is on.
    pub fn subnet(&self) -> &Subnet {
        &self.0.subnet
    }

    /// Calls the adapter in a way that recordings leave out.
    fn with<T>(&self, call: impl FnOnce(&mut Hca) -> T) -> T {
        (self.subnet().lock().fabric).with(self.index(), |hca, _| call(hca))
    }

    /// Makes a hypercall with r4 to r12, and leaves the mailbox as it is.
    pub fn hypercall(&self, opcode: Opcode, args: [u64; 9]) -> Reply {
        let adapter = self.index();
        self.subnet().apply(
            |fabric| fabric.with(adapter, |hca, faults| hca.hypercall(opcode, args, faults)),
            |reply| Input::Hypercall {
                adapter,
                opcode: opcode.0,
                args,
                code: reply.code.0,
                outputs: reply.outputs,
            },
        )
    }

    /// Reads whole registers, or half of one, as big-endian bytes. Any other access is a driver
    /// mistake, and reads as all ones.
    #[inline]
    pub fn mmio_read(&self, bar: Bar, offset: u64, data: &mut [u8]) {
        let adapter = self.index();
        self.subnet().apply(
            |fabric| {
                fabric.with(adapter, |hca, _| hca.mmio_read(bar, offset, data));
                data
            },
            |data| Input::Load {
                adapter,
                bar,
                offset,
                data: data.to_vec(),
            },
        );
    }

    /// Writes whole registers, or half of one. Any other access is a driver mistake, and is ignored.
    #[inline]
    pub fn mmio_write(&self, bar: Bar, offset: u64, data: &[u8]) {
        let adapter = self.index();
        self.subnet().apply(
            |fabric| {
                fabric.with(adapter, |hca, faults| {
                    hca.mmio_write(bar, offset, data, faults)
                })
            },
            |()| Input::Store {
                adapter,
                bar,
                offset,
                data: data.to_vec(),
            },
        );
    }

    /// Loads one register.
    #[inline]
    pub fn load(&self, bar: Bar, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        self.mmio_read(bar, offset, &mut bytes);
        u64::from_be_bytes(bytes)
    }

    /// Stores to one register.
    #[inline]
    pub fn store(&self, bar: Bar, offset: u64, value: u64) {
        self.mmio_write(bar, offset, &value.to_be_bytes());
    }

    /// Gives the adapter `size` bytes of memory at a DMA address.
    pub fn map(&self, address: u64, size: u64, backing: Backing) -> Result<(), Error> {
        self.with(|hca| hca.memory.map(address, size, backing))
    }

    /// Removes the maps within a range, which must not split one. Nothing touches them afterwards.
    pub fn unmap(&self, address: u64, size: u64) -> Result<(), Error> {
        self.with(|hca| hca.memory.unmap(address, size))
    }

    /// Removes every map.
    pub fn unmap_all(&self) {
        self.with(|hca| hca.memory.unmap_all());
    }

    /// Decides whether it offers RoCE, before it has a driver. It does only if the subnet has an address.
    pub(crate) fn offer_roce(&self, offered: bool) {
        let adapter = self.index();
        if self.subnet().lock().fabric.network().is_some() {
            self.subnet().apply(
                |fabric| fabric.offer_roce(adapter, offered),
                |()| Input::OfferRoce { adapter, offered },
            );
        }
    }

    pub(crate) fn set_dirty_log(&self, log: Option<Arc<DirtyLog>>) {
        self.with(|hca| hca.memory.set_log(log));
    }

    /// Reads guest memory as the adapter would, for a debugger. The read is not recorded.
    pub fn read_memory(&self, address: u64, data: &mut [u8]) -> Result<(), Error> {
        let read = self.with(|hca| hca.memory.peek(address, data));
        read.map_err(|failure| Error::Invalid(failure.to_string()))
    }

    /// Decodes a ring of the queue with this number. Its reads are not recorded.
    pub fn dump(&self, kind: RingKind, number: u32) -> Result<RingDump, Error> {
        (self.with(|hca| hca.dump(kind, number))).map_err(Error::Invalid)
    }

    /// Says that the driver has unloaded. In [conformance mode](Subnet::set_conformance), any resource that
    /// is left is then a mistake.
    pub fn driver_unloaded(&self) {
        self.with(Hca::check_unloaded);
    }

    pub(crate) fn set_lacks_mastering(&self, lacks_mastering: bool) {
        self.with(|hca| hca.monitor.lacks_mastering = lacks_mastering);
    }

    /// Frees every resource and restores both ports. DMA maps, counters, mistakes and a pause survive.
    /// A stop ends.
    pub fn reset(&self) {
        let adapter = self.index();
        self.subnet().apply(
            |fabric| fabric.reset(adapter),
            |()| Input::Reset { adapter },
        );
    }

    /// Stops the adapter's work. None is under way once this returns, and packets for it are lost.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    /// Lets it carry on, with the address space as it now is.
    pub fn resume(&self) {
        self.set_paused(false);
    }

    pub(crate) fn set_paused(&self, paused: bool) {
        let adapter = self.index();
        self.subnet().apply(
            |fabric| fabric.set_paused(adapter, paused),
            |()| Input::Pause { adapter, paused },
        );
    }

    /// The latest 64 different driver mistakes, oldest first.
    pub fn mistakes(&self) -> Vec<Mistake> {
        self.with(|hca| hca.monitor.mistakes.to_vec())
    }

    /// The same, and forgets them.
    pub fn take_mistakes(&self) -> Vec<Mistake> {
        self.with(|hca| hca.monitor.mistakes.take())
    }
}
