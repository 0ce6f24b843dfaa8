//! The stage: a temporary directory for the verbs library, the `/sys` tree and the pass. The program
//! can still reach it after a change of user or namespace.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use tempfile::TempDir;

/// The pass is a socket in the stage, and a socket's path has at most 107 bytes.
const LONGEST_PLACE: usize = 60;

/// Its mode is 0711: other users can open a file whose name they know, but cannot list the names.
pub(super) struct Stage(TempDir);

impl Stage {
    /// There is none on a machine where every temporary directory forbids execution.
    pub(super) fn new() -> Option<Self> {
        let places = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()];
        let mut places =
            (places.into_iter().flat_map(fs::canonicalize)).filter(|it| can_hold_stage(it));
        let directory = places.find_map(|it| private_directory("ehca.", &it).ok())?;
        fs::set_permissions(&directory, Permissions::from_mode(0o711)).ok()?;
        Some(Self(directory))
    }

    pub(super) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Removes it. Descendants that outlive the program still have its path in `LD_PRELOAD`, so for them
    /// the empty directory stays, and no other user can put a library at that path.
    pub(super) fn clear(self, has_survivors: bool) {
        if has_survivors {
            let entries = fs::read_dir(self.0.keep()).into_iter().flatten();
            entries
                .flatten()
                .for_each(|it| _ = fs::remove_file(it.path()));
        }
    }
}

/// It is private from the start, whatever the umask is.
pub(super) fn private_directory(prefix: &str, place: &Path) -> io::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(prefix)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(place)
}

/// Whether everyone can pass through a directory, and no stranger can replace what we put in it.
fn is_trustworthy(directory: &Path) -> bool {
    fs::metadata(directory).is_ok_and(|it| {
        let is_guarded = it.mode() & 0o022 == 0 || it.mode() & libc::S_ISVTX != 0;
        it.mode() & 1 != 0 && is_guarded && [0, geteuid().as_raw()].contains(&it.uid())
    })
}

fn can_hold_stage(place: &Path) -> bool {
    // The loader splits `LD_PRELOAD` at the first two, and expands the third.
    let is_plain = |byte| !b" :$".contains(byte);
    place.as_os_str().as_bytes().iter().all(is_plain)
        && place.as_os_str().len() <= LONGEST_PLACE
        && place.ancestors().all(is_trustworthy)
        && statvfs(place).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::NOEXEC))
}
