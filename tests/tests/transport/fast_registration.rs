//! Fast regions, type 2 windows and invalidation.

use std::time::Duration;

use ehca_device::{Action, Fault, Kind};
use ehca_driver::mmio::hypercall::{Opcode, ReturnCode};
use ehca_driver::mmio::qpedmm::qpedx_hcr;
use ehca_driver::*;

use crate::support::*;

const OPEN: Rights = Rights::all().difference(Rights::BIND);
const OK: Status = Status::SUCCESS;

fn builder() -> BenchBuilder {
    (Bench::builder().buffer_size(1 << 16)).paging(Paging::Shuffled(1))
}

fn last_mistake(side: &Side) -> String {
    let mistakes = side.context.adapter().unwrap().mistakes();
    mistakes.last().unwrap().to_string()
}

#[test]
fn a_storage_command_registers_transfers_and_is_invalidated_by_its_reply() -> Result<()> {
    for paging in [Paging::Shuffled(2), Paging::default(), Paging::Direct] {
        let bench = builder().paging(paging).mtu(Mtu::BYTES_256).build()?;
        let (Bench { a, b, .. }, data) = (&bench, scribble(&bench.b.buffer, 20_000, 3));
        let fast = a.pd.create_fast_region(&a.buffer)?;
        // A reply of one packet, and one of three.
        for (start, reply) in [(4095, 16), (30_001, 600)] {
            let mapping = fast.map(start..start + 20_000, 0xabcd_0000_0007, OPEN)?;
            assert_eq!(attempt(a, Work::fast_register(&mapping)), OK);
            assert_eq!(
                attempt(b, Work::write(b.buffer.sge(..20_000), mapping.remote(0))),
                OK
            );
            a.qp.post_receive(5, &[a.buffer.sge(..1000)])?;
            let send = Work::send(b.buffer.sge(..reply)).invalidating(mapping.key());
            assert_eq!(attempt(b, send), OK);
            let done = a.cq.wait()?.ok()?;
            assert_eq!(
                (done.invalidated, done.immediate),
                (Some(mapping.key()), None)
            );
            assert_eq!(a.buffer.to_vec(start..start + 20_000), data);
            assert_eq!(a.buffer.to_vec(start + 20_000..start + 20_001), [0]);
        }
        assert!(bench.mistakes().is_empty());
    }
    Ok(())
}

#[test]
fn key_changes_do_not_wait_for_acknowledgements_and_complete_in_order() -> Result<()> {
    let Bench { subnet, a, b, .. } = builder().build()?;
    let fast = a.pd.create_fast_region(&a.buffer)?;
    let data = scribble(&a.buffer, 64, 1);
    let [unused, used] = [fast.map(..8, 0, OPEN)?, fast.map(8..64, 0, OPEN)?];
    let late = Fault::new(Action::Delay(Duration::from_millis(10))).kind(Kind::Acknowledge);
    subnet.inject(late).unwrap();
    a.qp.post_all([
        Work::write(a.buffer.sge(..8), b.buffer.remote(0)).id(1),
        Work::fast_register(&unused).id(2),
        Work::invalidate(unused.key()).id(3),
        Work::fast_register(&used).id(4),
        Work::write(used.sge(..), b.buffer.remote(8)).id(5),
    ])?;
    subnet.advance(Duration::from_millis(1));
    assert_eq!((b.buffer.to_vec(..64), a.cq.poll()?), (data, None));
    assert_eq!(outcomes(&a.cq), [1, 2, 3, 4, 5].map(|id| (id, OK)));
    Ok(())
}

