//! The page by which the server has a program fetch a long payload itself, and that program's end of it.
//!
//! The server needs two system calls to copy between two other processes, and most of their cost is
//! pinning pages. A thread of the receiver needs one. `copier` is the server's end.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::process::getpid;
use rustix::thread::{CpuSet, futex, gettid, sched_getaffinity, sched_setaffinity, sched_yield};

/// How long the thread spins after a copy. A message's next burst comes within this time.
const SPIN: Duration = Duration::from_micros(8);
/// How long the thread waits for another copy before it sleeps.
const PATIENCE: Duration = Duration::from_micros(200);

pub(super) const ASLEEP: u32 = 0;
pub(super) const IDLE: u32 = 1;
pub(super) const OFFERED: u32 = 2;
pub(super) const TAKEN: u32 = 3;

/// An `iovec`. The kernel reads it from here, so the server can withdraw a copy until the call begins.
#[repr(C)]
pub(super) struct Vector {
    pub(super) address: AtomicUsize,
    pub(super) length: AtomicUsize,
}

/// The shared page, on which the server offers one copy at a time. Any bits are valid, and the server trusts
/// none.
#[repr(C)]
pub(super) struct Desk {
    pub(super) state: AtomicU32,
    /// The process to read.
    pub(super) source: AtomicI32,
    /// The CPU that the server is on, which the thread avoids.
    pub(super) server_cpu: AtomicU32,
    pub(super) thread: AtomicI32,
    /// The copy overwrites this last of all. So the server can see that it is complete, even if the thread was
    /// stopped before it could set `state`.
    pub(super) receipt: AtomicU64,
    /// The payload, and its last 8 bytes again.
    pub(super) from: [Vector; 2],
    /// The payload up to its tail, the tail, and the receipt. The thread sets the last.
    pub(super) to: [Vector; 3],
}

impl Desk {
    pub(super) fn change(&self, from: u32, to: u32) -> bool {
        (self.state.compare_exchange(from, to, AcqRel, Acquire)).is_ok()
    }

    fn copy(&self) {
        let (to, from) = (&raw const self.to, &raw const self.from);
        let source = libc::c_long::from(self.source.load(Relaxed));
        // SAFETY: `Vector` has the layout of `iovec`, the kernel checks each range, and the process has
        // given its memory over to the adapter. Sanitizers would intercept libc's function.
        unsafe {
            libc::syscall(
                libc::SYS_process_vm_readv,
                source,
                to,
                3usize,
                from,
                2usize,
                0usize,
            )
        };
    }
}

/// A program's end of a desk. Its page stays mapped until the process ends.
pub struct CopyingThread(&'static Desk);

impl CopyingThread {
    /// Also gives the desk's file, for the server.
    pub(crate) fn new() -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("ehca-desk", MemfdFlags::CLOEXEC)?;
        let (size, rights) = (size_of::<Desk>(), ProtFlags::READ | ProtFlags::WRITE);
        ftruncate(&file, size as u64)?;
        // SAFETY: the page is new and never unmapped, and a desk is all atomics.
        let desk: &Desk = unsafe {
            &*mmap(
                std::ptr::null_mut(),
                size,
                rights,
                MapFlags::SHARED,
                &file,
                0,
            )?
            .cast()
        };
        let receipt = desk.receipt.as_ptr().expose_provenance();
        desk.to[2].address.store(receipt, Relaxed);
        desk.to[2].length.store(size_of::<u64>(), Relaxed);
        Ok((Self(desk), file))
    }

    /// Makes the server's copies on this thread, which sleeps while there are none.
    pub fn run(self) -> ! {
        let desk = self.0;
        desk.thread.store(gettid().as_raw_pid(), Relaxed);
        let (mut since, mut avoided) = (Instant::now(), None);
        loop {
            let cpu = desk.server_cpu.load(Relaxed);
            match desk.state.load(Relaxed) {
                ASLEEP => {
                    _ = futex::wait(&desk.state, futex::Flags::empty(), ASLEEP, None);
                    since = Instant::now();
                }
                _ if avoided.replace(cpu) != Some(cpu) => avoid_cpu(cpu as usize),
                OFFERED if desk.change(OFFERED, TAKEN) => {
                    desk.copy();
                    desk.state.store(IDLE, Release);
                    since = Instant::now();
                }
                _ if since.elapsed() < SPIN => std::hint::spin_loop(),
                _ if since.elapsed() < PATIENCE => sched_yield(),
                _ => _ = desk.change(IDLE, ASLEEP),
            }
        }
    }
}

/// Lets this thread run on any of the main thread's CPUs but `cpu`. A program that polls looks as busy as the
/// server, so Linux would otherwise be just as likely to put the thread on the server's CPU.
fn avoid_cpu(cpu: usize) {
    if let Ok(mut others) = sched_getaffinity(Some(getpid()))
        && cpu < CpuSet::MAX_CPU
    {
        others.unset(cpu);
        _ = sched_setaffinity(None, &others);
    }
}
