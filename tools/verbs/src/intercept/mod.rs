//! The functions of libc that we stand in front of, so that programs find the device in `/sys` and
//! `/dev`, and can use the nodes of RDMA CM and `umad`.
//!
//! The library is loaded into every child of `ehca exec`, and these run in signal handlers, after
//! `fork` and inside allocators. So a call that does not concern us takes no lock and allocates
//! nothing. Many are cancellation points, so no frame holds a destructor while libc's function runs.

mod descriptors;
mod files;
mod paths;
mod tree;

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};

/// The definition of a function that follows ours in the search order: libc's, or another wrapper's.
struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a NUL.
    const fn new(name: &'static str) -> Self {
        let address = AtomicPtr::new(std::ptr::null_mut());
        Self { name, address }
    }

    /// Null if this libc has no such function.
    #[inline]
    fn get(&self) -> *mut c_void {
        match self.address.load(Ordering::Relaxed) {
            address if address.is_null() => self.look_up(),
            address => address,
        }
    }

    /// Before glibc 2.36, `dlsym` gives a function's oldest version. The oldest `realpath` and `glob`
    /// behave differently from today's, so those are asked for by version.
    fn newest_version(&self) -> Option<&'static CStr> {
        match self.name {
            "realpath\0" => Some(c"GLIBC_2.3"),
            "glob\0" | "glob64\0" => Some(c"GLIBC_2.27"),
            _ => None,
        }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let name = self.name.as_ptr().cast::<c_char>();
        // SAFETY: the names end with a NUL. The program must not find an error of ours waiting.
        let address = unsafe {
            let any = libc::dlsym(libc::RTLD_NEXT, name);
            let newest = self
                .newest_version()
                .map(|version| libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr()));
            if any.is_null() || newest.is_some() {
                libc::dlerror();
            }
            newest
                .filter(|&it| !it.is_null() && library_of(it) == library_of(any))
                .unwrap_or(any)
        };
        self.address.store(address, Ordering::Relaxed);
        address
    }
}

fn library_of(function: *mut c_void) -> Option<*mut c_void> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: any address may be asked about, and the answer is filled if there is one.
    unsafe {
        (libc::dladdr(function, found.as_mut_ptr()) != 0).then(|| found.assume_init().dli_fbase)
    }
}

/// How a C function says that it has failed.
trait Failure {
    const FAILED: Self;
}

impl Failure for libc::c_int {
    const FAILED: Self = -1;
}

impl Failure for isize {
    const FAILED: Self = -1;
}

impl<T> Failure for Option<T> {
    const FAILED: Self = None;
}

impl<T> Failure for *mut T {
    const FAILED: Self = std::ptr::null_mut();
}

#[cold]
fn fail<T: Failure>(errno: libc::c_int) -> T {
    // SAFETY: this is the calling thread's own errno.
    unsafe { *libc::__errno_location() = errno };
    T::FAILED
}

/// Defines functions of libc. Each body calls the next definition by the name between the bars. An
/// argument after a semicolon is variadic in C, which passes an integer the same way in either case.
///
/// `dlsym` is not safe in a signal handler, so the next definitions are looked up at load time.
macro_rules! interpose {
    ($(
        fn [$($name:ident),+] $arguments:tt -> $result:ty = |$next:ident| $body:expr;
    )*) => {
        $($(interpose!(@one $name $arguments $result, $next, $body);)+)*

        #[used]
        #[unsafe(link_section = ".init_array")]
        static LOOK_UP_AT_LOAD: extern "C" fn() = {
            extern "C" fn look_up() {
                $($($name::NEXT.get();)+)*
            }
            look_up
        };
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(; $extra:ident: $extra_type:ty)?)
        $result:ty, $next:ident, $body:expr
    ) => {
        mod $name {
            use crate::intercept::Next;
            pub(super) static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C-unwind" fn $name($($argument: $type),* $(, $extra: $extra_type)?) -> $result {
            type Function = interpose!(@type ($($type),*) $($extra)? -> $result);
            let address = $name::NEXT.get();
            if address.is_null() {
                return crate::intercept::fail(libc::ENOSYS);
            }
            // SAFETY: the next definition has the same signature, and the caller keeps its contract.
            unsafe {
                let $next = std::mem::transmute::<*mut std::ffi::c_void, Function>(address);
                $body
            }
        }
    };
    (@type ($($type:ty),*) -> $result:ty) => { unsafe extern "C-unwind" fn($($type),*) -> $result };
    (@type ($($type:ty),*) $extra:ident -> $result:ty) => {
        unsafe extern "C-unwind" fn($($type),*, ...) -> $result
    };
}
use interpose;
