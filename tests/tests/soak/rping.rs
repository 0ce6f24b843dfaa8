//! Stock `rping`, which connects by RDMA CM and checks its data.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::process::{Running, Serve, ehca};

fn rping(serve: &Serve, arguments: &[&str]) -> Command {
    let program = ["--", "timeout", "120", "rping", "-V", "-C", "3"];
    let mut command = ehca("exec", &serve.directory, &program);
    command.args(arguments).stdout(Stdio::null());
    command
}

/// Gives the namespace an IPv4 address. With only IPv6 ones, `getaddrinfo` would hand `rping` a mapped IPv6 address.
pub(crate) fn prepare() {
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
