//! The baseline for a host program's latency. Two processes exchange a word of shared memory through a
//! third, as two programs do through the server, with two CPUs for all three.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};
use rustix::thread::{sched_getaffinity, sched_setaffinity, sched_yield};

use super::rig::both_cpus;

#[repr(align(128))]
struct Word(AtomicU64);

/// A round trip goes from each word to the next: the relay copies 0 and 2, and the far end 1.
type Words = [Word; 4];

/// A child that copies words until this is dropped.
struct Copier(Pid);

impl Copier {
    fn fork(words: &Words, sources: &[usize]) -> Result<Self> {
        // SAFETY: the child makes only system calls and atomic accesses, and never returns.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, std::io::Error::last_os_error());
        if let Some(child) = Pid::from_raw(child) {
            return Ok(Self(child));
        }
        _ = set_parent_process_death_signal(Some(Signal::KILL));
        loop {
            for &source in sources {
                let [from, to] = [&words[source].0, &words[source + 1].0];
                let value = from.load(Ordering::Acquire);
                if value != to.load(Ordering::Relaxed) {
                    to.store(value, Ordering::Release);
                }
            }
            sched_yield();
        }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        _ = kill_process(self.0, Signal::KILL);
        _ = waitpid(Some(self.0), WaitOptions::empty());
    }
}

/// Half the mean round trip. Each of the three processes yields whenever it has nothing to do.
pub(super) fn one_way_microseconds(length: Duration) -> Result<f64> {
    let allowed = sched_getaffinity(None)?;
    sched_setaffinity(None, &both_cpus())?;
    let (size, rights) = (size_of::<Words>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the page is new and zeroed, and the reference to it ends before it is unmapped.
    let figure = unsafe {
        let page = mmap_anonymous(std::ptr::null_mut(), size, rights, MapFlags::SHARED)?;
        let figure = measure(&*page.cast(), length);
        munmap(page, size)?;
        figure
    };
    sched_setaffinity(None, &allowed)?;
    figure
}

fn measure(words: &Words, length: Duration) -> Result<f64> {
    const TRIPS_PER_CLOCK_READING: u32 = 64;
    let _children = [Copier::fork(words, &[0, 2])?, Copier::fork(words, &[1])?];
    let mut value = 0;
    let mut run = |length| {
        let (start, mut trips) = (Instant::now(), 0);
        while start.elapsed() < length {
            for _ in 0..TRIPS_PER_CLOCK_READING {
                value += 1;
                words[0].0.store(value, Ordering::Release);
                while words[3].0.load(Ordering::Acquire) != value {
                    sched_yield();
                }
            }
            trips += TRIPS_PER_CLOCK_READING;
        }
        start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * trips)
    };
    // Lets the scheduler spread the three.
    run(length / 4);
    Ok(run(length))
}
