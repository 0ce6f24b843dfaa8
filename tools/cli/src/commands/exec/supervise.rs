//! Runs the program as a child, forwards signals to it, and exits as it did.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::null_mut;

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, sigset_t};
use rustix::process::{
    DumpableBehavior, Pid, Signal, WaitOptions, getpid, set_child_subreaper, set_dumpable_behavior,
    set_parent_process_death_signal, wait,
};

use crate::signals::set_of;

#[rustfmt::skip]
const WATCHED: [c_int; 8] = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

pub(super) struct Supervisor {
    callers_mask: sigset_t,
}

impl Supervisor {
    /// Holds signals back from now on. Call it before any thread starts.
    pub(super) fn new() -> Self {
        let mut callers_mask = set_of(&[]);
        // SAFETY: both sets are initialised, and no handler is installed.
        unsafe {
            // If the caller ignores it, the kernel would throw the exit status away.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(&WATCHED), &mut callers_mask);
            // Makes a write past `ulimit -f` fail. If we ignored the signal instead, the program would
            // inherit that.
            libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(&[libc::SIGXFSZ]), null_mut());
        }
        Self { callers_mask }
    }

    pub(super) fn run(self, mut command: Command) -> io::Result<ExitStatus> {
        // SAFETY: the closure makes two system calls and nothing else.
        unsafe {
            command.pre_exec(move || {
                libc::pthread_sigmask(libc::SIG_SETMASK, &self.callers_mask, null_mut());
                // We cannot catch SIGKILL to forward it, so the kernel sends it when we die.
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        // Yama lets us reach only our descendants' memory, so orphans must stay among them.
        set_child_subreaper(Some(getpid()))?;
        let child = Pid::from_child(&command.spawn()?);
        // The server needs several descriptors for each process. The program keeps its own limit.
        crate::limits::raise_open_files();

        loop {
            while let Some((ended, status)) = wait(WaitOptions::NOHANG)? {
                if ended == child {
                    return Ok(ExitStatus::from_raw(status.as_raw()));
                }
            }
            let mut origin = MaybeUninit::uninit();
            // SAFETY: `origin` is filled if a signal is returned. The child has not been waited
            // for, so its number is still its own.
            unsafe {
                match libc::sigwaitinfo(&set_of(&WATCHED), origin.as_mut_ptr()) {
                    -1 | SIGCHLD => {}
                    // A terminal has sent it to the program too.
                    SIGINT | SIGQUIT if origin.assume_init().si_code == libc::SI_KERNEL => {}
                    signal => _ = libc::kill(child.as_raw_pid(), signal),
                }
            }
        }
    }
}

/// Whether any descendant of the program has outlived it.
pub(super) fn has_survivors() -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

/// Gives the program's exit code, or dies of the signal that it died of.
pub(super) fn pass_on(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // Our core would overwrite the program's.
    _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    // SAFETY: no handler is installed, and nothing is left to clean up.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of(&[signal]), null_mut());
        libc::raise(signal);
    }
    // Process 1 of a container survives its own signal.
    ExitCode::from(128 + signal as u8)
}
