use std::sync::mpsc::{self, Receiver};

use ehca_mmio::bar0::{MSIX_PENDING, MSIX_TABLE, features_on};

use super::*;
use crate::{Bar, Memory, Subnet};

fn function(ids: PciIds) -> (PciFunction, Receiver<Msi>) {
    let (sender, messages) = mpsc::channel();
    let sink = move |message| sender.send(message).unwrap();
    (
        PciFunction::attach(&Subnet::new(), Memory::new(), ids, sink).unwrap(),
        messages,
    )
}

impl PciFunction {
    fn dword(&self, offset: u64) -> u32 {
        let mut bytes = [0; 4];
        self.config_read(offset, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    fn set_dword(&self, offset: u64, value: u32) {
        self.config_write(offset, &value.to_le_bytes());
    }

    fn capability(&self, id: u8) -> u64 {
        let next = |at: &u64| Some(u64::from(self.dword(*at) >> 8 & 0xff)).filter(|&at| at != 0);
        let mut list = std::iter::successors(Some(self.dword(0x34).into()), next);
        list.find(|&at| self.dword(at) as u8 == id).unwrap()
    }

    fn pending(&self) -> u64 {
        let mut bytes = [0; 8];
        self.bar_read(Bar::Control, MSIX_PENDING, &mut bytes);
        u64::from_le_bytes(bytes)
    }
}

#[test]
fn identifies_itself_and_ignores_writes_to_that() {
    let (stock, _) = function(PciIds::default());
    stock.config_write(0, &[0xff; 12]);
    assert_eq!(
        (stock.dword(0), stock.dword(8) >> 8),
        (0xe4ca_1014, 0x02_0700)
    );
    let (other, _) = function(PciIds {
        vendor: 0x1af4,
        device: 0x10f0,
    });
    other.reset();
    assert_eq!(other.dword(0), 0x10f0_1af4);
}

#[test]
fn bars_are_sized_and_placed() {
    let (function, _) = function(PciIds::default());
    let sizes = [0x10, 0x14, 0x18, 0x1c, 0x20, 0x24, 0x30].map(|bar| {
        function.set_dword(bar, !0);
        function.dword(bar)
    });
    assert_eq!(sizes, [0xffff_c000, 0, 0xc000_000c, !0, 0, 0, 0]);
    function.set_dword(0x10, 0xfe00_4000);
    function.config_write(0x18, &(8u64 << 32).to_le_bytes());
    assert_eq!(function.bar_range(Bar::Control), None);
    function.set_dword(4, 2);
    assert_eq!(
        function.bar_range(Bar::Control),
        Some(0xfe00_4000..=0xfe00_7fff)
    );
    assert_eq!(
        function.bar_range(Bar::Pages),
        Some(0x8_0000_0000..=0x8_3fff_ffff)
    );
}

#[test]
fn accesses_past_any_end_are_harmless() {
    let (function, _) = function(PciIds::default());
    assert_eq!(
        [0x100, 0xffe, u64::MAX].map(|at| function.dword(at)),
        [0, 0xffff_0000, !0]
    );
    for offset in [0xfe, MSIX_TABLE + 0xfc, MSIX_PENDING + 4, u64::MAX - 3] {
        function.config_write(offset, &[0; 8]);
        function.bar_write(Bar::Control, offset, &[0; 8]);
        let mut bytes = [0; 8];
        function.bar_read(Bar::Control, offset, &mut bytes);
        assert_eq!(bytes, [0xff; 8]);
    }
    assert!(!function.adapter().mistakes().is_empty());
}

#[test]
fn a_masked_interrupt_is_pending_until_every_mask_is_lifted() {
    let (function, messages) = function(PciIds::default());
    let msix = function.capability(0x11);
    assert_eq!(
        [0, 4, 8].map(|at| function.dword(msix + at) >> 12),
        [0xf5, 2, 3]
    );
    let entry = MSIX_TABLE + 3 * 16;
    let words = [0xfee0_0000u32, 1, 0x55].map(u32::to_le_bytes);
    function.bar_write(Bar::Control, entry, words.as_flattened());

    // Enabled, all masked, the entry's mask.
    for (control, masked) in [(0x8000, 1u32), (0xc000, 0), (0, 0)] {
        function.set_dword(msix, control << 16);
        function.bar_write(Bar::Control, entry + 12, &masked.to_le_bytes());
        function.raise(3);
        function.bar_write(Bar::Control, MSIX_PENDING, &[0; 8]);
        assert_eq!((function.pending(), messages.try_recv().ok()), (8, None));
    }
    function.set_dword(msix, 0x8000 << 16);
    let expected = Msi {
        vector: 3,
        address: 0x1_fee0_0000,
        data: 0x55,
    };
    assert_eq!(messages.try_iter().collect::<Vec<_>>(), [expected]);
    assert_eq!(function.pending(), 0);
    function.raise(3);
    assert_eq!(messages.try_recv(), Ok(expected));
}

#[test]
fn function_level_reset_restores_everything() {
    let (function, _) = function(PciIds::default());
    let snapshot = || {
        let mut bytes = [0; 512];
        function.config_read(0, &mut bytes[..256]);
        function.bar_read(Bar::Control, MSIX_TABLE, &mut bytes[256..]);
        let features = function.adapter().load(Bar::Control, features_on::OFFSET);
        (bytes, function.pending(), features)
    };
    let fresh = snapshot();
    function.set_dword(4, 6);
    function.bar_write(Bar::Control, MSIX_TABLE, &[0x10; 32]);
    function.bar_write(Bar::Control, features_on::OFFSET, &1u64.to_be_bytes());
    function.raise(5);
    assert_ne!(snapshot(), fresh);

    let express = function.capability(0x10);
    assert_ne!(function.dword(express + 4) & 1 << 28, 0);
    function.set_dword(express + 8, 1 << 15);
    assert_eq!(snapshot(), fresh);
}
