//! A user's kernel module, built in its own folder against an image's headers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache::path_for_make;
use crate::error::At;
use crate::tool::{run, write};
use crate::{Error, Guest, Image, Result, quote};

const HEADER: &str = include_str!("../linux/include/ehca.h");
const LOAD: &str = include_str!("../boot/load-modules.sh");

/// What the `Kbuild` or `Makefile` of one folder builds: one kernel module or several.
#[derive(Clone, Debug)]
pub struct Module {
    files: Vec<PathBuf>,
    is_pci_driver: bool,
}

impl Module {
    /// Runs the kernel's `make M=FOLDER`, which leaves its files in `folder` and rebuilds only what has
    /// changed. The source can include `<ehca.h>`. The compiler's warnings go to `warn`.
    pub fn build(image: &Image, folder: impl AsRef<Path>, warn: &dyn Fn(&str)) -> Result<Self> {
        let folder = folder.as_ref();
        let folder = path_for_make(&folder.canonicalize().at(folder)?, "move it to")?;
        if !(["Kbuild", "Makefile"].iter()).any(|name| folder.join(name).exists()) {
            return Err(Error::Invalid(format!(
                "{} has no Kbuild: write one with a line such as `obj-m := mine.o`",
                folder.display()
            )));
        }
        let include =
            (image.cache).entry("include", HEADER, |tree| write(tree.join("ehca.h"), HEADER))?;
        let jobs = std::thread::available_parallelism().map_or(1, usize::from);
        let mut make = Command::new("sh");
        // The shell merges the two streams, which keeps warnings and errors in order.
        make.args(["-c", "make -s \"$@\" 2>&1", "sh", "-C"])
            .arg(image.kernel_headers())
            .arg(format!("-j{jobs}"))
            .arg(format!("M={}", folder.display()))
            .arg(format!("CC={}/compiler/cc", image.kernel.display()))
            .arg(format!("KCPPFLAGS=-idirafter{}", include.display()))
            // BTF needs the kernel's own debugging information, which is not in the headers.
            .args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"])
            .env_remove("MAKEFLAGS");
        let printed = run(&mut make).map_err(|error| match error {
            Error::Failed { output, .. } => Error::Failed {
                command: format!("make M={}", folder.display()),
                output,
            },
            other => other,
        })?;
        printed.lines().for_each(warn);

        let order = folder.join("modules.order");
        let order = fs::read_to_string(&order).at(&order)?;
        let files: Vec<_> = (order.lines())
            .map(|line| folder.join(line).with_extension("ko"))
            .collect();
        if files.is_empty() {
            return Err(Error::Invalid(format!(
                "{} builds no module: name one in `obj-m`",
                folder.display()
            )));
        }
        let mut modinfo = Command::new(image.root.join("opt/kmod"));
        let aliases = run(modinfo.args(["modinfo", "-F", "alias"]).args(&files))?;
        Ok(Self {
            files,
            is_pci_driver: aliases.lines().any(|alias| alias.starts_with("pci:")),
        })
    }

    /// Whether it has a table of PCI devices, and so is meant to take the place of our driver.
    #[doc(hidden)]
    pub fn is_pci_driver(&self) -> bool {
        self.is_pci_driver
    }
}

/// The name of a module's file in the kernel.
fn name_in_kernel(file: &Path) -> String {
    let stem = file.file_stem().unwrap_or_default();
    stem.to_string_lossy().replace('-', "_")
}

impl Guest {
    /// Loads a module after those that it depends on, and returns what the kernel logged meanwhile.
    pub fn load(&self, module: &Module) -> Result<String> {
        let folder = self.control.path().join("modules");
        for file in &module.files {
            let copy = folder.join(format!("{}.ko", name_in_kernel(file)));
            write(copy, fs::read(file).at(file)?)?;
        }
        let names = module.files.iter().map(|file| quote(&name_in_kernel(file)));
        let names = names.collect::<Vec<_>>().join(" ");
        let output = self.run(&format!("set -- {names}\n{LOAD}"))?;
        match output.status {
            0 => Ok(output.stdout),
            _ => Err(Error::Failed {
                command: format!("insmod {names}"),
                output: output.stderr + &output.stdout,
            }),
        }
    }

    /// The commands that tell gdb where a loaded module's symbols are.
    #[doc(hidden)]
    pub fn gdb_symbols(&self, module: &Module) -> Result<String> {
        let mut commands = String::new();
        for file in &module.files {
            let name = quote(&name_in_kernel(file));
            // The kernel has freed the `.init` sections by now.
            let sections = self.check(&format!(
                "cd /sys/module/{name}/sections && for section in .[a-z]*; do \
                 [[ $section == .init* ]] || printf ' -s %s %s' $section $(<$section); done"
            ))?;
            commands += &format!("add-symbol-file {}{sections}\n", file.display());
        }
        Ok(commands)
    }
}
