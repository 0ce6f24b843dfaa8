//! The functions that look at a path without opening a file.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};

use super::tree::{bytes, is_ours, redirect, without_root};
use super::{fail, interpose};

type Path = *const c_char;
type Any = *mut c_void;

/// In the tree a node is a link to `/dev/null`, which programs must not see.
///
/// # Safety
/// `path` must be NULL or a C string.
#[inline]
unsafe fn is_node(path: Path) -> bool {
    // SAFETY: as the caller promises.
    let path = unsafe { bytes(path) };
    path.starts_with(b"/dev/infiniband/") && is_ours(path)
}

/// # Safety
/// `path` must be NULL or a C string.
#[inline]
unsafe fn following_nodes(path: Path, flags: c_int) -> c_int {
    // SAFETY: as the caller promises.
    match unsafe { is_node(path) } {
        true => flags & !AT_SYMLINK_NOFOLLOW,
        false => flags,
    }
}

/// # Safety
/// As for `realpath`.
#[inline]
unsafe fn resolve(path: Path, function: impl Fn(Path) -> *mut c_char + Copy) -> *mut c_char {
    // SAFETY: as the caller promises.
    unsafe { without_root(redirect(path, function)) }
}

// Programs built before glibc 2.33 call the `__xstat` family, and fortified ones the `_chk` forms.
interpose! {
    fn [stat, stat64] (path: Path, out: Any) -> c_int = |next| redirect(path, |path| next(path, out));
    fn [lstat] (path: Path, out: Any) -> c_int = |next| match is_node(path) {
        true => stat(path, out),
        false => redirect(path, |path| next(path, out)),
    };
    fn [lstat64] (path: Path, out: Any) -> c_int = |next| match is_node(path) {
        true => stat64(path, out),
        false => redirect(path, |path| next(path, out)),
    };
    fn [__xstat, __xstat64] (version: c_int, path: Path, out: Any) -> c_int =
        |next| redirect(path, |path| next(version, path, out));
    fn [__lxstat] (version: c_int, path: Path, out: Any) -> c_int = |next| match is_node(path) {
        true => __xstat(version, path, out),
        false => redirect(path, |path| next(version, path, out)),
    };
    fn [__lxstat64] (version: c_int, path: Path, out: Any) -> c_int = |next| match is_node(path) {
        true => __xstat64(version, path, out),
        false => redirect(path, |path| next(version, path, out)),
    };
    fn [fstatat, fstatat64] (at: c_int, path: Path, out: Any, flags: c_int) -> c_int = |next| {
        let flags = following_nodes(path, flags);
        redirect(path, |path| next(at, path, out, flags))
    };
    fn [__fxstatat, __fxstatat64] (version: c_int, at: c_int, path: Path, out: Any, flags: c_int) -> c_int =
        |next| {
            let flags = following_nodes(path, flags);
            redirect(path, |path| next(version, at, path, out, flags))
        };
    fn [statx] (at: c_int, path: Path, flags: c_int, mask: c_uint, out: Any) -> c_int = |next| {
        let flags = following_nodes(path, flags);
        redirect(path, |path| next(at, path, flags, mask, out))
    };

    fn [access, eaccess, euidaccess] (path: Path, mode: c_int) -> c_int =
        |next| redirect(path, |path| next(path, mode));
    fn [faccessat] (at: c_int, path: Path, mode: c_int, flags: c_int) -> c_int =
        |next| redirect(path, |path| next(at, path, mode, flags));
    fn [getxattr, lgetxattr] (path: Path, name: Path, out: Any, size: usize) -> isize =
        |next| redirect(path, |path| next(path, name, out, size));
    fn [listxattr, llistxattr] (path: Path, out: Any, size: usize) -> isize =
        |next| redirect(path, |path| next(path, out, size));

    fn [readlink] (path: Path, out: Any, size: usize) -> isize = |next| match is_node(path) {
        true => readlinkat(AT_FDCWD, path, out, size),
        false => redirect(path, |path| next(path, out, size)),
    };
    fn [__readlink_chk] (path: Path, out: Any, size: usize, room: usize) -> isize =
        |next| match is_node(path) {
            true => readlinkat(AT_FDCWD, path, out, size),
            false => redirect(path, |path| next(path, out, size, room)),
        };
    fn [readlinkat] (at: c_int, path: Path, out: Any, size: usize) -> isize =
        |next| match is_node(path) && access(path, libc::F_OK) == 0 {
            true => fail(libc::EINVAL),
            false => redirect(path, |path| next(at, path, out, size)),
        };
    fn [realpath] (path: Path, out: *mut c_char) -> *mut c_char =
        |next| resolve(path, |path| next(path, out));
    fn [__realpath_chk] (path: Path, out: *mut c_char, room: usize) -> *mut c_char =
        |next| resolve(path, |path| next(path, out, room));
    fn [canonicalize_file_name] (path: Path) -> *mut c_char = |next| resolve(path, |path| next(path));

    fn [chdir] (path: Path) -> c_int = |next| redirect(path, |path| next(path));
    fn [opendir] (path: Path) -> Any = |next| redirect(path, |path| next(path));
    fn [scandir, scandir64] (path: Path, out: Any, filter: Any, order: Any) -> c_int =
        |next| redirect(path, |path| next(path, out, filter, order));
    fn [glob, glob64] (pattern: Path, flags: c_int, on_error: Any, out: *mut Glob) -> c_int = |next| {
        if !is_ours(bytes(pattern)) || flags & GLOB_ALTDIRFUNC != 0 {
            return next(pattern, flags, on_error, out);
        }
        // libc's own calls do not pass through us, but it can be given functions to call.
        (*out).functions = [
            libc::closedir as Any,
            libc::readdir64 as Any,
            opendir as Any,
            lstat64 as Any,
            stat64 as Any,
        ];
        next(pattern, flags | GLOB_ALTDIRFUNC, on_error, out)
    };
}

const GLOB_ALTDIRFUNC: c_int = 1 << 9;

/// `glob_t`, with the members that the `libc` crate hides.
#[repr(C)]
pub(super) struct Glob {
    paths: [usize; 3],
    flags: c_int,
    functions: [Any; 5],
}
