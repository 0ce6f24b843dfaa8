//! Living beside the real libibverbs, which the program links or loads as usual.
//!
//! The dynamic loader binds a linked program to our verbs by itself. `lookup` does the same for a
//! program that asks for them by name, and `stock` makes the verbs that we do not define harmless.

#[cfg(all(
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod lookup;
mod stock;

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

pub(crate) use stock::refusing_provider;

/// Looks a symbol up, and leaves no error for the program's `dlerror` to find.
///
/// # Safety
/// `handle` must be a pseudo-handle, or an open one from `dlopen`.
pub(crate) unsafe fn find(handle: *mut c_void, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: as the caller promises.
    unsafe {
        let found = NonNull::new(libc::dlsym(handle, name.as_ptr()));
        if found.is_none() {
            libc::dlerror();
        }
        found
    }
}

/// Goes by the start of the file's name, since Python's wheels carry copies with
/// names such as `libibverbs-0a1b2c3d.so.1`.
///
/// # Safety
/// `path` must be NULL or a C string.
unsafe fn is_libibverbs(path: *const c_char) -> bool {
    // SAFETY: as the caller promises.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    let name = path.and_then(|path| path.rsplit(|&byte| byte == b'/').next());
    name.is_some_and(|name| name.starts_with(b"libibverbs"))
}
