//! H_ALLOC_RESOURCE for queues. Regions and windows are in `regions`.

use ehca_mmio::bar0::MSIX_VECTORS;
use ehca_mmio::completion::{Cqe, Status};
use ehca_mmio::event::Eqe;
use ehca_mmio::hypercall::{
    QpKind, ResourceType, ReturnCode, ServiceType, SignalType, SmallQueue, alloc_controls,
    alloc_qp_owner, alloc_qp_pages, alloc_qp_sges, alloc_qp_sizes, alloc_qp_srq, alloc_qp_wqes,
};
use ehca_mmio::work::{SGE_OFFSET, Sge};
use ehca_mmio::{Field, PAGE_SIZE};
use ehca_qp::{Config, QueuePair, Transport};

use super::call::{
    ADAPTER, Args, Outcome, REGISTER_ALL, Refusal, can_promise, ensure, exhausted, find, refusal,
    success,
};
use super::regions::{allocate_region, allocate_window};
use crate::hca::adapter::Hca;
use crate::hca::completions::Cq;
use crate::hca::ethernet::page_of;
use crate::hca::events::{Affiliation, Eq};
use crate::hca::queue_pairs::Qp;
use crate::hca::ring::Ring;
use crate::hca::work_queues::{ReceiveQueue, WorkQueues};
use crate::offer::Offer;

const SEE_LIMITS: &str = "stay within the limits that H_QUERY_HCA gives";

/// The scatter count that fills an entry of this ring.
pub(in crate::hca) fn sges_of(ring: &Ring) -> usize {
    (ring.entry_size() as usize - SGE_OFFSET) / size_of::<Sge>()
}

/// A work queue's ring, for `slots` entries of `sges` each.
fn work_ring(offer: &Offer, slots: u64, sges: u64, small: SmallQueue) -> Outcome<Ring> {
    let (max_slots, max_sges) = (u64::from(offer.work_slots), u64::from(offer.sges));
    ensure!(
        slots <= max_slots,
        H_PARAMETER,
        ADAPTER,
        "a work queue has at most {max_slots} slots, not {slots}",
        SEE_LIMITS
    );
    ensure!(
        sges <= max_sges,
        H_PARAMETER,
        ADAPTER,
        "an entry has at most {max_sges} scatter entries, not {sges}",
        SEE_LIMITS
    );
    // Entries must not straddle pages, and IBM's software clears 128 bytes at a time.
    let entry_size = (SGE_OFFSET + sges as usize * size_of::<Sge>())
        .next_power_of_two()
        .max(128) as u32;
    let size = match small {
        SmallQueue::NOT_SMALL => return Ok(Ring::of_pages(slots.max(2) as u32, entry_size)),
        SmallQueue::BYTES_512 => 512,
        SmallQueue::BYTES_1024 => 1024,
        _ => 0,
    };
    let fits = slots.max(1) * u64::from(entry_size) <= size.into();
    let cure = "size code 2 is 512 bytes and 3 is 1024; use 0 for whole pages";
    ensure!(
        fits,
        H_PARAMETER,
        ADAPTER,
        "{slots} entries of {entry_size} bytes do not fit a small queue of code {small}",
        cure
    );
    Ok(Ring::of_size(size, entry_size))
}

/// The controls in r5 that say what a queue pair is.
fn describe_qp(controls: u64) -> Outcome<(QpKind, Transport, SignalType)> {
    let kind = QpKind(alloc_controls::KIND.get(controls) as u8);
    let cure = "ask for an ordinary queue pair: the format of low-latency slots is unknown";
    ensure!(
        kind != QpKind::LOW_LATENCY && kind.name().is_some(),
        H_PARAMETER,
        ADAPTER,
        "queue pairs of kind {kind} are not offered",
        cure
    );
    let transport = match ServiceType(alloc_controls::SERVICE_TYPE.get(controls) as u8) {
        ServiceType::RC => Transport::Rc,
        ServiceType::UC => Transport::Uc,
        ServiceType::UD => Transport::Ud,
        other => {
            let rule = format_args!("service type {other} is not offered");
            return Err(refusal(
                ReturnCode::H_ST_PARM,
                ADAPTER,
                rule,
                "use 0 for RC, 1 for UC or 3 for UD",
            ));
        }
    };
    let signalling = SignalType(alloc_controls::SIGNAL_TYPE.get(controls) as u8);
    ensure!(
        signalling.name().is_some(),
        H_SIGT_PARM,
        ADAPTER,
        "there is no signalling type {signalling}",
        "use 1, so that each entry decides"
    );
    Ok((kind, transport, signalling))
}

