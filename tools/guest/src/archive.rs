//! Debian's archive, through a private apt that leaves the system's alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::cache::Cache;
use crate::error::At;
use crate::mirror;
use crate::tool::{entries, run, write};
use crate::{Error, Progress, Result};

/// The keys that sign Debian 12 and 13. Another distribution may have none, or only older ones.
const KEYS: &str = include_str!("debian-keys.asc");
/// Where the host keeps any later keys.
const HOST_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The package lists of some suites, and a place for downloads that goes when this does.
pub(crate) struct Archive<'a> {
    scratch: TempDir,
    /// The suite whose versions win.
    preferred: &'a str,
    progress: Progress<'a>,
}

impl<'a> Archive<'a> {
    /// Reads the lists of `suite` and, for backports, of the release that it builds on.
    pub(crate) fn open(cache: &Cache, suite: &'a str, progress: Progress<'a>) -> Result<Self> {
        progress(&format!("Reading the package list of Debian {suite}"));
        let scratch = TempDir::with_prefix_in("apt.", &cache.folder).at(&cache.folder)?;
        let dir = scratch.path();
        write(dir.join("keys.asc"), KEYS)?;
        // With nothing listed as installed, apt fetches every dependency, the C library included.
        write(dir.join("status"), "")?;
        for folder in ["lists/partial", "archives/partial", "none"] {
            fs::create_dir_all(dir.join(folder)).at(dir)?;
        }
        let settings = include_str!("apt.conf").replace("@DIR@", &dir.to_string_lossy());
        write(dir.join("apt.conf"), settings)?;
        let archive = Self {
            scratch,
            preferred: suite,
            progress,
        };
        let (mirrors, mut sources) = (mirror::candidates()?, String::new());
        for name in suite.strip_suffix("-backports").into_iter().chain([suite]) {
            sources = archive.add_suite(&sources, name, &mirrors)?;
        }
        Ok(archive)
    }

    /// Reads a suite's list from the first mirror that has it, and returns `sources` with its line added.
    fn add_suite(&self, sources: &str, suite: &str, mirrors: &[String]) -> Result<String> {
        let dir = self.scratch.path();
        let mut keys = dir.join("keys.asc").display().to_string();
        if Path::new(HOST_KEYRING).exists() {
            keys = format!("{keys},{HOST_KEYRING}");
        }
        let mut failures = String::new();
        for (index, mirror) in mirrors.iter().enumerate() {
            // Later mirrors are for retired suites, whose lists have expired.
            let dated = if index == 0 {
                ""
            } else {
                " check-valid-until=no"
            };
            let options = format!("target=Packages signed-by={keys}{dated}");
            let sources = format!("{sources}deb [{options}] {mirror} {suite} main\n");
            write(dir.join("sources.list"), &sources)?;
            let mut apt = self.apt("apt-get");
            apt.args(["update", "--error-on=any", "-opkgCacheFile::Generate=false"]);
            match run(&mut apt) {
                Ok(_) => return Ok(sources),
                Err(Error::Failed { output, .. }) => failures += &output,
                Err(error) => return Err(error),
            }
        }
        Err(Error::Invalid(format!(
            "no mirror serves Debian {suite}: set EHCA_DEBIAN_MIRROR to one that does\n{failures}"
        )))
    }

    /// Unpacks packages, and all that they depend on, into `tree`.
    pub(crate) fn install(&self, what: &str, packages: &[&str], tree: &Path) -> Result<()> {
        self.install_except(what, packages, tree, |_| false)
    }

    /// The same, leaving out the packages that are `present` elsewhere.
    pub(crate) fn install_except(
        &self,
        what: &str,
        packages: &[&str],
        tree: &Path,
        present: impl Fn(&str) -> bool,
    ) -> Result<()> {
        (self.progress)(&format!("Downloading {what}"));
        let mut apt = self.apt("apt-get");
        apt.args([
            "install",
            "--download-only",
            "--no-install-recommends",
            "-y",
        ]);
        run(apt.args(["-t", self.preferred]).args(packages))?;
        let mut files = packages_in(&self.scratch.path().join("archives"))?;
        files.retain(|file| !package_name(file).is_some_and(&present));
        for (index, file) in files.iter().enumerate() {
            (self.progress)(&format!("Unpacking {what}: {}/{}", index + 1, files.len()));
            unpack(file, tree)?;
        }
        Ok(())
    }

    /// Unpacks one package, without its dependencies, into `tree`.
    pub(crate) fn extract(&self, package: &str, tree: &Path) -> Result<()> {
        (self.progress)(&format!("Downloading {package}"));
        let folder = self.scratch.path().join(package);
        fs::create_dir(&folder).at(&folder)?;
        let mut apt = self.apt("apt-get");
        run(apt.args(["download", package]).current_dir(&folder))?;
        let missing = || Error::Invalid(format!("apt-get did not download {package}"));
        unpack(&packages_in(&folder)?.pop().ok_or_else(missing)?, tree)
    }

    /// The direct dependencies of `package` whose names start with one of `prefixes`.
    pub(crate) fn dependencies(&self, package: &str, prefixes: &[&str]) -> Result<Vec<String>> {
        let wanted = format!("{package}/{}", self.preferred);
        let listing = run(self.apt("apt-cache").args(["depends", &wanted]))?;
        Ok((listing.lines())
            .filter_map(|line| line.trim().strip_prefix("Depends: "))
            .filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
            .map(String::from)
            .collect())
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").arg("-c");
        command.arg(self.scratch.path().join("apt.conf"));
        command
    }
}

fn unpack(package: &Path, tree: &Path) -> Result<()> {
    run(Command::new("dpkg-deb").arg("-x").arg(package).arg(tree)).map(drop)
}

fn packages_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = entries(folder)?;
    files.retain(|file| file.extension().is_some_and(|kind| kind == "deb"));
    Ok(files)
}

fn package_name(file: &Path) -> Option<&str> {
    Some(file.file_name()?.to_str()?.split_once('_')?.0)
}
