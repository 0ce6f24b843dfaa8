//! Redirects paths into the tree that `ehca exec` has made.

use std::ffi::{CStr, c_char};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use super::{Failure, fail};

/// Enough for the root and any path in the tree, and small enough for a small stack.
const LONGEST_PATH: usize = 1024;

/// Empty outside `ehca exec`, where every path is left alone.
pub(super) fn root() -> &'static [u8] {
    static ROOT: OnceLock<Vec<u8>> = OnceLock::new();
    let read = || std::env::var_os(ehca_sysfs::ROOT_VARIABLE).unwrap_or_default();
    ROOT.get_or_init(|| read().into_vec())
}

/// Reads the root at load time, since the program may change or overwrite its environment later.
#[used]
#[unsafe(link_section = ".init_array")]
static READ_AT_LOAD: extern "C" fn() = {
    extern "C" fn read() {
        root();
    }
    read
};

/// The bytes of a path. NULL counts as empty, and is left for libc to refuse.
///
/// # Safety
/// `path` must be NULL or a C string that lives for `'a`.
#[inline]
pub(super) unsafe fn bytes<'a>(path: *const c_char) -> &'a [u8] {
    match path.is_null() {
        true => &[],
        // SAFETY: as the caller promises.
        false => unsafe { CStr::from_ptr(path) }.to_bytes(),
    }
}

#[inline]
pub(super) fn is_ours(path: &[u8]) -> bool {
    path.first() == Some(&b'/') && ehca_sysfs::covers(path) && !root().is_empty()
}

/// Calls `function` with `path`, or with its place in the tree.
///
/// # Safety
/// `path` must be NULL or a C string.
#[inline]
pub(super) unsafe fn redirect<T: Failure>(
    path: *const c_char,
    function: impl Fn(*const c_char) -> T + Copy,
) -> T {
    // SAFETY: as the caller promises.
    match unsafe { bytes(path) } {
        ours if is_ours(ours) => in_tree(ours, function),
        _ => function(path),
    }
}

#[cold]
#[inline(never)]
pub(super) fn in_tree<T: Failure>(path: &[u8], function: impl Fn(*const c_char) -> T + Copy) -> T {
    let (root, mut joined) = (root(), [0; LONGEST_PATH]);
    if root.len() + path.len() >= joined.len() {
        return fail(libc::ENAMETOOLONG);
    }
    joined[..root.len()].copy_from_slice(root);
    joined[root.len()..][..path.len()].copy_from_slice(path);
    function(joined.as_ptr().cast())
}

/// Takes the root off the front of a resolved path, in place.
///
/// # Safety
/// `resolved` must be NULL or a writable C string.
pub(super) unsafe fn without_root(resolved: *mut c_char) -> *mut c_char {
    // SAFETY: the move stays inside the string, and takes its NUL along.
    unsafe {
        let inside = bytes(resolved).strip_prefix(root());
        if let Some(length) = inside.filter(|path| is_ours(path)).map(<[u8]>::len) {
            resolved.copy_from(resolved.add(root().len()), length + 1);
        }
    }
    resolved
}
