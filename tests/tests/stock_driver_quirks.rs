//! Where IBM's driver, run in a guest, disagreed with the emulator. These tests need no guest.

use std::time::Duration;

use ehca_device::{Action, Bar, Fault};
use ehca_driver::*;
use ehca_mmio::bar0::quirks;
use ehca_mmio::cqtemm::cqx_feca;
use ehca_mmio::hypercall::Opcode;
use ehca_mmio::qptemm::{qpx_rqa, qpx_rqc, qpx_sqa};

fn stock(transport: Transport) -> Result<Bench> {
    let builder = Bench::builder().features(Features::empty());
    builder.transport(transport).build()
}

/// RDS waits for solicited completions, and the driver drops the flag that asks for one.
#[test]
fn solicit_all_wakes_a_receiver_that_waits_for_solicited_messages() -> Result<()> {
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        let bench = stock(transport)?;
        let Bench { a, b, subnet, .. } = &bench;
        let wakes = |work: Work| {
            b.qp.post_receive(0, &[b.buffer.sge(..)])?;
            b.cq.arm(Notify::Solicited)?;
            a.qp.post(work)?;
            subnet.settle();
            b.cq.wait()?.ok()?;
            Ok::<_, Error>(b.context.next_event()? == Some(Event::Completion { cq: b.cq.id() }))
        };
        assert!(!wakes(a.send(a.buffer.sge(..100)))?);

        let (sender, all) = (a.context.adapter().unwrap(), quirks::SOLICIT_ALL.mask());
        sender.store(Bar::Control, quirks::OFFSET, all);
        assert_eq!(sender.load(Bar::Control, quirks::OFFSET), all);
        assert!(wakes(a.send(a.buffer.sge(..100)))?);
        if transport != Transport::Ud {
            let long = || a.buffer.sge(..40_000);
            assert!(wakes(Work::send(long()))?);
            assert!(wakes(Work::write(long(), b.buffer.remote(0)).immediate(7))?);
        }
        assert_eq!(bench.mistakes(), []);

        sender.reset();
        assert_eq!(sender.load(Bar::Control, quirks::OFFSET), 0);
    }
    Ok(())
}

/// An RC queue pair with a completion queue for each direction, as RDS has, and a receive waiting.
fn with_two_cqs(side: &Side, quirks: u64) -> Result<Qp> {
    let context = &side.context;
    (context.adapter().unwrap()).store(Bar::Control, quirks::OFFSET, quirks);
    let [sends, receives] = [context.create_cq(16)?, context.create_cq(16)?];
    let qp = (side.qp.pd()).create_qp(&sends, &receives, &QpOptions::default())?;
    qp.connect(&qp.endpoint()?, &Connection::default())?;
    qp.post_receive(0, &[side.buffer.sge(..)])?;
    Ok(qp)
}

/// The completion queues that raise an event in the next minute.
fn woken(subnet: &Subnet, qp: &Qp) -> Result<Vec<u32>> {
    qp.send_cq().arm(Notify::Any)?;
    qp.receive_cq().arm(Notify::Solicited)?;
    subnet.advance(Duration::from_secs(60));
    let mut queues = Vec::new();
    while let Some(event) = qp.context().next_event()? {
        if let Event::Completion { cq } = event {
            queues.push(cq);
        }
    }
    Ok(queues)
}

/// RDS closes a connection by moving it to ERR and sleeping until its receives have been flushed. The
/// driver flushes only when polled, and RDS does not survive an event that comes after that.
#[test]
fn wake_to_flush_raises_one_event_after_a_move_to_error() -> Result<()> {
    for quirks in [0, quirks::WAKE_TO_FLUSH.mask()] {
        let Bench { a, subnet, .. } = &stock(Transport::Rc)?;
        let qp = with_two_cqs(a, quirks)?;
        qp.modify(&Modify::to(QpState::ERR))?;
        let args = [a.context.handle(), 4, qp.handle(), 0, 0, 0, 0, 0, 0];
        a.context.hypercall(Opcode::H_DISABLE_AND_GETC, args)?;
        let wanted = (quirks != 0).then(|| qp.receive_cq().id());
        assert_eq!(woken(subnet, &qp)?, wanted.as_slice());
        assert_eq!(woken(subnet, &qp)?, [0; 0]);
    }
    Ok(())
}

