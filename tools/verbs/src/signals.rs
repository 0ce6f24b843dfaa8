//! Keeping the program's signal handlers out of our threads and our locks.

use std::mem::MaybeUninit;

use crate::shield::Shield;

/// Blocks every signal in this thread while it lives.
///
/// On Linux a command to a node is one system call, so programs send them from signal handlers, as
/// to disconnect. Such a handler would deadlock if it ran while its thread held our lock.
pub(crate) struct SignalsBlocked(libc::sigset_t);

impl SignalsBlocked {
    pub(crate) fn new() -> Self {
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: `sigfillset` initialises the one set, and `pthread_sigmask` the other.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        // SAFETY: the set is initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}

/// Starts a thread that takes no signals, since those must go to the program's own threads.
pub(crate) fn spawn_without_signals(body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // The new thread inherits the mask.
    let _signals = SignalsBlocked::new();
    let thread = (std::thread::Builder::new().name("ehca-events".into())).spawn(|| {
        let _shield = Shield::raise();
        body();
    });
    thread.map(drop)
}
