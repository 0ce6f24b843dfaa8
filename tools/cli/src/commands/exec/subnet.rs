//! The subnet that the program joins: a private one, or that of a running server.

use std::fs::File;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ehca_device::vfio_user::{Server, ServerThread, any_socket};
use ehca_device::{Status, Subnet, control};
use tempfile::TempDir;

use crate::output;

/// What can be checked and opened before any thread starts.
pub(super) enum Plan {
    Join(PathBuf),
    Private {
        subnet: Subnet,
        /// Both are for the capture and the recording, in that order.
        paths: [Option<PathBuf>; 2],
        files: [Option<File>; 2],
    },
}

pub(super) struct ProgramSubnet {
    directory: PathBuf,
    private: Option<Private>,
}

struct Private {
    subnet: Subnet,
    paths: [Option<PathBuf>; 2],
    server: ServerThread,
    directory: TempDir,
}

impl Plan {
    /// A private server runs as a thread of this process, since Yama lets only an ancestor reach the
    /// programs' memory.
    pub(super) fn start(self) -> anyhow::Result<ProgramSubnet> {
        let (subnet, paths, [pcap, record]) = match self {
            Self::Private {
                subnet,
                paths,
                files,
            } => (subnet, paths, files),
            Self::Join(directory) => {
                control::Client::connect(&directory)?;
                return Ok(ProgramSubnet {
                    directory: std::path::absolute(directory)?,
                    private: None,
                });
            }
        };
        if let Some(file) = pcap {
            subnet.capture(file);
        }
        if let Some(file) = record {
            subnet.record(file)?;
        }
        let directory = super::stage::private_directory("ehca.", &std::env::temp_dir())
            .context("cannot make the subnet's directory; TMPDIR says where it goes")?;
        let mut server = Server::new(&subnet)?;
        (server.serve_control(control::socket(directory.path())))
            .and_then(|()| server.serve_any(any_socket(directory.path())))
            .context("cannot serve the subnet; TMPDIR says where its sockets go")?;
        Ok(ProgramSubnet {
            directory: std::path::absolute(directory.path())?,
            private: Some(Private {
                subnet,
                paths,
                server: server.spawn()?,
                directory,
            }),
        })
    }
}

impl ProgramSubnet {
    pub(super) fn plan(
        directory: Option<PathBuf>,
        roce: Option<IpAddr>,
        pcap: Option<PathBuf>,
        record: Option<PathBuf>,
    ) -> anyhow::Result<Plan> {
        if let Some(directory) = directory {
            ensure!(
                pcap.is_none() && record.is_none(),
                "with --dir the packets are the server's: give --pcap and --record to `ehca serve`"
            );
            ensure!(
                roce.is_none(),
                "with --dir the address is the server's: give --roce to `ehca serve`"
            );
            return Ok(Plan::Join(directory));
        }
        let subnet = Subnet::new();
        roce.map(|address| subnet.use_roce(address)).transpose()?;
        let files = output::open([pcap.as_deref(), record.as_deref()])?;
        Ok(Plan::Private {
            subnet,
            files,
            paths: [pcap, record],
        })
    }

    /// It is absolute, since programs change their working directory.
    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    pub(super) fn status(&self) -> anyhow::Result<Status> {
        Ok(match &self.private {
            Some(private) => private.subnet.status(),
            None => control::Client::connect(&self.directory)?.status()?,
        })
    }

    pub(super) fn data_packets(&self) -> anyhow::Result<u64> {
        Ok(self.status()?.data_packets)
    }

    /// Ends a private subnet, and says whether its capture and recording are whole.
    pub(super) fn finish(self, has_survivors: bool) -> bool {
        let Some(mut private) = self.private else {
            return true;
        };
        drop(private.server);
        // While descendants survive, the directory stays, or another user could make one with its name
        // and pose as their server.
        private.directory.disable_cleanup(has_survivors);
        output::finish(&private.subnet, private.paths)
    }
}
