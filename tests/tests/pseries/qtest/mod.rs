//! QEMU's `spapr-ehca` device, with no guest kernel.

mod firmware_calls;
mod machine;
mod snapshots;

use ehca_mmio::completion::{Cqe, Status, VALID};
use ehca_mmio::cqtemm::cqx_n1;
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use ehca_mmio::qpedmm::qpedx_phh;
use ehca_mmio::qptemm::qpx_sqa;
use ehca_mmio::work::{Header, Operation, Remote, Sge, WorkFlags};
use rustix::process::Signal;
use serde_json::json;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::firmware_calls::{Adapter, BLOCK, BUFFER};
use self::machine::{Machine, SHARED_MEMORY, device, qemu};
use crate::host::{Subnet, assert_contains, eventually};

fn rdma_write(id: u64, key: u32, from: u64, to: u64, length: u32) -> Vec<u8> {
    let mut header = Header::new_zeroed();
    header.work_request_id = id.into();
    header.optype = Operation::RDMA_WRITE.0;
    header.wr_flag = WorkFlags::SIGNALLED.bits();
    header.nr_of_data_seg = 1;
    let mut remote = Remote::new_zeroed();
    remote.remote_virtual_address = to.into();
    remote.rkey = key.into();
    remote.atomic_1st_op_dma_len = u64::from(length).into();
    let source = Sge {
        vaddr: from.into(),
        lkey: key.into(),
        length: length.into(),
    };
    [header.as_bytes(), remote.as_bytes(), source.as_bytes()].concat()
}

fn query(adapter: &mut Adapter) -> ReturnCode {
    adapter.try_call(Opcode::H_QUERY_HCA, &[BLOCK]).0
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn a_doorbell_brings_a_completion_and_an_interrupt() {
    let subnet = Subnet::serve(&[]);
    let mut adapter = Adapter::of(Machine::start(&device(subnet.dir())));
    let queues = adapter.loopback();
    let machine = &mut adapter.machine;
    machine.route_interrupt(queues.source);

    let message = b"through the register window";
    let target = BUFFER + 0x800;
    machine.write(BUFFER, message);
    machine.write(
        queues.sends,
        &rdma_write(0x5e1f, queues.key, BUFFER, target, message.len() as u32),
    );
    machine.store(queues.cq_page + cqx_n1::OFFSET, 1 << 63);
    assert_eq!(machine.accept_interrupt(), 0);
    machine.store(queues.qp_page + qpx_sqa::OFFSET, 1);

    eventually("the interrupt", || {
        machine.accept_interrupt() == queues.source
    });
    let cqe = Cqe::read_from_bytes(&machine.read(queues.completions, size_of::<Cqe>())).unwrap();
    assert_eq!(cqe.cqe_flags & VALID, VALID);
    assert_eq!(
        (cqe.work_request_id.get(), cqe.status.get()),
        (0x5e1f, Status::SUCCESS.0)
    );
    assert_eq!(machine.read(target, message.len()), message);

    let header = qpedx_phh::TRAFFIC_CLASS.put(0x2a) | qpedx_phh::HOP_LIMIT.put(64);
    machine.store(queues.qp_page + qpedx_phh::OFFSET, header);
    assert_eq!(machine.load(queues.qp_page + qpedx_phh::OFFSET), header);
    subnet.assert_no_mistakes();
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn a_reset_frees_everything() {
    let subnet = Subnet::serve(&[]);
    let mut adapter = Adapter::of(Machine::start(&device(subnet.dir())));
    let before = adapter.loopback();
    assert_eq!(subnet.resources(0), [1, 1, 2, 1]);

    let (code, _) = adapter.machine.hypercall(Opcode::H_QUERY_HCA, &[0, BLOCK]);
    assert_eq!(code, ReturnCode::H_ADAPTER_PARM);

    adapter.machine.monitor.reset();
    assert_eq!(subnet.resources(0), [0; 4]);
    assert_eq!(adapter.loopback().source, before.source);
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn qemu_outlives_its_server_and_a_reset_finds_the_next() {
    let mut subnet = Subnet::serve(&[]);
    let mut adapter = Adapter::of(Machine::start(&device(subnet.dir())));
    let page = adapter.loopback().qp_page;

    subnet.server.signal(Signal::KILL);
    eventually("hypercalls to fail", || {
        query(&mut adapter) == ReturnCode::H_HARDWARE
    });
    adapter.machine.store(page + qpx_sqa::OFFSET, 1);
    assert_eq!(adapter.machine.load(page + qpedx_phh::OFFSET), u64::MAX);
    assert_eq!(
        adapter.machine.monitor.run("query-status", json!({}))["running"],
        true
    );

    subnet.serve_again();
    assert_eq!(query(&mut adapter), ReturnCode::H_HARDWARE);
    adapter.machine.monitor.reset();
    assert_eq!(query(&mut adapter), ReturnCode::H_SUCCESS);
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn a_silent_server_is_given_up() {
    let subnet = Subnet::serve(&[]);
    let mut device = device(subnet.dir());
    device["timeout-ms"] = 5000.into();
    let mut adapter = Adapter::of(Machine::start(&device));
    assert_eq!(query(&mut adapter), ReturnCode::H_SUCCESS);

    subnet.server.signal(Signal::STOP);
    eventually("hypercalls to fail", || {
        query(&mut adapter) == ReturnCode::H_HARDWARE
    });
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn a_machine_that_cannot_work_stops_at_once_and_names_the_cure() {
    let subnet = Subnet::serve(&[]);
    let served = device(subnet.dir());
    let private = ["-object", "memory-backend-memfd,id=ram,size=256M,share=off"];
    let _holder = Machine::start(&served);
    for (device, options, cure) in [
        (
            &json!({ "driver": "spapr-ehca" }),
            vec![],
            "socket=DIR/hca0.sock",
        ),
        (
            &device(&subnet.dir().join("absent")),
            SHARED_MEMORY.into(),
            "Run 'ehca serve",
        ),
        (&served, SHARED_MEMORY.into(), "no other machine"),
        (&served, vec![], "size=256M,share=on"),
        (
            &served,
            [&private, &SHARED_MEMORY[2..]].concat(),
            "size=256M,share=on",
        ),
        (&served, vec!["-machine", "ic-mode=xive"], "ic-mode=xics"),
        (
            &served,
            vec!["-m", "256M,slots=1,maxmem=1G"],
            "remove maxmem",
        ),
    ] {
        // Should QEMU start after all, this option ends it with success.
        let tree = subnet
            .dir()
            .join("tree")
            .display()
            .to_string()
            .replace(',', ",,");
        let dump = ["-machine", &format!("dumpdtb={tree}")];
        let output = qemu(device).args(options).args(dump).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stderr), cure);
        assert_eq!(output.status.code(), Some(1));
    }
}
