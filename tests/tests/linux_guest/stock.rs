//! Debian's RDMA programs, unmodified. `rping` runs with the workaround in `steady_rping`.

use std::time::Duration;

use ehca_device::{Action, Fault};
use ehca_guest::{Guest, Job};

use crate::lab::Lab;
use crate::steady_rping;

/// Both the ping-pongs and perftest exchange addresses over TCP on this port, here through IPoIB.
const PORT: u16 = 18515;
const CM_LISTENS: &str = "rdma resource show cm_id | grep -q LISTEN";

/// Starts `command` as a server in one guest and as its client in the other.
pub(crate) fn start<'a>(server: &'a Guest, client: &'a Guest, command: &str) -> [Job<'a>; 2] {
    let listening = if command.contains(" -R") {
        CM_LISTENS.to_owned()
    } else {
        format!("grep -q ':{PORT:X} 0*:0000 0A' /proc/net/tcp*")
    };
    let script = format!(
        "{command} & until {listening}; do kill -0 $! || exit; sleep 0.1; done; echo listening; wait $!"
    );
    let serving = server.spawn(&script).unwrap();
    serving.wait_for("listening").unwrap();
    let calling = client.spawn(&format!("{command} {}", server.address()));
    [serving, calling.unwrap()]
}

/// What the server and the client printed.
pub(crate) fn between(server: &Guest, client: &Guest, command: &str) -> [String; 2] {
    let [serving, calling] = start(server, client, command);
    let called = calling.check().unwrap();
    [serving.check().unwrap(), called]
}

pub(crate) fn devinfo(guest: &Guest) {
    let printed = guest.check("ibv_devinfo -v").unwrap();
    assert_eq!(printed.matches("PORT_ACTIVE (4)").count(), 2, "{printed}");
    assert_eq!(printed.matches("GID[  0]").count(), 2, "{printed}");
}

/// With -c the server checks the bytes, and with -e both ends sleep on a completion channel.
pub(crate) fn ping_pong(server: &Guest, client: &Guest, program: &str) {
    for printed in between(server, client, &format!("{program} -n 50 -c")) {
        assert!(printed.contains("50 iters in"), "{printed}");
        assert!(!printed.contains("invalid data"), "{printed}");
    }
}

pub(crate) fn ping_pongs(server: &Guest, client: &Guest) {
    for program in [
        "ibv_rc_pingpong -s 20000",
        "ibv_rc_pingpong -N -e -g 0 -i 2",
        "ibv_uc_pingpong -e",
        "ibv_ud_pingpong -e",
        "ibv_srq_pingpong -e -q 4",
    ] {
        ping_pong(server, client, program);
    }
}

pub(crate) fn perftest(server: &Guest, client: &Guest) {
    for program in [
        "ib_send_bw",
        "ib_write_bw",
        "ib_read_bw",
        "ib_atomic_bw",
        "ib_send_lat",
        "ib_write_lat",
        "ib_read_lat",
        "ib_atomic_lat -A CMP_AND_SWAP",
    ] {
        one_perftest(server, client, program);
    }
}

/// Its server tells the client to connect before it listens. Slow datagrams keep the client, which
/// has adapter 0, from winning that race when the server's QEMU has to wait for a CPU.
pub(crate) fn perftest_with_rdma_cm(lab: &Lab, server: &Guest, client: &Guest) {
    let mut control = lab.control();
    let slow = Fault::new(Action::Delay(Duration::from_millis(300))).adapter(0);
    let status = lab.status();
    for qp in &status.adapters[0].queue_pairs {
        if qp.transport == "UD" {
            control.inject(slow.clone().qp(qp.number)).unwrap();
        }
    }
    one_perftest(server, client, "ib_write_bw -R");
    assert!(lab.status().faults.iter().any(|fault| fault.fired > 0));
    control.clear_faults().unwrap();
}

fn one_perftest(server: &Guest, client: &Guest, program: &str) {
    let [_, printed] = between(server, client, &format!("{program} -F -n 50"));
    let is_result = |line: &str| line.split_whitespace().nth(1) == Some("50");
    assert!(printed.lines().any(is_result), "{printed}");
}

/// RDMA CM: address and route resolution, then the kernel's connection manager on QP1.
pub(crate) fn rping(server: &Guest, client: &Guest) {
    steady_rping::install_in(server);
    steady_rping::install_in(client);
    let options = format!("-a {} -C 5 -V -v", server.address());
    let serving = server.spawn(&format!("/tmp/rping -s {options}")).unwrap();
    let listening = format!("until {CM_LISTENS}; do sleep 0.1; done");
    server.check(&listening).unwrap();
    let printed = client.check(&format!("/tmp/rping -c {options}")).unwrap();
    assert_eq!(
        printed.matches("ping data: rdma-ping-").count(),
        5,
        "{printed}"
    );
    serving.check().unwrap();
}

pub(crate) fn ping(from: &Guest, to: &Guest) {
    // Large enough to be fragmented. The deadline makes it go on until all are answered.
    let ping = format!("ping -c 3 -i 0.2 -s 10000 -w 120 {}", to.address());
    from.check(&ping).unwrap();
}

pub(crate) fn ipoib(server: &Guest, client: &Guest) {
    ping(client, server);
    let sum = "sha256sum <data";
    let sent = client.check(&format!("head -c 4M /dev/urandom >data && {sum}"));
    let serving = server.spawn(&format!("nc -l -p 7000 -e sh -c 'cat >data' && {sum}"));
    let send = format!("cat data >/dev/tcp/{}/7000", server.address());
    client
        .check(&format!("until {send}; do sleep 0.2; done"))
        .unwrap();
    assert_eq!(serving.unwrap().check().unwrap(), sent.unwrap());
}

pub(crate) fn python_tests(guest: &Guest) {
    let suite = "cd /usr/share/doc/rdma-core && python3 tests/run_tests.py -v --dev ehca0 --port 1";
    let output = guest.run(suite).unwrap();
    let report = output.stderr;
    // A test that prints something has its verdict on a line of its own.
    let is_pass = |line: &&str| *line == "ok" || line.ends_with("... ok");
    let passes = report.lines().filter(is_pass).count();
    eprintln!("{passes} of rdma-core's tests pass");
    assert!(output.status == 0 && passes >= 97, "{report}");
}
