//! InfiniBand's diagnostics under the built-in manager.

use std::process::Command;

use ehca_device::vfio_user::adapter_socket;
use ehca_driver::{Bench, Context, Work};
use rustix::process::Signal;

use crate::sandbox::Sandbox;

/// Opens an adapter of `serve`, which makes its ports active.
pub(crate) fn open(sandbox: &Sandbox, index: usize) -> Context {
    Context::connect(adapter_socket(sandbox.path("subnet"), index)).unwrap()
}

/// Gives each tool in a script ten seconds for a reply. They allow one, which a busy machine can exceed.
pub(crate) fn patient(script: &str) -> String {
    const TOOLS: &str = "ibaddr iblinkinfo ibnetdiscover ibping ibportstate ibqueryerrors ibroute ibtracert \
        perfquery saquery sminfo smpquery";
    let lengthen = |word: &str| match TOOLS.split(' ').any(|tool| tool == word) {
        true => format!("{word} -t 10000"),
        false => word.to_owned(),
    };
    Vec::from_iter(script.split(' ').map(lengthen)).join(" ")
}

/// The value in the first line of the form `name:....value`.
#[track_caller]
pub(crate) fn field<'a>(output: &'a str, name: &str) -> &'a str {
    let value = |line: &'a str| {
        line.trim()
            .strip_prefix(name)
            .filter(|it| it.starts_with([':', '.']))
    };
    let value = output
        .lines()
        .find_map(value)
        .unwrap_or_else(|| panic!("no {name} in {output}"));
    value.trim_start_matches([':', '.'])
}

#[track_caller]
fn assert_has(output: &str, parts: &[&str]) {
    let squeezed = output.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "no {part:?} in {output}");
    }
}

/// Checks what the tools say of adapter 1, which has the LIDs 4 and 5, wherever `run` runs them.
pub(crate) fn check_tools(sandbox: &Sandbox, run: &dyn Fn(&str) -> String) {
    let run = |script: &str| run(&patient(script));
    let _peer = open(sandbox, 1);
    assert_has(
        &run("ibnetdiscover"),
        &[
            r#"Switch 129 "S-0002550100000100" # "Emulated leaf 0" base port 0 lid 1"#,
            r#"[4] "H-0002550000000200"[2](2550000000202) # "Emulated eHCA" lid 5 4xDDR"#,
        ],
    );
    assert_has(
        &run("iblinkinfo"),
        &[
            "1 3[ ] ==( 4X 5.0 Gbps Active/ LinkUp)==> 4 1[ ]",
            "1 129[ ] ==( Down/ Polling)",
        ],
    );
    assert_has(
        &run("ibtracert 4 5"),
        &[
            "[1] -> switch port {0x0002550100000100}[3] lid 1-1",
            "[4] -> ca port {0x0002550000000202}[2] lid 5-5",
        ],
    );
    assert_has(
        &run("ibroute 1"),
        &[
            "0x0001 000 : (Switch",
            "0x0005 004 : (Channel Adapter portguid 0x0002550000000202",
        ],
    );
    assert_eq!(
        field(&run("smpquery nodeinfo 5"), "PortGuid"),
        "0x0002550000000202"
    );
    assert_eq!(field(&run("smpquery -D portinfo 0,1,3"), "Lid"), "4");
    assert_eq!(
        field(&run("smpquery -D nodeinfo 0"), "NodeType"),
        "Channel Adapter"
    );
    assert_has(
        &run("smpquery pkeys 4"),
        &["0: 0xffff 0x0000", "16 pkeys capacity"],
    );
    assert_has(
        &run("sminfo"),
        &["sm lid 1 sm guid 0x2550100000100", "SMINFO_MASTER"],
    );
    assert_has(
        &run("ibaddr -G 0x0002550000000202"),
        &["GID fe80::2:5500:0:202 LID start 0x5 end 0x5"],
    );
    assert_has(
        &run("saquery"),
        &["0x0002550100000100", "0x0002550000000202"],
    );
    assert_eq!(field(&run("saquery PIR 5/2"), "LinkState"), "Active");
    assert_eq!(field(&run("saquery LR 5/2"), "ToPort"), "4");
    assert_eq!(
        field(&run("saquery --src-to-dst 4:5"), "dgid"),
        "fe80::2:5500:0:202"
    );
    assert_has(&run("saquery -s"), &["EndPortLid..............1"]);
    assert_has(&run("! ibportstate 1 3 disable 2>&1"), &["failed"]);

    assert_has(&run("ibqueryerrors"), &["0 bad nodes found"]);
    let fault = |words: &str| sandbox.script(&format!("./ehca fault --dir subnet {words}"));
    fault("link down --adapter 1 --port 2");
    fault("clear");
    assert_eq!(field(&run("perfquery 5 2"), "LinkDownedCounter"), "1");
    assert_has(
        &run("ibqueryerrors || true"),
        &[
            "port 4: [LinkDownedCounter == 1]",
            "port 2: [LinkDownedCounter == 1]",
        ],
    );
    assert_eq!(
        field(
            &run("perfquery -R 5 2 && perfquery 5 2"),
            "LinkDownedCounter"
        ),
        "0"
    );

    let mut server = sandbox.join("stdbuf -oL /usr/sbin/ibping -S -d");
    server.wait_for("starting to serve");
    let lid = sandbox.status().adapters[2].ports[0].lid;
    assert_has(
        &run(&format!("ibping -f -c 3 {lid}")),
        &["3 packets transmitted, 3 received"],
    );
}

