//! RDMA CM on the host, under the stock librdmacm.

use std::process::Command;

use crate::compiler::compile;
use crate::sandbox::{Sandbox, await_listener, listener};
use crate::steady_rping;

/// Runs `server` until it listens, and then `client`. Both must succeed.
pub(crate) fn server_then_client(server: &str, client: &str) -> String {
    format!(
        "RUST_LOG=info {server} >server.log 2>&1 &
        until grep -qs 'RDMA CM listens' server.log; do kill -0 $! || break; sleep 0.02; done
        {client} && wait $!; status=$?; cat server.log; rm server.log; [ $status = 0 ]"
    )
}

#[track_caller]
fn check(script: &str, sign: &str, times: usize) {
    let sandbox = Sandbox::new();
    steady_rping::install(sandbox.path("."));
    let output = sandbox.check_traffic(&["sh", "-c", script]);
    assert_eq!(output.matches(sign).count(), times, "{script}\n{output}");
}

const LOSS: &str = r#"./ehca fault --dir "$EHCA_DIR" drop --rate 0.2 --seed"#;

#[test]
#[ignore = "needs librdmacm-dev"]
fn the_scenarios_pass() {
    let sandbox = Sandbox::new();
    sandbox.install(
        &compile("cc", "cm", &["cm.c", "-lrdmacm", "-libverbs"]),
        "cm",
    );
    for scenario in [
        "private_data_and_parameters",
        "rejections",
        "addresses",
        "ports_and_death",
        "channels",
        "closing_under_a_waiter",
        "closing_as_a_wait_begins",
        "edge_triggered",
        "signal_handler",
        "many_at_once",
        "small_stack",
    ] {
        let output = sandbox.check(&["./cm", scenario]);
        assert!(!output.contains("WARN"), "{scenario}: {output}");
    }
    for seed in 1..=3 {
        sandbox.check(&[
            "sh",
            "-c",
            &format!("{LOSS} {seed} && ./cm ports_and_death"),
        ]);
    }
}

#[test]
#[ignore = "needs rdmacm-utils"]
fn librdmacms_own_programs_pass() {
    for (any, loopback) in [("0.0.0.0", "127.0.0.1"), ("::", "::1")] {
        let [server, client] = [
            format!("./rping -s -a {any} -V -C 5"),
            format!("./rping -c -a {loopback} -Vv -C 5"),
        ];
        check(
            &server_then_client(&server, &client),
            "ping data: rdma-ping-",
            5,
        );
    }
    for (program, sign) in [
        ("ucmatose -c 8 -m", "return status 0"),
        ("udaddy", "return status 0"),
        ("rstream -S 100000 -C 10 -T verify", "custom"),
    ] {
        check(
            &server_then_client(program, &format!("{program} -s 127.0.0.1")),
            sign,
            2,
        );
    }
    check(
        &server_then_client("rdma_server", "rdma_client"),
        "end 0",
        2,
    );
}

#[test]
#[ignore = "needs rdmacm-utils"]
fn mckey_reaches_two_members_of_a_group() {
    // The sender waits three seconds for the others.
    let script = "m='mckey -m 224.1.2.3'; $m & first=$!; $m & $m -s -o && wait $! && wait $first";
    check(script, "data transfers complete", 3);
}

#[test]
#[ignore = "needs perftest"]
fn perftest_connects_through_rdma_cm() {
    for program in ["ib_write_bw", "ib_send_lat", "ib_send_bw -q 2"] {
        let server = format!("{program} -R -F -n 200");
        check(
            &server_then_client(&server, &format!("{server} 127.0.0.1")),
            "#bytes",
            2,
        );
    }
}

#[test]
#[ignore = "needs libfabric-bin, and an IP interface besides loopback"]
fn fi_pingpong_passes_on_each_kind_of_endpoint() {
    for endpoint in ["msg", "rdm", "dgram"] {
        let (both, port) = (
            format!("fi_pingpong -p verbs -e {endpoint} -c -I 20"),
            listener().1,
        );
        let listening = await_listener(port);
        let script =
            format!("{both} -B {port} & {listening}; {both} -P {port} 127.0.0.1 && wait $!");
        check(&script, "\n1k      20      =20", 2);
    }
}

#[test]
#[ignore = "needs rdmacm-utils"]
fn connections_are_made_when_a_fifth_of_the_packets_are_lost() {
    let pair = server_then_client("ucmatose -c 20 -C 0", "ucmatose -c 20 -C 0 -s 127.0.0.1");
    let output = Sandbox::new().check(&["sh", "-c", &format!("{LOSS} 1 || exit; {pair}")]);
    assert_eq!(output.matches("return status 0").count(), 2, "{output}");
    let pair = server_then_client("./rping -s -V -C 1", "./rping -c -a 127.0.0.1 -Vv -C 1");
    check(
        &format!("{LOSS} 2 || exit; {pair}"),
        "ping data: rdma-ping-",
        1,
    );
}

#[test]
#[ignore = "needs rdmacm-utils and tshark"]
fn tshark_decodes_the_exchange() {
    let sandbox = Sandbox::new();
    let script = server_then_client("ucmatose -p 7000", "ucmatose -p 7000 -s 127.0.0.1");
    let (status, output) =
        (sandbox.ehca(&["exec", "--pcap", "cm.pcap", "--", "sh", "-c", &script])).finish();
    assert!(status.success(), "{output}");
    let decode = |options: &[&str]| {
        let output = Command::new("tshark")
            .arg("-r")
            .arg(sandbox.path("cm.pcap"))
            .args(options)
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let summary = decode(&["-Y", "infiniband.mad"]);
    let mut lines = summary.lines();
    for message in [
        "PathRecord",
        "ConnectRequest",
        "ConnectReply",
        "ReadyToUse",
        "DisconnectRequest",
        "DisconnectReply",
    ] {
        assert!(
            lines.any(|line| line.contains(message)),
            "{message}: {summary}"
        );
    }
    let request = decode(&["-V", "-Y", "infiniband.cm.req"]);
    for field in [
        "Destination Port: 0x1b58",
        "Destination IP: 127.0.0.1",
        "Path Packet Payload MTU: 0x5",
    ] {
        assert!(request.contains(field), "{field}: {request}");
    }
    assert_eq!(decode(&["-Y", "_ws.malformed"]), "");
}