#[test]
fn wake_to_flush_raises_one_event_once_a_failed_send_has_been_polled() -> Result<()> {
    for quirks in [0, quirks::WAKE_TO_FLUSH.mask()] {
        let Bench { a, subnet, .. } = &stock(Transport::Rc)?;
        let qp = with_two_cqs(a, quirks)?;
        subnet.inject(Fault::new(Action::Drop)).unwrap();
        qp.post(Work::send(a.buffer.sge(..8)))?;
        assert_eq!(woken(subnet, &qp)?, [qp.send_cq().id()]);
        // This is all that the adapter sees of a poll.
        qp.send_cq().page().store(cqx_feca::OFFSET, 1)?;
        let wanted = (quirks != 0).then(|| qp.receive_cq().id());
        assert_eq!(woken(subnet, &qp)?, wanted.as_slice());
        assert_eq!(woken(subnet, &qp)?, [0; 0]);
    }
    Ok(())
}

/// The error's interrupt can come between two posts of one RDS message, and RDS then waits for the second.
#[test]
fn wake_to_flush_raises_one_event_for_work_posted_after_the_last_poll() -> Result<()> {
    for quirks in [0, quirks::WAKE_TO_FLUSH.mask()] {
        let Bench { a, subnet, .. } = &stock(Transport::Rc)?;
        let qp = with_two_cqs(a, quirks)?;
        let after_ringing = |doorbell| {
            qp.page().store(doorbell, 1)?;
            woken(subnet, &qp)
        };
        subnet.inject(Fault::new(Action::Drop)).unwrap();
        qp.post(Work::send(a.buffer.sge(..8)))?;
        woken(subnet, &qp)?;
        woken(subnet, &qp)?;
        // The poll that takes the error completion will flush this one.
        assert_eq!(after_ringing(qpx_sqa::OFFSET)?, [0; 0]);

        qp.send_cq().page().store(cqx_feca::OFFSET, 1)?;
        woken(subnet, &qp)?;
        assert_eq!(woken(subnet, &qp)?, [0; 0]);
        for (doorbell, cq) in [
            (qpx_sqa::OFFSET, qp.send_cq()),
            (qpx_rqa::OFFSET, qp.receive_cq()),
        ] {
            let wanted = (quirks != 0).then(|| cq.id());
            assert_eq!(after_ringing(doorbell)?, wanted.as_slice());
            assert_eq!(woken(subnet, &qp)?, [0; 0]);
        }
    }
    Ok(())
}

/// The port may become active while the driver is still posting its first management receives.
#[test]
fn repeated_receives_counts_each_management_receive_once() -> Result<()> {
    for (early, late) in [(5, 0), (2, 3), (0, 5)] {
        let bench = stock(Transport::Ud)?;
        let context = &bench.a.context;
        let adapter = context.adapter().unwrap();
        let mask = quirks::REPEATED_RECEIVES.mask();
        adapter.store(Bar::Control, quirks::OFFSET, mask);
        let qp1 = context.qp1(1)?;
        let (cq, options) = (qp1.send_cq(), QpOptions::default().transport(Transport::Ud));
        let qp0 = qp1.pd().create_qp(cq, cq, &options)?;
        // Any other queue pair may ring for several new receives at once.
        let other = (&bench.a.qp, 2 * late + early);
        for (qp, wanted) in [(&qp0, early + late), (qp1, early + late), other] {
            let ring = |count| qp.page().store(qpx_rqa::OFFSET, count);
            qp.modify(&Modify::to(QpState::RESET))?;
            (0..early).try_for_each(|_| ring(1))?;
            qp.start_datagrams(&Connection::default())?;
            (0..late).try_for_each(|_| ring(1))?;
            ring(early + late)?;
            assert_eq!(qp.page().load(qpx_rqc::OFFSET)?, wanted);
            ring(5)?;
            assert_eq!(qp.page().load(qpx_rqc::OFFSET)?, wanted + 5);
        }
        assert_eq!(bench.mistakes(), []);
    }
    Ok(())
}
