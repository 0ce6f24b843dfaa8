//! The functions that open a file. We supply the descriptor of a node, and of an attribute that
//! depends on the adapter.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use ehca_driver::mmio::query::{HcaBlock, PortBlock};
use ehca_sysfs::{
    CM_NODE, LiveAttribute, MANAGEMENT_NODES, VERBS_NODE, could_be_live, live_attributes,
};
use libc::{AT_FDCWD, FILE, O_ACCMODE, O_CLOEXEC, O_CREAT, O_PATH, O_RDONLY, O_RDWR, mode_t};
use rustix::fs::{AtFlags, FileType, MemfdFlags, memfd_create, statat};

use super::tree::{bytes, in_tree, is_ours, root};
use super::{Failure, interpose};
use crate::adapter::Adapter;
use crate::error::{Error, Result, or_minus_one};
use crate::umad::{self, Kind};

type Path = *const c_char;

interpose! {
    fn [open, open64] (path: Path, flags: c_int; mode: mode_t) -> c_int =
        |next| open_with(AT_FDCWD, path, flags, |it| it, |path| next(path, flags, mode));
    fn [__open_2, __open64_2] (path: Path, flags: c_int) -> c_int =
        |next| open_with(AT_FDCWD, path, flags, |it| it, |path| next(path, flags));
    fn [openat, openat64] (at: c_int, path: Path, flags: c_int; mode: mode_t) -> c_int =
        |next| open_with(at, path, flags, |it| it, |path| next(at, path, flags, mode));
    fn [__openat_2, __openat64_2] (at: c_int, path: Path, flags: c_int) -> c_int =
        |next| open_with(at, path, flags, |it| it, |path| next(at, path, flags));
    fn [fopen, fopen64] (path: Path, mode: Path) -> *mut FILE = |next| {
        let stream = |descriptor| libc::fdopen(descriptor, mode);
        open_with(AT_FDCWD, path, flags_of(bytes(mode)), stream, |path| next(path, mode))
    };
}

fn flags_of(mode: &[u8]) -> c_int {
    let reads_only = mode.first() == Some(&b'r') && !mode.contains(&b'+');
    let access = if reads_only { O_RDONLY } else { O_RDWR };
    access | if mode.contains(&b'e') { O_CLOEXEC } else { 0 }
}

