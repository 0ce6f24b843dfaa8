//! Completion queues that change their size, and that have vectors of their own.

use ehca_driver::mmio::hypercall::{Opcode, ReturnCode};
use ehca_driver::*;

use crate::support::*;

fn write_numbered(a: &Side, b: &Side, ids: std::ops::Range<u64>) -> Result<()> {
    let write = Work::write(a.buffer.sge(..8), b.buffer.remote(0));
    a.qp.post_all(ids.map(|id| write.id(id)))
}

#[test]
fn no_completion_is_lost_or_reordered_however_a_queue_is_resized() -> Result<()> {
    for features in [Features::all(), Features::RESIZE_CQ] {
        let bench = Bench::builder().features(features).build()?;
        let (Bench { subnet, a, b, .. }, mut random) = (&bench, fastrand::Rng::with_seed(1));
        let (mut posted, mut polled) = (0, 0);
        for _ in 0..200 {
            let room = u64::from(a.cq.capacity().min(100)) - (posted - polled);
            let count = random.u64(..=room);
            write_numbered(a, b, posted..posted + count)?;
            posted += count;
            subnet.settle();
            let entries = random.u32(1..200);
            let fits = posted - polled <= entries.into();
            assert_eq!(a.cq.resize(entries).is_ok(), fits);
            assert!(!fits || (entries..entries + 64).contains(&a.cq.capacity()));
            for _ in 0..random.u64(..=posted - polled) {
                assert_eq!(a.cq.poll()?.unwrap().ok()?.id, polled);
                polled += 1;
            }
        }
        assert_eq!(completions(&a.cq).len() as u64, posted - polled);
        assert!(bench.mistakes().is_empty());
    }
    Ok(())
}

#[test]
fn the_adapter_refuses_a_ring_that_is_too_small_or_in_use() -> Result<()> {
    let features = Features::RESIZE_CQ;
    let Bench { subnet, a, b, .. } = Bench::builder().features(features).build()?;
    write_numbered(&a, &b, 0..65)?;
    subnet.settle();
    let (small, used) = (a.context.create_cq(64)?, a.context.qp1(1)?.send_cq());
    for (donor, expected) in [
        (&small, ReturnCode::H_R_STATE),
        (used, ReturnCode::H_PARAMETER),
        (&a.cq, ReturnCode::H_PARAMETER),
    ] {
        let args = [a.cq.handle(), donor.handle()];
        assert_eq!(call(&a.context, Opcode::H_RESIZE_CQ, &args).0, expected);
    }
    assert_eq!(completions(&a.cq).len(), 65);
    Ok(())
}

#[test]
fn each_vector_has_its_own_event_queue_and_arming_survives_a_resize() -> Result<()> {
    let subnet = Subnet::new();
    let link = LocalLink::new(&subnet, Clock::Virtual)?;
    let context = Context::open(link, Options::default().completion_vectors(15))?;
    assert!(context.create_cq_on_vector(8, 15).is_err());
    for vector in 0..15 {
        let cq = context.create_cq_on_vector(8, vector)?;
        let qp = context
            .create_pd()
            .create_qp(&cq, &cq, &QpOptions::default())?;
        cq.arm(Notify::Any)?;
        cq.resize(100)?;
        qp.modify(&Modify::to(QpState::INIT).port(1))?;
        qp.post_receive(0, &[])?;
        qp.modify(&Modify::to(QpState::ERR))?;
        let event = context.wait_event(SECOND)?;
        assert_eq!(event, Some(Event::Completion { cq: cq.id() }));
    }
    assert_eq!(subnet.status().adapters[0].event_queues, 16);
    Ok(())
}
