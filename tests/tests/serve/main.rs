//! `ehca serve`, and `status`, `fault` and `trace` against it.

mod faults;
mod operations;
mod process;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Output, Stdio};
use std::time::Duration;

use ehca_device::vfio_user::Client;
use ehca_device::{Bar, Replay, control};
use ehca_driver::{Rights, Work};
use ehca_mmio::hypercall::{Opcode, ReturnCode};
use process::{Running, Serve, ehca, eventually};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Resource, Signal};
use tempfile::TempDir;

#[track_caller]
fn assert_refused(output: &Output, reason: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(reason), "{message}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
}

#[test]
fn stops_cleanly_on_a_signal_and_replaces_what_a_crash_left() {
    let directory = TempDir::new().unwrap();
    for (signal, code, left) in [
        (Signal::KILL, None, 4),
        (Signal::TERM, Some(0), 0),
        (Signal::INT, Some(0), 0),
        (Signal::HUP, Some(0), 0),
    ] {
        let mut serve = Serve::start_in(directory.path(), &[]);
        let pair = serve.pair();
        pair.transfer(1);
        assert_eq!(serve.process.stop(signal), code);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), left);
    }
}

#[test]
fn the_printed_arguments_survive_a_shell() {
    use std::io::BufRead;
    let parent = TempDir::new().unwrap();
    let directory = parent.path().join("a 'b\" $c,d");
    let mut serve = Running(
        ehca("serve", &directory, &[])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut lines = std::io::BufReader::new(serve.0.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let line = lines.find(|line| line.contains("-device")).unwrap();
    let script = format!("set -- {line}; printf %s \"$2\"");
    let echoed = std::process::Command::new("sh")
        .args(["-c", &script])
        .output()
        .unwrap();
    let device: serde_json::Value = serde_json::from_slice(&echoed.stdout).unwrap();
    assert_eq!(device["x-msg-timeout"], 600_000);
    Client::connect(device["socket"]["path"].as_str().unwrap()).unwrap();
}

#[test]
fn bad_paths_are_explained_and_nothing_is_lost() {
    let serve = Serve::start(&[]);
    let file = serve.directory.join("kept");
    fs::write(&file, "keep me").unwrap();
    let (kept, elsewhere) = (file.to_str().unwrap(), serve.directory.join("other"));
    for (directory, arguments, reason) in [
        (
            serve.directory.clone(),
            &["--pcap", kept][..],
            "in use by a running server",
        ),
        (serve.directory.join("x".repeat(100)), &[], "too long"),
        (file.join("below"), &[], "cannot make the directory"),
        ("/proc/sys".into(), &[], "cannot listen on"),
        (
            elsewhere.clone(),
            &["--pcap", kept, "--record", kept],
            "the same file",
        ),
        (
            elsewhere.clone(),
            &["--pcap", kept, "--record", "/proc/sys/x"],
            "cannot write",
        ),
        (elsewhere.clone(), &["--adapters", "257"], "1..=256"),
        (
            elsewhere.clone(),
            &["--group", "no such group"],
            "there is no such group",
        ),
        (elsewhere.clone(), &["--pci-id", "1014"], "1014:e4ca"),
    ] {
        assert_refused(
            &ehca("serve", &directory, arguments).output().unwrap(),
            reason,
        );
    }
    assert_refused(
        &ehca("status", &elsewhere, &[]).output().unwrap(),
        "no server is listening",
    );
    assert_eq!(fs::read(file).unwrap(), b"keep me");
    serve.pair().transfer(1);
}

#[test]
fn sockets_are_private_and_a_group_gets_only_the_adapters() {
    let group = rustix::process::getegid().as_raw().to_string();
    for (arguments, expected) in [
        (&[][..], [0o700, 0o600, 0o600, 0o600]),
        (&["--group", &group], [0o750, 0o660, 0o600, 0o600]),
    ] {
        let serve = Serve::start(arguments);
        let mode = |name| fs::metadata(serve.directory.join(name)).unwrap().mode() & 0o777;
        assert_eq!(
            [".", "hca1.sock", "any.sock", "control.sock"].map(mode),
            expected
        );
    }
}

#[test]
fn ordinary_memory_is_reached_with_and_without_the_filter() {
    let filters = [&[][..], &["--no-seccomp"]].map(|arguments| {
        let serve = Serve::start(arguments);
        let pair = serve.pair();
        let mut heap = vec![0u8; 100_000];
        let start = heap.as_mut_ptr();
        // SAFETY: `heap` is not touched until the region has been dropped.
        let region = unsafe {
            pair.b
                .pd
                .register(start, heap.len(), start as u64, Rights::all())
        }
        .unwrap();
        pair.a.buffer.fill(7);
        pair.a
            .qp
            .post(Work::write(pair.a.buffer.sge(..), region.remote(1)))
            .unwrap();
        pair.a.cq.wait().unwrap().ok().unwrap();
        drop(region);
        assert_eq!([heap[0], heap[1], heap[65536], heap[65537]], [0, 7, 7, 0]);
        serve.statistic("Seccomp_filters")
    });
    assert_eq!(filters[0], filters[1] + 1);
}

#[test]
fn an_idle_server_sleeps() {
    let serve = Serve::start(&[]);
    let pair = serve.pair();
    pair.transfer(1);
    let activity = || {
        ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(|name| serve.statistic(name))
    };
    eventually(|| {
        let before = activity();
        std::thread::sleep(Duration::from_millis(300));
        activity() == before
            && fs::read_to_string(serve.proc("stat"))
                .unwrap()
                .contains(") S ")
    });
    pair.transfer(2);
}

#[test]
fn status_names_a_mistake_and_strict_mode_halts_on_it() {
    let serve = Serve::start(&["--strict"]);
    let client = Client::connect(serve.socket(1)).unwrap();
    client.write(Bar::Control, 0, &[0; 8]).unwrap();
    assert_eq!(
        client.hypercall(Opcode::H_QUERY_HCA, [0; 9]).unwrap().code,
        ReturnCode::H_HARDWARE
    );
    assert!(serve.ask("status", "").contains("magic"));
    let status: serde_json::Value = serde_json::from_str(&serve.ask("status", "--json")).unwrap();
    let blamed = [0, 1].map(|index| status["adapters"][index].to_string().contains("magic"));
    assert_eq!(blamed, [false, true]);
}

/// Moves 256 KiB, and gives the server's exit code and log.
fn run_briefly(serve: Serve) -> (Option<i32>, String) {
    let pair = serve.pair();
    (0..3).for_each(|seed| pair.transfer(seed));
    // A recording is written every 100 ms.
    std::thread::sleep(Duration::from_millis(110));
    pair.transfer(3);
    serve.finish()
}

#[test]
fn a_capture_holds_the_traffic_and_a_recording_replays() {
    let directory = TempDir::new().unwrap();
    let paths = ["traffic.pcap", "run.ehca"].map(|name| directory.path().join(name));
    let [capture, recording] = paths.each_ref().map(|path| path.to_str().unwrap());
    fs::write(capture, vec![0; 1 << 20]).unwrap();
    let serve = Serve::start(&["--pcap", capture, "--record", recording]);
    assert_eq!(run_briefly(serve).0, Some(0));
    assert!((4 << 16..1 << 20).contains(&fs::metadata(capture).unwrap().len()));

    let mut replay = Replay::open(fs::File::open(recording).unwrap()).unwrap();
    replay.finish().unwrap();
    assert!(!replay.was_cut_short() && replay.events() > 100);
}

#[test]
fn a_full_disk_is_reported_and_does_not_stop_the_subnet() {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("output");
    let assert_reported = |serve, cause: &str| {
        let (code, log) = run_briefly(serve);
        assert_eq!(code, Some(1));
        for when in ["has stopped", "is incomplete"] {
            assert_eq!(log.matches(&format!("{when}: {cause}")).count(), 1, "{log}");
        }
    };
    for option in ["--pcap", "--record"] {
        assert_reported(Serve::start(&[option, "/dev/full"]), "No space left");

        // This one fills up in the middle.
        let serve = Serve::start(&[option, file.to_str().unwrap()]);
        serve.limit(Resource::Fsize, 20_000);
        assert_reported(serve, "File too large");
        assert_eq!(fs::metadata(&file).unwrap().len(), 20_000);
    }
}

#[test]
fn waiting_for_a_pipes_reader_can_be_interrupted() {
    let directory = TempDir::new().unwrap();
    let pipe = directory.path().join("pipe");
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    let mut command = ehca(
        "serve",
        directory.path(),
        &["--pcap", pipe.to_str().unwrap()],
    );
    let mut serve = Running(command.spawn().unwrap());
    eventually(|| control::socket(&directory).exists());
    assert_eq!(serve.stop(Signal::TERM), None);
}
