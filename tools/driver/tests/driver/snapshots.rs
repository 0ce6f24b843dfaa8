//! Going back to a snapshot, with the driver's objects still in hand.

use std::time::Duration;

use ehca_driver::device::{Action, Fault};
use ehca_driver::*;

use crate::{each_way, event, pattern};

/// Makes more requests than the rings have slots, and gives all that can be seen of them.
fn traffic(bench: &Bench) -> Result<(Vec<Completion>, Vec<u8>, Duration)> {
    let (Bench { a, b, .. }, mut completions) = (bench, Vec::new());
    for id in 0..140 {
        b.qp.post_receive(id, &[b.buffer.sge(8..16)])?;
        a.qp.post(Work::fetch_add(a.buffer.sge(..8), b.buffer.remote(0), id).id(id))?;
        a.qp.post(Work::send(a.buffer.sge(..8)).fenced(true))?;
        for side in [a, a, b] {
            completions.push(side.cq.wait()?.ok()?);
        }
    }
    Ok((completions, b.buffer.to_vec(..), bench.subnet.now()))
}

#[test]
fn the_same_calls_have_the_same_results_after_each_restore() {
    for loopback in [false, true] {
        each_way(Bench::builder().loopback(loopback), |bench| {
            let Bench { subnet, a, b, .. } = bench;
            let loss = Fault::new(Action::Drop).rate(0.02).seed(3);
            let loss = subnet.inject(loss).unwrap();
            a.buffer.write(0, &pattern(60_000));
            let write = Work::write(a.buffer.sge(..60_000), b.buffer.remote(0));
            a.qp.post(write.signalled(false))?;
            subnet.step(subnet.now());
            let snapshot = bench.save()?;
            let first = traffic(bench)?;
            assert!(subnet.fired(loss) > 0);
            for _ in 0..2 {
                a.buffer.fill(9);
                subnet.clear_faults();
                a.qp.modify(&Modify::to(QpState::RESET))?;
                snapshot.restore()?;
                assert!(traffic(bench)? == first);
            }
            Ok(())
        });
    }
}

#[test]
fn events_shared_receives_groups_and_windows_come_back() {
    each_way(Bench::builder(), |bench| {
        let Bench { subnet, a, b, .. } = bench;
        let (srq, window) = (b.pd.create_srq(1, 1)?, b.pd.create_window()?);
        let options = QpOptions::default().transport(Transport::Ud).srq(&srq);
        let (listener, group) = (b.pd.create_qp(&b.cq, &b.cq, &options)?, [0xff; 16]);
        listener.start_datagrams(&Connection::default())?;
        b.cq.arm(Notify::Any)?;
        b.qp.post_receive(1, &[b.buffer.sge(..)])?;
        a.qp.post(Work::send(a.buffer.sge(..8)))?;
        subnet.settle();
        let (snapshot, key) = (bench.save()?, window.key());
        for _ in 0..3 {
            assert_eq!(event(&b.context), Some(Event::Completion { cq: b.cq.id() }));
            assert_eq!(b.cq.wait()?.ok()?.id, 1);
            (0..srq.depth()).try_for_each(|_| srq.post_receive(0, &[]))?;
            assert!(listener.detach(group, 0xc001).is_err());
            listener.attach(group, 0xc001)?;
            assert_eq!(window.key(), key);
            let (address, rights) = (b.buffer.address(), Rights::REMOTE_READ);
            b.qp.post(Work::bind(&window, &b.buffer, address, 8, rights))?;
            b.cq.wait()?.ok()?;
            snapshot.restore()?;
        }
        Ok(())
    });
}

#[test]
fn a_restore_among_other_objects_is_refused_and_changes_nothing() -> Result<()> {
    let bench = Bench::new()?;
    let refusal = |bench: &Bench, snapshot: &Snapshot| {
        bench.a.buffer.fill(1);
        let before = bench.subnet.save().unwrap();
        let error = snapshot.restore().unwrap_err().to_string();
        assert!(bench.subnet.save().unwrap() == before);
        assert_eq!(bench.a.buffer.to_vec(..2), [1, 1]);
        error
    };
    let first = bench.save()?;
    let buffer = bench.b.pd.allocate(8)?;
    assert!(refusal(&bench, &first).contains("newer than the snapshot"));
    let second = bench.save()?;
    drop(buffer);
    let third = Context::attach(&bench.subnet)?;
    assert!(refusal(&bench, &first).contains("has the adapters [0, 1]"));
    drop(third);
    first.restore()?;
    // It has the handle and the keys of the one that has gone.
    let _lookalike = bench.b.pd.allocate(8)?;
    assert!(refusal(&bench, &second).contains("dropped"));

    let snapshot = bench.save()?;
    bench.a.cq.resize(1000)?;
    assert!(refusal(&bench, &snapshot).contains("resized"));
    Ok(())
}
