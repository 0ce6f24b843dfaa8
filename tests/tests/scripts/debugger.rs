//! `next`, `back` and `continue` in replay's shell.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::{Ran, ehca, path};

fn debug(file: &str, stop_at: u64, input: &str) -> Ran {
    ehca(&["replay", file, "--stop-at", &stop_at.to_string()], input)
}

/// Records a script, and gives the file.
fn record(folder: &TempDir, script: &str) -> String {
    let file = folder.path().join("it.rec").to_str().unwrap().to_owned();
    ehca(&["run", "--record", &file, script], "").assert(0, "ok");
    file
}

fn record_text(folder: &TempDir, text: &str) -> String {
    let script = folder.path().join("it.poke");
    fs::write(&script, text).unwrap();
    record(folder, script.to_str().unwrap())
}

/// The numbers of the events that the commands stopped at.
fn stops(ran: &Ran) -> Vec<u64> {
    assert_eq!(ran.status, 0, "{ran:?}");
    let number = |line: &str| line.get(..9)?.strip_suffix("  ")?.trim().parse().ok();
    ran.out.lines().filter_map(number).collect()
}

/// The number of each event whose lines in `--list --trace` hold the text.
fn events_with(file: &str, text: &str) -> Vec<u64> {
    let (mut found, mut event) = (Vec::new(), 0);
    for line in ehca(&["replay", "--list", "--trace", file], "").out.lines() {
        event = (line.get(..8).and_then(|it| it.trim().parse().ok())).unwrap_or(event);
        if line.contains(text) && found.last() != Some(&event) {
            found.push(event);
        }
    }
    found
}

fn after_mark(ran: &Ran) -> &str {
    assert_eq!(ran.status, 0, "{ran:?}");
    ran.out.split_once("mark\n").unwrap().1
}

#[test]
fn any_way_to_an_event_gives_the_same_state_and_the_rest_still_replays() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("data/version-1");
    let random = &mut fastrand::Rng::with_seed(1);
    let names = [
        "held-read",
        "poked-reads",
        "host-loss",
        "host-atomics",
        "guests-with-loss",
    ];
    for name in names {
        let file = data.join(name).with_extension("ehcarec");
        let file = file.to_str().unwrap();
        let whole = ehca(&["replay", file], "").out;
        let events: u64 = whole.split(' ').next().unwrap().parse().unwrap();
        let (mut walk, mut here) = (String::new(), 0);
        for _ in 0..12 {
            let there = random.u64(1..events);
            let verb = if there < here { "back" } else { "next" };
            walk += &format!("{verb} {}\nadvance(1ms)\n", there.abs_diff(here));
            here = there;
        }
        let look = format!("next 0\nprint(\"mark\")\nstatus()\nnext {events}\n");
        let walked = debug(file, 0, &(walk + &look));
        assert_eq!(
            after_mark(&walked),
            after_mark(&debug(file, here, &look)),
            "{name}"
        );
        walked.assert(0, &format!("The recording ends after event {events}."));
    }
}

