//! `--gdb`: QEMU's debugger stub, and a file of commands that attaches gdb to it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ehca_guest::{Builder, Guest, Module, quote};

use super::output::TICK;
use crate::signals::is_stop_requested;

/// Undoes [`Stub::hold_probes`], and binds the PCI drivers that were loaded meanwhile.
pub(super) const PROBE: &str = "echo 1 >/sys/bus/pci/drivers_autoprobe; \
    for device in /sys/bus/pci/devices/*; do echo ${device##*/} >/sys/bus/pci/drivers_probe; done; ";

/// The stub listens on a socket in a private folder, since whoever reaches it controls the guest.
pub(super) struct Stub {
    folder: PathBuf,
}

impl Stub {
    pub(super) fn new(folder: &Path) -> Self {
        let folder = folder.to_owned();
        Self { folder }
    }

    fn socket(&self) -> String {
        self.folder.join("gdb.sock").display().to_string()
    }

    pub(super) fn add_to(&self, builder: Builder) -> Builder {
        let path = self.socket().replace(',', ",,");
        let socket = format!("socket,id=gdb,server=on,wait=off,path={path}");
        let arguments = ["-chardev", &socket, "-gdb", "chardev:gdb"];
        // Without it, the addresses in a `vmlinux` would not be those of the running kernel.
        let builder = builder.kernel_argument("nokaslr");
        arguments.into_iter().fold(builder, Builder::qemu_argument)
    }

    /// Keeps a module's probe function from running until [`PROBE`], so that a breakpoint can be set there.
    pub(super) fn hold_probes(guest: &Guest) -> Result<()> {
        guest.check("echo 0 >/sys/bus/pci/drivers_autoprobe")?;
        Ok(())
    }

    /// Says how to start gdb, and returns once that has stopped the guest.
    pub(super) fn wait_for_gdb(
        &self,
        guest: &Guest,
        modules: &[Module],
        kernel: Option<&Path>,
    ) -> Result<()> {
        let (file, attached) = (self.folder.join("gdbinit"), self.folder.join("attached"));
        let mut commands = String::from("set confirm off\nset architecture i386:x86-64\n");
        if let Some(build) = kernel {
            commands += &format!("file {}/vmlinux\n", build.canonicalize()?.display());
        }
        for module in modules {
            commands += &guest.gdb_symbols(module)?;
        }
        commands += &format!(
            "set confirm on\ntarget remote {}\nshell touch {}\n",
            self.socket(),
            quote(&attached.to_string_lossy())
        );
        fs::write(&file, commands).with_context(|| format!("cannot write {file:?}"))?;
        eprintln!("Waiting for: gdb -x {}", file.display());
        while !attached.exists() {
            ensure!(!is_stop_requested(), "interrupted before gdb was started");
            std::thread::sleep(TICK);
        }
        Ok(())
    }
}
