//! What the states other than RTS do to traffic.

use ehca_device::{Action, Fault};
use ehca_driver::mmio::qpedmm;
use ehca_driver::*;

use crate::support::*;

#[test]
fn sqd_finishes_what_has_started_and_holds_the_rest() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::new()?;
    a.qp.post(Work::send(a.buffer.sge(..8)).id(1))?;
    subnet.settle();
    a.qp.modify(&Modify::to(QpState::SQD))?;
    a.qp.post(Work::write(a.buffer.sge(..8), b.buffer.remote(0)).id(2))?;
    assert_eq!(events(&a.context), []);

    b.qp.post_receive(7, &[b.buffer.sge(..)])?;
    assert_eq!(outcomes(&a.cq), [(1, Status::SUCCESS)]);
    assert_eq!(outcomes(&b.cq), [(7, Status::SUCCESS)]);
    assert_eq!(
        events(&a.context),
        [Event::SendQueueDrained { qp: a.qp.number() }]
    );
    exchange(&b, &a);
    a.qp.modify(&Modify::to(QpState::RTS))?;
    assert_eq!(outcomes(&a.cq), [(2, Status::SUCCESS)]);
    Ok(())
}

#[test]
fn sqe_stops_only_sends_and_can_be_left() -> Result<()> {
    for (transport, features, flushed) in [
        (Transport::Uc, Features::all(), Status::FLUSHED),
        (Transport::Ud, Features::all(), Status::FLUSHED),
        (Transport::Ud, Features::empty(), Status::PURGED),
    ] {
        let Bench { a, b, .. } = Bench::builder()
            .transport(transport)
            .features(features)
            .build()?;
        let good = a.buffer.sge(..8);
        a.qp.post_all([a.send(with_bad_key(&a)).id(1), a.send(good).id(2)])?;
        let failed = a.cq.wait()?;
        assert_eq!((failed.id, failed.status), (1, Status::LOCAL_PROTECTION));
        assert_eq!(a.qp.state()?, QpState::SQE);

        a.qp.post_receive(3, &[a.buffer.sge(64..)])?;
        assert_eq!(attempt(&b, b.send(b.buffer.sge(..8))), Status::SUCCESS);
        a.qp.modify(&Modify::to(QpState::RTS))?;
        let mut rest = outcomes(&a.cq);
        rest.sort_by_key(|&(id, _)| id);
        assert_eq!(rest, [(2, flushed), (3, Status::SUCCESS)]);
        exchange(&a, &b);
    }
    Ok(())
}

#[test]
fn the_first_packet_in_rtr_raises_an_event_and_init_takes_none() -> Result<()> {
    let Bench { subnet, a, b, .. } = Bench::new()?;
    b.qp.modify(&Modify::to(QpState::RESET))?;
    b.qp.modify(&Modify::to(QpState::INIT).port(1))?;
    b.qp.post_receive(1, &[b.buffer.sge(..)])?;
    a.qp.post(Work::send(a.buffer.sge(..8)))?;
    subnet.settle();
    assert_eq!(b.cq.poll()?, None);

    let rtr = Modify::to(QpState::RTR)
        .path(&Path::to(a.context.lid(1)?))
        .mtu(Mtu::BYTES_4096);
    b.qp.modify(&rtr.peer(a.qp.number()).receive_psn(0))?;
    a.cq.wait()?.ok()?;
    assert_eq!(outcomes(&b.cq), [(1, Status::SUCCESS)]);
    exchange(&a, &b);
    assert_eq!(
        events(&b.context),
        [Event::CommunicationEstablished { qp: b.qp.number() }]
    );
    Ok(())
}

