//! A real `ehca serve`, and a pair of drivers that move checked data through it.

#![allow(dead_code, reason = "each suite uses its own part")]

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ehca_device::vfio_user::{adapter_socket, any_socket};
use ehca_driver::{Bench, BenchBuilder, Context, Side, Work};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use tempfile::TempDir;

pub(crate) fn ehca(subcommand: &str, directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ehca-under-test"));
    command
        .args([subcommand, "--dir"])
        .arg(directory)
        .args(arguments);
    command
}

/// A child that does not outlive a failed test.
pub(crate) struct Running(pub(crate) Child);

impl Running {
    pub(crate) fn stop(&mut self, signal: Signal) -> Option<i32> {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub(crate) struct Serve {
    pub(crate) process: Running,
    pub(crate) directory: PathBuf,
    log: Option<JoinHandle<String>>,
    _parent: Option<TempDir>,
}

impl Serve {
    pub(crate) fn start(arguments: &[&str]) -> Self {
        let parent = TempDir::new().unwrap();
        let serve = Self::start_in(&parent.path().join("it's here"), arguments);
        Self {
            _parent: Some(parent),
            ..serve
        }
    }

    pub(crate) fn start_in(directory: &Path, arguments: &[&str]) -> Self {
        let mut command = ehca("serve", directory, arguments);
        // glibc then gives large blocks back at once, so that the server's size shows what it holds.
        command.env("MALLOC_MMAP_THRESHOLD_", "32768");
        command.env_remove("RUST_LOG");
        // If the tests run under `nohup`, the server would inherit that and ignore their hangups.
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Running(command.spawn().unwrap());
        // The test harness shows the log only if the test fails.
        let log = BufReader::new(process.0.stderr.take().unwrap()).lines();
        let log = std::thread::spawn(|| {
            let lines = log
                .map_while(Result::ok)
                .inspect(|line| eprintln!("{line}"));
            lines.map(|line| line + "\n").collect()
        });
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert!(line.starts_with("Serving"), "{line:?}");
        Self {
            process,
            directory: directory.into(),
            log: Some(log),
            _parent: None,
        }
    }

    /// Stops the server, and gives its exit code and all that it has logged.
    pub(crate) fn finish(mut self) -> (Option<i32>, String) {
        let code = self.process.stop(Signal::TERM);
        (code, self.log.take().unwrap().join().unwrap())
    }

    pub(crate) fn socket(&self, index: usize) -> PathBuf {
        adapter_socket(&self.directory, index)
    }

    pub(crate) fn any(&self) -> PathBuf {
        any_socket(&self.directory)
    }

    pub(crate) fn run(&self, subcommand: &str, arguments: &str) -> Output {
        let arguments: Vec<_> = arguments.split_whitespace().collect();
        ehca(subcommand, &self.directory, &arguments)
            .output()
            .unwrap()
    }

    /// What a subcommand prints, if it succeeds.
    #[track_caller]
    pub(crate) fn ask(&self, subcommand: &str, arguments: &str) -> String {
        let output = self.run(subcommand, arguments);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.process.0.id()).into()
    }

    /// A number from `/proc/PID/status`.
    pub(crate) fn statistic(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(self.proc("status")).unwrap();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub(crate) fn descriptors(&self) -> usize {
        std::fs::read_dir(self.proc("fd")).unwrap().count()
    }

    pub(crate) fn limit(&self, resource: Resource, most: u64) {
        limit(Some(Pid::from_child(&self.process.0)), resource, most);
    }

    /// Connects adapters 0 and 1.
    pub(crate) fn pair(&self) -> Pair {
        self.pair_with(&Bench::builder())
    }

    pub(crate) fn pair_with(&self, builder: &BenchBuilder) -> Pair {
        let [first, second] = [0, 1].map(|index| Context::connect(self.socket(index)).unwrap());
        Pair::new(builder, &first, &second)
    }
}

/// Sets a soft limit of a process, or of this one.
pub(crate) fn limit(process: Option<Pid>, resource: Resource, most: u64) {
    let maximum = getrlimit(resource).maximum;
    let current = Some(maximum.map_or(most, |maximum| maximum.min(most)));
    prlimit(process, resource, Rlimit { current, maximum }).unwrap();
}

pub(crate) struct Pair {
    pub(crate) a: Side,
    pub(crate) b: Side,
}

impl Pair {
    pub(crate) fn new(builder: &BenchBuilder, first: &Context, second: &Context) -> Self {
        let (a, b) = builder.pair(first, second).unwrap();
        Self { a, b }
    }

    /// Writes 64 KiB of bytes that depend on `seed`, as work request `seed`, and checks them.
    pub(crate) fn transfer(&self, seed: u64) {
        let mut data = vec![0; 64 << 10];
        fastrand::Rng::with_seed(seed).fill(&mut data);
        self.a.buffer.write(0, &data);
        let work = Work::write(self.a.buffer.sge(..data.len()), self.b.buffer.remote(0));
        self.a.qp.post(work.id(seed)).unwrap();
        assert_eq!(self.a.cq.wait().unwrap().ok().unwrap().id, seed);
        assert!(self.b.buffer.to_vec(..data.len()) == data);
    }
}

#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}