#[test]
fn a_retransmission_repeats_no_key_change_and_cannot_use_a_key_that_has_gone() -> Result<()> {
    for (is_fenced, expected) in [
        (true, [OK; 4]),
        (false, [OK, OK, Status::LOCAL_PROTECTION, Status::FLUSHED]),
    ] {
        let Bench { subnet, a, b, .. } = builder().build()?;
        let fast = a.pd.create_fast_region(&a.buffer)?;
        let mapping = fast.map(..8, 0, OPEN)?;
        subnet.inject(Fault::new(Action::Drop).nth(1)).unwrap();
        a.qp.post_all([
            Work::write(a.buffer.sge(..8), b.buffer.remote(0)),
            Work::fast_register(&mapping),
            Work::write(mapping.sge(..), b.buffer.remote(8)),
            Work::invalidate(mapping.key()).fenced(is_fenced),
        ])?;
        assert_eq!(outcomes(&a.cq), expected.map(|status| (0, status)));
    }
    Ok(())
}

#[test]
fn an_invalidated_key_grants_nothing_to_a_held_read() -> Result<()> {
    let Bench { subnet, a, b, .. } = builder().timeout(0).build()?;
    scribble(&b.buffer, 64, 1);
    let fast = b.pd.create_fast_region(&b.buffer)?;
    let mapping = fast.map(..64, 0, OPEN)?;
    assert_eq!(attempt(&b, Work::fast_register(&mapping)), OK);
    (b.qp.page()).store(qpedx_hcr::OFFSET, qpedx_hcr::HOLD_READS.mask())?;
    a.qp.post(Work::read(a.buffer.sge(..64), mapping.remote(0)))?;
    subnet.settle();
    assert_eq!(attempt(&b, Work::invalidate(mapping.key())), OK);
    b.qp.page().store(qpedx_hcr::OFFSET, 0)?;
    assert_eq!(outcomes(&a.cq), [(0, Status::REMOTE_ACCESS)]);
    assert!(is_untouched(&a.buffer));
    Ok(())
}

#[test]
fn a_duplicate_read_of_a_key_that_has_gone_fails_only_a_requester_that_waits() -> Result<()> {
    for is_waiting in [false, true] {
        let Bench { subnet, a, b, .. } = builder().build()?;
        let data = scribble(&b.buffer, 64, 1);
        let fast = b.pd.create_fast_region(&b.buffer)?;
        let mapping = fast.map(..64, 0, OPEN)?;
        assert_eq!(attempt(&b, Work::fast_register(&mapping)), OK);
        let lost = Fault::new(Action::Drop).kind(Kind::ReadResponse);
        let fault = is_waiting.then(|| subnet.inject(lost.limit(1)).unwrap());
        a.qp.post(Work::read(a.buffer.sge(..64), mapping.remote(0)))?;
        subnet.advance(Duration::from_millis(1));
        assert_eq!(attempt(&b, Work::invalidate(mapping.key())), OK);
        if let Some(fault) = fault {
            assert_eq!(outcomes(&a.cq), [(0, Status::REMOTE_ACCESS)]);
            assert!(is_untouched(&a.buffer) && subnet.fired(fault) == 1);
            continue;
        }
        let (tap, mut again) = (Tap::on(&subnet), forged(&a, &b, Kind::ReadRequest));
        (again.address, again.rkey, again.dma_length) = (0, mapping.key(), 64);
        subnet.inject_packet(&encoded(&again, 0));
        assert!(tap.packets(&subnet).iter().all(|it| it.length == 0));
        assert_eq!(
            (outcomes(&a.cq), a.buffer.to_vec(..64)),
            (vec![(0, OK)], data)
        );
        exchange(&a, &b);
    }
    Ok(())
}

