//! A PCI function in a VMM's own process.

use std::sync::mpsc::{Receiver, channel};

use ehca_device::{Bar, Memory, Msi, PciFunction, PciIds, Subnet};
use ehca_driver::{Bench, Context, QpOptions};
use ehca_mmio::bar0::MSIX_TABLE;

use crate::assert_connected;

fn stopped(subnet: &Subnet, ids: PciIds) -> (PciFunction, Receiver<Msi>) {
    let (sender, messages) = channel();
    let sink = move |message| sender.send(message).unwrap();
    let function = PciFunction::attach(subnet, Memory::new(), ids, sink).unwrap();
    function.stop();
    (function, messages)
}

fn small_subnet() -> Subnet {
    let subnet = Subnet::new();
    subnet.use_small_bar().unwrap();
    subnet
}

#[test]
fn a_function_keeps_its_configuration_and_its_msix_table() {
    let view = |function: &PciFunction| {
        let mut bytes = [0; 512];
        function.config_read(0, &mut bytes[..256]);
        function.bar_read(Bar::Control, MSIX_TABLE, &mut bytes[256..]);
        bytes
    };
    let (source, _) = stopped(&Subnet::new(), PciIds::default());
    source.config_write(0x18, &(5_u64 << 30).to_le_bytes());
    source.config_write(0x42, &[0, 0x80]);
    // Bus mastering is given, and taken away again.
    for command in [6, 2] {
        source.config_write(4, &[command]);
    }
    source.bar_write(Bar::Control, MSIX_TABLE + 16, &[0x10; 16]);
    let saved = source.save().unwrap();

    let subnet = Subnet::new();
    let (target, _) = stopped(&subnet, PciIds::default());
    target.restore(&saved).unwrap();
    target.start().unwrap();
    assert_eq!(view(&target), view(&source));
    assert_eq!(target.bar_range(Bar::Pages), Some(5 << 30..=(6 << 30) - 1));
    assert!(subnet.status().adapters[0].paused);

    let other_ids = PciIds {
        vendor: 1,
        device: 2,
    };
    for (subnet, ids) in [
        (Subnet::new(), other_ids),
        (small_subnet(), PciIds::default()),
    ] {
        let (misfit, _) = stopped(&subnet, ids);
        let before = view(&misfit);
        let error = misfit.restore(&saved).unwrap_err().to_string();
        assert!(error.contains("a BAR2 of another size"), "{error}");
        assert_eq!(view(&misfit), before);
    }
}

#[test]
fn a_small_bar_holds_every_page_that_is_offered() {
    let subnet = small_subnet();
    let size = stopped(&subnet, PciIds::default()).0.bar_size(Bar::Pages);
    assert_eq!(size, 2 << 20);
    let context = Context::attach(&subnet).unwrap();
    let (a, b) = Bench::builder().pair(&context, &context).unwrap();
    let cqs: Vec<_> = std::iter::from_fn(|| context.create_cq(1).ok()).collect();
    let create_qp = || a.pd.create_qp(&a.cq, &a.cq, &QpOptions::default()).ok();
    let qps: Vec<_> = std::iter::from_fn(create_qp).collect();
    // Both ports have a QP1.
    assert_eq!((qps.len() + 4, cqs.len() + 4), (252, 255));
    assert!(cqs.iter().all(|cq| cq.page().offset() < size));
    assert_connected(&a, &b);
    assert_eq!(context.adapter().unwrap().mistakes(), []);
    assert!(subnet.use_small_bar().is_err());
}
