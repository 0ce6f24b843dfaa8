//! A recording of IBM's driver, which lets it judge the device where there is no guest.

use std::fs::{self, File};
use std::path::Path;

use ehca_device::{Action, Fault, Replay, ReplayError};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use rustix::process::Signal;

use crate::guest::{A, B, Mode, Pair};
use crate::host::{Subnet, assert_contains};
use crate::initramfs::{KERNELS, WITH_VERBS};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data/stock-driver.ehcarec");

fn open(path: impl AsRef<Path>) -> Replay {
    Replay::open(File::open(path).unwrap()).unwrap()
}

/// Replays a recording, and checks that both drivers moved data in it.
fn replay(path: &Path) {
    let size = fs::metadata(path).unwrap().len();
    assert!(size < 1 << 20, "{size} bytes");
    let mut replay = open(path);
    let mut counters = Vec::new();
    while let Some(event) = replay
        .next_event()
        .unwrap_or_else(|error| panic!("{error}"))
    {
        // An adapter's totals leave with it.
        if event.to_string().contains("H_FREE_RESOURCE") {
            let adapters = replay.subnet().status().adapters;
            counters = adapters.iter().map(|adapter| adapter.counters).collect();
        }
    }
    assert!(!replay.was_cut_short());
    assert_eq!(counters.len(), 2);
    for counters in counters {
        assert!(counters.bytes_received > 60_000, "{counters:?}");
        assert!(counters.completions > 100, "{counters:?}");
        assert!(counters.interrupts > 50, "{counters:?}");
        assert_eq!(counters.mistakes, 0);
    }
}

#[test]
fn the_stock_driver_would_see_what_it_saw() {
    replay(STORED.as_ref());
}

/// The number of the event in which adapter 1's driver can first see the reply to its `nth` call of `opcode`.
fn event_of(opcode: Opcode, nth: u64) -> u64 {
    let mut replay = open(STORED);
    let mut run_to = |start: &str| {
        while !(replay.next_event().unwrap().unwrap().to_string()).starts_with(start) {}
    };
    (0..nth).for_each(|_| run_to(&format!("adapter 1: {opcode}(")));
    // A query's reply is in memory as soon as the call is over.
    if opcode != Opcode::H_QUERY_HCA {
        run_to("adapter 1: load from r4");
    }
    replay.events()
}

#[test]
fn one_changed_reply_stops_the_replay_where_the_driver_reads_it() {
    for (opcode, nth) in [
        (Opcode::H_QUERY_HCA, 1),
        (Opcode::H_REGISTER_RPAGES, 100),
        (Opcode::H_MODIFY_QP, 20),
    ] {
        let action = Action::FailHypercall {
            opcode: Some(opcode.0),
            code: ReturnCode::H_HARDWARE.0,
        };
        let mut replay = open(STORED);
        let fault = Fault::new(action).adapter(1).nth(nth);
        replay.subnet().inject(fault).unwrap();
        match replay.finish() {
            Err(ReplayError::Mismatch {
                event,
                input,
                difference,
            }) => {
                assert_eq!(event, event_of(opcode, nth), "{input}: {difference}");
                assert_contains(&difference, "in the recording, and now");
            }
            other => panic!("{opcode}: {other:?}"),
        }
    }
}

#[test]
#[ignore = "needs EHCA_PSERIES_KERNEL and EHCA_PSERIES_VERBS"]
fn pseries_libehca_and_the_driver_make_a_recording_that_replays() {
    let dir = tempfile::tempdir().unwrap();
    let fresh = dir.path().join("stock-driver.ehcarec");
    let subnet = Subnet::serve(&["--strict", "--record", fresh.to_str().unwrap()]);
    let mut pair = Pair::boot(subnet, &KERNELS[0], &WITH_VERBS, Mode::Connected);
    let Pair { a, b, .. } = &mut pair;
    a.run(&format!("ping {B} 50 56 60000"));
    a.run(&format!("ping {B} 1 60000 60000"));
    b.serve_rds(B);
    a.run(&format!("rds-rdma {A} {B} good-key"));
    a.run("/corners immediate");
    a.run("/corners migration");
    a.may_close_connections();
    b.may_close_connections();
    b.unbind();

    let mut subnet = pair.shut_down();
    subnet.server.signal(Signal::TERM);
    subnet.server.expect_success();
    replay(&fresh);
}
