//! The Rust driver in conformance mode, from probe to removal.

use std::time::Duration;

use ehca_driver::{Bench, Features, Modify, Notify, QpState, Result, Status, Transport, Work};

fn exchange(bench: &Bench, transport: Transport) -> Result<()> {
    let Bench { a, b, .. } = bench;
    // Enough for every ring to wrap.
    for id in 0..300 {
        b.cq.arm(Notify::Any)?;
        b.qp.post_receive(id, &[b.buffer.sge(..)])?;
        a.qp.post(a.send(a.buffer.sge(..100)))?;
        assert_eq!(b.cq.wait()?.ok()?.id, id);
        a.cq.wait()?.ok()?;
        b.context.wait_event(Duration::ZERO)?.unwrap();
    }
    if transport == Transport::Rc {
        let (local, remote) = (a.buffer.sge(..8), b.buffer.remote(0));
        for work in [
            Work::write(local, remote),
            Work::read(local, remote),
            Work::fetch_add(local, remote, 1),
        ] {
            a.qp.post(work)?;
            a.cq.wait()?.ok()?;
        }
    }
    if bench.a.context.features().contains(Features::RESIZE_CQ) {
        a.cq.resize(1000)?;
    }
    b.qp.post_receive(0, &[b.buffer.sge(..)])?;
    b.qp.modify(&Modify::to(QpState::ERR))?;
    if bench
        .b
        .context
        .features()
        .contains(Features::FLUSH_COMPLETIONS)
    {
        assert_eq!(b.cq.wait()?.status, Status::RECEIVE_FLUSHED);
    }
    Ok(())
}

#[test]
fn the_rust_driver_has_no_findings() -> Result<()> {
    for features in [Features::empty(), Features::all()] {
        for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
            let builder = Bench::builder().features(features).transport(transport);
            let bench = builder.conformance(true).build()?;
            exchange(&bench, transport)?;
            let subnet = bench.subnet.clone();
            drop(bench);
            let report = subnet.conformance();
            assert!(
                subnet.status().adapters.is_empty() && report.findings.is_empty(),
                "{report}"
            );
            assert_eq!(
                [
                    report.operations["SEND"],
                    report.operations["RECV"],
                    report.events["COMPLETION"]
                ],
                [300; 3]
            );
            assert_eq!(
                report.hypercalls["H_ALLOC_RESOURCE"],
                report.hypercalls["H_FREE_RESOURCE"]
            );
            assert_eq!(
                report.registers.contains_key("sq_total"),
                !features.is_empty()
            );
            assert_eq!(
                report.errors.contains_key("RECEIVE_FLUSHED"),
                !features.is_empty()
            );
        }
    }
    Ok(())
}
