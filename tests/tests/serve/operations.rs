//! What befalls a server that runs for long: other servers, a closed terminal, and a VMM's mistakes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};

use ehca_device::Replay;
use ehca_device::vfio_user::{Client, adapter_socket};
use ehca_mmio::hypercall::Opcode;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::assert_refused;
use crate::process::{Running, Serve, ehca};

#[test]
fn a_live_recording_is_not_replaced_and_a_hangup_ends_it_whole() {
    let directory = TempDir::new().unwrap();
    let [recording, kept] = ["recording", "kept"].map(|name| directory.path().join(name));
    fs::write(&kept, "keep me").unwrap();
    let [live, other] = [&recording, &kept].map(|path| path.to_str().unwrap());
    let mut serve = Serve::start(&["--record", live]);
    serve.pair().transfer(1);
    for arguments in [
        ["--pcap", other, "--record", live],
        ["--record", other, "--pcap", live],
    ] {
        let second = ehca("serve", &directory.path().join("second"), &arguments).output();
        assert_refused(&second.unwrap(), "another ehca is writing");
    }
    assert_eq!(fs::read(&kept).unwrap(), b"keep me");

    assert_eq!(serve.process.stop(Signal::HUP), Some(0));
    let mut replay = Replay::open(File::open(&recording).unwrap()).unwrap();
    replay.finish().unwrap();
    assert!(replay.events() > 10 && !replay.was_cut_short());
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let directory = TempDir::new().unwrap();
    let serve = ehca("serve", directory.path(), &[]);
    let mut nohup = Command::new("nohup");
    nohup.arg(serve.get_program()).args(serve.get_args());
    let mut serve = Running(nohup.stdout(Stdio::piped()).spawn().unwrap());
    let banner = BufReader::new(serve.0.stdout.take().unwrap());
    assert!(banner.lines().next().is_some());
    kill_process(Pid::from_child(&serve.0), Signal::HUP).unwrap();
    Client::connect(adapter_socket(&directory, 0)).unwrap();
    assert_eq!(serve.stop(Signal::TERM), Some(0));
}

#[test]
fn memory_that_qemu_does_not_share_is_named_as_the_cause() {
    for is_shared in [false, true] {
        let serve = Serve::start(&[]);
        let client = Client::connect(serve.socket(0)).unwrap();
        let ram = File::from(memfd_create("memory-backend-memfd", MemfdFlags::CLOEXEC).unwrap());
        ram.set_len(1 << 20).unwrap();
        client.map(0, 1 << 20, ram.as_fd(), 0).unwrap();
        ram.write_all_at(&[is_shared.into()], 0x400).unwrap();
        client.hypercall(Opcode::H_EOI, [0; 9]).unwrap();
        assert_eq!(serve.finish().1.contains("share=on"), !is_shared);
    }
}
