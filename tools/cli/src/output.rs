//! The files of `--pcap` and `--record`.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ehca_device::Subnet;

/// Opens both files, private to the user since they hold guests' data. Neither is emptied unless
/// both can be written.
pub(crate) fn open(paths: [Option<&Path>; 2]) -> anyhow::Result<[Option<File>; 2]> {
    let open = |path: &Path| {
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path);
        file.with_context(|| format!("cannot write {path:?}"))
    };
    let files = [
        paths[0].map(open).transpose()?,
        paths[1].map(open).transpose()?,
    ];
    if let [Some(first), Some(second)] = &files {
        let identity =
            |file: &File| io::Result::Ok((file.metadata()?.dev(), file.metadata()?.ino()));
        ensure!(
            identity(first)? != identity(second)?,
            "--pcap and --record name the same file"
        );
    }
    let mut regular = Vec::new();
    for (file, path) in files.iter().zip(paths) {
        if let (Some(file), Some(path)) = (file, path)
            && file.metadata()?.is_file()
        {
            // A file system that has no locks is no reason to refuse.
            let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            ensure!(!is_taken, "another ehca is writing {path:?}");
            regular.push(file);
        }
    }
    regular.iter().try_for_each(|file| file.set_len(0))?;
    Ok(files)
}

/// Ends the capture and the recording, whose `paths` are in that order. Prints any failure, and says
/// whether both files are whole.
pub(crate) fn finish(subnet: &Subnet, paths: [Option<PathBuf>; 2]) -> bool {
    let ends = [subnet.end_capture(), subnet.end_recording()];
    let mut are_whole = true;
    for (path, end) in paths.into_iter().zip(ends) {
        if let (Some(path), Err(error)) = (path, end) {
            eprintln!("ehca: {path:?} is incomplete: {error}");
            are_whole = false;
        }
    }
    are_whole
}
