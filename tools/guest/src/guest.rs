//! A running guest.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tempfile::TempDir;

use crate::error::At;
use crate::qemu::{self, Machine, Share};
use crate::tool::write;
use crate::{Driver, Error, Image, Job, Output, Result, quote};

/// How long a boot or a command may take. It is generous because TCG on a busy host is slow.
pub(crate) const PATIENCE: Duration = Duration::from_secs(600);
const LOG_LINES: usize = 60;

/// Describes a guest to boot.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    image: Image,
    machine: Machine,
    driver: Option<Driver>,
    number: u8,
    own_process_group: bool,
}

impl Builder {
    /// Attaches the adapter that is served on a vfio-user socket.
    pub fn adapter(mut self, socket: impl Into<PathBuf>) -> Self {
        self.machine.adapters.push(socket.into());
        self
    }

    /// Loads our driver with the kernel's RDMA clients, and brings up IPoIB on the first port at
    /// [`Guest::address`]. The driver must have been built for this guest's image.
    pub fn driver(mut self, driver: &Driver) -> Self {
        self.driver = Some(driver.clone());
        self
    }

    /// Shows a folder of the host at the same absolute path, writable.
    pub fn share(self, folder: impl Into<PathBuf>) -> Self {
        self.add_share(folder.into(), true)
    }

    /// Shows a folder of the host at the same absolute path, read-only.
    pub fn share_read_only(self, folder: impl Into<PathBuf>) -> Self {
        self.add_share(folder.into(), false)
    }

    fn add_share(mut self, folder: PathBuf, writable: bool) -> Self {
        self.machine.shares.push(Share { folder, writable });
        self
    }

    /// Sets the number of processors; 1 unless set.
    pub fn cpus(mut self, cpus: u32) -> Self {
        self.machine.cpus = cpus;
        self
    }

    /// Sets the memory in MiB; 1024 unless set.
    pub fn memory_mib(mut self, memory_mib: u32) -> Self {
        self.machine.memory_mib = memory_mib;
        self
    }

    /// Puts the adapters behind an emulated Intel IOMMU, which the guest's kernel uses.
    pub fn iommu(mut self, iommu: bool) -> Self {
        self.machine.iommu = iommu;
        self
    }

    /// Adds words to the end of the kernel's command line.
    pub fn kernel_argument(mut self, words: impl Into<String>) -> Self {
        self.machine.kernel_arguments.push(words.into());
        self
    }

    /// Adds one argument to the end of QEMU's command line.
    pub fn qemu_argument(mut self, argument: impl Into<String>) -> Self {
        self.machine.qemu_arguments.push(argument.into());
        self
    }

    /// Numbers the guest among those of a subnet; 0 unless set. Its host name is `guestN`.
    pub fn number(mut self, number: u8) -> Self {
        self.number = number;
        self
    }

    /// Keeps a terminal's signals from QEMU, which exits on SIGHUP even under `nohup`.
    #[doc(hidden)]
    pub fn own_process_group(mut self, own_process_group: bool) -> Self {
        self.own_process_group = own_process_group;
        self
    }

    /// Starts QEMU and waits until the guest takes commands.
    pub fn boot(mut self) -> Result<Guest> {
        for share in &mut self.machine.shares {
            share.folder = mount_point(&share.folder)?;
        }
        let control = TempDir::with_prefix("ehca-guest.").at(std::env::temp_dir())?;
        let dir = control.path();
        write(dir.join("agent.sh"), include_str!("../boot/agent.sh"))?;
        write(dir.join("layers"), self.layers())?;
        let log = File::create(dir.join("qemu.log")).at(dir)?;
        let mut command = qemu::command(&self.image, &self.machine, dir);
        log::debug!("{command:?}");
        if self.own_process_group {
            command.process_group(0);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut qemu = command.stderr(log).spawn().at(&self.image.qemu)?;

        let requests = Mutex::new(qemu.stdin.take().expect("piped above"));
        let answers = qemu.stdout.take().expect("piped above");
        let reports = Arc::new(Reports::default());
        let listener = Arc::clone(&reports);
        std::thread::spawn(move || listener.listen(answers));
        let guest = Guest {
            qemu,
            requests,
            reports,
            next_job: AtomicU32::new(0),
            number: self.number,
            setup: self.setup(),
            control,
        };
        guest.finish_boot(1)?;
        Ok(guest)
    }

    /// The trees that make up the root, topmost first, as the guest's overlay takes them.
    fn layers(&self) -> String {
        let driver = self.driver.iter().map(|driver| &driver.tree);
        let trees = driver.chain([&self.image.kernel, &self.image.root]);
        let trees = trees.chain(&self.image.additions);
        let names = trees.filter_map(|tree| tree.file_name());
        let paths: Vec<_> = names
            .map(|name| format!("/cache/{}", name.display()))
            .collect();
        paths.join(":")
    }

    fn setup(&self) -> String {
        let mut script = format!("set -e\nhostname guest{}\nip link set lo up\n", self.number);
        for (index, share) in self.machine.shares.iter().enumerate() {
            let path = quote(&share.folder.to_string_lossy());
            script += &format!(
                "mkdir -p {path}\nmount -t 9p -o trans=virtio,version=9p2000.L,msize=262144,\
                 cache=mmap share{index} {path}\n"
            );
        }
        if self.driver.is_some() {
            script += &format!("ehca-up {}\n", address(self.number));
        }
        script
    }
}

fn address(number: u8) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 14, 0, 1).to_bits() + u32::from(number))
}

