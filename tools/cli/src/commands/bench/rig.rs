//! Two adapters to measure, in this process or behind `ehca serve`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use ehca_device::Subnet;
use ehca_device::vfio_user::adapter_socket;
use ehca_driver::{BenchBuilder, Clock, Completion, Context, Cq, LocalLink, Options, Side};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use crate::signals::end_with_parent;

static ALLOWED: LazyLock<CpuSet> = LazyLock::new(|| sched_getaffinity(None).unwrap_or_default());

/// A CPU for a server and one for its client. The peer's processes get the same two.
pub(super) fn two_cpus() -> [usize; 2] {
    let allowed = || (0..CpuSet::MAX_CPU).filter(|&cpu| ALLOWED.is_set(cpu));
    [allowed().min(), allowed().max()].map(Option::unwrap_or_default)
}

/// The same two, for processes that the scheduler places.
pub(super) fn both_cpus() -> CpuSet {
    let mut both = CpuSet::new();
    two_cpus().into_iter().for_each(|cpu| both.set(cpu));
    both
}

/// This thread and a server stay on a CPU each until this is dropped.
struct Pinned;

impl Pinned {
    fn beside(server: &Child) -> Result<Self> {
        for (process, cpu) in [Some(Pid::from_child(server)), None]
            .into_iter()
            .zip(two_cpus())
        {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(process, &only)?;
        }
        Ok(Self)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &ALLOWED);
    }
}

/// A process that ends when this is dropped, or when the benchmark is killed.
pub(super) struct ChildGuard(pub(super) Child);

impl ChildGuard {
    pub(super) fn spawn(command: &mut Command) -> std::io::Result<Self> {
        end_with_parent(command)
            .stdin(Stdio::null())
            .spawn()
            .map(Self)
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

enum Device {
    /// The measuring thread steps the subnet itself, on real time.
    Local { subnet: Subnet, origin: Instant },
    Served {
        _pinned: Pinned,
        server: ChildGuard,
        directory: TempDir,
    },
}

/// Callgrind counts the device's instructions within this function, by its name.
#[inline(never)]
fn step_subnet(subnet: &Subnet, now: Duration) {
    std::hint::black_box(subnet.step(now));
}

pub(super) struct Rig {
    contexts: [Context; 2],
    device: Device,
}

impl Rig {
    pub(super) fn local() -> Result<Self> {
        Self::on(Subnet::new())
    }

    /// In this process, on a subnet that has no adapters yet.
    pub(super) fn on(subnet: Subnet) -> Result<Self> {
        let open = || Context::open(LocalLink::new(&subnet, Clock::Real)?, Options::default());
        let (contexts, origin) = ([open()?, open()?], Instant::now());
        Ok(Self {
            contexts,
            device: Device::Local { subnet, origin },
        })
    }

    pub(super) fn served() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["serve", "--adapters", "3", "--dir"])
            .arg(directory.path());
        let mut server = ChildGuard::spawn(command.stdout(Stdio::piped()))?;
        let output = server
            .0
            .stdout
            .as_mut()
            .context("no pipe from the server")?;
        let mut lines = BufReader::new(output).lines().map_while(Result::ok);
        ensure!(
            lines.any(|line| line.starts_with("Serving")),
            "`ehca serve` did not start"
        );
        let open = |index| Context::connect(adapter_socket(directory.path(), index));
        Ok(Self {
            contexts: [open(0)?, open(1)?],
            device: Device::Served {
                _pinned: Pinned::beside(&server.0)?,
                server,
                directory,
            },
        })
    }

    /// A third client of the server.
    pub(super) fn bystander(&self) -> Result<Context> {
        let Device::Served { directory, .. } = &self.device else {
            bail!("there is no server");
        };
        Ok(Context::connect(adapter_socket(directory.path(), 2))?)
    }

    /// The CPU time that the server's threads have used.
    pub(super) fn server_time(&self) -> Result<Duration> {
        let Device::Served { server, .. } = &self.device else {
            bail!("there is no server");
        };
        let mut total = Duration::ZERO;
        for thread in std::fs::read_dir(format!("/proc/{}/task", server.0.id()))? {
            let figures = std::fs::read_to_string(thread?.path().join("schedstat"))?;
            total += Duration::from_nanos(figures.split(' ').next().unwrap_or("").parse()?);
        }
        Ok(total)
    }

    pub(super) fn subnet(&self) -> Option<&Subnet> {
        match &self.device {
            Device::Local { subnet, .. } => Some(subnet),
            Device::Served { .. } => None,
        }
    }

    pub(super) fn pair(&self, builder: &BenchBuilder) -> Result<(Side, Side)> {
        Ok(builder.pair(&self.contexts[0], &self.contexts[1])?)
    }

    /// Waits for a completion, then gives it and any others that are there to `each`.
    #[inline]
    pub(super) fn complete(&self, cq: &Cq, mut each: impl FnMut(Completion)) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(60);
        let mut failure = None;
        let mut check = |completion: Completion| match completion.ok() {
            Ok(completion) => each(completion),
            Err(error) => drop(failure.get_or_insert(error)),
        };
        let mut since = None;
        while cq.poll_each(usize::MAX, &mut check)? == 0 {
            let Device::Local { subnet, origin } = &self.device else {
                check(cq.wait()?);
                break;
            };
            let now = origin.elapsed();
            ensure!(
                now - *since.get_or_insert(now) < PATIENCE,
                "no completion came"
            );
            step_subnet(subnet, now);
        }
        failure.map_or(Ok(()), |error| Err(error.into()))
    }
}
