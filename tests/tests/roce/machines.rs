//! Network namespaces that stand for machines on one switch, with no way out.

#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tempfile::NamedTempFile;

const INSIDE: &str = "EHCA_TEST_IS_ISOLATED";
/// The working directory of every command. It is private to the test, and holds `ehca`.
pub(crate) const SCRATCH: &str = "/run/scratch";

pub(crate) fn is_isolated() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// A command that runs this program again in new user, network, mount and process namespaces. Whatever
/// it starts ends with it.
pub(crate) fn this_program_in_isolation() -> Command {
    let setup = format!(
        r#"mount -t tmpfs run /run && mkdir {SCRATCH} && ln -s "$0" {SCRATCH}/ehca && ip link set lo up &&
        ip link add name switch up type bridge && "$@""#
    );
    let mut command = Command::new("unshare");
    command.args([
        "-Urnmpf",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        &setup,
    ]);
    command.arg(env!("CARGO_BIN_EXE_ehca-under-test"));
    command.arg(std::env::current_exe().unwrap());
    command.env(INSIDE, "1");
    command.env("PATH", format!("{SCRATCH}:/usr/sbin:/usr/bin:/sbin:/bin"));
    command
}

/// Runs the body of the present test in isolation.
pub(crate) fn isolated(test: impl FnOnce()) {
    if is_isolated() {
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = this_program_in_isolation();
    command.args([&name, "--exact", "--ignored", "--nocapture"]);
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("ok. 1 passed"), "{printed}");
}

/// A shell script that is running.
pub(crate) struct Job {
    script: String,
    child: Child,
    log: NamedTempFile,
}

impl Job {
    fn start(prefix: &[&str], script: &str) -> Self {
        assert!(is_isolated());
        let log = NamedTempFile::new_in(SCRATCH).unwrap();
        let mut command = Command::new("timeout");
        command
            .args(["-k", "5", "600"])
            .args(prefix)
            .args(["sh", "-ec", script]);
        command
            .current_dir(SCRATCH)
            .env("HOME", SCRATCH)
            .stdin(Stdio::null());
        command.stdout(log.as_file().try_clone().unwrap());
        command.stderr(log.as_file().try_clone().unwrap());
        Self {
            script: script.into(),
            child: command.spawn().unwrap(),
            log,
        }
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into()
    }

    #[track_caller]
    pub(crate) fn wait_for(mut self, text: &str) -> Self {
        while self.child.try_wait().unwrap().is_none() && !self.output().contains(text) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        assert!(
            self.output().contains(text),
            "{}\n{}",
            self.script,
            self.output()
        );
        self
    }

    /// Waits for it to succeed, and gives its output.
    #[track_caller]
    pub(crate) fn check(mut self) -> String {
        let status = self.child.wait().unwrap();
        assert!(
            status.success(),
            "{}: {status}\n{}",
            self.script,
            self.output()
        );
        self.output()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("== {}\n{}", self.script, self.output());
        }
    }
}

/// Runs a script in the namespace that has the switch.
#[track_caller]
pub(crate) fn at_the_switch(script: &str) -> String {
    Job::start(&[], script).check()
}

/// A namespace whose `eth0` is on the switch.
pub(crate) struct Machine {
    name: String,
    pub(crate) ipv4: String,
    pub(crate) ipv6: String,
}

impl Machine {
    pub(crate) fn new(number: u8, mtu: u32) -> Self {
        let name = format!("machine{number}");
        let (ipv4, ipv6) = (format!("192.0.2.{number}"), format!("2001:db8::{number}"));
        at_the_switch(&format!(
            "ip netns add {name}
            ip link add name {name} up mtu {mtu} master switch type veth peer name eth0 mtu {mtu} netns {name}
            ip -n {name} address add {ipv4}/24 dev eth0
            ip -n {name} address add {ipv6}/64 dev eth0 nodad
            ip -n {name} link set eth0 up
            ip -n {name} link set lo up
            until bridge link show dev {name} | grep -q forwarding; do sleep 0.02; done"
        ));
        Self { name, ipv4, ipv6 }
    }

    /// Starts a script that has no capabilities.
    pub(crate) fn start(&self, script: &str) -> Job {
        let prefix = [
            "ip",
            "netns",
            "exec",
            &self.name,
            "setpriv",
            "--bounding-set=-all",
        ];
        Job::start(&prefix, script)
    }

    pub(crate) fn start_as_root(&self, script: &str) -> Job {
        Job::start(&["ip", "netns", "exec", &self.name], script)
    }

    /// Starts a script under `ehca exec --roce`. Data must cross the port.
    pub(crate) fn exec(&self, address: &str, script: &str) -> Job {
        let script = ehca_guest::quote(script);
        self.start(&format!(
            "ehca exec --require-traffic --roce {address} -- sh -ec {script}"
        ))
    }

    /// Starts a server under `exec`, and waits until it listens, with RDMA CM or else with TCP.
    pub(crate) fn serve(&self, address: &str, script: &str, uses_cm: bool) -> Job {
        if uses_cm {
            let job = self.exec(address, &format!("export RUST_LOG=info; {script}"));
            return job.wait_for("RDMA CM listens");
        }
        let announce = "(until ss -Hlt | grep -q .; do sleep 0.02; done; echo TCP listens) &";
        (self.exec(address, &format!("{announce} {script}"))).wait_for("TCP listens")
    }

    /// Moves the calling thread to this machine.
    pub(crate) fn enter(&self) {
        let namespace = File::open(format!("/run/netns/{}", self.name)).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }
}

/// Builds a C program in [`SCRATCH`]. `source` is in the folder of the tests.
pub(crate) fn compile(compiler: &str, source: &str, libraries: &str) {
    let source = PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("tests")
        .join(source);
    let name = source.file_stem().unwrap().display();
    let source = ehca_guest::quote(source.to_str().unwrap());
    at_the_switch(&format!(
        "{compiler} -O2 -Wall -Wextra -Werror {source} -o {name} {libraries}"
    ));
}

/// A command for a script under `exec`, which adds a fault.
pub(crate) fn fault(words: &str) -> String {
    format!(r#"ehca fault --dir "$EHCA_DIR" {words} >/dev/null"#)
}

/// The same, to print the status.
pub(crate) const STATUS: &str = r#"ehca status --dir "$EHCA_DIR""#;

/// How often each fault has fired, by the status in `output`.
pub(crate) fn fired(output: &str) -> Vec<u64> {
    let count = |rest: &str| rest.split(' ').next().unwrap().parse().unwrap();
    output.split("; fired ").skip(1).map(count).collect()
}
