//! A wrong handle, size, address or state gets its code and a report, and changes nothing.

use ehca_driver::mmio::control::{QpBlock, QpMask};
use ehca_driver::mmio::hypercall::{Opcode as Op, ReturnCode as Code};
use ehca_driver::*;

use crate::{Raw, attempt, stock_bench};

const RC: u64 = 0x0000_0100_0000_0001;
const UNMAPPED: u64 = 0x7000_0000_0000;

#[test]
fn each_wrong_argument_is_refused_and_the_connection_carries_on() {
    let Bench { a, b, .. } = &stock_bench();
    let raw = Raw(a);
    let (eq, _ring) = raw.event_queue();
    let block = a.context.allocate_dma(8192).unwrap();
    let (qp, cq, region, at) = (
        a.qp.handle(),
        a.cq.handle(),
        a.buffer.handle(),
        block.address(0),
    );
    let stale = a.context.create_cq(1).unwrap().handle();
    let half_cq = raw.call(Op::H_ALLOC_RESOURCE, &[2, eq, 0, 1])[4];
    let qp1 = a.context.qp1(1).unwrap().handle();
    let sizes = 0x0004_0004_0101_0000;
    #[rustfmt::skip]
    let cases: &[(Op, &[u64], Code, &str)] = &[
        (Op(0x999), &[], Code::H_FUNCTION, "no such hypercall"),
        (Op(0x180_u64.swap_bytes()), &[], Code::H_FUNCTION, "little-endian"),
        (Op::H_RESIZE_MR, &[qp, 1], Code::H_FUNCTION, "never makes"),
        (Op::H_QUERY_HCA, &[at + 8], Code::H_PARAMETER, "not aligned"),
        (Op::H_QUERY_HCA, &[UNMAPPED], Code::H_PARAMETER, "not mapped"),
        (Op::H_QUERY_HCA, &[!0xfff], Code::H_PARAMETER, "not mapped"),
        (Op::H_QUERY_PORT, &[0, at], Code::H_PORT_PARM, "no port 0"),
        (Op::H_QUERY_PORT, &[0x101, at], Code::H_PORT_PARM, "no port 257"),
        (Op::H_MODIFY_PORT, &[3, 0], Code::H_PORT_PARM, "no port 3"),
        (Op::H_QUERY_QP, &[cq, at], Code::H_RH_PARM, "wrong type"),
        (Op::H_QUERY_QP, &[qp.swap_bytes(), at], Code::H_RH_PARM, "little-endian"),
        (Op::H_QUERY_QP, &[a.qp.number().into(), at], Code::H_RH_PARM, "no resource"),
        (Op::H_FREE_RESOURCE, &[stale], Code::H_RH_PARM, "stale"),
        (Op::H_FREE_RESOURCE, &[cq], Code::H_RESOURCE, "still in use"),
        (Op::H_FREE_RESOURCE, &[eq], Code::H_RESOURCE, "still in use"),
        (Op::H_ALLOC_RESOURCE, &[4], Code::H_RT_PARM, "no resource type"),
        (Op::H_ALLOC_RESOURCE, &[3, 0], Code::H_PARAMETER, "not 0"),
        (Op::H_ALLOC_RESOURCE, &[3, u64::MAX], Code::H_PARAMETER, "entries"),
        (Op::H_ALLOC_RESOURCE, &[1 << 63 | 3, 1], Code::H_RESOURCE, "already"),
        (Op::H_ALLOC_RESOURCE, &[2, cq, 0, 1], Code::H_EQ_PARM, "wrong type"),
        (Op::H_ALLOC_RESOURCE, &[2, eq, 1 << 32, 1], Code::H_TOKEN_PARM, "wider"),
        (Op::H_ALLOC_RESOURCE, &[2, eq, 0, 1 << 32], Code::H_PARAMETER, "entries"),
        (Op::H_ALLOC_RESOURCE, &[RC, half_cq, cq, eq, 0, sizes], Code::H_SCQ_PARM, "half-registered"),
        (Op::H_ALLOC_RESOURCE, &[RC, cq, stale, eq, 0, sizes], Code::H_RCQ_PARM, "stale"),
        (Op::H_ALLOC_RESOURCE, &[RC | 1 << 52, cq, cq, eq, 0, sizes], Code::H_PARAMETER, "LOW_LATENCY"),
        (Op::H_ALLOC_RESOURCE, &[RC | 2 << 48, cq, cq, eq, 0, sizes], Code::H_ST_PARM, "RD"),
        (Op::H_ALLOC_RESOURCE, &[RC | 3 << 40, cq, cq, eq, 0, sizes], Code::H_SIGT_PARM, "signalling"),
        (Op::H_ALLOC_RESOURCE, &[RC, cq, cq, eq, 0, !0 << 48], Code::H_PARAMETER, "slots"),
        (Op::H_ALLOC_RESOURCE, &[RC, cq, cq, eq, 0, 0xff << 24], Code::H_PARAMETER, "scatter"),
        (Op::H_ALLOC_RESOURCE, &[RC | 2 << 28, cq, cq, eq, 0, 5 << 48], Code::H_PARAMETER, "small queue"),
        (Op::H_ALLOC_RESOURCE, &[RC | 2 << 52, cq, cq, eq, 0, sizes, 0, 4], Code::H_PARAMETER, "not a shared"),
        (Op::H_ALLOC_RESOURCE, &[5, 0, 0], Code::H_MLENGTH_PARM, "empty"),
        (Op::H_ALLOC_RESOURCE, &[5, u64::MAX, 2], Code::H_MLENGTH_PARM, "wrap"),
        (Op::H_ALLOC_RESOURCE, &[5, 0, 1, 0x0040 << 48], Code::H_MEM_ACCESS_PARM, "local write"),
        (Op::H_REGISTER_RPAGES, &[0, cq, at, 1], Code::H_TABLE_FULL, "already"),
        (Op::H_REGISTER_RPAGES, &[0, region, at, 1], Code::H_TABLE_FULL, "already"),
        (Op::H_REGISTER_RPAGES, &[1, half_cq, at, 1], Code::H_PARAMETER, "no ring"),
        (Op::H_REGISTER_RPAGES, &[0, half_cq, at, 2], Code::H_PARAMETER, "count"),
        (Op::H_REGISTER_RPAGES, &[0, half_cq, at + 64, 1], Code::H_PARAMETER, "not aligned"),
        (Op::H_REGISTER_RPAGES, &[0, half_cq, UNMAPPED, 1], Code::H_PARAMETER, "not mapped"),
        (Op::H_REGISTER_RPAGES, &[2, cq, at, 1], Code::H_PARAMETER, "not been accepted"),
        (Op::H_DEFINE_AQP1, &[qp, 1], Code::H_ST_PARM, "not a UD"),
        (Op::H_DEFINE_AQP1, &[qp1, 1], Code::H_ALIAS_EXIST, "already"),
        (Op::H_ATTACH_MCQP, &[qp1, 1, 0, 0xff << 56], Code::H_MCG_PARM, "multicast LID"),
        (Op::H_ATTACH_MCQP, &[qp1, 0xc000, 0xff << 56, 0], Code::H_MCG_PARM, "0xff"),
        (Op::H_DETACH_MCQP, &[qp1, 0xc000, 0, 0xff << 56], Code::H_MCG_PARM, "not attached"),
        (Op::H_DISABLE_AND_GETC, &[qp, 1], Code::H_PARAMETER, "no function"),
        (Op::H_ERROR_DATA, &[eq, at], Code::H_RH_PARM, "only a QP"),
    ];
    for &(opcode, args, code, words) in cases {
        raw.refuses(opcode, args, code, words);
    }
    let wrong_adapter = a
        .context
        .hypercall(Op::H_QUERY_HCA, [b.context.handle(); 9]);
    assert_eq!(wrong_adapter.unwrap().0, Code::H_ADAPTER_PARM);
    let write = Work::write(a.buffer.sge(..8), b.buffer.remote(0));
    assert_eq!(attempt(a, write), Status::SUCCESS);
}

