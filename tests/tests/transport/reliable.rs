//! RC: bursts, ordering, keys, events and shared receives.

use ehca_device::{Action, Fault, Kind};
use ehca_driver::mmio::qpedmm::qpedx_hcr;
use ehca_driver::*;

use crate::support::*;

#[test]
fn bursts_and_single_packets_have_the_same_effect() -> Result<()> {
    let run = |transport, mtu, singles: bool| -> Result<_> {
        let builder = Bench::builder()
            .transport(transport)
            .mtu(mtu)
            .psn(0xff_fff0);
        let Bench { subnet, a, b, .. } = builder.buffer_size(1 << 20).build()?;
        if singles {
            subnet.capture(std::io::sink());
        }
        scribble(&a.buffer, 100_000, 4);
        b.qp.post_receive(1, &[b.buffer.sge(..333), b.buffer.sge(400..100_000)])?;
        b.qp.post_receive(2, &[])?;
        b.qp.post_receive(3, &[b.buffer.sge(500_000..509_000)])?;
        a.qp.post(Work::send(&[a.buffer.sge(5..70_001), a.buffer.sge(..77)]).solicited(true))?;
        a.qp.post(Work::write(a.buffer.sge(..65_536), b.buffer.remote(200_001)).immediate(9))?;
        if transport == Transport::Rc {
            a.qp.post(Work::read(
                a.buffer.sge(300_000..390_000),
                b.buffer.remote(3),
            ))?;
        }
        subnet.settle();
        // This one overflows its receive part of the way through.
        a.qp.post(Work::send(a.buffer.sge(..12_000)))?;
        subnet.settle();
        let view = |side: &Side| (completions(&side.cq), side.qp.query().unwrap());
        Ok((
            [view(&a), view(&b)],
            [a.buffer.to_vec(..), b.buffer.to_vec(..)],
        ))
    };
    for transport in [Transport::Rc, Transport::Uc] {
        for mtu in (1..=5).map(Mtu) {
            let (bursts, singles) = (run(transport, mtu, false)?, run(transport, mtu, true)?);
            assert_eq!(bursts.0, singles.0);
            assert!(bursts.1 == singles.1);
            let statuses: Vec<_> = bursts.0[1].0.iter().map(|done| done.status).collect();
            let mut expected = vec![Status::SUCCESS; 2];
            expected.extend((transport == Transport::Rc).then_some(Status::RECEIVE_LENGTH));
            assert_eq!(statuses, expected);
        }
    }
    Ok(())
}

#[test]
fn a_message_may_have_2_gib_and_no_more() -> Result<()> {
    // 128 scatter entries over one buffer, so that little memory is needed.
    const PIECE: usize = 16 << 20;
    let queues = QpOptions::default().send_sges(129).receive_sges(129);
    let builder = Bench::builder().queues(queues).buffer_size(PIECE);
    let Bench { a, b, .. } = builder.psn(0xfc_0000).build()?;
    a.buffer.write(PIECE - 4, b"tail");
    let mut list = vec![a.buffer.sge(..); 128];
    b.qp.post_receive(1, &[b.buffer.sge(..); 129])?;
    assert_eq!(attempt(&a, Work::send(&list)), Status::SUCCESS);
    assert_eq!(b.cq.wait()?.ok()?.length, 1 << 31);
    assert_eq!(b.buffer.to_vec(PIECE - 4..), b"tail");
    assert_eq!(b.qp.query()?.receive_psn, 0x04_0000);
    list.push(a.buffer.sge(..1));
    assert_eq!(attempt(&a, Work::send(&list)), Status::LOCAL_LENGTH);
    Ok(())
}

#[test]
fn a_fence_waits_for_earlier_reads() -> Result<()> {
    for fenced in [false, true] {
        let Bench { subnet, a, b, .. } = Bench::new()?;
        let data = scribble(&b.buffer, 8, 5);
        let late = Fault::new(Action::Delay(SECOND / 100)).kind(Kind::ReadResponse);
        subnet.inject(late).unwrap();
        let read = Work::read(a.buffer.sge(..8), b.buffer.remote(0));
        a.qp.post_all([
            read,
            Work::write(a.buffer.sge(..8), b.buffer.remote(8)).fenced(fenced),
        ])?;
        assert_eq!(outcomes(&a.cq), [(0, Status::SUCCESS); 2]);
        assert_eq!(b.buffer.to_vec(8..16) == data, fenced);
    }
    Ok(())
}