fn with_code(code: ReturnCode) -> impl Fn(Refusal) -> Refusal {
    move |refusal| Refusal { code, ..refusal }
}

pub(super) fn allocate(hca: &mut Hca, args: Args) -> Outcome {
    match ResourceType(alloc_controls::RESOURCE_TYPE.get(args.r(5)) as u8) {
        ResourceType::EQ => allocate_eq(hca, args),
        ResourceType::CQ => allocate_cq(hca, args),
        ResourceType::QP => allocate_qp(hca, args),
        ResourceType::MR => allocate_region(hca, args),
        ResourceType::MW => allocate_window(hca, args),
        other => {
            let rule = format_args!("there is no resource type {other}");
            let cure =
                "the low byte of r5 is 1 for a QP, 2 a CQ, 3 an EQ, 5 a region or 6 a window";
            Err(refusal(ReturnCode::H_RT_PARM, ADAPTER, rule, cure))
        }
    }
}

fn page_address(hca: &Hca, page: u64) -> u64 {
    hca.setup.page_base.wrapping_add(page * PAGE_SIZE)
}

fn allocate_eq(hca: &mut Hca, args: Args) -> Outcome {
    let (is_notification_queue, entries) = (
        alloc_controls::NOTIFICATION_QUEUE.is_set(args.r(5)),
        args.r(6),
    );
    let most = u64::from(hca.offer.eq_entries);
    let fits = (1..=most).contains(&entries);
    ensure!(
        fits,
        H_PARAMETER,
        ADAPTER,
        "an event queue has 1 to {most} entries, not {entries}",
        "ask for 2 for each CQ and 4 for each QP"
    );
    let is_second = is_notification_queue
        && hca
            .events
            .queues
            .iter()
            .any(|(_, eq)| eq.is_notification_queue);
    ensure!(
        !is_second,
        H_RESOURCE,
        ADAPTER,
        "there is a notification queue already",
        "free it first"
    );
    let ring = Ring::of_pages(entries as u32, size_of::<Eqe>() as u32);
    let (slots, pages) = (ring.slots().into(), ring.page_count().into());
    if !can_promise(hca, pages) {
        return exhausted(hca, "pages");
    }
    let is_free = |&vector: &u16| hca.events.queues.iter().all(|(_, eq)| eq.vector != vector);
    let vector = (0..MSIX_VECTORS).find(is_free).unwrap_or_default();
    let eq = Eq::new(ring, vector, is_notification_queue);
    let Some(handle) = hca.events.queues.insert(|_| eq) else {
        return exhausted(hca, "event queues");
    };
    hca.promised_pages += pages;
    success([
        (4, handle.into()),
        (7, slots),
        (8, pages),
        (9, hca.setup.ist_base.wrapping_add(vector.into())),
    ])
}

/// An event queue that another queue can be given.
fn usable_eq(hca: &Hca, given: u64) -> Outcome<u32> {
    let handle = find(hca, given, ResourceType::EQ).map_err(with_code(ReturnCode::H_EQ_PARM))?;
    let eq = &hca.events.queues[handle.number];
    ensure!(
        !eq.is_notification_queue,
        H_EQ_PARM,
        handle,
        "the notification queue takes only port events",
        "pass an ordinary event queue"
    );
    ensure!(
        eq.ring.missing_pages() == 0,
        H_EQ_PARM,
        handle,
        "its ring is half-registered",
        REGISTER_ALL
    );
    Ok(handle.number)
}

