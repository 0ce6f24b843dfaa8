//! `ehca serve`.

mod seccomp;

use std::ffi::CString;
use std::fmt::Write as _;
use std::fs::{self, DirBuilder, Permissions};
use std::io::Write as _;
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ehca_device::vfio_user::{Server, adapter_socket, any_socket};
use ehca_device::{PciIds, Subnet, control};

use crate::{limits, output, signals};

/// Serve adapters on one subnet over vfio-user, for VMMs and host programs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ehca serve --dir /tmp/ehca --adapters 2 --pcap traffic.pcap")]
pub(crate) struct Args {
    /// Where the sockets go: hca0.sock and so on, any.sock and control.sock. Made if missing
    #[arg(long)]
    dir: PathBuf,
    /// How many adapters have a socket of their own
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=256))]
    adapters: u16,
    /// Write every packet to a capture that Wireshark reads
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Write everything that the adapters are given, for `ehca replay`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Halt an adapter at its driver's first mistake
    #[arg(long)]
    strict: bool,
    /// Like --strict, with checks for mistakes that hardware often tolerates. At the end, list the features that the drivers used
    #[arg(long)]
    conformance: bool,
    /// Let this group, by name or number, use the hcaN.sock sockets
    #[arg(long, value_parser = parse_group)]
    group: Option<u32>,
    /// PCI ids, in hexadecimal [default: 1014:e4ca]
    #[arg(long, value_name = "VENDOR:DEVICE", value_parser = parse_ids)]
    pci_id: Option<PciIds>,
    /// Make BAR2 2 MiB, which fits a hot-plug port's default window. An adapter then has 252 queue pairs
    #[arg(long)]
    small_bar: bool,
    /// Give host programs one Ethernet port at this address of the machine, which speaks RoCEv2. Guests keep InfiniBand
    #[arg(long, value_name = "ADDRESS", conflicts_with = "small_bar")]
    roce: Option<IpAddr>,
    /// The subnet manager, which sets up the ports and routes
    #[arg(long, value_enum, default_value_t = Manager::BuiltIn)]
    manager: Manager,
    /// Run with no system call filter, which lets `ehca exec --dir` programs move data faster
    #[arg(long)]
    no_seccomp: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Manager {
    /// Ports are active as soon as they have a driver, and no client can change them
    BuiltIn,
    /// Ports wait in INIT for a subnet manager such as OpenSM, which any client may run
    None,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    limits::survive_file_size_limit();
    limits::raise_open_files();

    let subnet = Subnet::new();
    subnet.set_conformance(args.conformance);
    subnet.set_strict(args.strict || args.conformance);
    if args.small_bar {
        subnet.use_small_bar()?;
    }
    if args.manager == Manager::None {
        subnet.use_external_manager()?;
    }
    if let Some(address) = args.roce {
        subnet.use_roce(address)?;
    }
    let mut server = Server::new(&subnet)?;
    server.set_ids(args.pci_id.unwrap_or_default());
    if let Some(group) = args.group {
        server.set_group(group);
    }
    make_directory(&args.dir, args.group)
        .with_context(|| format!("cannot make the directory {:?}", args.dir))?;
    server.serve_control(control::socket(&args.dir))?;
    server.serve_any(any_socket(&args.dir))?;

    // Opening a pipe waits for its reader, so signals are caught only afterwards.
    let [pcap, record] = output::open([args.pcap.as_deref(), args.record.as_deref()])?;
    let stop = signals::stop_requests()?;
    // Landlock binds only this thread and later ones, so it must precede the recorder's thread.
    if !args.no_seccomp {
        seccomp::confine_removal(&args.dir)
            .context("cannot confine the removal of files; --no-seccomp runs without")?;
    }
    if let Some(file) = pcap {
        subnet.capture(file);
    }
    if let Some(file) = record {
        subnet.record(file)?;
    }
    for index in 0..args.adapters.into() {
        server.serve(adapter_socket(&args.dir, index))?;
    }

    let banner = banner(&std::path::absolute(&args.dir)?, args.adapters.into())?;
    if !args.no_seccomp {
        seccomp::confine_calls(args.roce.is_some())
            .context("cannot filter system calls; --no-seccomp runs without")?;
    }
    // Serving goes on even if nobody reads this.
    _ = std::io::stdout().write_all(banner.as_bytes());
    server.run_until(stop)?;

    let has_passed = !args.conformance || crate::print::conformance(&subnet);
    let is_written = output::finish(&subnet, [args.pcap, args.record]);
    Ok(match has_passed && is_written {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    })
}

/// A directory that exists keeps its owner and mode.
fn make_directory(directory: &Path, group: Option<u32>) -> std::io::Result<()> {
    if directory.is_dir() {
        return Ok(());
    }
    directory.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().mode(0o700).create(directory)?;
    if group.is_some() {
        chown(directory, None, group)?;
        fs::set_permissions(directory, Permissions::from_mode(0o750))?;
    }
    Ok(())
}

fn banner(directory: &Path, adapters: usize) -> anyhow::Result<String> {
    let plural = if adapters == 1 { "" } else { "s" };
    let mut text = format!(
        "Serving {adapters} adapter{plural} in {directory:?}. Ctrl-C stops.\n\n\
         QEMU 10.1 or later needs its memory shared:\n  \
         -m 2G -object memory-backend-memfd,id=ram,size=2G,share=on -machine q35,memory-backend=ram\n\
         and one of these for each adapter of the guest:\n"
    );
    for index in 0..adapters {
        let path = serde_json::to_string(&adapter_socket(directory, index).to_string_lossy())?;
        // After 5 s of silence, which is its default, QEMU gives the device up for good.
        let device = format!(
            r#"{{"driver":"vfio-user-pci","x-msg-timeout":600000,"socket":{{"type":"unix","path":{path}}}}}"#
        );
        writeln!(text, "  -device '{}'", device.replace('\'', r"'\''"))?;
    }
    Ok(text)
}

fn parse_group(text: &str) -> anyhow::Result<u32> {
    if let Ok(gid) = text.parse() {
        return Ok(gid);
    }
    let name = CString::new(text)?;
    // SAFETY: arguments are parsed before any thread starts, and the entry is copied at once.
    let gid = unsafe {
        libc::getgrnam(name.as_ptr())
            .as_ref()
            .map(|group| group.gr_gid)
    };
    gid.context("there is no such group")
}

fn parse_ids(text: &str) -> anyhow::Result<PciIds> {
    let hexadecimal = |id: &str| u16::from_str_radix(id.trim_start_matches("0x"), 16).ok();
    let (vendor, device) = text
        .split_once(':')
        .and_then(|(vendor, device)| hexadecimal(vendor).zip(hexadecimal(device)))
        .context("expected two 16-bit hexadecimal ids, such as 1014:e4ca")?;
    ensure!(
        ![0, 0xffff].contains(&vendor),
        "that vendor id means an empty slot"
    );
    Ok(PciIds { vendor, device })
}
