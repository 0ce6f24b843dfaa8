//! `savevm`, `loadvm` and `migrate`, with no guest kernel.

use ehca_mmio::completion::{Cqe, VALID};
use ehca_mmio::cqtemm::cqx_n1;
use ehca_mmio::hypercall::ReturnCode;
use ehca_mmio::qptemm::qpx_sqa;
use rustix::process::Signal;
use serde_json::json;
use zerocopy::FromBytes;

use super::firmware_calls::{Adapter, BUFFER, Loopback};
use super::machine::{Machine, device};
use super::{query, rdma_write};
use crate::host::{Subnet, eventually};

const TARGET: u64 = BUFFER + 0x800;

/// An adapter whose first send is written, and not yet rung for.
fn prepare(subnet: &Subnet) -> (Adapter, Loopback) {
    let mut adapter = Adapter::of(Machine::start(&device(subnet.dir())));
    let queues = adapter.loopback();
    let machine = &mut adapter.machine;
    machine.route_interrupt(queues.source);
    machine.write(BUFFER, b"survivor");
    machine.write(queues.sends, &rdma_write(7, queues.key, BUFFER, TARGET, 8));
    machine.store(queues.cq_page + cqx_n1::OFFSET, 1 << 63);
    (adapter, queues)
}

fn complete_the_send(adapter: &mut Adapter, queues: &Loopback) {
    assert_eq!(query(adapter), ReturnCode::H_SUCCESS);
    let machine = &mut adapter.machine;
    assert_eq!(machine.read(TARGET, 8), [0; 8]);
    machine.store(queues.qp_page + qpx_sqa::OFFSET, 1);
    eventually("the interrupt", || {
        machine.accept_interrupt() == queues.source
    });
    let cqe = Cqe::read_from_bytes(&machine.read(queues.completions, size_of::<Cqe>())).unwrap();
    assert_eq!(
        (cqe.cqe_flags & VALID, cqe.work_request_id.get()),
        (VALID, 7)
    );
    assert_eq!(machine.read(TARGET, 8), b"survivor");
}

/// Snapshots are kept in a qcow2 image, which QEMU can make by itself.
fn add_disk(machine: &mut Machine) {
    let file = json!({ "driver": "file", "filename": "disk" });
    std::fs::write(machine.dir.path().join("disk"), "").unwrap();
    let options = json!({ "driver": "qcow2", "file": file, "size": 1 << 20 });
    let monitor = &mut machine.monitor;
    monitor.run(
        "blockdev-create",
        json!({ "job-id": "new", "options": options }),
    );
    eventually("the image", || {
        monitor.run("query-jobs", json!({}))[0]["status"] == "concluded"
    });
    let disk = json!({ "driver": "qcow2", "file": file, "node-name": "disk" });
    monitor.run("blockdev-add", disk);
}

#[track_caller]
fn human(machine: &mut Machine, line: &str) {
    let arguments = json!({ "command-line": line });
    assert_eq!(machine.monitor.run("human-monitor-command", arguments), "");
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn a_snapshot_is_loaded_many_times_and_on_a_new_server() {
    let mut subnet = Subnet::serve(&[]);
    let (mut adapter, queues) = prepare(&subnet);
    add_disk(&mut adapter.machine);
    human(&mut adapter.machine, "savevm ready");
    for round in 0..3 {
        complete_the_send(&mut adapter, &queues);
        if round == 1 {
            subnet.server.signal(Signal::TERM);
            subnet.server.expect_success();
            subnet.serve_again();
            eventually("hypercalls to fail", || {
                query(&mut adapter) == ReturnCode::H_HARDWARE
            });
        }
        human(&mut adapter.machine, "loadvm ready");
    }
    complete_the_send(&mut adapter, &queues);
    subnet.assert_no_mistakes();

    let monitor = &mut adapter.machine.monitor;
    monitor.run("stop", json!({}));
    monitor.reset();
    monitor.run("cont", json!({}));
    assert_eq!(subnet.resources(0), [0; 4]);
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn a_source_goes_on_unless_its_target_has_run() {
    let subnet = Subnet::serve(&[]);
    let (mut adapter, queues) = prepare(&subnet);
    let mut second = device(subnet.dir());
    second["socket"] = json!(subnet.dir().join("hca1.sock"));
    let migrate = |source: &mut Machine| {
        let mut target = Machine::start_with(&second, &["-incoming", "defer", "-S"]);
        (source.monitor).migrate(&mut target.monitor, &target.dir.path().join("stream"));
        assert_eq!(subnet.status(1)["ports"][0]["lid"], 2);
        target
    };
    drop(migrate(&mut adapter.machine));
    adapter.machine.monitor.run("cont", json!({}));
    assert_eq!(query(&mut adapter), ReturnCode::H_SUCCESS);

    let mut machine = migrate(&mut adapter.machine);
    machine.monitor.run("cont", json!({}));
    adapter.machine.monitor.run("cont", json!({}));
    assert_eq!(query(&mut adapter), ReturnCode::H_HARDWARE);
    adapter.machine = machine;
    complete_the_send(&mut adapter, &queues);
    subnet.assert_no_mistakes();
}

#[test]
#[ignore = "needs QEMU with the spapr-ehca device"]
fn a_machine_goes_through_a_file_to_another_server() {
    let (old, new) = (Subnet::serve(&[]), Subnet::serve(&[]));
    let (mut adapter, queues) = prepare(&old);
    let file = new.dir().join("machine").display().to_string();
    let monitor = &mut adapter.machine.monitor;
    monitor.run("migrate", json!({ "uri": format!("exec:cat >'{file}'") }));
    monitor.wait_for_migration();
    adapter.machine = Machine::start_with(&device(new.dir()), &["-incoming", "defer"]);
    drop(old);

    let monitor = &mut adapter.machine.monitor;
    let uri = json!({ "uri": format!("exec:cat '{file}'") });
    monitor.run("migrate-incoming", uri);
    monitor.wait_for_migration();
    complete_the_send(&mut adapter, &queues);
    new.assert_no_mistakes();
}
