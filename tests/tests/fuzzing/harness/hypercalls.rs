//! Sequences of hypercalls and register accesses.

use ehca_device::{Bar, Subnet};
use ehca_mmio::hypercall::*;
use ehca_mmio::{BLOCKS, bar0};

use super::guest::{DATA, Guest, PAGE, PAGES, PD, QP_SIZES, qp_controls};
use super::input::Input;
use super::scene::{MULTICAST_LID, Scene};

/// Misuses adapter 0 while it works with adapter 1, which must keep its memory. A reset must then
/// free everything. Counts the calls that succeed.
pub fn hypercalls(bytes: &[u8]) -> u64 {
    let input = &mut Input(bytes);
    let mut scene = Scene::with_privilege(Subnet::new(), [true, false], input);
    let _trace = input.rarely().then(|| scene.subnet.trace());
    let successes = misuse(&mut scene, input);
    scene.finish();
    scene.guests[1].assert_guards_are_whole();
    scene.guests[0].adapter.reset();
    let left = &scene.subnet.status().adapters[0];
    let queues = left.event_queues + left.completion_queues + left.queue_pairs.len();
    assert_eq!(queues + left.regions + left.windows, 0);
    successes
}

pub(super) fn misuse(scene: &mut Scene, input: &mut Input) -> u64 {
    let mut successes = 0;
    while input.has_more() {
        let guest = &mut scene.guests[0];
        match input.byte() {
            0..100 => scene.act(input),
            100..200 => successes += call(guest, input),
            200..236 => access(guest, input),
            236..248 => guest.write(input.below(PAGES * PAGE / 8) * 8, input.take(8)),
            248..252 => {
                let list = [(); 4].map(|()| page(input).to_be_bytes());
                guest.write(0, list.as_flattened());
            }
            252 => guest.adapter.pause(),
            253..255 => guest.adapter.resume(),
            255 if input.rarely() => guest.adapter.reset(),
            255 => scene.subnet.set_strict(input.rarely()),
        }
    }
    successes
}

fn page(input: &mut Input) -> u64 {
    let page = input.below(PAGES);
    input.near(page * PAGE)
}

/// Makes one call. What it allocates is mostly given its pages too.
fn call(guest: &mut Guest, input: &mut Input) -> u64 {
    let (opcode, mut args) = arguments(&guest.handles, input);
    args.iter_mut().for_each(|arg| *arg = input.near(*arg));
    let reply = guest.call(Opcode(input.near(opcode.0)), &args);
    let is_success = reply.code == ReturnCode::H_SUCCESS;
    if is_success && matches!(opcode, Opcode::H_ALLOC_RESOURCE | Opcode::H_REGISTER_SMR) {
        let handle = reply.outputs[0];
        guest.handles.push(handle);
        if handle >> 56 == u64::from(ResourceType::QP.0) && input.flag() {
            // Work and transitions now go to the newcomer.
            let queue = &mut guest.queues[input.below(4) as usize];
            (queue.handle, queue.page) = (handle, reply.outputs[6]);
        }
        for queue in [0, 0, 1, 1, 2].into_iter().take(input.below(12) as usize) {
            guest.call(Opcode::H_REGISTER_RPAGES, &[queue, handle, page(input), 1]);
        }
    }
    is_success.into()
}

