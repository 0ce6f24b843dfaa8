//! A directory with nothing but a copy of the binary, in which commands run without privilege.

use std::fs::{self, File, Permissions};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ehca_device::{Status, control};
use rustix::process::{Pid, Signal, geteuid, kill_process, kill_process_group};
use tempfile::TempDir;

const NOBODY: u32 = 65534;

pub(crate) struct Sandbox {
    directory: TempDir,
    keeps_root: bool,
}

impl Sandbox {
    pub(crate) fn new() -> Self {
        let sandbox = Self {
            directory: TempDir::new().unwrap(),
            keeps_root: false,
        };
        fs::create_dir(sandbox.path("tmp: dir")).unwrap();
        for directory in [".", "tmp: dir"] {
            fs::set_permissions(sandbox.path(directory), Permissions::from_mode(0o777)).unwrap();
        }
        sandbox.install(Path::new(env!("CARGO_BIN_EXE_ehca-under-test")), "ehca");
        sandbox
    }

    pub(crate) fn keeping_root(self) -> Self {
        assert!(geteuid().is_root(), "this test needs root");
        Self {
            keeps_root: true,
            ..self
        }
    }

    /// Written from this process, the copy could still be open in another test's child when it is run.
    pub(crate) fn install(&self, program: &Path, name: &str) {
        let status = Command::new("install")
            .args([program, &self.path(name)])
            .status();
        assert!(status.unwrap().success());
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Starts `ehca` with a bare environment.
    pub(crate) fn ehca(&self, arguments: &[&str]) -> Running {
        self.start(&self.path("ehca"), arguments)
    }

    /// The same, after `ulimit` with these options.
    pub(crate) fn limited(&self, limit: &str, arguments: &[&str]) -> Running {
        let script = format!(r#"ulimit {limit} && exec ./ehca "$@""#);
        self.start(
            Path::new("/bin/sh"),
            &[&["-c", &script, "sh"], arguments].concat(),
        )
    }

    fn start(&self, program: &Path, arguments: &[&str]) -> Running {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let log = self.path(&format!("{}.log", COUNT.fetch_add(1, Ordering::Relaxed)));
        let output = File::create(&log).unwrap();
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(&self.directory)
            .process_group(0);
        command.env_clear().env("PATH", "/usr/bin:/bin");
        command.env("TMPDIR", self.path("tmp: dir"));
        command
            .stdin(Stdio::null())
            .stderr(output.try_clone().unwrap());
        if geteuid().is_root() && !self.keeps_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        let child = command.stdout(output).spawn().unwrap();
        Running { child, log }
    }

    /// Runs a program on a private subnet, which must leave nothing behind.
    pub(crate) fn exec(&self, program: &[&str]) -> (ExitStatus, String) {
        let outcome = self.ehca(&[&["exec", "--"], program].concat()).finish();
        self.assert_tidy();
        outcome
    }

    #[track_caller]
    pub(crate) fn check(&self, program: &[&str]) -> String {
        let (status, output) = self.exec(program);
        assert!(status.success(), "{program:?}: {status}\n{output}");
        output
    }

    /// The same, and data must cross the subnet.
    #[track_caller]
    pub(crate) fn check_traffic(&self, program: &[&str]) -> String {
        let arguments = [&["exec", "--require-traffic", "--"], program].concat();
        let (status, output) = self.ehca(&arguments).finish();
        assert!(status.success(), "{program:?}: {status}\n{output}");
        self.assert_tidy();
        output
    }

    pub(crate) fn assert_tidy(&self) {
        assert_eq!(fs::read_dir(self.path("tmp: dir")).unwrap().count(), 0);
    }

    pub(crate) fn serve(&self) -> Running {
        self.serve_with(&["--adapters", "1"])
    }

    pub(crate) fn serve_with(&self, options: &[&str]) -> Running {
        let mut server = self.ehca(&[&["serve", "--dir", "subnet"], options].concat());
        server.wait_for("Serving");
        server
    }

    /// Starts a program on the subnet of `serve`.
    pub(crate) fn join(&self, program: &str) -> Running {
        let words = ["exec", "--dir", "subnet", "--"].into_iter();
        self.ehca(&words.chain(program.split(' ')).collect::<Vec<_>>())
    }

    /// Runs a shell script on the subnet of `serve`, which must succeed.
    #[track_caller]
    pub(crate) fn script(&self, script: &str) -> String {
        let script = format!("PATH=$PATH:/usr/sbin; {script}");
        let (status, output) = self
            .ehca(&["exec", "--dir", "subnet", "--", "sh", "-ec", &script])
            .finish();
        assert!(status.success(), "{script}: {status}\n{output}");
        output
    }

    pub(crate) fn status(&self) -> Status {
        let client = control::Client::connect(self.path("subnet"));
        client.unwrap().status().unwrap()
    }
}

/// A process and its children, which do not outlive a failed test.
pub(crate) struct Running {
    child: Child,
    log: PathBuf,
}

impl Running {
    /// Standard output and standard error together.
    pub(crate) fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    pub(crate) fn wait_for(&mut self, text: &str) -> String {
        eventually(|| self.child.try_wait().unwrap().is_some() || self.output().contains(text));
        let output = self.output();
        assert!(output.contains(text), "{output}");
        output
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn descriptors(&self) -> usize {
        (fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap()).count()
    }

    pub(crate) fn finish(mut self) -> (ExitStatus, String) {
        eventually(|| self.child.try_wait().unwrap().is_some());
        (self.child.wait().unwrap(), self.output())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            _ = self.child.wait();
            eprintln!("{}", self.output());
        }
    }
}

#[track_caller]
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// A shell command that returns once something listens on `port`. Connecting would use up the server.
pub(crate) fn await_listener(port: u16) -> String {
    format!(
        "until grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do sleep 0.02; done"
    )
}
