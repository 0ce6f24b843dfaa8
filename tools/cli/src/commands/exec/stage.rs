//! A directory that the program can still reach after a change of user or namespace.

use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};
use tempfile::TempDir;

/// Anyone can use a name in it, but nobody else can list the names.
pub(super) struct Stage(TempDir);

impl Stage {
    /// There is none on a machine where every temporary directory forbids execution.
    pub(super) fn new() -> Option<Self> {
        let places = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()];
        let mut places = (places.into_iter().flat_map(fs::canonicalize)).filter(|it| suits(it));
        let directory = places.find_map(|it| TempDir::with_prefix_in("ehca.", it).ok())?;
        fs::set_permissions(&directory, Permissions::from_mode(0o711)).ok()?;
        Some(Self(directory))
    }

    pub(super) fn path(&self) -> &Path {
        self.0.path()
    }

    /// While survivors have the path in `LD_PRELOAD`, the empty directory stays, so that no other
    /// user can put a library there.
    pub(super) fn clear(self, has_survivors: bool) {
        if has_survivors {
            let entries = fs::read_dir(self.0.keep()).into_iter().flatten();
            entries
                .flatten()
                .for_each(|it| _ = fs::remove_file(it.path()));
        }
    }
}

fn suits(place: &Path) -> bool {
    let is_open = |path: &Path| fs::metadata(path).is_ok_and(|it| it.permissions().mode() & 1 != 0);
    // The loader splits `LD_PRELOAD` at the first two, and expands the third.
    let is_plain = |byte| !b" :$".contains(byte);
    place.as_os_str().as_bytes().iter().all(is_plain)
        && place.ancestors().all(is_open)
        && statvfs(place).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::NOEXEC))
}
