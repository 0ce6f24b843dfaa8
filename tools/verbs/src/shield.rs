//! Protects our code from three things in the calling program: `pthread_cancel`, ThreadSanitizer and
//! small thread stacks.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// ThreadSanitizer's annotations that start and stop ignoring a thread's accesses, or null.
static IGNORE: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 2];

/// Runs `body` behind a [`Shield`], and on a stack of our own if the thread's is nearly used up.
pub(crate) fn shielded<T>(body: impl FnOnce() -> T) -> T {
    /// Several times what an unoptimised build needs. A thread may have as little as 16 KiB.
    const STACK_NEEDED: usize = 96 << 10;
    let _shield = Shield::raise();
    stacker::maybe_grow(STACK_NEEDED, 2 * STACK_NEEDED, body)
}

/// While it lives, the thread cannot be cancelled, and [ThreadSanitizer ignores it](TsanIgnore).
///
/// Cancellation unwinds out of calls such as `close`, which would leave a request half done. A
/// cancellation that comes meanwhile acts at the program's next cancellation point.
pub(crate) struct Shield {
    cancel_state: c_int,
    _tsan: TsanIgnore,
}

impl Shield {
    pub(crate) fn raise() -> Self {
        let mut cancel_state = 0;
        // SAFETY: it writes one integer.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state) };
        find_annotations();
        Self {
            cancel_state,
            _tsan: TsanIgnore::new(),
        }
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        // SAFETY: it writes one integer.
        unsafe { pthread_setcancelstate(self.cancel_state, &mut 0) };
    }
}

/// While it lives, ThreadSanitizer ignores the thread's accesses to memory.
///
/// It sees our calls of `memcpy` and `free` but not our locks, and would report races between them.
/// The data path uses this without a [`Shield`]: it makes raw system calls, which cannot be cancelled.
pub(crate) struct TsanIgnore {
    end: *mut c_void,
}

impl TsanIgnore {
    #[inline]
    pub(crate) fn new() -> Self {
        let end = IGNORE[1].load(Ordering::Acquire);
        if !end.is_null() {
            annotate(IGNORE[0].load(Ordering::Relaxed));
        }
        Self { end }
    }
}

impl Drop for TsanIgnore {
    #[inline]
    fn drop(&mut self) {
        if !self.end.is_null() {
            annotate(self.end);
        }
    }
}

#[cold]
fn annotate(annotation: *mut c_void) {
    type Annotation = extern "C" fn(file: *const c_char, line: c_int);
    // SAFETY: `IGNORE` holds only functions of this type.
    let annotation = unsafe { std::mem::transmute::<*mut c_void, Annotation>(annotation) };
    annotation(c"ehca".as_ptr(), 0);
}

/// It takes no lock, which `fork` could copy while held. Threads that race here store the same values.
fn find_annotations() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if IS_DONE.load(Ordering::Acquire) {
        return;
    }
    // SAFETY: `RTLD_DEFAULT` is a pseudo-handle.
    let find = |name| unsafe { crate::loader::find(libc::RTLD_DEFAULT, name) };
    // Despite their names, they cover writes too.
    let [begin, end] = [c"AnnotateIgnoreReadsBegin", c"AnnotateIgnoreReadsEnd"].map(find);
    if let (Some(begin), Some(end)) = (begin, end) {
        IGNORE[0].store(begin.as_ptr(), Ordering::Relaxed);
        IGNORE[1].store(end.as_ptr(), Ordering::Release);
    }
    IS_DONE.store(true, Ordering::Release);
}
