//! What `ehca status` says of the ways in which a connection is set up wrongly.

use crate::run_strictly;

const ENDS: &str = "let a = adapter()\nlet b = adapter()\nlet qa = qp(a)\nlet qb = qp(b)";

/// The stall just after a read is posted, and when its retries have had time to run out.
fn stalls(setup: &str) -> Vec<String> {
    let script = format!(
        "{ENDS}\n{setup}\nread(qa, buffer(a, 8), buffer(b, 8))
        print(inspect(qa).stall)\nadvance(5s)\nprint(inspect(qa).stall)"
    );
    let (_, printed) = run_strictly("stall.poke", &script).unwrap();
    printed.lines().map(Into::into).collect()
}

#[test]
fn the_cause_is_named_both_while_it_waits_and_after_it_has_given_up() {
    for (setup, cause) in [
        ("connect_to(qa, 99, 6)", "no adapter has LID 99"),
        ("connect_to(qa, 4, 77)", "LID 4 has no QP 77"),
        ("connect_to(qa, 4, 4)", "the peer is not RC"),
        ("connect_to(qa, 4, 6)", "the peer is in RESET"),
        (
            "connect_to(qa, 4, 6)\nconnect_to(qb, 2, 9)",
            "the peer answers to LID 2 QP 9",
        ),
        (
            "connect(qa, qb)\nlink(b, 1, up=0)",
            "the port with LID 4 is not active",
        ),
        (
            "connect(qa, qb)\nqb.qpedx_hcr.hold_reads = 1",
            "the peer's hold_reads keeps a read waiting",
        ),
    ] {
        let expected = ["it waits for a response", "it failed after retries"];
        assert_eq!(stalls(setup), expected.map(|own| format!("{own}; {cause}")));
    }
}

#[test]
fn first_psns_that_differ_are_named() {
    assert_eq!(
        stalls("connect_to(qa, 4, 6, psn=5)\nconnect_to(qb, 2, 6, psn=500)"),
        ["it waits for a response", "it failed after retries"].map(|own| {
            format!("{own}; the ends disagree on the PSN: the peer expects 500, and ours is 5")
        })
    );
}

#[test]
fn a_sound_peer_is_not_blamed_for_lost_packets() {
    for loser in ["qa", "qb"] {
        let setup = format!("connect(qa, qb, psn=0xffffff)\nfault(DROP, qp={loser})");
        assert_eq!(stalls(&setup), ["it waits for a response", ""]);
    }
}
