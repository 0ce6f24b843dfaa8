//! The first example of `docs/payloads.md`, against rdma-core's own ping-pong.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ehca_device::vfio_user::{Server, any_socket};
use ehca_device::{Subnet, control};
use ehca_payload::npy::Array;

use crate::{EHCA, ehca, floats, folder};

fn run_example(backend: &str) {
    let folder = folder();
    let page = include_str!("../../../docs/payloads.md");
    let script = page
        .split("```poke\n")
        .nth(1)
        .and_then(|rest| rest.split("```").next());
    fs::write(
        folder.path().join("sum.poke"),
        script.unwrap().replace("CUDA", backend),
    )
    .unwrap();
    let mut server = Server::new(&Subnet::new()).unwrap();
    server.serve_control(control::socket(&folder)).unwrap();
    server.serve_any(any_socket(&folder)).unwrap();
    let _server = server.spawn().unwrap();

    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let program =
        format!("exec --dir . -- timeout 120 stdbuf -oL ibv_rc_pingpong -n 1 -s 16 -e -p {port}");
    let mut command = Command::new(EHCA);
    let mut peer = command
        .args(program.split(' '))
        .current_dir(&folder)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut printed = BufReader::new(peer.stdout.take().unwrap());
    let mut address = String::new();
    printed.read_line(&mut address).unwrap();
    let numbers: Vec<_> = address
        .split([' ', ','])
        .filter(|word| word.starts_with("0x"))
        .collect();
    let [lid, number, psn] = numbers[..] else {
        panic!("{address}")
    };
    fs::write(
        folder.path().join("peer.poke"),
        format!("let lid = {lid}\nlet number = {number}\nlet psn = {psn}"),
    )
    .unwrap();

    // The ping-pong takes its peer's numbers over TCP. The script's adapter will be the second.
    let start = Instant::now();
    let mut stream = loop {
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
            Ok(stream) => break stream,
            Err(error) => assert!(start.elapsed().as_secs() < 60, "{error}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    stream
        .write_all(format!("0004:000006:{}:{:032}\0", &psn[2..], 0).as_bytes())
        .unwrap();
    stream.read_exact(&mut [0; 52]).unwrap();
    stream.write_all(b"done\0").unwrap();
    assert_eq!(
        ehca(folder.path(), "run --dir . sum.poke"),
        (0, String::new())
    );
    assert!(peer.wait().unwrap().success());
    let echoed = Array::load(&folder.path().join("echo.npy"), 16).unwrap();
    assert_eq!(echoed, floats(&[4], &[1.5, 42.0, 0.0, 4.0]));
}

#[test]
#[ignore = "needs ibverbs-utils"]
fn the_example_runs_on_the_cpu() {
    run_example("CPU");
}

#[test]
#[ignore = "needs ibverbs-utils, and an NVIDIA GPU or the mock driver"]
fn the_example_runs_on_cuda() {
    run_example("CUDA");
}
