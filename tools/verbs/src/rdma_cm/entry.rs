//! Where the intercepted `open` and `write` arrive.

use std::ffi::c_int;
use std::os::fd::OwnedFd;

use rustix::fs::{OFlags, fcntl_getfl};

use super::abi::command::GET_EVENT;
use super::abi::{Header, read};
use super::channels::{CHANNELS, Opened};
use super::commands::{Outcome, ProgramMemory};
use super::service;
use crate::adapter::Adapter;
use crate::error::{Result, or_minus_one, require};
use crate::node;
use crate::notices::await_signal;
use crate::signals::SignalsBlocked;

#[inline]
pub(crate) fn is_channel(descriptor: c_int) -> bool {
    CHANNELS.inode(descriptor).is_some()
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
    let channel = CHANNELS.inode(descriptor);
    let is_wait = is_wait(descriptor, bytes);
    loop {
        // Another thread may close the channel at any time in a wait, as rping does when it exits. On Linux
        // the wait then goes on.
        let is_abandoned = || is_wait && CHANNELS.inode(descriptor) != channel;
        if is_abandoned() {
            return await_signal();
        }
        // SAFETY: as the caller promises.
        let attempt = || match unsafe { run(descriptor, bytes) } {
            Err(_) if is_abandoned() => Ok(Outcome::NoEventYet as c_int),
            outcome => outcome.map(|outcome| outcome as c_int),
        };
        match or_minus_one("RDMA CM", attempt) {
            -1 => return -1,
            done if done == Outcome::Done as c_int => return bytes.len() as isize,
            _ => {}
        }
        if is_abandoned() || !node::await_readable(descriptor, "RDMA CM") {
            return if is_abandoned() { await_signal() } else { -1 };
        }
    }
}

/// Whether the command asks a blocking channel for an event.
fn is_wait(descriptor: c_int, bytes: &[u8]) -> bool {
    let is_blocking = |channel: Opened<'_>| {
        fcntl_getfl(channel.descriptor).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    };
    read::<Header>(bytes).is_ok_and(|header| header.command == GET_EVENT)
        && Opened::find(descriptor).is_ok_and(is_blocking)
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
    let response = unsafe { ProgramMemory::new(header.size_out) };
    service::with(Adapter::get()?, |service| {
        service.channels.require_own(channel)?;
        service.run(channel, header.command, body, &response)
    })
}
