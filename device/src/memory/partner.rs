//! A second thread that takes half of each long copy from one process to another.
//!
//! Such a copy is two system calls, in and out. The programs that wait for it leave a core free.

use std::sync::atomic::{AtomicI32, AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::access::tail_length;
use super::cache::room_like;
use super::process::Remote;
use crate::sync::lock;

/// A shorter copy is over before the thread would have started on it.
pub(super) const SHORTEST: usize = 128 << 10;
/// How long the thread waits for another copy before it sleeps.
const PATIENCE: Duration = Duration::from_micros(200);

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const TAKEN: u8 = 2;
const COPIED: u8 = 3;
const FAILED: u8 = 4;
const DISMISSED: u8 = 5;

#[derive(Clone, Copy, Default)]
struct Job {
    from: Remote,
    to: Remote,
    length: usize,
}

impl Job {
    fn run(self, room: &mut Vec<u8>) -> bool {
        let bytes = room_like(room, self.from.address, self.length);
        self.from.read(bytes) && self.to.write(bytes)
    }
}

#[derive(Default)]
struct Desk {
    state: AtomicU8,
    job: Mutex<Job>,
    /// The thread's number, once it runs.
    thread: AtomicI32,
}

impl Desk {
    fn change(&self, from: u8, to: u8) -> bool {
        (self.state)
            .compare_exchange(from, to, Ordering::AcqRel, Ordering::Relaxed)
            .is_ok()
    }

    fn work(&self) {
        (self.thread).store(gettid().as_raw_pid(), Ordering::Relaxed);
        let (mut room, mut since) = (Vec::new(), Instant::now());
        loop {
            match self.state.load(Ordering::Relaxed) {
                DISMISSED => return,
                OFFERED if self.change(OFFERED, TAKEN) => {
                    let job = *lock(&self.job);
                    let outcome = if job.run(&mut room) { COPIED } else { FAILED };
                    self.state.store(outcome, Ordering::Release);
                    since = Instant::now();
                }
                _ if since.elapsed() < PATIENCE => thread::yield_now(),
                _ => {
                    thread::park();
                    since = Instant::now();
                }
            }
        }
    }
}

pub(super) struct Partner {
    desk: Arc<Desk>,
    thread: Thread,
    allowed: CpuSet,
    /// The CPU that the thread has been told to leave to us.
    avoided: Option<usize>,
}

impl Partner {
    /// There is none without a second CPU, or if no thread can be started.
    pub(super) fn start() -> Option<Self> {
        let has_room = thread::available_parallelism().is_ok_and(|count| count.get() > 1);
        let allowed = sched_getaffinity(None).ok().filter(|_| has_room)?;
        let desk = Arc::<Desk>::default();
        let shared = Arc::clone(&desk);
        let thread = thread::Builder::new().name("ehca-copier".into());
        Some(Self {
            thread: thread.spawn(move || shared.work()).ok()?.thread().clone(),
            desk,
            allowed,
            avoided: None,
        })
    }

    /// Says whether every byte has been copied. The end lands last, and only then.
    pub(super) fn copy(
        &mut self,
        (from, to): (Remote, Remote),
        length: usize,
        room: &mut Vec<u8>,
    ) -> bool {
        let half = (length / 2).next_multiple_of(4096);
        let job = Job {
            from,
            to,
            length: half,
        };
        *lock(&self.desk.job) = job;
        self.desk.state.store(OFFERED, Ordering::Release);
        self.keep_apart();
        self.thread.unpark();

        let tail = tail_length(to.address, length);
        let bytes = room_like(room, from.after(half).address, length - half);
        let has_read = from.after(half).read(bytes);
        let (body, tail) = bytes.split_at(bytes.len() - tail);
        let has_written = has_read && to.after(half).write(body);
        let mut end = [0; 8];
        let end = &mut end[..tail.len()];
        end.copy_from_slice(tail);
        self.finish(job, room) && has_written && to.after(length - end.len()).write(end)
    }

    /// Waits for the thread's half, or copies that too if the thread has found no core.
    fn finish(&self, job: Job, room: &mut Vec<u8>) -> bool {
        /// About as long as a half takes. After that, the thread may need our core.
        const SPINS: u32 = 2000;
        if self.desk.change(OFFERED, IDLE) {
            return job.run(room);
        }
        let mut spins = 0..SPINS;
        loop {
            match self.desk.state.load(Ordering::Acquire) {
                TAKEN if spins.next().is_some() => std::hint::spin_loop(),
                TAKEN => thread::yield_now(),
                outcome => return outcome == COPIED,
            }
        }
    }

    /// Linux sees a program that polls as busy, and would as soon put the thread on our core as on its.
    fn keep_apart(&mut self) {
        let cpu = sched_getcpu();
        if self.avoided != Some(cpu)
            && cpu < CpuSet::MAX_CPU
            && let Some(thread) = Pid::from_raw(self.desk.thread.load(Ordering::Relaxed))
        {
            let mut others = self.allowed;
            others.unset(cpu);
            _ = sched_setaffinity(Some(thread), &others);
            self.avoided = Some(cpu);
        }
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        self.desk.state.store(DISMISSED, Ordering::Release);
        self.thread.unpark();
    }
}