pub(super) fn usable_cq(hca: &Hca, given: u64) -> Outcome<u32> {
    let handle = find(hca, given, ResourceType::CQ)?;
    ensure!(
        hca.completions.queues[handle.number].ring.missing_pages() == 0,
        H_RH_PARM,
        handle,
        "its ring is half-registered",
        REGISTER_ALL
    );
    Ok(handle.number)
}

fn allocate_cq(hca: &mut Hca, args: Args) -> Outcome {
    let (eq, token, entries) = (usable_eq(hca, args.r(6))?, args.r(7), args.r(8));
    ensure!(
        token <= u32::MAX.into(),
        H_TOKEN_PARM,
        ADAPTER,
        "the token {token:#x} is wider than 32 bits",
        "pass it in the low half of r7"
    );
    let most = u64::from(hca.offer.cq_entries);
    let fits = (1..=most).contains(&entries);
    ensure!(
        fits,
        H_PARAMETER,
        ADAPTER,
        "a completion queue has 1 to {most} entries, not {entries}",
        SEE_LIMITS
    );
    let ring = Ring::of_pages(entries as u32, size_of::<Cqe>() as u32);
    let (slots, pages) = (ring.slots().into(), ring.page_count().into());
    if !can_promise(hca, pages) {
        return exhausted(hca, "pages");
    }
    let affiliation = |number| Affiliation {
        eq,
        number,
        token: token as u32,
    };
    let Some(handle) = hca
        .completions
        .queues
        .insert(|handle| Cq::new(ring, affiliation(handle.number)))
    else {
        return exhausted(hca, "completion queues");
    };
    hca.promised_pages += pages;
    hca.events.queues[eq].users += 1;
    let page = page_address(hca, hca.offer.cq_pages() + u64::from(handle.number));
    success([
        (4, handle.into()),
        (7, slots),
        (8, pages),
        (9, page),
        (10, page),
    ])
}

/// The shared receive queue that r12 names, and its scatter count.
fn usable_srq(hca: &Hca, args: Args) -> Outcome<(u32, usize)> {
    let number = alloc_qp_srq::SRQ_NUMBER.get(args.r(12)) as u32;
    let srq = hca.qps.get(number).filter(|qp| qp.queues.send.is_none());
    let Some((srq, queue)) = srq.and_then(|srq| Some((srq, srq.queues.receive.as_ref()?))) else {
        let (resource, cure) = (
            format_args!("QP {number}"),
            "r12 takes the queue's number, not its handle",
        );
        return Err(refusal(
            ReturnCode::H_PARAMETER,
            resource,
            "it is not a shared receive queue",
            cure,
        ));
    };
    ensure!(
        srq.queues.missing_pages() == 0,
        H_PARAMETER,
        hca.qps.handle(number),
        "its ring is half-registered",
        REGISTER_ALL
    );
    Ok((number, sges_of(&queue.ring)))
}

