//! The hypercalls that change and examine a queue pair.

use ehca_mmio::control::{QpBlock, QpMask, QpState, event_log};
use ehca_mmio::hypercall::{GetcFunction, ResourceType, ReturnCode};
use ehca_qp::BadAttribute;
use zerocopy::IntoBytes;

use super::allocate::sges_of;
use super::call::{
    ADAPTER, Args, Outcome, REGISTER_ALL, Refusal, ensure, find, read_block, refusal, success,
    write_block,
};
use crate::hca::adapter::Hca;
use crate::hca::ports::Ports;
use crate::hca::quirks;
use crate::hca::table::Handle;
use crate::mistake::SWAP_BYTES;

const LIMIT_BITS: QpMask = QpMask::CURR_SRQ_LIMIT.union(QpMask::QP_AFF_ASYN_EV_LOG_REG);

fn names(mask: QpMask) -> String {
    let mut text = String::new();
    _ = bitflags::parser::to_writer(&mask, &mut text);
    text
}

fn explain(handle: Handle, bad: BadAttribute) -> Refusal {
    let looks_swapped = |value: u32| value != 0 && value.swap_bytes() <= 0xffff;
    let (code, rule, cure) = match bad {
        BadAttribute::Transition(_, value) | BadAttribute::Value(_, value)
            if looks_swapped(value) =>
        {
            (
                ReturnCode::H_ATTR_PARM,
                format!("{value:#x} in the control block looks little-endian"),
                SWAP_BYTES,
            )
        }
        BadAttribute::Transition(from, to) => {
            let to = u8::try_from(to).map_or(format!("{to:#x}"), |to| QpState(to).to_string());
            let cure = "go from RESET through INIT and RTR to RTS; RESET and ERR can be entered from any state";
            (
                ReturnCode::H_R_STATE,
                format!("illegal transition from {from} to {to}"),
                cure,
            )
        }
        BadAttribute::Missing(mask) => (
            ReturnCode::H_MASK_PARM,
            format!("this transition needs {}", names(mask)),
            "set them in the block, and their bits in r6",
        ),
        BadAttribute::Forbidden(mask) => (
            ReturnCode::H_MASK_PARM,
            format!("this transition cannot change {}", names(mask)),
            "clear their bits in r6",
        ),
        BadAttribute::Value(mask, value) => (
            ReturnCode::H_ATTR_PARM,
            format!("{} cannot be {value}", names(mask)),
            "use InfiniBand's encodings, and ports 1 and 2",
        ),
    };
    refusal(code, handle, rule, cure)
}

pub(super) fn find_built_qp(hca: &Hca, given: u64) -> Outcome<Handle> {
    let handle = find(hca, given, ResourceType::QP)?;
    let missing = hca.qps[handle.number].queues.missing_pages();
    ensure!(
        missing == 0,
        H_R_STATE,
        handle,
        "its rings are half-registered: {missing} pages are missing",
        REGISTER_ALL
    );
    Ok(handle)
}

pub(super) fn modify_qp(hca: &mut Hca, args: Args) -> Outcome {
    let (handle, mut mask) = (
        find_built_qp(hca, args.r(5))?,
        QpMask::from_bits_retain(args.r(6)),
    );
    let mut block = QpBlock::default();
    read_block(hca, args.r(7), block.as_mut_bytes())?;
    let qp = &hca.qps[handle.number];
    if let Some(port) =
        Ports::index(block.prim_phys_port.get()).filter(|_| mask.contains(QpMask::PRIM_PHYS_PORT))
    {
        let (has_qp1, port) = (hca.ports.links[port].qp1.is_some(), port + 1);
        let cure = "give the port a UD queue pair with H_DEFINE_AQP1 first";
        ensure!(
            has_qp1,
            H_PORT_PARM,
            handle,
            "port {port} has not been activated",
            cure
        );
    }
    let mut limit = None;
    if let (None, Some(queue)) = (&qp.queues.send, &qp.queues.receive) {
        let (wanted, capacity) = (block.curr_srq_limit.get(), queue.ring.slots() - 1);
        let arms = mask.contains(LIMIT_BITS)
            && event_log::ARM_SRQ_LIMIT.is_set(block.qp_aff_asyn_ev_log_reg.get());
        ensure!(
            !arms || wanted <= capacity,
            H_ATTR_PARM,
            handle,
            "the limit {wanted} exceeds the queue's {capacity} entries",
            "lower it"
        );
        limit = mask
            .intersects(LIMIT_BITS)
            .then_some(if arms { wanted } else { 0 });
        mask -= LIMIT_BITS;
    }
    let modified = hca.with_transport(handle.number, |transport, host| {
        transport.modify(mask, &block, host)
    });
    modified.map_err(|bad| explain(handle, bad))?;
    if let (Some(limit), Some(queue)) = (limit, &mut hca.qps[handle.number].queues.receive) {
        queue.limit = limit;
    }
    success([])
}

pub(super) fn query_qp(hca: &mut Hca, args: Args) -> Outcome {
    let qp = &hca.qps[find(hca, args.r(5), ResourceType::QP)?.number];
    let mut block = qp.transport.query();
    if let Some(ring) = &qp.queues.send {
        block.max_nr_outst_send_wr.set(ring.slots());
        block.actual_nr_sges_in_sq_wqe.set(sges_of(ring) as u32);
    }
    if let Some(queue) = &qp.queues.receive {
        block.max_nr_outst_recv_wr.set(queue.ring.slots());
        block
            .actual_nr_sges_in_rq_wqe
            .set(sges_of(&queue.ring) as u32);
        block.curr_srq_limit.set(queue.limit);
    }
    write_block(hca, args.r(6), &block)
}

pub(super) fn disable_and_get_position(hca: &mut Hca, args: Args) -> Outcome {
    let function = GetcFunction(args.r(5));
    let cure = "the function, from 1 to 4, goes in r5 and the handle in r6";
    ensure!(
        function.name().is_some(),
        H_PARAMETER,
        ADAPTER,
        "there is no function {function}",
        cure
    );
    let number = match function {
        // A driver also disables a queue pair that it failed to build.
        GetcFunction::DISABLE_AND_GET_BOTH => find(hca, args.r(6), ResourceType::QP)?.number,
        _ => find_built_qp(hca, args.r(6))?.number,
    };
    if function == GetcFunction::DISABLE_AND_GET_BOTH {
        hca.with_transport(number, |transport, _| transport.disable());
    } else if function == GetcFunction::GET_BOTH_AFTER_ERROR {
        quirks::plan_wake(hca, number);
    }
    let qp = &hca.qps[number];
    let transport = &qp.transport;
    if function == GetcFunction::GET_RQ_COUNT {
        return success([(4, qp.queues.waiting_receives())]);
    }
    if qp.queues.missing_pages() > 0 {
        return success([]);
    }
    // The oldest entries that have not completed, which is where IBM's driver starts to flush.
    let send = (qp.queues.send.as_ref())
        .map(|ring| ring.address(transport.posted_sends() - transport.outstanding_sends()));
    let receive = (qp.queues.receive.as_ref()).map(|queue| {
        queue
            .ring
            .address(queue.taken - u64::from(transport.holds_receive()))
    });
    success([(4, send.unwrap_or(0)), (5, receive.unwrap_or(0))])
}
