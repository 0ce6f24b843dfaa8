//! The control socket.

use std::time::Duration;

use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use ehca_device::control::{self, TraceFilter, TraceLine};
use ehca_device::mmio::hypercall::{Opcode, ReturnCode};
use ehca_device::{Action, Bar, Fault, vfio_user};

use crate::raw::{Raw, memfd};
use crate::serve;

#[test]
fn pokes_reach_an_adapter_that_a_client_is_using() {
    let served = serve();
    let (guest, ram) = (
        vfio_user::Client::connect(&served.socket).unwrap(),
        memfd(1 << 16),
    );
    guest.map(0, 1 << 16, ram.as_fd(), 0).unwrap();
    let mut control = control::Client::connect(&served.directory).unwrap();

    control.store(0, Bar::Control, 0x100, u64::MAX).unwrap();
    let handle = control.load(0, Bar::Control, 0x18).unwrap();
    let query = [handle, 0x8000, 0, 0, 0, 0, 0, 0, 0];
    assert_eq!(
        control
            .hypercall(0, Opcode::H_QUERY_HCA, query)
            .unwrap()
            .code,
        ReturnCode::H_SUCCESS
    );
    let mut r4 = [0; 8];
    guest.read(Bar::Control, 0x100, &mut r4).unwrap();
    assert_eq!(r4, [0xff; 8]);

    let (mut seen, mut actual) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    control.read_memory(0, 0, &mut seen).unwrap();
    ram.read_exact_at(&mut actual, 0).unwrap();
    assert!(seen == actual && seen.iter().any(|&byte| byte != 0));
    assert!(control.read_memory(0, 1, &mut seen).is_err());
    assert_eq!(
        control.load(1, Bar::Pages, 0).unwrap_err().to_string(),
        "there is no adapter 1"
    );

    let code = ReturnCode::H_NO_MEM;
    let id = control
        .inject(Fault::new(Action::FailHypercall {
            opcode: None,
            code: code.0,
        }))
        .unwrap();
    assert_eq!(
        guest.hypercall(Opcode::H_QUERY_HCA, query).unwrap().code,
        code
    );
    assert_eq!(served.subnet.fired(id), 1);
    control.clear_faults().unwrap();
    assert_eq!(
        guest.hypercall(Opcode::H_QUERY_HCA, query).unwrap().code,
        ReturnCode::H_SUCCESS
    );
}

#[test]
fn each_tracer_gets_the_events_that_it_chose() {
    let served = serve();
    let follow = |kind: &str| {
        let mut filter = TraceFilter::default();
        filter.kinds.push(kind.into());
        control::Client::connect(&served.directory)
            .unwrap()
            .trace(filter)
    };
    assert!(
        follow("packet")
            .err()
            .unwrap()
            .to_string()
            .contains("is not one of")
    );
    let streams = ["hypercall", "hypercall", "sent"].map(|kind| follow(kind).unwrap());
    let guest = vfio_user::Client::connect(&served.socket).unwrap();
    guest.hypercall(Opcode::H_QUERY_PORT, [0; 9]).unwrap();
    guest.reset().unwrap();
    drop(served.thread);
    let counts = streams.map(|stream| {
        let is_query = |line: &_| matches!(line, Ok(TraceLine::Event { text, .. }) if text.contains("H_QUERY_PORT"));
        stream.inspect(|line| assert!(is_query(line), "{line:?}")).count()
    });
    assert_eq!(counts, [1, 1, 0]);
}

#[test]
fn bad_lines_get_errors_and_an_endless_one_is_cut_off() {
    let served = serve();
    let raw = Raw::connect(&control::socket(&served.directory));
    raw.send(
        b"nonsense\n{\"read_memory\":{\"adapter\":0,\"address\":0,\"length\":99999999999}}\n",
        &[],
    );
    raw.send(b"\"clear_faults\"\r\n", &[]);
    raw.send(&[b'['; 4096], &[]);
    let lines: Vec<_> = BufReader::new(&raw.0).lines().map(Result::unwrap).collect();
    let expected = [
        "not one of this version's",
        "may read 16384",
        "Ok",
        "may have 4096 bytes",
    ];
    assert_eq!(lines.len(), expected.len());
    assert!(
        lines
            .iter()
            .zip(expected)
            .all(|(line, part)| line.contains(part)),
        "{lines:?}"
    );
}

#[test]
fn a_call_that_wakes_the_server_is_given_the_present_time() {
    let served = serve();
    let guest = vfio_user::Client::connect(&served.socket).unwrap();
    // A round trip on another socket, so that the turn which served the handshake is over.
    let mut control = control::Client::connect(&served.directory).unwrap();
    control.status().unwrap();
    let (trace, sleep) = (served.subnet.trace(), Duration::from_millis(50));
    let before = served.subnet.now();
    std::thread::sleep(sleep);
    guest.hypercall(Opcode::H_EOI, [0; 9]).unwrap();
    assert!(trace.take()[0].time >= before + sleep);
}
