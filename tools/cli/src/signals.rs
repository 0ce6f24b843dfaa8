//! The signals that ask this process to stop, and the one that stops its children.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{SIGHUP, SIGINT, SIGTERM, c_int, sigset_t};
use rustix::process::{Signal, set_parent_process_death_signal};

static IS_STOP_REQUESTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_of(signals: &[c_int]) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        (signals.iter()).for_each(|&signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Says whether SIGHUP was ignored already, as it is under `nohup`.
fn ignore_hangups() -> bool {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(SIGHUP, libc::SIG_IGN) == libc::SIG_IGN }
}

/// Blocks SIGINT, SIGTERM and SIGHUP, and returns a descriptor that is readable once one has come.
/// Call it before any thread starts.
pub(crate) fn stop_requests() -> io::Result<OwnedFd> {
    // A blocked signal arrives even if it is ignored, so SIGHUP is left out under `nohup`.
    let signals = match ignore_hangups() {
        true => set_of(&[SIGINT, SIGTERM]),
        false => set_of(&[SIGINT, SIGTERM, SIGHUP]),
    };
    // SAFETY: the set is initialised, and nothing else owns the new descriptor.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        match libc::signalfd(-1, &signals, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
}

/// Makes the same three signals set [`is_stop_requested`]. This works after threads have started.
/// Says whether SIGHUP is left ignored.
pub(crate) fn catch_stop_requests() -> bool {
    extern "C" fn note(_: c_int) {
        IS_STOP_REQUESTED.store(true, Ordering::Relaxed);
    }
    let is_under_nohup = ignore_hangups();
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        if signal != SIGHUP || !is_under_nohup {
            // SAFETY: the handler only stores to an atomic.
            unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
        }
    }
    is_under_nohup
}

pub(crate) fn is_stop_requested() -> bool {
    IS_STOP_REQUESTED.load(Ordering::Relaxed)
}

/// Has the kernel send SIGTERM to the child when the thread that started it ends.
pub(crate) fn end_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) }
}
