//! The server's end of a [`Desk`]. If the program does not make a copy that it is offered, the server makes it.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::{futex, sched_getcpu};

use super::access::tail_length;
use super::desk::{ASLEEP, Desk, IDLE, OFFERED, TAKEN, Vector};
use super::mapping::Mapping;
use super::process::{Remote, proc_is_ours};

/// The shortest copy that is offered. A shorter one takes less time than handing it over.
pub(super) const SHORTEST: usize = 64 << 10;
/// An offer is taken back after this time, since the thread is evidently not running.
const TAKE_TIME: Duration = Duration::from_micros(8);
/// The server spins this long, which is more than a burst takes. Then it withdraws the copy and sleeps, since
/// the thread may need its CPU, or have been stopped.
const COPY_TIME: Duration = Duration::from_micros(100);
/// A thread that takes longer than this over one copy is never asked again.
const DISMISSAL_TIME: Duration = Duration::from_secs(5);
/// How many copies are not offered after one has failed. Under Yama's ptrace rules, every one fails.
const SKIPS_AFTER_FAILURE: u32 = 256;
/// Linux refuses this length, so a call that has not begun will copy nothing.
const WITHDRAWN: usize = usize::MAX;
/// Stands in the receipt until the payload's last 8 bytes overwrite it. A payload that ends in this very value
/// looks uncopied, and is merely copied again.
const NO_RECEIPT: u64 = 0xe4ca_9d3b_71c5_a62f;

pub(super) struct Copier {
    pid: i32,
    page: Mapping,
    skips_left: Cell<u32>,
    is_dismissed: Cell<bool>,
}

/// Whether the process, and `/proc`, are in our pid namespace, so that pids mean the same to all three.
fn shares_our_pid_namespace(pid: i32) -> bool {
    let namespace = |process: &str| {
        let found = fs::metadata(format!("/proc/{process}/ns/pid")).ok()?;
        Some((found.dev(), found.ino()))
    };
    proc_is_ours()
        && namespace("self").is_some_and(|ours| namespace(&pid.to_string()) == Some(ours))
}

impl Vector {
    fn set(&self, address: u64, length: usize) {
        self.address.store(address as usize, Relaxed);
        self.length.store(length, Relaxed);
    }
}

impl Copier {
    /// Gives `None` where a copier cannot work. The server spins while the thread copies, so that takes two
    /// CPUs.
    pub(super) fn new(pid: i32, desk: &File) -> Option<Self> {
        let has_room = std::thread::available_parallelism().is_ok_and(|count| count.get() > 1);
        (has_room && shares_our_pid_namespace(pid)).then(|| Self::at(pid, desk))?
    }

    fn at(pid: i32, desk: &File) -> Option<Self> {
        Some(Self {
            pid,
            page: Mapping::new(desk, 0, size_of::<Desk>() as u64, true).ok()?,
            skips_left: Cell::new(0),
            is_dismissed: Cell::new(false),
        })
    }

    fn desk(&self) -> &Desk {
        // SAFETY: the page is aligned and lives as long as `self`, and any bits are a valid `Desk`. If the
        // client shrinks the file, the SIGBUS handler puts a page of zeros in its place.
        unsafe { &*self.page.start().cast() }
    }

    /// Offers a copy, and says whether the thread has made all of it. The tail lands only after the rest.
    pub(super) fn copy(&self, from: Remote, to: Remote, length: usize) -> bool {
        let skips_left = self
            .skips_left
            .replace(self.skips_left.get().saturating_sub(1));
        if skips_left > 0 || self.is_dismissed.get() || to.pid != self.pid {
            return false;
        }
        let desk = self.desk();
        desk.server_cpu.store(sched_getcpu() as u32, Relaxed);
        if desk.change(ASLEEP, IDLE) {
            // Waking takes too long for this burst, but the thread will be ready for the next.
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
            self.skips_left.set(SKIPS_AFTER_FAILURE);
        }
        is_copied
    }

    /// Returns once the thread can copy no more, and says whether it took the copy.
    fn wait(&self) -> bool {
        let (desk, start) = (self.desk(), Instant::now());
        loop {
            let waited = start.elapsed();
            match desk.state.load(Acquire) {
                OFFERED if waited > TAKE_TIME && desk.change(OFFERED, IDLE) => return false,
                OFFERED | TAKEN if waited < COPY_TIME => std::hint::spin_loop(),
                OFFERED | TAKEN => {
                    desk.from[0].length.store(WITHDRAWN, SeqCst);
                    self.is_dismissed.set(waited > DISMISSAL_TIME);
                    if self.is_dismissed.get() || !self.may_be_in_a_call() {
                        return true;
                    }
                    std::thread::sleep(COPY_TIME / 4);
                }
                _ => return true,
            }
        }
    }

    /// Whether the thread may still be inside `process_vm_readv`. One that is stopped or has ended cannot be.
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
            assert_eq!(copier.skips_left.get(), 0);
        }
        assert!(target == [&[0], &source[..], &[0]].concat());
        while copier.skips_left.get() == 0 {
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
