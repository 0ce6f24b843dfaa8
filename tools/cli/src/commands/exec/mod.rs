//! `ehca exec`.

mod pass;
mod preload;
mod stage;
mod subnet;
mod supervise;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use ehca_sysfs::{DIRECTORY_VARIABLE, IPOIB_VARIABLE, PASS_VARIABLE, ROOT_VARIABLE};
use tempfile::TempDir;

use preload::Library;
use stage::Stage;
use subnet::ProgramSubnet;
use supervise::Supervisor;

/// Run a stock RDMA program on this machine, with no VM, root or kernel module
///
/// The program and its children share a private subnet, on which each process has its own adapter,
/// `ehca0`. They find the subnet's directory in EHCA_DIR, for `ehca status`, `fault` and `trace`.
/// Signals go on to the program, and its exit status comes back.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ehca exec -- sh -c 'ibv_rc_pingpong & sleep 1; ibv_rc_pingpong localhost; wait'\n\n\
                  Set RUST_LOG=info to see why a verb fails."
)]
pub(crate) struct Args {
    /// Join the subnet of the `ehca serve` in this directory
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Write every packet to a capture that Wireshark reads
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Write everything that the adapters are given, for `ehca replay`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Exit with 1 if no data packet crossed the subnet, as when MPI falls back to TCP
    #[arg(long)]
    require_traffic: bool,
    /// Answer to this address on the guests' IPoIB network, so that guests can reach RDMA CM listeners
    #[arg(long, value_name = "ADDRESS")]
    ipoib: Option<IpAddr>,
    /// Give the programs one Ethernet port at this address of the machine, which speaks RoCEv2 to other machines
    #[arg(long, value_name = "ADDRESS", conflicts_with = "ipoib")]
    roce: Option<IpAddr>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let program = &args.command[0];
    preload::check_program(program)?;
    // Opening a pipe waits for its reader, so signals are held back only afterwards.
    let plan = ProgramSubnet::plan(args.dir, args.roce, args.pcap, args.record)?;
    let supervisor = Supervisor::new();
    let stage = Stage::new();
    let library = Library::unpack(stage.as_ref())?;
    let subnet = plan.start()?;
    let interface = subnet.status()?.roce.map(|roce| roce.interface);
    ensure!(
        interface.is_none() || args.ipoib.is_none(),
        "the server has --roce, so programs reach no guest and --ipoib has no use"
    );
    let sysfs = (make_sysfs(stage.as_ref(), interface.as_deref()))
        .context("cannot make the device's files")?;
    let packets_before = (args.require_traffic.then(|| subnet.data_packets())).transpose()?;

    let mut command = Command::new(program);
    command.args(&args.command[1..]);
    command.env(DIRECTORY_VARIABLE, subnet.directory());
    command.env(ROOT_VARIABLE, sysfs.path());
    command.envs(args.ipoib.map(|it| (IPOIB_VARIABLE, it.to_string())));
    match pass::offer(stage.as_ref(), subnet.directory()) {
        Some(pass) => command.env(PASS_VARIABLE, pass),
        None => command.env_remove(PASS_VARIABLE),
    };
    library.add_to(&mut command);
    let status = (supervisor.run(command)).with_context(|| format!("cannot run {program:?}"))?;
    drop(sysfs);
    let has_survivors = supervise::has_survivors();
    if let Some(stage) = stage {
        stage.clear(has_survivors);
    }

    let has_traffic = match packets_before {
        Some(before) if status.success() => subnet.data_packets()? > before,
        _ => true,
    };
    if !has_traffic {
        eprintln!(
            "ehca: no data crossed the subnet, so the program did not use the adapter. \
             UCX and MPI prefer shared memory and TCP unless told otherwise, as by UCX_TLS=rc,self"
        );
    }
    let is_written = subnet.finish(has_survivors);
    Ok(match status.success() && !(has_traffic && is_written) {
        true => ExitCode::FAILURE,
        false => supervise::pass_on(status),
    })
}

fn make_sysfs(stage: Option<&Stage>, interface: Option<&str>) -> std::io::Result<TempDir> {
    let place = match stage {
        Some(stage) => stage.path().into(),
        None => std::env::temp_dir().canonicalize()?,
    };
    let root = stage::private_directory("ehca-sysfs.", &place)?;
    ehca_sysfs::create(root.path(), interface)?;
    Ok(root)
}
