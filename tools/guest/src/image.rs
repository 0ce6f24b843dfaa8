//! QEMU, a kernel and a root file system, unpacked from Debian's packages.

use std::fs;
use std::path::{Path, PathBuf};

use crate::archive::Archive;
use crate::cache::Cache;
use crate::error::At;
use crate::tool::{run, script, unpacked, write};
use crate::{Error, Progress, Result, qemu};

/// The first suite whose QEMU has `vfio-user-pci`.
const QEMU_SUITE: &str = "trixie-backports";
pub(crate) const ROOT_SUITE: &str = "bookworm";
const ROOT_PACKAGES: &[&str] = &[
    "bash",
    "busybox-static",
    "coreutils",
    "dash",
    "grep",
    "ibverbs-providers",
    "ibverbs-utils",
    "infiniband-diags",
    "iproute2",
    "iputils-ping",
    "kmod",
    "libgcc-s1",
    "ncurses-base",
    "perftest",
    "python3-pyverbs",
    "rdmacm-utils",
    "sed",
];
const FINISH_ROOT: &str = include_str!("../boot/finish-root.sh");
const FINISH_COMPILER: &str = include_str!("../boot/finish-compiler.sh");
const UNPACK_KERNEL: &str = include_str!("../boot/unpack-kernel.sh");
/// The initramfs's first program, and the script that packs it.
pub(crate) const INITRAMFS: [&str; 2] = [
    include_str!("../boot/init.sh"),
    include_str!("../boot/make-initramfs.sh"),
];

/// One of Debian's kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernel {
    /// Linux 6.1, from Debian 12.
    #[default]
    V6_1,
    /// Linux 6.12, from Debian 12's backports.
    V6_12,
    /// The kernel that Debian 13's backports held when the cache was filled.
    Newest,
}

impl Kernel {
    fn suite(self) -> &'static str {
        match self {
            Self::V6_1 => ROOT_SUITE,
            Self::V6_12 => "bookworm-backports",
            Self::Newest => "trixie-backports",
        }
    }
}

impl std::str::FromStr for Kernel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "6.1" => Ok(Self::V6_1),
            "6.12" => Ok(Self::V6_12),
            "newest" => Ok(Self::Newest),
            _ => Err(Error::Invalid(
                "the kernels are 6.1, 6.12 and newest".into(),
            )),
        }
    }
}

/// Everything that a guest boots from. Guests never change it, so any number can share one.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) cache: Cache,
    pub(crate) qemu: PathBuf,
    pub(crate) root: PathBuf,
    /// Trees of added packages, to be laid under `root`.
    pub(crate) additions: Vec<PathBuf>,
    /// `vmlinuz`, `initramfs`, `lib/modules`, the headers under `usr/src`, and `compiler/cc`.
    pub(crate) kernel: PathBuf,
    /// What `uname -r` prints.
    pub(crate) release: String,
}

impl Image {
    /// Downloads and unpacks whatever the cache lacks.
    ///
    /// The cache is `$EHCA_CACHE`, or `~/.cache/ehca`. Each suite comes from the first mirror in
    /// `$EHCA_DEBIAN_MIRROR` that has it. Without that, the mirror is the one in the machine's apt
    /// sources or Debian's own, and then Debian's archive of old suites.
    pub fn prepare(kernel: Kernel, progress: Progress) -> Result<Self> {
        Self::with_kernel_from(progress, |cache, root| {
            let tree = debian_kernel(kernel, cache, root, progress)?;
            let release = tree.join("release");
            Ok((tree, fs::read_to_string(&release).at(&release)?))
        })
    }

    /// Prepares QEMU and the root. `kernel` is given the cache and the guest's root, and returns the kernel's tree and release.
    pub(crate) fn with_kernel_from(
        progress: Progress,
        kernel: impl FnOnce(&Cache, &Path) -> Result<(PathBuf, String)>,
    ) -> Result<Self> {
        if std::env::consts::ARCH != "x86_64" {
            return Err(Error::Invalid("guests need an x86-64 host".into()));
        }
        let cache = Cache::of_user()?;
        let qemu = cache.entry("qemu", QEMU_SUITE, |tree| {
            let archive = Archive::open(&cache, QEMU_SUITE, progress)?;
            archive.install("QEMU", &["qemu-system-x86"], tree)?;
            run(qemu::program(tree).args(["-nic", "none", "-device", "vfio-user-pci,help"]))?;
            Ok(())
        })?;
        let root = cache.entry("root", (ROOT_PACKAGES, FINISH_ROOT), |tree| {
            let archive = Archive::open(&cache, ROOT_SUITE, progress)?;
            archive.install("the guest's programs", ROOT_PACKAGES, tree)?;
            progress("Setting up the guest's programs");
            finish_root(tree)
        })?;
        let (kernel, release) = kernel(&cache, &root)?;
        Ok(Self {
            cache,
            qemu,
            root,
            additions: Vec::new(),
            kernel,
            release,
        })
    }

