//! Regions, windows and the memory under them.

use ehca_driver::mmio::hypercall::PageSize;
use ehca_driver::*;

use crate::{clean, each_way, pattern};

#[test]
fn every_kind_of_paging_holds_the_same_bytes() {
    // One page more than a single registration call takes, and a ragged end.
    const SIZE: usize = 513 * 4096 - 5;
    let sizes = [PageSize::SIZE_4K, PageSize::SIZE_64K, PageSize::SIZE_1M];
    let data = pattern(SIZE - 7);
    for paging in sizes
        .map(Paging::Pages)
        .into_iter()
        .chain([Paging::Direct, Paging::Shuffled(1)])
    {
        clean(
            Bench::builder().buffer_size(SIZE),
            |Bench { a, b, .. }| {
                let target = b.pd.allocate_with(SIZE, Rights::all(), paging)?;
                a.buffer.write(0, &data);
                a.qp.post(Work::write(a.buffer.sge(..data.len()), target.remote(7)))?;
                a.cq.wait()?.ok()?;
                assert!(target.to_vec(7..) == data, "{paging:?}");
                b.buffer.copy_from(&target, 5..);
                assert!(b.buffer.to_vec(7..) == data, "{paging:?}");
                assert_eq!(target.as_ptr().is_none(), paging == Paging::Shuffled(1));
                Ok(())
            },
        );
    }
}

#[test]
fn ordinary_memory_can_be_registered() {
    each_way(Bench::builder(), |Bench { a, b, .. }| {
        let mut heap = pattern(10_000);
        let start = heap[1..].as_mut_ptr();
        // SAFETY: `heap` is left alone until the region is dropped.
        let region = unsafe { b.pd.register(start, 9_999, start as u64, Rights::all())? };
        a.qp.post_all([
            Work::read(a.buffer.sge(..9_999), region.remote(0)),
            Work::write(Data::Inline(b"end"), region.remote(9_996)).fenced(true),
        ])?;
        a.cq.wait()?.ok()?;
        a.cq.wait()?.ok()?;
        drop(region);
        assert!(a.buffer.to_vec(..9_999) == pattern(10_000)[1..]);
        assert_eq!(&heap[9_997..], b"end");
        Ok(())
    });
}

#[test]
fn a_shared_region_has_its_own_rights_and_outlives_its_parent() {
    let Bench { a, b, .. } = Bench::new().unwrap();
    b.buffer.write(0, b"kept");
    let shared = b.buffer.try_share(&b.pd, Rights::REMOTE_READ).unwrap();
    drop(b.buffer);
    let piece = a.buffer.sge(..4);
    (a.qp.post_all([
        Work::read(piece, shared.remote(0)),
        Work::write(piece, shared.remote(0)),
    ]))
    .unwrap();
    assert_eq!(a.cq.wait().unwrap().status, Status::SUCCESS);
    assert_eq!(a.buffer.to_vec(..4), b"kept");
    assert_eq!(a.cq.wait().unwrap().status, Status::REMOTE_ACCESS);
}

#[test]
fn a_window_grants_and_revokes() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let private =
        b.pd.allocate_with(4096, Rights::LOCAL_WRITE | Rights::BIND, Paging::default())?;
    let window = b.pd.create_window()?;
    let address = private.address() + 100;
    // Often enough for the key's low byte to wrap.
    for _ in 0..300 {
        b.qp.post(Work::bind(
            &window,
            &private,
            address,
            2,
            Rights::REMOTE_WRITE,
        ))?;
        assert_eq!(b.cq.wait()?.ok()?.operation, Operation::BIND_MW);
    }
    let write = Work::write(
        Data::Inline(b"in"),
        Remote {
            address,
            key: window.key(),
        },
    );
    a.qp.post(write)?;
    a.cq.wait()?.ok()?;
    assert_eq!(private.to_vec(100..102), b"in");

    b.qp.post(Work::bind(&window, &private, 0, 0, Rights::empty()))?;
    b.cq.wait()?.ok()?;
    let regions = b.context.query_adapter()?.cur_mr.get();
    drop(private);
    assert_eq!(b.context.query_adapter()?.cur_mr.get(), regions - 1);
    assert!(b.context.adapter().unwrap().mistakes().is_empty());
    a.qp.post(write)?;
    assert_eq!(a.cq.wait()?.status, Status::REMOTE_ACCESS);
    Ok(())
}

