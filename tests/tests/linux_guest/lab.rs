//! A served subnet, and guests for it.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ehca_device::{Status, control, vfio_user};
use ehca_guest::{Builder, Driver, Guest, Image, Kernel, quote};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub(crate) const EHCA: &str = env!("CARGO_BIN_EXE_ehca-under-test");

pub(crate) struct Lab {
    server: Child,
    folder: TempDir,
}

impl Lab {
    pub(crate) fn new(adapters: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut serve = Command::new(EHCA);
        serve.args(["serve", "--adapters", &adapters.to_string(), "--dir"]);
        let server = serve.arg(folder.path()).stdout(Stdio::piped()).spawn();
        let mut lab = Self {
            server: server.unwrap(),
            folder,
        };
        let mut lines = BufReader::new(lab.server.stdout.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("Serving")));
        lab
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn socket(&self, adapter: usize) -> PathBuf {
        vfio_user::adapter_socket(self.folder(), adapter)
    }

    fn attach(&self, number: u8, image: &Image) -> Builder {
        let builder = Guest::builder(image).number(number);
        builder
            .adapter(self.socket(number.into()))
            .share_read_only(self.folder())
    }

    pub(crate) fn bare_guest(&self, number: u8, kernel: Kernel) -> Builder {
        self.attach(number, &image(kernel))
    }

    pub(crate) fn guest(&self, number: u8, kernel: Kernel) -> Builder {
        self.guest_with(number, kernel, &[])
    }

    fn guest_with(&self, number: u8, kernel: Kernel, packages: &[&str]) -> Builder {
        let image = image(kernel).with_packages(packages, &progress).unwrap();
        let driver = Driver::build(&image, &progress).unwrap();
        self.attach(number, &image).driver(&driver)
    }

    /// Guest 0 runs 6.1 and has the packages. Guest 1 runs the newest kernel.
    pub(crate) fn boot_oldest_and_newest(
        &self,
        packages: &[&str],
        equip: fn(Builder) -> Builder,
    ) -> (Guest, Guest) {
        let (old, new) = std::thread::scope(|scope| {
            let new = scope.spawn(|| equip(self.guest(1, Kernel::Newest)).boot().unwrap());
            let old = equip(self.guest_with(0, Kernel::V6_1, packages)).boot();
            (old.unwrap(), new.join().unwrap())
        });
        assert!(old.check("uname -r").unwrap().starts_with("6.1."));
        assert!(!new.check("uname -r").unwrap().starts_with("6."));
        (old, new)
    }

    /// Builds one of the C programs beside this file, and returns the word that runs it in a guest.
    pub(crate) fn compile(&self, name: &str, libraries: &[&str]) -> String {
        let program = self.folder().join(name);
        let mut cc = Command::new("cc");
        cc.current_dir(env!("CARGO_MANIFEST_DIR"));
        cc.args(["-O2", "-Wall", "-Werror", "-I../tools/capi/include", "-o"]);
        cc.arg(&program).arg(format!("tests/linux_guest/{name}.c"));
        let built = cc.args(libraries).status().unwrap();
        assert!(
            built.success(),
            "{name}.c needs a C compiler and libibverbs-dev"
        );
        quote(program.to_str().unwrap())
    }

    pub(crate) fn control(&self) -> control::Client {
        control::Client::connect(self.folder()).unwrap()
    }

    pub(crate) fn status(&self) -> Status {
        self.control().status().unwrap()
    }

    /// An adapter's queue pairs, completion queues, regions, windows and event queues.
    pub(crate) fn resources(&self, adapter: usize) -> [usize; 5] {
        let adapter = &self.status().adapters[adapter];
        [
            adapter.queue_pairs.len(),
            adapter.completion_queues,
            adapter.regions,
            adapter.windows,
            adapter.event_queues,
        ]
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        let adapters = self.status().adapters;
        adapters
            .iter()
            .map(|adapter| adapter.counters.bytes_sent)
            .sum()
    }

    pub(crate) fn mistakes(&self) -> u64 {
        let adapters = self.status().adapters;
        adapters.iter().map(|it| it.counters.mistakes).sum()
    }

    pub(crate) fn assert_no_mistakes(&self) {
        let adapters = self.status().adapters;
        assert!(adapters.iter().all(|adapter| adapter.mistakes.is_empty()));
    }

    /// To a guest this is a death. SIGKILL is not used: it aborts QEMU if an access is unanswered.
    pub(crate) fn end_server(&mut self) {
        kill_process(Pid::from_child(&self.server), Signal::TERM).unwrap();
        self.server.wait().unwrap();
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(mut control) = control::Client::connect(self.folder())
            && let Ok(status) = control.status()
        {
            eprintln!("{status}");
        }
        // Both fail only if it has already gone.
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn progress(step: &str) {
    if !step.starts_with("Unpacking") {
        eprintln!("{step}");
    }
}

fn image(kernel: Kernel) -> Image {
    Image::prepare(kernel, &progress).unwrap()
}

pub(crate) fn step<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    eprintln!("{name}: {:.0?}", start.elapsed());
    result
}

#[track_caller]
pub(crate) fn eventually(what: &str, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed().as_secs() < 180, "never true: {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
