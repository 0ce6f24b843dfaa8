//! `ehca guest`.

mod gdb;
mod output;
mod terminal;

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use ehca_device::vfio_user::{self, Server, ServerThread};
use ehca_device::{Subnet, control};
use ehca_guest::{Builder, Driver, Guest, Image, Kernel, Module, quote};
use indicatif::ProgressBar;

/// The longest script that is read from standard input.
const SCRIPT_LIMIT: usize = 1 << 20;

/// Start Linux guests on a subnet, with the driver loaded, and open a shell or run a command.
///
/// QEMU and Debian 12 are downloaded once into $EHCA_CACHE (~/.cache/ehca), without root. Guest N
/// is called guestN, has $EHCA_GUEST set to N, and has the IPoIB address 10.14.0.N+1.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ehca guest -- ibv_devinfo
  ehca guest --package nvme-cli -- nvme version
  ehca guest --module my-driver -- true   # builds and loads a module, and shows its messages
  ehca guest --guests 2                   # shells; Ctrl-] goes to the next guest
  ehca guest --guests 2 --share . < test.sh")]
pub(crate) struct Args {
    /// How many guests to start.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=32))]
    guests: u8,
    /// Use the adapters of the `ehca serve` in this folder, instead of a private subnet.
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The number of the first guest. Guest N takes DIR/hcaN.sock.
    #[arg(long, default_value_t = 0, requires = "dir", value_parser = value_parser!(u8).range(..=223))]
    first: u8,
    /// Debian's 6.1 or 6.12, or `newest` for the one in Debian 13's backports.
    #[arg(long, default_value = "6.1")]
    kernel: Kernel,
    /// Boot the kernel that `make` has built in this folder, instead of Debian's.
    #[arg(long, value_name = "FOLDER", conflicts_with = "kernel")]
    kernel_build: Option<PathBuf>,
    /// Add words to the kernel's command line.
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    append: Vec<String>,
    /// Add one argument to QEMU's command line.
    #[arg(long, value_name = "ARGUMENT", allow_hyphen_values = true)]
    qemu_arg: Vec<String>,
    /// Build the kernel module in this folder and load it. A PCI driver takes the place of ours.
    #[arg(long, value_name = "FOLDER")]
    module: Vec<PathBuf>,
    /// Wait for gdb to attach to the first guest, before any module's probe function or the command runs.
    #[arg(long)]
    gdb: bool,
    /// Check the guests' drivers as `ehca serve --conformance` does, and exit with 1 if there is a finding.
    #[arg(long, conflicts_with = "dir")]
    conformance: bool,
    /// Add a package of Debian 12 and all that it depends on. Install scripts are not run.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    package: Vec<String>,
    /// Put the adapter behind an emulated Intel IOMMU.
    #[arg(long)]
    iommu: bool,
    /// Processors in each guest.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=64))]
    cpus: u32,
    /// MiB of memory in each guest.
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(256..=1 << 20))]
    memory: u32,
    /// Show a host folder in the guests, writable, at the same path. Commands start in the first such folder.
    #[arg(long, value_name = "FOLDER")]
    share: Vec<PathBuf>,
    /// Leave the PCI function unbound, for a driver of your own.
    #[arg(long)]
    no_driver: bool,
    /// The command to run in every guest at once. The exit status is 1 if it fails in any. Without
    /// a command, a terminal gets a shell, and other standard input is run as a bash script.
    #[arg(last = true)]
    command: Vec<String>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let subnet = Subnet::new();
    subnet.set_conformance(args.conformance);
    let ran = run_on(&subnet, &args);
    // After a failure the report is printed only if it has findings, which are then the likely cause.
    let should_report =
        args.conformance && (ran.is_ok() || !subnet.conformance().findings.is_empty());
    match should_report && !crate::print::conformance(&subnet) {
        true => ran.and(Ok(ExitCode::FAILURE)),
        false => ran,
    }
}