#[test]
fn a_window_outlasts_binds_that_take_no_effect() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let (window, address) = (b.pd.create_window()?, b.buffer.address());
    let bind = |length| Work::bind(&window, &b.buffer, address, length, Rights::REMOTE_WRITE);

    b.qp.post(bind(u32::MAX))?;
    assert_eq!(b.cq.wait()?.status, Status::BIND_ERROR);
    b.qp.modify(&Modify::to(QpState::RESET))?;
    b.qp.connect(&a.qp.endpoint()?, &Connection::default())?;
    b.qp.post(bind(1))?;
    b.cq.wait()?.ok()?;

    b.qp.sends()?.push(bind(1))?;
    // Several at once, and often enough for the ring to wrap.
    for _ in 0..50 {
        b.qp.post_all([bind(1), bind(0), bind(2)])?;
        (0..3).try_for_each(|_| b.cq.wait()?.ok().map(drop))?;
    }
    let key = window.key();
    a.qp.post(Work::write(Data::Inline(b"in"), Remote { address, key }))?;
    a.cq.wait()?.ok()?;
    assert_eq!(b.buffer.to_vec(..2), b"in");
    Ok(())
}

#[test]
fn a_bound_window_keeps_its_region() {
    clean(Bench::builder(), |Bench { b, .. }| {
        let (region, window) = (b.pd.allocate(64)?, b.pd.create_window()?);
        b.qp.post(Work::bind(
            &window,
            &region,
            region.address(),
            64,
            Rights::all(),
        ))?;
        b.cq.wait()?.ok()?;
        drop(region);
        assert_eq!(b.context.query_adapter()?.cur_mr, 2);
        drop(window);
        assert_eq!(b.context.query_adapter()?.cur_mr, 1);
        Ok(())
    });
}

#[test]
fn memory_comes_back_zeroed_and_never_overlaps() {
    clean(Bench::builder(), |Bench { a, .. }| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut live: Vec<(Dma, Vec<u8>)> = Vec::new();
        for round in 0..400 {
            let scale = random.u32(1..16);
            let size = random.usize(1..1 << scale);
            let block = a.context.allocate_dma(size)?;
            let mut bytes = vec![1; size];
            block.read(0, &mut bytes);
            assert!(bytes == vec![0; size]);
            assert_eq!(
                block.address(0) % size.next_power_of_two().min(4096) as u64,
                0
            );
            bytes.fill(round as u8 | 1);
            block.write(0, &bytes);
            live.push((block, bytes));
            if random.bool() {
                let (block, expected) = live.swap_remove(random.usize(..live.len()));
                let mut found = vec![0; expected.len()];
                block.read(0, &mut found);
                assert!(found == expected);
            }
        }
        Ok(())
    });
}

#[test]
fn impossible_sizes_are_refused_before_the_adapter_sees_them() {
    clean(Bench::builder(), |Bench { a, b, .. }| {
        let qp = |options: QpOptions| a.pd.create_qp(&a.cq, &a.cq, &options).err();
        let refusals = [
            a.pd.allocate(0).err(),
            a.pd.allocate(usize::MAX).err(),
            a.pd.allocate_with(1, Rights::REMOTE_WRITE, Paging::default())
                .err(),
            a.context.create_cq(0).err(),
            a.context.create_cq(u32::MAX).err(),
            a.pd.create_srq(u32::MAX, 1).err(),
            a.pd.create_srq(1, 5).err(),
            qp(QpOptions::default().send_depth(u32::MAX)),
            qp(QpOptions::default().inline(u32::MAX)),
            qp(QpOptions::default().transport(Transport::Ud).send_sges(251)),
            a.pd.create_qp(&a.cq, &b.cq, &QpOptions::default()).err(),
            a.context.query_port(3).err(),
            a.context.gid(1, 200).err(),
            a.qp.page().load(4096).err(),
        ];
        for (index, refusal) in refusals.into_iter().enumerate() {
            assert!(
                matches!(refusal, Some(Error::Invalid(_))),
                "{index}: {refusal:?}"
            );
        }
        let most = a.context.query_adapter()?.max_wqes_wq.get();
        let deepest = QpOptions::default().send_depth(most).receive_sges(252);
        let capacity = a.pd.create_qp(&a.cq, &a.cq, &deepest)?.capacity();
        assert!(capacity.send_depth >= most && capacity.receive_sges == 252);
        Ok(())
    });
}