    /// Adds packages of Debian 12, with all that they depend on. Their files are unpacked, but
    /// their install scripts are not run.
    pub fn with_packages(mut self, names: &[impl AsRef<str>], progress: Progress) -> Result<Self> {
        let mut names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        if let Some(name) = names.iter().find(|name| !is_package_name(name)) {
            return Err(Error::Invalid(format!(
                "{name:?} is not the name of a Debian package"
            )));
        }
        if names.is_empty() {
            return Ok(self);
        }
        names.sort_unstable();
        names.dedup();
        // Debian's policy gives every package an entry in `usr/share/doc`, so that lists what the root has.
        let present = |name: &str| {
            let entry = self.root.join("usr/share/doc").join(name);
            entry.symlink_metadata().is_ok()
        };
        let tree = self.cache.entry("packages", (&names, &self.root), |tree| {
            let archive = Archive::open(&self.cache, ROOT_SUITE, progress)?;
            archive.install_except("the added packages", &names, tree, present)
        })?;
        if !self.additions.contains(&tree) {
            self.additions.push(tree);
        }
        Ok(self)
    }

    /// The kernel's release, as `uname -r` prints it.
    pub fn kernel_release(&self) -> &str {
        &self.release
    }

    pub(crate) fn kernel_headers(&self) -> PathBuf {
        (self.kernel).join(format!("usr/src/linux-headers-{}", self.release))
    }
}

fn debian_kernel(
    kernel: Kernel,
    cache: &Cache,
    root: &Path,
    progress: Progress,
) -> Result<PathBuf> {
    let recipe = (
        kernel,
        UNPACK_KERNEL,
        FINISH_COMPILER,
        INITRAMFS,
        &cache.folder,
    );
    cache.entry("kernel", recipe, |tree| {
        let archive = Archive::open(cache, kernel.suite(), progress)?;
        let debian = kernel.suite().trim_end_matches("-backports");
        let compiler = cache.entry("compiler", (debian, FINISH_COMPILER), |tree| {
            archive.install("the kernel's compiler", &["gcc", "libelf1"], tree)?;
            run(script(FINISH_COMPILER).current_dir(tree)).map(drop)
        })?;
        let release = extract_kernel(&archive, tree)?;
        progress("Indexing the kernel's modules");
        write(tree.join("release"), &release)?;
        let mut unpack = script(UNPACK_KERNEL);
        run(unpack
            .arg(root)
            .arg(compiler)
            .arg(&release)
            .current_dir(tree))?;
        make_initramfs(tree, root, &release)
    })
}

pub(crate) fn make_initramfs(tree: &Path, root: &Path, release: &str) -> Result<()> {
    let [init, pack] = INITRAMFS;
    write(tree.join("initramfs.d/init"), init)?;
    run(script(pack).arg(root).arg(release).current_dir(tree)).map(drop)
}

fn finish_root(tree: &Path) -> Result<()> {
    run(script(FINISH_ROOT).current_dir(tree))?;
    // Compiling the standard library at every start takes a TCG guest many seconds.
    let mut python = unpacked(tree, "usr/bin/python3");
    python.env_clear().env("PYTHONHOME", tree.join("usr"));
    python.args([
        "-m",
        "compileall",
        "-q",
        "usr/lib",
        "usr/share/doc/rdma-core",
    ]);
    run(python.current_dir(tree)).map(drop)
}

/// Keeps out what apt would take for an option, a pattern, a file or a removal.
fn is_package_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.starts_with(plain)
        && !name.ends_with('-')
        && name.chars().all(|c| plain(c) || "+-.".contains(c))
}

/// Unpacks the suite's current kernel with its modules and headers, and returns its release.
fn extract_kernel(archive: &Archive, tree: &Path) -> Result<String> {
    let headers = archive.dependencies("linux-headers-amd64", &["linux-headers-"])?;
    let missing = || Error::Invalid("linux-headers-amd64 names no kernel".into());
    let headers = headers.first().ok_or_else(missing)?;
    let release = headers.trim_start_matches("linux-headers-");
    let image = format!("linux-image-{release}");
    // Newer kernels come in several packages.
    let parts = ["base", "binary", "modules"].map(|part| format!("linux-{part}-{release}"));
    let mut packages = archive.dependencies(&image, &parts.each_ref().map(String::as_str))?;
    packages.extend(archive.dependencies(headers, &["linux-headers-", "linux-kbuild-"])?);
    for package in packages.iter().chain([headers, &image]) {
        archive.extract(package, tree)?;
    }
    Ok(release.to_owned())
}

#[cfg(test)]
mod tests {
    use super::is_package_name;

    #[test]
    fn only_a_plain_name_reaches_apt() {
        assert!(
            ["fio", "g++", "python3.11", "0ad", "nvme-cli"]
                .into_iter()
                .all(is_package_name)
        );
        for name in [
            "",
            "-oDir=/",
            "bash-",
            "./a.deb",
            "fio/sid",
            "?essential",
            "a b",
            "Fio",
        ] {
            assert!(!is_package_name(name), "{name}");
        }
    }
}
