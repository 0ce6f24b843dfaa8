//! `ehca exec`.

mod preload;
mod supervise;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Context;
use ehca_device::vfio_user::{Server, ServerThread, any_socket};
use ehca_device::{Subnet, control};
use tempfile::TempDir;

use preload::Library;
use supervise::Supervisor;

/// Run a stock libibverbs program on this machine, with no VM, root or kernel module
///
/// The program and its children share a private subnet, on which each process has its own adapter,
/// `ehca0`. They find the subnet's directory in EHCA_DIR, for `ehca status`, `fault` and `trace`.
/// Signals go on to the program, and its exit status comes back. RDMA CM is not available.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ehca exec -- sh -c 'ibv_rc_pingpong & sleep 1; ibv_rc_pingpong localhost; wait'\n\n\
                  Set RUST_LOG=info to see why a verb fails."
)]
pub(crate) struct Args {
    /// Join the subnet of the `ehca serve` in this directory
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let program = &args.command[0];
    let library = Library::unpack()?;
    preload::check_program(program)?;
    let supervisor = Supervisor::new();
    let (directory, private) = match args.dir {
        Some(directory) => control::Client::connect(&directory).map(|_| (directory, None))?,
        None => PrivateSubnet::start().map(|it| (it.directory.path().into(), Some(it)))?,
    };

    let mut command = Command::new(program);
    command.args(&args.command[1..]);
    command.env(
        ehca_sysfs::DIRECTORY_VARIABLE,
        std::path::absolute(directory)?,
    );
    let sysfs = TempDir::with_prefix("ehca-sysfs.")?;
    ehca_sysfs::create(sysfs.path()).context("cannot make the device's files")?;
    command.env(ehca_sysfs::ROOT_VARIABLE, sysfs.path().canonicalize()?);
    library.add_to(&mut command);
    let status = (supervisor.run(command)).with_context(|| format!("cannot run {program:?}"))?;
    drop((private, sysfs));
    Ok(supervise::pass_on(status))
}

struct PrivateSubnet {
    _server: ServerThread,
    directory: TempDir,
}

impl PrivateSubnet {
    /// The server is a thread of the programs' ancestor, which Yama lets reach their memory.
    fn start() -> anyhow::Result<Self> {
        let directory = TempDir::with_prefix("ehca.")
            .context("cannot make the subnet's directory; TMPDIR says where it goes")?;
        let mut server = Server::new(&Subnet::new())?;
        (server.serve_control(control::socket(directory.path())))
            .and_then(|()| server.serve_any(any_socket(directory.path())))
            .context("cannot serve the subnet; TMPDIR says where its sockets go")?;
        Ok(Self {
            _server: server.spawn()?,
            directory,
        })
    }
}
