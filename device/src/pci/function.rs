//! The function: which of its parts an access reaches, and what pauses it.

use std::sync::{Arc, Mutex};

use super::config::{self, ConfigSpace, PciIds};
use super::msix::{MsiSink, Msix};
use crate::{Adapter, Bar, Error, Memory, Subnet, lock};

/// An adapter behind PCI configuration space, for a VMM to put on its bus. It needs no socket.
///
/// The VMM forwards configuration and BAR accesses, injects each [`Msi`](crate::Msi), and steps the
/// [`Subnet`]. `examples/embed.rs` shows the whole of it.
pub struct PciFunction {
    pub(super) adapter: Adapter,
    pages_size: u64,
    // Lock order: `state`, then the subnet, then `msix`.
    pub(super) state: Mutex<State>,
    pub(super) msix: Arc<Mutex<Msix>>,
}

pub(super) struct State {
    pub(super) config: ConfigSpace,
    pub(super) paused_by_vmm: bool,
    /// The guest has taken Bus Master Enable away. Never having set it does not count, so that a
    /// client with no PCI layer can ignore configuration space.
    pub(super) mastering_revoked: bool,
}

impl PciFunction {
    /// The size of configuration space.
    pub const CONFIG_SIZE: u64 = config::SIZE;

    /// Attaches a new adapter to `subnet`. It reaches `memory` and interrupts through `sink`.
    pub fn attach(
        subnet: &Subnet,
        memory: Memory,
        ids: PciIds,
        sink: impl MsiSink,
    ) -> Result<Self, Error> {
        let msix = Arc::new(Mutex::new(Msix::new(Box::new(sink))));
        let raised = Arc::clone(&msix);
        let adapter = subnet.attach(memory, move |vector: u16| lock(&raised).raise(vector))?;
        // Guests keep their InfiniBand ports.
        adapter.offer_roce(false);
        let pages_size = subnet.lock().fabric.offer.pages_size();
        Ok(Self {
            adapter,
            pages_size,
            state: Mutex::new(State {
                config: ConfigSpace::new(ids, pages_size),
                paused_by_vmm: false,
                mastering_revoked: false,
            }),
            msix,
        })
    }

    /// The adapter inside.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// Reads configuration space. Bytes past its end read as all ones.
    pub fn config_read(&self, offset: u64, data: &mut [u8]) {
        lock(&self.state).config.read(offset, data);
    }

    /// Writes configuration space. Clearing Bus Master Enable pauses the adapter until it is set again.
    pub fn config_write(&self, offset: u64, data: &[u8]) {
        let mut state = lock(&self.state);
        let was_master = state.config.bus_master();
        state.config.write(offset, data);
        if state.config.reset_requested() {
            return self.reset_locked(&mut state);
        }
        let lacks_mastering = state.config.lacks_mastering();
        self.adapter.set_lacks_mastering(lacks_mastering);
        // Linux does so when it unbinds a driver. Before a reset, memory decoding goes off too.
        if was_master && lacks_mastering {
            self.adapter.driver_unloaded();
        }
        if state.config.bus_master() != was_master {
            state.mastering_revoked = was_master;
            self.apply_pause(&state);
        }
        lock(&self.msix).set_control(state.config.msix_control());
    }

    /// The size of a BAR.
    pub fn bar_size(&self, bar: Bar) -> u64 {
        config::bar_size(bar, self.pages_size)
    }

    /// Where the guest has put a BAR, or `None` while memory decoding is off.
    pub fn bar_range(&self, bar: Bar) -> Option<std::ops::RangeInclusive<u64>> {
        lock(&self.state).config.bar_range(bar)
    }

    /// Reads from a BAR, the MSI-X table and pending bits included.
    pub fn bar_read(&self, bar: Bar, offset: u64, data: &mut [u8]) {
        if bar == Bar::Control && Msix::covers(offset, data.len()) {
            lock(&self.msix).read(offset, data);
        } else {
            self.adapter.mmio_read(bar, offset, data);
        }
    }

    /// Writes to a BAR, the MSI-X table included.
    pub fn bar_write(&self, bar: Bar, offset: u64, data: &[u8]) {
        if bar == Bar::Control && Msix::covers(offset, data.len()) {
            lock(&self.msix).write(offset, data);
        } else {
            self.adapter.mmio_write(bar, offset, data);
        }
    }

    /// Frees every resource and restores configuration space and MSI-X. DMA maps and a pause survive,
    /// and a stop ends.
    pub fn reset(&self) {
        self.reset_locked(&mut lock(&self.state));
    }

    /// Stops the adapter's work. None is under way once this returns.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    /// Lets the adapter carry on after [`pause`](Self::pause).
    pub fn resume(&self) {
        self.set_paused(false);
    }

    /// Says whether a vfio-user client, which keeps its own MSI-X table, is listening to `vector`.
    pub(crate) fn route(&self, vector: u16, routed: bool) {
        lock(&self.msix).route(vector, routed);
    }

    pub(crate) fn raise(&self, vector: u16) {
        lock(&self.msix).raise(vector);
    }

    fn reset_locked(&self, state: &mut State) {
        self.adapter.reset();
        lock(&self.msix).reset();
        state.config.reset();
        state.mastering_revoked = false;
        self.apply_pause(state);
    }

    fn set_paused(&self, paused: bool) {
        let mut state = lock(&self.state);
        state.paused_by_vmm = paused;
        self.apply_pause(&state);
    }

    pub(super) fn apply_pause(&self, state: &State) {
        (self.adapter).set_lacks_mastering(state.config.lacks_mastering());
        if state.paused_by_vmm || state.mastering_revoked {
            self.adapter.pause();
        } else {
            self.adapter.resume();
        }
    }
}
