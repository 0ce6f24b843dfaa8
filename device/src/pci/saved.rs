//! Stopping, saving and restoring a PCI function.

use zerocopy::{FromBytes, IntoBytes};

use super::config::ConfigSpace;
use super::function::{PciFunction, State};
use super::msix::{Msix, Table};
use crate::error::Error;
use crate::saved::{Content, adapter as format};
use crate::sync::lock;

impl PciFunction {
    /// Stops the function so that it can be saved or restored. See [`Adapter::stop`](crate::Adapter::stop).
    pub fn stop(&self) {
        self.adapter.stop();
    }

    /// Ends a stop, and sends the interrupts that are pending and unmasked. See
    /// [`Adapter::start`](crate::Adapter::start).
    pub fn start(&self) -> Result<(), Error> {
        self.adapter.start()?;
        lock(&self.msix).deliver();
        Ok(())
    }

    /// The state of a stopped function: its adapter, its configuration space and MSI-X.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        let state = lock(&self.state);
        let State {
            ref config,
            paused_by_vmm: _,
            mastering_revoked,
        } = *state;
        self.adapter.save_as(|adapter| {
            let Msix {
                sink: _,
                // Configuration space has it.
                control: _,
                ref table,
                pending,
                routed,
            } = *lock(&self.msix);
            let function = format::Function {
                config: config.bytes().to_vec().into(),
                mastering_revoked,
                msix_table: table.as_bytes().to_vec().into(),
                msix_pending: pending,
                msix_routed: routed,
            };
            Content::Function(adapter, function)
        })
    }

    /// Makes a stopped function the one that was saved, which must have had the same PCI ids. See
    /// [`Adapter::restore`](crate::Adapter::restore).
    pub fn restore(&self, saved: &[u8]) -> Result<(), Error> {
        let (adapter, saved) = match Content::from_bytes(saved)? {
            Content::Function(adapter, function) => (adapter, function),
            other => return Err(other.is_not("a PCI function")),
        };
        let mut state = lock(&self.state);
        let config = restore_config(&state.config, &saved.config)?;
        let table = Table::read_from_bytes(&saved.msix_table)
            .map_err(|_| Error::BadState("has an MSI-X table of another size".into()))?;
        self.adapter.restore_from(&adapter)?;

        let mut msix = lock(&self.msix);
        (msix.control, msix.table) = (config.msix_control(), table);
        msix.pending = saved.msix_pending & !(!0 << msix.table.len());
        // The masks of a vfio-user client follow the descriptors that it has given to this function.
        let routed = msix.routed;
        for (vector, entry) in msix.table.iter_mut().enumerate() {
            let was_masked = entry.masked.get() & 1 != 0 || saved.msix_routed >> vector & 1 != 0;
            (entry.masked).set(u32::from(was_masked && routed >> vector & 1 == 0));
        }
        drop(msix);
        (state.config, state.mastering_revoked) = (config, saved.mastering_revoked);
        self.apply_pause(&state);
        Ok(())
    }
}

/// Only what a guest could have written is taken. The rest must be as it is here.
fn restore_config(present: &ConfigSpace, saved: &[u8]) -> Result<ConfigSpace, Error> {
    let mut config = present.clone();
    config.write(0, saved);
    match config.bytes() == saved && !config.reset_requested() {
        true => Ok(config),
        false => Err(Error::BadState(
            "is that of a function with other PCI ids, or a BAR2 of another size".into(),
        )),
    }
}