/// Opens `path` with `function`, unless we make the file, in which case `wrap` gets its descriptor.
///
/// # Safety
/// `path` must be NULL or a C string.
#[inline]
unsafe fn open_with<T: Failure>(
    at: c_int,
    path: Path,
    flags: c_int,
    wrap: impl Fn(c_int) -> T + Copy,
    function: impl Fn(Path) -> T + Copy,
) -> T {
    // SAFETY: as the caller promises.
    let text = unsafe { bytes(path) };
    let ours = is_ours(text);
    // A walk through the tree, or a shell that has entered it, names files by relative paths.
    let relative = || text.first() != Some(&b'/') && could_be_live(file_name(text));
    if !ours && !relative() {
        return function(path);
    }
    // SAFETY: as the caller promises, and NULL is neither ours nor the name of an attribute.
    match open_ours(at, unsafe { CStr::from_ptr(path) }, flags) {
        Some(-1) => T::FAILED,
        Some(descriptor) => wrap(descriptor),
        None if ours => in_tree(text, function),
        None => function(path),
    }
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// A descriptor or -1, or `None` if the file is to be opened as it is.
#[cold]
#[inline(never)]
fn open_ours(at: c_int, c_path: &CStr, flags: c_int) -> Option<c_int> {
    let path = c_path.to_bytes();
    if root().is_empty() || flags & O_PATH != 0 {
        return None;
    }
    let is_node = |node: &str| {
        is_ours(path) && path.starts_with(b"/dev/") && file_name(path) == file_name(node.as_bytes())
    };
    let writes = flags & O_ACCMODE != O_RDONLY || flags & O_CREAT != 0;
    let give = |make: &dyn Fn() -> Result<OwnedFd>| {
        Some(or_minus_one("open", || Ok(make()?.into_raw_fd())))
    };
    let refuse = |errno, reason: &'static str| give(&|| Err(Error::new(errno, reason)));
    if is_node(CM_NODE) {
        return give(&|| crate::rdma_cm::open(flags));
    }
    for (port, datagrams, manager) in MANAGEMENT_NODES {
        let kinds = [(datagrams, Kind::Datagrams), (manager, Kind::Manager)];
        if let Some((_, kind)) = kinds.into_iter().find(|it| is_node(it.0)) {
            return give(&|| umad::open(kind, port, flags));
        }
    }
    if is_node(VERBS_NODE) {
        let reason = "the device takes no commands of the kernel's, only calls to libibverbs.so.1";
        return refuse(libc::ENODEV, reason);
    }
    match find_live(at, c_path) {
        None if !(writes && is_ours(path)) => None,
        Some(attribute) if !writes => give(&|| snapshot(attribute, flags)),
        _ => refuse(libc::EACCES, "the device's attributes are read-only"),
    }
}

/// The identity of a file that is plain and empty, as a live attribute's is in the tree.
fn empty_file(at: c_int, path: &CStr) -> Option<(u64, u64)> {
    if at < 0 && at != AT_FDCWD {
        return None;
    }
    // SAFETY: it is not -1, and a descriptor that is not open only makes the call fail.
    let at = unsafe { BorrowedFd::borrow_raw(at) };
    let found = statat(at, path, AtFlags::empty()).ok()?;
    let is_plain = FileType::from_raw_mode(found.st_mode) == FileType::RegularFile;
    (is_plain && found.st_size == 0).then_some((found.st_dev, found.st_ino))
}

/// Compares device and inode numbers, since many paths lead to an attribute. It allocates nothing,
/// because it also runs for unrelated files with names such as `state`.
fn find_live(at: c_int, c_path: &CStr) -> Option<LiveAttribute> {
    let path = c_path.to_bytes();
    // SAFETY: `in_tree` passes a C string.
    let empty_at = |joined| empty_file(AT_FDCWD, unsafe { CStr::from_ptr(joined) });
    let empty_in_tree = |path: &[u8]| in_tree(path, empty_at);
    let found = match is_ours(path) {
        _ if !could_be_live(file_name(path)) => return None,
        true => empty_in_tree(path)?,
        false => empty_file(at, c_path)?,
    };
    live_attributes().find(|attribute| {
        let mut own = io::Cursor::new([0; 96]);
        let length = write!(own, "{attribute}").map_or(0, |()| own.position() as usize);
        let own = &own.get_ref()[..length];
        file_name(own) == file_name(path) && empty_in_tree(own) == Some(found)
    })
}

/// An anonymous file that holds the attribute's present text.
fn snapshot(attribute: LiveAttribute, flags: c_int) -> Result<OwnedFd> {
    let adapter = Adapter::get()?;
    adapter.require_alive()?;
    let text = attribute.read(adapter)?;
    let mut options = MemfdFlags::empty();
    options.set(MemfdFlags::CLOEXEC, flags & O_CLOEXEC != 0);
    let file = File::from(memfd_create("ehca-sysfs", options).map_err(io::Error::from)?);
    file.write_all_at(text.as_bytes(), 0)?;
    Ok(file.into())
}

impl ehca_sysfs::Adapter for Adapter {
    fn describe(&self) -> &HcaBlock {
        &self.limits
    }

    fn port(&self, port: u8) -> io::Result<Box<PortBlock>> {
        (self.driver.query_port(port).map(Box::new)).map_err(io::Error::other)
    }

    fn counters(&self, port: u8, attribute: u8) -> io::Result<Vec<u8>> {
        umad::read_counters(&self.driver, port, attribute)
            .map_err(|error| io::Error::other(error.to_string()))
    }
}
