//! `ehca replay`.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::{ehca, path, scripts};

struct Recording {
    _folder: TempDir,
    file: String,
}

impl Recording {
    fn empty() -> Self {
        let folder = TempDir::new().unwrap();
        let file = folder.path().join("it.rec").to_str().unwrap().into();
        Self {
            _folder: folder,
            file,
        }
    }

    fn of(script: &str) -> Self {
        let recording = Self::empty();
        ehca(&["run", "--record", &recording.file, &path(script)], "").assert(0, "ok");
        recording
    }
}

#[test]
fn every_script_replays() {
    for (name, _) in scripts() {
        let recording = Recording::of(&name);
        let ran = ehca(&["replay", "--json", &recording.file], "");
        let document: Value = serde_json::from_str(&ran.out).unwrap();
        assert!(
            ran.status == 0 && document["events"].as_u64() > Some(50),
            "{name}: {ran:?}"
        );
        assert!(document["cut_short"] == false && document["mismatch"].is_null());
    }
}

#[test]
fn it_stops_at_an_event_and_opens_the_shell_there() {
    let recording = Recording::of("held_read.poke");
    let listed = ehca(&["replay", "--list", "--trace", &recording.file], "").out;
    let (before, _) = listed.split_once("to qpedx_rrva0 of QP 7").unwrap();
    let poke: u64 = before.lines().last().unwrap()[..7].trim().parse().unwrap();
    let stop_at = |event: u64, input| {
        ehca(
            &["replay", &recording.file, "--stop-at", &event.to_string()],
            input,
        )
    };

    let look = "let q = find_qp(hca0, 7)
        expect q.qpedx_hcr.hold_reads and packets(q) == 0
        q.qpedx_rrva0 - packet(find_qp(hca0, 6)).address";
    stop_at(poke - 1, look).assert(0, "\n0\n");
    stop_at(poke, look).assert(0, "\n4096\n");
    stop_at(1 << 40, "").assert(2, "the recording has only");
}

#[test]
fn a_cut_recording_says_so_and_a_damaged_or_newer_one_is_refused() {
    let recording = Recording::of("held_read.poke");
    let whole = fs::read(&recording.file).unwrap();
    let replay = |bytes: &[u8]| {
        fs::write(&recording.file, bytes).unwrap();
        ehca(&["replay", &recording.file], "")
    };
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    replay(&whole[..whole.len() - 1]).assert(0, "cut short");
    replay(&flipped(40)).assert(2, "damaged");
    replay(&flipped(10)).assert(2, "version 514");
    replay(&whole[..11]).assert(2, "no whole header");
}

/// A header and whole frames from two runs make a recording of what no device would have done.
#[test]
fn a_reply_that_differs_fails_at_its_event() {
    let recording = Recording::empty();
    let frames_of = |base: u64| {
        let script =
            format!("let a = raw_adapter()\na.page_base = {base}\nadvance(1s)\nprint(a.page_base)");
        ehca(&["run", "--record", &recording.file, "-"], &script).assert(0, "ok");
        let mut bytes = fs::read(&recording.file).unwrap();
        let first_length = u32::from_be_bytes(bytes[12..16].try_into().unwrap());
        let rest = bytes.split_off(24 + first_length as usize);
        (bytes, rest)
    };
    fs::write(
        &recording.file,
        [frames_of(0x1000).0, frames_of(0x2000).1].concat(),
    )
    .unwrap();

    let ran = ehca(
        &["replay", &recording.file, "--stop-at", "99"],
        "hca0.page_base",
    );
    ran.assert(
        1,
        "(adapter 0: load from page_base) differs: it gave 0x2000 in the recording, and now 0x1000",
    );
    assert_eq!(ran.out, "4096\n");
}