fn allocate_qp(hca: &mut Hca, args: Args) -> Outcome {
    let (controls, sizes) = (args.r(5), args.r(10));
    let (kind, transport, signalling) = describe_qp(controls)?;
    let cqs = match kind {
        QpKind::SRQ => None,
        _ => Some([
            usable_cq(hca, args.r(6)).map_err(with_code(ReturnCode::H_SCQ_PARM))?,
            usable_cq(hca, args.r(7)).map_err(with_code(ReturnCode::H_RCQ_PARM))?,
        ]),
    };
    let eq = usable_eq(hca, args.r(8))?;
    let srq = (kind == QpKind::SRQ_BASE)
        .then(|| usable_srq(hca, args))
        .transpose()?;
    let ring = |slots: Field, sges: Field, small: Field| {
        work_ring(
            &hca.offer,
            slots.get(sizes),
            sges.get(sizes),
            SmallQueue(small.get(controls) as u8),
        )
    };
    let send = || {
        ring(
            alloc_qp_sizes::SEND_WQES,
            alloc_qp_sizes::SEND_SGES,
            alloc_controls::SMALL_SQ,
        )
    };
    let receive = || {
        ring(
            alloc_qp_sizes::RECV_WQES,
            alloc_qp_sizes::RECV_SGES,
            alloc_controls::SMALL_RQ,
        )
    };
    let send = (kind != QpKind::SRQ).then(send).transpose()?;
    let receive = (kind != QpKind::SRQ_BASE).then(receive).transpose()?;

    let both = |fields: [Field; 2], measure: &dyn Fn(&Ring) -> u64| {
        let measured = [&send, &receive].map(|ring| ring.as_ref().map_or(0, measure));
        fields[0].put(measured[0]) | fields[1].put(measured[1])
    };
    let wqes = both([alloc_qp_wqes::SEND, alloc_qp_wqes::RECV], &|ring| {
        (ring.slots() - 1).into()
    });
    let sges = both([alloc_qp_sges::SEND, alloc_qp_sges::RECV], &|ring| {
        sges_of(ring) as u64
    });
    let extent = |ring: &Ring| {
        if ring.is_small() {
            ring.piece_size()
        } else {
            ring.page_count().into()
        }
    };
    let extents = both([alloc_qp_pages::SEND, alloc_qp_pages::RECV], &extent);
    let pages = send
        .iter()
        .chain(&receive)
        .map(|ring| u64::from(ring.page_count()))
        .sum();
    if !can_promise(hca, pages) {
        return exhausted(hca, "pages");
    }
    let config = Config {
        number: 0,
        transport,
        kind,
        is_privileged: alloc_controls::PRIVILEGED.is_set(controls),
        signalling,
        send_sges: send.as_ref().map_or(0, sges_of),
        receive_sges: srq.map_or(receive.as_ref().map_or(0, sges_of), |(_, sges)| sges),
        features: hca.setup.features,
        max_reads: hca.offer.reads_with(hca.setup.features),
        send_window: hca.offer.pace.send_window as usize,
    };
    let pd = alloc_qp_owner::PD.get(args.r(9)) as u32;
    let receive_pd = srq.map_or(pd, |(number, _)| hca.qps[number].queues.pd);
    let token = alloc_qp_owner::TOKEN.get(args.r(9)) as u32;
    let inserted = hca.qps.insert(|handle| {
        let number = handle.number;
        let queues = WorkQueues {
            affiliation: Affiliation { eq, number, token },
            pd,
            receive_pd,
            cqs,
            send,
            receive: receive.map(ReceiveQueue::new),
            shadow: None,
            last_refusal: None,
            first_failure: Status::SUCCESS,
        };
        let transport = QueuePair::new(Config { number, ..config });
        Box::new(Qp::new(transport, queues, srq.map(|(number, _)| number)))
    });
    let Some(handle) = inserted else {
        return exhausted(hca, "queue pairs");
    };
    hca.promised_pages += pages;
    count_uses(hca, handle.number, 1);
    let number = handle.number.into();
    success([
        (4, handle.into()),
        (5, number),
        (6, wqes),
        (7, sges),
        (8, extents),
        (10, page_address(hca, page_of(handle.number))),
    ])
}

/// Adds `change` to the users of each queue that a queue pair depends on.
pub(super) fn count_uses(hca: &mut Hca, number: u32, change: i32) {
    let qp = &hca.qps[number];
    let (eq, cqs, srq) = (qp.queues.affiliation.eq, qp.queues.cqs, qp.srq);
    let count = |users: &mut u32| *users = users.strict_add_signed(change);
    count(&mut hca.events.queues[eq].users);
    for cq in cqs.into_iter().flatten() {
        count(&mut hca.completions.queues[cq].users);
    }
    if let Some(srq) = srq {
        count(&mut hca.qps[srq].users);
    }
}