#[test]
fn a_mapping_grants_only_its_range_its_rights_and_its_latest_key() -> Result<()> {
    for case in 0..4 {
        let Bench { a, b, .. } = builder().build()?;
        scribble(&a.buffer, 64, 1);
        let fast = b.pd.create_fast_region(&b.buffer)?;
        let rights = if case == 0 { Rights::REMOTE_READ } else { OPEN };
        let [old, new] = [fast.map(..64, 0, OPEN)?, fast.map(..64, 0, rights)?];
        let changes = [
            Work::fast_register(&old),
            Work::invalidate(old.key()),
            Work::fast_register(&new),
        ];
        b.qp.post_all(changes.into_iter().take(if case == 3 { 2 } else { 3 }))?;
        completions(&b.cq);
        let target = [new.remote(0), new.remote(57), old.remote(0), old.remote(0)][case];
        let status = attempt(&a, Work::write(a.buffer.sge(..8), target));
        assert_eq!(status, Status::REMOTE_ACCESS, "case {case}");
        assert!(is_untouched(&b.buffer));
    }
    Ok(())
}

#[test]
fn a_bad_key_change_fails_in_its_turn_and_is_explained() -> Result<()> {
    let rules = [
        "valid already",
        "stale",
        "names no fast region",
        "protection domain",
        "privileged",
    ];
    for (case, rule) in rules.into_iter().enumerate() {
        let queues = QpOptions::default().privileged(case != 4);
        let Bench { a, b, .. } = builder().queues(queues).build()?;
        let fast = a.pd.create_fast_region(&a.buffer)?;
        let foreign = a.context.create_pd().create_fast_region(&a.buffer)?;
        let [own, foreign] = [fast.map(.., 0, OPEN)?, foreign.map(.., 0, OPEN)?];
        if case != 4 {
            assert_eq!(attempt(&a, Work::fast_register(&own)), OK);
        }
        let bad = [
            Work::fast_register(&own),
            Work::invalidate(own.key() ^ 1),
            Work::invalidate(a.buffer.lkey()),
            Work::fast_register(&foreign),
            Work::fast_register(&own),
        ][case];
        let write = Work::write(a.buffer.sge(..8), b.buffer.remote(0));
        a.qp.post_all([write.id(1), bad.id(2), write.id(3)])?;
        assert_eq!(
            outcomes(&a.cq),
            [(1, OK), (2, Status::BIND_ERROR), (3, Status::FLUSHED)]
        );
        assert!(last_mistake(&a).contains(rule), "{}", last_mistake(&a));
    }
    Ok(())
}

#[test]
fn a_peer_can_invalidate_only_a_valid_key_with_a_remote_right() -> Result<()> {
    for case in 0..3 {
        let Bench { a, b, .. } = builder().build()?;
        let fast = b.pd.create_fast_region(&b.buffer)?;
        let rights = if case == 0 { Rights::LOCAL_WRITE } else { OPEN };
        let mapping = fast.map(.., 0, rights)?;
        assert_eq!(attempt(&b, Work::fast_register(&mapping)), OK);
        if case == 1 {
            // A driver may invalidate twice, though its peer may not.
            b.qp.post_all([Work::invalidate(mapping.key()); 2])?;
            assert_eq!(outcomes(&b.cq), [(0, OK); 2]);
        }
        let key = if case == 2 {
            b.buffer.rkey()
        } else {
            mapping.key()
        };
        b.qp.post_receive(7, &[b.buffer.sge(..)])?;
        let send = Work::send(a.buffer.sge(..8)).invalidating(key);
        assert_eq!(attempt(&a, send), Status::REMOTE_ACCESS);
        assert_eq!(outcomes(&b.cq), [(7, Status::RECEIVE_ACCESS)]);
        assert!(b.context.adapter().unwrap().mistakes().is_empty());
    }
    Ok(())
}

