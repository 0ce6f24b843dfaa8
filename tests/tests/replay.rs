//! Recordings: what replays, what is found to differ, and what is refused.

#[path = "transport/support.rs"]
mod support;

use std::io::{Cursor, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use ehca_device::{Action, Fault, Replay, ReplayError, Runner};
use ehca_driver::*;
use support::{Tap, scribble};

const HEADER: usize = 12;

/// Sends, writes, reads and adds, with packets lost and late. Ends with a DMA error.
fn traffic(subnet: &Subnet, clock: Clock, features: Features) -> Result<()> {
    let options = Options::default().features(features).event_entries(1);
    let open = || Context::open(LocalLink::new(subnet, clock)?, options);
    let (a, b) = Bench::builder()
        .mtu(Mtu::BYTES_256)
        .timeout(10)
        .pair(&open()?, &open()?)?;
    let faults = [
        Action::Drop,
        Action::Reorder,
        Action::Duplicate,
        Action::Delay(Duration::from_micros(70)),
    ];
    for (seed, action) in (0..).zip(faults) {
        subnet
            .inject(Fault::new(action).rate(0.03).seed(seed))
            .unwrap();
    }
    let data = scribble(&a.buffer, 3000, 1);
    for _ in 0..4 {
        b.qp.post_receive(0, &[b.buffer.sge(..3000)])?;
        b.cq.arm(Notify::Any)?;
        a.qp.post_all([
            Work::send(a.buffer.sge(..3000)),
            Work::write(a.buffer.sge(..1000), b.buffer.remote(4096)),
            Work::read(a.buffer.sge(4096..5096), b.buffer.remote(4096)),
            Work::fetch_add(a.buffer.sge(8192..8200), b.buffer.remote(8192), 3),
        ])?;
        [&a.cq; 4]
            .iter()
            .chain([&&b.cq])
            .try_for_each(|cq| cq.wait()?.ok().map(drop))?;
        b.context.next_event()?;
    }
    assert_eq!(b.buffer.to_vec(..3000), data);
    subnet.clear_faults();
    b.context.adapter().unwrap().unmap_all();
    a.qp.post(Work::write(a.buffer.sge(..8), b.buffer.remote(0)))?;
    assert_ne!(a.cq.wait()?.status, Status::SUCCESS);
    Ok(())
}

fn record(run: impl FnOnce(&Subnet) -> Result<()>) -> Vec<u8> {
    let (subnet, file) = (Subnet::new(), Tap::default());
    subnet.record(file.clone()).unwrap();
    run(&subnet).unwrap();
    subnet.end_recording().unwrap();
    file.file(&subnet)
}

fn sample() -> Vec<u8> {
    record(|subnet| traffic(subnet, Clock::Virtual, Features::all()))
}

fn replay(file: &[u8]) -> std::result::Result<Replay, ReplayError> {
    let mut replay = Replay::open(Cursor::new(file.to_vec()))?;
    replay.finish().map(|()| replay)
}

#[test]
fn traffic_under_faults_replays_on_either_clock_and_beside_a_capture() {
    for features in [Features::empty(), Features::all()] {
        let virtual_time = record(|subnet| {
            subnet.capture(std::io::sink());
            traffic(subnet, Clock::Virtual, features)
        });
        let real_time = record(|subnet| {
            let _runner = Runner::spawn(subnet)?;
            traffic(subnet, Clock::Real, features)
        });
        for file in [virtual_time, real_time] {
            let replay = replay(&file).unwrap();
            assert!(replay.events() > 100 && !replay.was_cut_short());
        }
    }
}

/// Replays `file` with a fault that it was not recorded with, and gives the mismatch.
fn mismatch(file: &[u8], fault: Fault) -> (String, String) {
    let mut replay = Replay::open(Cursor::new(file.to_vec())).unwrap();
    replay.subnet().inject(fault).unwrap();
    match replay.finish() {
        Err(ReplayError::Mismatch {
            event,
            input,
            difference,
        }) if event == replay.events() => (input, difference),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_device_that_answers_writes_or_interrupts_differently_fails_at_that_event() {
    let file = sample();
    let (opcode, code) = (Some(0x18c), -1);
    let (input, difference) = mismatch(
        &file,
        Fault::new(Action::FailHypercall { opcode, code }).adapter(1),
    );
    assert!(input.starts_with("adapter 1: H_DEFINE_AQP1"), "{input}");
    assert!(
        difference.contains("H_SUCCESS") && difference.contains("now H_HARDWARE"),
        "{difference}"
    );
    let (input, difference) = mismatch(&file, Fault::new(Action::Drop));
    assert!(
        input == "a step" && difference.contains("now nothing"),
        "{difference}"
    );
    let (_, difference) = mismatch(&file, Fault::new(Action::LoseInterrupt));
    assert!(difference.contains("interrupts"), "{difference}");
}

#[test]
fn a_recording_that_is_cut_short_replays_up_to_the_cut() {
    let file = record(|subnet| {
        traffic(subnet, Clock::Virtual, Features::all())?;
        subnet.advance(Duration::from_secs(1));
        traffic(subnet, Clock::Virtual, Features::empty())
    });
    let all = replay(&file).unwrap().events();
    for (end, events) in [
        (HEADER, 0..1),
        (HEADER + 5, 0..1),
        (file.len() - 1, 100..all),
    ] {
        let replay = replay(&file[..end]).unwrap();
        assert!(replay.was_cut_short() && events.contains(&replay.events()));
    }
}

#[test]
fn a_file_that_is_foreign_newer_or_damaged_is_refused() {
    let file = sample();
    for foreign in [&b""[..], &file[..HEADER - 1], b"#!/bin/sh\necho hello\n"] {
        assert!(matches!(replay(foreign), Err(ReplayError::NotARecording)));
    }
    let flipped = |at: usize| {
        let mut file = file.clone();
        file[at] ^= 2;
        replay(&file)
    };
    assert!(matches!(
        flipped(HEADER - 2),
        Err(ReplayError::Version(0x202))
    ));
    for at in (HEADER..HEADER + 13).chain([file.len() / 2, file.len() - 1]) {
        assert!(
            matches!(flipped(at), Err(ReplayError::Damaged { .. })),
            "byte {at}"
        );
    }
}

#[test]
fn a_full_disk_stops_the_recording_and_not_the_subnet() -> Result<()> {
    let subnet = Subnet::new();
    subnet.record(Cursor::new([0; 100])).unwrap();
    for _ in 0..2 {
        traffic(&subnet, Clock::Virtual, Features::all())?;
        subnet.advance(Duration::from_secs(1));
    }
    assert!(subnet.end_recording().is_err());
    assert!(
        subnet.record(std::io::sink()).is_err(),
        "it is too late to start"
    );
    Ok(())
}

const MEBIBYTE: usize = 1 << 20;

/// Writes `count` messages of 1 MiB that cannot be compressed, and calls `each` after every one.
fn write_random_data(subnet: &Subnet, count: usize, each: impl Fn()) -> Result<()> {
    let open = || Context::open(LocalLink::new(subnet, Clock::Virtual)?, Options::default());
    let (a, b) = Bench::builder()
        .buffer_size(MEBIBYTE)
        .pair(&open()?, &open()?)?;
    scribble(&a.buffer, MEBIBYTE, 1);
    for _ in 0..count {
        a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(0)))?;
        a.cq.wait()?.ok()?;
        each();
    }
    Ok(())
}

#[test]
fn a_payload_is_stored_once() {
    let file = record(|subnet| write_random_data(subnet, 1, || ()));
    assert!(
        (MEBIBYTE..MEBIBYTE * 11 / 10).contains(&file.len()),
        "{}",
        file.len()
    );
    replay(&file).unwrap();
}

/// A file whose writes wait while the lock is held for writing.
struct Stalling(Arc<RwLock<()>>);

impl Write for Stalling {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        drop(self.0.read());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_stalled_file_holds_the_subnet_up_only_when_the_queue_is_full() {
    let (subnet, lock, written) = (
        Subnet::new(),
        Arc::new(RwLock::new(())),
        AtomicUsize::new(0),
    );
    subnet.record(Stalling(Arc::clone(&lock))).unwrap();
    let count = || _ = written.fetch_add(1, Ordering::Relaxed);
    thread::scope(|scope| {
        let _stall = lock.write().unwrap();
        scope.spawn(|| write_random_data(&subnet, 40, count).unwrap());
        for _ in 0..6000 {
            if written.load(Ordering::Relaxed) < 16 {
                thread::sleep(Duration::from_millis(10));
            }
        }
        thread::sleep(Duration::from_millis(200));
        let written = written.load(Ordering::Relaxed);
        assert!((16..=24).contains(&written), "{written} MiB");
    });
    assert_eq!(written.into_inner(), 40);
    subnet.end_recording().unwrap();
}

#[test]
fn a_device_may_finish_early_what_a_busy_step_left() {
    // The first step sends all 512 packets, and leaves the ACK and the completion to the second.
    let file = record(|subnet| {
        let open = || Context::attach(subnet);
        let builder = Bench::builder().mtu(Mtu::BYTES_256).buffer_size(512 * 256);
        let (a, b) = builder.pair(&open()?, &open()?)?;
        a.qp.post(Work::write(a.buffer.sge(..), b.buffer.remote(0)))?;
        assert!(subnet.step(subnet.now()).busy);
        a.context.link().load(Bar::Control, 0)?;
        a.cq.wait()?.ok().map(drop)
    });
    let mut replay = Replay::open(Cursor::new(file)).unwrap();
    let counters = |replay: &Replay| {
        replay
            .subnet()
            .status()
            .adapters
            .first()
            .map(|it| it.counters)
    };
    while counters(&replay).is_none_or(|it| it.packets_sent == 0) {
        replay.next_event().unwrap().unwrap();
    }
    assert_eq!(counters(&replay).unwrap().completions, 0);
    replay.subnet().settle();
    assert_eq!(counters(&replay).unwrap().completions, 1);
    replay.finish().unwrap();
}
