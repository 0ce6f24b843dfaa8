//! Getting our library into a program.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use elf::ElfStream;
use elf::endian::AnyEndian;
use rustix::fs::{Access, MemfdFlags, access, memfd_create};
use rustix::process::{Resource, getgid, getrlimit, getuid};

use super::stage::Stage;

static BYTES: &[u8] = ehca_verbs_embed::library!();
const NAME: &str = "libehca_verbs.so";
/// The library never frees its adapter and its thread. Valgrind finds only interior pointers to them,
/// and would report them as possibly lost.
const SUPPRESSIONS: &str = "{
    ehca-keeps-its-adapter
    Memcheck:Leak
    match-leak-kinds: possible
    ...
    obj:*/libehca_verbs.so
}
";

pub(super) struct Library {
    /// Only a library that is not on the stage has one.
    anonymous: Option<File>,
    path: PathBuf,
}

impl Library {
    /// A file on the stage can be loaded from other namespaces and by other users. With no stage, or
    /// no room on it, programs load an anonymous file through `/proc`.
    pub(super) fn unpack(stage: Option<&Stage>) -> anyhow::Result<Self> {
        let (size, limit) = (BYTES.len() as u64, getrlimit(Resource::Fsize).current);
        ensure!(
            limit.is_none_or(|limit| size <= limit),
            "the verbs library has {size} bytes, which is over the limit on a file's size (ulimit -f)"
        );
        match stage.map(|stage| Self::on_stage(stage.path().join(NAME))) {
            Some(Ok(library)) => Ok(library),
            _ => Self::anonymous().context("cannot unpack the verbs library"),
        }
    }

    fn on_stage(path: PathBuf) -> io::Result<Self> {
        for (path, bytes) in [
            (&path, BYTES),
            (&path.with_extension("supp"), SUPPRESSIONS.as_bytes()),
        ] {
            fs::write(path, bytes)?;
            fs::set_permissions(path, Permissions::from_mode(0o444))?;
        }
        Ok(Self {
            anonymous: None,
            path,
        })
    }

    fn anonymous() -> anyhow::Result<Self> {
        let mut file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC)?);
        file.write_all(BYTES)?;
        let process = fs::canonicalize("/proc/self").context("/proc must be mounted")?;
        Ok(Self {
            path: process.join(format!("fd/{}", file.as_raw_fd())),
            anonymous: Some(file),
        })
    }

    pub(super) fn add_to(&self, command: &mut Command) {
        let mut set = |name, separator, parts: [Option<OsString>; 2]| {
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            command.env(name, parts.join(OsStr::new(separator)));
        };
        let ours = Some(self.path.clone().into());
        set("LD_PRELOAD", ":", [env::var_os("LD_PRELOAD"), ours]);
        // AddressSanitizer refuses to start behind a preloaded library, though ours passes its calls on.
        let lenient = Some("verify_asan_link_order=0".into());
        set("ASAN_OPTIONS", ":", [lenient, env::var_os("ASAN_OPTIONS")]);
        if self.anonymous.is_none() {
            let mut option = OsString::from("--suppressions=");
            option.push(self.path.with_extension("supp"));
            set(
                "VALGRIND_OPTS",
                " ",
                [Some(option), env::var_os("VALGRIND_OPTS")],
            );
        }
    }
}

/// Refuses a program that would silently run without the library. Other faults are left to `exec`.
pub(super) fn check_program(program: &OsStr) -> anyhow::Result<()> {
    let Some(path) = find(program) else {
        return Ok(());
    };
    let hint = "If it only starts other programs, run it as `ehca exec -- env PROGRAM`";
    ensure!(
        !is_static(&path),
        "{path:?} is statically linked, so the verbs library cannot be preloaded into it. {hint}"
    );
    let file = fs::metadata(&path)?;
    let changes = |bit, owner, own| file.mode() & bit != 0 && owner != own;
    ensure!(
        !changes(libc::S_ISUID, file.uid(), getuid().as_raw())
            && !changes(libc::S_ISGID, file.gid(), getgid().as_raw()),
        "{path:?} is setuid or setgid, so the loader will not preload the verbs library into it"
    );
    Ok(())
}

fn find(program: &OsStr) -> Option<PathBuf> {
    let can_run = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(can_run);
    }
    let directories = env::var_os("PATH")?;
    (env::split_paths(&directories).map(|directory| directory.join(program))).find(can_run)
}

fn is_static(path: &Path) -> bool {
    let parse = |file| ElfStream::<AnyEndian, _>::open_stream(file).ok();
    (File::open(path).ok().and_then(parse))
        .is_some_and(|elf| (elf.segments().iter()).all(|it| it.p_type != elf::abi::PT_INTERP))
}
