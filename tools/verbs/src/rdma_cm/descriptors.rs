//! Tells the descriptor of an open node from any other, without a lock, since every `read` and `write` asks.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{FileType, fstat};

use crate::error::{Error, Result};

/// By descriptor, the inode of the socket of ours that last had it, or 0. rsockets has the same limit.
/// `close` is not intercepted, so an entry may be stale.
pub(crate) struct Descriptors([AtomicU32; 1 << 16]);

pub(super) static CHANNELS: Descriptors = Descriptors::new();

impl Descriptors {
    pub(crate) const fn new() -> Self {
        Self([const { AtomicU32::new(0) }; _])
    }

    /// Gives the inode, by which the socket is known from now on.
    pub(crate) fn remember(&self, descriptor: BorrowedFd<'_>) -> Result<u32> {
        let entry = self.0.get(descriptor.as_raw_fd() as usize);
        let entry = entry.ok_or(Error::new(
            libc::EMFILE,
            "the node needs a descriptor below 65,536",
        ))?;
        let inode = fstat(descriptor).map_err(std::io::Error::from)?.st_ino as u32;
        entry.store(inode, Ordering::Relaxed);
        Ok(inode)
    }

    #[inline]
    pub(crate) fn inode(&self, descriptor: c_int) -> Option<u32> {
        let entry = self.0.get(descriptor as usize)?;
        match entry.load(Ordering::Relaxed) {
            0 => None,
            inode => confirm(descriptor, entry, inode),
        }
    }
}

#[cold]
fn confirm(descriptor: c_int, entry: &AtomicU32, inode: u32) -> Option<u32> {
    // SAFETY: it is not negative, and a descriptor that has been closed only makes the call fail.
    let now = fstat(unsafe { BorrowedFd::borrow_raw(descriptor) });
    if now.is_ok_and(|it| {
        it.st_ino as u32 == inode && FileType::from_raw_mode(it.st_mode).is_socket()
    }) {
        return Some(inode);
    }
    _ = entry.compare_exchange(inode, 0, Ordering::Relaxed, Ordering::Relaxed);
    None
}

#[inline]
pub(crate) fn is_channel(descriptor: c_int) -> bool {
    CHANNELS.inode(descriptor).is_some()
}
