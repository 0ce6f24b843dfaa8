//! Copies of memory that other threads and the adapter may be using at the same moment.
//!
//! A plain copy would be a data race, which is undefined behaviour. These act as a relaxed atomic access to
//! each byte, so a race gives no worse than a mixture of old and new bytes. Rust has no such copy that
//! is fast. So where possible they call the C library's from assembly, which the compiler must treat as
//! opaque, and whose loads and stores are atomic for each byte.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use fast::{copy, fill};
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) use portable::{copy, fill};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod fast {
    use std::arch::asm;

    /// Calls a C function that takes a destination, a source and a length.
    macro_rules! call {
        ($function:path, $to:expr, $source:expr, $length:expr) => {{
            let function = $function as *const ();
            #[cfg(target_arch = "x86_64")]
            asm!("call {}", in(reg) function, in("rdi") $to, in("rsi") $source, in("rdx") $length, clobber_abi("C"));
            #[cfg(target_arch = "aarch64")]
            asm!("blr {}", in(reg) function, in("x0") $to, in("x1") $source, in("x2") $length, clobber_abi("C"));
        }};
    }

    /// # Safety
    /// `from` must be readable and `to` writable for `length` bytes. They may overlap.
    #[inline]
    pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
        // SAFETY: `memmove` follows the C convention, and touches only the caller's two ranges.
        unsafe { call!(libc::memmove, to, from, length) }
    }

    /// # Safety
    /// `to` must be writable for `length` bytes.
    pub(crate) unsafe fn fill(to: *mut u8, byte: u8, length: usize) {
        // SAFETY: `memset` follows the C convention, and touches only the caller's range.
        unsafe { call!(libc::memset, to, usize::from(byte), length) }
    }
}

#[cfg(any(test, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod portable {
    use std::sync::atomic::AtomicU8;
    use std::sync::atomic::Ordering::Relaxed;

    /// # Safety
    /// `from` must be readable and `to` writable for `length` bytes. They may overlap.
    pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize) {
        // SAFETY: the index is within both ranges, and a relaxed load of a byte needs no right to write.
        let copy_one = |index| unsafe {
            let byte = (*from.add(index).cast::<AtomicU8>()).load(Relaxed);
            AtomicU8::from_ptr(to.add(index)).store(byte, Relaxed);
        };
        match to.cast_const() <= from {
            true => (0..length).for_each(copy_one),
            false => (0..length).rev().for_each(copy_one),
        }
    }

    /// # Safety
    /// `to` must be writable for `length` bytes.
    pub(crate) unsafe fn fill(to: *mut u8, byte: u8, length: usize) {
        for index in 0..length {
            // SAFETY: the index is within the range.
            unsafe { AtomicU8::from_ptr(to.add(index)) }.store(byte, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_kinds_of_copy_and_fill_do_what_a_slices_do() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut expected = [0; 600];
            random.fill(&mut expected);
            let (mut own, mut portable) = (expected, expected);
            let [from, to, length, filled] = [(); 4].map(|()| random.usize(..300));
            expected.copy_within(from..from + length, to);
            expected[from..][..filled].fill(7);
            let (first, second) = (own.as_mut_ptr(), portable.as_mut_ptr());
            // SAFETY: every range ends before byte 600.
            unsafe {
                super::copy(first.add(from), first.add(to), length);
                super::fill(first.add(from), 7, filled);
                super::portable::copy(second.add(from), second.add(to), length);
                super::portable::fill(second.add(from), 7, filled);
            }
            assert!(own == expected && portable == expected);
        }
    }
}
