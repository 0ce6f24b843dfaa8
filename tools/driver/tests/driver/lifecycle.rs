//! States, attributes, registers and teardown.

use ehca_driver::device::{Action, Fault};
use ehca_driver::mmio::hypercall::{Opcode, ReturnCode};
use ehca_driver::mmio::qpedmm::qpedx_phh;
use ehca_driver::*;

use crate::{clean, each_way};

#[test]
fn objects_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(
        Bench,
        Context,
        Pd,
        Cq,
        Qp,
        Srq,
        Buffer,
        Region,
        Window,
        Dma,
        Error,
    )>();
}

#[test]
fn every_attribute_reads_back() {
    clean(Bench::builder(), |Bench { a, .. }| {
        let path = |n: u8| Path {
            dlid: 0x100 + u16::from(n),
            service_level: n,
            path_bits: 0,
            static_rate: n + 1,
            grh: Some(GlobalRoute {
                destination: [n; 16],
                source_index: 0,
                traffic_class: n + 2,
                flow_label: 0xf_0000 + u32::from(n),
                hop_limit: n + 3,
            }),
        };
        let qp = a.pd.create_qp(&a.cq, &a.cq, &QpOptions::default())?;
        assert!(qp.post_receive(0, &[]).is_err());
        qp.modify(
            &Modify::to(QpState::INIT)
                .port(2)
                .pkey_index(0)
                .access(Rights::REMOTE_READ),
        )?;
        let rtr = Modify::to(QpState::RTR)
            .path(&path(1))
            .mtu(Mtu::BYTES_512)
            .peer(77);
        qp.modify(&rtr.receive_psn(11).responder_depth(3).rnr_timer(9))?;
        assert!(qp.post(Work::send(&[])).is_err());
        let rts = Modify::to(QpState::RTS)
            .send_psn(12)
            .initiator_depth(2)
            .timeout(13);
        qp.modify(&rts.retry_count(5).rnr_retry_count(6))?;
        qp.modify(
            &Modify::default()
                .alternate(&path(8), 1, 0, 21)
                .migration(MigrationState::REARM),
        )?;

        let it = qp.query()?;
        assert_eq!(
            (it.state, it.port, it.access),
            (QpState::RTS, 2, Rights::REMOTE_READ)
        );
        assert_eq!((it.path, it.mtu, it.peer), (path(1), Mtu::BYTES_512, 77));
        assert_eq!(
            (it.receive_psn, it.responder_depth, it.rnr_timer),
            (11, 3, 9)
        );
        assert_eq!((it.send_psn, it.initiator_depth, it.timeout), (12, 2, 13));
        assert_eq!((it.retry_count, it.rnr_retry_count), (5, 6));
        assert_eq!(
            (it.alternate, it.alternate_port, it.alternate_timeout),
            (path(8), 1, 21)
        );
        assert_eq!(it.migration, MigrationState::REARM);

        qp.page()
            .set(qpedx_phh::OFFSET, qpedx_phh::HOP_LIMIT, 200)?;
        assert_eq!(
            qp.query()?
                .path
                .grh
                .map(|it| (it.hop_limit, it.traffic_class)),
            Some((200, 3))
        );
        assert!(
            qp.page()
                .set(qpedx_phh::OFFSET, qpedx_phh::HOP_LIMIT, 256)
                .is_err()
        );
        Ok(())
    });
}

#[test]
fn reset_withdraws_completions_and_starts_afresh() {
    each_way(Bench::builder(), |Bench { a, b, subnet, .. }| {
        for round in 0..100 {
            b.qp.post_receive(round, &[])?;
            b.qp.post_receive(1000, &[])?;
            a.qp.post_all([Work::send(&[]); 3])?;
            assert_eq!(b.cq.wait()?.ok()?.id, round);
            subnet.settle();
            for side in [a, b] {
                side.qp.modify(&Modify::to(QpState::RESET))?;
            }
            for (side, peer) in [(a, b), (b, a)] {
                side.qp
                    .connect(&peer.qp.endpoint()?, &Connection::default())?;
            }
        }
        assert_eq!((a.cq.poll()?, b.cq.poll()?), (None, None));
        Ok(())
    });
}

