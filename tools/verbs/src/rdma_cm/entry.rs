//! Where the intercepted `open` and `write` arrive.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use super::abi::{Header, read};
use super::channels::Opened;
use super::commands::{Outcome, Response};
use super::service;
use crate::adapter::Adapter;
use crate::error::{Error, Result, or_minus_one, require};

// Programs stop a waiting thread with `pthread_cancel`, which unwinds out of this call.
unsafe extern "C-unwind" {
    fn recv(socket: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
}

/// On Linux a command is one system call, so programs disconnect from signal handlers. While this
/// lives, no handler can run and find our lock held.
pub(crate) struct SignalsBlocked(libc::sigset_t);

impl SignalsBlocked {
    pub(crate) fn new() -> Self {
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: `sigfillset` initialises the one set, and `pthread_sigmask` the other.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
            Self(before.assume_init())
        }
    }
}

impl Drop for SignalsBlocked {
    fn drop(&mut self) {
        // SAFETY: the set is initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}

pub(crate) fn open(flags: c_int) -> Result<OwnedFd> {
    let _signals = SignalsBlocked::new();
    let adapter = Adapter::get()?;
    adapter.require_alive()?;
    service::with(adapter, |service| {
        service.close_channels();
        service.channels.open(flags)
    })
}

/// Gives what `write` would. A wait for an event honours `O_NONBLOCK`, `SA_RESTART` and cancellation.
///
/// # Safety
/// The addresses in the command must be what `<rdma/rdma_user_cm.h>` says they are.
pub(crate) unsafe fn command(descriptor: c_int, bytes: &[u8]) -> isize {
    loop {
        // SAFETY: as the caller promises.
        let attempt = || unsafe { run(descriptor, bytes) }.map(|outcome| outcome as c_int);
        match or_minus_one("RDMA CM", attempt) {
            -1 => return -1,
            done if done == Outcome::Done as c_int => return bytes.len() as isize,
            _ => {}
        }
        if !await_bell(descriptor, "RDMA CM") {
            return -1;
        }
    }
}

/// Waits until an open node is readable, or sets `errno`. No caller may hold anything that has a destructor.
pub(crate) fn await_bell(descriptor: c_int, name: &str) -> bool {
    let mut byte = 0_u8;
    // SAFETY: the buffer holds one byte.
    let length = unsafe { recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) };
    if length == 0 {
        or_minus_one(name, || Err(Error::new(libc::EIO, "the subnet has gone")));
    }
    length > 0
}

/// # Safety
/// As for [`command`].
unsafe fn run(descriptor: c_int, bytes: &[u8]) -> Result<Outcome> {
    let _signals = SignalsBlocked::new();
    let header: Header = read(bytes)?;
    let body = &bytes[size_of::<Header>()..];
    require(
        usize::from(header.size_in) <= body.len(),
        "the command is cut short",
    )?;
    let channel = Opened::find(descriptor)?;
    // SAFETY: as the caller promises.
    let response = unsafe { Response::new(header.size_out) };
    service::with(Adapter::get()?, |service| {
        service.channels.require_own(channel)?;
        service.run(channel, header.command, body, &response)
    })
}