#[test]
fn nothing_after_a_read_with_a_bad_key_is_carried_out() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    a.buffer.fill(0xaa);
    let read = Work::read(a.buffer.sge(..8), Remote::default());
    a.qp.post_all([
        read.id(1),
        Work::write(a.buffer.sge(..8), b.buffer.remote(0)).id(2),
    ])?;
    assert_eq!(
        outcomes(&a.cq),
        [(1, Status::REMOTE_ACCESS), (2, Status::FLUSHED)]
    );
    assert!(is_untouched(&b.buffer));
    Ok(())
}

#[test]
fn a_held_read_delays_only_what_follows_it() -> Result<()> {
    let Bench { a, b, .. } = Bench::builder().timeout(0).build()?;
    let hold = |on| {
        b.qp.page()
            .set(qpedx_hcr::OFFSET, qpedx_hcr::HOLD_READS, on)
    };
    hold(1)?;
    let write = Work::write(a.buffer.sge(..8), b.buffer.remote(0));
    a.qp.post_all([
        write.id(1),
        Work::read(a.buffer.sge(..8), b.buffer.remote(0)).id(2),
        write.id(3),
    ])?;
    assert_eq!(outcomes(&a.cq), [(1, Status::SUCCESS)]);
    hold(0)?;
    assert_eq!(
        outcomes(&a.cq),
        [(2, Status::SUCCESS), (3, Status::SUCCESS)]
    );
    Ok(())
}

#[test]
fn only_solicited_messages_and_failures_wake_a_solicited_wait() -> Result<()> {
    for features in [Features::empty(), Features::all()] {
        let Bench { subnet, a, b, .. } = Bench::builder().features(features).build()?;
        let woken = [Event::Completion { cq: b.cq.id() }];
        for (solicited, room, wakes) in [(false, 8, false), (true, 8, true), (false, 7, true)] {
            b.cq.arm(Notify::Solicited)?;
            b.qp.post_receive(1, &[b.buffer.sge(..room)])?;
            a.qp.post(Work::send(a.buffer.sge(..8)).solicited(solicited))?;
            subnet.settle();
            assert_eq!(events(&b.context), woken[..usize::from(wakes)]);
        }
    }
    Ok(())
}

#[test]
fn inline_data_needs_no_key_and_survives_a_retry() -> Result<()> {
    let builder = Bench::builder().queues(QpOptions::default().inline(900));
    let Bench { subnet, a, b, .. } = builder.mtu(Mtu::BYTES_256).build()?;
    subnet.inject(Fault::new(Action::Drop).nth(2)).unwrap();
    let data: Vec<_> = (0..a.qp.capacity().inline)
        .map(|at| (at % 251) as u8)
        .collect();
    assert_eq!(
        attempt(&a, Work::write(Data::Inline(&data), b.buffer.remote(0))),
        Status::SUCCESS
    );
    assert_eq!(b.buffer.to_vec(..data.len()), data);
    Ok(())
}

#[test]
fn each_remote_operation_needs_its_right_in_the_region_and_the_queue_pair() -> Result<()> {
    for right in [
        Rights::REMOTE_WRITE,
        Rights::REMOTE_READ,
        Rights::REMOTE_ATOMIC,
    ] {
        let (only, others) = (Rights::LOCAL_WRITE | right, Rights::all() - right);
        for (region, qp, expected) in [
            (only, only, Status::SUCCESS),
            (others, only, Status::REMOTE_ACCESS),
            (only, others, Status::REMOTE_INVALID_REQUEST),
        ] {
            let Bench { a, b, .. } = Bench::builder()
                .connection(Connection::default().access(qp))
                .build()?;
            let region = b.buffer.try_share(&b.pd, region)?;
            let (local, remote) = (a.buffer.sge(..8), region.remote(0));
            let work = match right {
                Rights::REMOTE_WRITE => Work::write(local, remote),
                Rights::REMOTE_READ => Work::read(local, remote),
                _ => Work::fetch_add(local, remote, 1),
            };
            assert_eq!(attempt(&a, work), expected, "{right:?}");
        }
    }
    Ok(())
}

#[test]
fn a_key_of_another_domain_grants_nothing() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let foreign = b.context.create_pd().allocate(64)?;
    assert_eq!(
        attempt(&a, Work::read(a.buffer.sge(..8), foreign.remote(0))),
        Status::REMOTE_ACCESS
    );
    Ok(())
}

