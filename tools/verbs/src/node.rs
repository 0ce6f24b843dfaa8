//! What the nodes of RDMA CM and `umad` share.
//!
//! An open node is one end of a socket pair. We keep the other end, its *bell*, and write a byte
//! there to make the program's end readable, so that `poll` and `epoll` need no interception.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::{FileType, fstat};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::error::{Error, Result, or_minus_one};
use crate::notices::peek;

/// Tells the descriptor of an open node from any other, without a lock, since every `read` and
/// `write` asks.
///
/// Entry N is the inode of the node that last had descriptor N, or 0. `close` is not intercepted, so
/// an entry may be stale. rsockets has the same limit on descriptors.
pub(crate) struct Descriptors([AtomicU32; 1 << 16]);

impl Descriptors {
    pub(crate) const fn new() -> Self {
        Self([const { AtomicU32::new(0) }; _])
    }

    /// Opens a node with the `flags` of `open`, and returns the program's end, the bell, and the inode
    /// that names the node. The epoll descriptor `closings` will report when the program closes it.
    pub(crate) fn open(
        &self,
        flags: c_int,
        closings: &OwnedFd,
    ) -> Result<(OwnedFd, UnixStream, u32)> {
        let (theirs, bell) = UnixStream::pair()?;
        theirs.set_nonblocking(flags & libc::O_NONBLOCK != 0)?;
        if flags & libc::O_CLOEXEC == 0 {
            fcntl_setfd(&theirs, FdFlags::empty()).map_err(io::Error::from)?;
        }
        let inode = self.remember(theirs.as_fd())?;
        let token = EventData::new_u64(inode.into());
        epoll::add(closings, &bell, token, EventFlags::RDHUP).map_err(io::Error::from)?;
        Ok((theirs.into(), bell, inode))
    }

    fn remember(&self, descriptor: BorrowedFd<'_>) -> Result<u32> {
        let entry = self.0.get(descriptor.as_raw_fd() as usize);
        let entry = entry.ok_or(Error::new(
            libc::EMFILE,
            "the node needs a descriptor below 65,536",
        ))?;
        let inode = fstat(descriptor).map_err(io::Error::from)?.st_ino as u32;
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

/// Checks that the descriptor is still that socket, and clears the entry if it is not.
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

/// The inodes of up to 16 nodes that the program has closed, from the epoll descriptor that
/// [`Descriptors::open`] was given. Each is reported until its bell is taken off that descriptor.
pub(crate) fn closed(closings: &OwnedFd) -> Vec<u32> {
    let mut space = [const { MaybeUninit::uninit() }; 16];
    match epoll::wait(closings, &mut space, Some(&Timespec::default())) {
        Ok((events, _)) => events.iter().map(|event| event.data.u64() as u32).collect(),
        Err(_) => Vec::new(),
    }
}

/// Waits until an open node is readable. Otherwise it sets `errno`, and returns false.
/// No caller may hold anything that has a destructor, since the thread can be cancelled here.
pub(crate) fn await_readable(descriptor: c_int, name: &str) -> bool {
    let length = peek(descriptor);
    if length == 0 {
        or_minus_one(name, || Err(Error::subnet_gone()));
    }
    length > 0
}