#[test]
fn continue_stops_at_each_kind_of_breakpoint() {
    let folder = TempDir::new().unwrap();
    let script = "let a = adapter()\nlet q = qp(a)\nconnect(q, q)\nlet inbox = buffer(a, 8)
        send(q, \"hello\", id=42)\nreceive(q, inbox, id=7)\nadvance(1ms)\nq.qpx_sqa = swap(1)
        print(q.qpedx_phh)";
    let file = record_text(&folder, script);
    for (breakpoint, text) in [
        ("", "mistake: "),
        ("mistake", "mistake: "),
        ("hypercall H_MODIFY_QP", "H_MODIFY_QP"),
        ("register qpx_sqa", "qpx_sqa"),
        ("REGISTER qpedx_phh", "qpedx_phh"),
        ("request 0x2a", "wr 0x2a"),
    ] {
        let expected = events_with(&file, text);
        assert!(!expected.is_empty(), "{text}");
        let input = format!("continue {breakpoint}\r\n").repeat(expected.len() + 1);
        assert_eq!(stops(&debug(&file, 0, &input)), expected, "{breakpoint}");
    }
}

#[test]
fn a_memory_breakpoint_finds_the_write_and_going_back_forgets_it() {
    let folder = TempDir::new().unwrap();
    let script = folder.path().join("it.poke");
    let text = "let a = adapter()\nlet q = qp(a)\nconnect(q, q)\nlet inbox = buffer(a, 8)
        receive(q, inbox, id=7)\nsend(q, \"hello\")\nadvance(1ms)\nprint(inbox.address)";
    fs::write(&script, text).unwrap();
    let printed = ehca(&["run", script.to_str().unwrap()], "");
    let address = printed
        .out
        .lines()
        .next()
        .unwrap_or_else(|| panic!("{printed:?}"));
    let file = record_text(&folder, text);
    let delivery = events_with(&file, "RECV SUCCESS");

    let peek = format!("expect peek(hca0, {address}, 5) == \"hello\"\n");
    let input = format!("continue memory hca0 {address} 8\n{peek}");
    assert_eq!(stops(&debug(&file, 0, &input)), delivery);
    assert_eq!(
        stops(&debug(&file, 0, &format!("continue memory {address}"))),
        delivery
    );
    assert_eq!(
        stops(&debug(&file, 0, &format!("continue memory hca1 {address}"))),
        [0_u64; 0]
    );
    debug(&file, 0, &format!("{input}back\n{peek}")).assert(1, "not in the recording");
}

#[test]
fn moving_undoes_changes_and_keeps_variables_while_it_can() {
    let folder = TempDir::new().unwrap();
    let file = record(&folder, &path("held_read.poke"));
    let poke = events_with(&file, "to qpedx_rrva0 of QP 7")[0];
    let input = "let q = find_qp(hca0, 7)\nlet old = q.qpedx_rrva0\nq.qpedx_hcr.hold_reads = 0
        advance(1ms)\nexpect packets(q) > 0\nnext\nexpect q.qpedx_rrva0 != old\nback
        expect q.qpedx_rrva0 == old and q.qpedx_hcr.hold_reads and packets(q) == 0\n";
    let ran = debug(&file, poke - 1, input);
    assert_eq!(stops(&ran), [poke, poke - 1]);
    assert!(!ran.err.contains("variables"), "{ran:?}");

    for (statement, motion) in [
        ("let q = hca0", "back 100000"),
        ("let q = adapter()", "next"),
    ] {
        let ran = debug(
            &file,
            poke,
            &format!("{statement}\n{motion}\nnext 100000\n"),
        );
        ran.assert(0, "The recording ends after");
        assert!(ran.err.contains("Your variables are dropped"), "{ran:?}");
    }
}

#[test]
fn the_commands_words_are_still_variables_and_bad_commands_are_explained() {
    let folder = TempDir::new().unwrap();
    let file = record(&folder, &path("held_read.poke"));
    let input = "let next = 5\nnext = next + 1\nnext\nnext 2\nlet back = next\nback - 1\nback 1\n";
    let ran = debug(&file, 3, input);
    assert_eq!(stops(&ran), [5, 4]);
    assert!(
        ran.out.contains("\n6\n") && ran.out.contains("\n5\n"),
        "{ran:?}"
    );
    for (command, message) in [
        ("next soon", "\"soon\" is not a number"),
        ("back 1 2", "takes a number of events"),
        ("continue register qpx_none", "no register \"qpx_none\""),
        ("continue hypercall h_none", "no hypercall \"h_none\""),
        (
            "continue memory 0xffffffffffffffff 2",
            "passes the last address",
        ),
        ("continue on", "no breakpoint"),
    ] {
        debug(&file, 3, command).assert(2, message);
    }
    debug(&file, 3, "help continue").assert(0, "continue request ID");
    debug(&file, 3, "back 9").assert(0, "the start of the recording");
}