#[test]
fn a_window_grants_its_range_and_rights_until_it_is_bound_again() -> Result<()> {
    for (offset, is_write, rebound, expected) in [
        (100, true, false, Status::SUCCESS),
        (192, true, false, Status::SUCCESS),
        (99, true, false, Status::REMOTE_ACCESS),
        (193, true, false, Status::REMOTE_ACCESS),
        (100, false, false, Status::REMOTE_ACCESS),
        (100, true, true, Status::REMOTE_ACCESS),
    ] {
        let Bench { a, b, .. } = Bench::new()?;
        let region =
            b.pd.allocate_with(4096, Rights::LOCAL_WRITE | Rights::BIND, Paging::default())?;
        let window = b.pd.create_window()?;
        let bind = Work::bind(
            &window,
            &region,
            region.address() + 100,
            100,
            Rights::REMOTE_WRITE,
        );
        assert_eq!(attempt(&b, bind), Status::SUCCESS);
        let remote = Remote {
            key: window.key(),
            ..region.remote(offset)
        };
        if rebound {
            assert_eq!(attempt(&b, bind), Status::SUCCESS);
        }
        let (data, local) = (scribble(&a.buffer, 8, 6), a.buffer.sge(..8));
        let work = if is_write {
            Work::write(local, remote)
        } else {
            Work::read(local, remote)
        };
        assert_eq!(attempt(&a, work), expected);
        assert_eq!(
            region.to_vec(offset..offset + 8) == data,
            expected == Status::SUCCESS
        );
    }
    Ok(())
}

#[test]
fn a_shared_queue_serves_in_order_and_reports_its_limit_once() -> Result<()> {
    for features in [Features::empty(), Features::all()] {
        let Bench { a, .. } = Bench::builder().features(features).build()?;
        let srq = a.pd.create_srq(31, 1)?;
        let qps = [(); 2].map(|()| {
            a.pd.create_qp(&a.cq, &a.cq, &QpOptions::default().srq(&srq))
                .unwrap()
        });
        for (qp, peer) in [(0, 1), (1, 0)] {
            qps[qp].connect(&qps[peer].endpoint()?, &Connection::default())?;
        }
        (0..6).try_for_each(|id| srq.post_receive(id, &[a.buffer.sge(64..128)]))?;
        srq.arm(3)?;
        let reached = [Event::SrqLimitReached { srq: srq.number() }];
        for id in 0..6 {
            qps[id % 2].post(Work::send(a.buffer.sge(..8)).signalled(false))?;
            let done = a.cq.wait()?.ok()?;
            assert_eq!((done.id, done.qp), (id as u64, qps[1 - id % 2].number()));
            assert_eq!(
                events(&a.context),
                reached[..usize::from(id == 3)],
                "receive {id}"
            );
        }
        assert_eq!(srq.limit()?, 0);
    }
    Ok(())
}

#[test]
fn the_status_keeps_the_first_failure_until_reset() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::new()?;
    let mut target = b.buffer.remote(0);
    target.key ^= 1;
    a.qp.post_all([Work::write(a.buffer.sge(..8), target); 2])?;
    subnet.settle();
    let status = subnet.status().to_string();
    assert!(
        status.contains("First failed completion: REMOTE_ACCESS\n"),
        "{status}"
    );
    a.qp.modify(&Modify::to(QpState::RESET))?;
    assert!(!subnet.status().to_string().contains("First failed"));
    Ok(())
}

#[test]
fn a_write_with_immediate_data_and_a_bad_key_fails_its_receive() -> Result<()> {
    for (features, received) in [
        (
            Features::all(),
            &[(1, Status::RECEIVE_ACCESS), (2, Status::RECEIVE_FLUSHED)][..],
        ),
        // IBM's driver knows no such status.
        (Features::empty(), &[(1, Status::RECEIVE_FLUSHED)]),
    ] {
        let Bench { a, b, .. } = Bench::builder().features(features).build()?;
        b.qp.post_receive(1, &[])?;
        b.qp.post_receive(2, &[])?;
        let mut remote = b.buffer.remote(0);
        remote.key ^= 1;
        let write = Work::write(a.buffer.sge(..8), remote).immediate(7);
        assert_eq!(attempt(&a, write), Status::REMOTE_ACCESS);
        assert_eq!(outcomes(&b.cq), received);
    }
    Ok(())
}