#[test]
fn a_type_2_window_serves_one_queue_pair_and_ends_with_it() -> Result<()> {
    let Bench { a, b, .. } = builder().build()?;
    let (near, far) = builder().pair(&a.context, &b.context)?;
    let other = b.pd.create_qp(&b.cq, &b.cq, &QpOptions::default())?;
    near.qp.modify(&Modify::to(QpState::RESET))?;
    near.qp
        .connect(&other.endpoint()?, &Connection::default())?;
    other.connect(&near.qp.endpoint()?, &Connection::default())?;
    drop(far);

    let (window, memory) = (b.pd.create_type_2_window()?, b.pd.allocate(4096)?);
    let data = scribble(&memory, 108, 1);
    let grant = window.grant(
        0x5a,
        &memory,
        memory.address() + 100,
        8,
        Rights::REMOTE_READ,
    )?;
    let grant = grant.zero_based();
    let refusal = near.qp.post(Work::bind_type_2(&grant)).unwrap_err();
    assert!(refusal.to_string().contains("different adapters"));
    other.post(Work::bind_type_2(&grant))?;
    assert_eq!(b.cq.wait()?.ok()?.operation, Operation::BIND_TYPE_2);
    // The binding keeps the memory.
    drop(memory);
    assert_eq!(
        attempt(&near, Work::read(near.buffer.sge(..8), grant.remote(0))),
        OK
    );
    assert_eq!(near.buffer.to_vec(..8), data[100..]);

    drop(other);
    let again = window.grant(0x5b, &b.buffer, b.buffer.address(), 8, Rights::REMOTE_READ)?;
    let (far, near) = (
        b.pd.create_qp(&b.cq, &b.cq, &QpOptions::default())?,
        &near.qp,
    );
    near.modify(&Modify::to(QpState::RESET))?;
    far.connect(&near.endpoint()?, &Connection::default())?;
    far.post(Work::bind_type_2(&again))?;
    b.cq.wait()?.ok()?;
    let elsewhere = Work::read(a.buffer.sge(..8), again.remote(0));
    assert_eq!(attempt(&a, elsewhere), Status::REMOTE_ACCESS);
    Ok(())
}

#[test]
fn a_stock_adapter_has_none_of_it() -> Result<()> {
    let Bench { subnet, a, b, .. } = builder().features(Features::empty()).build()?;
    assert!(a.pd.create_fast_region(&a.buffer).is_err() && a.pd.create_type_2_window().is_err());
    assert!(a.qp.post(Work::invalidate(0)).is_err() && a.cq.resize(10).is_err());
    let resize = call(&a.context, Opcode::H_RESIZE_CQ, &[a.cq.handle(); 2]);
    assert_eq!(resize.0, ReturnCode::H_FUNCTION);

    b.qp.post_receive(7, &[b.buffer.sge(..)])?;
    let mut send = forged(&a, &b, Kind::Send);
    send.invalidate = Some(b.buffer.rkey());
    subnet.inject_packet(&encoded(&send, 8));
    assert_eq!(outcomes(&b.cq), [(7, Status::RECEIVE_OPERATION)]);
    Ok(())
}

#[test]
fn a_fast_region_has_1_to_512_pages_and_takes_none_by_hypercall() -> Result<()> {
    let Bench { a, .. } = builder().build()?;
    let allocate = |pages| {
        call(
            &a.context,
            Opcode::H_ALLOC_RESOURCE,
            &[5, 0, pages, 0x81 << 56, 1],
        )
    };
    for pages in [0, 513, u64::MAX] {
        assert_eq!(allocate(pages).0, ReturnCode::H_MLENGTH_PARM);
    }
    let (code, [handle, ..]) = allocate(512);
    assert_eq!(code, ReturnCode::H_SUCCESS);
    for (opcode, args, expected) in [
        (
            Opcode::H_REGISTER_RPAGES,
            [0, handle, 0, 1],
            ReturnCode::H_TABLE_FULL,
        ),
        (
            Opcode::H_REGISTER_SMR,
            [handle, 0, 0, 1],
            ReturnCode::H_RH_PARM,
        ),
        (
            Opcode::H_REREGISTER_PMR,
            [handle, 0, 0, 1],
            ReturnCode::H_RH_PARM,
        ),
        (
            Opcode::H_FREE_RESOURCE,
            [handle, 0, 0, 0],
            ReturnCode::H_SUCCESS,
        ),
    ] {
        assert_eq!(call(&a.context, opcode, &args).0, expected);
    }
    Ok(())
}