fn mount_point(folder: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(folder).at(folder)?;
    let refuse = |why| Error::Invalid(format!("cannot share {}: {why}", folder.display()));
    if !fs::metadata(&path).at(folder)?.is_dir() {
        return Err(refuse("it is not a folder"));
    }
    let needed =
        "/bin /dev /etc /lib /lib64 /opt/busybox /proc /run/ehca /sbin /sys /usr/bin /usr/lib";
    if (needed.split(' ')).any(|own| Path::new(own).starts_with(&path)) {
        return Err(refuse("it would hide the guest's own files"));
    }
    if path.to_str().is_none() {
        return Err(refuse("its name is not UTF-8"));
    }
    Ok(path)
}

/// What the guest's agent has said so far.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) boots: u32,
    pub(crate) statuses: HashMap<u32, u8>,
    pub(crate) stopped: bool,
}

#[derive(Default)]
pub(crate) struct Reports {
    state: Mutex<State>,
    changed: Condvar,
}

impl Reports {
    fn listen(&self, answers: ChildStdout) {
        let mut answers = BufReader::new(answers);
        let mut line = String::new();
        while matches!(answers.by_ref().take(64).read_line(&mut line), Ok(1..)) {
            let mut state = self.state();
            match line.trim_end().split_once(' ') {
                None => state.boots = state.boots.saturating_add(1),
                Some((job, status)) => state
                    .statuses
                    .extend(job.parse::<u32>().ok().zip(status.parse::<u8>().ok())),
            }
            self.changed.notify_all();
            line.clear();
        }
        self.state().stopped = true;
        self.changed.notify_all();
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until `done`, QEMU's end or the limit, whichever is first.
    pub(crate) fn wait(
        &self,
        limit: Duration,
        done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waiting = |state: &mut State| !state.stopped && !done(state);
        let woken = self
            .changed
            .wait_timeout_while(self.state(), limit, waiting);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// A booted guest. Dropping it ends QEMU; what the guest wrote outside shared folders is lost.
pub struct Guest {
    qemu: Child,
    requests: Mutex<ChildStdin>,
    pub(crate) reports: Arc<Reports>,
    next_job: AtomicU32,
    number: u8,
    setup: String,
    pub(crate) control: TempDir,
}

impl Guest {
    /// Begins describing a guest with no adapter and no shared folder.
    pub fn builder(image: &Image) -> Builder {
        Builder {
            image: image.clone(),
            machine: Machine {
                cpus: 1,
                memory_mib: 1024,
                iommu: false,
                kernel_arguments: Vec::new(),
                qemu_arguments: Vec::new(),
                adapters: Vec::new(),
                shares: Vec::new(),
            },
            driver: None,
            number: 0,
            own_process_group: false,
        }
    }

    /// The guest's IPoIB address, once the driver is loaded: 10.14.0.1 for guest 0, and so on.
    pub fn address(&self) -> Ipv4Addr {
        address(self.number)
    }

    /// Starts a bash script as root, with no standard input. Any number can run at once.
    pub fn spawn(&self, script: &str) -> Result<Job<'_>> {
        let number = self.next_job.fetch_add(1, Ordering::Relaxed);
        let job = Job::create(self, number, script)?;
        let mut requests = self.requests.lock().unwrap_or_else(PoisonError::into_inner);
        let sent = requests.write_all(format!("{number}\n").as_bytes());
        sent.map_err(|_| self.error("QEMU has ended"))?;
        Ok(job)
    }

    /// Runs a bash script to its end, for at most ten minutes.
    pub fn run(&self, script: &str) -> Result<Output> {
        self.spawn(script)?.wait()
    }

    /// Runs a bash script and returns its standard output; a status other than 0 is an error.
    pub fn check(&self, script: &str) -> Result<String> {
        self.spawn(script)?.check()
    }

    /// Resets the machine without shutting anything down, and waits until it is ready again.
    pub fn reboot(&self) -> Result<()> {
        let next = self.reports.state().boots + 1;
        self.spawn("reboot -f")?;
        self.finish_boot(next)
    }

    /// Connects to the guest's terminal, `/dev/hvc0`.
    pub fn terminal(&self) -> Result<UnixStream> {
        let path = self.control.path().join("tty");
        UnixStream::connect(&path).at(&path)
    }

    fn finish_boot(&self, boot: u32) -> Result<()> {
        // A guest that panics while booting restarts for ever, so the console is watched too.
        for _ in 0..PATIENCE.as_secs() {
            let state = self
                .reports
                .wait(Duration::from_secs(1), |state| state.boots >= boot);
            let (ready, stopped) = (state.boots >= boot, state.stopped);
            drop(state);
            if ready {
                return self.check(&self.setup).map(drop);
            }
            if stopped || self.log("console.log").contains("Kernel panic") {
                break;
            }
        }
        Err(self.error("the guest did not boot"))
    }

    fn log(&self, name: &str) -> String {
        let text = crate::job::read_end(&self.control.path().join(name), 1 << 16);
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    }

    pub(crate) fn error(&self, what: impl Into<String>) -> Error {
        Error::Guest {
            what: what.into(),
            log: format!("{}\n{}", self.log("console.log"), self.log("qemu.log")),
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Both fail only if QEMU has already gone.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_that_leaves_the_guest_whole_is_shared() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(mount_point(folder.path()).unwrap(), folder.path());
        for (path, why) in [
            ("/", "hide"),
            ("/usr", "hide"),
            ("/dev/null", "not a folder"),
            ("/no/such/folder", "No such file"),
        ] {
            let error = mount_point(Path::new(path)).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }
}
