//! The processes that the tests run on the host.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Only a hang takes this long, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// A QEMU with the device: the one named, or else one built from this checkout.
pub(crate) static QEMU: LazyLock<PathBuf> = LazyLock::new(|| {
    env::var_os("EHCA_PSERIES_QEMU")
        .map(PathBuf::from)
        .unwrap_or_else(|| {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/qemu/build.sh");
            stdout_of(&mut Command::new(script)).trim_end().into()
        })
});

pub(crate) fn ehca(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ehca-under-test"));
    command.arg(subcommand);
    command
}

#[track_caller]
pub(crate) fn stdout_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {stderr}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A child that is spoken to in lines, and killed on drop.
pub(crate) struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = channel();
        thread::spawn(move || {
            output
                .split(b'\n')
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(String::from_utf8_lossy(&line).trim_end().into()))
        });
        Self { child, lines }
    }

    pub(crate) fn write_line(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub(crate) fn read_line(&mut self) -> String {
        self.lines
            .recv_timeout(PATIENCE)
            .expect("the process ended or hung")
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn expect_success(&mut self) {
        eventually("the process to end", || {
            self.child.try_wait().unwrap().is_some()
        });
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// An `ehca serve` with two adapters, unless its options name a number.
pub(crate) struct Subnet {
    pub(crate) server: Process,
    dir: TempDir,
    /// Words of the findings that the test provokes.
    pub(crate) provoked: Vec<&'static str>,
}

impl Subnet {
    pub(crate) fn serve(options: &[&str]) -> Self {
        // The comma would end an option, if it reached QEMU unquoted.
        let dir = TempDir::with_prefix("pseries, ").unwrap();
        Self {
            server: start_server(dir.path(), options),
            dir,
            provoked: Vec::new(),
        }
    }

    pub(crate) fn serve_again(&mut self) {
        self.server = start_server(self.dir.path(), &[]);
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    #[track_caller]
    pub(crate) fn fault(&self, words: &str) {
        stdout_of(
            ehca("fault")
                .arg("--dir")
                .arg(self.dir())
                .args(words.split(' ')),
        );
    }

    /// What `ehca status` says of one adapter.
    pub(crate) fn status(&self, adapter: usize) -> Value {
        let json = stdout_of(ehca("status").arg("--json").arg("--dir").arg(self.dir()));
        serde_json::from_str::<Value>(&json).unwrap()["adapters"][adapter].take()
    }

    /// How many resources of each kind an adapter holds.
    pub(crate) fn resources(&self, adapter: usize) -> [u64; 4] {
        let status = self.status(adapter);
        [
            "event_queues",
            "completion_queues",
            "queue_pairs",
            "regions",
        ]
        .map(|kind| match &status[kind] {
            Value::Array(items) => items.len() as u64,
            count => count
                .as_u64()
                .unwrap_or_else(|| panic!("no {kind} in {status}")),
        })
    }

    /// Checks that the adapters have reported what the test has provoked, and nothing else.
    #[track_caller]
    pub(crate) fn assert_no_mistakes(&self) {
        let lists = [0, 1].map(|adapter| self.status(adapter)["mistakes"].take());
        let all = lists.iter().flat_map(|list| list.as_array().unwrap());
        let mut mistakes: Vec<_> = all.map(Value::to_string).collect();
        for words in &self.provoked {
            assert_contains(&mistakes.join("\n"), words);
            mistakes.retain(|mistake| !mistake.contains(words));
        }
        assert_eq!(mistakes, [""; 0]);
    }
}

fn start_server(dir: &Path, options: &[&str]) -> Process {
    let mut server = Process::start(
        ehca("serve")
            .args(if options.contains(&"--adapters") {
                &[][..]
            } else {
                &["--adapters", "2"]
            })
            .args(options)
            .arg("--dir")
            .arg(dir),
    );
    while !server.read_line().starts_with("Serving") {}
    server
}
