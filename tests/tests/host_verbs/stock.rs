//! Debian's own programs, unmodified.

use rustix::process::Signal;

use crate::sandbox::{Sandbox, await_listener, eventually, listener};

/// How perftest reports `IBV_WC_RETRY_EXC_ERR`.
const RETRY_EXCEEDED: &str = "Failed status 12";

/// Runs a server and its client as two processes, and checks that both succeed and `sign` is printed.
pub(crate) fn pair(sandbox: &Sandbox, program: &str, sign: &str) {
    let port = listener().1;
    let (both, listening) = (format!("{program} -p {port}"), await_listener(port));
    let script = format!("{both} & {listening}; {both} 127.0.0.1 && wait $!");
    let output = sandbox.check_traffic(&["sh", "-c", &script]);
    assert!(output.contains(sign), "{program}: {output}");
    assert!(
        !output.contains("invalid data") && !output.contains("ehca:"),
        "{program}: {output}"
    );
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn devinfo_shows_two_active_ports() {
    let output = Sandbox::new().check(&["ibv_devinfo", "-v"]);
    assert!(output.starts_with("hca_id:\tehca0"), "{output}");
    assert_eq!(output.matches("PORT_ACTIVE (4)").count(), 2, "{output}");
    assert_eq!(
        output.matches("fe80:0000:0000:0000:").count(),
        2,
        "{output}"
    );
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn the_ping_pongs_pass_with_and_without_events() {
    let sandbox = Sandbox::new();
    for kind in ["rc", "uc", "ud", "srq"] {
        for options in ["", "-e", "-g 0"] {
            let program = format!("ibv_{kind}_pingpong -c -n 200 {options}");
            pair(&sandbox, &program, "200 iters in");
        }
    }
    pair(
        &sandbox,
        "ibv_rc_pingpong -c -n 200 -N -s 100000",
        "200 iters in",
    );
}

#[test]
#[ignore = "needs perftest"]
fn perftest_passes() {
    let sandbox = Sandbox::new();
    for program in [
        "ib_send_bw",
        "ib_write_bw",
        "ib_read_bw",
        "ib_atomic_bw",
        "ib_send_lat",
        "ib_write_lat",
        "ib_read_lat",
        "ib_atomic_lat -A CMP_AND_SWAP",
        "ib_send_bw -c UD",
        "ib_send_bw --use-srq",
        "ib_send_lat -e",
        "ib_write_bw -c UC -b -q 2",
    ] {
        pair(&sandbox, &format!("{program} -F -n 200"), "#bytes");
    }
}

#[test]
#[ignore = "needs python3-pyverbs, with its documentation or RDMA_CORE_TESTS"]
fn at_least_100_of_rdma_cores_python_tests_pass_and_none_fails() {
    let tests = std::env::var("RDMA_CORE_TESTS");
    let tests = tests.as_deref().unwrap_or("/usr/share/doc/rdma-core/tests");
    let script = r#"cp -rL "$0" tests && gunzip tests/*.gz && python3 tests/run_tests.py -v"#;
    let output = Sandbox::new().check(&["sh", "-c", script, tests]);
    let number_after = |text| -> u32 {
        let rest = output.rsplit_once(text).unwrap().1;
        rest.split([' ', ')']).next().unwrap().parse().unwrap()
    };
    let (ran, skipped) = (number_after("\nRan "), number_after("\nOK (skipped="));
    println!("{} of {ran} tests pass, and the rest skip", ran - skipped);
    assert!(ran - skipped >= 100, "{output}");
}

#[test]
#[ignore = "needs perftest"]
fn the_peer_of_a_killed_process_exceeds_its_retries_and_nothing_is_left() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve();
    // The server opens one descriptor for good when it first has a client.
    let descriptors = server.descriptors() + 1;
    let port = listener().1;
    let program = format!("ib_write_bw -F -D 600 -p {port}");
    let victim = sandbox.join(&program);
    sandbox.check(&["sh", "-c", &await_listener(port)]);
    let writer = sandbox.join(&format!("{program} 127.0.0.1"));
    let has_data = |adapter: &ehca_device::AdapterStatus| adapter.counters.bytes_received > 1 << 20;
    eventually(|| sandbox.status().adapters.iter().any(has_data));

    victim.signal(Signal::KILL);
    let (status, output) = writer.finish();
    assert!(
        !status.success() && output.contains(RETRY_EXCEEDED),
        "{output}"
    );
    eventually(|| sandbox.status().adapters.len() == 1);
    eventually(|| server.descriptors() <= descriptors);
    sandbox.assert_tidy();
}

/// A private subnet reaches memory by another system call than a confined server does.
#[test]
#[ignore = "needs perftest"]
fn the_peer_of_a_killed_process_exceeds_its_retries_on_a_private_subnet() {
    let sandbox = Sandbox::new();
    for program in ["ib_write_bw", "ib_read_bw"] {
        let port = listener().1;
        let (both, listening) = (
            format!("{program} -F -D 600 -p {port}"),
            await_listener(port),
        );
        let script = format!(
            r#"{both} & victim=$!; {listening}; {both} 127.0.0.1 &
            until ./ehca status --dir "$EHCA_DIR" | grep -q 'Received: [0-9]\{{4,\}} packets'; do sleep 0.05; done
            kill -KILL $victim; ! wait $!"#
        );
        let output = sandbox.check(&["sh", "-c", &script]);
        assert!(output.contains(RETRY_EXCEEDED), "{output}");
    }
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn a_private_subnet_is_captured_and_recorded() {
    let (sandbox, port) = (Sandbox::new(), listener().1);
    let both = format!("ibv_rc_pingpong -n 10 -s 4096 -p {port}");
    let listening = await_listener(port);
    let script = format!("{both} & {listening}; {both} 127.0.0.1 && wait $!");
    let files = ["--pcap", "run.pcap", "--record", "run.ehcarec"];
    let run = [&["exec"], &files[..], &["sh", "-c", &script]].concat();
    for arguments in [run, vec!["replay", "run.ehcarec"]] {
        let (status, output) = sandbox.ehca(&arguments).finish();
        assert!(status.success(), "{output}");
    }
    let captured = std::fs::metadata(sandbox.path("run.pcap")).unwrap().len();
    assert!(captured > 2 * 10 * 4096, "{captured}");
}
