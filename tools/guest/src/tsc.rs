//! The rate of the host's time-stamp counter, which is also a TCG guest's.
//!
//! The guest's kernel is told the rate. If it measured that itself on a busy host, it could be wrong by
//! a factor of nine, and so would all its timeouts.

use std::time::{Duration, Instant};

#[cfg(target_arch = "x86_64")]
fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// No guest boots on such a host.
#[cfg(not(target_arch = "x86_64"))]
fn ticks() -> u64 {
    0
}

/// The counter and the clock together, from the least disturbed of several tries.
fn reading() -> (u64, Instant) {
    let attempt = |_| {
        let (before, now) = (ticks(), Instant::now());
        (ticks().wrapping_sub(before), before, now)
    };
    let (_, count, time) = (0..16).map(attempt).min().expect("there are tries");
    (count, time)
}

pub(crate) fn khz() -> u128 {
    let (first, start) = reading();
    std::thread::sleep(Duration::from_millis(20));
    let (last, end) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}
