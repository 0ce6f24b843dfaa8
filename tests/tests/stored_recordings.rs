//! The recordings that earlier releases made, which `tests/data/README.md` lists.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use crc::{CRC_32_ISO_HDLC, Crc};
use ehca_device::{Replay, ReplayError};

const HEADER: usize = 12;

fn stored(name: &str) -> Vec<u8> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("data");
    fs::read(data.join(format!("{name}.ehcarec"))).unwrap()
}

fn replay(file: Vec<u8>) -> Result<u64, ReplayError> {
    let mut replay = Replay::open(Cursor::new(file))?;
    replay.finish()?;
    assert!(!replay.was_cut_short());
    Ok(replay.events())
}

/// Puts a frame that names one member of the offer before a version 1 file's own.
fn offering(file: &[u8], name: &str, mut value: u64) -> Vec<u8> {
    const OFFER: u8 = 4;
    let mut item = [&[OFFER, 1, name.len() as u8], name.as_bytes()].concat();
    while value >= 0x80 {
        item.push(value as u8 | 0x80);
        value >>= 7;
    }
    item.push(value as u8);
    let body = miniz_oxide::deflate::compress_to_vec(&item, 1);
    let length = (body.len() as u32).to_be_bytes();
    let crc = |bytes: &[u8]| Crc::<u32>::new(&CRC_32_ISO_HDLC).checksum(bytes);
    let crcs = [crc(&length), crc(&body)].map(u32::to_be_bytes);
    let (header, frames) = file.split_at(HEADER);
    [header, &length, crcs.as_flattened(), &body, frames].concat()
}

#[test]
fn each_replays_as_recorded() {
    for (name, events) in [
        ("version-1", 188),
        ("version-1/busy-steps-with-loss", 1328),
        ("version-1/guests-with-loss", 4090),
        ("version-1/held-read", 120),
        ("version-1/host-atomics", 351),
        ("version-1/host-disorder", 370),
        ("version-1/host-events", 2110),
        ("version-1/host-loss", 730),
        ("version-1/host-reads-with-loss", 360),
        ("version-1/host-shared-receives", 1380),
        ("version-1/poked-reads", 241),
        ("version-2", 188),
    ] {
        let replayed = replay(stored(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(replayed, events, "{name}");
    }
}

#[test]
fn a_device_that_does_less_in_a_step_replays_them_too() {
    for name in [
        "version-1/host-atomics",
        "version-1/host-shared-receives",
        "version-1/host-events",
        "version-1/busy-steps-with-loss",
    ] {
        for packets in [1, 100] {
            let replayed = replay(offering(&stored(name), "step", packets));
            replayed.unwrap_or_else(|error| panic!("{name}, in steps of {packets}: {error}"));
        }
    }
}

/// The pace decides which packets a fault hits, so it has to come from the file.
#[test]
fn the_adapters_work_at_the_pace_that_the_recording_names() {
    let file = stored("version-1/host-disorder");
    for (name, value) in [("send_window", 4), ("turn", 8), ("step", 2048)] {
        let replayed = replay(offering(&file, name, value));
        assert!(
            matches!(replayed, Err(ReplayError::Mismatch { .. })),
            "{name}"
        );
    }
}

#[test]
fn the_adapters_offer_what_the_recording_names() {
    let file = stored("version-1/guests-with-loss");
    let difference = |name, value| match replay(offering(&file, name, value)) {
        Err(error @ ReplayError::Mismatch { .. }) => error.to_string(),
        other => panic!("{name}: {other:?}"),
    };
    let features = difference("features", 0x0f);
    assert!(
        features
            .ends_with("load from features) differs: it gave 0x1f in the recording, and now 0xf"),
        "{features}"
    );
    for (name, value) in [
        ("capabilities", 0),
        ("page_sizes", 0x8000_0000),
        ("queue_pairs", 1000),
        ("completion_queues", 1000),
        ("regions", 1000),
        ("windows", 1000),
        ("pages", 1 << 20),
        ("cq_entries", 10_000),
        ("work_slots", 1000),
        ("sges", 100),
        ("reads", 2),
        ("multicast_groups", 100),
        ("group_members", 10),
    ] {
        let difference = difference(name, value);
        assert!(difference.contains("H_QUERY_HCA"), "{name}: {difference}");
    }
}

#[test]
fn an_offer_that_this_release_cannot_make_is_refused_by_name() {
    let file = stored("version-1/held-read");
    for (name, value) in [
        ("features", 1 << 63),
        ("queue_pairs", 1 << 31),
        ("lanes", 2),
    ] {
        let error = replay(offering(&file, name, value)).unwrap_err();
        assert!(matches!(error, ReplayError::Unsupported { .. }), "{error}");
        assert!(error.to_string().contains(name), "{error}");
    }
}
