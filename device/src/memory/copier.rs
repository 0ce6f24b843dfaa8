//! The server's end of a `desk`. Whenever the program does not make a copy, the server makes it as usual.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::{futex, sched_getcpu};

use super::access::tail_length;
use super::desk::{ASLEEP, Desk, IDLE, OFFERED, TAKEN, Vector};
use super::mapping::Mapping;
use super::process::Remote;

/// A shorter copy does not repay the handover.
pub(super) const SHORTEST: usize = 64 << 10;
/// A thread that has not taken a copy by then has no CPU.
const TO_TAKE: Duration = Duration::from_micros(8);
/// Longer than a burst takes. After that, the thread may need our CPU, or have been stopped.
const TO_COPY: Duration = Duration::from_micros(100);
/// A thread that takes longer is never asked again.
const AT_MOST: Duration = Duration::from_secs(5);
/// How many copies are not offered after one has failed, as each does under Yama.
const REST: u32 = 256;
/// Linux refuses this length, so a call that has not begun will copy nothing.
const WITHDRAWN: usize = usize::MAX;
/// A payload that ends in this is merely copied twice.
const NO_RECEIPT: u64 = 0xe4ca_9d3b_71c5_a62f;

pub(super) struct Copier {
    pid: i32,
    page: Mapping,
    resting: Cell<u32>,
    is_dismissed: Cell<bool>,
}

/// Whether a process, and `/proc`, number processes as we do.
fn shares_our_numbers(pid: i32) -> bool {
    let namespace = |process: &str| {
        let found = fs::metadata(format!("/proc/{process}/ns/pid")).ok()?;
        Some((found.dev(), found.ino()))
    };
    let own = std::process::id().to_string();
    fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == own.as_str())
        && namespace("self").is_some_and(|ours| namespace(&pid.to_string()) == Some(ours))
}

impl Vector {
    fn set(&self, address: u64, length: usize) {
        self.address.store(address as usize, Relaxed);
        self.length.store(length, Relaxed);
    }
}

impl Copier {
    /// There is none if it could not help: we wait for the thread, which so needs another CPU.
    pub(super) fn new(pid: i32, desk: &File) -> Option<Self> {
        let has_room = std::thread::available_parallelism().is_ok_and(|count| count.get() > 1);
        (has_room && shares_our_numbers(pid)).then(|| Self::at(pid, desk))?
    }

    fn at(pid: i32, desk: &File) -> Option<Self> {
        Some(Self {
            pid,
            page: Mapping::new(desk, 0, size_of::<Desk>() as u64, true).ok()?,
            resting: Cell::new(0),
            is_dismissed: Cell::new(false),
        })
    }

    fn desk(&self) -> &Desk {
        // SAFETY: the page lives as long as `self`, a desk is all atomics, and a bus error is patched.
        unsafe { &*self.page.start().cast() }
    }

    /// Says whether every byte has been copied. The end lands last, and only then.
    pub(super) fn copy(&self, from: Remote, to: Remote, length: usize) -> bool {
        let resting = self.resting.replace(self.resting.get().saturating_sub(1));
        if resting > 0 || self.is_dismissed.get() || to.pid != self.pid {
            return false;
        }
        let desk = self.desk();
        desk.server_cpu.store(sched_getcpu() as u32, Relaxed);
        if desk.change(ASLEEP, IDLE) {
            // It is up in time for the next burst.
            _ = futex::wake(&desk.state, futex::Flags::empty(), 1);
            return false;
        }
        if desk.state.load(Acquire) != IDLE {
            return false;
        }
        let tail = tail_length(to.address, length);
        desk.source.store(from.pid, Relaxed);
        desk.from[0].set(from.address, length);
        desk.from[1].set(
            from.address + (length - size_of::<u64>()) as u64,
            size_of::<u64>(),
        );
        desk.to[0].set(to.address, length - tail);
        desk.to[1].set(to.address + (length - tail) as u64, tail);
        desk.receipt.store(NO_RECEIPT, Relaxed);
        if !desk.change(IDLE, OFFERED) || !self.wait() {
            return false;
        }
        let is_copied = desk.receipt.load(Acquire) != NO_RECEIPT;
        if !is_copied && desk.from[0].length.load(Relaxed) != WITHDRAWN {
            self.resting.set(REST);
        }
        is_copied
    }

    /// Returns once the thread can copy no more, and says whether it took the copy.
    fn wait(&self) -> bool {
        let (desk, start) = (self.desk(), Instant::now());
        loop {
            let waited = start.elapsed();
            match desk.state.load(Acquire) {
                OFFERED if waited > TO_TAKE && desk.change(OFFERED, IDLE) => return false,
                OFFERED | TAKEN if waited < TO_COPY => std::hint::spin_loop(),
                OFFERED | TAKEN => {
                    desk.from[0].length.store(WITHDRAWN, SeqCst);
                    self.is_dismissed.set(waited > AT_MOST);
                    if self.is_dismissed.get() || !self.may_be_in_a_call() {
                        return true;
                    }
                    std::thread::sleep(TO_COPY / 4);
                }
                _ => return true,
            }
        }
    }

    /// A thread is stopped, or ends, only between calls.
    fn may_be_in_a_call(&self) -> bool {
        let thread = self.desk().thread.load(Relaxed);
        match fs::read(format!("/proc/{}/task/{thread}/stat", self.pid)) {
            Ok(stat) => {
                let after_name = stat.rsplit(|&byte| byte == b')').next();
                !matches!(after_name, Some([_, b'T' | b't' | b'Z' | b'X', ..]))
            }
            Err(error) => !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::desk::CopyingThread;
    use super::*;

    fn ours(bytes: &mut [u8]) -> Remote {
        Remote {
            pid: std::process::id().cast_signed(),
            address: bytes.as_mut_ptr().expose_provenance() as u64,
        }
    }

    fn both_ends() -> (Copier, CopyingThread) {
        let (thread, desk) = CopyingThread::new().unwrap();
        (Copier::at(ours(&mut []).pid, &desk.into()).unwrap(), thread)
    }

    #[test]
    fn the_thread_copies_just_the_payload_and_rests_after_a_fault() {
        let (copier, thread) = both_ends();
        std::thread::spawn(|| thread.run());
        let mut source: Vec<u8> = (0..SHORTEST).map(|at| (at % 251) as u8 + 1).collect();
        let mut target = vec![0; SHORTEST + 2];
        let (from, to) = (ours(&mut source), ours(&mut target[1..]));
        // It takes a copy only while it has a CPU.
        while !copier.copy(from, to, SHORTEST) {
            assert_eq!(copier.resting.get(), 0);
        }
        assert!(target == [&[0], &source[..], &[0]].concat());
        while copier.resting.get() == 0 {
            assert!(!copier.copy(Remote { address: 0, ..from }, to, SHORTEST));
        }
    }

    #[test]
    fn a_thread_that_has_ended_with_a_copy_is_not_waited_for() {
        let (copier, _thread) = both_ends();
        copier.desk().state.store(TAKEN, Relaxed);
        assert!(copier.wait() && !copier.is_dismissed.get());
        assert_eq!(copier.desk().from[0].length.load(Relaxed), WITHDRAWN);
    }
}
