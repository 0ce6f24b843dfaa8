//! `ehca pseries`.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, bail, ensure};
use ehca_device::Subnet;
use ehca_device::vfio_user::{Server, adapter_socket};

use crate::signals::end_with_parent;

/// `x-vof` is a small firmware that saves seconds at each boot. The `cap-` options turn off what TCG lacks.
const MACHINE: &str = "pseries,memory-backend=ram,ic-mode=xics,x-vof=on,\
    cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off";
const MEMORY_STEP_MIB: u32 = 256;

/// Boot a big-endian ppc64 kernel on QEMU's pseries machine, with an eHCA attached
///
/// The guest finds the adapter as it would on IBM's hardware, so the stock ib_ehca driver (Linux
/// 4.4) binds to it. The console is this terminal; Ctrl-A X quits. Build the QEMU for this once,
/// with tools/qemu/build.sh.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ehca pseries --kernel vmlinux --initrd initramfs.cpio
  ehca pseries --kernel vmlinux --initrd initramfs.cpio --dir /tmp/subnet --adapter 1")]
pub(crate) struct Args {
    /// The kernel, as an ELF file such as vmlinux
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// The initramfs
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// More words for the kernel's command line
    #[arg(
        long,
        value_name = "WORDS",
        default_value = "",
        hide_default_value = true
    )]
    append: String,
    /// Join the subnet of the `ehca serve` in this directory, instead of a private one
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Which of the subnet's adapters to attach; repeat it for several
    #[arg(long = "adapter", value_name = "N", default_value = "0")]
    adapters: Vec<usize>,
    /// Guest memory, in steps of 256
    #[arg(long, value_name = "MIB", default_value_t = 512)]
    memory: u32,
    /// The number of guest CPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    cpus: u16,
    /// The QEMU to run [default: $EHCA_PSERIES_QEMU, or the one that tools/qemu/build.sh made]
    #[arg(long, value_name = "FILE")]
    qemu: Option<PathBuf>,
    /// More arguments for QEMU
    #[arg(last = true)]
    qemu_args: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    check_inputs(&args)?;
    let qemu = find_qemu(&args)?;
    if let Some(dir) = &args.dir {
        return boot(&qemu, &args, dir);
    }
    let dir = tempfile::tempdir().context("cannot make a directory for the sockets")?;
    let mut server = Server::new(&Subnet::new())?;
    for &adapter in &args.adapters {
        server.serve(adapter_socket(dir.path(), adapter))?;
    }
    let _serving = server.spawn()?;
    boot(&qemu, &args, dir.path())
}

fn check_inputs(args: &Args) -> anyhow::Result<()> {
    ensure!(
        args.memory > 0 && args.memory.is_multiple_of(MEMORY_STEP_MIB),
        "--memory must be {MEMORY_STEP_MIB} or a multiple of it"
    );
    for (position, adapter) in args.adapters.iter().enumerate() {
        ensure!(
            !args.adapters[..position].contains(adapter),
            "--adapter {adapter} is given twice"
        );
    }
    if let Some(initrd) = &args.initrd {
        read_start(initrd)?;
    }
    check_kernel(&args.kernel)
}

fn read_start(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(20).read_to_end(&mut start))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(start)
}

/// QEMU boots a little-endian kernel too, but that has no working driver and would not say so.
fn check_kernel(path: &Path) -> anyhow::Result<()> {
    const BIG_ENDIAN: u8 = 2;
    const PPC: u8 = 20;
    const PPC64: u8 = 21;
    let what = match read_start(path)?[..] {
        [0x7f, b'E', b'L', b'F', _, BIG_ENDIAN, .., 0, PPC | PPC64] => return Ok(()),
        [0x7f, b'E', b'L', b'F', .., PPC64, 0] => "is little-endian",
        [0x7f, b'E', b'L', b'F', ..] => "is for another processor",
        _ => "is not an ELF file",
    };
    bail!(
        "{} {what}; ib_ehca needs the vmlinux of a big-endian ppc64 kernel",
        path.display()
    )
}

fn find_qemu(args: &Args) -> anyhow::Result<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    if let Some(chosen) = args.qemu.clone().or_else(|| variable("EHCA_PSERIES_QEMU")) {
        return Ok(chosen);
    }
    variable("XDG_CACHE_HOME")
        .or_else(|| Some(variable("HOME")?.join(".cache")))
        .map(|cache| cache.join("ehca/pseries/qemu-system-ppc64"))
        .filter(|built| built.exists())
        .context(
            "there is no QEMU with the spapr-ehca device yet; run tools/qemu/build.sh in ehca's \
             source, or name one with --qemu",
        )
}

fn qemu_command(qemu: &Path, args: &Args, dir: &Path) -> anyhow::Result<Command> {
    let mut command = Command::new(qemu);
    command
        .args(["-machine", MACHINE, "-accel", "tcg", "-cpu", "power8"])
        .args([
            "-nodefaults",
            "-nic",
            "none",
            "-display",
            "none",
            "-serial",
            "mon:stdio",
        ])
        .args([
            "-smp",
            &args.cpus.to_string(),
            "-m",
            &format!("{}M", args.memory),
        ])
        .args([
            "-object",
            &format!("memory-backend-memfd,id=ram,size={}M,share=on", args.memory),
        ])
        .args(["-append", &format!("console=hvc0 {}", args.append)])
        .arg("-kernel")
        .arg(&args.kernel);
    if let Some(initrd) = &args.initrd {
        command.arg("-initrd").arg(initrd);
    }
    for &adapter in &args.adapters {
        let socket = adapter_socket(dir, adapter);
        let socket = socket
            .to_str()
            .context("the sockets' directory must have a UTF-8 name")?;
        // As JSON, a comma in the path stays part of the path.
        let device = serde_json::json!({ "driver": "spapr-ehca", "socket": socket });
        command.args(["-device", &device.to_string()]);
    }
    command.args(&args.qemu_args);
    Ok(command)
}

fn boot(qemu: &Path, args: &Args, dir: &Path) -> anyhow::Result<ExitCode> {
    let mut command = qemu_command(qemu, args, dir)?;
    log::info!("running {command:?}");
    let status = end_with_parent(&mut command)
        .status()
        .with_context(|| format!("cannot run {}", qemu.display()))?;
    ensure!(status.success(), "QEMU failed ({status})");
    Ok(ExitCode::SUCCESS)
}
