//! What safe code cannot do, and what the first release's calls still do.

use std::thread;

use ehca_driver::mmio::cqtemm::{cqx_ep, cqx_n1};
use ehca_driver::mmio::hypercall::{Opcode, ReturnCode};
use ehca_driver::mmio::qpedmm::{qpedx_aph, qpedx_hcr, qpedx_phh};
use ehca_driver::{Bench, Error, Paging, Region, Result, Rights, Status, Work};

fn is_refused<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Invalid(_)))
}

#[test]
fn a_field_cannot_be_set_in_another_register() -> Result<()> {
    let Bench { a, .. } = Bench::new()?;
    let (page, before) = (a.qp.page(), a.qp.page().read::<qpedx_phh::Value>()?);
    assert!(is_refused(page.set(
        qpedx_phh::OFFSET,
        qpedx_hcr::HOLD_READS,
        1
    )));
    assert!(is_refused(
        page.get(qpedx_phh::OFFSET, qpedx_hcr::HOLD_READS)
    ));
    assert_eq!(page.read::<qpedx_phh::Value>()?, before);
    // These two have the same bit.
    assert!(is_refused(a.cq.page().set(cqx_ep::OFFSET, cqx_n1::ARM, 1)));

    // Nor on another kind of page, where its offset is some other register's.
    assert!(is_refused(page.set(cqx_n1::OFFSET, cqx_n1::ARM, 1)));
    assert!(is_refused(page.set_field(cqx_n1::Value::ARM, 1)));
    assert!(is_refused(a.cq.page().write(qpedx_phh::Value(1))));

    // Registers of one shape share their fields.
    page.set(qpedx_aph::OFFSET, qpedx_phh::HOP_LIMIT, 9)?;
    assert_eq!(page.field(qpedx_aph::Value::HOP_LIMIT)?, 9);
    assert!(a.context.adapter().unwrap().mistakes().is_empty());
    Ok(())
}

#[test]
fn memory_that_was_lent_for_reading_cannot_become_writable() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let constant = *b"constant";
    let rights = Rights::REMOTE_READ | Rights::BIND;
    // SAFETY: the adapter gets no right to write it, and it outlives the regions.
    let region = unsafe { b.pd.register(constant.as_ptr().cast_mut(), 8, 0, rights) }?;
    let shared = region.try_share(&b.pd, rights)?;
    for region in [&region, &shared] {
        for rights in [
            Rights::LOCAL_WRITE,
            Rights::REMOTE_WRITE,
            Rights::REMOTE_ATOMIC,
            Rights::all(),
        ] {
            assert!(is_refused(region.try_share(&b.pd, rights)), "{rights:?}");
        }
    }
    a.qp.post(Work::read(a.buffer.sge(..8), shared.remote(0)))?;
    a.cq.wait()?.ok()?;
    assert_eq!(a.buffer.to_vec(..8), constant);

    let window = b.pd.create_window()?;
    b.qp.post(Work::bind(&window, &region, 0, 8, Rights::REMOTE_WRITE))?;
    assert_eq!(b.cq.wait()?.status, Status::BIND_ERROR);
    Ok(())
}

#[test]
fn a_buffer_can_be_shared_with_more_rights_by_either_call() -> Result<()> {
    let Bench { a, b, .. } = Bench::new()?;
    let buffer = b.pd.allocate_with(2, Rights::empty(), Paging::default())?;
    a.buffer.fill(7);
    #[expect(deprecated, reason = "it must go on working")]
    for (offset, share) in [Region::try_share, Region::share].into_iter().enumerate() {
        let region = share(&buffer, &b.pd, Rights::all())?;
        a.qp.post(Work::write(a.buffer.sge(..1), region.remote(offset)))?;
        a.cq.wait()?.ok()?;
    }
    assert_eq!(buffer.to_vec(..), [7, 7]);
    Ok(())
}

#[test]
fn a_raw_hypercall_reaches_ordinary_memory_only_once_that_is_exposed() -> Result<()> {
    let Bench { a, .. } = Bench::new()?;
    let mut memory = vec![0_u8; 8192];
    let start = memory.as_mut_ptr().expose_provenance() as u64;
    let query = |base: u64| -> Result<ReturnCode> {
        let mut args = [0; 9];
        args[..2].copy_from_slice(&[a.context.handle(), base + start.next_multiple_of(4096)]);
        Ok(a.context.hypercall(Opcode::H_QUERY_HCA, args)?.0)
    };
    const BASE: u64 = 1 << 56;
    assert!(query(0)? != ReturnCode::H_SUCCESS && query(BASE)? != ReturnCode::H_SUCCESS);

    // SAFETY: the adapter is pointed only at `memory`, which nothing borrows meanwhile.
    assert_eq!(unsafe { a.context.link().expose_process() }?, BASE);
    assert_eq!(query(BASE)?, ReturnCode::H_SUCCESS);
    assert!(memory.iter().any(|&byte| byte != 0));
    Ok(())
}

/// With plain copies, an optimised build may read the byte once and then wait for ever.
#[test]
fn threads_may_use_one_buffer_at_once() -> Result<()> {
    let buffer = Bench::new()?.a.buffer;
    let size = buffer.size();
    thread::scope(|scope| {
        for byte in [1, 2] {
            let buffer = &buffer;
            scope.spawn(move || (0..100).for_each(|_| buffer.write(0, &vec![byte; size])));
        }
        let mut last = [0];
        while last == [0] {
            buffer.read(size - 1, &mut last);
        }
        for _ in 0..20 {
            assert!(buffer.to_vec(..).iter().all(|&byte| byte <= 2));
        }
    });
    assert!(buffer.to_vec(..).iter().all(|byte| (1..=2).contains(byte)));
    Ok(())
}