/// A call that may well succeed, from r5 on.
pub(super) fn arguments(handles: &[u64], input: &mut Input) -> (Opcode, Vec<u64>) {
    use {Opcode as O, ResourceType as R};
    let kind = input.pick(&[R::QP, R::CQ, R::EQ, R::MR, R::MW]);
    let age = input.below(8) as usize;
    let handle = |kind: ResourceType| {
        let newest_first = handles.iter().rev().copied();
        let of_its_kind = newest_first.filter(|handle| handle >> 56 == u64::from(kind.0));
        of_its_kind.cycle().nth(age).unwrap_or(0)
    };
    let (qp, cq, eq, region) = (handle(R::QP), handle(R::CQ), handle(R::EQ), handle(R::MR));
    let (port, size) = (1 + input.below(2), input.pick(&[8, 4096, 5000, 1 << 16, 0]));
    let page_size = input.pick(&[0, 0, 0, 1, 0x80, 0x81]);
    let access = page_size << 56 | u64::from(input.pick(&[0xf8, 0x80, 0x20, 0_u8])) << 48;
    let group = vec![qp, MULTICAST_LID.into(), u64::MAX, u64::MAX];
    match input.below(25) {
        0 => (O::H_ALLOC_RESOURCE, vec![input.below(2) << 63 | 3, 16]),
        1 => (O::H_ALLOC_RESOURCE, vec![2, eq, 0, 1 + input.below(128)]),
        2..5 => {
            let service = ServiceType(input.pick(&[0, 1, 3]));
            let mut controls = qp_controls(service, QpKind(input.pick(&[0, 0, 2, 3])));
            let is_small = input.rarely();
            if is_small {
                controls |= alloc_controls::SMALL_SQ.put(2) | alloc_controls::SMALL_RQ.put(3);
            }
            let sizes = if is_small { 0 } else { QP_SIZES };
            let args = vec![controls, cq, cq, eq, PD, sizes, 0, qp & 0xff_ffff];
            (O::H_ALLOC_RESOURCE, args)
        }
        5..7 => (O::H_ALLOC_RESOURCE, vec![5, DATA, size, access, PD, DATA]),
        7 => (
            O::H_ALLOC_RESOURCE,
            vec![alloc_controls::TYPE_2_WINDOW.put(input.below(2)) | 6, PD],
        ),
        8..11 => (O::H_FREE_RESOURCE, vec![handle(kind)]),
        11 => {
            let args = vec![input.below(3), handle(kind), page(input), 1];
            (O::H_REGISTER_RPAGES, args)
        }
        12 if input.flag() => (O::H_REGISTER_RPAGES, vec![page_size << 8, region, 0, port]),
        12 => (O::H_REGISTER_RPAGES, vec![port - 1, handle(kind), 0, 2]),
        13 => (O::H_REGISTER_SMR, vec![region, DATA, access, PD]),
        14 => (
            O::H_REREGISTER_PMR,
            vec![region, DATA, size, access | PD, 0],
        ),
        15 => (O::H_MODIFY_QP, vec![qp, input.number(), 0]),
        16 => (O::H_DISABLE_AND_GETC, vec![1 + input.below(4), qp]),
        17 => (
            input.pick(&[O::H_DEFINE_AQP1, O::H_DEFINE_AQP0]),
            vec![qp, port],
        ),
        18 => (O::H_ATTACH_MCQP, group),
        19 => (O::H_DETACH_MCQP, group),
        20 => (O::H_MODIFY_PORT, vec![port, input.number()]),
        21 => (
            input.pick(&[O::H_QUERY_PORT, O::H_PROCESS_MAD]),
            vec![port, 0],
        ),
        22 => (O::H_QUERY_HCA, vec![0]),
        23 => (
            O::H_RESIZE_CQ,
            vec![handles.get(1).map_or(cq, |&first| first), cq],
        ),
        _ => {
            let queries = [O::H_QUERY_QP, O::H_QUERY_MR, O::H_QUERY_MW];
            let others = [O::H_ERROR_DATA, O::H_RESET_EVENTS, O::H_QUERY_INT_STATE];
            let opcode = input.pick([queries, others].as_flattened());
            (opcode, vec![handle(kind), 0])
        }
    }
}

/// A load or store, mostly of a whole register.
fn access(guest: &Guest, input: &mut Input) {
    let block = input.pick(BLOCKS);
    let (bar, page) = match block.layout.name {
        name if name == bar0::BLOCK.layout.name => (Bar::Control, 0),
        "hipz_cqtemm" => (Bar::Pages, guest.cq_page),
        _ => (Bar::Pages, input.pick(&guest.queues).page),
    };
    let register = input.pick(block.registers).offset;
    let (offset, length) = match input.below(8) {
        0 => (register + 4 * input.below(2), 4),
        1 => (register, input.below(90) as usize),
        _ => (register, 8),
    };
    let offset = input.near(page.wrapping_add(offset));
    let mut data = input.number().to_be_bytes().repeat(12);
    match input.flag() {
        true => guest.adapter.mmio_write(bar, offset, &data[..length]),
        false => guest.adapter.mmio_read(bar, offset, &mut data[..length]),
    }
}
