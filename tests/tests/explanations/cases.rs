//! The scripts in `tests/mistakes`, each with the one mistake that its first line names.

use std::process::Command;

use crate::assert_says;

/// The exit status of `ehca run`, and all that it prints.
fn run(name: &str, options: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ehca-under-test"));
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/mistakes"));
    let output = command.arg("run").args(options).arg(name).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), printed)
}

#[test]
fn a_script_that_fails_is_told_why() {
    for (name, cause) in [
        (
            "first_psn.poke",
            "the ends disagree on the PSN: the peer expects 5, and ours is 100",
        ),
        (
            "mtu.poke",
            "the ends disagree on the path MTU: ours is BYTES_4096, and the peer's BYTES_1024",
        ),
        (
            "no_doorbell.poke",
            "the RDMA_WRITE with id 42 is in slot 0, but no doorbell has announced it",
        ),
        (
            "unarmed.poke",
            "CQ 1: it is not armed, so its latest completion raised no event",
        ),
    ] {
        let (status, printed) = run(name, &[]);
        assert_says(&printed, cause);
        assert_eq!(status, 1);
    }
}

#[test]
fn what_passes_in_strict_mode_fails_in_conformance_mode() {
    for (name, cause) in [
        ("half_doorbell.poke", "qpx_sqa, QP 6: it is half-written"),
        ("missing_right.poke", "(REMOTE_WRITE of 2 bytes at"),
        (
            "missing_right.poke",
            "which has LOCAL_WRITE), so it failed with REMOTE_ACCESS",
        ),
        (
            "ring_overlap.poke",
            "the receive ring of QP 4 overlaps the send ring of QP 4",
        ),
    ] {
        assert_eq!(run(name, &["--strict"]).0, 0, "{name}");
        let (status, printed) = run(name, &["--conformance"]);
        assert_says(&printed, cause);
        assert_says(&printed, "Conformance: 1 finding");
        assert_eq!(status, 1, "{name}");
    }
}

#[test]
fn a_suite_has_one_report() {
    let scripts = ["--conformance", "--json", "../scripts/driver.poke"];
    let (status, printed) = run("../scripts/held_read.poke", &scripts);
    let document: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let report = &document["conformance"];
    assert_eq!((status, &report["findings"]), (0, &serde_json::json!([])));
    assert_eq!(report["operations"]["SEND"], 40);
    assert!(report["operations"]["RDMA_READ"].as_u64() > Some(0));
    assert_eq!(report["hypercalls"]["H_FREE_RESOURCE"], 5);
}
