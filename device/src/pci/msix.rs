//! The MSI-X table, its masks and its pending bits. These are little-endian, as PCI says.

use ehca_mmio::bar0::{MSIX_PENDING, MSIX_TABLE, MSIX_VECTORS};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// An interrupt message, as the guest has programmed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Msi {
    /// The entry of the MSI-X table.
    pub vector: u16,
    /// Where the message is written.
    pub address: u64,
    /// What is written.
    pub data: u32,
}

/// How a [`PciFunction`](super::PciFunction) interrupts its guest.
pub trait MsiSink: Send + 'static {
    /// Injects an unmasked message. The subnet may be locked, so this must not block or call back.
    fn send(&self, message: Msi);
}

impl<F: Fn(Msi) + Send + 'static> MsiSink for F {
    fn send(&self, message: Msi) {
        self(message);
    }
}

/// The two writable bits of the capability.
#[derive(Clone, Copy, Default)]
pub(super) struct Control {
    pub(super) enabled: bool,
    pub(super) all_masked: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Entry {
    address: U64,
    data: U32,
    pub(super) masked: U32,
}

pub(super) type Table = [Entry; MSIX_VECTORS as usize];

pub(super) struct Msix {
    pub(super) sink: Box<dyn MsiSink>,
    pub(super) control: Control,
    pub(super) table: Table,
    pub(super) pending: u64,
    /// Vectors that a vfio-user client listens to. It never forwards writes to the table, so these
    /// count as enabled, and stay unmasked across a reset, as under the kernel's VFIO.
    pub(super) routed: u64,
}

impl Msix {
    pub(super) fn new(sink: Box<dyn MsiSink>) -> Self {
        let mut msix = Self {
            sink,
            control: Control::default(),
            table: Table::new_zeroed(),
            pending: 0,
            routed: 0,
        };
        msix.reset();
        msix
    }

    pub(super) fn reset(&mut self) {
        self.control = Control::default();
        self.pending = 0;
        self.table.zero();
        for (vector, entry) in self.table.iter_mut().enumerate() {
            entry.masked.set(u32::from(self.routed >> vector & 1 == 0));
        }
    }

    /// Whether an access to BAR0 lies wholly in the table or in the pending bits.
    pub(super) fn covers(offset: u64, length: usize) -> bool {
        let within = |start: u64, size: usize| {
            (start..start + size as u64).contains(&offset)
                && length <= size - (offset - start) as usize
        };
        within(MSIX_TABLE, size_of::<Table>()) || within(MSIX_PENDING, size_of::<u64>())
    }

    /// Reads what [`Self::covers`] has accepted.
    pub(super) fn read(&self, offset: u64, data: &mut [u8]) {
        let pending = self.pending.to_le_bytes();
        let bytes = match offset.checked_sub(MSIX_PENDING) {
            Some(at) => &pending[at as usize..],
            None => &self.table.as_bytes()[(offset - MSIX_TABLE) as usize..],
        };
        data.copy_from_slice(&bytes[..data.len()]);
    }

    /// Writes what [`Self::covers`] has accepted. The pending bits are read-only.
    pub(super) fn write(&mut self, offset: u64, data: &[u8]) {
        if offset < MSIX_PENDING {
            let at = (offset - MSIX_TABLE) as usize;
            self.table.as_mut_bytes()[at..][..data.len()].copy_from_slice(data);
            for entry in &mut self.table {
                entry.masked &= 1;
            }
            self.deliver();
        }
    }

    pub(super) fn set_control(&mut self, control: Control) {
        self.control = control;
        self.deliver();
    }

    pub(super) fn route(&mut self, vector: u16, routed: bool) {
        self.routed = self.routed & !(1 << vector) | u64::from(routed) << vector;
        self.table[usize::from(vector)]
            .masked
            .set(u32::from(!routed));
        self.deliver();
    }

    pub(super) fn raise(&mut self, vector: u16) {
        if vector < MSIX_VECTORS {
            self.pending |= 1 << vector;
            self.deliver();
        }
    }

    pub(super) fn deliver(&mut self) {
        if self.control.all_masked {
            return;
        }
        let enabled = if self.control.enabled {
            !0
        } else {
            self.routed
        };
        for (vector, entry) in (0..).zip(&self.table) {
            if (self.pending & enabled) >> vector & 1 != 0 && entry.masked == 0 {
                self.pending &= !(1 << vector);
                self.sink.send(Msi {
                    vector,
                    address: entry.address.get(),
                    data: entry.data.get(),
                });
            }
        }
    }
}