#[test]
fn the_error_state_flushes_old_and_new_work() {
    clean(Bench::builder(), |Bench { a, .. }| {
        a.qp.post_receive(0, &[])?;
        a.qp.modify(&Modify::to(QpState::ERR))?;
        assert_eq!(a.cq.wait()?.status, Status::RECEIVE_FLUSHED);
        for id in 1..300 {
            a.qp.post_receive(id, &[])?;
            assert_eq!(a.cq.wait()?.id, id);
            a.qp.post(Work::send(&[]).id(id).signalled(false))?;
            let flushed = a.cq.wait()?;
            assert_eq!((flushed.id, flushed.status), (id, Status::FLUSHED));
        }
        Ok(())
    });
}

#[test]
fn a_datagram_queue_recovers_from_a_bad_send() -> Result<()> {
    let shadows = Features::SHADOW_DOORBELLS;
    let ways = [
        (Features::all(), Status::FLUSHED),
        (Features::empty(), Status::PURGED),
        (shadows, Status::PURGED),
    ];
    for (features, discarded) in ways {
        let builder = Bench::builder().transport(Transport::Ud).features(features);
        let Bench { a, b, subnet, .. } = builder.build()?;
        for _ in 0..60 {
            let bad = Sge {
                key: 0xbad,
                ..a.buffer.sge(..1)
            };
            a.qp.post_all([a.send(bad).id(1), a.send(&[]).id(2)])?;
            subnet.settle();
            assert_eq!(a.qp.state()?, QpState::SQE);
            a.qp.modify(&Modify::to(QpState::RTS))?;
            b.qp.post_receive(0, &[b.buffer.sge(..)])?;
            a.qp.post(a.send(&[]).id(3))?;
            for expected in [
                (1, Status::LOCAL_PROTECTION),
                (2, discarded),
                (3, Status::SUCCESS),
            ] {
                let completion = a.cq.wait()?;
                assert_eq!((completion.id, completion.status), expected, "{features:?}");
            }
            b.cq.wait()?.ok()?;
        }
    }
    Ok(())
}

#[test]
fn objects_drop_in_any_order_and_leave_nothing() -> Result<()> {
    for seed in 0..20 {
        let subnet = Subnet::new();
        let context = Context::attach(&subnet)?;
        let adapter = context.adapter().unwrap().clone();
        let (pd, cq) = (context.create_pd(), context.create_cq(8)?);
        let (srq, buffer, window) = (pd.create_srq(4, 1)?, pd.allocate(100)?, pd.create_window()?);
        let qp = pd.create_qp(&cq, &cq, &QpOptions::default().srq(&srq))?;
        qp.connect(&qp.endpoint()?, &Connection::default())?;
        qp.post(Work::bind(
            &window,
            &buffer,
            buffer.address(),
            8,
            Rights::all(),
        ))?;
        subnet.settle();
        let shared = buffer.try_share(&pd, Rights::empty())?;
        let block = context.allocate_dma(4096)?;
        let query = [context.handle(), block.address(0), 0, 0, 0, 0, 0, 0, 0];

        let mut objects: Vec<Box<dyn Send>> = vec![
            Box::new(context),
            Box::new(pd),
            Box::new(cq),
            Box::new(srq),
            Box::new(buffer),
            Box::new(window),
            Box::new(qp),
            Box::new(shared),
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut objects);
        drop(objects);
        assert_eq!(
            adapter.hypercall(Opcode::H_QUERY_HCA, query).code,
            ReturnCode::H_SUCCESS
        );
        let it: mmio::query::HcaBlock = block.get(0);
        assert_eq!(
            [it.cur_qp, it.cur_cq, it.cur_eq, it.cur_mr, it.cur_mw],
            [0; 5]
        );
        assert!(adapter.mistakes().is_empty(), "{}", adapter.mistakes()[0]);
        drop((adapter, block));
        assert!(subnet.adapter(0).is_none());
    }
    Ok(())
}

#[test]
fn a_failed_hypercall_leaks_nothing() -> Result<()> {
    let Bench { a, subnet, .. } = Bench::new()?;
    let before = a.context.query_adapter()?;
    let (opcode, code) = (Opcode::H_REGISTER_RPAGES, ReturnCode::H_NO_MEM);
    let action = Action::FailHypercall {
        opcode: Some(opcode.0),
        code: code.0,
    };
    // The two rings, and then the shadow.
    for call in 1..=3 {
        subnet.inject(Fault::new(action).nth(call)).unwrap();
        let created = a.pd.create_qp(&a.cq, &a.cq, &QpOptions::default());
        let error = created.err().unwrap();
        assert_eq!(error.to_string(), "H_REGISTER_RPAGES failed with H_NO_MEM");
        assert_eq!(a.context.query_adapter()?, before);
    }
    Ok(())
}
