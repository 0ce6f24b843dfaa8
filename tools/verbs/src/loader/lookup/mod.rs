//! `dlsym` and `dlvsym`, which give our verb wherever they would give the real library's.
//!
//! `dlopen` is left alone, since it searches the `RUNPATH` of whoever calls it. These two depend on
//! their caller too, for `RTLD_NEXT` and `RTLD_DEFAULT`, and know it by the return address. So they
//! are written in assembly, and pass every other call on by a jump.

mod symbols;

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::is_libibverbs;
use symbols::Object;

/// `dlvsym`, or `dlsym`, which ignores the last argument.
type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void;

/// It is returned in two registers.
#[repr(C)]
struct Decision {
    /// Our verb, or null.
    answer: *const c_void,
    /// Where the call goes if there is no answer.
    next: Lookup,
}

macro_rules! stand_in {
    ($($name:ident: $has_version:literal),*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "push rdi", "push rsi", "push rdx",
                "mov ecx, {has_version}", "call {decide}", "mov r11, rdx",
                "pop rdx", "pop rsi", "pop rdi",
                "test rax, rax", "jz 2f", "ret",
                "2:", "jmp r11",
                has_version = const $has_version, decide = sym decide,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x0, x1, [sp, #-32]!", "stp x2, x30, [sp, #16]",
                "mov w3, #{has_version}", "bl {decide}", "mov x17, x0", "mov x16, x1",
                "ldp x2, x30, [sp, #16]", "ldp x0, x1, [sp], #32",
                "cbz x17, 2f", "mov x0, x17", "ret",
                "2:", "br x16",
                has_version = const $has_version, decide = sym decide,
            );
        }
    )*};
}

stand_in!(dlsym: 0, dlvsym: 1);

/// The sanitizers call this before anything is initialised, so it calls no library function
/// unless the name is a verb's.
unsafe extern "C" fn decide(
    handle: *mut c_void,
    name: *const c_char,
    version: *const c_char,
    has_version: bool,
) -> Decision {
    let next = next_definition(has_version);
    // SAFETY: the arguments are the program's own, for the function that it called.
    let ours = unsafe { own_verb(name).filter(|_| is_in_libibverbs(next(handle, name, version))) };
    Decision {
        answer: ours.unwrap_or_default(),
        next,
    }
}

fn next_definition(has_version: bool) -> Lookup {
    extern "C" fn nothing(_: *mut c_void, _: *const c_char, _: *const c_char) -> *mut c_void {
        null_mut()
    }
    static KNOWN: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(null_mut()) }; 2];
    let known = &KNOWN[usize::from(has_version)];
    let mut address = known.load(Ordering::Relaxed);
    if address.is_null() {
        let name = if has_version { c"dlvsym" } else { c"dlsym" };
        let mut later = Object::own().into_iter().flat_map(Object::followers);
        let found = later.find_map(|object| object.symbol(name));
        address = found.unwrap_or(nothing as _).cast_mut();
        known.store(address, Ordering::Relaxed);
    }
    // SAFETY: it is `nothing`, or a function that has the name and so the type.
    unsafe { std::mem::transmute::<*mut c_void, Lookup>(address) }
}

/// # Safety
/// `name` must be NULL or a C string.
unsafe fn own_verb(name: *const c_char) -> Option<*const c_void> {
    // SAFETY: the comparison stops at the string's NUL, which no prefix holds.
    let starts_with = |prefix: &[u8]| unsafe {
        (prefix.iter().enumerate()).all(|(index, &byte)| *name.add(index).cast::<u8>() == byte)
    };
    if name.is_null() || !(starts_with(b"ibv_") || starts_with(b"_ibv_")) {
        return None;
    }
    // SAFETY: as the caller promises.
    Object::own()?.symbol(unsafe { CStr::from_ptr(name) })
}

fn is_in_libibverbs(address: *mut c_void) -> bool {
    let mut place = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and fills `place` if it succeeds.
    unsafe {
        libc::dladdr(address, place.as_mut_ptr()) != 0
            && is_libibverbs(place.assume_init_ref().dli_fname)
    }
}