#[test]
fn a_refused_modification_names_what_is_wrong() -> Result<()> {
    let Bench { a, .. } = &stock_bench();
    let (raw, block) = (Raw(a), a.context.allocate_dma(4096)?);
    let qp = a.pd.create_qp(&a.cq, &a.cq, &QpOptions::default())?;
    let (state, port) = (QpMask::QP_STATE, QpMask::PRIM_PHYS_PORT);
    for (mask, to, number, code, words) in [
        (state, 5, 1, Code::H_R_STATE, "from RESET to RTS"),
        (state, 2 << 24, 1, Code::H_ATTR_PARM, "little-endian"),
        (state, 2, 1, Code::H_MASK_PARM, "needs PRIM_PHYS_PORT"),
        (
            state | port | QpMask::DLID,
            2,
            1,
            Code::H_MASK_PARM,
            "cannot change DLID",
        ),
        (
            state | port,
            2,
            3,
            Code::H_ATTR_PARM,
            "PRIM_PHYS_PORT cannot be 3",
        ),
    ] {
        let (qp_state, prim_phys_port) = (to.into(), number.into());
        block.put(
            0,
            &QpBlock {
                qp_state,
                prim_phys_port,
                ..QpBlock::default()
            },
        );
        raw.refuses(
            Op::H_MODIFY_QP,
            &[qp.handle(), mask.bits(), block.address(0)],
            code,
            words,
        );
    }
    Ok(())
}