#[test]
fn reset_keeps_nothing() -> Result<()> {
    for features in [Features::empty(), Features::all()] {
        let builder = Bench::builder()
            .features(features)
            .alternate(true)
            .grh(true);
        let Bench { subnet, a, b, .. } = builder.mtu(Mtu::BYTES_256).psn(77).build()?;
        assert_eq!(
            attempt(&a, Work::read(a.buffer.sge(..8), b.buffer.remote(0))),
            Status::SUCCESS
        );
        // Leave half a message, a spare receive and a running timer behind.
        b.qp.post_receive(1, &[b.buffer.sge(..)])?;
        b.qp.post_receive(2, &[b.buffer.sge(..)])?;
        subnet.inject(Fault::new(Action::Drop).nth(3)).unwrap();
        a.qp.post(Work::send(a.buffer.sge(..700)))?;
        subnet.settle();

        let fresh = a.pd.create_qp(&a.cq, &a.cq, &QpOptions::default())?;
        for side in [&a, &b] {
            side.qp.modify(&Modify::to(QpState::RESET))?;
            assert_eq!(side.qp.query()?, fresh.query()?);
            for register in qpedmm::BLOCK.registers {
                assert_eq!(
                    side.qp.page().load(register.offset)?,
                    0,
                    "{}",
                    register.name
                );
            }
        }
        a.qp.connect(&b.qp.endpoint()?, &Connection::default())?;
        b.qp.connect(&a.qp.endpoint()?, &Connection::default())?;
        let tap = Tap::on(&subnet);
        subnet.advance(SECOND);
        assert_eq!(exchange(&a, &b).id, 99);
        let [send, ack] = tap.packets(&subnet)[..] else {
            panic!("not two packets")
        };
        assert_eq!((send.psn.get(), send.grh, ack.msn), (0, None, 1));
    }
    Ok(())
}

#[test]
fn exactly_infinibands_transitions_are_accepted() -> Result<()> {
    use QpState as S;
    let Bench { a, b, .. } = Bench::builder().transport(Transport::Uc).build()?;
    let peer = Path::to(b.context.lid(1)?);
    let change = |from, to| match (from, to) {
        (S::RESET, S::INIT) => Modify::to(to).port(1),
        (S::INIT, S::RTR) => (Modify::to(to).path(&peer).mtu(Mtu::BYTES_256))
            .peer(b.qp.number())
            .receive_psn(0),
        (S::RTR, S::RTS) => Modify::to(to).send_psn(0),
        _ => Modify::to(to),
    };
    let states = [S::RESET, S::INIT, S::RTR, S::RTS, S::SQD, S::SQE, S::ERR];
    for (from, exits) in [
        (S::RESET, &[S::INIT][..]),
        (S::INIT, &[S::INIT, S::RTR]),
        (S::RTR, &[S::RTS]),
        (S::RTS, &[S::RTS, S::SQD]),
        (S::SQD, &[S::RTS, S::SQD]),
        (S::SQE, &[S::RTS]),
        (S::ERR, &[]),
    ] {
        for to in states.into_iter().chain([S(0), S(4)]) {
            a.qp.modify(&Modify::to(S::RESET))?;
            while a.qp.state()? != from {
                match (a.qp.state()?, from) {
                    (S::RTS, S::SQE) => drop(attempt(&a, a.send(with_bad_key(&a)))),
                    (S::RTS, _) => a.qp.modify(&Modify::to(from))?,
                    (now, _) => {
                        let next = states.into_iter().find(|&next| next > now).unwrap();
                        a.qp.modify(&change(now, next))?;
                    }
                }
            }
            let is_legal = exits.contains(&to) || matches!(to, S::RESET | S::ERR);
            let accepted = a.qp.modify(&change(from, to)).is_ok();
            assert_eq!(accepted, is_legal, "{from} to {to}");
            assert_eq!(a.qp.state()?, if is_legal { to } else { from });
        }
    }
    Ok(())
}

#[test]
fn a_change_with_one_bad_attribute_changes_nothing() -> Result<()> {
    let Bench { a, .. } = Bench::new()?;
    a.qp.modify(&Modify::to(QpState::SQD))?;
    let (before, good) = (a.qp.query()?, Modify::to(QpState::SQD).rnr_timer(3));
    for bad in [
        good.port(0),
        good.port(3),
        good.pkey_index(16),
        good.timeout(32),
        good.retry_count(8),
        good.rnr_retry_count(8),
        good.initiator_depth(17),
        good.responder_depth(17),
        good.migration(MigrationState(0)),
        good.alternate(&Path::to(2), 3, 0, 14),
        good.mtu(Mtu::BYTES_256),
        good.send_psn(1),
        good.peer(9),
    ] {
        assert!(matches!(a.qp.modify(&bad), Err(Error::Hypercall { .. })));
        assert_eq!(a.qp.query()?, before);
    }
    a.qp.modify(&good)?;
    assert_eq!(a.qp.query()?.rnr_timer, 3);
    Ok(())
}
