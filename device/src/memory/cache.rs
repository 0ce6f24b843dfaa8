//! Hints that overlap cache misses. They change no result.

const CACHE_LINE: usize = 64;

/// What a cache line is fetched for.
#[derive(Clone, Copy)]
pub(crate) enum Intent {
    Read,
    Write,
}

/// Starts to fetch the line at a host address, which need not be valid.
#[inline]
fn prefetch(address: usize, intent: Intent) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        use std::arch::asm;
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        match intent {
            Intent::Read => _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)),
            Intent::Write => asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack)),
        }
    }
    let _ = (address, intent);
}

#[inline]
pub(super) fn prefetch_lines(address: usize, lines: usize, intent: Intent) {
    for line in 0..lines {
        prefetch(address.wrapping_add(line * CACHE_LINE), intent);
    }
}

/// Starts to fetch all of a value that has been lying idle.
#[inline]
pub(crate) fn prefetch_value<T>(value: &T) {
    let lines = size_of::<T>().div_ceil(CACHE_LINE) + 1;
    prefetch_lines(std::ptr::from_ref(value).addr(), lines, Intent::Read);
}

/// `length` bytes of `room` that start as far into a cache line as `address`. The kernel then copies faster.
pub(super) fn room_aligned_like(room: &mut Vec<u8>, address: u64, length: usize) -> &mut [u8] {
    if room.len() < length + CACHE_LINE {
        room.resize(length + CACHE_LINE, 0);
    }
    let start = (address as usize).wrapping_sub(room.as_ptr().addr()) % CACHE_LINE;
    &mut room[start..][..length]
}
