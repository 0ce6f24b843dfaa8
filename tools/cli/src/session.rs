//! The script sessions of `ehca run`, `shell` and `replay`: where their adapters are, and their exit status.

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ehca_device::{Conformance, Subnet};
use ehca_script::{Error, ErrorKind, Session};

use crate::{limits, output};

// With neither --dir nor --pci, the adapters are in this process.
#[derive(clap::Args)]
pub(crate) struct Target {
    /// Use the subnet of a running `ehca serve`
    #[arg(long, group = "elsewhere")]
    dir: Option<PathBuf>,
    /// Inside a guest, use the PCI functions at these addresses [default: every eHCA with no kernel driver bound]
    #[arg(long, group = "elsewhere", value_name = "ADDRESS", num_args = 0..=1, require_equals = true,
        value_delimiter = ',')]
    pci: Option<Vec<String>>,
    /// Fail at the first driver mistake
    #[arg(long, conflicts_with = "elsewhere")]
    strict: bool,
    /// Like --strict, with checks for mistakes that hardware often tolerates. At the end, list the features that were used
    #[arg(long, conflicts_with = "elsewhere")]
    conformance: bool,
    /// Print everything that the adapters do
    #[arg(long, conflicts_with = "elsewhere")]
    trace: bool,
    /// Write every packet to a capture that Wireshark reads
    #[arg(long, value_name = "FILE", conflicts_with = "elsewhere")]
    pcap: Option<PathBuf>,
    /// Write everything that the adapters are given, for `ehca replay`
    #[arg(long, value_name = "FILE", conflicts_with = "elsewhere")]
    record: Option<PathBuf>,
    /// The conformance reports of the sessions so far, together.
    #[arg(skip)]
    report: RefCell<Conformance>,
}

impl Target {
    /// Runs `work` in a new session, with the output files open.
    pub(crate) fn with_session<T>(
        &self,
        work: impl FnOnce(&mut Session) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let subnet = Subnet::new();
        let mut session = self.open(&subnet)?;
        limits::survive_file_size_limit();
        let [pcap, record] = output::open([self.pcap.as_deref(), self.record.as_deref()])?;
        pcap.into_iter().for_each(|file| subnet.capture(file));
        record.map(|file| subnet.record(file)).transpose()?;
        if self.trace {
            session.run("--trace", "trace()", &mut io::sink())?;
        }
        let outcome = work(&mut session)?;
        // Taken while the adapters exist: dropping them would count as a driver that unloads and leaks.
        self.report.borrow_mut().merge(&subnet.conformance());
        // While the adapters are still there, so that a replay ends with them to look at.
        let ends = [
            (&self.pcap, subnet.end_capture()),
            (&self.record, subnet.end_recording()),
        ];
        for (path, end) in ends {
            end.with_context(|| format!("{:?} is incomplete", path.clone().unwrap_or_default()))?;
        }
        Ok(outcome)
    }

    pub(crate) fn open(&self, subnet: &Subnet) -> io::Result<Session> {
        match (&self.dir, &self.pci) {
            (Some(directory), _) => Session::attach(directory),
            (_, Some(addresses)) => Session::pci(addresses),
            _ if self.conformance => Ok(Session::conformance(subnet)),
            _ if self.strict => Ok(Session::strict(subnet)),
            _ => Ok(Session::new(subnet)),
        }
    }

    /// With `--conformance`, the report of all sessions.
    pub(crate) fn report(&self) -> Option<Conformance> {
        self.conformance.then(|| self.report.borrow().clone())
    }

    pub(crate) fn writes_files(&self) -> bool {
        self.pcap.is_some() || self.record.is_some()
    }

    pub(crate) fn would_overwrite(&self, script: &Path) -> bool {
        let outputs = [&self.pcap, &self.record].into_iter().flatten();
        let mut files = outputs.filter_map(|path| path.canonicalize().ok());
        script
            .canonicalize()
            .is_ok_and(|script| files.any(|file| file == script))
    }
}

pub(crate) fn exit_status(error: &Error) -> u8 {
    match error.kind {
        ErrorKind::Invalid => 2,
        _ => 1,
    }
}
