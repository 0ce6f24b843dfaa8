//! Sixteen reads and atomics behind four read slots.

use ehca_device::{Action, Fault, Kind};
use ehca_driver::mmio::qpedmm::{qpedx_hcr, qpedx_rrva0, qpedx_rrva1};
use ehca_driver::*;

use crate::support::*;

fn post_reads(a: &Side, b: &Side, count: usize) -> Result<()> {
    let read = |n: usize| {
        Work::read(
            a.buffer.sge(600 * n..600 * n + 600),
            b.buffer.remote(600 * n),
        )
    };
    a.qp.post_all((0..count).map(read))
}

#[test]
fn the_depth_is_16_only_with_the_extension() -> Result<()> {
    for (features, depth) in [(Features::DEEP_READS, 16), (Features::empty(), 4)] {
        let builder = Bench::builder().features(features);
        let Bench { a, .. } = builder.clone().read_depth(depth).build()?;
        assert_eq!(a.context.query_adapter()?.max_rr_qp.get(), u32::from(depth));
        assert!(builder.read_depth(depth + 1).build().is_err());
    }
    Ok(())
}

#[test]
fn four_reads_are_in_the_slots_and_twelve_wait_behind_them() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::builder().timeout(0).read_depth(16).build()?;
    let mut data = scribble(&b.buffer, 600 * 17, 1);
    let page = b.qp.page();
    page.store(qpedx_hcr::OFFSET, qpedx_hcr::HOLD_READS.mask())?;
    post_reads(&a, &b, 17)?;
    subnet.settle();
    assert_eq!(b.qp.query()?.receive_psn, 16);
    assert_eq!(page.load(qpedx_rrva0::OFFSET)?, b.buffer.address());
    // A poke changes the read in the slot, and none behind it.
    page.store(qpedx_rrva1::OFFSET, b.buffer.address())?;
    data.copy_within(..600, 600);
    page.store(qpedx_hcr::OFFSET, 0)?;
    assert_eq!(outcomes(&a.cq), [(0, Status::SUCCESS); 17]);
    assert_eq!(a.buffer.to_vec(..600 * 17), data);
    assert_eq!(
        page.load(qpedx_rrva1::OFFSET)?,
        b.buffer.address() + 600 * 13
    );
    Ok(())
}

#[test]
fn any_of_sixteen_reads_or_atomics_can_be_answered_again() -> Result<()> {
    for lost in 1..=16 {
        let Bench { subnet, a, b, .. } = Bench::builder().read_depth(16).build()?;
        let data = scribble(&b.buffer, 600 * 16, 1);
        for kind in [Kind::ReadResponse, Kind::AtomicAcknowledge] {
            (subnet.inject(Fault::new(Action::Drop).kind(kind).nth(lost))).unwrap();
        }
        post_reads(&a, &b, 16)?;
        assert_eq!(outcomes(&a.cq), [(0, Status::SUCCESS); 16]);
        assert_eq!(a.buffer.to_vec(..600 * 16), data);

        let add =
            |n: usize| Work::fetch_add(a.buffer.sge(8 * n..8 * n + 8), b.buffer.remote(16_000), 1);
        a.qp.post_all((0..16).map(add))?;
        assert_eq!(outcomes(&a.cq), [(0, Status::SUCCESS); 16]);
        let counted: Vec<_> = (0..16).flat_map(u64::to_ne_bytes).collect();
        assert_eq!(a.buffer.to_vec(..128), counted);
    }
    Ok(())
}
