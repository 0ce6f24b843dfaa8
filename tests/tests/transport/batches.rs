//! A batch that ends early has the same effect as its messages sent one at a time.

use std::num::NonZeroUsize;

use ehca_device::{Action, Fault, Kind, Subnet};
use ehca_driver::mmio::hypercall::{Opcode, PageSize, ResourceType, region_controls};
use ehca_driver::mmio::qpedmm::qpedx_hcr;
use ehca_driver::*;

use crate::support::*;

/// Runs `work` with full batches and with batches of one, and compares all that it and the status show.
fn assert_alike<T: PartialEq + std::fmt::Debug>(
    transport: Transport,
    work: impl Fn(&Subnet, &Side, &Side) -> Result<T>,
) -> Result<T> {
    let run = |limit| -> Result<_> {
        let builder = Bench::builder().transport(transport);
        let Bench { subnet, a, b, .. } = builder.mtu(Mtu::BYTES_256).build()?;
        subnet.limit_batches(limit);
        let outcome = work(&subnet, &a, &b)?;
        let view = |side: &Side| (completions(&side.cq), side.qp.query().ok());
        let seen = ([view(&a), view(&b)], subnet.status().to_string());
        Ok((outcome, seen, [a.buffer.to_vec(..), b.buffer.to_vec(..)]))
    };
    let (full, single) = (run(NonZeroUsize::MAX)?, run(NonZeroUsize::MIN)?);
    assert_eq!((&full.0, &full.1), (&single.0, &single.1));
    assert!(full.2 == single.2, "the memory differs");
    Ok(full.0)
}

fn connect(sender: &Qp, receiver: &Qp, settings: &Connection) -> Result<()> {
    sender.connect(&receiver.endpoint()?, settings)?;
    receiver.connect(&sender.endpoint()?, settings)
}

#[test]
fn a_batch_ends_where_the_turn_ends_or_a_completion_queue_overruns() -> Result<()> {
    for (transport, packets) in [Transport::Rc, Transport::Uc]
        .into_iter()
        .flat_map(|transport| (1..=9).map(move |packets| (transport, packets)))
    {
        // A small completion queue overruns with the larger number.
        for (sends, state) in [(20, QpState::RTS), (100, QpState::ERR)] {
            for small in 0..2 {
                let outcome = assert_alike(transport, |subnet, a, b| {
                    let options = QpOptions::default().transport(transport);
                    let options = options.send_depth(100).receive_depth(100);
                    let make = |index: usize| {
                        let side = [a, b][index];
                        let cq = (side.context).create_cq(if index == small { 1 } else { 200 })?;
                        side.pd.create_qp(&cq, &cq, &options)
                    };
                    let qps = [make(0)?, make(1)?];
                    connect(&qps[0], &qps[1], &Connection::default().mtu(Mtu(1)))?;
                    for id in 0..sends {
                        qps[1].post_receive(id, &[b.buffer.sge(..)])?;
                        qps[0].post(Work::send(a.buffer.sge(..256 * packets)))?;
                    }
                    subnet.settle();
                    Ok((qps[small].state()?, [qps[0].query()?, qps[1].query()?]))
                })?;
                assert_eq!(outcome.0, state, "{sends} sends of {packets} packets");
            }
        }
    }
    Ok(())
}

/// Posts six sends, of which the fourth has `bad` for its data, and gives how they end.
fn fail_the_fourth(a: &Side, b: &Side, bad: Sge) -> Result<Vec<Status>> {
    scribble(&a.buffer, 600, 1);
    for id in 0..6 {
        b.qp.post_receive(id, &[b.buffer.sge(1000 * id as usize..)])?;
    }
    let data = |id| if id == 3 { bad } else { a.buffer.sge(..600) };
    a.qp.post_all((0..6).map(|id| a.send(data(id)).id(id)))?;
    Ok(outcomes(&a.cq).into_iter().map(|done| done.1).collect())
}

#[test]
fn nothing_after_a_bad_key_or_unreadable_data_is_sent() -> Result<()> {
    let mut expected = vec![Status::SUCCESS; 3];
    expected.extend([Status::LOCAL_PROTECTION, Status::FLUSHED, Status::FLUSHED]);
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        let with_a_bad_key =
            |_: &Subnet, a: &Side, b: &Side| fail_the_fourth(a, b, with_bad_key(a));
        assert_eq!(assert_alike(transport, with_a_bad_key)?, expected);

        let with_lost_memory = |_: &Subnet, a: &Side, b: &Side| {
            // A direct region is not checked until it is used.
            let (address, length, unmapped) = (0x1000, 8, 1 << 50);
            let controls = region_controls::PAGE_SIZE.put(PageSize::DIRECT.0.into());
            let (kind, pd) = (ResourceType::MR.0.into(), a.pd.number().into());
            let args = [kind, address, length.into(), controls, pd, unmapped];
            let key = call(&a.context, Opcode::H_ALLOC_RESOURCE, &args).1[2] as u32;
            fail_the_fourth(
                a,
                b,
                Sge {
                    address,
                    length,
                    key,
                },
            )
        };
        assert_eq!(assert_alike(transport, with_lost_memory)?, expected);
    }
    Ok(())
}

#[test]
fn a_mistake_in_strict_mode_halts_the_receiver_within_a_batch() -> Result<()> {
    let received = assert_alike(Transport::Rc, |subnet, a, b| {
        subnet.set_strict(true);
        for id in 0..6 {
            let sge = if id == 2 {
                with_bad_key(b)
            } else {
                b.buffer.sge(..8)
            };
            b.qp.post_receive(id, &[sge])?;
        }
        a.qp.post_all([Work::send(a.buffer.sge(..8)); 6])?;
        let received = outcomes(&b.cq);
        assert!(subnet.status().adapters[1].halted);
        Ok(received)
    });
    assert_eq!(received?, [(0, Status::SUCCESS), (1, Status::SUCCESS)]);
    Ok(())
}

#[test]
fn a_receiver_that_holds_a_repeated_read_answers_alike() -> Result<()> {
    let completed = assert_alike(Transport::Rc, |subnet, a, b| {
        for kind in [Kind::ReadResponse, Kind::Acknowledge] {
            subnet.inject(Fault::new(Action::Drop).kind(kind)).unwrap();
        }
        let (local, remote) = (a.buffer.sge(..8), b.buffer.remote(0));
        a.qp.post_all([Work::write(local, remote), Work::read(local, remote).id(1)])?;
        subnet.settle();
        subnet.clear_faults();
        (b.qp.page()).set(qpedx_hcr::OFFSET, qpedx_hcr::HOLD_READS, 1)?;
        subnet.advance(SECOND / 10);
        (b.qp.page()).set(qpedx_hcr::OFFSET, qpedx_hcr::HOLD_READS, 0)?;
        Ok(outcomes(&a.cq))
    })?;
    assert_eq!(completed, [(0, Status::SUCCESS), (1, Status::SUCCESS)]);
    Ok(())
}
