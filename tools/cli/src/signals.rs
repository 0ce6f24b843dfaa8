//! Signals as a descriptor, so that stopping is one more event.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};

/// Blocks SIGINT, SIGTERM and SIGHUP, and returns a descriptor that is readable once one has come.
/// Call it before any thread starts.
pub(crate) fn stop_requests() -> io::Result<OwnedFd> {
    let mut signals = MaybeUninit::uninit();
    let signals = signals.as_mut_ptr();
    // SAFETY: `sigemptyset` initialises the set, and nothing else owns the new descriptor.
    unsafe {
        libc::sigemptyset(signals);
        libc::sigaddset(signals, libc::SIGINT);
        libc::sigaddset(signals, libc::SIGTERM);
        // A blocked signal arrives even if it is ignored, as this one is under `nohup`.
        if libc::signal(libc::SIGHUP, libc::SIG_IGN) != libc::SIG_IGN {
            libc::sigaddset(signals, libc::SIGHUP);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, signals, std::ptr::null_mut());
        match libc::signalfd(-1, signals, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
}

/// Makes a write past `ulimit -f` an error, as on a full disk.
pub(crate) fn survive_file_size_limit() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
