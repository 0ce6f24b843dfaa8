//! Configuration space: a type 0 header, then the MSI-X and PCI Express capabilities.

use std::ops::RangeInclusive;

use ehca_mmio::bar0::{
    BAR0_SIZE, CLASS, DEVICE_ID, MSIX_PENDING, MSIX_TABLE, MSIX_VECTORS, VENDOR_ID,
};

use super::msix::Control;
use crate::Bar;

/// A PCI function's vendor and device ids. The default is `1014:e4ca`, which is not an assigned id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciIds {
    /// The vendor id.
    pub vendor: u16,
    /// The device id.
    pub device: u16,
}

impl Default for PciIds {
    fn default() -> Self {
        Self {
            vendor: VENDOR_ID,
            device: DEVICE_ID,
        }
    }
}

pub(super) const SIZE: u64 = 4096;
const COMMAND: usize = 0x04;
const MEMORY_SPACE: u64 = 1 << 1;
const BUS_MASTER: u64 = 1 << 2;
const BAR0: usize = 0x10;
const BAR2: usize = 0x18;
const MSIX: usize = 0x40;
const MSIX_CONTROL: usize = MSIX + 2;
const MSIX_FUNCTION_MASK: u64 = 1 << 14;
const MSIX_ENABLE: u64 = 1 << 15;
const EXPRESS: usize = 0x50;
const DEVICE_CONTROL: usize = EXPRESS + 8;
const INITIATE_RESET: u64 = 1 << 15;

/// Extended configuration space, past this, holds no capability and reads 0.
const STORED: usize = 256;

pub(super) fn bar_size(bar: Bar, pages_size: u64) -> u64 {
    match bar {
        Bar::Control => BAR0_SIZE,
        Bar::Pages => pages_size,
    }
}

#[derive(Clone)]
pub(super) struct ConfigSpace {
    ids: PciIds,
    pages_size: u64,
    bytes: [u8; STORED],
    writable: [u8; STORED],
}

impl ConfigSpace {
    pub(super) fn new(ids: PciIds, pages_size: u64) -> Self {
        let both_ids = u64::from(ids.device) << 16 | u64::from(ids.vendor);
        // Offset, width, value after reset, writable bits.
        let registers: [(usize, usize, u64, u64); _] = [
            (0x00, 4, both_ids, 0),
            // Parity response, SERR and INTx disable are kept and do nothing.
            (COMMAND, 2, 0, MEMORY_SPACE | BUS_MASTER | 0x0540),
            (0x06, 2, 1 << 4, 0), // Status: has a capability list.
            (0x08, 4, u64::from(CLASS) << 8 | 1, 0), // Class and revision.
            (0x0c, 1, 0, 0xff),   // Cache line size.
            (BAR0, 4, 0, !(BAR0_SIZE - 1)),
            // 64-bit and prefetchable: only such a window of a bridge can lie above 4 GiB, and
            // 1 GiB seldom fits below.
            (BAR2, 8, 0b1100, !(pages_size - 1)),
            (0x2c, 4, both_ids, 0), // Subsystem ids.
            (0x34, 1, MSIX as u64, 0),
            (0x3c, 1, 0, 0xff), // Interrupt line. There is no pin.
            (MSIX, 2, (EXPRESS as u64) << 8 | 0x11, 0),
            (
                MSIX_CONTROL,
                2,
                u64::from(MSIX_VECTORS - 1),
                MSIX_ENABLE | MSIX_FUNCTION_MASK,
            ),
            (MSIX + 4, 4, MSIX_TABLE, 0),
            (MSIX + 8, 4, MSIX_PENDING, 0),
            (EXPRESS, 4, 0x0002_0010, 0), // A version 2 endpoint; the last capability.
            (EXPRESS + 4, 4, 1 << 28 | 1 << 15, 0), // Function-level reset, role-based errors.
            (DEVICE_CONTROL, 2, 0x2810, INITIATE_RESET | 0x78ff),
            (EXPRESS + 0x0c, 4, 0x81, 0), // Link capabilities: 8 lanes at 2.5 GT/s.
            (EXPRESS + 0x10, 4, 0x81 << 16, 0xc8), // Link control and status.
        ];
        let mut space = Self {
            ids,
            pages_size,
            bytes: [0; STORED],
            writable: [0; STORED],
        };
        for (offset, width, value, writable) in registers {
            space.bytes[offset..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
            space.writable[offset..][..width].copy_from_slice(&writable.to_le_bytes()[..width]);
        }
        space
    }

    pub(super) fn reset(&mut self) {
        *self = Self::new(self.ids, self.pages_size);
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0xff);
        for (byte, at) in data.iter_mut().zip(offset..SIZE) {
            *byte = self.bytes.get(at as usize).copied().unwrap_or(0);
        }
    }

    pub(super) fn write(&mut self, offset: u64, data: &[u8]) {
        for (byte, at) in data.iter().zip(offset..STORED as u64) {
            let (old, writable) = (&mut self.bytes[at as usize], self.writable[at as usize]);
            *old = *old & !writable | byte & writable;
        }
    }

    fn get(&self, offset: usize, width: usize) -> u64 {
        let mut value = [0; 8];
        value[..width].copy_from_slice(&self.bytes[offset..][..width]);
        u64::from_le_bytes(value)
    }

    pub(super) fn bus_master(&self) -> bool {
        self.get(COMMAND, 2) & BUS_MASTER != 0
    }

    /// Whether the guest can reach the BARs, and has not allowed DMA.
    pub(super) fn lacks_mastering(&self) -> bool {
        self.get(COMMAND, 2) & (MEMORY_SPACE | BUS_MASTER) == MEMORY_SPACE
    }

    pub(super) fn reset_requested(&self) -> bool {
        self.get(DEVICE_CONTROL, 2) & INITIATE_RESET != 0
    }

    pub(super) fn msix_control(&self) -> Control {
        let control = self.get(MSIX_CONTROL, 2);
        Control {
            enabled: control & MSIX_ENABLE != 0,
            all_masked: control & MSIX_FUNCTION_MASK != 0,
        }
    }

    pub(super) fn bar_range(&self, bar: Bar) -> Option<RangeInclusive<u64>> {
        let register = match bar {
            Bar::Control => self.get(BAR0, 4),
            Bar::Pages => self.get(BAR2, 8),
        };
        let inside = bar_size(bar, self.pages_size) - 1;
        (self.get(COMMAND, 2) & MEMORY_SPACE != 0).then_some(register & !inside..=register | inside)
    }
}
