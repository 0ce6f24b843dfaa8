//! Making the real library refuse the verbs that are newer than this one.
//!
//! Such a verb gets our context, and calls a provider's function from a private table behind it.
//! The table's layout changes with each release, and only that release knows whether a function
//! fails with NULL, -1 or an errno. But it starts each new context with a table in which every
//! function fails with `EOPNOTSUPP`. So we have it make one blank context, and use that table.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::offset_of;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use rustix::event::{EventfdFlags, eventfd};

use super::{find, is_libibverbs};
use crate::abi::{ibv_context, verbs_context};

/// The size of the blank context and of its device, in words. Release 65 needs under a hundred.
const WORDS: usize = 512;
type Block = [*mut c_void; WORDS];

/// `_verbs_init_and_alloc_context`, by which a provider starts each context.
type Start = unsafe extern "C" fn(
    device: *mut Block,
    command_descriptor: c_int,
    size: usize,
    context_offset: usize,
    driver: u32,
) -> *mut Block;

/// The real library counts references in it, so it cannot be our read-only device.
static mut BLANK_DEVICE: Block = [null_mut(); WORDS];
/// Null, or a context that is never freed.
static BLANK_CONTEXT: AtomicPtr<Block> = AtomicPtr::new(null_mut());

/// The value for a context's `priv`. It is null if the real library is not loaded.
pub(crate) fn refusing_provider() -> *const c_void {
    let mut blank = BLANK_CONTEXT.load(Ordering::Acquire);
    if blank.is_null() {
        blank = make_blank_context().unwrap_or_default();
        BLANK_CONTEXT.store(blank, Ordering::Release);
    }
    // SAFETY: it is null or a whole block, which nothing changes.
    let words = unsafe { blank.as_ref() };
    words.and_then(private_part).unwrap_or_default()
}

/// The blank context's `priv`. `verbs_context` grows at the front, so this finds the `device` member by
/// its value, and counts back from there.
fn private_part(words: &Block) -> Option<*const c_void> {
    const DISTANCE: usize = offset_of!(verbs_context, context) + offset_of!(ibv_context, device)
        - offset_of!(verbs_context, r#priv);
    let device = (&raw mut BLANK_DEVICE).cast();
    let index = words.iter().position(|&word| word == device)?;
    Some(words[index.checked_sub(DISTANCE / size_of::<usize>())?])
}

fn make_blank_context() -> Option<*mut Block> {
    let path = loaded_path()?;
    // SAFETY: this loads nothing. The handle is never closed, so the table's functions stay.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() {
        return None;
    }
    // SAFETY: the handle is open.
    let start = unsafe { find(library, c"_verbs_init_and_alloc_context") }?;
    // The function tries one ioctl on it, and closes it only after a failure.
    let descriptor = eventfd(0, EventfdFlags::CLOEXEC).ok()?.into_raw_fd();
    // SAFETY: it has had this signature in every release that exports it.
    unsafe {
        let start = std::mem::transmute::<*mut c_void, Start>(start.as_ptr());
        let blank = start(&raw mut BLANK_DEVICE, descriptor, size_of::<Block>(), 0, 0);
        (!blank.is_null()).then(|| {
            drop(OwnedFd::from_raw_fd(descriptor));
            blank
        })
    }
}

fn loaded_path() -> Option<CString> {
    unsafe extern "C" fn visit(
        object: *mut libc::dl_phdr_info,
        _: usize,
        to: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a live object, and `to` is the variable below.
        unsafe {
            let path = (*object).dlpi_name;
            let is_found = is_libibverbs(path);
            if is_found {
                *to.cast::<Option<CString>>() = Some(CStr::from_ptr(path).into());
            }
            is_found.into()
        }
    }
    let mut path: Option<CString> = None;
    // SAFETY: `visit` treats its last argument as this variable.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut path).cast()) };
    path
}
