//! OpenSM on the host, as the manager of `ehca serve --manager none`.

use std::fs;
use std::time::Duration;

use ehca_driver::{Bench, Connection, Event, Transport};
use rustix::process::Signal;

use crate::cm::server_then_client;
use crate::diagnostics::{field, open, patient};
use crate::sandbox::{Running, Sandbox, await_listener, eventually, listener};
use crate::steady_rping;

const DEFAULT_PARTITION: &str = "Default=0x7fff, ipoib: ALL=full;\n";

pub(crate) fn unmanaged_subnet(sandbox: &Sandbox) -> Running {
    set_partitions(sandbox, "");
    sandbox.serve_with(&["--adapters", "64", "--manager", "none"])
}

fn set_partitions(sandbox: &Sandbox, others: &str) {
    fs::write(
        sandbox.path("partitions"),
        [DEFAULT_PARTITION, others].concat(),
    )
    .unwrap();
}

/// Its files are in the present directory, and its log is its output. A busy machine needs longer than 200 ms.
pub(crate) const OPENSM: &str = "env OSM_CACHE_DIR=. OSM_TMP_DIR=. /usr/sbin/opensm -F /dev/null -P partitions -f stdout -d 2 -t 1000";

#[track_caller]
pub(crate) fn assert_no_errors(log: &str) {
    assert!(log.contains("SUBNET UP") && !log.contains("ERR"), "{log}");
}

pub(crate) fn start(sandbox: &Sandbox) -> Running {
    let mut manager = sandbox.join(OPENSM);
    assert_no_errors(&manager.wait_for("SUBNET UP"));
    manager
}

pub(crate) fn stop(manager: Running) {
    manager.signal(Signal::TERM);
    manager.finish();
}

fn active_ports(sandbox: &Sandbox) -> usize {
    let links = sandbox.script(&patient("exec iblinkinfo --switches-only"));
    links
        .lines()
        .filter(|it| it.contains("Active/") && it.contains("Emulated eHCA"))
        .count()
}

#[test]
#[ignore = "needs opensm, infiniband-diags, ibverbs-utils and rdmacm-utils"]
fn it_brings_the_subnet_up_and_programs_outlive_its_restart() {
    let sandbox = Sandbox::new();
    let _server = unmanaged_subnet(&sandbox);
    assert_eq!(
        sandbox.script("cat /sys/class/infiniband/ehca0/ports/1/state"),
        "2: INIT\n"
    );
    let manager = start(&sandbox);
    // The manager and the tool have an adapter each.
    assert_eq!(active_ports(&sandbox), 2 * (64 + 2));
    assert_eq!(
        sandbox
            .script(&patient("exec saquery"))
            .matches("Channel Adapter")
            .count(),
        2 * (64 + 2)
    );

    let port = listener().1;
    let ping_pong = format!("ibv_rc_pingpong -c -n 100 -p {port}");
    let ping_pongs = format!(
        "{ping_pong} & {}; {ping_pong} localhost; wait $!",
        await_listener(port)
    );
    assert_eq!(
        sandbox.script(&ping_pongs).matches("100 iters in").count(),
        2
    );

    let mut server = sandbox.join("env RUST_LOG=info rping -s -V -p 7000");
    server.wait_for("RDMA CM listens");
    let client = sandbox.join("stdbuf -oL rping -c -a 127.0.0.1 -V -v -p 7000");
    let goes_on = || {
        let before = client.output().len();
        eventually(|| {
            client
                .output()
                .get(before..)
                .is_some_and(|new| new.matches("ping data").count() > 10)
        });
    };
    goes_on();
    stop(manager);
    goes_on();
    let _manager = start(&sandbox);
    goes_on();
    client.signal(Signal::TERM);

    steady_rping::install(sandbox.path("."));
    let pings = server_then_client("./rping -s -V -C 5", "./rping -c -a 127.0.0.1 -V -v -C 5");
    assert_eq!(sandbox.script(&pings).matches("ping data").count(), 5);
}

#[test]
#[ignore = "needs opensm and infiniband-diags"]
fn it_withdraws_a_partition_and_changes_a_lid() {
    let sandbox = Sandbox::new();
    let _server = unmanaged_subnet(&sandbox);
    let (first, second) = (open(&sandbox, 0), open(&sandbox, 1));
    set_partitions(
        &sandbox,
        "Blue=0x5: 0x0002550000000101=full, 0x0002550000000201=full;\n",
    );
    let manager = start(&sandbox);
    let blue = Bench::builder()
        .transport(Transport::Ud)
        .connection(Connection::default().pkey_index(1));
    let (a, b) = blue.pair(&first, &second).unwrap();
    let send = || {
        b.qp.post_receive(1, &[b.buffer.sge(..)]).unwrap();
        a.qp.post(a.send(a.buffer.sge(..8))).unwrap();
        a.cq.wait().unwrap().ok().unwrap();
    };
    send();
    b.cq.wait().unwrap().ok().unwrap();

    while second.next_event().unwrap().is_some() {}
    set_partitions(&sandbox, "Blue=0x5: 0x0002550000000101=full;\n");
    manager.signal(Signal::HUP);
    eventually(|| second.next_event().unwrap() == Some(Event::PortChanged { port: 1 }));
    send();
    assert_eq!(b.cq.wait_for(Duration::from_millis(10)).unwrap(), None);
    let info = sandbox.script(&patient(&format!(
        "exec smpquery portinfo {}",
        second.lid(1).unwrap()
    )));
    assert_eq!(field(&info, "PkeyViolations"), "1");

    stop(manager);
    fs::write(
        sandbox.path("guid2lid"),
        "0x0002550000000201 0x0400 0x0400\n",
    )
    .unwrap();
    let mut watcher = sandbox.join("stdbuf -oL ibv_asyncwatch");
    watcher.wait_for("async event FD");
    let _manager = start(&sandbox);
    assert_eq!(second.lid(1).unwrap(), 0x400);
    for event in ["LID_CHANGE", "SM_CHANGE", "PORT_ACTIVE"] {
        watcher.wait_for(event);
    }
}
