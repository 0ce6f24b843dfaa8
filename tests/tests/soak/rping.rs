//! Debian's `rping`, which connects by RDMA CM and checks its data.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::machines::SCRATCH;
use crate::process::{Running, Serve, ehca};
use crate::steady_rping;

fn rping(serve: &Serve, arguments: &[&str]) -> Command {
    let rping = format!("{SCRATCH}/rping");
    let program = ["--", "timeout", "120", &rping, "-V", "-C", "3"];
    let mut command = ehca("exec", &serve.directory, &program);
    command.args(arguments).stdout(Stdio::null());
    command
}

pub(crate) fn prepare() {
    steady_rping::install(SCRATCH);
    // With only IPv6 addresses in the namespace, `getaddrinfo` would hand `rping` a mapped IPv6 address.
    let mut ip = Command::new("ip");
    ip.args(["address", "add", "192.0.2.1/24", "dev", "switch"]);
    assert!(ip.status().unwrap().success());
}

/// Runs a client on `from`'s subnet against a server on `to`'s, which it reaches at `address`.
pub(crate) fn connect(from: &Serve, to: &Serve, address: &str) {
    let mut server = rping(to, &["-s"]);
    server.env("RUST_LOG", "info").stderr(Stdio::piped());
    let mut server = Running(server.spawn().unwrap());
    let log = BufReader::new(server.0.stderr.take().unwrap());
    let mut log = log.lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("RDMA CM listens")));

    let client = rping(from, &["-c", "-a", address]).output().unwrap();
    assert!(client.status.success(), "{client:?}");
    let rest: Vec<_> = log.collect();
    assert!(server.0.wait().unwrap().success(), "{rest:?}");
}