#[test]
#[ignore = "needs infiniband-diags"]
fn the_tools_give_right_answers() {
    let sandbox = Sandbox::new();
    let _server = sandbox.serve_with(&["--adapters", "2"]);
    check_tools(&sandbox, &|script| sandbox.script(script));
}

#[test]
#[ignore = "needs infiniband-diags"]
fn a_full_subnet_is_found_and_listed() {
    let sandbox = Sandbox::new();
    let _server = sandbox.serve_with(&["--adapters", "255"]);
    let count = |script, start| {
        sandbox
            .script(&patient(script))
            .lines()
            .filter(|it| it.starts_with(start))
            .count()
    };
    assert_eq!(count("exec ibnetdiscover", "Ca\t"), 256);
    assert_eq!(count("exec saquery", "NodeRecord"), 512 + 5);
    assert_eq!(count("exec saquery LR", "LinkRecord"), 2 * (512 + 4));
}

#[test]
#[ignore = "needs infiniband-diags and tshark"]
fn perfquery_agrees_with_a_capture() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve_with(&["--adapters", "2", "--pcap", "all.pcap"]);
    let (a, b) = Bench::builder()
        .pair(&open(&sandbox, 0), &open(&sandbox, 1))
        .unwrap();
    for length in [1, 4097, 60_000] {
        for work in [Work::write, Work::read] {
            a.qp.post(work(a.buffer.sge(..length), b.buffer.remote(0)))
                .unwrap();
            a.cq.wait().unwrap().ok().unwrap();
        }
    }
    let names = ["PortXmitData", "PortXmitPkts", "PortRcvData", "PortRcvPkts"];
    let counts = |script| {
        let output = sandbox.script(&patient(script));
        names.map(|name| field(&output, name).parse::<u64>().unwrap())
    };
    let (of_adapter, of_switch) = (counts("perfquery -x 4 1"), counts("perfquery 1 3"));
    server.signal(Signal::TERM);
    server.finish();

    let fields = ["slid", "dlid", "pktlen"].map(|name| format!("-einfiniband.lrh.{name}"));
    let tshark = Command::new("tshark")
        .args(["-Tfields", "-r"])
        .arg(sandbox.path("all.pcap"))
        .args(fields)
        .output();
    let mut captured = [0; 4];
    for line in String::from_utf8(tshark.unwrap().stdout).unwrap().lines() {
        let numbers: Vec<u64> = line.split('\t').map(|it| it.parse().unwrap()).collect();
        for direction in (0..2).filter(|&direction| numbers[direction] == 4) {
            captured[2 * direction] += numbers[2];
            captured[2 * direction + 1] += 1;
        }
    }
    let [words_out, packets_out, words_in, packets_in] = captured;
    assert!(words_out > 16_000);
    assert_eq!(of_switch, [words_in, packets_in, words_out, packets_out]);
    // The adapter's answer, of 72 words, had not yet left when it was written.
    assert_eq!(
        of_adapter,
        [words_out - 72, packets_out - 1, words_in, packets_in]
    );
}

#[test]
fn a_program_finds_its_own_counters_in_sysfs() {
    let script = r#"cd /sys/class/infiniband/ehca0/ports/1/counters && read -r before <link_downed &&
        ls | wc -l && cat port_xmit_data &&
        for state in down up; do "$OLDPWD/ehca" fault --dir "$EHCA_DIR" link $state --adapter 0 --port 1; done &&
        read -r after <link_downed && echo "$before $after""#;
    let output = Sandbox::new().check(&["sh", "-c", script]);
    assert!(
        output.starts_with("21\n0\n") && output.ends_with("0 1\n"),
        "{output}"
    );
}