#[test]
fn half_built_resources_count_and_a_reset_frees_everything() -> Result<()> {
    let Bench { subnet, a, .. } = &stock_bench();
    let before = a.context.query_adapter()?;
    let region = Raw(a).call(Op::H_ALLOC_RESOURCE, &[5, 0, 1 << 20])[4];
    assert_eq!(a.context.query_adapter()?.cur_mr, before.cur_mr + 1);
    Raw(a).call(Op::H_FREE_RESOURCE, &[region]);
    assert_eq!(a.context.query_adapter()?, before);

    subnet.set_link(0, 2, false).unwrap();
    a.context.adapter().unwrap().reset();
    let after = a.context.query_adapter()?;
    assert_eq!(
        [after.cur_qp, after.cur_cq, after.cur_eq, after.cur_mr],
        [0; 4]
    );
    assert!(
        subnet.status().adapters[0]
            .ports
            .iter()
            .all(|port| port.state == "INIT")
    );
    Ok(())
}

#[test]
fn vectors_go_lowest_free_first_until_there_are_none() {
    let Bench { a, .. } = &stock_bench();
    let raw = Raw(a);
    let allocate = || raw.try_call(Op::H_ALLOC_RESOURCE, &[3, 1]);
    let queues: Vec<_> = (2..16).map(|_| allocate().1).collect();
    assert!(queues.iter().map(|r| r[9]).eq(2..16));
    assert_eq!(allocate().0, Code::H_NOT_ENOUGH_RESOURCES);
    raw.call(Op::H_FREE_RESOURCE, &[queues[3][4]]);
    assert_eq!(allocate().1[9], 5);
}

#[test]
fn mistakes_are_counted_bounded_and_fatal_in_strict_mode() {
    let Bench { subnet, a, b, .. } = &stock_bench();
    let raw = Raw(a);
    (0..1000).for_each(|handle| _ = raw.try_call(Op::H_FREE_RESOURCE, &[handle / 10]));
    let mistakes = raw.mistakes();
    assert!(mistakes.len() == 64 && mistakes.iter().all(|mistake| mistake.count == 10));

    subnet.set_strict(true);
    // A peer's bad key is not this driver's mistake.
    let mut bad_key = a.buffer.remote(0);
    bad_key.key ^= 1;
    assert_eq!(
        attempt(b, Work::write(b.buffer.sge(..8), bad_key)),
        Status::REMOTE_ACCESS
    );
    assert!(a.context.query_adapter().is_ok());
    raw.try_call(Op::H_FREE_RESOURCE, &[0]);
    assert_eq!(
        raw.try_call(Op::H_QUERY_INT_STATE, &[0]).0,
        Code::H_HARDWARE
    );
    a.context.adapter().unwrap().reset();
    assert!(a.context.query_adapter().is_ok());
}

#[test]
fn every_adapter_of_a_full_subnet_knows_its_own_handle() {
    use ehca_driver::device::{Error, Memory};
    let subnet = Subnet::new();
    let attach = || subnet.attach(Memory::new(), |_: u16| {});
    let adapters: Vec<_> = (0..256).map(|_| attach().unwrap()).collect();
    assert!(matches!(attach(), Err(Error::SubnetFull)));
    for adapter in &adapters {
        let handle = adapter.load(Bar::Control, mmio::bar0::adapter_handle::OFFSET);
        assert_eq!(
            adapter.hypercall(Op::H_QUERY_INT_STATE, [handle; 9]).code,
            Code::H_SUCCESS
        );
    }
}