fn run_on(subnet: &Subnet, args: &Args) -> Result<ExitCode> {
    let script = script(&args.command)?;
    let shares = args.share.iter().map(|folder| {
        let found = folder.canonicalize();
        found.with_context(|| format!("cannot share {}", folder.display()))
    });
    let shares = shares.collect::<Result<Vec<_>>>()?;
    let numbers = args.first..args.first + args.guests;

    let scratch = tempfile::TempDir::with_prefix("ehca.")?;
    let dir = args.dir.as_deref().unwrap_or(scratch.path());
    let _server = match args.dir {
        None => Some(serve(subnet, dir, args.guests)?),
        Some(_) => None,
    };
    let sockets = numbers.clone().map(|number| socket(dir, number));
    let sockets = sockets.collect::<Result<Vec<_>>>()?;

    let spinner = ProgressBar::new_spinner();
    spinner.enable_steady_tick(Duration::from_millis(200));
    let progress = |step: &str| {
        if spinner.is_hidden() {
            eprintln!("{step}");
        }
        spinner.set_message(step.to_owned());
    };
    let warn = |line: &str| spinner.suspend(|| eprintln!("{line}"));
    let stub = args.gdb.then(|| gdb::Stub::new(scratch.path()));
    let started = describe(args, &shares, &progress, &warn).and_then(|(builder, modules)| {
        // From here on there are guests and folders to clear away before leaving.
        let is_under_nohup = crate::signals::catch_stop_requests();
        let builder = builder.own_process_group(is_under_nohup);
        progress("Booting");
        let builders = numbers.clone().zip(sockets).map(|(number, socket)| {
            let builder = builder.clone().number(number).adapter(socket);
            match &stub {
                Some(stub) if number == args.first => stub.add_to(builder),
                _ => builder,
            }
        });
        Ok((boot(builders)?, modules))
    });
    spinner.finish_and_clear();
    let (guests, modules) = started?;
    let guests: Vec<_> = numbers.zip(guests).collect();

    let debugged = &guests[0].1;
    if args.gdb {
        gdb::Stub::hold_probes(debugged)?;
    }
    for (_, guest) in &guests {
        for module in &modules {
            eprint!("{}", guest.load(module)?);
        }
    }
    if let Some(stub) = &stub {
        stub.wait_for_gdb(debugged, &modules, args.kernel_build.as_deref())?;
    }

    let start = shares
        .first()
        .map_or("/root".into(), |path| path.to_string_lossy());
    let probe = if args.gdb { gdb::PROBE } else { "" };
    let preamble = |number| {
        let start = quote(&start);
        format!("{probe}export EHCA_GUEST={number}; cd {start} || exit; ")
    };
    match script {
        Some(script) => output::run(&guests, |number| preamble(number) + &script),
        None => {
            eprintln!("From another terminal: ehca status --dir {}", dir.display());
            terminal::run(&guests, preamble)
        }
    }
}

/// What to run, or `None` for a shell.
fn script(command: &[String]) -> Result<Option<String>> {
    if !command.is_empty() {
        let words: Vec<_> = command.iter().map(|word| quote(word)).collect();
        return Ok(Some(words.join(" ")));
    }
    if std::io::stdin().is_terminal() {
        return Ok(None);
    }
    let text = std::io::read_to_string(std::io::stdin().take(SCRIPT_LIMIT as u64 + 1));
    let text = text.context("cannot read a script from standard input")?;
    ensure!(text.len() <= SCRIPT_LIMIT, "the script is over 1 MiB");
    ensure!(
        !text.trim().is_empty(),
        "give a command after `--`, or a script on standard input"
    );
    Ok(Some(text.replace("\r\n", "\n")))
}

fn serve(subnet: &Subnet, dir: &Path, adapters: u8) -> Result<ServerThread> {
    let mut server = Server::new(subnet)?;
    for number in 0..adapters {
        server.serve(vfio_user::adapter_socket(dir, number.into()))?;
    }
    server.serve_control(control::socket(dir))?;
    Ok(server.spawn()?)
}

fn socket(dir: &Path, number: u8) -> Result<PathBuf> {
    let socket = vfio_user::adapter_socket(dir, number.into());
    ensure!(
        socket.exists(),
        "{} does not exist: is `ehca serve` running there, with enough --adapters?",
        socket.display()
    );
    Ok(socket)
}

/// What all the guests have in common, and the modules to load into each.
fn describe(
    args: &Args,
    shares: &[PathBuf],
    progress: &dyn Fn(&str),
    warn: &dyn Fn(&str),
) -> Result<(Builder, Vec<Module>)> {
    let image = match &args.kernel_build {
        Some(build) => Image::with_own_kernel(build, progress)?,
        None => Image::prepare(args.kernel, progress)?,
    };
    let image = image.with_packages(&args.package, progress)?;
    let modules = args.module.iter().map(|folder| {
        progress(&format!("Building {}", folder.display()));
        Module::build(&image, folder, warn)
    });
    let modules = modules.collect::<Result<Vec<_>, _>>()?;

    let mut builder = Guest::builder(&image)
        .iommu(args.iommu)
        .cpus(args.cpus)
        .memory_mib(args.memory);
    if !args.no_driver && !modules.iter().any(Module::is_pci_driver) {
        builder = builder.driver(&Driver::build(&image, progress)?);
    }
    let builder = args.append.iter().fold(builder, Builder::kernel_argument);
    let builder = args.qemu_arg.iter().fold(builder, Builder::qemu_argument);
    Ok((shares.iter().fold(builder, Builder::share), modules))
}

fn boot(builders: impl Iterator<Item = Builder>) -> Result<Vec<Guest>> {
    let boots: Vec<_> = builders
        .map(|builder| std::thread::spawn(|| builder.boot()))
        .collect();
    // All are joined first, so that a failure leaves no QEMU behind.
    let ends: Vec<_> = boots.into_iter().map(|boot| boot.join()).collect();
    let guests = ends
        .into_iter()
        .map(|end| end.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
    Ok(guests.collect::<Result<_, _>>()?)
}
